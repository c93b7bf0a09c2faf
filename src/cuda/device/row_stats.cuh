// The statistics of whole rows, with the residual add that may come before them.
//
// A thread sums deviations from a pivot of its own, the mean of its first vector. Once the row's mean is
// known it shifts those sums there. That is as safe from cancellation as two passes, and needs one, at any
// width.
#pragma once

#include "cuda/device/access.cuh"
#include "cuda/device/team.cuh"
#include "numerics/norm.hpp"

namespace fuse8::cuda {

struct Moments {
  float pivot = 0.0F;
  float sum = 0.0F;
  float squares = 0.0F;
  float count = 0.0F;

  template <bool kWhole>
  __device__ __forceinline__ void choose_pivot(const Vec& x, int valid) {
    const float mean = (((x[0] + x[1]) + (x[2] + x[3])) + ((x[4] + x[5]) + (x[6] + x[7]))) * 0.125F;
    pivot = kWhole || valid >= kVec ? mean : x[0];
  }

  template <bool kWhole>
  __device__ __forceinline__ void add(const Vec& x, int valid) {
    if (valid <= 0) return;
#pragma unroll
    for (int k = 0; k < kVec; ++k) {
      const float deviation = kWhole || k < valid ? x[k] - pivot : 0.0F;
      sum += deviation;
      squares = numerics::mad(deviation, deviation, squares);
    }
    count += static_cast<float>(kWhole ? kVec : min(valid, kVec));
  }

  __device__ __forceinline__ float total() const { return numerics::mad(count, pivot, sum); }

  __device__ __forceinline__ float squares_about(float mu) const {
    const float shift = pivot - mu;
    return count > 0.0F ? numerics::mad(shift, numerics::mad(count, shift, 2.0F * sum), squares) : 0.0F;
  }
};

// A block's batch of rows: each team has `kRows` of them, and a thread loads `kVectors` of each at a time.
template <class Access, int kRows, int kVectors>
class RowBatch {
 public:
  typename Access::Raw raw[kRows][kVectors];
  RowStats stats[kRows];

  // Teams take neighbouring rows, so that narrow ones still load contiguous memory.
  __device__ __forceinline__ RowBatch(const StatsParams& params, Team<false>& team, std::int64_t first_row)
      : params_(params), team_(team), row_(first_row + team.index), step_(team.per_block()) {}

  __device__ __forceinline__ std::int64_t row(int i) const { return row_ + i * step_; }
  __device__ __forceinline__ bool has_row(int i) const { return row(i) < params_.rows; }
  __device__ __forceinline__ int count(int i, int v) const {
    return has_row(i) && v >= 0 ? params_.cols - team_.col(v) : kNoRow;
  }

  // The vectors come in chunks. Any short one is first, starting below 0, so that the last fills `raw`.
  __device__ __forceinline__ int last_chunk() const {
    return kNarrow ? 0 : max(team_.vectors_each(params_.cols) - kVectors, 0);
  }

  __device__ __forceinline__ void load(const In& matrix, int chunk, CachePolicy policy) {
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
#pragma unroll
      for (int v = 0; v < kVectors; ++v) raw[i][v] = load_one(matrix, i, chunk + v, policy);
    }
  }

  // Fills `stats`, stores mu, rsigma and the sum, and leaves the last chunk in `raw`. It has barriers.
  __device__ __forceinline__ void compute(CachePolicy store_policy) {
    const bool centered = params_.mu != nullptr;
    const CachePolicy policy = cache_policy(params_.evict);
    const int last = last_chunk();
    Moments moments[kRows];
#pragma unroll 1
    for (int chunk = -((kVectors - last % kVectors) % kVectors); chunk <= last; chunk += kVectors) {
      load(params_.x, chunk, policy);
      if (params_.residual.data != nullptr) add_residual(chunk, policy, store_policy);
#pragma unroll
      for (int v = 0; v < kVectors; ++v) {
#pragma unroll
        for (int i = 0; i < kRows; ++i) {
          const Vec x = Access::decode(params_.dtype, raw[i][v]);
          const int valid = count(i, chunk + v);
          if (centered && chunk + v == 0) moments[i].template choose_pivot<Access::kAligned>(x, valid);
          moments[i].template add<Access::kAligned>(x, valid);
        }
      }
    }
    finish(moments, centered);
  }

 private:
  static constexpr bool kNarrow = kVectors == 1;

  template <class Matrix>
  __device__ __forceinline__ auto address(const Matrix& matrix, int i, int v) const {
    return matrix.data + row(i) * matrix.pitch + team_.col(v) * element_size<Access>(params_.dtype);
  }

  __device__ __forceinline__ typename Access::Raw load_one(const In& matrix, int i, int v,
                                                           CachePolicy policy) const {
    return Access::load(params_.dtype, {address(matrix, i, v), count(i, v), matrix.end}, policy);
  }

  __device__ __forceinline__ void add_residual(int chunk, CachePolicy policy, CachePolicy store_policy) {
    constexpr int kAll = kRows * kVectors;
    constexpr int kAtOnce = 16 / Access::kRegisters;
    const DType dtype = Access::type(params_.dtype);
#pragma unroll
    for (int first = 0; first < kAll; first += kAtOnce) {
      typename Access::Raw other[kAtOnce];
#pragma unroll
      for (int n = first; n < first + kAtOnce; ++n) {
        other[n - first] = load_one(params_.residual, n / kVectors, chunk + n % kVectors, policy);
      }
#pragma unroll
      for (int n = first; n < first + kAtOnce; ++n) {
        const int i = n / kVectors;
        const int v = n % kVectors;
        const Vec x = Access::decode(dtype, raw[i][v]);
        const Vec residual = Access::decode(dtype, other[n - first]);
        const Vec sum = make_vec([&](int k) { return x[k] + residual[k]; });
        raw[i][v] = Access::encode(dtype, sum);
        store_floats<Access::kAligned>(dtype, address(params_.sum, i, chunk + v), sum, count(i, chunk + v),
                                       team_.lane(), store_policy);
      }
    }
    __syncwarp();  // A lane's bytes may have been stored by its neighbour.
  }

  __device__ __forceinline__ void finish(const Moments (&moments)[kRows], bool centered) {
    const auto width = static_cast<float>(params_.cols);
    float mu[kRows] = {};
    float squares[kRows];
    if (centered) {
#pragma unroll
      for (int i = 0; i < kRows; ++i) mu[i] = moments[i].total();
      team_.template sum<kNarrow>(mu);
#pragma unroll
      for (int i = 0; i < kRows; ++i) mu[i] /= width;
    }
#pragma unroll
    for (int i = 0; i < kRows; ++i)
      squares[i] = centered ? moments[i].squares_about(mu[i]) : moments[i].squares;
    team_.template sum<kNarrow>(squares);
    const float per_element = __frcp_rn(width);
#pragma unroll
    for (int i = 0; i < kRows; ++i) {
      stats[i] = {mu[i], numerics::inverse_sigma(squares[i] * per_element, params_.epsilon)};
      if (team_.rank == 0 && has_row(i)) {
        if (centered) params_.mu[row(i)] = stats[i].mu;
        params_.rsigma[row(i)] = stats[i].rsigma;
      }
    }
  }

  const StatsParams& params_;
  Team<false>& team_;
  std::int64_t row_;
  int step_;
};

}  // namespace fuse8::cuda
