// Where each block's scale is stored.
//
// Both directions are described alike. A `line` is a row for rowwise data and a column for columnwise data,
// and `block` counts blocks along that line.
#pragma once

#include "fuse8/format.hpp"
#include "numerics/scalar.hpp"

namespace fuse8::numerics {

inline constexpr Scaling kLastScaling = Scaling::MXFP8_2D;

// Whether a scaling's format passes `test`. The answers are a constant, so a kernel pays for one shift.
template <class Test>
FUSE8_INLINE constexpr bool has_format(Scaling scaling, Test /*test*/) {
  constexpr unsigned kAnswers = [] {
    unsigned bits = 0;
    for (unsigned s = 0; s <= static_cast<unsigned>(kLastScaling); ++s) {
      bits |= unsigned{Test{}(format_of(static_cast<Scaling>(s)))} << s;
    }
    return bits;
  }();
  return (kAnswers >> (static_cast<unsigned>(scaling) % 32) & 1U) != 0;
}

FUSE8_INLINE constexpr bool is_mx(Scaling s) {
  return has_format(s, [](Format format) { return format.scale_type == ScaleType::E8M0; });
}
FUSE8_INLINE constexpr bool is_square(Scaling s) {
  return has_format(s, [](Format format) { return format.block_rows > 1; });
}
FUSE8_INLINE constexpr bool is_blockwise(Scaling s) {
  return has_format(s, [](Format format) { return format.is_blockwise(); });
}
FUSE8_INLINE constexpr int block_length(Scaling s) { return is_mx(s) ? 32 : 128; }

FUSE8_INLINE constexpr std::int64_t ceil_div(std::int64_t n, std::int64_t k) { return (n + k - 1) / k; }
FUSE8_INLINE constexpr std::int64_t round_up(std::int64_t n, std::int64_t k) { return ceil_div(n, k) * k; }

struct Extent {
  std::int64_t rows;
  std::int64_t cols;
};

// The part of a blockwise scaling's compact scale matrix that holds scales; the rest is padding.
FUSE8_INLINE constexpr Extent used_scales(Scaling scaling, Direction direction, Extent matrix) {
  const bool rowwise = direction == Direction::Rowwise;
  const std::int64_t lines = rowwise ? matrix.rows : matrix.cols;
  const std::int64_t blocks = ceil_div(rowwise ? matrix.cols : matrix.rows, block_length(scaling));
  if (scaling == Scaling::Block2D) return {ceil_div(lines, 128), blocks};
  return is_mx(scaling) && rowwise ? Extent{lines, blocks} : Extent{blocks, lines};
}

struct ScaleLayout {
  Scaling scaling;
  Direction direction;
  bool swizzled;

  // The element offset in a scale matrix of this `shape`. MXFP8 matrices are padded to whole 128 x 128 tiles
  // of data, so there it is valid for every line and block of a tile.
  [[nodiscard]] FUSE8_INLINE std::int64_t offset(Extent shape, std::int64_t line, std::int64_t block) const {
    const bool rowwise = direction == Direction::Rowwise;
    if (swizzled) {
      const std::int64_t tiles_per_line = (rowwise ? shape.cols : shape.rows) >> 2;
      const std::int64_t tile = tiles_per_line * (line >> 7) + (block >> 2);
      return 512 * tile + 16 * (line & 31) + 4 * ((line >> 5) & 3) + (block & 3);
    }
    if (scaling == Scaling::Block2D) return (line >> 7) * shape.cols + block;
    return is_mx(scaling) && rowwise ? line * shape.cols + block : block * shape.cols + line;
  }
};

}  // namespace fuse8::numerics
