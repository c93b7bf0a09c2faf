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

template <int kFirstOffset = 1>
__device__ __forceinline__ float lane_sum(int lanes, float value) {
#pragma unroll
  for (int offset = kFirstOffset; offset < 32; offset *= 2) {
    // No group has fewer than 4 lanes.
    if (offset < 4 || offset < lanes) value += __shfl_xor_sync(kAllLanes, value, offset);
  }
  return value;
}

// `lane_sum` of `N` values at once, with the same bits in far fewer shuffles: at each step a lane passes on
// half of what it has. Lane k ends with the sum of value k % N.
template <int N>
__device__ __forceinline__ float lane_sums(int lanes, float (&values)[N]) {
#pragma unroll
  for (int offset = 1; offset < N; offset *= 2) {
    const bool upper = (thread_x() & offset) != 0;
#pragma unroll
    for (int n = 0; n < N; n += 2 * offset) {
      const float passed = __shfl_xor_sync(kAllLanes, upper ? values[n] : values[n + offset], offset);
      values[n] = (upper ? values[n + offset] : values[n]) + passed;
    }
  }
  return lane_sum<N>(lanes, values[0]);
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
    return {pivot, lane_sum(kLanes, sum_), lane_sum(kLanes, squares_), 0.0F};
  }

 private:
  float sum_ = 0.0F;
  float squares_ = 0.0F;
};

