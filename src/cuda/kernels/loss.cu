// Cross-entropy.
//
// Bytes  Forward reads each logit once, and backward reads it and writes its gradient. Ignored rows are not
// read. Order  A thread's columns and the order of merging follow from the width alone.
#include "cuda/device/access.cuh"
#include "cuda/device/elements.cuh"
#include "cuda/device/store.cuh"
#include "cuda/loss_kernels.hpp"
#include "numerics/loss.hpp"

namespace fuse8::cuda {
namespace {

using numerics::SoftmaxSums;

// A thread's vectors of one piece of a row.
template <class Access>
class LogitPiece {
 public:
  __device__ __forceinline__ LogitPiece(const LossParams& params, std::int64_t row, int first, bool wanted)
      : params_(params), first_(first + static_cast<int>(threadIdx.x) * kVec) {
#pragma unroll
    for (int v = 0; v < kLossVectors; ++v) {
      const char* const from = row_of(params.logits, row) + std::int64_t{col(v)} * size();
      raw_[v] = Access::load(params.dtype, {from, wanted ? count(v) : 0, params.logits.end}, streaming());
    }
  }

  __device__ __forceinline__ int size() const { return element_size<Access>(params_.dtype); }
  __device__ __forceinline__ int col(int v) const { return first_ + v * kLossThreads * kVec; }
  __device__ __forceinline__ int count(int v) const { return params_.cols - col(v); }
  __device__ __forceinline__ Vec values(int v) const { return Access::decode(params_.dtype, raw_[v]); }

