// The tile engine's sources with an activation. tile_concepts.cuh says what a source offers.
#pragma once

#include "cuda/device/sources.cuh"
#include "numerics/activations.hpp"

namespace fuse8::cuda {

// The four forms of an activation: f(x) or f'(x), times grad, b or both.
//
// For a block scaling, a gated gradient is an R x 2H matrix like any other. The tiles of its two halves run
// side by side, and the second finds grad and a in L2.
template <VectorAccess Access, bool kHasGrad, bool kHasGate, numerics::ActivationSet kSet>
class ActivationSource {
 public:
  struct Fragment {
    typename Access::Raw x, grad, b;
  };
  static constexpr bool kAligned = Access::kAligned;
  static constexpr bool kCheap = false;
  static constexpr bool kActivation = true;
  static constexpr int kHalves = 1;
  static constexpr int kRegisters = Access::kRegisters * (1 + kHasGrad + kHasGate);

  __device__ __forceinline__ ActivationSource(const SourceParams& params, const SinkTarget& target,
                                              const Tile& tile)
      : params_(params),
        tile_(tile),
        policy_(cache_policy(!params.streams)),
        left_(kTwoHalves ? static_cast<int>(max(min(target.cols / 2 - tile.patch_col(), std::int64_t{kVec}),
                                                std::int64_t{0}))
                         : kVec),
        rewind_(kTwoHalves ? target.cols / 2 * element_size<Access>(params.dtype) : 0),
        x_(tile, params.x, params.dtype, tile.patch_cols(), left_ == 0 ? rewind_ : 0),
        grad_(tile, params.grad, params.dtype, tile.patch_cols(), left_ == 0 ? rewind_ : 0),
        b_(tile, params.b, params.dtype,
           min(tile.patch_cols(), numerics::clamps_factor<kSet>(params.f) ? kVec : left_),
           kMayClamp && left_ == 0 ? rewind_ : 0) {}

  __device__ __forceinline__ Fragment load(int r) const {
    const int split = left_ == 0 ? kVec : left_;
    Fragment out{};
    out.x = x_.load(r, policy_, split, rewind_);
    if constexpr (kHasGrad) out.grad = grad_.load(r, policy_, split, rewind_);
    if constexpr (kHasGate) out.b = kMayClamp ? b_.load(r, policy_, split, rewind_) : b_.load(r, policy_);
    return out;
  }

  __device__ __forceinline__ void prepare() {}

  template <class Body>
  __device__ __forceinline__ void specialize(Body&& body) const {
    const auto with_left = [&](int left) {
      if constexpr (kAligned) {
        numerics::visit_activation<kSet>(params_.f, [&](auto f) {
          body([&](int r, const Fragment& raw) {
            constexpr bool kClamps = std::is_same_v<decltype(f), numerics::ClampedSwish>;
            return times_factors(r, activate(f, x_.decode(raw.x), left), raw, left, kClamps);
          });
        });
      } else {
        // The rest of an unaligned row is long, so one copy of it is worth a branch for each row.
        body([&](int r, const Fragment& raw) {
          const Vec x = x_.decode(raw.x);
          Vec out;
          numerics::visit_activation<kSet>(
              params_.f, [&](auto f) { out = left == 0 ? activate(f, x, 0) : activate(f, x, left); });
          return times_factors(r, out, raw, left, numerics::clamps_factor<kSet>(params_.f));
        });
      }
    };
    if constexpr (kTwoHalves && kAligned) {
      left_ > 0 ? with_left(kVec) : with_left(0);
    } else {
      with_left(kTwoHalves ? left_ : kVec);
    }
  }

 private:
  static constexpr bool kTwoHalves = kHasGrad && kHasGate;
  // Only then does the right half of a gated gradient read b.
  static constexpr bool kMayClamp = kSet == numerics::ActivationSet::Extended;

  template <class F>
  static __device__ __forceinline__ Vec activate(F f, const Vec& x, int left) {
    return make_vec([&](int k) {
      const float value = f.value(x[k]);
      const float slope = f.slope(x[k]);
      return kHasGrad && k < left ? slope : value;
    });
  }

  __device__ __forceinline__ Vec times_factors(int r, Vec out, const Fragment& raw, int left,
                                               bool clamps) const {
    if constexpr (kHasGrad) {
      const Vec grad = grad_.decode(raw.grad);
      out = make_vec([&](int k) { return out[k] * grad[k]; });
    }
    if constexpr (kHasGate) {
      const Vec b = b_.decode(raw.b);
      if (clamps) {
        using Clamp = numerics::ClampedSwish;
        out = make_vec(
            [&](int k) { return out[k] * (k < left ? Clamp::factor(b[k]) : Clamp::factor_slope(b[k])); });
      } else {
        out = make_vec([&](int k) { return k < left ? out[k] * b[k] : out[k]; });
      }
    }
    return kHasGrad || kHasGate ? out : tile_.clipped(r, out);
  }

  const SourceParams& params_;
  const Tile& tile_;
  CachePolicy policy_;
  int left_;  // Elements of this thread's vector that lie in the left half.
  std::int64_t rewind_;
  PatchReader<Access> x_;
  PatchReader<Access> grad_;
  PatchReader<Access> b_;
};

// Both halves of a gated gradient from one reading of the inputs. The tile is one of the left half.
template <VectorAccess Access, numerics::ActivationSet kSet>
class GateGradients {
 public:
  struct Fragment {
    typename Access::Raw a, grad, b;
  };
  static constexpr bool kAligned = Access::kAligned;
  static constexpr bool kCheap = false;
  static constexpr bool kActivation = true;
  static constexpr int kHalves = 2;
  static constexpr int kRegisters = 3 * Access::kRegisters;

  __device__ __forceinline__ GateGradients(const SourceParams& params, const SinkTarget& /*target*/,
                                           const Tile& tile)
      : f_(params.f),
        policy_(cache_policy(!params.streams)),
        a_(tile, params.x, params.dtype, tile.patch_cols()),
        grad_(tile, params.grad, params.dtype, tile.patch_cols()),
        b_(tile, params.b, params.dtype, tile.patch_cols()) {}

  __device__ __forceinline__ Fragment load(int r) const {
    return {a_.load(r, policy_), grad_.load(r, policy_), b_.load(r, policy_)};
  }
  __device__ __forceinline__ void prepare() {}

  // The rest of a row is long, so one copy of it is worth a branch for each row.
  template <class Body>
  __device__ __forceinline__ void specialize(Body&& body) const {
    body([&](int /*r*/, const Fragment& raw) {
      const Vec a = a_.decode(raw.a);
      VecPair of_a;
      numerics::visit_activation<kSet>(f_, [&](auto f) {
        of_a = {make_vec([&](int k) { return f.slope(a[k]); }),
                make_vec([&](int k) { return f.value(a[k]); })};
      });
      const Vec grad = grad_.decode(raw.grad);
      Vec b = b_.decode(raw.b);
      if (numerics::clamps_factor<kSet>(f_)) {
        using Clamp = numerics::ClampedSwish;
        of_a.right = make_vec([&](int k) { return of_a.right[k] * Clamp::factor_slope(b[k]); });
        b = make_vec([&](int k) { return Clamp::factor(b[k]); });
      }
      return VecPair{make_vec([&](int k) { return of_a.left[k] * grad[k] * b[k]; }),
                     make_vec([&](int k) { return of_a.right[k] * grad[k]; })};
    });
  }

 private:
  Activation f_;
  CachePolicy policy_;
  PatchReader<Access> a_;
  PatchReader<Access> grad_;
  PatchReader<Access> b_;
};

}  // namespace fuse8::cuda
