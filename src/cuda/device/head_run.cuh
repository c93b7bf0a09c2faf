// What a warp of the rotary kernels has: a run of heads of one token, with 8 pairs of a head in each lane.
//
// A lane has the same pairs of every head, so it fetches the angles and gamma once for the run. Sums go
// through a lane's elements, its head's lanes and the block's warps in a fixed order, so alignment changes no
// bit.
#pragma once

#include "cuda/device/access.cuh"
#include "cuda/device/elements.cuh"
#include "cuda/rotary_kernels.hpp"
#include "numerics/norm.hpp"

namespace fuse8::cuda {

// In a VecPair, the pairs' first elements are on the left and their second ones on the right.
template <class F>
__device__ __forceinline__ VecPair zip(const VecPair& a, const VecPair& b, F&& element) {
  return {make_vec([&](int k) { return element(a.left[k], b.left[k]); }),
          make_vec([&](int k) { return element(a.right[k], b.right[k]); })};
}

__device__ __forceinline__ float dot(const VecPair& a, const VecPair& b) {
  float left = 0.0F, right = 0.0F;
#pragma unroll
  for (int k = 0; k < kVec; ++k) {
    left = numerics::mad(a.left[k], b.left[k], left);
    right = numerics::mad(a.right[k], b.right[k], right);
  }
  return left + right;
}

struct Angles {
  VecPair cos;
  VecPair sin;
};

// `Access` for heads that turn whole and in halves, as most do. No lane then has to sort its pairs.
template <class Access>
struct InHalves : Access {
  static constexpr bool kInHalves = true;
};

template <class F>
auto visit_head_access(Variant variant, bool in_halves, F&& pick) {
  return visit_access(variant, [&]<class Access>(Access access) {
    if constexpr (Access::kRegisters == 4) {
      if (in_halves) return pick(InHalves<Access>{});
    }
    return pick(access);
  });
}

template <class Access, int kSteps>
class HeadRun {
  static constexpr bool kInHalves = requires { Access::kInHalves; };
  struct PackedUnit {
    typename Access::Raw earlier, later;
  };

 public:
  // A lane's elements on their way from memory.
  using Raw = std::conditional_t<Access::kAligned, PackedUnit, VecPair>;

  __device__ __forceinline__ HeadRun(const RotaryParams& params, std::uint32_t block) : params_(params) {
    const std::uint32_t item = block * blockDim.y + threadIdx.y;
    share = item / params.runs;
    const int run = static_cast<int>(item - share * params.runs.value);
    part = int{run >= params.first_run[numerics::kK]} + int{run >= params.first_run[numerics::kV]};
    const int lane = static_cast<int>(threadIdx.x);
    pair_ = (lane & ((1 << params.lane_bits) - 1)) * kVec;
    first_head_ = (run - params.first_run[part]) * kSteps * slots() + (lane >> params.lane_bits);
    const bool works = share < params.shares && 2 * pair_ < size();
    heads_ = works ? heads().groups * numerics::heads_in_group(heads(), part) : 0;
  }

  __device__ __forceinline__ int size() const { return heads().size; }
  __device__ __forceinline__ int slots() const { return 32 >> params_.lane_bits; }
  __device__ __forceinline__ int head(int step) const { return first_head_ + step * slots(); }
  __device__ __forceinline__ bool has(int step) const { return head(step) < heads_; }
  __device__ __forceinline__ int own_col(int step) const { return head(step) * size(); }
  __device__ __forceinline__ int packed_col(int step) const {
    return has(step) ? numerics::packed_head(heads(), {part, head(step)}) * size() : 0;
  }

  // From the head that starts at this column. What is not wanted, or lies outside the head, is 0.
  __device__ __forceinline__ Raw fetch(const char* row, int col, bool wanted) const {
    if constexpr (Access::kAligned) {
      const auto vector = [&](int at) {
        const Place place{row + (col + at) * size_of(Access::kDtype),
                          int{wanted && (kInHalves || at < size())}};
        return Access::load(params_.dtype, place, streaming());
      };
      return {vector(earlier_vector()), vector(later_vector())};
    } else {
      return load(params_.dtype, row, col, wanted ? size() : 0);
    }
  }

