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

// Unaligned rows of a dtype that is known, which saves `AnyAlignment` its branches.
template <DType kType>
struct Shifted : ShiftingReader<2> {
  static __device__ __forceinline__ DType type(DType /*dtype*/) { return kType; }
  static __device__ __forceinline__ Raw load(DType /*dtype*/, const Place& at, CachePolicy policy) {
    return ShiftingReader<2>::load(at, policy);
  }
  static __device__ __forceinline__ Vec decode(DType /*dtype*/, const Raw& raw) {
    return unpack(kType, words(raw));
  }
};

// A thread's vectors of one piece of `cols` logits.
template <VectorAccess Access>
class LogitPiece {
 public:
  // With `kInner`, the row goes on beyond the piece.
  template <bool kInner>
  static __device__ __forceinline__ LogitPiece load(const LossParams& params, const char* row, int first,
                                                    int cols) {
    LogitPiece piece(params.dtype, first + static_cast<int>(threadIdx.x) * kVec, cols);
#pragma unroll
    for (int v = 0; v < kLossVectors; ++v) {
      const char* const from = row + piece.col(v) * piece.size();
      const Place place{from, kInner ? kVec : piece.count(v), kInner ? from + 8 * kVec : params.logits.end};
      piece.raw_[v] = Access::load(params.dtype, place, streaming());
    }
    return piece;
  }

  __device__ __forceinline__ int size() const { return element_size<Access>(dtype_); }
  __device__ __forceinline__ int col(int v) const { return first_ + v * kLossThreads * kVec; }
  __device__ __forceinline__ int count(int v) const { return cols_ - col(v); }
  __device__ __forceinline__ Vec values(int v) const { return Access::decode(dtype_, raw_[v]); }

 private:
  __device__ __forceinline__ LogitPiece(DType dtype, int first, int cols)
      : dtype_(dtype), first_(first), cols_(cols) {}

  DType dtype_;
  int first_;
  int cols_;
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
    if (!kWhole && piece.count(v) <= 0) break;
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

template <VectorAccess Access>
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
      const char* const start = row_of(params.logits, row);
#pragma unroll 1
      for (; first + kLossPiece + kVec <= params.cols; first += kLossPiece) {
        add_piece<true>(LogitPiece<Access>::template load<true>(params, start, first, params.cols), logit,
                        sums);
      }
#pragma unroll 1
      for (; first < params.cols; first += kLossPiece) {
        add_piece<false>(LogitPiece<Access>::template load<false>(params, start, first, params.cols), logit,
                         sums);
      }
      sums = block_sums(sums);
      if (threadIdx.x != 0) return;
      params.log_sum_exp[row] = sums.log_sum_exp();
      loss_of(params, row) = sums.loss(logit.value(target), params.options.label_smoothing, params.cols);
    });
  }
}

// An aligned access takes the whole vectors in a row's middle, and leaves its two ends to single threads.
template <VectorAccess Access>
__global__ void __launch_bounds__(kLossThreads) loss_gradient(const __grid_constant__ LossParams params) {
  if (!begin_kernel(params.noop)) return;
  const DType dtype = Access::type(params.dtype);
  const auto across = static_cast<unsigned>(numerics::ceil_div(params.cols, kLossPiece));
  for (std::int64_t item = blockIdx.x; item < params.rows * across; item += gridDim.x) {
    const std::int64_t row = item / across;
    const int first = static_cast<int>(item - row * across) * kLossPiece;
    const char* const from = row_of(params.logits, row);
    char* const to = row_of(params.dlogits, row);
    const int lead =
        Access::kAligned
            ? min(static_cast<int>(-reinterpret_cast<std::uintptr_t>(from) % 16) / size_of(dtype),
                  params.cols)
            : 0;
    const int middle = Access::kAligned ? (params.cols - lead) & -kVec : params.cols;
    const std::int64_t label = label_of(params, row);
    const bool is_ignored = label == params.options.ignore_index;
    const auto piece = LogitPiece<Access>::template load<false>(params, from + lead * size_of(dtype), first,
                                                                is_ignored ? 0 : middle);
    const float dloss = params.losses.data != nullptr ? loss_of(params, row) : 1.0F;
    const numerics::RowGradient gradient(params.log_sum_exp[row],
                                         dloss / (params.count != nullptr ? *params.count : 1.0F),
                                         params.options.label_smoothing, params.cols);
    numerics::visit_logit(params.options, [&](const auto& logit) {
#pragma unroll
      for (int v = 0; v < kLossVectors; ++v) {
        const Vec x = piece.values(v);
        const int col = lead + piece.col(v), target = static_cast<int>(label) - col;
        const Vec dx =
            is_ignored ? Vec{} : make_vec([&](int k) { return gradient.at(logit, x[k], k == target); });
        store_floats<Access::kAligned>(32, dtype, to + col * size_of(dtype), dx, middle - piece.col(v));
      }
      const int own = static_cast<int>(threadIdx.x), col = own < lead ? own : own + middle;
      if (first > 0 || col >= params.cols) return;
      store_element(dtype, to, col,
                    is_ignored ? 0.0F : gradient.at(logit, load_element(dtype, from, col), col == label));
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
  if (!variant.aligned && variant.dtype == DType::BF16) return handle(row_losses<Shifted<DType::BF16>>);
  return visit_access(variant, []<class Access>(Access) { return handle(row_losses<Access>); });
}

Kernel<LossParams> loss_gradient_kernel(Variant variant) {
  return visit_access(variant, []<class Access>(Access) { return handle(loss_gradient<Access>); });
}

Kernel<TotalParams> total_loss_kernel() { return handle(total_loss); }

}  // namespace fuse8::cuda
