// The primitives on which the scalar rules are built, for the host and the device.
#pragma once

#include <cstdint>

// Always inlined: the CPU back end compiles these once per instruction set, and the linker must never pick
// an AVX2 copy for the baseline.
#ifdef __CUDACC__
#define FUSE8_INLINE __host__ __device__ __forceinline__
#else
#define FUSE8_INLINE inline __attribute__((always_inline))
#endif

namespace fuse8::numerics {

inline constexpr std::uint32_t kInfBits = 0x7F800000U;
inline constexpr std::uint32_t kNanBits = 0x7FFFFFFFU;
inline constexpr float kFloatMax = 3.402823466e38F;

FUSE8_INLINE std::uint32_t to_bits(float value) {
#ifdef __CUDA_ARCH__
  return __float_as_uint(value);
#else
  std::uint32_t bits = 0;
  __builtin_memcpy(&bits, &value, sizeof bits);
  return bits;
#endif
}

FUSE8_INLINE float from_bits(std::uint32_t bits) {
#ifdef __CUDA_ARCH__
  return __uint_as_float(bits);
#else
  float value = 0;
  __builtin_memcpy(&value, &bits, sizeof value);
  return value;
#endif
}

// a * b + c. Contraction is off in every back end, so that two kernels with one formula give the same bits;
// this is the only way to a fused multiply-add.
FUSE8_INLINE float mad(float a, float b, float c) {
#if defined(__CUDA_ARCH__)
  return __fmaf_rn(a, b, c);
#elif defined(__FP_FAST_FMAF)
  return __builtin_fmaf(a, b, c);
#else
  return a * b + c;
#endif
}

// The two bounds return `bound` when `value` is NaN.
FUSE8_INLINE float at_most(float value, float bound) {
#ifdef __CUDA_ARCH__
  return fminf(value, bound);
#else
  return value < bound ? value : bound;
#endif
}

FUSE8_INLINE float at_least(float value, float bound) {
#ifdef __CUDA_ARCH__
  return fmaxf(value, bound);
#else
  return value > bound ? value : bound;
#endif
}

// One step of an amax: skips NaN and keeps Inf.
FUSE8_INLINE float max_magnitude(float amax, float value) {
#ifdef __CUDA_ARCH__
  return fmaxf(fabsf(value), amax);
#else
  return at_least(__builtin_fabsf(value), amax);
#endif
}

// Merges into a stored amax by comparing bits as signed integers, as the device's atomic does: a negative
// old value always loses and a positive NaN stays.
FUSE8_INLINE float merge_amax(float stored, float amax) {
  return static_cast<std::int32_t>(to_bits(stored)) > static_cast<std::int32_t>(to_bits(amax)) ? stored
                                                                                               : amax;
}

// 2^t within 2 ulp. Results below the normal range are 0.
FUSE8_INLINE float fast_exp2(float t) {
#ifdef __CUDA_ARCH__
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(t));
  return result;
#else
  // Adding 1.5 * 2^23 leaves the nearest integer in the low bits. Exponents -127 and 128 encode 0 and Inf.
  constexpr float kRound = 12582912.0F;
  const float low = t < -127.0F ? -127.0F : t;
  const float clamped = low > 128.0F ? 128.0F : low;
  const float shifted = clamped + kRound;
  const float f = clamped - (shifted - kRound);
  float p = mad(1.5252734e-5F, f, 1.5403530e-4F);  // The Taylor series of 2^f on [-1/2, 1/2].
  p = mad(p, f, 1.3333558e-3F);
  p = mad(p, f, 9.6181291e-3F);
  p = mad(p, f, 5.5504109e-2F);
  p = mad(p, f, 2.4022651e-1F);
  p = mad(p, f, 6.9314718e-1F);
  return mad(p, f, 1.0F) * from_bits((to_bits(shifted) + 127U) << 23U);
#endif
}

// 1/x within 1 ulp.
FUSE8_INLINE float fast_reciprocal(float x) {
#ifdef __CUDA_ARCH__
  float result;
  asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
#else
  return 1.0F / x;
#endif
}

}  // namespace fuse8::numerics
