// How a kernel writes vectors.
#pragma once

#include "cuda/device/convert.cuh"

namespace fuse8::cuda {

// A lane's place among the neighbouring lanes that write one contiguous run.
struct RunLane {
  bool first;
  bool last;
};

// `length` is a power of two, up to 32.
__device__ __forceinline__ RunLane run_lane(int length) {
  const int lane = static_cast<int>(threadIdx.x) & (length - 1);
  return {lane == 0, lane == length - 1};
}

// Bytes [from, to) of an aligned 8-byte word, in the fewest aligned pieces.
__device__ __forceinline__ void store_part(char* base, std::uint64_t word, int from, int to) {
#pragma unroll 1
  while (from < to) {
    const auto piece = static_cast<std::uint32_t>(word >> (8 * from));
    if (from % 4 == 0 && to - from >= 4) {
      *reinterpret_cast<std::uint32_t*>(base + from) = piece;
      from += 4;
    } else if (from % 2 == 0 && to - from >= 2) {
      *reinterpret_cast<std::uint16_t*>(base + from) = static_cast<std::uint16_t>(piece);
      from += 2;
    } else {
      base[from++] = static_cast<char>(piece);
    }
  }
}

// Writes a run at any address with aligned 8-byte stores: each lane shifts in the last bytes of the lane
// before it. `room` counts the bytes from this lane's `p` to the end of the row, and is negative beyond it.
// The whole warp must call it.
template <int N>
__device__ __noinline__ void store_shifted(char* p, Words<N> data, int room, RunLane lane) {
  constexpr int kUnits = N / 2;
  const auto unit = [&](int u) { return std::uint64_t{data.w[2 * u + 1]} << 32 | data.w[2 * u]; };
  const int shift = static_cast<int>(reinterpret_cast<std::uintptr_t>(p)) & 7;
  std::uint64_t before = __shfl_up_sync(kAllLanes, unit(kUnits - 1), 1);
#pragma unroll
  for (int u = 0; u <= kUnits; ++u) {
    const std::uint64_t own = u < kUnits ? unit(u) : 0;
    const std::uint64_t word = (before >> 8 >> (56 - 8 * shift)) | own << (8 * shift);
    const int from = u == 0 && lane.first ? shift : 0;
    const int to = min(u < kUnits ? 8 : lane.last ? shift : 0, room + shift - 8 * u);
    char* base = p - shift + 8 * u;
    if (from == 0 && to == 8) {
      *reinterpret_cast<std::uint64_t*>(base) = word;
    } else {
      store_part(base, word, from, to);
    }
    before = own;
  }
}

// The `count` of a vector in a row that lies outside the matrix: far enough out that no neighbour's bytes
// count.
inline constexpr int kNoRow = -kVec;

// `count` is the number of elements from `p` to the end of the row.
template <bool kAligned, int N>
__device__ __forceinline__ void store_words(char* p, const Words<N>& data, int count, RunLane lane,
                                            CachePolicy policy) {
  if constexpr (!kAligned) {
    store_shifted(p, data, count * (N / 2), lane);
  } else if constexpr (N == 2) {
    store_global<2>(p, data.w, count > 0, policy);
  } else {
#pragma unroll
    for (int k = 0; k < N; k += 4) store_global<4>(p + 4 * k, data.w + k, count > 0, policy);
  }
}

// Rounds to F32, F16 or BF16, and stores.
template <bool kAligned>
__device__ __forceinline__ void store_floats(DType dtype, char* p, const Vec& x, int count, RunLane lane,
                                             CachePolicy policy) {
  if (dtype == DType::F32) {
    store_words<kAligned>(p, pack<4>(dtype, x), count, lane, policy);
  } else {
    store_words<kAligned>(p, pack<2>(dtype, x), count, lane, policy);
  }
}

}  // namespace fuse8::cuda
