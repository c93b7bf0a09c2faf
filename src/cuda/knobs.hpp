// Launch choices that a sweep can override (plan/inspect.hpp). None of them changes a row's results.
#pragma once

#include <array>
#include <cstddef>
#include <optional>
#include <string_view>

namespace fuse8::cuda {

enum class Knob {
  Overlap,
  Band,
  LoadEvict,
  StoreEvict,
  StatsEvict,
  LeadKb,
  ResetKernel,
  RowBlock,
  ReduceAcross
};

inline constexpr std::array<std::string_view, 9> kKnobNames = {
    "overlap", "band",         "load_evict", "store_evict",  "stats_evict",
    "lead_kb", "reset_kernel", "row_block",  "reduce_across"};

inline std::array<std::optional<int>, kKnobNames.size()> knob_overrides;

template <class T>
T tuned(Knob knob, T from_table) {
  const std::optional<int>& value = knob_overrides[static_cast<std::size_t>(knob)];
  return value ? static_cast<T>(*value) : from_table;
}

}  // namespace fuse8::cuda
