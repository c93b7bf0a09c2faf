// Asks L2 for a work item's input before its block can load it.
//
// A block loads, computes and stores in turn, so memory idles where an SM holds few of them, and between
// kernels. Blocks start in about the order of their items, so each can prefetch one that starts a little
// later.
#pragma once

#include "cuda/device/tile.cuh"

namespace fuse8::cuda {

// One request brings a whole line.
inline constexpr int kCacheLine = 128;

// Calls `prefetch(item)` if the block of item `index` prefetches one.
template <class F>
__device__ __forceinline__ void prefetch_as_planned(const Prefetch& plan, std::uint32_t index, F&& prefetch) {
  if (index - plan.first < plan.count) prefetch(index + plan.ahead);
}

// The first `cols` columns of a tile, or nothing if the matrix is left out.
__device__ __forceinline__ void prefetch_tile(const In& matrix, int size, const Tile& tile, int cols) {
  if (matrix.data == nullptr) return;
  const int row = thread_x() / 2;
  const int first = thread_x() % 2 * kCacheLine;
  const char* const from = matrix.data + (tile.row0() + row) * matrix.pitch + tile.col0() * size + first;
#pragma unroll
  for (int offset = 0; offset < kTile * sizeof(float); offset += 2 * kCacheLine) {
    prefetch_l2(from + offset, row < tile.rows && first + offset < cols * size);
  }
}

}  // namespace fuse8::cuda
