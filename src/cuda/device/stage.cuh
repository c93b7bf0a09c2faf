// A tile's transpose on its way through shared memory: 128 lines, one for each column, of 128 elements.
//
// With whole lines, each run of the output fills a 128-byte cache line; scattered 32-byte runs store at about
// a third of the rate. A line's 8-byte units are permuted by XOR with the writer's patch column, so that
// neither writers nor readers pile up on one bank.
//
// Where the output's lines do not start on 32-byte sectors, tiles overlap by a sector's worth of rows. Each
// then writes the sectors that start in its own rows, and none has to share a sector with the tile below.
#pragma once

#include "cuda/device/tile.cuh"

namespace fuse8::cuda::stage {

// Where this thread's row `r` goes in the line of its column `k`.
template <int kSize>
__device__ __forceinline__ char* slot(char* stage, int r, int k) {
  const int offset = ((patch_y() * kPatchRows + r) * kSize) ^ (patch_x() * 8);
  return stage + (patch_x() * kVec + k) * kTile * kSize + offset;
}

// One row of 2- or 4-byte elements.
template <int N>
__device__ __forceinline__ void put_row(char* stage, int r, const Words<N>& row) {
#pragma unroll
  for (int k = 0; k < kVec; ++k) {
    if constexpr (N == 8) {
      *reinterpret_cast<std::uint32_t*>(slot<4>(stage, r, k)) = row.w[k];
    } else {
      *reinterpret_cast<std::uint16_t*>(slot<2>(stage, r, k)) =
          static_cast<std::uint16_t>(row.w[k / 2] >> (k % 2 * 16));
    }
  }
}

// Rows of bytes wait here until there are four, and are then transposed in registers.
class ByteRows {
 public:
  // `phase` is r % 4, and must be a constant.
  __device__ __forceinline__ void put(char* stage, int r, int phase, const Words<2>& row,
                                      bool wanted = true) {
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
        *reinterpret_cast<std::uint32_t*>(slot<1>(stage, r - 3, k)) = __byte_perm(top, bottom, 0x5410);
        *reinterpret_cast<std::uint32_t*>(slot<1>(stage, r - 3, k + 1)) = __byte_perm(top, bottom, 0x7632);
      }
    }
  }

 private:
  Words<2> rows_[4];
};

inline constexpr int kLinesAtOnce = kTileThreads / kLanesAcross;

// The staged lines, and their places in the output.
struct Lines {
  const char* stage;
  char* first;
  std::int64_t pitch;
  int size;
  int count;
  int bytes;

  __device__ __forceinline__ char* to(int line) const { return first + line * pitch; }
  __device__ __forceinline__ SharedRun from(int line, int own_bytes) const {
    return {stage + line * kTile * size, line & ~7, own_bytes};
  }
};

// Each lane stores `N` words at a time.
template <int N>
__device__ __forceinline__ void drain_aligned(const Lines& lines) {
#pragma unroll 1
  for (int offset = patch_x() * 4 * N; offset < lines.bytes; offset += kLanesAcross * 4 * N) {
    char* const to = lines.to(patch_y()) + offset;
#pragma unroll
    for (int i = 0; i < kTile; i += kLinesAtOnce) {
      const SharedRun run = lines.from(patch_y() + i, lines.bytes);
      const Words<2> low = run.unit(offset);
      const Words<2> high = N == 4 ? run.unit(offset + 8) : low;
      const std::uint32_t words[] = {low.w[0], low.w[1], high.w[0], high.w[1]};
      store_global<N>(to + i * lines.pitch, words, patch_y() + i < lines.count, streaming());
    }
  }
}

__device__ __forceinline__ void drain_shifted(const Lines& lines, const Tile& tile) {
  const auto own_part = [&](int line) {
    return lines.from(line, min(lines.bytes, SectorSplit(lines.to(line), 0).head + tile.step * lines.size));
  };
#pragma unroll 1
  for (int first = 0; first < lines.bytes; first += 8 * kLanesAcross) {
#pragma unroll 4
    for (int line = patch_y(); line < lines.count; line += kLinesAtOnce) {
      store_sectors<kLanesAcross>(lines.to(line), own_part(line), first);
    }
  }
  const bool with_head = tile.step == kTile || tile.y == 0;
  if (!with_head && tile.rows == kTile) return;
#pragma unroll 2
  for (int line = thread_x() / 32; line < lines.count; line += kTileWarps) {
    store_ends(lines.to(line), own_part(line), with_head);
  }
}

// After a barrier: writes the lines out. `out` may have any alignment.
__device__ __forceinline__ void drain(const char* stage, const Tile& tile, const Out& out, int size) {
  const Lines lines{stage,     out.data + tile.col0() * out.pitch + tile.row0() * size,
                    out.pitch, size,
                    tile.cols, tile.rows * size};
  const auto low_bits =
      static_cast<unsigned>(reinterpret_cast<std::uintptr_t>(out.data) | out.pitch | lines.bytes);
  if (tile.step != kTile || low_bits % 8 != 0) {
    drain_shifted(lines, tile);
  } else if (size > 1 && low_bits % 16 == 0) {
    drain_aligned<4>(lines);
  } else {
    drain_aligned<2>(lines);
  }
}

}  // namespace fuse8::cuda::stage
