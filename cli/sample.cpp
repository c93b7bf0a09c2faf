#include "cli/sample.hpp"

#include <algorithm>
#include <map>
#include <random>

#include "support/reference.hpp"

namespace fuse8::cli {
namespace {

// Elements to spend on rows, and again on columns.
constexpr std::int64_t kBudget = 16384;

// The reference decodes slowly, so each code of the narrow formats goes through it once.
const std::vector<double>& decoding_table(DType dtype) {
  static std::map<DType, std::vector<double>> tables;
  std::vector<double>& table = tables[dtype];
  if (table.empty()) {
    table.resize(std::size_t{1} << (8 * size_of(dtype)));
    for (std::size_t code = 0; code < table.size(); ++code) {
      table[code] = reference::decode(dtype, static_cast<std::uint32_t>(code));
    }
  }
  return table;
}

template <class Stored, class Decode>
void fetch_as(Machine& machine, const ConstView& view, std::vector<double>& values, const Decode& decode) {
  std::vector<Stored> stored(values.size());
  machine.fetch(view, stored.data());
  std::transform(stored.begin(), stored.end(), values.begin(), decode);
}

std::int64_t tile_side(const Case& c) {
  return c.scaling == Scaling::Block1D || c.scaling == Scaling::Block2D ? 128 : 32;
}

Patch tile_around(std::int64_t i, std::int64_t j, std::int64_t side, Shape shape) {
  const std::int64_t row = i / side * side;
  const std::int64_t col = j / side * side;
  return {row, std::min(side, shape.rows - row), col, std::min(side, shape.cols - col)};
}

}  // namespace

Grid<double> fetch(Machine& machine, const ConstView& view, const Patch& patch) {
  Grid<double> grid(patch);
  if (!view.present()) return grid;
  ConstView part = view.columns(patch.col, patch.cols);
  part.data = static_cast<const std::byte*>(part.data) + patch.row * view.row_stride * size_of(view.dtype);
  part.rows = patch.rows;
  if (view.dtype == DType::F32) {
    fetch_as<float>(machine, part, grid.cells, [](float value) { return static_cast<double>(value); });
    return grid;
  }
  const std::vector<double>& table = decoding_table(view.dtype);
  const auto decode = [&](std::size_t code) { return table[code]; };
  if (is_fp8(view.dtype)) {
    fetch_as<std::uint8_t>(machine, part, grid.cells, decode);
  } else {
    fetch_as<std::uint16_t>(machine, part, grid.cells, decode);
  }
  return grid;
}

Patch last_tile(const Case& c, Shape shape) {
  return tile_around(shape.rows - 1, shape.cols - 1, tile_side(c), shape);
}

std::vector<Patch> choose_patches(const Case& c, Shape shape) {
  std::mt19937_64 random(static_cast<std::uint64_t>(shape.rows * 31 + shape.cols));
  const auto below = [&](std::int64_t count) {
    return static_cast<std::int64_t>(random() % static_cast<std::uint64_t>(count));
  };
  // Lines in the order in which the budget buys them.
  const auto lines = [&](std::int64_t count, std::int64_t length) {
    std::vector<std::int64_t> chosen{below(count), count - 1, 0, below(count)};
    chosen.resize(static_cast<std::size_t>(std::clamp<std::int64_t>(kBudget / length, 1, 4)));
    return chosen;
  };

  if (c.needs_whole_rows())
    return {{below(shape.rows), 1, 0, shape.cols}, {shape.rows - 1, 1, 0, shape.cols}};
  const std::int64_t inner_row = below(shape.rows);
  std::vector<Patch> patches{last_tile(c, shape),
                             tile_around(inner_row, below(shape.cols), tile_side(c), shape)};
  for (const std::int64_t i : lines(shape.rows, shape.cols)) patches.push_back({i, 1, 0, shape.cols});
  const bool sums = c.dbias || c.op == Op::NormBackward;
  const std::int64_t height = sums ? shape.rows : std::min(shape.rows, kBudget);
  for (const std::int64_t j : lines(shape.cols, height))
    patches.push_back({shape.rows - height, height, j, 1});
  return patches;
}

}  // namespace fuse8::cli
