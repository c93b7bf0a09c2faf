// How a kernel reads vectors. Loading and decoding are separate steps, so that a thread can have many loads
// in flight and keep rows packed in registers. Elements outside the matrix read as 0.
#pragma once

#include <concepts>
#include <type_traits>

#include "cuda/device/convert.cuh"
#include "cuda/kernels.hpp"

namespace fuse8::cuda {

// One vector's place in memory.
struct Place {
  const char* p;
  int count;  // Elements inside the matrix. Any value may come: 8 or more is all, 0 or less is none.
  const char* end;
  // The elements from `split` on lie `rewind` bytes earlier: a gated gradient's vector may span both halves.
  int split = kVec;
  std::int64_t rewind = 0;
};

// Whole vectors at aligned addresses.
template <int kSize>
struct AlignedReader {
  using Raw = Words<2 * kSize>;
  static constexpr bool kAligned = true;
  static constexpr int kRegisters = 2 * kSize;

  static __device__ __forceinline__ Raw load(const Place& at, CachePolicy policy) {
    if constexpr (kSize == 4) {
      // Each load uses half of every sector, so the second should find the rest in L1.
      const Words<4> a = load_cached(at.p, at.count > 0, policy);
      const Words<4> b = load_cached(at.p + 16, at.count > 0, policy);
      return {a.w[0], a.w[1], a.w[2], a.w[3], b.w[0], b.w[1], b.w[2], b.w[3]};
    } else {
      return load_once<2 * kSize>(at.p, at.count > 0, policy);
    }
  }
  static __device__ __forceinline__ Raw words(const Raw& raw) { return raw; }
};

// The aligned words that cover a vector at any address.
struct UnshiftedWords {
  Words<8> cover;
  int shift;  // Bytes before the first element.
  int count;
};

// The slow way, element by element: for the last bytes of a matrix, and for split vectors.
template <int kSize>
__device__ __noinline__ Words<8> gather(const char* p, int count, int split, std::int64_t rewind) {
  using Element = std::conditional_t<kSize == 1, std::uint8_t,
                                     std::conditional_t<kSize == 2, std::uint16_t, std::uint32_t>>;
  Words<8> out{};
#pragma unroll
  for (int k = 0; k < kVec; ++k) {
    if (k < count) {
      const std::uint32_t code = *reinterpret_cast<const Element*>(p + k * kSize - (k < split ? 0 : rewind));
      out.w[k * kSize / 4] |= code << (k * kSize % 4 * 8);
    }
  }
  return out;
}

// Any element-aligned address and any count: two aligned loads, and a shift in registers.
template <int kSize>
struct ShiftingReader {
  using Raw = UnshiftedWords;
  static constexpr bool kAligned = false;
  static constexpr int kRegisters = kSize == 1 ? 4 : 8;
  static constexpr int kWords = 2 * kSize;

  static __device__ __forceinline__ Raw load(const Place& at, CachePolicy /*policy*/) {
    constexpr int kBytes = kVec * kSize;
    Raw raw{{}, 0, at.count};
    const bool near_end = kSize < 4 && at.p + 2 * kBytes > at.end;
    if (at.count > 0 && (near_end || at.split < min(at.count, kVec))) {
      raw.cover = gather<kSize>(at.p, at.count, at.split, at.rewind);
    } else if constexpr (kSize == 4) {
#pragma unroll
      for (int k = 0; k < kVec; ++k) raw.cover.w[k] = load_cached<1>(at.p + 4 * k, k < at.count).w[0];
    } else {
      raw.shift = static_cast<int>(reinterpret_cast<std::uintptr_t>(at.p)) & (kBytes - 1);
      const Words<kWords> low = load_cached<kWords>(at.p - raw.shift, at.count > 0);
      const Words<kWords> high =
          load_cached<kWords>(at.p - raw.shift + kBytes, at.count > 0 && raw.shift != 0);
#pragma unroll
      for (int k = 0; k < kWords; ++k) {
        raw.cover.w[k] = low.w[k];
        raw.cover.w[kWords + k] = high.w[k];
      }
    }
    return raw;
  }

