// Launch choices that a sweep can override (plan/inspect.hpp). None of them changes a row's results.
#pragma once

#include <array>
#include <cstddef>
#include <optional>
#include <string_view>

namespace fuse8::cuda {

enum class Knob {
  Overlap,
  SharedKb,
  EarlyWaves,
  TileOverlap,
  RowBlock,
  TwoSegments,
  FewRows,
  TwoPassKb,
  LeadKb,
  BackwardThreads,
  BackwardStreams,
  BackwardEven,
  ReduceAcross,
  PrefetchKb,
  PrefetchFrom
};

inline constexpr std::array<std::string_view, 15> kKnobNames = {
    "overlap",          "shared_kb",     "early_waves",   "tile_overlap", "row_block",
    "two_segments",     "few_rows",      "two_pass_kb",   "lead_kb",      "backward_threads",
    "backward_streams", "backward_even", "reduce_across", "prefetch_kb",  "prefetch_from"};

inline std::array<std::optional<int>, kKnobNames.size()> knob_overrides;

inline void (*launch_observer)(const char* kernel) = nullptr;

template <class T>
T tuned(Knob knob, T from_table) {
  const std::optional<int>& value = knob_overrides[static_cast<std::size_t>(knob)];
  return value ? static_cast<T>(*value) : from_table;
}

}  // namespace fuse8::cuda
