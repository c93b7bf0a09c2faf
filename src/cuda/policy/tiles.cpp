#include "cuda/policy/tiles.hpp"

namespace fuse8::cuda::policy {
namespace {

constexpr int tile_bytes(int element_size) { return kTile * kTile * element_size; }

// The rows from one tile to the next below, for transposed data of this pitch and element size. An overlap
// gains up to 0.3, except for bytes of which every other line starts on a sector anyway.
int row_step(const Card& card, const View& transposed) {
  const int size = size_of(transposed.dtype);
  const bool overlap = card.tuned(Knob::TileOverlap, true) && transposed.cols > kTile &&
                       pitch_of(transposed) % (size == 1 ? 16 : 32) != 0;
  static_assert(kTile - 32 == kLeastTileStep, "the workspace for column sums depends on it");
  return overlap ? kTile - 32 / size : kTile;
}

// An empty matrix has one tile, however wide it is.
TileGrid grid_of(numerics::Extent matrix, int step) {
  if (matrix.rows == 0 || matrix.cols == 0) return {1, Divisor(1), kTile, false, false};
  return {static_cast<std::uint32_t>(numerics::ceil_div(matrix.rows, step)),
          Divisor(static_cast<std::uint32_t>(numerics::ceil_div(matrix.cols, kTile))), step, false, false};
}

struct Inputs {
  bool aligned;
  int matrices = 1;  // That one tile reads.
  Activation f{};
};

Inputs inputs_of(const Values& s) { return {aligned(s.x)}; }
Inputs inputs_of(const Activated& s) { return {aligned(s.x), 1, s.f}; }
Inputs inputs_of(const ActivationGrad& s) { return {all_aligned(s.x, s.grad), 2, s.f}; }
Inputs inputs_of(const Gated& s) { return {all_aligned(s.a, s.b), 2, s.f}; }
Inputs inputs_of(const GatedGrad& s) { return {all_aligned(s.a, s.b, s.grad), 3, s.f}; }
Inputs inputs_of(const Normalized& s) { return {all_aligned(s.x, s.gamma, s.beta)}; }
Inputs inputs_of(const Dequantized& s) { return {aligned(s.data)}; }
Inputs inputs_of(const RotaryGrad& s) {
  return {all_aligned(s.dq, s.dk, s.dv) && aligned(s.heads, s.rotation)};
}

// One input gains 0.01 to 0.08, and a block scaling of several, with two blocks on an SM, 0.01 to 0.04. The
// rest, F32 among them, have enough in flight or no instructions to spare, and would lose up to 0.2.
// With at most two tiles for each SM, a block scaling gains 0.03 with fewer early blocks, and a gradient's
// sums with more. With three, either would lose up to 0.08.
// A first cast of plain values gains up to 0.08 by prefetching its second wave too.
Reach tile_reach(Variant variant, int matrices, bool has_sums, bool is_tiny, bool is_first_cast) {
  if (!variant.aligned || size_of(variant.dtype) == 4) return {};
  const bool in_blocks = variant.sink == SinkKind::Block;
  if (matrices == 1) return {3072, 60, in_blocks && is_tiny ? 25 : 50, is_first_cast ? 1 : 2};
  return in_blocks ? Reach{2560, 0, 25} : Reach{0, 0, has_sums && is_tiny ? 75 : 50};
}

}  // namespace

// Overlapping tiles read their shared rows twice, so nothing may be written in place: only FP8 from wider
// elements is sure not to be. Unaligned kernels have no instructions to spare for it.
TileGrid tile_grid(const Card& card, numerics::Extent matrix, const Output& out, DType input,
                   bool is_aligned) {
  const bool may_overlap =
      is_aligned && is_transposed(out) && sink_of(out) == SinkKind::Fp8 && !is_fp8(input);
  return grid_of(matrix, may_overlap ? row_step(card, out.columnwise) : kTile);
}

int stage_bytes(const Output& out, bool is_aligned) {
  if (!is_aligned && has_data(out) && sink_of(out) != SinkKind::Floats) return tile_bytes(2);
  return is_transposed(out) ? tile_bytes(size_of(out.columnwise.dtype)) : 0;
}

Launch tile_launch(std::int64_t tiles, const Output& out, bool is_aligned, int halves) {
  // Column sums, and a block scaling's maxima.
  const int declared = sink_of(out) == SinkKind::Block ? 26 : 2 + 4 * halves;
  return {.blocks = tiles,
          .threads = kTileThreads,
          .shared_bytes = halves * stage_bytes(out, is_aligned) + shift_bytes(kTileThreads, is_aligned),
          .footprint = {128, declared * 1024}};
}

bool wastes_tiles(numerics::Extent matrix) {
  const auto [rows, cols] = matrix;
  return rows * cols > std::int64_t{kTile} * kTile && (rows < kTile || cols < kTile || cols % kVec != 0);
}

Tiles tiles(const Card& card, const Source& source, const Output& out, bool has_sums) {
  const ConstView& input = leading_view(source);
  const Inputs inputs = std::visit([](const auto& s) { return inputs_of(s); }, source);
  const bool two_halves = std::holds_alternative<GatedGrad>(source);
  const bool is_aligned =
      inputs.aligned && aligned(out) && !(two_halves && stage_bytes(out, true) == tile_bytes(4));
  const bool both_halves = two_halves && takes_both_halves(is_aligned, sink_of(out));
  const Variant variant{input.dtype, is_aligned, sink_of(out), numerics::set_of(inputs.f)};
  const numerics::Extent matrix = both_halves ? numerics::Extent{input.rows, input.cols} : extent_of(source);

  // Column sums are grouped by tile, so their tiles must not depend on any pointer.
  TileGrid grid = tile_grid(card, matrix, out, input.dtype, has_sums ? input.cols % kVec == 0 : is_aligned);
  grid.pair_halves = two_halves && !both_halves;
  grid.backwards = out.scaling == Scaling::FromAmax;
  // A second pass makes way for what the first has left in L2, unless two tiles read the same place. In a
  // single pass that would cost up to 0.1.
  const bool second_pass = out.scaling == Scaling::FromAmax || std::holds_alternative<Normalized>(source);
  const bool streams = second_pass && has_data(out) && !grid.pair_halves && grid.step == kTile;

  Launch launch = tile_launch(tile_count(grid), out, is_aligned, both_halves ? 2 : 1);
  const Reach reach =
      tile_reach(variant, inputs.matrices, has_sums, launch.blocks <= 2 * std::int64_t{card.sm_count},
                 std::holds_alternative<Values>(source) && has_data(out) && !second_pass);
  launch.prefetch = prefetch(card, launch.blocks, both_halves ? 2 : 3,
                             std::int64_t{inputs.matrices} * tile_bytes(size_of(input.dtype)), reach);
  return {variant, matrix, grid, streams, launch};
}

Tiles transpose(const Card& card, const ConstView& x, const View& out, bool has_sums) {
  const int size = size_of(x.dtype);
  const TileGrid grid = grid_of({x.rows, x.cols}, row_step(card, out));
  Launch launch{.blocks = tile_count(grid),
                .threads = kTileThreads,
                .shared_bytes = tile_bytes(size),
                .footprint = {128, 6 * 1024}};
  // Room for just four blocks on an SM gains a long transpose of bytes 0.01 over six.
  if (aligned(x) && grid.step == kTile && !has_sums && launch.blocks > 12 * std::int64_t{card.sm_count})
    launch.shared_bytes = std::max(launch.shared_bytes, 48 * 1024);
  // Up to 0.06, and a short grid gains 0.07 with fewer early blocks. F32 has enough in flight. With fast
  // memory, the nearer reach gains 16-bit elements 0.01 more.
  const int kb = size == 4 ? 0 : size == 2 && card.has_fast_memory() ? 1536 : 2048;
  launch.prefetch = prefetch(card, launch.blocks, 4, tile_bytes(size), {kb, 70, 33, size == 2 ? 1 : 2});
  return {{x.dtype, aligned(x), SinkKind::Floats}, {x.rows, x.cols}, grid, false, launch};
}

// Streaming measures faster in a list, unless two tiles read the same rows.
ListTensor list_tensor(const Card& card, const ConstView& x, const Output& out) {
  const TileGrid grid = tile_grid(card, {x.rows, x.cols}, out, x.dtype, aligned(x));
  return {grid, grid.step == kTile};
}

List list(const Card& card, std::span<const ConstView> inputs, std::span<const Output> outputs) {
  std::int64_t tiles = 0;
  bool is_aligned = true;
  for (std::size_t k = 0; k < inputs.size(); ++k) {
    tiles += tile_count(list_tensor(card, inputs[k], outputs[k]).grid);
    is_aligned = is_aligned && (inputs[k].rows == 0 || (aligned(inputs[k]) && aligned(outputs[k])));
  }
  const Output& leading = leading_output(outputs);
  Launch launch = tile_launch(tiles, leading, is_aligned);
  for (const Output& out : outputs)
    launch.shared_bytes = std::max(launch.shared_bytes, tile_launch(tiles, out, is_aligned).shared_bytes);
  // A second search for the tensor costs an aligned list more than it gains. An unaligned one gains 0.05.
  launch.prefetch = prefetch(card, tiles, 4, tile_bytes(size_of(inputs[0].dtype)), {is_aligned ? 0 : 2560});
  return {{inputs[0].dtype, is_aligned, sink_of(leading)}, launch};
}

}  // namespace fuse8::cuda::policy
