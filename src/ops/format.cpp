#include "fuse8/format.hpp"

#include "core/fail.hpp"
#include "numerics/scale_layout.hpp"

namespace fuse8 {

Scaling scaling_of(const Format& format) {
  for (unsigned index = 0; index <= static_cast<unsigned>(numerics::kLastScaling); ++index) {
    const auto scaling = static_cast<Scaling>(index);
    Format candidate = format_of(scaling, format.dtype, format.swizzled);
    candidate.direction = format.direction;
    if (candidate == format) return scaling;
  }
  fail("scaling_of: format has blocks of {} x {} with {} scales, but it must be one that format_of gives",
       format.block_rows, format.block_cols, format.scale_type == ScaleType::F32 ? "F32" : "E8M0");
}

Quantized quantized_in(const Output& out, Direction direction) {
  const bool rowwise = direction == Direction::Rowwise;
  const View& data = rowwise ? out.rowwise : out.columnwise;
  const Scales& own = rowwise ? out.rowwise_scale_inv : out.columnwise_scale_inv;
  const Scales& other = rowwise ? out.columnwise_scale_inv : out.rowwise_scale_inv;
  Format format = format_of(out.scaling, data.dtype, out.swizzled);
  if (!format.transposes()) format.direction = direction;
  return {format, data, !format.is_blockwise() && own.data == nullptr ? other : own};
}

Output output_to(const Quantized& rowwise, const Quantized& columnwise) {
  const Format& format = rowwise.data.present() ? rowwise.format : columnwise.format;
  return {.rowwise = rowwise.data,
          .columnwise = columnwise.data,
          .scaling = scaling_of(format),
          .rowwise_scale_inv = rowwise.scale_inv,
          .columnwise_scale_inv = columnwise.scale_inv,
          .swizzled = format.swizzled};
}

Dequantized values_of(const Quantized& stored) {
  const Format& format = stored.format;
  return {stored.data, scaling_of(format), stored.scale_inv, format.direction, format.swizzled};
}

}  // namespace fuse8
