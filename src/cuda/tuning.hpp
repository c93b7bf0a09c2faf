// Launch choices, measured on an H100. Remeasure one with `fuse8 bench --sweep KNOB=...` (knobs.hpp).
#pragma once

#include <algorithm>
#include <bit>
#include <optional>

#include "cuda/kernels.hpp"
#include "cuda/knobs.hpp"

namespace fuse8::cuda::tuning {

// Blocks that prefetch, given how many an SM holds: those that can start before the previous kernel has
// finished.
inline std::uint32_t early_blocks(int sm_count, int blocks_per_sm) {
  return sm_count * blocks_per_sm * tuned(Knob::EarlyPercent, 100) / 100;
}

// ---- Norm forward

struct RowLaunch {
  RowHold hold;
  int lanes;  // For each row.
  int rows;   // For each block.
};

// Nothing where the row does not fit in a block's registers.
inline std::optional<RowLaunch> row_launch(std::int64_t cols, bool packed) {
  const int threads = static_cast<int>(std::bit_floor(std::clamp(tuned(Knob::RowBlock, 128U), 32U, 512U)));
  if (cols <= TinyRow::kCols) return RowLaunch{RowHold::FourTinyRows, 16, threads / 16};
  if (cols <= ShortRow::kCols) return RowLaunch{RowHold::OneShortRow, 16, threads / 16};
  const std::int64_t segments = numerics::ceil_div(cols, Segment::kCols);
  const bool two = packed && segments >= tuned(Knob::TwoSegmentsFrom, 17);
  const std::int64_t lanes = 32 * (two ? numerics::ceil_div(segments, 2) : segments);
  if (lanes > kMostRowThreads) return std::nullopt;
  return RowLaunch{two ? RowHold::TwoSegments : RowHold::OneSegment, static_cast<int>(lanes),
                   std::max(threads / static_cast<int>(lanes), 1)};
}

// How far the statistics run ahead of the tiles, in bytes of input. Less, and tiles wait; more, and rows
// leave L2 before their tiles read them.
inline std::int64_t lead_bytes() { return tuned<std::int64_t>(Knob::LeadKb, 8192) * 1024; }

// ---- Norm backward

struct BackwardTeam {
  Staging staging;
  int held;
  int size;
};

// The smallest team that takes the row in one batch, if one can. It fixes the order of summation.
inline BackwardTeam backward_team(std::int64_t cols, DType dtype) {
  const std::int64_t vectors = numerics::ceil_div(cols, kVec);
  const int usual = staged_vectors(dtype, Staging::Held);
  if (vectors <= 32) return {Staging::Narrow, usual, vectors <= 16 ? 16 : 32};
  const Staging staging = vectors <= std::int64_t{kStagedThreads} * usual ? Staging::Held : Staging::Wide;
  const int held = staged_vectors(dtype, staging);
  const std::int64_t threads = numerics::round_up(numerics::ceil_div(vectors, held), 32);
  return {staging == Staging::Held && tuned(Knob::Design, 0) == 1 ? Staging::Trial : staging, held,
          static_cast<int>(std::min<std::int64_t>(threads, kGeneralThreads))};
}

inline int backward_threads() {
  return std::min(tuned(Knob::BackwardThreads, kStagedThreads), kStagedThreads);
}
inline std::uint32_t backward_batches_ahead() { return tuned(Knob::BackwardAhead, 1U); }

// ---- The column reduction

// As wide as leaves each thread one round of loads, and the card a block for each SM.
inline int reduce_lanes_across(std::int64_t partial_rows, std::int64_t total_cols) {
  unsigned across = 32;
  while (across > 1 && partial_rows * across > 8 * kReduceThreads) across /= 2;
  while (across > 2 && total_cols < 4 * 128 * std::int64_t{across}) across /= 2;
  return static_cast<int>(std::bit_floor(std::clamp(tuned(Knob::ReduceAcross, across), 1U, 32U)));
}

}  // namespace fuse8::cuda::tuning
