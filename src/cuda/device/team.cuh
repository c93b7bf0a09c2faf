// The threads that share a row, and their sums.
//
// Thread t of a team of T takes the row's vectors t, t + T, ... and adds them up in that order. The threads'
// sums then meet in a butterfly within each warp, and in order across warps. T follows from the width and
// dtype alone, so a row gives the same bits in every kernel, batch and alignment.
#pragma once

#include "cuda/device/store.cuh"

namespace fuse8::cuda {

// A team is half a warp, or whole warps. With `kOwnBarrier` teams drift apart, so that one computes while
// another waits for memory; that takes all of a block's 16 barriers, so it suits one large block for each SM.
template <bool kOwnBarrier>
class Team {
 public:
  __device__ __forceinline__ explicit Team(int threads)
      : size(threads),
        index(static_cast<int>(threadIdx.x) / threads),
        rank(static_cast<int>(threadIdx.x) - index * threads) {}

  __device__ __forceinline__ int per_block() const { return static_cast<int>(blockDim.x) / size; }
  // The column of this thread's vector number `v`.
  __device__ __forceinline__ int col(int v) const { return (v * size + rank) * kVec; }
  __device__ __forceinline__ int vectors_each(int cols) const {
    return (cols + size * kVec - 1) / (size * kVec);
  }
  __device__ __forceinline__ RunLane lane() const { return run_lane(size == 16 ? 16 : 32); }

  // Replaces each value by its sum over the team. With `kWithinWarp` the size must be at most 32.
  template <bool kWithinWarp, int N>
  __device__ __forceinline__ void sum(float (&values)[N]) {
#pragma unroll
    for (int offset = 1; offset < 32; offset *= 2) {
      if (offset == 16 && size == 16) break;
#pragma unroll
      for (int n = 0; n < N; ++n) values[n] += __shfl_xor_sync(kAllLanes, values[n], offset);
    }
    if constexpr (!kWithinWarp) {
      if (size > 32) sum_warps(values);
    }
  }

  const int size;
  const int index;
  const int rank;

 private:
  template <int N>
  __device__ __forceinline__ void sum_warps(float (&values)[N]) {
    // Two buffers in turn, so that one barrier for each sum is enough.
    __shared__ float buffers[2][32][N];
    auto& of_warp = buffers[turn_];
    turn_ ^= 1;
    if (threadIdx.x % 32 == 0) {
#pragma unroll
      for (int n = 0; n < N; ++n) of_warp[threadIdx.x / 32][n] = values[n];
    }
    if constexpr (kOwnBarrier) {
      named_barrier(1 + index, size);
    } else {
      __syncthreads();
    }
    const int warps = size / 32;
#pragma unroll
    for (int n = 0; n < N; ++n) values[n] = 0.0F;
#pragma unroll 4
    for (int warp = index * warps; warp < (index + 1) * warps; ++warp) {
#pragma unroll
      for (int n = 0; n < N; ++n) values[n] += of_warp[warp][n];
    }
  }

  int turn_ = 0;
};

}  // namespace fuse8::cuda
