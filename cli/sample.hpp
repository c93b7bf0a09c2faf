// Small rectangles of device matrices, brought to the host as doubles.
#pragma once

#include "cli/cases.hpp"
#include "cli/machine.hpp"

namespace fuse8::cli {

struct Patch {
  int64_t row, rows, col, cols;

  void for_each(const auto& visit) const {
    for (int64_t i = row; i < row + rows; ++i) {
      for (int64_t j = col; j < col + cols; ++j) visit(i, j);
    }
  }
};

// The elements of a patch, addressed by their place in the whole matrix.
template <class T>
struct Grid {
  Patch patch;
  std::vector<T> cells = std::vector<T>(patch.rows * patch.cols);

  T& operator()(int64_t i, int64_t j) { return cells[(i - patch.row) * patch.cols + j - patch.col]; }
  const T& operator()(int64_t i, int64_t j) const {
    return cells[(i - patch.row) * patch.cols + j - patch.col];
  }
};

// One patch of any matrix.
struct Sample : Patch {
  Machine* machine;

  // A view that is left out reads as zeros.
  Grid<double> operator()(const ConstView& view) const;
  [[nodiscard]] Sample moved(const Patch& other) const { return {other, machine}; }
  // The matching stretch of a vector with one element for each column, or for each row.
  [[nodiscard]] Sample per_column() const { return moved({0, 1, col, cols}); }
  [[nodiscard]] Sample per_row() const { return moved({0, 1, row, rows}); }
};

// Whole rows, columns and tiles, at the edges and inside: some 50,000 elements, and the same on every run. A
// case with column sums gets its columns whole. The first holds the last element.
std::vector<Patch> choose_patches(const Case& c, Shape shape);

}  // namespace fuse8::cli
