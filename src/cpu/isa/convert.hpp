// Runs of any dtype to and from FP32.
#pragma once

#include <cstddef>
#include <cstdint>

#ifdef __F16C__
#include <immintrin.h>
#endif

#include "cpu/kernels.hpp"
#include "numerics/formats.hpp"

namespace fuse8::cpu::FUSE8_ISA {

template <DType kType>
FUSE8_INLINE float decode_one(const void* in, Index j) {
  if constexpr (kType == DType::F32) {
    return static_cast<const float*>(in)[j];
  } else if constexpr (kType == DType::BF16) {
    return numerics::decode_bf16(static_cast<const std::uint16_t*>(in)[j]);
  } else if constexpr (kType == DType::F16) {
    return numerics::decode(numerics::minifloat(kType), static_cast<const std::uint16_t*>(in)[j]);
  } else {
    return numerics::decode(numerics::minifloat(kType), static_cast<const std::uint8_t*>(in)[j]);
  }
}

// Elements [j, j + 8). Inlined into a loop, they stay in one register.
template <DType kType>
FUSE8_INLINE void decode_eight(const void* in, Index j, float* values) {
#ifdef __AVX2__
  if constexpr (kType == DType::F16 || kType == DType::BF16) {
    const __m128i codes =
        _mm_loadu_si128(reinterpret_cast<const __m128i*>(static_cast<const std::uint16_t*>(in) + j));
    _mm256_storeu_ps(values, kType == DType::F16
                                 ? _mm256_cvtph_ps(codes)
                                 : _mm256_castsi256_ps(_mm256_slli_epi32(_mm256_cvtepu16_epi32(codes), 16)));
    return;
  }
#endif
  for (Index k = 0; k < 8; ++k) values[k] = decode_one<kType>(in, j + k);
}

template <DType kType>
void decode_run(const void* __restrict in, float* __restrict values, Index count) {
  Index done = 0;
  if constexpr (kType == DType::F16 || kType == DType::BF16) {
    for (; done + 8 <= count; done += 8) decode_eight<kType>(in, done, values + done);
  }
  for (Index j = done; j < count; ++j) values[j] = decode_one<kType>(in, j);
}

inline void encode_bf16_run(const float* __restrict values, std::uint16_t* __restrict out, Index count) {
  Index done = 0;
#ifdef __AVX2__
  // The scalar rule, but the compiler's own version takes twice the instructions.
  const auto rounded = [](const float* from) {
    const __m256 raw = _mm256_loadu_ps(from);
    const __m256i bits = _mm256_castps_si256(raw);
    const __m256i odd = _mm256_srli_epi32(_mm256_slli_epi32(bits, 15), 31);
    const __m256i nudged = _mm256_add_epi32(_mm256_add_epi32(bits, _mm256_set1_epi32(0x7FFF)), odd);
    const __m256 one_nan = _mm256_set1_ps(numerics::from_bits(numerics::kNanBits));
    const __m256 clean =
        _mm256_blendv_ps(_mm256_castsi256_ps(nudged), one_nan, _mm256_cmp_ps(raw, raw, _CMP_UNORD_Q));
    return _mm256_srli_epi32(_mm256_castps_si256(clean), 16);
  };
  for (; done + 16 <= count; done += 16) {
    const __m256i codes = _mm256_packus_epi32(rounded(values + done), rounded(values + done + 8));
    _mm256_storeu_si256(reinterpret_cast<__m256i*>(out + done), _mm256_permute4x64_epi64(codes, 0xD8));
  }
#endif
  for (Index j = done; j < count; ++j) out[j] = static_cast<std::uint16_t>(numerics::encode_bf16(values[j]));
}

inline void encode_f16_run(const float* __restrict values, std::uint16_t* __restrict out, Index count) {
  Index done = 0;
#ifdef __F16C__
  // The instruction keeps a NaN's sign and payload, but the scalar rule has only one NaN.
  const __m256 one_nan = _mm256_set1_ps(numerics::from_bits(numerics::kNanBits));
  for (; done + 8 <= count; done += 8) {
    const __m256 raw = _mm256_loadu_ps(values + done);
    const __m256 clean = _mm256_blendv_ps(raw, one_nan, _mm256_cmp_ps(raw, raw, _CMP_UNORD_Q));
    _mm_storeu_si128(reinterpret_cast<__m128i*>(out + done),
                     _mm256_cvtps_ph(clean, _MM_FROUND_TO_NEAREST_INT));
  }
#endif
  for (Index j = done; j < count; ++j) {
    out[j] = static_cast<std::uint16_t>(numerics::encode(numerics::minifloat(DType::F16), values[j]));
  }
}

template <DType kType>
void encode_fp8_run(const float* __restrict values, float scale, std::uint8_t* __restrict out, Index count) {
  for (Index j = 0; j < count; ++j) {
    out[j] = static_cast<std::uint8_t>(numerics::encode(numerics::minifloat(kType), values[j] * scale));
  }
}

inline void widen(DType dtype, const void* in, float* values, Index count) {
  if (dtype == DType::BF16) {
    decode_run<DType::BF16>(in, values, count);
  } else if (dtype == DType::F16) {
    decode_run<DType::F16>(in, values, count);
  } else if (dtype == DType::E4M3) {
    decode_run<DType::E4M3>(in, values, count);
  } else if (dtype == DType::E5M2) {
    decode_run<DType::E5M2>(in, values, count);
  } else {
    __builtin_memcpy(values, in, static_cast<std::size_t>(count) * sizeof(float));
  }
}

inline void narrow(DType dtype, const float* values, float scale, void* out, Index count) {
  if (dtype == DType::BF16) {
    encode_bf16_run(values, static_cast<std::uint16_t*>(out), count);
  } else if (dtype == DType::F16) {
    encode_f16_run(values, static_cast<std::uint16_t*>(out), count);
  } else if (dtype == DType::E4M3) {
    encode_fp8_run<DType::E4M3>(values, scale, static_cast<std::uint8_t*>(out), count);
  } else if (dtype == DType::E5M2) {
    encode_fp8_run<DType::E5M2>(values, scale, static_cast<std::uint8_t*>(out), count);
  } else {
    __builtin_memcpy(out, values, static_cast<std::size_t>(count) * sizeof(float));
  }
}

}  // namespace fuse8::cpu::FUSE8_ISA
