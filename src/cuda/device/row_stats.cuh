// The statistics of whole rows, with the residual add that may come before them.
//
// A group of lanes takes one segment of a row. It sums deviations from a pivot, the mean of the segment's
// first vectors, which is about as safe from cancellation as two passes. Segments are then merged in a fixed
// order, so a row gives the same bits in every kernel, batch and alignment, whichever warps took its
// segments.
#pragma once

#include "cuda/device/access.cuh"
#include "cuda/device/store.cuh"
#include "numerics/norm.hpp"

namespace fuse8::cuda {

// Sums of x - pivot and of its square. RMSNorm has only `squares`.
struct alignas(16) Moments {
  float pivot;
  float sum;
  float squares;
  float count;
};

template <int kLanes, int kFirstOffset = 1>
__device__ __forceinline__ float lane_sum(float value) {
#pragma unroll
  for (int offset = kFirstOffset; offset < kLanes; offset *= 2)
    value += __shfl_xor_sync(kAllLanes, value, offset);
  return value;
}

// `lane_sum` of `N` values at once, with the same bits in far fewer shuffles: at each step a lane passes on
// half of what it has. Lane k ends with the sum of value k % N.
template <int kLanes, int N>
__device__ __forceinline__ float lane_sums(float (&values)[N]) {
#pragma unroll
  for (int offset = 1; offset < N; offset *= 2) {
    const bool upper = (thread_x() & offset) != 0;
#pragma unroll
    for (int n = 0; n < N; n += 2 * offset) {
      const float passed = __shfl_xor_sync(kAllLanes, upper ? values[n] : values[n + offset], offset);
      values[n] = (upper ? values[n + offset] : values[n]) + passed;
    }
  }
  return lane_sum<kLanes, N>(values[0]);
}

// Half a warp merges a row's segments: lane k takes segments k, k + 16, and so on.
class Merger {
 public:
  static constexpr int kLanes = 16;

  // `pivot` is that of the row's first segment.
  __device__ __forceinline__ void add(float pivot, const Moments& part) {
    const float shift = part.pivot - pivot;
    const float moved = numerics::mad(part.count, shift, part.sum);
    sum_ += moved;
    squares_ += numerics::mad(shift, moved + part.sum, part.squares);
  }
  __device__ __forceinline__ Moments total(float pivot) const {
    return {pivot, lane_sum<kLanes>(sum_), lane_sum<kLanes>(squares_), 0.0F};
  }

 private:
  float sum_ = 0.0F;
  float squares_ = 0.0F;
};

// For a row whose segments, at most 16 times `kSteps`, are all at hand.
template <int kSteps>
__device__ __forceinline__ Moments merge_segments(const Moments* segments, unsigned count) {
  const float pivot = segments[0].pivot;
  Merger merger;
#pragma unroll
  for (int n = 0; n < kSteps; ++n) {
    const unsigned k = n * Merger::kLanes + threadIdx.x % Merger::kLanes;
    if (k < count) merger.add(pivot, segments[k]);
  }
  return merger.total(pivot);
}

__device__ __forceinline__ RowStats row_stats(const StatsParams& params, const Moments& row) {
  const float shift = row.sum * params.inverse_cols;
  const float variance = numerics::mad(-shift, shift, row.squares * params.inverse_cols);
  return {row.pivot + shift, numerics::inverse_sigma(variance < 0.0F ? 0.0F : variance, params.epsilon)};
}

__device__ __forceinline__ void store_stats(const StatsParams& params, std::int64_t row, RowStats stats) {
  if (params.mu != nullptr) params.mu[row] = stats.mu;
  params.rsigma[row] = stats.rsigma;
}

// One lane's part of one segment.
template <VectorAccess Access, class Shape>
class Piece {
 public:
  using Raw = typename Access::Raw;
  Raw raw[Shape::kVectors];

  __device__ __forceinline__ void locate(const StatsParams& params, std::int64_t row, int segment,
                                         bool wanted) {
    row_ = row;
    col_ = pinned(segment * Shape::kCols + lane() * kVec);
    left_ = wanted ? params.cols - col_ : kNoRow;
  }

  __device__ __forceinline__ int col(int v) const { return col_ + v * Shape::kStep; }
  __device__ __forceinline__ int count(int v) const { return left_ - v * Shape::kStep; }
  __device__ __forceinline__ bool has(int v) const { return left_ > v * Shape::kStep; }

  template <class Matrix>
  __device__ __forceinline__ auto address(const Matrix& matrix, int size, int v) const {
    return matrix.data + row_ * matrix.pitch + std::int64_t{col_} * size + v * Shape::kStep * size;
  }

  __device__ __forceinline__ void load(const StatsParams& params, const In& matrix, CachePolicy policy) {
#pragma unroll
    for (int v = 0; v < Shape::kVectors; ++v) {
      const char* at = address(matrix, element_size<Access>(params.dtype), v);
      raw[v] =
          Access::load(params.dtype, {at, Access::kAligned ? int{has(v)} : count(v), matrix.end}, policy);
    }
  }

  // Replaces x by the rounded sum, and stores that.
  __device__ __forceinline__ void add(const StatsParams& params, const Piece& residual, CachePolicy policy) {
    const DType dtype = Access::type(params.dtype);
#pragma unroll
    for (int v = 0; v < Shape::kVectors; ++v) {
      const Vec x = Access::decode(dtype, raw[v]);
      const Vec other = Access::decode(dtype, residual.raw[v]);
      const Vec sum = make_vec([&](int k) { return x[k] + other[k]; });
      raw[v] = Access::encode(dtype, sum);
      store_floats<Access::kAligned, Shape::kLanes>(dtype, address(params.sum, size_of(dtype), v), sum,
                                                    count(v), policy);
    }
  }