 private:
  const LossParams& params_;
  int first_;
  typename Access::Raw raw_[kLossVectors];
};

__device__ __forceinline__ std::int64_t label_of(const LossParams& params, std::int64_t row) {
  return *reinterpret_cast<const std::int64_t*>(row_of(params.labels, row));
}

__device__ __forceinline__ float& loss_of(const LossParams& params, std::int64_t row) {
  return *reinterpret_cast<float*>(row_of(params.losses, row));
}

template <bool kWhole, class Access, class Logit>
__device__ __forceinline__ void add_piece(const LogitPiece<Access>& piece, const Logit& logit,
                                          SoftmaxSums& sums) {
#pragma unroll
  for (int v = 0; v < kLossVectors; ++v) {
    const Vec x = piece.values(v);
    const auto inside = [&](int k) { return kWhole || k < piece.count(v); };
    const Vec z = make_vec([&](int k) { return inside(k) ? logit.value(x[k]) : -INFINITY; });
    sums.raise(
        fmaxf(fmaxf(fmaxf(z[0], z[1]), fmaxf(z[2], z[3])), fmaxf(fmaxf(z[4], z[5]), fmaxf(z[6], z[7]))));
    float exps = 0.0F, plain = 0.0F;
#pragma unroll
    for (int k = 0; k < kVec; ++k) {
      exps += numerics::exp_of(z[k], sums.largest);
      plain += inside(k) ? z[k] : 0.0F;
    }
    sums.exps += exps;
    sums.plain += plain;
  }
}

// Thread 0 gets the block's.
__device__ __forceinline__ SoftmaxSums block_sums(SoftmaxSums sums) {
  __shared__ float3 of_warps[kLossThreads / 32];
#pragma unroll
  for (int offset = 1; offset < 32; offset *= 2) {
    sums.merge({__shfl_xor_sync(kAllLanes, sums.largest, offset),
                __shfl_xor_sync(kAllLanes, sums.exps, offset),
                __shfl_xor_sync(kAllLanes, sums.plain, offset)});
  }
  if (threadIdx.x % 32 == 0) of_warps[threadIdx.x / 32] = {sums.largest, sums.exps, sums.plain};
  __syncthreads();
  for (int warp = 1; threadIdx.x == 0 && warp < kLossThreads / 32; ++warp) {
    sums.merge({of_warps[warp].x, of_warps[warp].y, of_warps[warp].z});
  }
  __syncthreads();
  return sums;
}

template <class Access>
__global__ void __launch_bounds__(kLossThreads) row_losses(const __grid_constant__ LossParams params) {
  if (!begin_kernel(params.noop)) return;
  for (std::int64_t row = blockIdx.x; row < params.rows; row += gridDim.x) {
    const std::int64_t label = label_of(params, row);
    const bool is_ignored = label == params.options.ignore_index;
    if (is_ignored || label < 0 || label >= params.cols) {
      if (threadIdx.x == 0) loss_of(params, row) = params.log_sum_exp[row] = is_ignored ? 0.0F : NAN;
      continue;
    }
    numerics::visit_logit(params.options, [&](const auto& logit) {
      const float target =
          threadIdx.x == 0 ? load_element(params.dtype, row_of(params.logits, row), label) : 0.0F;
      SoftmaxSums sums;
      int first = 0;
#pragma unroll 1
      for (; first + kLossPiece <= params.cols; first += kLossPiece) {
        add_piece<true>(LogitPiece<Access>(params, row, first, true), logit, sums);
      }
      if (first < params.cols) add_piece<false>(LogitPiece<Access>(params, row, first, true), logit, sums);
      sums = block_sums(sums);
      if (threadIdx.x != 0) return;
      params.log_sum_exp[row] = sums.log_sum_exp();
      loss_of(params, row) = sums.loss(logit.value(target), params.options.label_smoothing, params.cols);
    });
  }
}

template <class Access>
__global__ void __launch_bounds__(kLossThreads) loss_gradient(const __grid_constant__ LossParams params) {
  if (!begin_kernel(params.noop)) return;
  const auto across = static_cast<unsigned>(numerics::ceil_div(params.cols, kLossPiece));
  for (std::int64_t item = blockIdx.x; item < params.rows * across; item += gridDim.x) {
    const std::int64_t row = item / across;
    const std::int64_t label = label_of(params, row);
    const bool is_ignored = label == params.options.ignore_index;
    const LogitPiece<Access> piece(params, row, static_cast<int>(item - row * across) * kLossPiece,
                                   !is_ignored);
    const float dloss = params.losses.data != nullptr ? loss_of(params, row) : 1.0F;
    const float weight = dloss / (params.count != nullptr ? *params.count : 1.0F);
    const numerics::RowGradient gradient(params.log_sum_exp[row], weight, params.options.label_smoothing,
                                         params.cols);
    numerics::visit_logit(params.options, [&](const auto& logit) {
#pragma unroll
      for (int v = 0; v < kLossVectors; ++v) {
        const Vec x = piece.values(v);
        const int target = static_cast<int>(label) - piece.col(v);
        const Vec dx =
            is_ignored ? Vec{} : make_vec([&](int k) { return gradient.at(logit, x[k], k == target); });
        store_floats<Access::kAligned, 32>(
            Access::type(params.dtype),
            row_of(params.dlogits, row) + std::int64_t{piece.col(v)} * piece.size(), dx, piece.count(v));
      }
    });
  }
}

// One block, which sums in double and in a fixed order.
__global__ void __launch_bounds__(kTotalThreads) total_loss(const __grid_constant__ TotalParams params) {
  if (!begin_kernel(params.noop)) return;
  __shared__ double2 of_threads[kTotalThreads];
  const LossTotals& args = params.args;
  double2 own{};
#pragma unroll 4
  for (std::int64_t row = threadIdx.x; row < args.labels.rows; row += kTotalThreads) {
    const std::int64_t label =
        static_cast<const std::int64_t*>(args.labels.data)[row * args.labels.row_stride];
    own.x += args.losses != nullptr ? args.losses[row] : 0.0F;
    own.y += label != params.options.ignore_index ? 1.0 : 0.0;
  }
  for (unsigned half = kTotalThreads / 2; half > 0; half /= 2) {
    if (threadIdx.x / half == 1) of_threads[threadIdx.x] = own;
    __syncthreads();
    if (threadIdx.x >= half) continue;
    own = {own.x + of_threads[threadIdx.x + half].x, own.y + of_threads[threadIdx.x + half].y};
  }
  if (threadIdx.x != 0) return;
  if (args.count != nullptr) *args.count = static_cast<float>(own.y);
  if (args.loss != nullptr) {
    *args.loss = static_cast<float>(params.options.reduction == Reduction::Mean ? own.x / own.y : own.x);
  }
}

}  // namespace

Kernel<LossParams> row_losses_kernel(Variant variant) {
  return visit_access(variant, []<class Access>(Access) { return handle(row_losses<Access>); });
}

Kernel<LossParams> loss_gradient_kernel(Variant variant) {
  return visit_access(variant, []<class Access>(Access) { return handle(loss_gradient<Access>); });
}

Kernel<TotalParams> total_loss_kernel() { return handle(total_loss); }

}  // namespace fuse8::cuda
