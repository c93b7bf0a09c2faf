// Conversions between FP32 and the narrow formats, rounding to nearest even. They have no branches, so host
// loops over them vectorize. Kernels use the conversion instructions where the GPU has them.
#pragma once

#include "fuse8/view.hpp"
#include "numerics/scalar.hpp"

namespace fuse8::numerics {

struct Minifloat {
  std::uint32_t mantissa_bits;
  std::uint32_t bias;
  std::uint32_t sign_bit;
  std::uint32_t first_special;  // The lowest magnitude code that is Inf or NaN.
  float ceiling;                // Larger magnitudes encode as this: FP8 saturates, F16 reaches Inf.
};

// For F16, E4M3 and E5M2.
FUSE8_INLINE constexpr Minifloat minifloat(DType dtype) {
  return dtype == DType::E4M3   ? Minifloat{3, 7, 7, 0x7F, 448.0F}
         : dtype == DType::E5M2 ? Minifloat{2, 15, 7, 0x7C, 57344.0F}
                                : Minifloat{10, 15, 15, 0x7C00, 65536.0F};
}

FUSE8_INLINE constexpr float largest_finite(DType dtype) {
  return dtype == DType::F32    ? kFloatMax
         : dtype == DType::BF16 ? 3.38953139e38F
         : dtype == DType::F16  ? 65504.0F
                                : minifloat(dtype).ceiling;
}

FUSE8_INLINE std::uint32_t encode(Minifloat format, float value) {
  const std::uint32_t shift = 23 - format.mantissa_bits;
  const std::uint32_t raw = to_bits(value) & kNanBits;
  const float magnitude = at_most(from_bits(raw), format.ceiling);
  const std::uint32_t bits = to_bits(magnitude);
  const std::uint32_t rounded = (bits + (1U << (shift - 1)) - 1 + ((bits >> shift) & 1U)) >> shift;
  const std::uint32_t normal = rounded - ((127 - format.bias) << format.mantissa_bits);
  // The last place of this float is the format's smallest subnormal, so the adder does the rounding.
  const std::uint32_t anchor = (128 - format.bias + shift) << 23U;
  const std::uint32_t subnormal = to_bits(magnitude + from_bits(anchor)) - anchor;
  const std::uint32_t code = bits < ((128 - format.bias) << 23U) ? subnormal : normal;
  const std::uint32_t sign = (to_bits(value) >> 31U) << format.sign_bit;
  return raw > kInfBits ? (1U << format.sign_bit) - 1 : code | sign;
}

FUSE8_INLINE float decode(Minifloat format, std::uint32_t code) {
  const std::uint32_t shift = 23 - format.mantissa_bits;
  const std::uint32_t magnitude = code & ((1U << format.sign_bit) - 1);
  const std::uint32_t normal = (magnitude << shift) + ((127 - format.bias) << 23U);
  const float unit = from_bits((128 - format.bias - format.mantissa_bits) << 23U);
  const std::uint32_t subnormal = to_bits(static_cast<float>(static_cast<std::int32_t>(magnitude)) * unit);
  const std::uint32_t finite = magnitude < (1U << format.mantissa_bits) ? subnormal : normal;
  const std::uint32_t special = (magnitude << shift) | kInfBits;
  return from_bits((magnitude < format.first_special ? finite : special) |
                   ((code >> format.sign_bit) << 31U));
}

FUSE8_INLINE std::uint32_t encode_bf16(float value) {
  const std::uint32_t bits = to_bits(value);
  return (bits & kNanBits) > kInfBits ? 0x7FFFU : (bits + 0x7FFFU + ((bits >> 16U) & 1U)) >> 16U;
}

FUSE8_INLINE float decode_bf16(std::uint32_t code) { return from_bits(code << 16U); }

// `value` after a trip through F32, F16 or BF16.
FUSE8_INLINE float round_to(DType dtype, float value) {
  if (dtype == DType::BF16) return decode_bf16(encode_bf16(value));
  if (dtype == DType::F16) return decode(minifloat(DType::F16), encode(minifloat(DType::F16), value));
  return value;
}

}  // namespace fuse8::numerics
