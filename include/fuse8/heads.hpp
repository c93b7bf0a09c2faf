// Attention's heads in a packed projection, and how rotary embedding turns them.
#pragma once

#include <cstdint>

#include "fuse8/view.hpp"

namespace fuse8 {

/// A packed row is `groups` runs of heads: in each, `queries` of q, `keys` of k and `values` of v.
struct Heads {
  int size = 0;     ///< From 1 to 512.
  int queries = 0;  ///< At least 1.
  int keys = 0;
  int values = 0;
  int groups = 1;

  /// The widths of q, k and v on their own, and of the packed row.
  [[nodiscard]] constexpr std::int64_t q_cols() const { return std::int64_t{groups} * queries * size; }
  [[nodiscard]] constexpr std::int64_t k_cols() const { return std::int64_t{groups} * keys * size; }
  [[nodiscard]] constexpr std::int64_t v_cols() const { return std::int64_t{groups} * values * size; }
  [[nodiscard]] constexpr std::int64_t cols() const { return q_cols() + k_cols() + v_cols(); }
};

enum class Pairing : std::uint8_t {
  Halves,       ///< Element i turns with element i + width / 2.
  Interleaved,  ///< Element 2i turns with element 2i + 1.
};

/// Each pair (a, b) of a head of q or k becomes (a cos - b sin, b cos + a sin).
struct Rotation {
  int width = 0;  ///< The leading elements of a head that turn: even, and 0 for none.
  Pairing pairing = Pairing::Halves;
  /// Alike, in F32, F16 or BF16, with a column for each pair or for each element. Token t takes row t % rows,
  /// so they hold either the positions that all sequences share or a row for every token.
  ConstView cos{};
  ConstView sin{};
};

}  // namespace fuse8
