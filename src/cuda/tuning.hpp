// Launch choices, measured on an H100. Remeasure one with `fuse8 bench --sweep KNOB=...` (knobs.hpp).
#pragma once

#include <algorithm>
#include <bit>
#include <optional>

#include "cuda/kernels.hpp"
#include "cuda/knobs.hpp"

namespace fuse8::cuda::tuning {

// ---- Prefetches (device/prefetch.cuh)

// How the blocks of a long grid prefetch. Much beyond 3 MB, the input leaves L2 again before its turn.
struct Reach {
  // Of input, from a block's own to what it prefetches; what two blocks share counts twice. None at 0.
  int kb = 0;
  // Of the first wave. Blocks before that start while the last kernel keeps memory busy.
  int from_percent = 0;
  // Of a wave: the blocks of a short grid that prefetch their own input instead.
  int early_percent = 50;
};

// Norm rows, which wait for their statistics with nothing in flight: up to 0.08.
inline constexpr Reach kRowReach{3072, 0};

// Up to 0.06, and a short grid gains 0.07 with fewer early blocks. F32 has enough in flight.
inline Reach transpose_reach(DType dtype) { return {size_of(dtype) == 4 ? 0 : 2048, 70, 33}; }

// One input gains 0.01 to 0.08, and a block scaling of several, with two blocks on an SM, 0.01 to 0.04. The
// rest, F32 among them, have enough in flight or no instructions to spare, and would lose up to 0.2.
// With several inputs, half as many early blocks gain a short grid 0.03.
inline Reach tile_reach(Variant variant, int inputs) {
  if (!variant.aligned || size_of(variant.dtype) == 4) return {};
  if (inputs == 1) return {3072, 60};
  return variant.sink == SinkKind::Block ? Reach{2560, 0, 25} : Reach{};
}

// A second search for the tensor costs an aligned list more than it gains. An unaligned one gains 0.05.
inline Reach list_reach(bool aligned) { return aligned ? Reach{} : Reach{2560, 0}; }

struct Grid {
  std::int64_t blocks;
  int blocks_per_sm;         // About.
  std::int64_t block_bytes;  // Of input.
  Reach reach;
};

inline Prefetch prefetch(const Grid& grid, int sm_count) {
  const std::int64_t wave = std::int64_t{grid.blocks_per_sm} * sm_count;
  // In a grid of a wave or two, the first blocks prefetch their own input instead, which gains up to 0.12.
  if (grid.blocks <= tuned(Knob::EarlyWaves, 2) * wave)
    return {0, static_cast<std::uint32_t>(wave * grid.reach.early_percent / 100), 0};
  const std::int64_t ahead = tuned<std::int64_t>(Knob::PrefetchKb, grid.reach.kb) * 1024 / grid.block_bytes;
  const std::int64_t first = wave * tuned(Knob::PrefetchFrom, grid.reach.from_percent) / 100;
  if (ahead == 0 || first + ahead >= grid.blocks) return {};
  return {static_cast<std::uint32_t>(first), static_cast<std::uint32_t>(grid.blocks - ahead - first),
          static_cast<std::uint32_t>(ahead)};
}

// ---- Tiles

// The rows from one tile to the next below, for transposed data of this pitch and element size. An overlap
// gains up to 0.3, except for bytes of which every other line starts on a sector anyway.
inline int tile_step(std::int64_t rows, std::int64_t pitch, int size) {
  const bool overlap = tuned(Knob::TileOverlap, true) && rows > kTile && pitch % (size == 1 ? 16 : 32) != 0;
  static_assert(kTile - 32 == kLeastTileStep, "the workspace for column sums depends on it");
  return overlap ? kTile - 32 / size : kTile;
}

// The grid of a cast that will probably be skipped: every block must start in order to learn that. If it does
// run, it divides evenly among two or three blocks on each SM.
inline std::int64_t unlikely_blocks(int sm_count) { return 6 * std::int64_t{sm_count}; }

// Shared memory that leaves room for four blocks on an SM. A long transpose of bytes gains 0.01 over six.
inline int transpose_shared_bytes(std::int64_t tiles, int sm_count, bool has_sums) {
  return !has_sums && tiles > 12 * std::int64_t{sm_count} ? 48 * 1024 : 0;
}

// ---- Norm forward

struct RowLaunch {
  RowHold hold;
  int lanes;  // For each row.
  int rows;   // For each block.
};

// Nothing where the row does not fit in a block's registers.
inline std::optional<RowLaunch> row_launch(std::int64_t cols, bool packed, bool fp8) {
  const int threads = static_cast<int>(std::bit_floor(std::clamp(tuned(Knob::RowBlock, 128U), 32U, 512U)));
  if (cols <= TinyRow::kCols) return RowLaunch{RowHold::FourTinyRows, 16, threads / 16};
  if (cols <= ShortRow::kCols) return RowLaunch{RowHold::OneShortRow, 16, threads / 16};
  if (cols <= ShortSegment::kCols) return RowLaunch{RowHold::ThreeVectors, 32, threads / 32};
  const std::int64_t segments = numerics::ceil_div(cols, Segment::kCols);
  // Two segments for a warp score about 0.04 less than one, except where an SM holds just two rows that leave
  // a fifth of its registers idle.
  const bool two = packed && (32 * segments > kMostRowThreads ||
                              tuned(Knob::TwoSegments, fp8 && segments >= 11 && segments <= 13));
  const std::int64_t lanes = 32 * (two ? numerics::ceil_div(segments, 2) : segments);
  if (lanes > kMostRowThreads) return std::nullopt;
  return RowLaunch{two ? RowHold::TwoSegments : RowHold::OneSegment, static_cast<int>(lanes),
                   std::max(threads / static_cast<int>(lanes), 1)};
}

// Whether a thread for each vector is quicker: for as long as all the rows are on the card at once.
inline bool few_rows(std::int64_t rows, std::int64_t cols, int sm_count) {
  return cols > ShortRow::kCols && cols <= std::int64_t{kMostFewRowThreads} * kVec &&
         rows <= tuned(Knob::FewRows, 2 * sm_count);
}

// Up to here the input stays in L2, and statistics and tiles in two launches beat the lookahead kernel, whose
// lead would be most of its work: 0.68 against 0.55 at 8 MB, and 0.68 against 0.77 at 32 MB.
inline std::int64_t two_pass_bytes() { return tuned<std::int64_t>(Knob::TwoPassKb, 20480) * 1024; }

// How far the statistics run ahead of the tiles, in bytes of input. Less, and tiles wait; more, and rows
// leave L2 before their tiles read them. Block scales from a lone block on each SM gain 0.03 with less.
inline std::int64_t lead_bytes(std::int64_t cols, int blocks_per_sm, SinkKind sink) {
  const bool slow = blocks_per_sm == 1 && sink == SinkKind::Block;
  const int kb = slow ? (cols <= 4096 ? 4096 : 6144) : (cols <= 4096 ? 6144 : 7680);
  return tuned<std::int64_t>(Knob::LeadKb, kb) * 1024;
}

// ---- Norm backward

struct BackwardTeam {
  Staging staging;
  int held;
  int size;
};

// The smallest team that takes the row in one batch, if one can. It fixes the order of summation.
inline BackwardTeam backward_team(std::int64_t cols, DType dtype) {
  const std::int64_t vectors = numerics::ceil_div(cols, kVec);
  const int usual = staged_vectors(dtype, Staging::Usual);
  if (vectors <= 32) return {Staging::Narrow, usual, vectors <= 16 ? 16 : 32};
  const Staging staging = vectors <= std::int64_t{kStagedThreads} * usual ? Staging::Usual : Staging::Wide;
  const int held = staged_vectors(dtype, staging);
  const std::int64_t threads = numerics::round_up(numerics::ceil_div(vectors, held), 32);
  return {staging, held, static_cast<int>(std::min<std::int64_t>(threads, kGeneralThreads))};
}

// About 384 threads keep memory busy, and leave registers for the reduction kernel to start beside them.
inline int backward_teams(int team_size) {
  const int threads = tuned(Knob::BackwardThreads, 384);
  return std::clamp((threads + team_size / 2) / team_size, team_size == 16 ? 2 : 1,
                    kStagedThreads / team_size);
}

// Whether the inputs are marked to leave L2 first. That costs narrow rows up to 0.09, but gains wide ones up
// to 0.09, whose partial sums then stay there. With `add`, RMSNorm loses at nearly every width.
inline bool backward_streams(std::int64_t cols, DType dtype, bool centered, bool has_add) {
  return tuned(Knob::BackwardStreams, has_add ? centered && cols > 8192 : cols * size_of(dtype) > 12 * 1024);
}

// A last turn for a handful of blocks is slow, so use as few as need no more turns than all the SMs would.
// With many turns that would cost more in idle SMs than it saves.
inline std::int64_t backward_blocks(std::int64_t batches, std::int64_t most) {
  if (batches <= most) return batches;
  const std::int64_t turns = numerics::ceil_div(batches, most);
  const std::int64_t even = numerics::ceil_div(batches, turns);
  return tuned(Knob::BackwardEven, turns <= 24 || even + 2 >= most) ? even : most;
}

// ---- Rotary embedding

// For each block. Small blocks leave an SM's registers idle for the least time between them.
inline constexpr int kRotaryWarps = 2;

// ---- The column reduction

// As wide as leaves each thread one round of loads, and the card a block for each SM.
inline int reduce_lanes_across(std::int64_t partial_rows, std::int64_t total_cols) {
  unsigned across = 32;
  while (across > 1 && partial_rows * across > 8 * kReduceThreads) across /= 2;
  while (across > 2 && total_cols < 4 * 128 * std::int64_t{across}) across /= 2;
  return static_cast<int>(std::bit_floor(std::clamp(tuned(Knob::ReduceAcross, across), 1U, 32U)));
}

}  // namespace fuse8::cuda::tuning
