// The threads that share a row in norm backward, and their sums. threadIdx.y is the team, threadIdx.x the
// rank in it.
//
// Each warp takes a contiguous stretch of the row, and a thread adds up its vectors in order. The threads'
// sums then meet in a butterfly within each warp, and in order across warps. The team's size follows from the
// width and dtype alone, so a row gives the same bits in every kernel, batch and alignment.
#pragma once

#include "cuda/device/store.cuh"

namespace fuse8::cuda {

// What a kernel knows of its teams. The more, the more of their addresses need no thread's registers.
enum class Teams { Any, WholeWarps, One };

// A team is part of a warp, or whole warps. Each has a barrier of its own, so that teams drift apart and one
// computes while another waits for memory. `kLanes` is its share of a warp, or 0 to leave that to run time.
template <int kLanes, Teams kTeams>
class Team {
  static constexpr bool kAlone = kTeams == Teams::One;

 public:
  __device__ __forceinline__ int per_block() const { return kAlone ? 1 : static_cast<int>(blockDim.y); }
  static __device__ __forceinline__ unsigned thread() { return kAlone ? thread_x() : thread_in_block(); }
  __device__ __forceinline__ int lanes() const { return kLanes > 0 ? kLanes : min(size, 32); }
  // The column of this thread's vector number `v`, when each takes `held` in a round.
  __device__ __forceinline__ int col(int v, int held) const {
    const int own = static_cast<int>(thread_x());
    return (own / 32 * 32 * held + own % 32) * kVec + v * lanes() * kVec;
  }

  // Replaces each value by its sum over the team.
  template <int N>
  __device__ __forceinline__ void sum(float (&values)[N]) {
#pragma unroll
    for (int offset = 1; offset < 32; offset *= 2) {
      if (offset >= lanes()) break;
#pragma unroll
      for (int n = 0; n < N; ++n) values[n] += __shfl_xor_sync(kAllLanes, values[n], offset);
    }
    if constexpr (kLanes % 32 == 0) {
      if (size > 32) sum_warps(values);
    }
  }

  const int size = static_cast<int>(blockDim.x);
  const int index =
      kAlone ? 0 : static_cast<int>(kTeams == Teams::Any ? threadIdx.y : warp_uniform(threadIdx.y));
  const int rank = static_cast<int>(threadIdx.x);

 private:
  template <int N>
  __device__ __forceinline__ void sum_warps(float (&values)[N]) {
    // Two buffers in turn, so that one barrier for each sum is enough.
    __shared__ float buffers[2][32][N];
    auto& of_warp = buffers[turn_];
    turn_ ^= 1;
    if (threadIdx.x % 32 == 0) {
#pragma unroll
      for (int n = 0; n < N; ++n) of_warp[thread() / 32][n] = values[n];
    }
    named_barrier(1 + index, size);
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
