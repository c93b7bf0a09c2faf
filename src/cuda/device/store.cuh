// How a kernel writes vectors.
#pragma once

#include "cuda/device/convert.cuh"

namespace fuse8::cuda {

// The `count` of a vector in a row that lies outside the matrix: negative for every lane that shares the row.
inline constexpr int kNoRow = -32 * kVec;

// A run of bytes in shared memory, bound for any address. Byte b is at `base + (b ^ swizzle)`.
struct SharedRun {
  const char* base;
  int swizzle;
  int bytes;

  __device__ __forceinline__ Words<2> unit(int offset) const {
    const uint2 words = *reinterpret_cast<const uint2*>(base + (offset ^ swizzle));
    return {words.x, words.y};
  }
};

// L2 is several times slower on a write that covers part of a 32-byte sector. So a run leaves as whole
// sectors, and its two ends as one byte for each lane, which is one request for each end.
struct SectorSplit {
  int head;
  int body;

  __device__ __forceinline__ SectorSplit(const char* to, int bytes)
      : head(-static_cast<int>(reinterpret_cast<std::uintptr_t>(to)) & 31),
        body(max(bytes - head, 0) & ~31) {}
};

// One step of the sectors: 8 bytes for each lane, from `first` bytes into them.
template <int kLanes>
__device__ __forceinline__ void store_sectors(char* to, const SharedRun& run, int first) {
  const SectorSplit split(to, run.bytes);
  const int shift = split.head & 7;
  const int into = first + 8 * static_cast<int>(thread_x() % kLanes);
  const bool wanted = into < split.body;
  const int offset = wanted ? split.head + into : shift;
  const Words<2> low = run.unit(offset - shift);
  const Words<2> high = run.unit((offset + 7) & ~7);
  const bool far = shift >= 4;
  const std::uint32_t middle = far ? high.w[0] : low.w[1];
  const std::uint32_t words[] = {__funnelshift_r(far ? low.w[1] : low.w[0], middle, 8 * shift),
                                 __funnelshift_r(middle, far ? high.w[1] : high.w[0], 8 * shift)};
  store_global<2>(to + offset, words, wanted, streaming());
}

// For a whole warp.
__device__ __forceinline__ void store_ends(char* to, const SharedRun& run, bool with_head = true) {
  const SectorSplit split(to, run.bytes);
  const int lane = static_cast<int>(thread_in_block() % 32);
  const int tail = split.head + split.body + lane;
  if (with_head && lane < min(split.head, run.bytes)) to[lane] = run.base[lane ^ run.swizzle];
  if (tail < run.bytes) to[tail] = run.base[tail ^ run.swizzle];
}

// The same for the two runs that the halves of a warp have.
__device__ __forceinline__ void store_ends_of_halves(char* to, const SharedRun& run, int apart) {
  const bool upper = thread_in_block() % 32 >= 16;
#pragma unroll
  for (int half = 0; half < 2; ++half) {
    auto* const start =
        reinterpret_cast<char*>(__shfl_sync(kAllLanes, reinterpret_cast<std::uint64_t>(to), 16 * half));
    store_ends(start,
               {run.base + (half - int{upper}) * apart, 0, __shfl_sync(kAllLanes, run.bytes, 16 * half)});
  }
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

// `kLanes` neighbouring lanes store neighbouring vectors, and `count` is the number of elements from `p` to
// the end of the row. The whole warp must call it. If not `kAligned`, the launch needs kShiftBytes for
// each thread.
template <bool kAligned, int kLanes, int N>
__device__ __forceinline__ void store_words(char* p, const Words<N>& data, int count,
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
    const int lane = thread_x() % kLanes;
    char* const shared = shift_slot() - lane * kShiftBytes;
    if constexpr (N == 2) {
      reinterpret_cast<uint2*>(shared)[lane] = {data.w[0], data.w[1]};
    } else {
      reinterpret_cast<uint4*>(shared)[lane] = {data.w[0], data.w[1], data.w[2], data.w[3]};
    }
    __syncwarp();
    const SharedRun run{shared, 0, min(count + lane * kVec, kLanes * kVec) * (N / 2)};
    char* const to = p - lane * 4 * N;
#pragma unroll
    for (int first = 0; first < kLanes * 4 * N; first += 8 * kLanes) store_sectors<kLanes>(to, run, first);
    if constexpr (kLanes == 32) {
      store_ends(to, run);
    } else {
      store_ends_of_halves(to, run, kLanes * kShiftBytes);
    }
    __syncwarp();
  }
}

// Rounds to F32, F16 or BF16, and stores.
template <bool kAligned, int kLanes>
__device__ __forceinline__ void store_floats(DType dtype, char* p, const Vec& x, int count,
                                             CachePolicy policy = streaming()) {
  if (dtype == DType::F32) {
    store_words<kAligned, kLanes>(p, pack<4>(dtype, x), count, policy);
  } else {
    store_words<kAligned, kLanes>(p, pack<2>(dtype, x), count, policy);
  }
}

}  // namespace fuse8::cuda
