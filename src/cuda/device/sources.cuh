// The sources of the tile engine. A source is made for one thread's patch, and offers:
//   load(r)             starts the loads of patch row r, and returns them as a Fragment;
//   prepare()           all else that it needs, called once, while the first loads are in flight;
//   values(r, fragment) the row in FP32. What lies outside the matrix must be 0.
// `kRegisters` is the size of a Fragment. `kCheap` says that computing twice beats keeping the values.
#pragma once

#include "cuda/device/tile.cuh"
#include "cuda/device/weights.cuh"
#include "numerics/activations.hpp"
#include "numerics/scales.hpp"

namespace fuse8::cuda {

template <class SourceType, class Access>
class TileSource;

template <class Access>
class TileSource<Values, Access> {
 public:
  using Fragment = typename Access::Raw;
  static constexpr bool kAligned = Access::kAligned;
  static constexpr bool kCheap = true;
  static constexpr int kRegisters = Access::kRegisters;
  static constexpr int kExtraRegisters = 0;

  __device__ __forceinline__ TileSource(const In& x, DType dtype, Evict evict, const Tile& tile)
      : x_(x),
        dtype_(dtype),
        tile_(tile),
        policy_(cache_policy(evict)),
        patch_(tile.patch_in(x, element_size<Access>(dtype))) {}
  __device__ __forceinline__ TileSource(const SourceParams& params, const SinkTarget& /*target*/,
                                        const Tile& tile)
      : TileSource(params.x, params.dtype, params.evict, tile) {}

  __device__ __forceinline__ Fragment load(int r) const {
    return Access::load(dtype_, {patch_ + r * x_.pitch, tile_.count(r), x_.end}, policy_);
  }
  __device__ __forceinline__ void prepare() {}
  __device__ __forceinline__ Vec values(int /*r*/, const Fragment& raw) const {
    return Access::decode(dtype_, raw);
  }

 protected:
  const In& x_;
  DType dtype_;
  const Tile& tile_;
  CachePolicy policy_;
  const char* patch_;
};

// The four forms of an activation: f(x) or f'(x), times grad, b or both.
template <class Access, bool kHasGrad, bool kHasGate>
class ActivationSource {
 public:
  struct Fragment {
    typename Access::Raw x, grad, b;
  };
  static constexpr bool kAligned = Access::kAligned;
  static constexpr bool kCheap = false;
  static constexpr int kRegisters = Access::kRegisters * (1 + kHasGrad + kHasGate);
  static constexpr int kExtraRegisters = 8;

  __device__ __forceinline__ ActivationSource(const SourceParams& params, const SinkTarget& target,
                                              const Tile& tile)
      : params_(params), tile_(tile), policy_(cache_policy(params.evict)) {
    const int size = element_size<Access>(params.dtype);
    std::int64_t back = 0;
    if constexpr (kTwoHalves) {
      const std::int64_t half = target.cols / 2;
      left_ = static_cast<int>(max(min(half - tile.patch_col(), std::int64_t{kVec}), std::int64_t{0}));
      rewind_ = half * size;
      back = left_ == 0 ? rewind_ : 0;
    }
    x_ = tile.patch_in(params.x, size) - back;
    grad_ = tile.patch_in(params.grad, size) - back;
    b_ = tile.patch_in(params.b, size);
  }

  __device__ __forceinline__ Fragment load(int r) const {
    const int count = tile_.count(r);
    const int split = left_ == 0 ? kVec : left_;
    const auto load_from = [&](const In& matrix, const char* patch, int wanted) {
      return Access::load(params_.dtype, {patch + r * matrix.pitch, wanted, matrix.end, split, rewind_},
                          policy_);
    };
    Fragment out{};
    out.x = load_from(params_.x, x_, count);
    if constexpr (kHasGrad) out.grad = load_from(params_.grad, grad_, count);
    if constexpr (kHasGate) out.b = load_from(params_.b, b_, min(count, left_));
    return out;
  }

  __device__ __forceinline__ void prepare() {}

  __device__ __forceinline__ Vec values(int r, const Fragment& raw) const {
    const Vec x = Access::decode(params_.dtype, raw.x);
    Vec out;
    numerics::visit_activation(params_.f, [&](auto f) {
      out = make_vec([&](int k) { return kHasGrad && is_left(k) ? f.slope(x[k]) : f.value(x[k]); });
    });
    if constexpr (kHasGrad) {
      const Vec grad = Access::decode(params_.dtype, raw.grad);
      out = make_vec([&](int k) { return out[k] * grad[k]; });
    }
    if constexpr (kHasGate) {
      const Vec b = Access::decode(params_.dtype, raw.b);
      out = make_vec([&](int k) { return is_left(k) ? out[k] * b[k] : out[k]; });
    }
    return kHasGrad || kHasGate ? out : tile_.clipped(r, out);
  }

 private:
  // A gated gradient is an R x 2H matrix like any other, so that every sink serves it. The tiles of its two
  // halves run side by side, and the second finds grad and a in L2.
  static constexpr bool kTwoHalves = kHasGrad && kHasGate;

  __device__ __forceinline__ bool is_left(int k) const { return !kTwoHalves || (kAligned ? 0 : k) < left_; }

