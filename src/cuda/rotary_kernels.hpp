// The kernels of rotary embedding, and their arguments.
#pragma once

#include "cuda/kernels.hpp"
#include "fuse8/rotary.hpp"

namespace fuse8::cuda {

// A thread has a unit: 8 pairs of one head.
inline constexpr int kUnit = 2 * kVec;
inline constexpr int kMostRotaryThreads = 512;

// threadIdx.x is a unit of a run of heads, and threadIdx.y a share of the rows.
struct RotaryParams {
  Turning turning;
  DType dtype;
  In x;
  In grads[2];  // Backward's dq and dk.
  Out out[numerics::kParts];
  int counts[numerics::kParts];  // The heads that the kernel takes.
  NormSpan span;
  float epsilon;
  In gammas[2];
  DType gamma_dtype;
  GammaMode gamma_mode;
  float* partials[2];
  std::int64_t rows;
  std::int64_t shares;  // Share s has the rows s, s + shares, and so on.
  Divisor units;        // In a head.
  int run;              // Heads in a block. For a norm over all heads, each run is one of q, k and v.
  Divisor runs;
  std::uint32_t items;
  const float* noop;
};

Kernel<RotaryParams> rotary_kernel(Variant variant, bool has_norm);
Kernel<RotaryParams> qk_norm_backward_kernel(Variant variant);

}  // namespace fuse8::cuda
