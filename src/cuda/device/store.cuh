// How a kernel writes vectors.
#pragma once

#include "cuda/device/convert.cuh"

namespace fuse8::cuda {

// The `count` of a vector in a row that lies outside the matrix: negative for every lane that shares the row.
inline constexpr int kNoRow = -32 * kVec;

// L2 is several times slower on a write that covers part of a 32-byte sector. So a run of bytes leaves as
// whole sectors, and its two ends as one byte for each lane, which is one request for each end.
struct SectorSplit {
  int head;
  int body;
  int tail;

  __device__ __forceinline__ SectorSplit(const char* to, int bytes)
      : head(min(to_sector(to), bytes)), body((bytes - head) & ~31), tail(bytes - head - body) {}

  static __device__ __forceinline__ int to_sector(const char* to) {
    return -static_cast<int>(reinterpret_cast<std::uintptr_t>(to)) & 31;
  }

  // For a whole warp: calls `store(offset)` for this lane's bytes of the ends.
  template <class Store>
  __device__ __forceinline__ void each_end(bool with_head, Store&& store) const {
#pragma unroll 1
    for (int n = static_cast<int>(thread_in_block() % 32) + (with_head ? 0 : head); n < head + tail;
         n += 32) {
      store(n < head ? n : n + body);
    }
  }
};

__device__ __forceinline__ Words<2> shared_unit(const char* at) {
  const uint2 words = *reinterpret_cast<const uint2*>(at);
  return {words.x, words.y};
}

// The 8 bytes from `offset % 8` on, out of the two aligned units that cover them.
__device__ __forceinline__ Words<2> bytes_from(int offset, const Words<2>& low, const Words<2>& high) {
  const bool far = (offset & 4) != 0;
  const std::uint32_t middle = far ? high.w[0] : low.w[1];
  return {__funnelshift_r(far ? low.w[1] : low.w[0], middle, 8 * offset),
          __funnelshift_r(middle, far ? high.w[1] : high.w[0], 8 * offset)};
}

// Neighbouring lanes trade halves of their vectors, so that each store covers whole sectors.
__device__ __forceinline__ void store_in_pairs(char* p, const Words<8>& data, bool wanted,
                                               CachePolicy policy) {
  const bool odd = thread_x() % 2 != 0;
  const bool other_wanted = __shfl_xor_sync(kAllLanes, int{wanted}, 1) != 0;
  Words<4> of_even, of_odd;
#pragma unroll
  for (int k = 0; k < 4; ++k) {
    const std::uint32_t traded = __shfl_xor_sync(kAllLanes, odd ? data.w[k] : data.w[4 + k], 1);
    of_even.w[k] = odd ? traded : data.w[k];
    of_odd.w[k] = odd ? data.w[4 + k] : traded;
  }
  char* const to = odd ? p - 16 : p;
  store_global<4>(to, of_even.w, odd ? other_wanted : wanted, policy);
  store_global<4>(to + 32, of_odd.w, odd ? wanted : other_wanted, policy);
}

// The slots come after any stage in dynamic shared memory, so the kernel finds them from its end.
__device__ __forceinline__ char* shift_slot() {
  unsigned size;
  asm("mov.u32 %0, %%dynamic_smem_size;" : "=r"(size));
  return dynamic_shared() + size - (blockDim.x * blockDim.y - thread_in_block()) * kShiftBytes;
}

// `store_words` for 8- and 16-bit elements at any address.
template <int N>
__device__ __forceinline__ void store_shifted(int lanes, char* p, const Words<N>& data, int count) {
  static_assert(4 * N <= kShiftBytes);
  const int lane = thread_x() & (lanes - 1);
  char* const run = shift_slot() - lane * kShiftBytes;
  if constexpr (N == 2) {
    reinterpret_cast<uint2*>(run)[lane] = {data.w[0], data.w[1]};
  } else {
    reinterpret_cast<uint4*>(run)[lane] = {data.w[0], data.w[1], data.w[2], data.w[3]};
  }
  __syncwarp();
  char* const to = p - lane * 4 * N;
  const int bytes = max(min(count + lane * kVec, lanes * kVec), 0) * (N / 2);
  const SectorSplit split(to, bytes);
#pragma unroll
  for (int part = 0; part < N / 2; ++part) {
    const int first = part * 8 * lanes;
    const bool wanted = first + 8 * lane < split.body;
    const int offset = wanted ? split.head + first + 8 * lane : 0;
    const Words<2> unit =
        bytes_from(split.head, shared_unit(run + (offset & ~7)), shared_unit(run + ((offset + 7) & ~7)));
    store_global<2>(to + offset, unit.w, wanted, streaming());
  }
  if (lanes == 32) {
    split.each_end(true, [&](int offset) { to[offset] = run[offset]; });
  } else {
    // The whole warp takes the ends of each group's run.
#pragma unroll 1
    for (int leader = 0; leader < 32; leader += lanes) {
      auto* const start =
          reinterpret_cast<char*>(__shfl_sync(kAllLanes, reinterpret_cast<std::uint64_t>(to), leader));
      const char* const from =
          run + (leader - static_cast<int>(thread_in_block() & (32 - lanes))) * kShiftBytes;
      SectorSplit(start, __shfl_sync(kAllLanes, bytes, leader)).each_end(true, [&](int offset) {
        start[offset] = from[offset];
      });
    }
  }
  __syncwarp();
}

// `lanes` neighbouring lanes store neighbouring vectors, and `count` is the number of elements from `p` to
// the end of the row. The whole warp must call it. If not `kAligned`, the launch needs kShiftBytes for
// each thread.
template <bool kAligned, int N>
__device__ __forceinline__ void store_words(int lanes, char* p, const Words<N>& data, int count,
                                            CachePolicy policy = streaming()) {
  if constexpr (kAligned && N == 8) {
    store_in_pairs(p, data, count > 0, policy);
  } else if constexpr (kAligned) {
    store_global<N>(p, data.w, count > 0, policy);
  } else if constexpr (N == 8) {
#pragma unroll
    for (int k = 0; k < kVec; ++k) {
      if (k < count) reinterpret_cast<std::uint32_t*>(p)[k] = data.w[k];
    }
  } else {
    store_shifted(lanes, p, data, count);
  }
}

// Rounds to F32, F16 or BF16, and stores.
template <bool kAligned>
__device__ __forceinline__ void store_floats(int lanes, DType dtype, char* p, const Vec& x, int count,
                                             CachePolicy policy = streaming()) {
  if (dtype == DType::F32) {
    store_words<kAligned>(lanes, p, pack<4>(dtype, x), count, policy);
  } else {
    store_words<kAligned>(lanes, p, pack<2>(dtype, x), count, policy);
  }
}

}  // namespace fuse8::cuda
