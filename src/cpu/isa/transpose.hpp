// Transposes a tile of 1-, 2- or 4-byte words, in square blocks that are 16 bytes wide.
#pragma once

#include <cstddef>
#include <cstdint>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

#include "cpu/kernels.hpp"
#include "numerics/scalar.hpp"

namespace fuse8::cpu::FUSE8_ISA {

template <class Word>
inline constexpr Index kBlockSide = 16 / static_cast<Index>(sizeof(Word));

#ifdef __SSE2__

template <class Word>
FUSE8_INLINE void interleave(__m128i a, __m128i b, __m128i& low, __m128i& high) {
  if constexpr (sizeof(Word) == 1) {
    low = _mm_unpacklo_epi8(a, b);
    high = _mm_unpackhi_epi8(a, b);
  } else if constexpr (sizeof(Word) == 2) {
    low = _mm_unpacklo_epi16(a, b);
    high = _mm_unpackhi_epi16(a, b);
  } else {
    low = _mm_unpacklo_epi32(a, b);
    high = _mm_unpackhi_epi32(a, b);
  }
}

// A perfect shuffle rotates the bits of each word's index by one, so log2(side) of them swap row and column.
template <class Word>
FUSE8_INLINE void transpose_block(const Word* in, Word* out) {
  constexpr Index kSide = kBlockSide<Word>;
  __m128i lines[kSide];
  for (Index k = 0; k < kSide; ++k)
    lines[k] = _mm_loadu_si128(reinterpret_cast<const __m128i*>(in + k * kTile));
#pragma GCC unroll 4
  for (Index reach = 1; reach < kSide; reach *= 2) {
    __m128i mixed[kSide];
    for (Index k = 0; k < kSide / 2; ++k) {
      interleave<Word>(lines[k], lines[k + kSide / 2], mixed[2 * k], mixed[2 * k + 1]);
    }
    for (Index k = 0; k < kSide; ++k) lines[k] = mixed[k];
  }
  for (Index k = 0; k < kSide; ++k) _mm_storeu_si128(reinterpret_cast<__m128i*>(out + k * kTile), lines[k]);
}

#else

template <class Word>
FUSE8_INLINE void transpose_block(const Word* in, Word* out) {
  for (Index j = 0; j < kBlockSide<Word>; ++j) {
    for (Index i = 0; i < kBlockSide<Word>; ++i) {
      __builtin_memcpy(out + j * kTile + i, in + i * kTile + j, sizeof(Word));
    }
  }
}

#endif

// Output rows are put together in `strip` and written whole: rows that are a power of two apart share a
// cache set, and would evict each other between partial writes. Ragged edges are cut off in the same step.
template <class Word>
void transpose_words(const Word* tile, Index rows, Index cols, Word* out, Index out_stride) {
  constexpr Index kSide = kBlockSide<Word>;
  alignas(64) Word strip[kSide * kTile];
  const std::size_t line_bytes = static_cast<std::size_t>(rows) * sizeof(Word);
  for (Index j = 0; j < cols; j += kSide) {
    for (Index i = 0; i < rows; i += kSide) transpose_block(tile + i * kTile + j, strip + i);
    for (Index k = 0; k < kSide && j + k < cols; ++k) {
      __builtin_memcpy(out + (j + k) * out_stride, strip + k * kTile, line_bytes);
    }
  }
}

inline void transpose_tile(int element_size, const void* tile, Index rows, Index cols, void* out,
                           Index out_stride) {
  if (element_size == 1) {
    transpose_words(static_cast<const std::uint8_t*>(tile), rows, cols, static_cast<std::uint8_t*>(out),
                    out_stride);
  } else if (element_size == 2) {
    transpose_words(static_cast<const std::uint16_t*>(tile), rows, cols, static_cast<std::uint16_t*>(out),
                    out_stride);
  } else {
    transpose_words(static_cast<const std::uint32_t*>(tile), rows, cols, static_cast<std::uint32_t*>(out),
                    out_stride);
  }
}

}  // namespace fuse8::cpu::FUSE8_ISA
