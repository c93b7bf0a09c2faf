// The steps of per-tensor recipes that lie between the casts.
#pragma once

#include <cstdint>

#include "fuse8/context.hpp"
#include "fuse8/export.hpp"
#include "fuse8/output.hpp"
#include "fuse8/source.hpp"

namespace fuse8 {

/// The first phase of current scaling: overwrites `*amax` with the source's largest magnitude, skipping NaN.
/// Reduce it over ranks, then quantize with `Scaling::FromAmax`.
FUSE8_API void compute_amax(const Source& source, float* amax, const Context& context = {});

struct ScaleFromAmax {
  ConstView amax{};  ///< 1 x n, F32.
  View scale{};      ///< 1 x n, F32.
  DType fp8 = DType::E4M3;
  ScaleRule rule{};
};

/// The scales that `Scaling::FromAmax` would use, for a caller who wants to keep them.
FUSE8_API void compute_scale(const ScaleFromAmax& args, const Context& context = {});

enum class AmaxChoice : std::uint8_t { Max, MostRecent };

/// Delayed scaling's state for n tensors, one in each column, all F32. Row 0 of the history is where casts
/// accumulate their amax. The outputs may be the inputs.
struct DelayedUpdate {
  ConstView history{};  ///< L x n.
  ConstView scale{};    ///< 1 x n.
  View new_history{};
  View new_scale{};
  DType fp8 = DType::E4M3;
  AmaxChoice choice = AmaxChoice::Max;
  float margin = 0.0F;  ///< Headroom, in powers of two.
};

/// Rolls every history, clears its row 0 and derives the next scale, in one launch.
FUSE8_API void update_delayed_scales(const DelayedUpdate& args, const Context& context = {});

}  // namespace fuse8
