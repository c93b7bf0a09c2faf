// A stretch of one row on its way through shared memory, which takes no registers while it is in flight.
//
// A group of neighbouring lanes copies it as it lies, in aligned units of 16 bytes, and each then reads its
// vectors, `lanes` apart. A `__syncwarp` must come between the wait and the reads, and before the
// next fetch.
#pragma once

#include "cuda/device/access.cuh"

namespace fuse8::cuda {

// `kLanes` may be 0, to leave that to run time.
template <VectorAccess Access, int kLanes, int kRoom>
struct StagedRun {
  int vectors = kRoom;
  int any_lanes = kLanes;
  unsigned thread = threadIdx.x;

  __device__ __forceinline__ int lanes() const { return kLanes > 0 ? kLanes : any_lanes; }
  __device__ __forceinline__ int lane() const { return static_cast<int>(thread) & (lanes() - 1); }
  __device__ __forceinline__ int cols() const { return lanes() * vectors * kVec; }

  // `count` is the number of elements from `from` to the end of the row. The rest arrive as zeros.
  // `end` is that of the matrix.
  __device__ __forceinline__ void fetch(char* slot, DType dtype, const char* from, int count, const char* end,
                                        CachePolicy policy) const {
    const int size = element_size<Access>(dtype);
    const int shift = shift_of(from);
    const int own = 16 * lane();
    const int left = (count > 0 ? min(count, cols()) * size + shift : 0) - own;
    const std::uint32_t target = copy_target(slot + own);
    if (!Access::kAligned && count > 0 && from - shift + own + left + 16 > end) {
      return fetch_last(slot + own, from - shift + own, left, staged_bytes(cols(), size, false) - own,
                        policy);
    }
    const char* source = from - shift + own;
    asm volatile("" : "+l"(source));  // One address for all the copies, and none kept from loop to loop.
    const auto bytes_at = [&](int offset) {
      return Access::kAligned ? (offset < left ? 16 : 0) : min(max(left - offset, 0), 16);
    };
#pragma unroll
    for (int n = 0; n < kRoom * (Access::kRegisters / 4); ++n) {
      if (n >= vectors * (size / 2)) break;
      const int offset = n * 16 * lanes();
      copy_async(kLanes > 0 ? target + offset : copy_target(slot + own + offset), source + offset,
                 bytes_at(offset), policy);
    }
    // One lane's address is uniform, so this one can have no policy.
    const int last = cols() * size;
    if (!Access::kAligned && own == 0) copy_async(copy_target(slot + last), source + last, bytes_at(last));
  }

  // `from` is what `fetch` had.
  __device__ __forceinline__ typename Access::Raw read(const char* slot, DType dtype, const char* from,
                                                       int v) const {
    const int size = element_size<Access>(dtype);
    const char* const at = slot + (v * lanes() + lane()) * kVec * size;
    const auto unit = [&](int n) { return reinterpret_cast<const uint4*>(at)[n]; };
    const auto two_units = [&] {
      const uint4 a = unit(0);
      const uint4 b = unit(1);
      return Words<8>{a.x, a.y, a.z, a.w, b.x, b.y, b.z, b.w};
    };
    if constexpr (!Access::kAligned) {
      if (size == 2) return {two_units(), shift_of(from), kVec};
      UnshiftedWords floats{{}, 0, kVec};
#pragma unroll
      for (int k = 0; k < kVec; ++k)
        floats.cover.w[k] = reinterpret_cast<const std::uint32_t*>(at + shift_of(from))[k];
      return floats;
    } else if constexpr (Access::kRegisters == 8) {
      return two_units();
    } else {
      const uint4 a = unit(0);
      return {a.x, a.y, a.z, a.w};
    }
  }

 private:
  // This lane's units of a run at the end of the matrix, where a short one must not be read whole.
  __device__ __forceinline__ void fetch_last(char* slot, const char* from, int left, int room,
                                             CachePolicy policy) const {
#pragma unroll 1
    for (int unit = 0; unit < room; unit += 16 * lanes()) {
      if (left <= unit || left >= unit + 16) {
        copy_async(copy_target(slot + unit), from + unit, left > unit ? 16 : 0, policy);
        continue;
      }
#pragma unroll 1
      for (int at = unit; at < unit + 16; at += 2) {
        *reinterpret_cast<std::uint16_t*>(slot + at) =
            at < left ? *reinterpret_cast<const std::uint16_t*>(from + at) : 0;
      }
    }
  }

  static __device__ __forceinline__ int shift_of(const char* from) {
    return Access::kAligned ? 0 : static_cast<int>(reinterpret_cast<std::uintptr_t>(from) % 16);
  }
};

}  // namespace fuse8::cuda
