// Kept FP8 weights are a guess too: they are used only while the fingerprint of the weights is the same.
#pragma once

#include "numerics/guesses.hpp"

namespace fuse8::numerics {

// A fingerprint is the sum of these terms, so their order is free. For each place the term is a bijection, so
// a change to one word always shows; changes to several escape about once in 2^63.
FUSE8_INLINE std::uint64_t fingerprint_term(std::uint64_t word, std::uint64_t place) {
  std::uint64_t x = word + place * 0x9E3779B97F4A7C15U;
  x = (x ^ (x >> 32U)) * 0xD6E8FEB86659FD93U;
  x = (x ^ (x >> 32U)) * 0xD6E8FEB86659FD93U;
  return x ^ (x >> 32U);
}

struct CacheHeader {
  TensorScale scale;
  std::uint64_t fingerprint;
  float filled;  // 1 once it holds weights.
  float skip;    // The noop flag of the casts that fill it.
};

struct CacheCheck {
  CacheHeader* header;
  const std::uint64_t* fingerprint;  // Of the weights. Null in backward, which only wants its forward's.
  std::uint64_t* saved;              // Where forward leaves that, if there is a backward.
  const TensorScale* opened;
  bool scale_counts;  // A delayed guess changes the result, so it is part of what the cache stands for.
};

FUSE8_INLINE void check_cache(const CacheCheck& check) {
  CacheHeader& header = *check.header;
  if (check.fingerprint == nullptr) {
    // Another forward may have put other weights there. What replaces them has no fingerprint.
    const bool holds = header.filled == 1.0F && header.fingerprint == *check.saved;
    if (!holds) header = {*check.opened, 0, 0.0F, 0.0F};
    header.skip = holds ? 1.0F : 0.0F;
    return;
  }
  const std::uint32_t guess = check.scale_counts ? to_bits(check.opened->guess) : 0;
  const std::uint64_t fingerprint = *check.fingerprint + fingerprint_term(guess, ~std::uint64_t{0});
  if (check.saved != nullptr) *check.saved = fingerprint;
  if (header.filled == 1.0F && header.fingerprint == fingerprint) {
    header.skip = 1.0F;
  } else {
    header = {*check.opened, fingerprint, 1.0F, 0.0F};
  }
}

}  // namespace fuse8::numerics
