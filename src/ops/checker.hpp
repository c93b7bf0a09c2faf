// The checks that all operations share. One `Checker` sees every argument of one call.
#pragma once

#include <array>
#include <cstdint>
#include <optional>
#include <string>

#include "core/fail.hpp"
#include "fuse8/context.hpp"
#include "fuse8/view.hpp"
#include "numerics/scale_layout.hpp"
#include "ops/region.hpp"

namespace fuse8::ops {

using numerics::Extent;

enum class Types : std::uint8_t { F32, HighPrecision, Fp8, Floating, Any, I64 };

// A workspace query has no memory yet.
enum class Mode : std::uint8_t { Call, Query };

class Checker {
 public:
  Checker(const char* operation, Mode mode, std::int64_t tensor = -1)
      : operation_(operation), mode_(mode), tensor_(tensor) {}

  template <class... Args>
  [[noreturn]] void refuse(fmt::format_string<Args...> pattern, Args&&... args) const {
    raise(text(pattern, std::forward<Args>(args)...));
  }

  // The first view decides the device. An output may be the very same memory as an input when their
  // `in_place` masks share a bit.
  void input(const char* name, const ConstView& view, Types types, std::optional<Extent> extent = {},
             unsigned in_place = 0);
  void output(const char* name, const View& view, Types types, Extent extent, unsigned in_place = 0);

  // Memory that comes with no view. Null means that it is left out.
  void memory(const char* name, const void* data, std::int64_t bytes, int alignment, Access access,
              unsigned in_place = 0);
  // Opaque memory that the caller has sized. A query does not look at it.
  void block(const char* name, const Workspace& block, std::size_t bytes, int alignment, Access access);
  void scalar(const char* name, const void* data, Access access, unsigned in_place = 0) {
    memory(name, data, sizeof(float), alignof(float), access, in_place);
  }

  void dtype(const char* name, DType dtype, Types types) const;
  void same_dtype(const char* name, DType dtype, const char* other, DType other_dtype) const;
  void absent(const char* name, bool present, const char* reason) const;
  void pointer(const char* name, const void* data, const char* reason) const;
  void sm_budget(int budget) const;

  template <class Enum>
  void enumerator(const char* name, Enum value, Enum last) const {
    if (value > last) {
      refuse("{} is {}, but it must be one of the enumerators 0 to {}", name, static_cast<int>(value),
             static_cast<int>(last));
    }
  }

  // The last step of a call: the context, and how all the memory lies together.
  void finish(const Context& context, std::size_t workspace_bytes = 0);

  [[nodiscard]] const char* operation() const { return operation_; }
  [[nodiscard]] Mode mode() const { return mode_; }
  [[nodiscard]] Device device() const { return device_; }

 private:
  [[noreturn]] void raise(const std::string& reason) const;
  void matrix(const char* name, const ConstView& view, Types types, std::optional<Extent> extent,
              Access access, unsigned in_place);
  void add(const Region& region, int alignment);
  void check_residence() const;

  const char* operation_;
  Mode mode_;
  std::int64_t tensor_;
  const char* device_owner_ = nullptr;
  Device device_{};
  std::size_t region_count_ = 0;
  // Left uninitialised: this is on the path of every call. A chain's backward pass has the most.
  static constexpr std::size_t kMostRegions = 384;
  std::array<Region, kMostRegions> regions_;
  std::array<std::uintptr_t, kMostRegions> ends_;
};

}  // namespace fuse8::ops