  const SourceParams& params_;
  const Tile& tile_;
  CachePolicy policy_;
  const char* x_;
  const char* grad_;
  const char* b_;
  int left_ = kVec;  // Elements of this thread's vector that lie in the left half.
  std::int64_t rewind_ = 0;
};

template <class Access>
class TileSource<Activated, Access> : public ActivationSource<Access, false, false> {
  using ActivationSource<Access, false, false>::ActivationSource;
};
template <class Access>
class TileSource<ActivationGrad, Access> : public ActivationSource<Access, true, false> {
  using ActivationSource<Access, true, false>::ActivationSource;
};
template <class Access>
class TileSource<Gated, Access> : public ActivationSource<Access, false, true> {
  using ActivationSource<Access, false, true>::ActivationSource;
};
template <class Access>
class TileSource<GatedGrad, Access> : public ActivationSource<Access, true, true> {
  using ActivationSource<Access, true, true>::ActivationSource;
};

// A warp covers 16 rows. Each lane fetches the statistics of one, and hands them round by shuffles.
template <class Access>
class TileSource<Normalized, Access> : public TileSource<Values, Access> {
  using Base = TileSource<Values, Access>;

 public:
  static constexpr int kExtraRegisters = 2 * kVec;

  __device__ __forceinline__ TileSource(const SourceParams& params, const SinkTarget& target,
                                        const Tile& tile)
      : Base(params, target, tile), params_(params) {
    if (params.published != nullptr) {
      stats_ = load_relaxed(params.published + lane_row());
      if (params.x_is_published) {
        await_statistics();
        fence_device();
        __syncwarp();
      }
    } else {
      const float mu = params.mu != nullptr ? params.mu[lane_row()] : 0.0F;
      stats_ = std::uint64_t{__float_as_uint(params.rsigma[lane_row()])} << 32 | __float_as_uint(mu);
    }
  }

  __device__ __forceinline__ void prepare() {
    affine_ =
        load_affine<Access::kAligned>(params_.weights, this->tile_.patch_col(), this->tile_.patch_cols());
    if (params_.published != nullptr) await_statistics();
  }

  __device__ __forceinline__ Vec values(int r, const typename Base::Fragment& raw) const {
    const int owner = patch_y() % 2 * kPatchRows + r;
    const float mu = __uint_as_float(__shfl_sync(kAllLanes, static_cast<std::uint32_t>(stats_), owner));
    const float rsigma =
        __uint_as_float(__shfl_sync(kAllLanes, static_cast<std::uint32_t>(stats_ >> 32), owner));
    return this->tile_.clipped(r, affine_.apply(Base::values(r, raw), mu, rsigma));
  }

 private:
  __device__ __forceinline__ std::int64_t lane_row() const {
    const int row = static_cast<int>(threadIdx.x / 32 * 16 + threadIdx.x % 16);
    return this->tile_.row0() + min(row, this->tile_.rows - 1);
  }

  __device__ __forceinline__ void await_statistics() {
    while (__any_sync(kAllLanes, stats_ == ~std::uint64_t{0})) {
      __nanosleep(100);
      stats_ = load_relaxed(params_.published + lane_row());
    }
  }

  const SourceParams& params_;
  std::uint64_t stats_;  // The bits of a RowStats.
  Affine affine_;
};

template <class Access>
class TileSource<Dequantized, Access> : public TileSource<Values, Access> {
  using Base = TileSource<Values, Access>;

 public:
  struct Fragment {
    typename Access::Raw data;
    float scale;
  };
  static constexpr bool kCheap = false;
  static constexpr int kRegisters = Access::kRegisters + 2;
  static constexpr int kExtraRegisters = kVec;

  __device__ __forceinline__ TileSource(const SourceParams& params, const SinkTarget& target,
                                        const Tile& tile)
      : Base(params, target, tile), params_(params) {}

  __device__ __forceinline__ Fragment load(int r) const {
    const Tile& tile = this->tile_;
    const bool wanted = !by_column() && tile.count(r) > 0;
    return {Base::load(r), wanted ? scale(tile.patch_row() + r, tile.patch_col()) : 1.0F};
  }

  // A patch never crosses a block, so its rows share their columns' scales.
  __device__ __forceinline__ void prepare() {
    const Tile& tile = this->tile_;
    columns_ = make_vec([&](int k) {
      return by_column() && k < tile.count(0) ? scale(tile.patch_col() + k, tile.patch_row()) : 1.0F;
    });
  }

  __device__ __forceinline__ Vec values(int r, const Fragment& raw) const {
    const Vec q = Base::values(r, raw.data);
    return make_vec([&](int k) { return q[k] * raw.scale * columns_[k]; });
  }

 private:
  __device__ __forceinline__ bool by_column() const {
    return params_.layout.direction == Direction::Columnwise;
  }

  __device__ __forceinline__ float scale(std::int64_t line, std::int64_t position) const {
    const ScaleMatrix& matrix = params_.scale_inv;
    const Scaling scaling = params_.layout.scaling;
    const auto* floats = static_cast<const float*>(matrix.data);
    if (!numerics::is_blockwise(scaling)) return floats != nullptr ? *floats : 1.0F;
    const bool mx = numerics::is_mx(scaling);
    const std::int64_t at = params_.layout.offset({matrix.rows, matrix.cols}, line, position >> (mx ? 5 : 7));
    return mx ? numerics::e8m0_value(static_cast<const std::uint8_t*>(matrix.data)[at]) : floats[at];
  }

  const SourceParams& params_;
  Vec columns_;
};

}  // namespace fuse8::cuda
