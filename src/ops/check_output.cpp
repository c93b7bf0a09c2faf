#include "ops/check_output.hpp"

#include "core/sources.hpp"
#include "ops/check_source.hpp"

namespace fuse8 {

ScaleShape scale_shape(Scaling scaling, Direction direction, std::int64_t rows, std::int64_t cols) {
  const ops::Checker check("scale_shape", ops::Mode::Query);
  check.enumerator("scaling", scaling, numerics::kLastScaling);
  check.enumerator("direction", direction, Direction::Columnwise);
  if (rows < 0 || cols < 0) check.refuse("the matrix is [{}, {}], but no extent may be negative", rows, cols);
  if (!numerics::is_blockwise(scaling)) return {1, 1, sizeof(float)};
  // Far beyond what any operation takes, but the products below stay within 63 bits.
  if ((static_cast<double>(rows) + 128) * (static_cast<double>(cols) + 128) > 0x1p56) {
    check.refuse("the matrix is [{}, {}], which is too large: the limit is 2^56 elements", rows, cols);
  }

  using numerics::round_up;
  const numerics::Extent used = numerics::used_scales(scaling, direction, {rows, cols});
  if (!numerics::is_mx(scaling)) {
    return {used.rows, round_up(used.cols, 4), used.rows * round_up(used.cols, 4) * size_of(DType::F32)};
  }
  const bool rowwise = direction == Direction::Rowwise;
  const std::int64_t padded_rows = round_up(used.rows, rowwise ? 128 : 4);
  const std::int64_t padded_cols = round_up(used.cols, rowwise ? 4 : 128);
  return {padded_rows, padded_cols, padded_rows * padded_cols};
}

namespace ops {
namespace {

void check_data(Checker& check, const OutputNames& names, const Output& out, Extent matrix) {
  const Types types = out.scaling == Scaling::PerTensor ? Types::Floating : Types::Fp8;
  if (out.rowwise.present()) check.output(names.rowwise, out.rowwise, types, matrix, kElementwise);
  if (out.columnwise.present()) {
    const Extent stored = numerics::is_mx(out.scaling) ? matrix : Extent{matrix.cols, matrix.rows};
    check.output(names.columnwise, out.columnwise, types, stored);
    if (out.rowwise.present()) {
      check.same_dtype(names.columnwise, out.columnwise.dtype, names.rowwise, out.rowwise.dtype);
    }
  }
}

void check_block_scales(Checker& check, const char* name, const Output& out, Direction direction,
                        Extent matrix) {
  const bool rowwise = direction == Direction::Rowwise;
  const Scales& scales = rowwise ? out.rowwise_scale_inv : out.columnwise_scale_inv;
  if ((rowwise ? out.rowwise : out.columnwise).present()) {
    check_scales(check, name, scales, out.scaling, direction, matrix, Access::Write);
  } else {
    check.absent(name, scales.data != nullptr, "there is no data in that direction");
  }
}

}  // namespace

void check_scaling(const Checker& check, Scaling scaling, bool swizzled) {
  check.enumerator("scaling", scaling, numerics::kLastScaling);
  if (swizzled && !numerics::is_mx(scaling)) {
    check.refuse("swizzled is set with {} scaling, but only MXFP8 scales can be swizzled", name_of(scaling));
  }
}

void check_rule(const Checker& check, const ScaleRule& rule) {
  if (!(rule.amax_epsilon >= 0.0F)) {
    check.refuse("rule.amax_epsilon is {}, but it must be 0 or more", rule.amax_epsilon);
  }
}

void check_scales(Checker& check, const char* name, const ConstScales& scales, Scaling scaling,
                  Direction direction, Extent matrix, Access access) {
  if (!numerics::is_blockwise(scaling)) {
    if (scales.data != nullptr && (scales.rows != 1 || scales.cols != 1)) {
      check.refuse("{} is [{}, {}], but {} scaling needs [1, 1]", name, scales.rows, scales.cols,
                   name_of(scaling));
    }
    check.scalar(name, scales.data, access == Access::Write ? Access::Shared : access);
    return;
  }
  const ScaleShape usual = scale_shape(scaling, direction, matrix.rows, matrix.cols);
  if (usual.bytes == 0 && scales.data == nullptr) return;
  // F32 scales may have any padding; the MXFP8 layouts depend on theirs.
  const bool mx = numerics::is_mx(scaling);
  const Extent least =
      mx ? Extent{usual.rows, usual.cols} : numerics::used_scales(scaling, direction, matrix);
  const bool fits = mx ? scales.rows == least.rows && scales.cols == least.cols
                       : scales.rows >= least.rows && scales.cols >= least.cols;
  if (!fits) {
    check.refuse("{} is [{}, {}], but {} scaling of a [{}, {}] matrix needs [{}, {}]", name, scales.rows,
                 scales.cols, name_of(scaling), matrix.rows, matrix.cols, usual.rows, usual.cols);
  }
  constexpr std::int64_t kLongest = std::int64_t{1} << 30;
  if (scales.rows > kLongest || scales.cols > kLongest) {
    check.refuse("{} is [{}, {}], but no extent may exceed {}", name, scales.rows, scales.cols, kLongest);
  }
  check.pointer(name, scales.data, "a block scaling needs memory for its scales");
  const int size = mx ? 1 : size_of(DType::F32);
  check.memory(name, scales.data, scales.rows * scales.cols * size, size, access);
}

void check_output(Checker& check, const OutputNames& names, const Output& out, Extent matrix,
                  bool has_other_results) {
  check_scaling(check, out.scaling, out.swizzled);
  check_rule(check, out.rule);
  const bool per_tensor = out.scaling == Scaling::PerTensor;

  const bool has_results = per_tensor && (out.amax != nullptr || has_other_results);
  if (!has_data(out) && !has_results && (matrix.rows != 0 || matrix.cols != 0)) {
    check.refuse(
        "{} has neither rowwise nor columnwise data, but it needs one of them for the [{}, {}] result",
        names.whole, matrix.rows, matrix.cols);
  }
  check_data(check, names, out, matrix);

  if (!per_tensor) check.absent(names.scale, out.scale != nullptr, "only PerTensor scaling takes a scale");
  const DType dtype = out.columnwise.present() ? out.columnwise.dtype : out.rowwise.dtype;
  if (!is_fp8(dtype)) {
    constexpr const char* kReason = "only FP8 data is scaled";
    check.absent(names.scale, out.scale != nullptr, kReason);
    check.absent(names.rowwise_scale_inv, out.rowwise_scale_inv.data != nullptr, kReason);
    check.absent(names.columnwise_scale_inv, out.columnwise_scale_inv.data != nullptr, kReason);
  }
  if (out.scaling == Scaling::Current || out.scaling == Scaling::FromAmax) {
    check.pointer(names.amax, out.amax, "Current and FromAmax scaling need one");
  }
  check.scalar(names.scale, out.scale, Access::Read);
  check.scalar(names.amax, out.amax, out.scaling == Scaling::FromAmax ? Access::Read : Access::Write);

  if (numerics::is_blockwise(out.scaling)) {
    check_block_scales(check, names.rowwise_scale_inv, out, Direction::Rowwise, matrix);
    check_block_scales(check, names.columnwise_scale_inv, out, Direction::Columnwise, matrix);
  } else {
    check_scales(check, names.rowwise_scale_inv, out.rowwise_scale_inv, out.scaling, {}, matrix,
                 Access::Write);
    check_scales(check, names.columnwise_scale_inv, out.columnwise_scale_inv, out.scaling, {}, matrix,
                 Access::Write);
  }
}

void check_sums(Checker& check, const char* name, const View& out, bool accumulate, std::int64_t cols) {
  check.output(name, out, Types::HighPrecision, {1, cols});
  if (accumulate && out.dtype != DType::F32) {
    check.refuse("{} is {}, but it must be F32 to accumulate", name, name_of(out.dtype));
  }
}

}  // namespace ops
}  // namespace fuse8
