// gamma and beta. Their dtype is a branch in every kernel, so FP32 weights with BF16 activations are fast
// too.
#pragma once

#include "cuda/device/access.cuh"
#include "numerics/norm.hpp"

namespace fuse8::cuda {

// Both are 0 beyond the row, so the output is too.
struct Affine {
  Vec g;
  Vec beta;
};

template <DType kType, bool kAligned>
__device__ __forceinline__ Vec load_weight(const In& weight, std::int64_t col, int count) {
  constexpr int kSize = size_of(kType);
  const Place at{weight.data + col * kSize, count, weight.end};
  if constexpr (!kAligned) {
    // Even beside unaligned rows the weights are mostly aligned, and only the last vector is short.
    if (reinterpret_cast<std::uintptr_t>(weight.data) % 16 != 0 || (count > 0 && count < kVec)) {
      const Words<8> codes = gather<kSize>(at.p, count, kVec, 0);
      return unpack(kType, reinterpret_cast<const Words<2 * kSize>&>(codes));
    }
  }
  if constexpr (kSize == 2) {
    return unpack(kType, load_cached<4>(at.p, count > 0));
  } else {
    return unpack(kType, AlignedReader<4>::load(at, cache_policy(true)));
  }
}

// Calls `body(load)`, where `load(col, count)` gives the Affine of one vector. All choices are made once, out
// here, so that the body's loads can be in flight together.
template <bool kAligned, class Body>
__device__ __forceinline__ void visit_weights(const Weights& weights, Body&& body) {
  const auto with_type = [&](auto type) {
    constexpr DType kType = decltype(type)::value;
    const auto gamma = [&](std::int64_t col, int count) {
      return load_weight<kType, kAligned>(weights.gamma, col, count);
    };
    const auto beta = [&](std::int64_t col, int count) {
      return load_weight<kType, kAligned>(weights.beta, col, count);
    };
    const bool has_beta = weights.beta.data != nullptr;
    if (weights.mode != GammaMode::Plain) {
      body([&](std::int64_t col, int count) {
        const Vec stored = gamma(col, count);
        const Vec g = make_vec([&](int k) { return stored[k] + ((kAligned ? 0 : k) < count ? 1.0F : 0.0F); });
        return Affine{weights.mode == GammaMode::ZeroCenteredRounded ? round_to(kType, g) : g,
                      beta(col, has_beta ? count : 0)};
      });
    } else if (has_beta) {
      body([&](std::int64_t col, int count) { return Affine{gamma(col, count), beta(col, count)}; });
    } else {
      body([&](std::int64_t col, int count) { return Affine{gamma(col, count), {}}; });
    }
  };
  if (weights.dtype == DType::BF16) {
    with_type(std::integral_constant<DType, DType::BF16>{});
  } else if (weights.dtype == DType::F32) {
    with_type(std::integral_constant<DType, DType::F32>{});
  } else {
    with_type(std::integral_constant<DType, DType::F16>{});
  }
}

// The vector at column `col`, with `count` as in Place.
template <bool kAligned>
__device__ __forceinline__ Affine load_affine(const Weights& weights, std::int64_t col, int count) {
  Affine out;
  visit_weights<kAligned>(weights, [&](auto&& load) { out = load(col, count); });
  return out;
}

__device__ __forceinline__ Weights gamma_only(const Weights& weights) {
  return {weights.gamma, {}, weights.dtype, weights.mode};
}

}  // namespace fuse8::cuda
