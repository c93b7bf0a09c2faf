// Results that a whole block reduces to. Each is `post`ed by every thread, and read after a barrier.
#pragma once

#include "cuda/device/tile.cuh"
#include "numerics/scales.hpp"

namespace fuse8::cuda {

// The largest magnitude. Its only atomic is an integer maximum, so results repeat bit for bit.
class BlockAmax {
 public:
  static __device__ __forceinline__ void post(float amax) {
    const unsigned bits = __reduce_max_sync(kAllLanes, __float_as_uint(amax));
    if (thread_in_block() % 32 == 0) of_warp()[thread_in_block() / 32] = bits;
  }

  // For a whole warp.
  static __device__ __forceinline__ float read() {
    const unsigned lane = thread_in_block() % 32;
    return __uint_as_float(
        __reduce_max_sync(kAllLanes, lane < blockDim.x * blockDim.y / 32 ? of_warp()[lane] : 0U));
  }

  // Rounding is monotonic, so rounding the maximum equals the maximum of the rounded values.
  static __device__ __forceinline__ void commit(const SinkFormat& format, const SinkTarget& target) {
    if (thread_in_block() >= 32 || target.amax == nullptr || format.scaling == Scaling::FromAmax) return;
    const float amax = numerics::round_to(format.amax_dtype, read());
    if (thread_in_block() == 0) atomicMax(reinterpret_cast<int*>(target.amax), __float_as_int(amax));
  }

 private:
  static __device__ __forceinline__ unsigned* of_warp() {
    __shared__ unsigned bits[32];
    return bits;
  }
};

// A tile's column sums, in a fixed order. They become one row of the partial sums.
class TileSums {
 public:
  __device__ __forceinline__ explicit TileSums(float* partials) : partials_(partials) {}

  __device__ __forceinline__ void add(const Vec& row) {
#pragma unroll
    for (int k = 0; k < kVec; ++k) sums_[k] += row[k];
  }

  __device__ __forceinline__ void post() const {
    if (partials_ == nullptr) return;
    // A warp has two patch rows. Each keeps four of the columns and passes on the other four.
    const bool upper = threadIdx.x % 32 >= 16;
    float kept[4];
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      kept[k] =
          (upper ? sums_[4 + k] : sums_[k]) + __shfl_xor_sync(kAllLanes, upper ? sums_[k] : sums_[4 + k], 16);
    }
    float* to = of_warp() + threadIdx.x / 32 * kTile + patch_x() * kVec + (upper ? 4 : 0);
    *reinterpret_cast<float4*>(to) = {kept[0], kept[1], kept[2], kept[3]};
  }

  __device__ __forceinline__ void commit(const Tile& tile, std::int64_t matrix_cols) const {
    // The padding is written too, as the reduction reads four columns at a time.
    if (partials_ == nullptr || static_cast<int>(threadIdx.x) >= partial_pitch(tile.cols)) return;
    float sum = 0.0F;
#pragma unroll
    for (int warp = 0; warp < kTileWarps; ++warp) sum += of_warp()[warp * kTile + threadIdx.x];
    partials_[tile.y * partial_pitch(matrix_cols) + tile.col0() + threadIdx.x] = sum;
  }

 private:
  static __device__ __forceinline__ float* of_warp() {
    __shared__ __align__(16) float sums[kTileWarps * kTile];
    return sums;
  }

  float* partials_;
  Vec sums_{};
};

// For launches that never have a dbias: it costs no registers.
struct NoSums {
  __device__ __forceinline__ void add(const Vec& /*row*/) {}
  __device__ __forceinline__ void post() const {}
  __device__ __forceinline__ void commit(const Tile& /*tile*/, std::int64_t /*matrix_cols*/) const {}
};

}  // namespace fuse8::cuda