  __device__ __forceinline__ VecPair decode(const Raw& raw) const {
    if constexpr (Access::kAligned) {
      return paired(Access::decode(params_.dtype, raw.earlier), Access::decode(params_.dtype, raw.later));
    } else {
      return raw;
    }
  }

  __device__ __forceinline__ void prefetch(const char* row, int col, bool wanted) const {
    prefetch_l2(row + (col + 2 * pair_) * element_size<Access>(params_.dtype), wanted);
  }

  __device__ __forceinline__ void store(DType dtype, void* row, int col, VecPair x) const {
    if constexpr (Access::kAligned) {
      const auto at = [&](int k) { return k % 2 == 0 ? x.left[k / 2] : x.right[k / 2]; };
      if (!is_split()) x = {make_vec(at), make_vec([&](int k) { return at(kVec + k); })};
      store_vector(dtype, row, col + earlier_vector(), x.left);
      if (kInHalves || later_vector() < size()) store_vector(dtype, row, col + later_vector(), x.right);
    } else {
#pragma unroll
      for (int k = 0; k < kVec; ++k) {
        const int first = pairs().first(pair_ + k), second = pairs().second(pair_ + k);
        if (first < size()) store_element(dtype, row, col + first, x.left[k]);
        if (second < size()) store_element(dtype, row, col + second, x.right[k]);
      }
    }
  }

  // For a lane that has this step.
  __device__ __forceinline__ VecPair gamma(int step) const {
    const int col = params_.span == NormSpan::Head ? 0 : own_col(step);
    const VecPair stored = load(params_.gamma_dtype, params_.gammas[part].data, col, size());
    if (params_.gamma_mode == GammaMode::Plain) return stored;
    const auto shifted = [&](const Vec& g) {
      const Vec sum = make_vec([&](int k) { return g[k] + 1.0F; });
      return params_.gamma_mode == GammaMode::ZeroCentered ? sum : round_to(params_.gamma_dtype, sum);
    };
    return {shifted(stored.left), shifted(stored.right)};
  }

  __device__ __forceinline__ bool turns() const {
    return has(0) && part != numerics::kV && pair_ < pairs().count;
  }

  // For a lane that turns.
  __device__ __forceinline__ Angles angles(std::uint32_t row) const {
    const Turning& turning = params_.turning;
    const std::uint32_t position = position_of(turning, row);
    const auto in = [&](DType dtype) {
      const char *cos = row_of(turning.cos, position), *sin = row_of(turning.sin, position);
      if (!pairs().angle_per_element) return Angles{by_pair(dtype, cos), by_pair(dtype, sin)};
      return Angles{load(dtype, cos, 0, 2 * pairs().count), load(dtype, sin, 0, 2 * pairs().count)};
    };
    // With the dtype a constant, no branch comes between the loads.
    if constexpr (Access::kAligned) {
      if (turning.dtype == DType::F32) return in(DType::F32);
      return turning.dtype == DType::F16 ? in(DType::F16) : in(DType::BF16);
    } else {
      return in(turning.dtype);
    }
  }

  template <bool kBack>
  __device__ __forceinline__ VecPair turn(const VecPair& x, const Angles& by) const {
    const auto side = [&](const Vec& own, const Vec& other, const Vec& cos, const Vec& sin, bool subtracts) {
      return make_vec([&](int k) {
        const bool inside = Access::kAligned || pair_ + k < pairs().count;
        return inside ? numerics::turned(own[k], other[k], cos[k], sin[k], subtracts) : own[k];
      });
    };
    return {side(x.left, x.right, by.cos.left, kBack ? by.sin.right : by.sin.left, !kBack),
            side(x.right, x.left, by.cos.right, kBack ? by.sin.left : by.sin.right, kBack)};
  }

