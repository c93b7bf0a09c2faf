// The plain sources of the tile engine. tile_concepts.cuh says what a source offers.
#pragma once

#include "cuda/device/tile.cuh"
#include "cuda/device/weights.cuh"
#include "numerics/scales.hpp"

namespace fuse8::cuda {

// One input matrix, as a thread's patch sees it.
template <VectorAccess Access>
class PatchReader {
 public:
  using Raw = typename Access::Raw;

  // `cols` is the number of elements from the patch to the end of its rows.
  __device__ __forceinline__ PatchReader(const Tile& tile, const In& matrix, DType dtype, int cols,
                                         std::int64_t back = 0)
      : matrix_(matrix),
        dtype_(dtype),
        patch_(pinned(tile.patch_in(matrix, element_size<Access>(dtype)) - back)),
        cols_(cols),
        rows_(pinned(cols > 0 ? min(tile.patch_rows(), kPatchRows) : 0)) {}

  __device__ __forceinline__ Raw load(int r, CachePolicy policy, int split = kVec,
                                      std::int64_t rewind = 0) const {
    const int count = r >= rows_ ? 0 : Access::kAligned ? kVec : cols_;
    return Access::load(dtype_, {patch_ + r * matrix_.pitch, count, matrix_.end, split, rewind}, policy);
  }
  // For an aligned patch that lies inside the matrix and is read for the last time.
  __device__ __forceinline__ Raw load_plainly(int r) const {
    return Access::load(dtype_, {patch_ + r * matrix_.pitch, kVec, matrix_.end}, streaming());
  }
  __device__ __forceinline__ Vec decode(const Raw& raw) const { return Access::decode(dtype_, raw); }

 private:
  const In& matrix_;
  DType dtype_;
  const char* patch_;
  int cols_;
  int rows_;
};

template <class SourceType, VectorAccess Access>
class TileSource;

template <VectorAccess Access>
class TileSource<Values, Access> {
 public:
  using Fragment = typename Access::Raw;
  static constexpr bool kAligned = Access::kAligned;
  static constexpr bool kCheap = true;
  static constexpr bool kActivation = false;
  static constexpr int kHalves = 1;
  static constexpr int kRegisters = Access::kRegisters;

  __device__ __forceinline__ TileSource(const In& x, DType dtype, bool streams, const Tile& tile)
      : x_(tile, x, dtype, tile.patch_cols()), tile_(tile), policy_(cache_policy(!streams)) {}
  __device__ __forceinline__ TileSource(const SourceParams& params, const SinkTarget& /*target*/,
                                        const Tile& tile)
      : TileSource(params.x, params.dtype, params.streams, tile) {}

  __device__ __forceinline__ Fragment load(int r) const { return x_.load(r, policy_); }
  __device__ __forceinline__ void prepare() {}
  template <class Body>
  __device__ __forceinline__ void specialize(Body&& body) const {
    body([&](int /*r*/, const Fragment& raw) { return x_.decode(raw); });
  }

 protected:
  PatchReader<Access> x_;
  const Tile& tile_;
  CachePolicy policy_;
};

// Lane r of a patch row fetches the statistics of row r, and hands them round by shuffles.
template <VectorAccess Access>
class NormalizedRows : public TileSource<Values, Access> {
  using Base = TileSource<Values, Access>;

 public:
  static constexpr bool kCheap = false;
  static constexpr bool kHoldsWeights = true;

  __device__ __forceinline__ NormalizedRows(const SourceParams& params, const SinkTarget& target,
                                            const Tile& tile)
      : Base(params, target, tile), params_(params) {}

 protected:
  __device__ __forceinline__ int lane_row_in_tile() const {
    return patch_y() * kPatchRows + patch_x() % kPatchRows;
  }
  __device__ __forceinline__ std::int64_t lane_row() const {
    return this->tile_.row0() + min(lane_row_in_tile(), this->tile_.rows - 1);
  }

  __device__ __forceinline__ void load_weights() {
    affine_ =
        load_affine<Access::kAligned>(params_.weights, this->tile_.patch_col(), this->tile_.patch_cols());
  }

  // Without `kCentered`, the mean must be 0.
  template <bool kCentered = true>
  __device__ __forceinline__ Vec normalize(int r, const typename Base::Fragment& raw) const {
    return normalize<kCentered>(r, this->x_.decode(raw));
  }
  template <bool kCentered = true>
  __device__ __forceinline__ Vec normalize(int r, const Vec& x) const {
    const float mu = kCentered ? __shfl_sync(kAllLanes, stats_.mu, r, kLanesAcross) : 0.0F;
    const float rsigma = __shfl_sync(kAllLanes, stats_.rsigma, r, kLanesAcross);
    return make_vec(
        [&](int k) { return numerics::norm_output(x[k], mu, rsigma, affine_.g[k], affine_.beta[k]); });
  }

  const SourceParams& params_;
  RowStats stats_;
  Affine affine_;
};

template <VectorAccess Access>
class TileSource<Normalized, Access> : public NormalizedRows<Access> {
 public:
  using NormalizedRows<Access>::NormalizedRows;

  __device__ __forceinline__ void prepare() {
    const SourceParams& params = this->params_;
    this->stats_ = {params.mu != nullptr ? params.mu[this->lane_row()] : 0.0F,
                    params.rsigma[this->lane_row()]};
    this->load_weights();
  }

  template <class Body>
  __device__ __forceinline__ void specialize(Body&& body) const {
    if (Access::kAligned && this->tile_.whole()) {
      body([&](int r, const auto& row) { return this->normalize(r, row); });
    } else {
      body([&](int r, const auto& row) { return this->tile_.clipped(r, this->normalize(r, row)); });
    }
  }
};

template <VectorAccess Access>
class TileSource<Dequantized, Access> : public TileSource<Values, Access> {
  using Base = TileSource<Values, Access>;

 public:
  struct Fragment {
    typename Access::Raw data;
    float scale;
  };
  static constexpr bool kCheap = false;
  static constexpr int kRegisters = Access::kRegisters + 2;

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

  template <class Body>
  __device__ __forceinline__ void specialize(Body&& body) const {
    body([&](int r, const Fragment& raw) {
      const Vec q = this->x_.decode(raw.data);
      return this->tile_.clipped(r, make_vec([&](int k) { return q[k] * raw.scale * columns_[k]; }));
    });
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
