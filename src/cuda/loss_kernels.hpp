// The kernels of cross-entropy, and their arguments.
#pragma once

#include "core/engine.hpp"
#include "cuda/kernels.hpp"

namespace fuse8::cuda {

// A block takes a row in pieces, with a few vectors in flight for each thread.
inline constexpr int kLossThreads = 256;
inline constexpr int kLossVectors = 4;
inline constexpr int kLossPiece = kLossThreads * kLossVectors * kVec;
inline constexpr int kTotalThreads = 1024;

struct LossParams {
  In logits;
  DType dtype;
  std::int64_t rows;
  int cols;
  In labels;
  LossOptions options;
  Out losses;  // Backward reads their gradients there.
  float* log_sum_exp;
  const float* count;
  Out dlogits;
  const float* noop;
};

struct TotalParams {
  LossTotals args;
  LossOptions options;
  const float* noop;
};

Kernel<LossParams> row_losses_kernel(Variant variant);
Kernel<LossParams> loss_gradient_kernel(Variant variant);
Kernel<TotalParams> total_loss_kernel();

}  // namespace fuse8::cuda