  // Replaces each lane's terms, `N` for each step, by their means over its span. The whole block calls it.
  template <int N>
  __device__ __forceinline__ void average(float (&terms)[kSteps][N]) const {
    const bool spans_all = params_.span == NormSpan::AllHeads;
#pragma unroll 1
    for (int offset = 1; offset < (spans_all ? 32 : 1 << params_.lane_bits); offset *= 2) {
      each<N>([&](int step, int n) { terms[step][n] += __shfl_xor_sync(kAllLanes, terms[step][n], offset); });
    }
    if (spans_all) sum_over_runs(terms);
    const int count = size() * (spans_all ? heads().groups * numerics::heads_in_group(heads(), part) : 1);
    const float weight = numerics::fast_reciprocal(static_cast<float>(count));
    each<N>([&](int step, int n) { terms[step][n] *= weight; });
  }

  std::uint32_t share;
  int part;

 private:
  template <int N, class Body>
  static __device__ __forceinline__ void each(Body&& body) {
#pragma unroll
    for (int k = 0; k < kSteps * N; ++k) body(k / N, k % N);
  }

  template <int N>
  __device__ __forceinline__ void sum_over_runs(float (&terms)[kSteps][N]) const {
    __shared__ float of_runs[kMostRotaryWarps][N];
    float sums[N] = {};
    each<N>([&](int step, int n) { sums[n] += terms[step][n]; });
    __syncthreads();  // The last row's have been read.
#pragma unroll
    for (int n = 0; n < N; ++n) {
      if (threadIdx.x == 0) of_runs[threadIdx.y][n] = sums[n];
      sums[n] = 0.0F;
    }
    __syncthreads();
    for (int run = params_.first_run[part]; part != numerics::kV && run < params_.first_run[part + 1];
         ++run) {
#pragma unroll
      for (int n = 0; n < N; ++n) sums[n] += of_runs[run][n];
    }
    each<N>([&](int step, int n) { terms[step][n] = sums[n]; });
  }

  __device__ __forceinline__ const Heads& heads() const { return params_.turning.heads; }
  __device__ __forceinline__ const numerics::Pairs& pairs() const { return params_.turning.pairs; }
  __device__ __forceinline__ bool is_split() const { return kInHalves || pairs().is_split(pair_); }
  __device__ __forceinline__ int earlier_vector() const { return is_split() ? pair_ : 2 * pair_; }
  __device__ __forceinline__ int later_vector() const {
    return is_split() ? pair_ + pairs().count : 2 * pair_ + kVec;
  }

  __device__ __forceinline__ VecPair paired(const Vec& earlier, const Vec& later) const {
    if (is_split()) return {earlier, later};
    const auto at = [&](int k) { return k < kVec ? earlier[k % kVec] : later[k % kVec]; };
    return {make_vec([&](int k) { return at(2 * k); }), make_vec([&](int k) { return at(2 * k + 1); })};
  }

  // Through L1, from `count` elements that start at `col`.
  __device__ __forceinline__ VecPair load(DType dtype, const char* row, int col, int count) const {
    if constexpr (Access::kAligned) {
      // A vector past the head is the earlier one again, and is never stored.
      const int earlier = earlier_vector(),
                later = kInHalves || later_vector() < count ? later_vector() : earlier;
      return paired(load_vector(dtype, row, col + earlier), load_vector(dtype, row, col + later));
    } else {
      const auto at = [&](int k) { return k < count ? load_element(dtype, row, col + k) : 0.0F; };
      return {make_vec([&](int k) { return at(pairs().first(pair_ + k)); }),
              make_vec([&](int k) { return at(pairs().second(pair_ + k)); })};
    }
  }

  __device__ __forceinline__ VecPair by_pair(DType dtype, const char* row) const {
    const Vec both = Access::kAligned ? load_vector(dtype, row, pair_) : make_vec([&](int k) {
      return pair_ + k < pairs().count ? load_element(dtype, row, pair_ + k) : 0.0F;
    });
    return {both, both};
  }

  const RotaryParams& params_;
  int pair_;  // The first of its pairs.
  int first_head_;
  int heads_;  // In its part, or 0 if the lane is idle.
};

}  // namespace fuse8::cuda
