// The leaf loops, as a table for each instruction set. Nearly all work on one run of FP32 values that is in
// cache, so each is written once for all dtypes. Runs of one call never overlap.
#pragma once

#include <cstdint>

#include "core/workspace.hpp"
#include "fuse8/source.hpp"

namespace fuse8::cpu {

using Index = std::int64_t;

struct RowStatistics {
  float mu;
  float rsigma;
};

// With y the standardized input and d = gamma * dz: the sums of d and of d * y.
// Runs that are about to be read and written, and the sizes of their elements.
struct Upcoming {
  const char* read;
  const char* write;
  int read_size;
  int write_size;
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
  Moments (*moments)(const float* values, Index count, bool centered, const Upcoming& upcoming);
  GradSums (*grad_sums)(const float* x, const float* dz, const float* gamma, RowStatistics row, Index count);

  void (*apply_gamma_mode)(GammaMode mode, DType dtype, float* gamma, Index count);
  // Replaces x by z.
  void (*normalize)(float* x, const float* gamma, const float* beta, RowStatistics row, Index count);
  // Replaces x by dx.
  void (*input_grad)(float* x, const float* dz, const float* gamma, RowStatistics row, float mean_d,
                     float mean_dy, Index count);
  void (*add_gamma_grad)(float* dgamma, const float* x, const float* dz, RowStatistics row, Index count);
};

namespace baseline {
extern const Kernels kKernels;
}  // namespace baseline

namespace avx2 {
extern const Kernels kKernels;
}  // namespace avx2

}  // namespace fuse8::cpu