  static __device__ __forceinline__ Words<kWords> words(const Raw& raw) {
    Words<8> in = raw.cover;
    if constexpr (kSize == 4) {
      return in;
    } else {
      // A barrel shifter, since an index that is not a constant would send the words to local memory.
#pragma unroll
      for (int step = kWords / 2; step > 0; step /= 2) {
#pragma unroll
        for (int k = 0; k < kWords + step; ++k)
          in.w[k] = (raw.shift & (4 * step)) != 0 ? in.w[k + step] : in.w[k];
      }
      Words<kWords> out;
#pragma unroll
      for (int k = 0; k < kWords; ++k) out.w[k] = __funnelshift_r(in.w[k], in.w[k + 1], raw.shift * 8);
      if (raw.count < kVec) {
#pragma unroll
        for (int k = 0; k < kWords; ++k) {
          out.w[k] &= __funnelshift_lc(~0U, 0, max((max(raw.count, 0) * kSize - 4 * k) * 8, 0));
        }
      }
      return out;
    }
  }
};

template <int kSize, bool kAligned>
using Reader = std::conditional_t<kAligned, AlignedReader<kSize>, ShiftingReader<kSize>>;

// An access is a reader and a format. Each function takes the dtype as an argument, and may know better.
// clang-format off
template <class T>
concept VectorAccess = requires(DType dtype, const Place& at, CachePolicy policy, const typename T::Raw& raw) {
  { T::kAligned } -> std::convertible_to<bool>;
  { T::kRegisters } -> std::convertible_to<int>;  // Of a Raw.
  { T::type(dtype) } -> std::same_as<DType>;
  { T::load(dtype, at, policy) } -> std::same_as<typename T::Raw>;
  { T::decode(dtype, raw) } -> std::same_as<Vec>;
};
// clang-format on

// Aligned F32, F16 or BF16, fixed at compile time: the fast path.
template <DType kType>
struct Packed : AlignedReader<size_of(kType)> {
  using Base = AlignedReader<size_of(kType)>;
  using Raw = typename Base::Raw;
  static constexpr DType kDtype = kType;
  static __device__ __forceinline__ DType type(DType /*dtype*/) { return kType; }
  static __device__ __forceinline__ Raw load(DType /*dtype*/, const Place& at, CachePolicy policy) {
    return Base::load(at, policy);
  }
  static __device__ __forceinline__ Vec decode(DType /*dtype*/, const Raw& raw) { return unpack(kType, raw); }
  static __device__ __forceinline__ Raw encode(DType /*dtype*/, const Vec& x) {
    return pack<size_of(kType)>(kType, x);
  }
};

// F32, F16 or BF16 at any alignment.
struct AnyAlignment {
  using Raw = UnshiftedWords;
  static constexpr bool kAligned = false;
  static constexpr int kRegisters = 8;
  static __device__ __forceinline__ DType type(DType dtype) { return dtype; }
  static __device__ __forceinline__ Raw load(DType dtype, const Place& at, CachePolicy policy) {
    return dtype == DType::F32 ? ShiftingReader<4>::load(at, policy) : ShiftingReader<2>::load(at, policy);
  }
  static __device__ __forceinline__ Vec decode(DType dtype, const Raw& raw) {
    return dtype == DType::F32 ? unpack(dtype, raw.cover) : unpack(dtype, ShiftingReader<2>::words(raw));
  }
  static __device__ __forceinline__ Raw encode(DType dtype, const Vec& x) {
    if (dtype == DType::F32) return {pack<4>(dtype, x), 0, kVec};
    const Words<4> halves = pack<2>(dtype, x);
    return {{halves.w[0], halves.w[1], halves.w[2], halves.w[3]}, 0, kVec};
  }
};

// E4M3 or E5M2.
template <bool kIsAligned>
struct Fp8 : Reader<1, kIsAligned> {
  using Base = Reader<1, kIsAligned>;
  using Raw = typename Base::Raw;
  static __device__ __forceinline__ DType type(DType /*dtype*/) { return DType::E4M3; }  // For its size.
  static __device__ __forceinline__ Raw load(DType /*dtype*/, const Place& at, CachePolicy policy) {
    return Base::load(at, policy);
  }
  static __device__ __forceinline__ Vec decode(DType dtype, const Raw& raw) {
    return unpack(dtype, Base::words(raw));
  }
};

template <VectorAccess Access>
__device__ __forceinline__ int element_size(DType dtype) {
  return size_of(Access::type(dtype));
}

__device__ __forceinline__ void forget_origin(UnshiftedWords& raw) { forget_origin(raw.cover); }

// Calls `pick` with the access that serves high-precision input of this variant.
template <class F>
auto visit_access(Variant variant, F&& pick) {
  if (!variant.aligned) return pick(AnyAlignment{});
  if (variant.dtype == DType::BF16) return pick(Packed<DType::BF16>{});
  if (variant.dtype == DType::F16) return pick(Packed<DType::F16>{});
  return pick(Packed<DType::F32>{});
}

template <class Params>
Kernel<Params> handle(void (*kernel)(Params)) {
  return {reinterpret_cast<const void*>(kernel)};
}

}  // namespace fuse8::cuda
