// The kernels of rotary embedding, and their arguments.
#pragma once

#include "cuda/kernels.hpp"
#include "fuse8/rotary.hpp"

namespace fuse8::cuda {

// A lane has 8 pairs of a head, so a warp takes one or more heads in a step. Its run is a few steps.
inline constexpr int kUnit = 2 * kVec;
inline constexpr int kForwardSteps = 4;
inline constexpr int kBackwardSteps = 2;
inline constexpr int kMostRotaryWarps = 16;

// A warp's item is a run of the heads of q, k or v, in the rows s, s + shares, and so on. With a norm over
// all heads, a block is all the runs of one share.
struct RotaryParams {
  Turning turning;
  DType dtype;
  In x;
  In grads[2];  // Backward's dq and dk.
  Out out[numerics::kParts];
  NormSpan span;
  float epsilon;
  In gammas[2];
  DType gamma_dtype;
  GammaMode gamma_mode;
  float* partials[2];
  std::uint32_t rows;
  std::uint32_t shares;
  int lane_bits;  // A head has 2^lane_bits lanes.
  int first_run[numerics::kParts];
  Divisor runs;
  std::uint32_t blocks;
  const float* noop;
};

// With `in_halves`, each head turns whole and in halves.
Kernel<RotaryParams> rotary_kernel(Variant variant, bool in_halves, bool has_norm);
Kernel<RotaryParams> qk_norm_backward_kernel(Variant variant, bool in_halves, NormSpan span);

}  // namespace fuse8::cuda
