// Back through the rotation and the norms of q and k. The statistics are taken again, which costs no bytes.
#include "cuda/device/head_run.cuh"

namespace fuse8::cuda {
namespace {

template <VectorAccess Access, bool kSpansAll>
class RunGradient {
  using Run = HeadRun<Access, kBackwardSteps>;
  static constexpr int kSums = kSpansAll ? kBackwardSteps : 1;

 public:
  __device__ __forceinline__ RunGradient(const RotaryParams& params, std::uint32_t block)
      : params_(params), run_(params, block) {}

  __device__ __forceinline__ void run(std::uint32_t block) {
#pragma unroll 1
    for (std::uint32_t row = run_.share; row < params_.rows; row += params_.shares) take(row);
    if constexpr (kSpansAll) {
      store_sums();
    } else {
      store_block_sums(block);
    }
  }

 private:
  __device__ __forceinline__ void take(std::uint32_t row) {
    const In &x = params_.x, &grad = params_.grads[run_.part];
    typename Run::Raw raw_x[kBackwardSteps], raw_dz[kBackwardSteps];
#pragma unroll
    for (int step = 0; step < kBackwardSteps; ++step) {
      raw_x[step] = run_.fetch(row_of(x, row), run_.packed_col(step), run_.has(step));
      raw_dz[step] = run_.fetch(row_of(grad, row), run_.own_col(step), run_.has(step));
    }
    const std::uint32_t next = row + params_.shares;
    const Angles angles = run_.turns() ? run_.angles(row) : Angles{};
    VecPair dz[kBackwardSteps];
#pragma unroll
    for (int step = 0; step < kBackwardSteps; ++step) {
      run_.prefetch(row_of(x, next), run_.packed_col(step), run_.has(step) && next < params_.rows);
      run_.prefetch(row_of(grad, next), run_.own_col(step), run_.has(step) && next < params_.rows);
      dz[step] = run_.decode(raw_dz[step]);
      if (run_.turns()) dz[step] = run_.template turn<true>(dz[step], angles);
    }

    const auto times = [](float a, float b) { return a * b; };
    const VecPair shared_gamma = !kSpansAll && run_.has(0) ? run_.gamma(0) : VecPair{};
    const auto gamma = [&](int step) { return kSpansAll ? run_.gamma(step) : shared_gamma; };
    float means[kBackwardSteps][2] = {};
#pragma unroll
    for (int step = 0; step < kBackwardSteps; ++step) {
      if (!run_.has(step)) break;
      const VecPair values = run_.decode(raw_x[step]);
      means[step][0] = dot(values, values);
      means[step][1] = dot(zip(dz[step], gamma(step), times), values);
      if constexpr (Access::kAligned) forget_origin(raw_x[step].earlier), forget_origin(raw_x[step].later);
    }
    run_.average(means);
#pragma unroll
    for (int step = 0; step < kBackwardSteps; ++step) {
      if (!run_.has(step)) break;
      const float rsigma = numerics::inverse_sigma(means[step][0], params_.epsilon);
      const VecPair values = run_.decode(raw_x[step]);
      const VecPair y = zip(values, values, [&](float value, float /*same*/) { return value * rsigma; });
      dgamma_[step % kSums] =
          zip(dgamma_[step % kSums], zip(dz[step], y, times), [](float a, float b) { return a + b; });
      const VecPair dx = zip(zip(dz[step], gamma(step), times), y, [&](float d, float of_y) {
        return numerics::norm_input_grad(d, of_y, 0.0F, means[step][1] * rsigma, rsigma);
      });
      run_.store(Access::type(params_.dtype), row_of(params_.out[run_.part], row), run_.own_col(step), dx);
    }
  }

  // A row of partial sums for each share.
  __device__ __forceinline__ void store_sums() const {
    const Heads& heads = params_.turning.heads;
    const std::int64_t pitch = partial_pitch(run_.part == numerics::kQ ? heads.q_cols() : heads.k_cols());
#pragma unroll
    for (int step = 0; step < kSums; ++step) {
      if (run_.has(step)) {
        run_.store(DType::F32, params_.partials[run_.part] + run_.share * pitch, run_.own_col(step),
                   dgamma_[step]);
      }
    }
  }

  // One for each block, for q and for k.
  __device__ __forceinline__ void store_block_sums(std::uint32_t block) const {
    alignas(16) __shared__ float sums[kMostRotaryWarps][32 * kUnit];
    __shared__ int parts[kMostRotaryWarps];
    const int stride = kUnit << params_.lane_bits;
    __syncthreads();  // The last block's have been read.
    for (unsigned k = threadIdx.x; k < 32 * kUnit; k += 32) sums[threadIdx.y][k] = 0.0F;
    __syncwarp();
    if (run_.has(0))
      run_.store(DType::F32, sums[threadIdx.y], (threadIdx.x >> params_.lane_bits) * stride, dgamma_[0]);
    if (threadIdx.x == 0) parts[threadIdx.y] = run_.part;
    __syncthreads();
    for (int k = static_cast<int>(thread_in_block()); k < 2 * run_.size(); k += 32 * blockDim.y) {
      const int part = int{k >= run_.size()}, col = k - part * run_.size();
      float total = 0.0F;
      for (unsigned warp = 0; warp < blockDim.y; ++warp) {
        for (int at = col; parts[warp] == part && at < 32 * kUnit; at += stride) total += sums[warp][at];
      }
      params_.partials[part][block * partial_pitch(run_.size()) + col] = total;
    }
  }

  const RotaryParams& params_;
  const Run run_;
  VecPair dgamma_[kSums] = {};
};

template <VectorAccess Access, bool kSpansAll>
__global__ void __launch_bounds__(32 * kMostRotaryWarps)
    qk_norm_backward(const __grid_constant__ RotaryParams params) {
  if (!begin_kernel(params.noop)) return;
#pragma unroll 1
  for (std::uint32_t block = blockIdx.x; block < params.blocks; block += gridDim.x) {
    RunGradient<Access, kSpansAll>(params, block).run(block);
  }
}

}  // namespace

Kernel<RotaryParams> qk_norm_backward_kernel(Variant variant, bool in_halves, NormSpan span) {
  return visit_head_access(variant, in_halves, [&]<class Access>(Access) {
    return handle(span == NormSpan::AllHeads ? qk_norm_backward<Access, true>
                                             : qk_norm_backward<Access, false>);
  });
}

}  // namespace fuse8::cuda
