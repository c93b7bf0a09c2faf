// Small rectangles of device matrices, brought to the host as doubles.
#pragma once

#include <cstddef>
#include <cstdint>
#include <vector>

#include "cli/cases.hpp"
#include "cli/machine.hpp"

namespace fuse8::cli {

struct Patch {
  std::int64_t row = 0;
  std::int64_t rows = 0;
  std::int64_t col = 0;
  std::int64_t cols = 0;

  [[nodiscard]] Patch transposed() const { return {col, cols, row, rows}; }
  // The matching stretch of a vector with one element for each column, or for each row.
  [[nodiscard]] Patch per_column() const { return {0, 1, col, cols}; }
  [[nodiscard]] Patch per_row() const { return {0, 1, row, rows}; }

  template <class Visit>
  void for_each(const Visit& visit) const {
    for (std::int64_t i = row; i < row + rows; ++i) {
      for (std::int64_t j = col; j < col + cols; ++j) visit(i, j);
    }
  }
};

// The elements of a patch, addressed by their place in the whole matrix.
template <class T>
struct Grid {
  explicit Grid(const Patch& area) : patch(area), cells(static_cast<std::size_t>(area.rows * area.cols)) {}

  T& operator()(std::int64_t i, std::int64_t j) { return cells[offset(i, j)]; }
  const T& operator()(std::int64_t i, std::int64_t j) const { return cells[offset(i, j)]; }

  Patch patch;
  std::vector<T> cells;

 private:
  [[nodiscard]] std::size_t offset(std::int64_t i, std::int64_t j) const {
    return static_cast<std::size_t>((i - patch.row) * patch.cols + j - patch.col);
  }
};

// A view that is left out reads as zeros.
Grid<double> fetch(Machine& machine, const ConstView& view, const Patch& patch);

// The tile of whole scale blocks that holds the last element.
Patch last_tile(const Case& c, Shape shape);

// Whole rows, columns and tiles, at the edges and inside: some 50,000 elements, and the same on every run.
// A case with column sums gets its columns whole.
std::vector<Patch> choose_patches(const Case& c, Shape shape);

}  // namespace fuse8::cli
