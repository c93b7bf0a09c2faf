// A vector of 8 floats to and from the packed words of each format.
#pragma once

#include "cuda/device/ptx.cuh"
#include "numerics/formats.hpp"

namespace fuse8::cuda {

struct Vec {
  float v[kVec];
  __device__ __forceinline__ float& operator[](int k) { return v[k]; }
  __device__ __forceinline__ float operator[](int k) const { return v[k]; }
};

// The same vector of both halves of a matrix.
struct VecPair {
  Vec left;
  Vec right;
};

// Builds a vector from its elements' indices.
template <class F>
__device__ __forceinline__ Vec make_vec(F&& element) {
  Vec out;
#pragma unroll
  for (int k = 0; k < kVec; ++k) out[k] = element(k);
  return out;
}

__device__ __forceinline__ float max_magnitude(float amax, const Vec& x) {
#pragma unroll
  for (int k = 0; k < kVec; ++k) amax = numerics::max_magnitude(amax, x[k]);
  return amax;
}

__device__ __forceinline__ void operator+=(float4& a, const float4& b) {
  a = {a.x + b.x, a.y + b.y, a.z + b.z, a.w + b.w};
}

__device__ __forceinline__ float2 f16_pair(std::uint32_t word) {
  float2 out;
  asm("{ .reg .f16 a, b; mov.b32 {a, b}, %2; cvt.f32.f16 %0, a; cvt.f32.f16 %1, b; }"
      : "=f"(out.x), "=f"(out.y)
      : "r"(word));
  return out;
}

// The overloads of `unpack` and `pack` go by element size, and `dtype` picks within it.
__device__ __forceinline__ Vec unpack(DType /*f32*/, const Words<8>& in) {
  return make_vec([&](int k) { return __uint_as_float(in.w[k]); });
}

__device__ __forceinline__ Vec unpack(DType dtype, const Words<4>& in) {
  if (dtype == DType::BF16) {
    return make_vec(
        [&](int k) { return __uint_as_float(k % 2 == 0 ? in.w[k / 2] << 16 : in.w[k / 2] & 0xFFFF0000U); });
  }
  return make_vec([&](int k) { return k % 2 == 0 ? f16_pair(in.w[k / 2]).x : f16_pair(in.w[k / 2]).y; });
}

__device__ __forceinline__ Vec unpack(DType dtype, const Words<2>& in) {
#if __CUDA_ARCH__ >= 890
  Words<4> halves;
#pragma unroll
  for (int k = 0; k < 4; ++k) {
    const auto pair = static_cast<unsigned short>(in.w[k / 2] >> (k % 2 * 16));
    if (dtype == DType::E4M3) {
      asm("cvt.rn.f16x2.e4m3x2 %0, %1;" : "=r"(halves.w[k]) : "h"(pair));
    } else {
      asm("cvt.rn.f16x2.e5m2x2 %0, %1;" : "=r"(halves.w[k]) : "h"(pair));
    }
  }
  return unpack(DType::F16, halves);
#else
  const numerics::Minifloat format = numerics::minifloat(dtype);
  return make_vec([&](int k) { return numerics::decode(format, (in.w[k / 4] >> (k % 4 * 8)) & 0xFFU); });
#endif
}

// For GPUs with no FP8 instructions. A real call, as inlining it would make their kernels several times
// larger.
template <DType kFormat>
__device__ __noinline__ std::uint32_t software_fp8_quad(float a, float b, float c, float d) {
  constexpr numerics::Minifloat kLayout = numerics::minifloat(kFormat);
  return numerics::encode(kLayout, a) | numerics::encode(kLayout, b) << 8 |
         numerics::encode(kLayout, c) << 16 | numerics::encode(kLayout, d) << 24;
}

template <DType kFormat>
__device__ __forceinline__ std::uint32_t fp8_quad(const float* x) {
  std::uint32_t word = 0;
#if __CUDA_ARCH__ >= 890
  if constexpr (kFormat == DType::E4M3) {
    asm("{ .reg .b16 l, h; cvt.rn.satfinite.e4m3x2.f32 l, %2, %1; cvt.rn.satfinite.e4m3x2.f32 h, %4, %3;\n"
        "mov.b32 %0, {l, h}; }"
        : "=r"(word)
        : "f"(x[0]), "f"(x[1]), "f"(x[2]), "f"(x[3]));
  } else {
    asm("{ .reg .b16 l, h; cvt.rn.satfinite.e5m2x2.f32 l, %2, %1; cvt.rn.satfinite.e5m2x2.f32 h, %4, %3;\n"
        "mov.b32 %0, {l, h}; }"
        : "=r"(word)
        : "f"(x[0]), "f"(x[1]), "f"(x[2]), "f"(x[3]));
  }
#else
  word = software_fp8_quad<kFormat>(x[0], x[1], x[2], x[3]);
#endif
  return word;
}

template <int kSize>
__device__ __forceinline__ Words<2 * kSize> pack(DType dtype, const Vec& x) {
  Words<2 * kSize> out;
  if constexpr (kSize == 4) {
#pragma unroll
    for (int k = 0; k < kVec; ++k) out.w[k] = __float_as_uint(x[k]);
  } else if constexpr (kSize == 2) {
#pragma unroll
    for (int k = 0; k < 4; ++k) {
      if (dtype == DType::BF16) {
        asm("cvt.rn.bf16x2.f32 %0, %2, %1;" : "=r"(out.w[k]) : "f"(x[2 * k]), "f"(x[2 * k + 1]));
      } else {
        asm("cvt.rn.f16x2.f32 %0, %2, %1;" : "=r"(out.w[k]) : "f"(x[2 * k]), "f"(x[2 * k + 1]));
      }
    }
  } else if (dtype == DType::E4M3) {
    out = {fp8_quad<DType::E4M3>(x.v), fp8_quad<DType::E4M3>(x.v + 4)};
  } else {
    out = {fp8_quad<DType::E5M2>(x.v), fp8_quad<DType::E5M2>(x.v + 4)};
  }
  return out;
}

// The vector after a trip through F32, F16 or BF16.
__device__ __forceinline__ Vec round_to(DType dtype, const Vec& x) {
  if (dtype == DType::BF16) return unpack(DType::BF16, pack<2>(DType::BF16, x));
  if (dtype == DType::F16) return unpack(DType::F16, pack<2>(DType::F16, x));
  return x;
}

}  // namespace fuse8::cuda
