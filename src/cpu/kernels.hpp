// The leaf loops, as a table for each instruction set. Nearly all work on one run of FP32 values that is in
// cache, so each is written once for all dtypes. Runs of one call never overlap.
#pragma once

#include <cstdint>

#include "core/workspace.hpp"
#include "fuse8/source.hpp"
#include "numerics/loss.hpp"

namespace fuse8::cpu {

using Index = std::int64_t;

struct RowStatistics {
  float mu;
  float rsigma;
};

// With y the standardized input and d = gamma * dz: the sums of d and of d * y.
// Two runs that a loop fetches into cache as it goes, so that memory is busy while it computes.
struct Upcoming {
  struct Run {
    const char* start;
    int element_size;
  };
  Run first;
  Run second;
};

// Sums of x - pivot and of its square.
struct Moments {
  double pivot;
  double sum;
  double squares;
};

struct GradSums {
  double d;
  double dy;
};

struct FloatRows {
  const float* data;
  Index count;
  Index stride;
};

using ActivationKernel = void (*)(Activation f, float* values, Index count);

struct Kernels {
  void (*widen)(DType dtype, const void* in, float* values, Index count);
  // Only FP8 is scaled.
  void (*narrow)(DType dtype, const float* values, float scale, void* out, Index count);
  // Transposes the top left corner of a whole kTile x kTile array. `out_stride` is in elements.
  void (*transpose_tile)(int element_size, const void* tile, Index rows, Index cols, void* out,
                         Index out_stride);

  ActivationKernel activation_value;
  ActivationKernel activation_slope;
  void (*add)(float* values, const float* terms, Index count);
  void (*multiply)(float* values, const float* factors, Index count);
  void (*multiply_all)(float* values, float factor, Index count);
  float (*largest_magnitude)(const float* values, Index count);
  void (*raise_maxima)(float* maxima, const float* values, Index count);

  // The order of each sum depends on `count` alone.
  Moments (*moments)(DType dtype, const void* x, Index count, bool centered, const Upcoming& upcoming);
  // Also adds the run's terms to dgamma and dbeta.
  GradSums (*grad_sums)(const float* x, const float* dz, const float* gamma, RowStatistics row, float* dgamma,
                        float* dbeta, Index count, const Upcoming& upcoming);

  void (*apply_gamma_mode)(GammaMode mode, DType dtype, float* gamma, Index count);
  void (*normalize)(DType dtype, const void* x, const float* gamma, const float* beta, RowStatistics row,
                    float* z, Index count);
  // Replaces x by dx.
  void (*input_grad)(float* x, const float* dz, const float* gamma, RowStatistics row, float mean_d,
                     float mean_dy, Index count, const Upcoming& upcoming);

  // Replaces the logits by what the softmax sees of them.
  numerics::SoftmaxSums (*softmax_sums)(const LossOptions& options, float* logits, Index count);
  // Replaces them by their gradients. `label` counts from the run's start.
  void (*logit_grad)(const LossOptions& options, const numerics::RowGradient& row, Index label, float* logits,
                     Index count);

  // out = a b^T, for a patch of the result.
  void (*gemm)(FloatRows a, FloatRows b, Index depth, float* out, Index out_stride);
};

namespace baseline {
extern const Kernels kKernels;
}  // namespace baseline

namespace avx2 {
extern const Kernels kKernels;
}  // namespace avx2

}  // namespace fuse8::cpu
