#include "ops/check_list.hpp"

#include <algorithm>
#include <cstddef>
#include <cstdint>
#include <vector>

#include "ops/check_output.hpp"

namespace fuse8::ops {
namespace {

enum class Part : std::uint8_t { X, Rowwise, Columnwise, RowwiseScales, ColumnwiseScales, Scale, Amax };
constexpr std::size_t kParts = 7;

// From a part's first byte to its last. It is smaller than a `Region`, and so quicker to sort.
struct Range {
  std::uintptr_t begin;
  std::uintptr_t end;
  std::uint32_t tensor;
  Part part;
};

Region matrix_region(const char* name, const ConstView& view, Access access) {
  const auto size = static_cast<std::uintptr_t>(size_of(view.dtype));
  return {name,
          reinterpret_cast<std::uintptr_t>(view.data),
          static_cast<std::uintptr_t>(view.rows),
          static_cast<std::uintptr_t>(view.cols) * size,
          static_cast<std::uintptr_t>(view.row_stride) * size,
          access,
          0};
}

Region scalar_region(const char* name, const float* data, Access access) {
  return {name, reinterpret_cast<std::uintptr_t>(data), 1, sizeof(float), 0, access, 0};
}

Region scales_region(const char* name, const Scales& scales, Scaling scaling) {
  const std::uintptr_t size = numerics::is_mx(scaling) ? 1 : sizeof(float);
  const auto bytes =
      static_cast<std::uintptr_t>(scales.rows) * static_cast<std::uintptr_t>(scales.cols) * size;
  return {name, reinterpret_cast<std::uintptr_t>(scales.data), 1, bytes, 0, Access::Write, 0};
}

// Inlined, each use with a known part keeps one case.
[[gnu::always_inline]] inline Region region_of(const ConstView& x, const Output& out, Part part) {
  switch (part) {
    case Part::X:
      return matrix_region("x", x, Access::Read);
    case Part::Rowwise:
      return matrix_region(kOut.rowwise, out.rowwise, Access::Write);
    case Part::Columnwise:
      return matrix_region(kOut.columnwise, out.columnwise, Access::Write);
    case Part::RowwiseScales:
      return scales_region(kOut.rowwise_scale_inv, out.rowwise_scale_inv, out.scaling);
    case Part::ColumnwiseScales:
      return scales_region(kOut.columnwise_scale_inv, out.columnwise_scale_inv, out.scaling);
    case Part::Scale:
      return scalar_region(kOut.scale, out.scale, Access::Read);
    default:
      return scalar_region(kOut.amax, out.amax,
                           out.scaling == Scaling::FromAmax ? Access::Read : Access::Shared);
  }
}

template <Part kPart>
void add(std::vector<Range>& ranges, const ConstView& x, const Output& out, std::size_t tensor) {
  const Region region = region_of(x, out, kPart);
  if (region.begin == 0 || region.rows == 0 || region.row_bytes == 0) return;
  ranges.push_back({region.begin, region.end(), static_cast<std::uint32_t>(tensor), kPart});
}

std::vector<Range> sorted_ranges(std::span<const ConstView> inputs, std::span<const Output> outputs) {
  std::vector<Range> ranges;
  ranges.reserve(kParts * inputs.size());
  for (std::size_t k = 0; k < inputs.size(); ++k) {
    const ConstView& x = inputs[k];
    const Output& out = outputs[k];
    add<Part::X>(ranges, x, out, k);
    add<Part::Rowwise>(ranges, x, out, k);
    add<Part::Columnwise>(ranges, x, out, k);
    add<Part::RowwiseScales>(ranges, x, out, k);
    // Listing a repeated scalar once keeps a shared amax from making every pair a candidate.
    if (numerics::is_blockwise(out.scaling) || out.columnwise_scale_inv.data != out.rowwise_scale_inv.data) {
      add<Part::ColumnwiseScales>(ranges, x, out, k);
    }
    if (k == 0 || out.scale != outputs[k - 1].scale) add<Part::Scale>(ranges, x, out, k);
    if (k == 0 || out.amax != outputs[k - 1].amax) add<Part::Amax>(ranges, x, out, k);
  }
  std::sort(ranges.begin(), ranges.end(), [](const Range& a, const Range& b) { return a.begin < b.begin; });
  return ranges;
}

}  // namespace

void check_apart(const char* operation, std::span<const ConstView> inputs, std::span<const Output> outputs) {
  if (inputs.size() < 2) return;
  const std::vector<Range> ranges = sorted_ranges(inputs, outputs);
  for (std::size_t i = 0; i < ranges.size(); ++i) {
    for (std::size_t j = i + 1; j < ranges.size() && ranges[j].begin < ranges[i].end; ++j) {
      if (ranges[i].tensor == ranges[j].tensor) continue;
      const bool in_order = ranges[i].tensor < ranges[j].tensor;
      const Range& earlier = ranges[in_order ? i : j];
      const Range& later = ranges[in_order ? j : i];
      const Region first = region_of(inputs[earlier.tensor], outputs[earlier.tensor], earlier.part);
      const Region second = region_of(inputs[later.tensor], outputs[later.tensor], later.part);
      if (conflict(first, second)) {
        fail("{}: tensor {}: {} at {:#x} overlaps {} of tensor {} at {:#x}, but each needs memory of its own",
             operation, later.tensor, second.name, second.begin, first.name, earlier.tensor, first.begin);
      }
    }
  }
}

}  // namespace fuse8::ops
