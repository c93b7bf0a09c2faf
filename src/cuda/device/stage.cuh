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

// After a barrier: 16 lanes store each 128 bytes of a line. `out` may have any alignment.
__device__ __forceinline__ void drain(const Tile& tile, const Out& out, int size, CachePolicy policy) {
  constexpr int kLinesAtOnce = kTileThreads / kLanesAcross;
  const int line_bytes = tile.rows * size;
  const bool aligned = ((reinterpret_cast<std::uintptr_t>(out.data) | out.pitch | line_bytes) & 7) == 0;
  char* const first = out.data + (tile.col0() + patch_y()) * out.pitch + tile.row0() * size;
#pragma unroll 1
  for (int part = 0; part < size; ++part) {
    const int offset = part * 128 + patch_x() * 8;
    const auto read = [&](int line) {
      const uint2 unit =
          *reinterpret_cast<const uint2*>(dynamic_shared() + line * kTile * size + (offset ^ (line & ~7)));
      return Words<2>{unit.x, unit.y};
    };
    if (aligned) {
#pragma unroll
      for (int i = 0; i < kTile; i += kLinesAtOnce) {
        const int line = patch_y() + i;
        store_global<2>(first + i * out.pitch + offset, read(line).w, line < tile.cols && offset < line_bytes,
                        policy);
      }
    } else {
#pragma unroll 1
      for (int i = 0; i < kTile; i += kLinesAtOnce) {
        const int line = patch_y() + i;
        store_shifted(first + i * out.pitch + offset, read(line),
                      line < tile.cols ? line_bytes - offset : kNoRow, run_lane(kLanesAcross));
      }
    }
  }
}

}  // namespace fuse8::cuda::stage