// For a row whose segments, at most 16 times `kSteps`, are all at hand.
template <int kSteps = 1>
__device__ __forceinline__ Moments merge_segments(const Moments* segments, unsigned count) {
  const float pivot = segments[0].pivot;
  Merger merger;
#pragma unroll
  for (int n = 0; n < kSteps; ++n) {
    const unsigned own = n * Merger::kLanes + threadIdx.x % Merger::kLanes;
    if (own < count) merger.add(pivot, segments[own]);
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

// The place of one lane's part of one segment. `kLanes` is the geometry's, or 0 for a kernel that serves
// several. `kVectors` is at least the geometry's: any more are zeros.
template <VectorAccess Access, int kLanes, int kVectors>
class Piece {
 public:
  using Raw = typename Access::Raw;

  __device__ __forceinline__ void locate(const StatsParams& params, std::int64_t row, int segment,
                                         bool wanted) {
    lanes_ = kLanes > 0 ? kLanes : pinned(params.geometry.lanes);
    const int cols = (kVectors > 1 ? params.geometry.vectors : 1) * step();
    const int first = segment * cols;
    row_ = row;
    col_ = pinned(first + lane() * kVec);
    left_ = wanted ? min(params.cols, first + cols) - col_ : kNoRow;
  }

  // What follows from a copy is worked out anew, and so takes no registers until then.
  __device__ __forceinline__ Piece fresh() const {
    Piece other = *this;
    other.lanes_ = kLanes > 0 ? kLanes : pinned(lanes_);
    other.col_ = pinned(col_);
    other.left_ = pinned(left_);
    return other;
  }

  // The same columns of a later row.
  __device__ __forceinline__ Piece in_row(const StatsParams& params, unsigned row) const {
    Piece other = *this;
    other.row_ = row;
    if (row >= static_cast<unsigned>(params.rows)) other.left_ = kNoRow;
    return other;
  }

  __device__ __forceinline__ int lanes() const { return kLanes > 0 ? kLanes : lanes_; }
  __device__ __forceinline__ int col(int v) const { return col_ + v * step(); }
  __device__ __forceinline__ int count(int v) const { return left_ - v * step(); }
  __device__ __forceinline__ bool has(int v) const { return left_ > v * step(); }
  // In 64 bits, so that a constant step becomes an instruction's offset.
  __device__ __forceinline__ std::int64_t wide_col(int v) const { return std::int64_t{col_} + v * step(); }

  template <class Matrix>
  __device__ __forceinline__ auto address(const Matrix& matrix, int size, int v) const {
    return matrix.data + row_ * matrix.pitch + std::int64_t{col_} * size + v * step() * size;
  }

  __device__ __forceinline__ Raw load(const StatsParams& params, const In& matrix, int v,
                                      CachePolicy policy) const {
    const char* at = address(matrix, element_size<Access>(params.dtype), v);
    return Access::load(params.dtype, {at, Access::kAligned ? int{has(v)} : count(v), matrix.end}, policy);
  }

  // Stores the rounded sum, and returns it.
  __device__ __forceinline__ Raw add(const StatsParams& params, int v, const Raw& raw,
                                     const Raw& residual) const {
    const DType dtype = Access::type(params.dtype);
    const Vec x = Access::decode(dtype, raw);
    const Vec other = Access::decode(dtype, residual);
    const Vec sum = make_vec([&](int k) { return x[k] + other[k]; });
    store_floats<Access::kAligned>(lanes(), dtype, address(params.sum, size_of(dtype), v), sum, count(v),
                                   cache_policy(!params.streams_sum));
    return Access::encode(dtype, sum);
  }

  // The whole segment's moments, in every lane. `x(v)` gives this piece's vectors. Without
  // `kUnrolled`, only the first `vectors` are asked for.
  template <bool kCentered, bool kUnrolled = true, class Vectors>
  __device__ __forceinline__ Moments moments(Vectors&& x, int vectors = kVectors) const {
    const Vec first = x(0);
    const float pivot = kCentered ? pivot_from(lane_sum(lanes(), sample(first))) : 0.0F;
    Deviations own;
    deviate<kCentered>(own, 0, first, pivot);
#pragma unroll(kUnrolled ? kVectors : 1)
    for (int v = 1; v < (kUnrolled ? kVectors : vectors); ++v) deviate<kCentered>(own, v, x(v), pivot);
    return {pivot, kCentered ? lane_sum(lanes(), own.sum()) : 0.0F, lane_sum(lanes(), own.square()),
            length()};
  }

  // The same for `N` rows of one vector that are as long as this one. Lane k gets the moments of row k % N.
  template <bool kCentered, int N, class Rows>
  __device__ __forceinline__ Moments moments_by_lane(Rows&& x) const {
    float sums[N];
    float squares[N];
#pragma unroll
    for (int n = 0; n < N && kCentered; ++n) sums[n] = sample(x(n));
    const float pivot = kCentered ? pivot_from(lane_sums(lanes(), sums)) : 0.0F;
#pragma unroll
    for (int n = 0; n < N; ++n) {
      Deviations own;
      deviate<kCentered>(own, 0, x(n), kCentered ? __shfl_sync(kAllLanes, pivot, n, N) : 0.0F);
      sums[n] = own.sum();
      squares[n] = own.square();
    }
    return {pivot, kCentered ? lane_sums(lanes(), sums) : 0.0F, lane_sums(lanes(), squares), length()};
  }

 private:
  // A lane's sums of x - pivot and of its square. Two chains of each, so that a warp on its own does not wait
  // for each addition.
  struct Deviations {
    float sums[2] = {};
    float squares[2] = {};
    __device__ __forceinline__ float sum() const { return sums[0] + sums[1]; }
    __device__ __forceinline__ float square() const { return squares[0] + squares[1]; }
  };

  __device__ __forceinline__ int step() const { return lanes() * kVec; }
  __device__ __forceinline__ int lane() const { return static_cast<int>(thread_x()) & (lanes() - 1); }
  __device__ __forceinline__ float length() const {
    return static_cast<float>(max(left_ + lane() * kVec, 0));
  }

  // This lane's part of the pivot, and the pivot from all the parts.
  static __device__ __forceinline__ float sample(const Vec& a) {
    return ((a[0] + a[1]) + (a[2] + a[3])) + ((a[4] + a[5]) + (a[6] + a[7]));
  }
  __device__ __forceinline__ float pivot_from(float samples) const {
    return samples * numerics::fast_reciprocal(fminf(fmaxf(length(), 1.0F), static_cast<float>(step())));
  }

  template <bool kCentered>
  __device__ __forceinline__ void deviate(Deviations& own, int v, const Vec& x, float pivot) const {
#pragma unroll
    for (int k = 0; k < kVec; ++k) {
      const bool inside = Access::kAligned ? has(v) : k < count(v);
      const float deviation = kCentered ? x[k] - (inside ? pivot : 0.0F) : x[k];
      own.sums[k % 2] += deviation;
      own.squares[k % 2] = numerics::mad(deviation, deviation, own.squares[k % 2]);
    }
  }

  std::int64_t row_;
  int lanes_;
  int col_;
  int left_;  // Elements from `col_` to the end of the segment.
};

// Calls `body` with a geometry's vectors as a constant.
#pragma nv_exec_check_disable
template <class Body>
__host__ __device__ __forceinline__ auto visit_vectors(int vectors, Body&& body) {
  static_assert(kFewestVectors == 4 && kMostVectors == 6);
  if (vectors == 4) return body(std::integral_constant<int, 4>{});
  if (vectors == 5) return body(std::integral_constant<int, 5>{});
  return body(std::integral_constant<int, 6>{});
}

// Calls `body` with whether the norm subtracts the mean, as a constant.
template <class Body>
__device__ __forceinline__ void visit_centered(const StatsParams& params, Body&& body) {
  params.mu != nullptr ? body(std::true_type{}) : body(std::false_type{});
}

}  // namespace fuse8::cuda
