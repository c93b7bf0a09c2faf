// The per-element formulas of the norms. RMSNorm passes 0 for mu, beta and mean_d.
#pragma once

#include "fuse8/source.hpp"
#include "numerics/formats.hpp"

namespace fuse8::numerics {

FUSE8_INLINE float effective_gamma(float gamma, GammaMode mode, DType dtype) {
  if (mode == GammaMode::Plain) return gamma;
  return mode == GammaMode::ZeroCentered ? gamma + 1.0F : round_to(dtype, gamma + 1.0F);
}

FUSE8_INLINE float inverse_sigma(float variance, float epsilon) {
#ifdef __CUDA_ARCH__
  return rsqrtf(variance + epsilon);
#else
  return static_cast<float>(1.0 / __builtin_sqrt(static_cast<double>(variance + epsilon)));
#endif
}

// Subtracts first: folding mu into the product would cancel catastrophically.
FUSE8_INLINE float standardize(float x, float mu, float rsigma) { return (x - mu) * rsigma; }

FUSE8_INLINE float norm_output(float x, float mu, float rsigma, float g, float beta) {
  return mad(standardize(x, mu, rsigma), g, beta);
}

// With y the standardized input and d = g * dz; the means are over the row.
FUSE8_INLINE float norm_input_grad(float d, float y, float mean_d, float mean_dy, float rsigma) {
  return rsigma * (mad(-y, mean_dy, d) - mean_d);
}

}  // namespace fuse8::numerics
