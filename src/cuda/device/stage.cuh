// A tile's transpose on its way through shared memory: 128 lines, one for each column, of 128 elements.
//
// With whole lines, each run of the output fills a 128-byte cache line; scattered 32-byte runs store at about
// a third of the rate. A line's 8-byte units are permuted by XOR with the writer's patch column, so that
// neither writers nor readers pile up on one bank.
//
// Where the output's lines do not start on 32-byte sectors, tiles overlap by a sector's worth of rows. Each
// then writes the sectors that start in its own rows, and none has to share a sector with the tile below.
//
// Unaligned rows of bytes take the same way untransposed, with a line for each row: lines that lie 32 apart
// start at the same place in a sector, so they share most of the work of cutting them up.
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

// One row of bytes, as a line of its own.
__device__ __forceinline__ void put_line(char* stage, int r, const Words<2>& row) {
  char* const at = stage + (patch_y() * kPatchRows + r) * kTile + (patch_x() ^ patch_y()) * 8;
  *reinterpret_cast<uint2*>(at) = {row.w[0], row.w[1]};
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

// The staged lines, and their places in the output, which may have any alignment.
struct Lines {
  const char* stage;
  char* first;
  std::int64_t pitch;
  int size;
  int count;
  int length;     // In elements.
  int step;       // Elements from this tile's start to the next one's.
  bool overlaps;  // With a tile before it, which writes the heads.

  __device__ __forceinline__ int bytes() const { return length * size; }
  __device__ __forceinline__ char* to(int line) const { return first + line * pitch; }
  // Where the byte at `offset` of a line lies in the stage.
  __device__ __forceinline__ int place(int line, int offset) const {
    return line * kTile * size + (offset ^ (line & ~7));
  }
  // The same byte, `down` lines further: a multiple of 32, from one of the first 32 lines.
  __device__ __forceinline__ const char* below(int place, int down) const {
    return stage + (place ^ down) + down * kTile * size;
  }
  __device__ __forceinline__ SectorSplit own_part(int line) const {
    return {to(line), min(bytes(), SectorSplit::to_sector(to(line)) + step * size)};
  }
};

__device__ __forceinline__ Lines columns_of(const char* stage, const Tile& tile, const Out& out, int size) {
  return {stage,     out.data + tile.col0() * out.pitch + tile.row0() * size,
          out.pitch, size,
          tile.cols, tile.rows,
          tile.step, tile.step != kTile && tile.y > 0};
}

__device__ __forceinline__ Lines rows_of(const char* stage, const Tile& tile, const Out& out) {
  return {stage,
          out.data + tile.row0() * out.pitch + tile.col0(),
          out.pitch,
          1,
          min(tile.rows, tile.step),
          tile.cols,
          kTile,
          false};
}

// Each lane stores `N` words at a time, of 8 lines that share their permutation.
template <int N>
__device__ __forceinline__ void drain_aligned(const Lines& lines) {
  const int line = patch_y() * kPatchRows;
#pragma unroll 1
  for (int first = 0; first < kTile * lines.size; first += kLanesAcross * 4 * N) {
    // Bounded by the tile, so that for bytes the compiler sees no loop.
    const int offset = first + patch_x() * 4 * N;
    if (offset >= lines.bytes()) return;
    const char* const low = lines.stage + lines.place(line, offset);
    const char* const high = lines.stage + lines.place(line, offset + 8);
    char* to = lines.to(line) + offset;
#pragma unroll
    for (int i = 0; i < kPatchRows; ++i, to += lines.pitch) {
      const Words<2> a = shared_unit(low + i * kTile * lines.size);
      const Words<2> b = N == 4 ? shared_unit(high + i * kTile * lines.size) : a;
      const std::uint32_t words[] = {a.w[0], a.w[1], b.w[0], b.w[1]};
      store_global<N>(to, words, i < lines.count - line, streaming());
    }
  }
}

__device__ __forceinline__ void drain_shifted(const Lines& lines) {
#pragma unroll 1
  for (int line = patch_y(); line < 32; line += kTileThreads / kLanesAcross) {
    const SectorSplit split = lines.own_part(line);
#pragma unroll 1
    for (int offset = split.head + 8 * patch_x(); offset < split.head + split.body;
         offset += 8 * kLanesAcross) {
      const int low = lines.place(line, offset & ~7);
      const int high = lines.place(line, (offset + 7) & ~7);
      char* to = lines.to(line) + offset;
#pragma unroll
      for (int down = 0; down < kTile; down += 32, to += 32 * lines.pitch) {
        const Words<2> unit =
            bytes_from(offset, shared_unit(lines.below(low, down)), shared_unit(lines.below(high, down)));
        store_global<2>(to, unit.w, down < lines.count - line, streaming());
      }
    }
  }
  if (lines.overlaps && lines.length == kTile) return;
#pragma unroll 1
  for (int line = thread_x() / 32; line < 32; line += kTileWarps) {
    lines.own_part(line).each_end(!lines.overlaps, [&](int offset) {
      const int place = lines.place(line, offset);
      char bytes[kTile / 32];
#pragma unroll
      for (int down = 0; down < kTile; down += 32) bytes[down / 32] = *lines.below(place, down);
      char* to = lines.to(line) + offset;
#pragma unroll
      for (int down = 0; down < kTile; down += 32, to += 32 * lines.pitch) {
        if (down < lines.count - line) *to = bytes[down / 32];
      }
    });
  }
}

// After a barrier: writes the lines out.
__device__ __forceinline__ void drain(const Lines& lines) {
  const auto low_bits =
      static_cast<unsigned>(reinterpret_cast<std::uintptr_t>(lines.first) | lines.pitch | lines.bytes());
  if (lines.step != kTile || low_bits % 8 != 0) {
    drain_shifted(lines);
  } else if (lines.size > 1 && low_bits % 16 == 0) {
    drain_aligned<4>(lines);
  } else {
    drain_aligned<2>(lines);
  }
}

}  // namespace fuse8::cuda::stage
