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

template <int kLanes>
__device__ __forceinline__ void store_sectors(char* to, const SharedRun& run) {
  const SectorSplit split(to, run.bytes);
  const int shift = split.head & 7;
#pragma unroll 1
  for (int offset = split.head + 8 * (threadIdx.x % kLanes); offset < split.head + split.body;
       offset += 8 * kLanes) {
    const Words<2> low = run.unit(offset - shift);
    const Words<2> high = run.unit((offset + 7) & ~7);
    const bool far = shift >= 4;
    const std::uint32_t middle = far ? high.w[0] : low.w[1];
    const std::uint32_t words[] = {__funnelshift_r(far ? low.w[1] : low.w[0], middle, 8 * shift),
                                   __funnelshift_r(middle, far ? high.w[1] : high.w[0], 8 * shift)};
    store_global<2>(to + offset, words, true, streaming());
  }
}

template <int kLanes>
__device__ __forceinline__ void store_ends(char* to, const SharedRun& run) {
  const SectorSplit split(to, run.bytes);
#pragma unroll 1
  for (int n = threadIdx.x % kLanes; n < run.bytes - split.body; n += kLanes) {
    const int offset = n < split.head ? n : n + split.body;
    to[offset] = run.base[offset ^ run.swizzle];
  }
}

// The slots come after any stage in dynamic shared memory, so the kernel finds them from its end.
__device__ __forceinline__ char* shift_slot() {
  unsigned size;
  asm("mov.u32 %0, %%dynamic_smem_size;" : "=r"(size));
  return dynamic_shared() + size - (blockDim.x * blockDim.y - thread_in_block()) * kShiftBytes;
}

// `kLanes` neighbouring lanes store neighbouring vectors, and `count` is the number of elements from `p` to
// the end of the row. If not `kAligned`, the whole warp must call it, and the launch needs kShiftBytes for
// each thread.
template <bool kAligned, int kLanes, int N>
__device__ __forceinline__ void store_words(char* p, const Words<N>& data, int count,
                                            CachePolicy policy = streaming()) {
  if constexpr (kAligned) {
#pragma unroll
    for (int k = 0; k < N; k += 4) store_global<(N < 4 ? N : 4)>(p + 4 * k, data.w + k, count > 0, policy);
  } else if constexpr (N == 8) {
#pragma unroll
    for (int k = 0; k < kVec; ++k) {
      if (k < count) reinterpret_cast<std::uint32_t*>(p)[k] = data.w[k];
    }
  } else {
    const int lane = threadIdx.x % kLanes;
    char* const shared = shift_slot() - lane * kShiftBytes;
    if constexpr (N == 2) {
      reinterpret_cast<uint2*>(shared)[lane] = {data.w[0], data.w[1]};
    } else {
      reinterpret_cast<uint4*>(shared)[lane] = {data.w[0], data.w[1], data.w[2], data.w[3]};
    }
    __syncwarp();
    const SharedRun run{shared, 0, min(count + lane * kVec, kLanes * kVec) * (N / 2)};
    store_sectors<kLanes>(p - lane * 4 * N, run);
    store_ends<kLanes>(p - lane * 4 * N, run);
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
