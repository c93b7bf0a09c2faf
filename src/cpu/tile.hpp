// How a matrix is cut into tiles, and the forms that a tile takes on a thread's stack.
#pragma once

#include <algorithm>

#include "core/workspace.hpp"
#include "cpu/runs.hpp"
#include "numerics/scale_layout.hpp"

namespace fuse8::cpu {

inline constexpr Index kTileElements = Index{kTile} * kTile;

// A rectangle of a matrix: its first element and its extents.
struct Region {
  Index row;
  Index col;
  Index rows;
  Index cols;
};

template <class Void>
BasicView<Void> window(BasicView<Void> view, const Region& region) {
  view.data = address(view, region.row, region.col);
  view.rows = region.rows;
  view.cols = region.cols;
  return view;
}

// A region's FP32 values, with no gaps between the rows.
struct Tile : Region {
  float* values;

  [[nodiscard]] float* line(Index i) const { return values + i * cols; }
};

struct TileGrid {
  numerics::Extent matrix;
  Index height = kTile;
  Index width = kTile;

  // Flat tiles that stay in L1, for work that never looks down a column. Memory streams faster in long runs,
  // but a
  // source with weights wants rows to share them.
  static TileGrid strips(numerics::Extent extent, bool has_weights) {
    static_assert(kLongestRun % kTile == 0, "a strip must not split a block of any scaling");
    const Index run = std::clamp<Index>(extent.cols, kTile, has_weights ? kLongestRun / 4 : kLongestRun);
    return {extent, 2 * kLongestRun / run, run};
  }

  [[nodiscard]] Index down() const { return numerics::ceil_div(matrix.rows, height); }
  [[nodiscard]] Index across() const { return numerics::ceil_div(matrix.cols, width); }
  [[nodiscard]] Index tiles() const { return down() * across(); }
  [[nodiscard]] Index elements() const { return matrix.rows * matrix.cols; }

  // Tiles are numbered row by row.
  [[nodiscard]] Region region(Index tile) const {
    const Index row = tile / across() * height;
    const Index col = tile % across() * width;
    return {row, col, std::min(height, matrix.rows - row), std::min(width, matrix.cols - col)};
  }
};

// A square tile in its stored dtype, on the way to one or both layouts.
class StagedTile {
 public:
  StagedTile(DType dtype, const Region& region) : dtype_(dtype), region_(region) {}

  [[nodiscard]] View view() {
    return View(bytes_, dtype_, region_.rows, region_.cols, Device::cpu()).with_stride(kTile);
  }

  void copy_from(const ConstView& matrix) { copy(window(matrix, region_), view()); }
  void copy_to(const View& matrix) { copy(view(), window(matrix, region_)); }
  void transpose_to(const View& transposed) const {
    kernels().transpose_tile(size_of(dtype_), bytes_, region_.rows, region_.cols,
                             address(transposed, region_.col, region_.row), transposed.row_stride);
  }

 private:
  static void copy(const ConstView& from, const View& to) {
    for (Index i = 0; i < from.rows; ++i) copy_row(from, i, to, i);
  }

  alignas(64) unsigned char bytes_[kTileElements * sizeof(float)];
  DType dtype_;
  Region region_;
};

}  // namespace fuse8::cpu
