// gamma and beta. Their dtype is a branch in every kernel, so FP32 weights with BF16 activations are fast
// too.
#pragma once

#include "cuda/device/access.cuh"
#include "numerics/norm.hpp"

namespace fuse8::cuda {

struct Affine {
  Vec g;
  Vec beta;

  __device__ __forceinline__ Vec apply(const Vec& x, float mu, float rsigma) const {
    return make_vec([&](int k) { return numerics::norm_output(x[k], mu, rsigma, g[k], beta[k]); });
  }
};

// The vector at column `col`, with `count` as in Place. A missing beta reads as 0.
template <bool kAligned>
__device__ __forceinline__ Affine load_affine(const Weights& weights, std::int64_t col, int count) {
  const DType dtype = weights.dtype;
  const std::int64_t offset = col * size_of(dtype);
  const Place gamma{weights.gamma.data + offset, count, weights.gamma.end};
  const Place beta{weights.beta.data + offset, weights.beta.data != nullptr ? count : 0, weights.beta.end};
  Affine out;
  const auto fetch = [&](auto&& load, auto&& decode) {
    const auto raw_gamma = load(gamma);
    const auto raw_beta = load(beta);
    out = {decode(raw_gamma), decode(raw_beta)};
  };
  const auto load_halves = [](const Place& at) { return load_cached<4>(at.p, at.count > 0); };
  if constexpr (!kAligned) {
    fetch([&](const Place& at) { return Loose::load(dtype, at, {}); },
          [&](const Covering& raw) { return Loose::decode(dtype, raw); });
  } else if (dtype == DType::BF16) {
    fetch(load_halves, [](const Words<4>& raw) { return unpack(DType::BF16, raw); });
  } else if (dtype == DType::F16) {
    fetch(load_halves, [](const Words<4>& raw) { return unpack(DType::F16, raw); });
  } else {
    fetch([](const Place& at) { return AlignedReader<4>::load(at, {}); },
          [](const Words<8>& raw) { return unpack(DType::F32, raw); });
  }
  if (weights.mode != GammaMode::Plain) {
    out.g =
        make_vec([&](int k) { return numerics::effective_gamma(out.g[k], GammaMode::ZeroCentered, dtype); });
    if (weights.mode == GammaMode::ZeroCenteredRounded) out.g = round_to(dtype, out.g);
  }
  return out;
}

template <bool kAligned>
__device__ __forceinline__ Vec load_gamma(const Weights& weights, std::int64_t col, int count) {
  return load_affine<kAligned>({weights.gamma, {}, weights.dtype, weights.mode}, col, count).g;
}

}  // namespace fuse8::cuda
