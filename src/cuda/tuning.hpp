// Launch choices, measured on an H100. Remeasure one with `fuse8 bench --sweep KNOB=...` (knobs.hpp).
#pragma once

#include <algorithm>
#include <bit>

#include "cuda/kernels.hpp"
#include "cuda/knobs.hpp"

namespace fuse8::cuda::tuning {

struct CacheHints {
  Evict load;
  Evict store;
};

inline CacheHints with_overrides(CacheHints hints) {
  return {tuned(Knob::LoadEvict, hints.load), tuned(Knob::StoreEvict, hints.store)};
}

inline CacheHints streaming_hints() { return with_overrides({Evict::Normal, Evict::Normal}); }

inline std::uint32_t band() { return std::max(tuned(Knob::Band, 1U), 1U); }

// ---- Norm forward

struct RowPolicy {
  int max_cols;
  int team_size;  // Part of the summation order: changing one changes the last bits of those widths.
  RowHold hold;
};

// The first row that fits wins.
inline constexpr RowPolicy kRowPolicies[] = {
    {.max_cols = 128,
     .team_size = 16,
     .hold = RowHold::FourNarrowRows},  // Whole cache lines for each access.
    {.max_cols = 256, .team_size = 32, .hold = RowHold::FourNarrowRows},
    {.max_cols = 512,
     .team_size = 16,
     .hold = RowHold::FourVectors},  // From here, 64 B in flight per thread.
    {.max_cols = 1024, .team_size = 32, .hold = RowHold::FourVectors},  // The widest with no barrier.
    {.max_cols = 2048, .team_size = 64, .hold = RowHold::FourVectors},
    {.max_cols = 4096, .team_size = 128, .hold = RowHold::FourVectors},
    {.max_cols = 8192, .team_size = 256, .hold = RowHold::FourVectors},  // A team must fit a tile's block.
    {.max_cols = 1 << 30, .team_size = 256, .hold = RowHold::EightVectors},
};
static_assert(std::ranges::is_sorted(kRowPolicies, {}, &RowPolicy::max_cols));
static_assert(kRowPolicies[1].max_cols == kNarrowVectors * kVec);

inline const RowPolicy& row_policy(std::int64_t cols) {
  return *std::ranges::find_if(kRowPolicies,
                               [&](const RowPolicy& policy) { return cols <= policy.max_cols; });
}

inline int row_block(int team_size) {
  return std::max(team_size,
                  static_cast<int>(std::bit_floor(std::clamp(tuned(Knob::RowBlock, 128U), 32U, 256U))));
}

// How far the statistics run ahead of the tiles, in bytes of input.
inline std::int64_t lead_bytes() { return tuned<std::int64_t>(Knob::LeadKb, 6144) * 1024; }
inline Evict stats_evict() { return tuned(Knob::StatsEvict, Evict::Normal); }
inline CacheHints lookahead_hints() { return with_overrides({Evict::First, Evict::First}); }

// ---- Norm backward

// The smallest team that holds the row in registers, if one can. This too is part of the summation order.
inline int backward_team_size(std::int64_t cols, DType dtype) {
  const std::int64_t vectors = numerics::ceil_div(cols, kVec);
  const std::int64_t threads =
      vectors <= kNarrowVectors ? vectors : numerics::ceil_div(vectors, staged_vectors(dtype));
  return threads <= 16
             ? 16
             : static_cast<int>(std::min<std::int64_t>(numerics::round_up(threads, 32), kGeneralThreads));
}

// ---- The column reduction

// As wide as leaves each thread one round of loads, and the card a block for each SM.
inline int reduce_lanes_across(std::int64_t partial_rows, std::int64_t total_cols) {
  unsigned across = 32;
  while (across > 1 && partial_rows * across > 8 * kReduceThreads) across /= 2;
  while (across > 2 && total_cols < 4 * 128 * std::int64_t{across}) across /= 2;
  return static_cast<int>(std::bit_floor(std::clamp(tuned(Knob::ReduceAcross, across), 1U, 32U)));
}

}  // namespace fuse8::cuda::tuning
