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
template <int kHalves = 1>
class TileSums {
 public:
  __device__ __forceinline__ explicit TileSums(float* partials) : partials_(partials) {}

  __device__ __forceinline__ bool wanted() const { return partials_ != nullptr; }
  __device__ __forceinline__ void add(const Vec& row, int half = 0) {
#pragma unroll
    for (int k = 0; k < kVec; ++k) sums_[half][k] += row[k];
  }
  __device__ __forceinline__ void add(const VecPair& row) {
    add(row.left, 0);
    add(row.right, 1);
  }

  __device__ __forceinline__ void post() const {
    if (partials_ == nullptr) return;
    // A warp has two patch rows. Each keeps four of the columns and passes on the other four.
    const bool upper = thread_x() % 32 >= 16;
#pragma unroll
    for (int half = 0; half < kHalves; ++half) {
      const Vec& sums = sums_[half];
      float kept[4];
#pragma unroll
      for (int k = 0; k < 4; ++k) {
        kept[k] =
            (upper ? sums[4 + k] : sums[k]) + __shfl_xor_sync(kAllLanes, upper ? sums[k] : sums[4 + k], 16);
      }
      float* to = of_warp(half, thread_x() / 32) + patch_x() * kVec + (upper ? 4 : 0);
      *reinterpret_cast<float4*>(to) = {kept[0], kept[1], kept[2], kept[3]};
    }
  }

  // `cols` is the width of one half.
  __device__ __forceinline__ void commit(const Tile& tile, std::int64_t cols) const {
    const int half = thread_x() / kTile;
    const int col = thread_x() % kTile;
    if (partials_ == nullptr || half >= kHalves || col >= tile.cols) return;
    float sum = 0.0F;
#pragma unroll
    for (int warp = 0; warp < kTileWarps; ++warp) {
      if (warp * 2 * kPatchRows < tile.step) sum += of_warp(half, warp)[col];
    }
    float* const row = partials_ + tile.y * partial_pitch(kHalves * cols);
    const std::int64_t at = half * cols + tile.col0() + col;
    row[at] = sum;
    // The reduction reads four columns at a time.
    if (at + 1 != kHalves * cols) return;
#pragma unroll 1
    for (std::int64_t padding = at + 1; padding % 4 != 0; ++padding) row[padding] = 0.0F;
  }

 private:
  static __device__ __forceinline__ float* of_warp(int half, int warp) {
    __shared__ __align__(16) float sums[kHalves][kTileWarps][kTile];
    return sums[half][warp];
  }

  float* partials_;
  Vec sums_[kHalves]{};
};

// For launches that never have a dbias: it costs no registers.
struct NoSums {
  __device__ __forceinline__ bool wanted() const { return false; }
  __device__ __forceinline__ void add(const Vec& /*row*/) {}
  __device__ __forceinline__ void post() const {}
  __device__ __forceinline__ void commit(const Tile& /*tile*/, std::int64_t /*matrix_cols*/) const {}
};

}  // namespace fuse8::cuda
