// Recipes, and the operations of per-tensor scaling that lie between the casts.
#pragma once

#include <cstdint>

#include "fuse8/context.hpp"
#include "fuse8/export.hpp"
#include "fuse8/format.hpp"
#include "fuse8/output.hpp"
#include "fuse8/source.hpp"

namespace fuse8 {

/// How a chain casts one kind of tensor. No choice here ever clips.
struct Quantizer {
  Format format{};
  /// F32 scales are rounded down to every n-th power of two: 0 leaves them as they are, and blocks take 0 or
  /// 1. With one such scale for the tensor, the last one is a good guess that saves the pass for the amax.
  int exponent_step = 0;
  /// One scale for the tensor, which the caller derives from earlier amaxes. If that scale would clip or
  /// waste much range, the tensor is cast again with the one from its own amax.
  bool delayed = false;
  /// The headroom that delayed scales have on purpose, in powers of two.
  float margin = 0.0F;

  friend constexpr bool operator==(const Quantizer&, const Quantizer&) = default;
};

/// How a chain's linear steps cast their three operands.
struct Recipe {
  Quantizer input{};
  Quantizer weight{};
  Quantizer gradient{};
  /// cuBLASLt's fast accumulation, for the forward GEMM and one scale for the tensor.
  bool fast_accumulation = false;
  /// Dequantize and multiply in FP32, as the CPU does. It works on any GPU, slowly.
  bool emulate = false;

  /// One scale for each tensor, from a pass that finds its amax.
  static constexpr Recipe current() { return {{}, {}, {{DType::E5M2}}, true}; }
  /// Likewise, but in powers of two, so that most tensors take one pass.
  static constexpr Recipe speculative() { return {{{}, 1}, {{}, 1}, {{DType::E5M2}, 4}, true}; }
  static constexpr Recipe delayed() { return {{{}, 0, true}, {{}, 0, true}, {{DType::E5M2}, 0, true}, true}; }
  static constexpr Recipe block() {
    const Quantizer rows{format_of(Scaling::Block1D), 1};
    return {rows, {format_of(Scaling::Block2D), 1}, rows};
  }
  static constexpr Recipe mxfp8() {
    const Quantizer all{format_of(Scaling::MXFP8, DType::E4M3, true)};
    return {all, all, all};
  }

  friend constexpr bool operator==(const Recipe&, const Recipe&) = default;
};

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
