// A tile's transpose on its way through shared memory: 128 lines, one for each column, of 128 elements.
//
// With whole lines, each run of the output fills a 128-byte cache line; scattered 32-byte runs store at about
// a third of the rate. A line's 8-byte units are permuted by XOR with the writer's patch column, so that
// neither writers nor readers pile up on one bank.
#pragma once

#include "cuda/device/tile.cuh"

namespace fuse8::cuda::stage {

// Where this thread's row `r` goes in the line of its column `k`.
template <int kSize>
__device__ __forceinline__ char* slot(int r, int k) {
  const int offset = ((patch_y() * kPatchRows + r) * kSize) ^ (patch_x() * 8);
  return dynamic_shared() + (patch_x() * kVec + k) * kTile * kSize + offset;
}

// One row of 2- or 4-byte elements.
template <int N>
__device__ __forceinline__ void put_row(int r, const Words<N>& row) {
#pragma unroll
  for (int k = 0; k < kVec; ++k) {
    if constexpr (N == 8) {
      *reinterpret_cast<std::uint32_t*>(slot<4>(r, k)) = row.w[k];
    } else {
      *reinterpret_cast<std::uint16_t*>(slot<2>(r, k)) =
          static_cast<std::uint16_t>(row.w[k / 2] >> (k % 2 * 16));
    }
  }
}

// Rows of bytes wait here until there are four, and are then transposed in registers.
class ByteRows {
 public:
  // `phase` is r % 4, and must be a constant.
  __device__ __forceinline__ void put(int r, int phase, const Words<2>& row, bool wanted = true) {
    rows_[phase] = row;
    if (phase != 3 || !wanted) return;
#pragma unroll
    for (int half = 0; half < 2; ++half) {
#pragma unroll
      for (int pair = 0; pair < 2; ++pair) {
        const unsigned interleave = pair == 0 ? 0x5140 : 0x7362;
        const std::uint32_t top = __byte_perm(rows_[0].w[half], rows_[1].w[half], interleave);
        const std::uint32_t bottom = __byte_perm(rows_[2].w[half], rows_[3].w[half], interleave);
        const int k = 4 * half + 2 * pair;
        *reinterpret_cast<std::uint32_t*>(slot<1>(r - 3, k)) = __byte_perm(top, bottom, 0x5410);
        *reinterpret_cast<std::uint32_t*>(slot<1>(r - 3, k + 1)) = __byte_perm(top, bottom, 0x7632);
      }
    }
  }

 private:
  Words<2> rows_[4];
};

// After a barrier: writes the lines out. `out` may have any alignment.
__device__ __forceinline__ void drain(const Tile& tile, const Out& out, int size) {
  constexpr int kLinesAtOnce = kTileThreads / kLanesAcross;
  const int line_bytes = tile.rows * size;
  char* const first = out.data + tile.col0() * out.pitch + tile.row0() * size;
  const auto line_of = [&](int line) {
    return SharedRun{dynamic_shared() + line * kTile * size, line & ~7, line < tile.cols ? line_bytes : 0};
  };
  if (((reinterpret_cast<std::uintptr_t>(out.data) | out.pitch | line_bytes) & 7) != 0) {
#pragma unroll 2
    for (int line = patch_y(); line < tile.cols; line += kLinesAtOnce) {
      store_sectors<kLanesAcross>(first + line * out.pitch, line_of(line));
    }
#pragma unroll 4
    for (int line = threadIdx.x / 32; line < tile.cols; line += kTileWarps) {
      store_ends<32>(first + line * out.pitch, line_of(line));
    }
    return;
  }
#pragma unroll 1
  for (int offset = patch_x() * 8; offset < line_bytes; offset += 128) {
    char* to = first + patch_y() * out.pitch + offset;
#pragma unroll
    for (int i = 0; i < kTile; i += kLinesAtOnce) {
      const int line = patch_y() + i;
      store_global<2>(to + i * out.pitch, line_of(line).unit(offset).w, line < tile.cols, streaming());
    }
  }
}

}  // namespace fuse8::cuda::stage
