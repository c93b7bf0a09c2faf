#include "ops/checker.hpp"

#include <cstdlib>
#include <string_view>

#include "core/workspace.hpp"
#include "cuda/backend.hpp"

namespace fuse8::ops {
namespace {

// Kernels number tiles in 31 bits, and a gated gradient doubles the count. No memory holds that many.
constexpr double kMostTiles = 0x1p30 - 1;
constexpr double kMostBytes = 0x1p56;

bool allows(Types types, DType dtype) {
  switch (types) {
    case Types::F32:
      return dtype == DType::F32;
    case Types::HighPrecision:
      return is_high_precision(dtype);
    case Types::Fp8:
      return is_fp8(dtype);
    case Types::Floating:
      return dtype < DType::Byte;
    case Types::I64:
      return dtype == DType::I64;
    default:
      return dtype <= DType::Byte;
  }
}

const char* list(Types types) {
  constexpr const char* kLists[] = {"F32",
                                    "F32, F16 or BF16",
                                    "E4M3 or E5M2",
                                    "F32, F16, BF16, E4M3 or E5M2",
                                    "F32, F16, BF16, E4M3, E5M2 or Byte",
                                    "I64"};
  return kLists[static_cast<int>(types)];
}

bool too_large(const ConstView& view) {
  const auto rows = static_cast<double>(view.rows);
  const auto cols = static_cast<double>(view.cols);
  return (rows / kTile + 1) * (cols / kTile + 1) > kMostTiles ||
         rows * static_cast<double>(view.row_stride) * size_of(view.dtype) > kMostBytes;
}

bool residence_is_checked() {
  static const bool checked = [] {
    const char* setting = std::getenv("FUSE8_CHECK");
    return setting != nullptr && std::string_view(setting) == "1";
  }();
  return checked;
}

}  // namespace

void Checker::raise(const std::string& reason) const {
  if (tensor_ >= 0) fail("{}: tensor {}: {}", operation_, tensor_, reason);
  fail("{}: {}", operation_, reason);
}

void Checker::dtype(const char* name, DType dtype, Types types) const {
  if (!allows(types, dtype)) refuse("{} is {}, but it must be {}", name, name_of(dtype), list(types));
}

void Checker::same_dtype(const char* name, DType dtype, const char* other, DType other_dtype) const {
  if (dtype != other_dtype) {
    refuse("{} is {}, but it must be {} like {}", name, name_of(dtype), name_of(other_dtype), other);
  }
}

void Checker::absent(const char* name, bool present, const char* reason) const {
  if (present) refuse("{} is given, but it must be left out: {}", name, reason);
}

void Checker::pointer(const char* name, const void* data, const char* reason) const {
  if (mode_ == Mode::Call && data == nullptr) refuse("{} is null, but {}", name, reason);
}

void Checker::sm_budget(int budget) const {
  if (budget < 0) refuse("sm_budget is {}, but it must be positive, or 0 for all SMs", budget);
}

void Checker::input(const char* name, const ConstView& view, Types types, std::optional<Extent> extent,
                    unsigned in_place) {
  matrix(name, view, types, extent, Access::Read, in_place);
}

void Checker::output(const char* name, const View& view, Types types, Extent extent, unsigned in_place) {
  matrix(name, view, types, extent, Access::Write, in_place);
}

void Checker::matrix(const char* name, const ConstView& view, Types types, std::optional<Extent> extent,
                     Access access, unsigned in_place) {
  if (extent && (view.rows != extent->rows || view.cols != extent->cols)) {
    if (!view.present()) refuse("{} is missing; it must be [{}, {}]", name, extent->rows, extent->cols);
    refuse("{} is [{}, {}], but it must be [{}, {}]", name, view.rows, view.cols, extent->rows, extent->cols);
  }
  dtype(name, view.dtype, types);
  if (view.rows < 0 || view.cols < 0) {
    refuse("{} is [{}, {}], but no extent may be negative", name, view.rows, view.cols);
  }
  const bool repeats = access == Access::Read && view.row_stride == 0;
  if (view.row_stride < 0 || (view.rows > 1 && view.row_stride < view.cols && !repeats)) {
    refuse("{} has row_stride {}, but it must be at least its {} columns", name, view.row_stride, view.cols);
  }
  if (too_large(view)) {
    refuse(
        "{} is [{}, {}] with row_stride {}, which is too large: the limits are 2^30 tiles of 128 x 128 and "
        "2^56 bytes",
        name, view.rows, view.cols, view.row_stride);
  }
  if (device_owner_ == nullptr) {
    device_owner_ = name;
    device_ = view.device;
  }
  if (view.rows == 0 || view.cols == 0) return;
  if (view.device != device_) {
    refuse("{} is on device {}, but it must be on {} like {}", name, name_of(view.device), name_of(device_),
           device_owner_);
  }
  if (mode_ == Mode::Query) return;
  if (view.data == nullptr)
    refuse("{} is null, but it needs memory for [{}, {}]", name, view.rows, view.cols);
  const auto size = static_cast<std::uintptr_t>(size_of(view.dtype));
  add({name, reinterpret_cast<std::uintptr_t>(view.data), static_cast<std::uintptr_t>(view.rows),
       static_cast<std::uintptr_t>(view.cols) * size, static_cast<std::uintptr_t>(view.row_stride) * size,
       access, in_place},
      size_of(view.dtype));
}

void Checker::memory(const char* name, const void* data, std::int64_t bytes, int alignment, Access access,
                     unsigned in_place) {
  if (mode_ == Mode::Query || data == nullptr || bytes == 0) return;
  add({name, reinterpret_cast<std::uintptr_t>(data), 1, static_cast<std::uintptr_t>(bytes), 0, access,
       in_place},
      alignment);
}

void Checker::block(const char* name, const Workspace& block, std::size_t bytes, int alignment,
                    Access access) {
  if (mode_ == Mode::Query || bytes == 0) return;
  if (block.bytes < bytes) refuse("{} has {} bytes, but it needs {}", name, block.bytes, bytes);
  if (block.data == nullptr) refuse("{} is null, but it needs {} bytes", name, bytes);
  memory(name, block.data, static_cast<std::int64_t>(bytes), alignment, access);
}

void Checker::add(const Region& region, int alignment) {
  if ((region.begin & static_cast<std::uintptr_t>(alignment - 1)) != 0) {
    refuse("{} is at {:#x}, but it must be aligned to its {}-byte elements", region.name, region.begin,
           alignment);
  }
  const std::uintptr_t end = region.end();
  for (std::size_t k = 0; k < region_count_; ++k) {
    const Region& other = regions_[k];
    if (other.begin < end && region.begin < ends_[k] && conflict(region, other)) {
      refuse("{} at {:#x} overlaps {} at {:#x}, but each needs memory of its own", region.name, region.begin,
             other.name, other.begin);
    }
  }
  ends_.at(region_count_) = end;
  regions_[region_count_++] = region;
}

void Checker::finish(const Context& context, std::size_t workspace_bytes) {
  sm_budget(context.sm_budget);
  scalar("noop", context.noop, Access::Read);
  block("workspace", context.workspace, workspace_bytes, 1, Access::Write);
  if (residence_is_checked()) check_residence();
}

// One driver call for each pointer, which is why it is optional.
void Checker::check_residence() const {
  for (std::size_t k = 0; k < region_count_; ++k) {
    const Region& region = regions_[k];
    // NOLINTNEXTLINE(performance-no-int-to-ptr)
    const auto* address = reinterpret_cast<const void*>(region.begin);
    if (!cuda::can_reach(device_, address)) {
      refuse("{} is in the memory of {}, but the call runs on {}", region.name,
             name_of(cuda::device_of(address)), name_of(device_));
    }
  }
}

}  // namespace fuse8::ops
