#include "cli/sample.hpp"

#include <algorithm>
#include <cstring>
#include <map>
#include <random>

#include "support/reference.hpp"

namespace fuse8::cli {

Grid<double> Sample::operator()(const ConstView& view) const {
  Grid<double> grid{*this};
  if (!view.present()) return grid;
  ConstView part = view.columns(row * view.row_stride + col, cols);
  part.rows = rows;
  const std::size_t size = size_of(view.dtype);
  std::vector<std::byte> bytes(grid.cells.size() * size);
  machine->fetch(part, bytes.data());
  // The reference decodes slowly, so each code of the narrow formats goes through it once.
  static std::map<DType, std::vector<double>> tables;
  std::vector<double>& table = tables[view.dtype];
  for (auto code = static_cast<std::uint32_t>(table.size()); size < 4 && code < 1U << 8 * size; ++code)
    table.push_back(reference::decode(view.dtype, code));
  for (std::size_t k = 0; k < grid.cells.size(); ++k) {
    std::uint32_t code = 0;
    std::memcpy(&code, &bytes[k * size], size);
    grid.cells[k] = size < 4 ? table[code] : static_cast<double>(std::bit_cast<float>(code));
  }
  return grid;
}

std::vector<Patch> choose_patches(const Case& c, Shape shape) {
  constexpr int64_t kBudget = 16384;  // Elements to spend on rows, and again on columns.
  std::mt19937_64 random(static_cast<std::uint64_t>(shape.rows * 31 + shape.cols));
  const auto below = [&](int64_t count) { return static_cast<int64_t>(random() % count); };
  if (c.needs_whole_rows())
    return {{shape.rows - 1, 1, 0, shape.cols}, {below(shape.rows), 1, 0, shape.cols}};

  // A tile of whole scale blocks.
  const auto tile_around = [&](int64_t i, int64_t j) {
    const int64_t side = c.scaling == Scaling::Block1D || c.scaling == Scaling::Block2D ? 128 : 32;
    const int64_t row = i / side * side, col = j / side * side;
    return Patch{row, std::min(side, shape.rows - row), col, std::min(side, shape.cols - col)};
  };
  // Lines in the order in which the budget buys them.
  const auto lines = [&](int64_t count, int64_t length) {
    std::vector<int64_t> chosen{below(count), count - 1, 0, below(count)};
    chosen.resize(static_cast<std::size_t>(std::clamp<int64_t>(kBudget / length, 1, 4)));
    return chosen;
  };

  const int64_t inner_row = below(shape.rows);
  std::vector<Patch> patches{tile_around(shape.rows - 1, shape.cols - 1),
                             tile_around(inner_row, below(shape.cols))};
  for (const int64_t i : lines(shape.rows, shape.cols)) patches.push_back({i, 1, 0, shape.cols});
  const bool sums = c.dbias || c.op == Op::NormBackward;
  const int64_t height = sums ? shape.rows : std::min(shape.rows, kBudget);
  for (const int64_t j : lines(shape.cols, height)) patches.push_back({shape.rows - height, height, j, 1});
  return patches;
}

}  // namespace fuse8::cli
