// How scales follow from maxima.
#pragma once

#include "fuse8/output.hpp"
#include "numerics/formats.hpp"

namespace fuse8::numerics {

// The rule of a chain's casts, which must not hide an overflow: what shares a scale with Inf decodes as NaN.
// Its mark is a floor below zero, which the public operations refuse.
FUSE8_INLINE constexpr ScaleRule keeping_overflow(bool power_of_two) { return {power_of_two, -1.0F}; }
FUSE8_INLINE constexpr bool keeps_overflow(ScaleRule rule) { return rule.amax_epsilon < 0.0F; }

// Current and block scaling. `cap` replaces a quotient that overflows.
FUSE8_INLINE float scale_from_amax(float amax, DType fp8, ScaleRule rule, float cap) {
  const float a = amax < rule.amax_epsilon ? rule.amax_epsilon : amax;
  // Inf that is kept goes on to give 0, whose inverse is Inf.
  if (a == 0.0F || ((to_bits(a) & kNanBits) >= kInfBits && !keeps_overflow(rule))) return 1.0F;
  const float quotient = largest_finite(fp8) / a;
  const float scale = quotient > kFloatMax ? cap : quotient;
  return rule.power_of_two ? from_bits(to_bits(scale) & 0xFF800000U) : scale;
}

// Delayed scaling. `target` is the format's largest value less the margin.
FUSE8_INLINE float delayed_scale(float amax, float old_scale, float target) {
  const float scale = amax > 0.0F && amax <= kFloatMax ? target / amax : old_scale;
  return (to_bits(scale) & kNanBits) == kInfBits ? kFloatMax : scale;
}

// MXFP8: the exponent of amax / largest, rounded up so that nothing saturates.
FUSE8_INLINE std::uint32_t e8m0_from_amax(float amax, DType fp8, ScaleRule rule) {
  const std::uint32_t bits = to_bits(amax * from_bits(fp8 == DType::E4M3 ? 0x3B124925U : 0x37924925U));
  const std::uint32_t exponent = (bits + 0x7FFFFFU) >> 23U;
  return bits <= 0x400000U ? 0 : exponent > 254 && !keeps_overflow(rule) ? 254 : exponent;
}

// 2^(code - 127), and NaN for 255.
FUSE8_INLINE float e8m0_value(std::uint32_t code) {
  return from_bits(code == 0 ? 0x400000U : code == 255 ? kNanBits : code << 23U);
}

// 2^(127 - code). For 255 it is of no account, since that scale is NaN.
FUSE8_INLINE float e8m0_multiplier(std::uint32_t code) { return e8m0_value(254 - code); }

}  // namespace fuse8::numerics
