#include "cli/problem.hpp"

#include <algorithm>
#include <cmath>

namespace fuse8::cli {

Problem::Problem(const Case& c, Shape extents, Formats formats, std::byte* base, Device where)
    : test(c),
      shape(extents),
      dtype(formats.input),
      out_dtype(c.fp8 ? formats.fp8 : formats.input),
      device(where),
      base_(base) {
  scale = static_cast<float*>(plain(DType::F32, {1, 1}).data);
  if (c.op == Op::CastMany) {
    define_cast_many(*this);
    return;
  }
  const auto define = c.op == Op::NormForward    ? define_norm_forward
                      : c.op == Op::NormBackward ? define_norm_backward
                      : c.op == Op::NormThenAdd  ? define_norm_then_add
                      : c.op == Op::Transpose    ? define_transpose
                      : c.is_rotary()            ? define_rotary
                      : c.is_loss()              ? define_loss
                      : c.is_routed()            ? define_routed
                                                 : define_cast;
  define(*this, tensors.emplace_back());
}

View Problem::plain(DType type, Shape extents) {
  const View view(base_ == nullptr ? nullptr : base_ + used, type, extents.rows, extents.cols, device);
  used += (bytes_of(view) + 255) / 256 * 256;
  return view;
}

Output Problem::output(Shape extents) {
  const bool is_mx = test.scaling == Scaling::MXFP8;
  Output out{.rowwise = result(extents, out_dtype)};
  if (test.columnwise)
    out.columnwise = result(is_mx ? extents : Shape{extents.cols, extents.rows}, out_dtype);
  if (!test.fp8) return out;
  const auto scales = [&](Direction direction) {
    const ScaleShape own = scale_shape(test.scaling, direction, extents.rows, extents.cols);
    return Scales{result({own.rows, own.cols}, is_mx ? DType::Byte : DType::F32).data, own.rows, own.cols};
  };
  out.scaling = test.scaling;
  out.swizzled = test.swizzled;
  out.rule.power_of_two = test.has_block_scales() && !is_mx;
  out.rowwise_scale_inv = scales(Direction::Rowwise);
  if (test.columnwise)
    out.columnwise_scale_inv =
        test.has_block_scales() ? scales(Direction::Columnwise) : out.rowwise_scale_inv;
  if (test.scaling == Scaling::PerTensor) out.scale = scale;
  if (!test.has_block_scales()) out.amax = static_cast<float*>(plain(DType::F32, {1, 1}).data);
  return out;
}

std::size_t Problem::least_bytes() const {
  std::size_t bytes = 0;
  for (const Operands& o : tensors) {
    const std::size_t passes = test.scaling == Scaling::Current ? 2 : 1;
    bytes += passes * (bytes_of(o.x) + bytes_of(o.grad) + bytes_of(o.add));
    bytes += bytes_of(o.out.rowwise) + bytes_of(o.out.columnwise) + bytes_of(o.sum);
    for (const Scales& scales : {o.out.rowwise_scale_inv, o.out.columnwise_scale_inv}) {
      if (test.has_block_scales())
        bytes += scales.rows * scales.cols * (test.scaling == Scaling::MXFP8 ? 1 : sizeof(float));
    }
  }
  return bytes;
}

// Whole panels of rows, so that a width sweep does not also sweep the pitch of the transposed output.
Shape shape_of_width(const Case& c, int64_t width, Formats formats) {
  constexpr int64_t kPanel = 128;
  const auto panel_bytes = static_cast<double>(Problem(c, {kPanel, width}, formats).least_bytes());
  return {kPanel * std::max<int64_t>(std::llround(200e6 / panel_bytes), 1), width};
}

}  // namespace fuse8::cli
