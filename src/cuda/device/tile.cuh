// Which tile a block works on, and which 8 x 8 patch of it a thread has.
//
// The 256 threads form a 16 x 16 grid, so 16 neighbouring lanes cover one row of the tile.
#pragma once

#include "cuda/device/store.cuh"

namespace fuse8::cuda {

inline constexpr int kPatchRows = 8;
inline constexpr int kLanesAcross = kTile / kVec;
inline constexpr int kTileWarps = kTileThreads / 32;

__device__ __forceinline__ int patch_x() { return static_cast<int>(thread_x() % kLanesAcross); }
__device__ __forceinline__ int patch_y() { return static_cast<int>(thread_x() / kLanesAcross); }

struct Tile {
  std::uint32_t y;  // In tiles.
  std::uint32_t x;
  int step;  // As in TileGrid.
  int rows;  // Those inside the matrix.
  int cols;

  __device__ __forceinline__ Tile(std::uint32_t down, std::uint32_t across, int row_step,
                                  std::int64_t matrix_rows, std::int64_t matrix_cols)
      : y(down),
        x(across),
        step(row_step),
        rows(static_cast<int>(min(matrix_rows - row0(), std::int64_t{kTile}))),
        cols(static_cast<int>(min(matrix_cols - col0(), std::int64_t{kTile}))) {}

  __device__ __forceinline__ std::int64_t row0() const { return std::int64_t{y} * step; }
  __device__ __forceinline__ std::int64_t col0() const { return std::int64_t{x} * kTile; }

  // Frees the registers of what follows from the tile's place, to be worked out again when next needed.
  __device__ __forceinline__ void forget_origin() {
    y = pinned(static_cast<int>(y));
    x = pinned(static_cast<int>(x));
  }

  __device__ __forceinline__ bool first() const { return (x | y) == 0; }
  __device__ __forceinline__ bool whole() const { return rows == kTile && cols == kTile; }
  __device__ __forceinline__ bool empty() const { return rows == 0 || cols == 0; }

  // This thread's patch: its first element, and for its row `r` the elements up to the tile's edge.
  __device__ __forceinline__ std::int64_t patch_row() const { return row0() + patch_y() * kPatchRows; }
  __device__ __forceinline__ std::int64_t patch_col() const { return col0() + patch_x() * kVec; }
  __device__ __forceinline__ int patch_cols() const { return cols - patch_x() * kVec; }
  __device__ __forceinline__ int patch_rows() const { return rows - patch_y() * kPatchRows; }
  // The rows that overlap the tile below are that tile's, except for the transposed output.
  __device__ __forceinline__ int own_patch_rows() const { return min(rows, step) - patch_y() * kPatchRows; }
  __device__ __forceinline__ int count(int r) const { return r < patch_rows() ? patch_cols() : kNoRow; }

  // For a source whose formula does not turn the zeros outside the matrix into zeros.
  __device__ __forceinline__ Vec clipped(int r, const Vec& x) const {
    if (whole()) return x;
    const int inside = count(r);
    return make_vec([&](int k) { return k < inside ? x[k] : 0.0F; });
  }

  template <class Matrix>
  __device__ __forceinline__ auto patch_in(const Matrix& matrix, int size) const {
    return matrix.data + patch_row() * matrix.pitch + patch_col() * size;
  }
};

__device__ __forceinline__ std::uint32_t tile_count(const TileGrid& grid) {
  return grid.down * grid.across.value;
}

// Tiles of a block scaling never overlap, and it pays to let the compiler know.
template <bool kMayOverlap = true>
__device__ __forceinline__ Tile tile_at(const TileGrid& grid, std::uint32_t index, std::int64_t rows,
                                        std::int64_t cols) {
  if (grid.backwards) index = tile_count(grid) - 1 - index;
  const std::uint32_t y = index / grid.across;
  const std::uint32_t x = index - y * grid.across.value;
  return {y, grid.pair_halves ? x / 2 + (x % 2) * ((grid.across.value + 1) / 2) : x,
          kMayOverlap ? grid.step : kTile, rows, cols};
}

// Calls `body(index)` for this block's share of `count` work items: one, unless the SM budget caps the grid.
// It stops when `body` returns false.
template <class Body>
__device__ __forceinline__ void for_each_item(std::uint32_t count, Body&& body) {
#pragma unroll 1
  for (std::uint32_t index = blockIdx.x;;) {
    if (!body(index)) return;
    index += gridDim.x;
    if (index >= count) return;
    __syncthreads();  // The next item reuses the shared memory.
  }
}

}  // namespace fuse8::cuda
