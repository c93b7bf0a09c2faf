// What a cuDNN plan may depend on.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>

#include "fuse8/norm.hpp"

namespace fuse8::plan {

struct Key {
  std::int64_t cols = 0;
  std::int64_t rows = 0;
  int device = 0;
  int sm_budget = 0;
  // Direction, options, and each view's presence and dtype: one byte each.
  std::array<std::uint8_t, 16> traits{};

  friend bool operator==(const Key&, const Key&) = default;
};

struct KeyHash {
  std::size_t operator()(const Key& key) const;
};

Key make_key(const NormForward& args, const NormOptions& options, int sm_budget);
Key make_key(const NormBackward& args, const NormOptions& options, int sm_budget);

}  // namespace fuse8::plan