  __device__ __forceinline__ void decode(const StatsParams& params, Vec (&x)[Shape::kVectors]) const {
#pragma unroll
    for (int v = 0; v < Shape::kVectors; ++v) x[v] = Access::decode(params.dtype, raw[v]);
  }

  // The whole segment's moments, in every lane. `x` is this piece, decoded.
  template <bool kCentered>
  __device__ __forceinline__ Moments moments(const Vec (&x)[Shape::kVectors]) const {
    const float pivot = kCentered ? pivot_from(lane_sum<Shape::kLanes>(sample(x))) : 0.0F;
    const auto [sum, squares] = deviations<kCentered>(x, pivot);
    return {pivot, kCentered ? lane_sum<Shape::kLanes>(sum) : 0.0F, lane_sum<Shape::kLanes>(squares),
            length()};
  }

  // The same for `N` rows that are as long as this one. Lane k gets the moments of row k % N.
  template <bool kCentered, int N>
  __device__ __forceinline__ Moments moments_by_lane(const Vec (&rows)[N][Shape::kVectors]) const {
    float sums[N];
    float squares[N];
#pragma unroll
    for (int n = 0; n < N; ++n) sums[n] = sample(rows[n]);
    const float pivot = kCentered ? pivot_from(lane_sums<Shape::kLanes>(sums)) : 0.0F;
#pragma unroll
    for (int n = 0; n < N; ++n) {
      const float of_row = kCentered ? __shfl_sync(kAllLanes, pivot, n, Shape::kLanes) : 0.0F;
      const float2 own = deviations<kCentered>(rows[n], of_row);
      sums[n] = own.x;
      squares[n] = own.y;
    }
    return {pivot, kCentered ? lane_sums<Shape::kLanes>(sums) : 0.0F, lane_sums<Shape::kLanes>(squares),
            length()};
  }

 private:
  static __device__ __forceinline__ int lane() { return static_cast<int>(thread_x() % Shape::kLanes); }

  __device__ __forceinline__ float length() const {
    return static_cast<float>(max(min(left_ + lane() * kVec, Shape::kCols), 0));
  }

  // This lane's part of the pivot, and the pivot from all the parts.
  static __device__ __forceinline__ float sample(const Vec (&x)[Shape::kVectors]) {
    const Vec& a = x[0];
    return ((a[0] + a[1]) + (a[2] + a[3])) + ((a[4] + a[5]) + (a[6] + a[7]));
  }
  __device__ __forceinline__ float pivot_from(float samples) const {
    return samples * numerics::fast_reciprocal(fminf(fmaxf(length(), 1.0F), Shape::kStep));
  }

  // This lane's sums of x - pivot and of its square.
  template <bool kCentered>
  __device__ __forceinline__ float2 deviations(const Vec (&x)[Shape::kVectors], float pivot) const {
    // Two chains, so that a warp on its own does not wait for each addition.
    float sums[2] = {};
    float squares[2] = {};
#pragma unroll
    for (int v = 0; v < Shape::kVectors; ++v) {
#pragma unroll
      for (int k = 0; k < kVec; ++k) {
        const bool inside = Access::kAligned ? has(v) : k < count(v);
        const float deviation = kCentered ? x[v][k] - (inside ? pivot : 0.0F) : x[v][k];
        sums[k % 2] += deviation;
        squares[k % 2] = numerics::mad(deviation, deviation, squares[k % 2]);
      }
    }
    return {sums[0] + sums[1], squares[0] + squares[1]};
  }

  std::int64_t row_;
  int col_;
  int left_;  // Elements from `col_` to the end of the row.
};

// Loads the pieces, all in flight together, and adds the residual if there is one. Both terms then leave L2
// first, since only their sum can be wanted again.
template <VectorAccess Access, class Shape, int N>
__device__ __forceinline__ void load_pieces(const StatsParams& params, Piece<Access, Shape> (&pieces)[N],
                                            bool read_again) {
  const bool has_residual = params.residual.data != nullptr;
#pragma unroll
  for (auto& piece : pieces) piece.load(params, params.x, cache_policy(!has_residual));
  if (!has_residual) return;
  constexpr int kFitting = 16 / (Access::kRegisters * Shape::kVectors);
  constexpr int kAtOnce = kFitting < 1 ? 1 : kFitting;
#pragma unroll
  for (int first = 0; first < N; first += kAtOnce) {
    Piece<Access, Shape> residuals[kAtOnce];
#pragma unroll
    for (int n = 0; n < kAtOnce; ++n) {
      residuals[n] = pieces[first + n];
      residuals[n].load(params, params.residual, streaming());
    }
#pragma unroll
    for (int n = 0; n < kAtOnce; ++n) pieces[first + n].add(params, residuals[n], cache_policy(read_again));
  }
}

// Calls `body` with whether the norm subtracts the mean, as a constant.
template <class Body>
__device__ __forceinline__ void visit_centered(const StatsParams& params, Body&& body) {
  params.mu != nullptr ? body(std::true_type{}) : body(std::false_type{});
}

}  // namespace fuse8::cuda
