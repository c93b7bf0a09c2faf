// Rotary embedding forward, with the norms of q and k, and those norms' backward pass.
//
// Bytes  Each element of a head is read once and written once. The heads of a block share the tables in L1.
// Order  A span's sum goes through its units and then its heads, in order, so alignment changes no bit.
#include "cuda/device/elements.cuh"
#include "cuda/device/weights.cuh"
#include "cuda/rotary_kernels.hpp"

namespace fuse8::cuda {
namespace {

using numerics::kK;
using numerics::kQ;
using numerics::kV;

// A thread's 8 pairs: their first elements on the left, their second on the right.
template <class Access>
class Unit {
 public:
  __device__ __forceinline__ Unit(const RotaryParams& params, int run) : params_(params) {
    slot = static_cast<int>(threadIdx.x / params.units);
    pair_ = (static_cast<int>(threadIdx.x) - slot * static_cast<int>(params.units.value)) * kVec;
    head = params.span == NormSpan::AllHeads ? numerics::HeadPlace{run, slot}
                                             : numerics::HeadPlace{kQ, run * params.run + slot};
    while (params.span != NormSpan::AllHeads && head.part < kV && head.index >= params.counts[head.part]) {
      head.index -= params.counts[head.part++];
    }
    is_there = head.index < params.counts[head.part];
  }

  __device__ __forceinline__ int size() const { return params_.turning.heads.size; }
  __device__ __forceinline__ int packed_col() const {
    return numerics::packed_head(params_.turning.heads, head) * size();
  }
  __device__ __forceinline__ int own_col() const { return head.index * size(); }
  __device__ __forceinline__ int gamma_col() const { return params_.span == NormSpan::Head ? 0 : own_col(); }
  __device__ __forceinline__ bool leads() const { return pair_ == 0; }

  // From the head that starts at column `col`, of which there are `size` elements. Others are 0.
  __device__ __forceinline__ VecPair load(DType dtype, const char* row, int col, int size) const {
    if constexpr (Access::kAligned) {
      const Vec a = load_vector(dtype, row, col + pairs().first(pair_));
      const Vec b = later_vector() < size ? load_vector(dtype, row, col + later_vector()) : Vec{};
      if (pairs().is_split(pair_)) return {a, b};
      const auto at = [&](int k) { return k < kVec ? a[k % kVec] : b[k % kVec]; };
      return {make_vec([&](int k) { return at(2 * k); }), make_vec([&](int k) { return at(2 * k + 1); })};
    } else {
      const auto at = [&](int k) { return k < size ? load_element(dtype, row, col + k) : 0.0F; };
      return {make_vec([&](int k) { return at(pairs().first(pair_ + k)); }),
              make_vec([&](int k) { return at(pairs().second(pair_ + k)); })};
    }
  }

  __device__ __forceinline__ void store(DType dtype, void* row, int col, VecPair x) const {
    if constexpr (Access::kAligned) {
      const auto at = [&](int k) { return k % 2 == 0 ? x.left[k / 2] : x.right[k / 2]; };
      if (!pairs().is_split(pair_)) x = {make_vec(at), make_vec([&](int k) { return at(kVec + k); })};
      store_vector(dtype, row, col + pairs().first(pair_), x.left);
      if (later_vector() < size()) store_vector(dtype, row, col + later_vector(), x.right);
    } else {
#pragma unroll
      for (int k = 0; k < kVec; ++k) {
        const int first = pairs().first(pair_ + k), second = pairs().second(pair_ + k);
        if (first < size()) store_element(dtype, row, col + first, x.left[k]);
        if (second < size()) store_element(dtype, row, col + second, x.right[k]);
      }
    }
  }

  __device__ __forceinline__ void prefetch(const char* row, int col) const {
    prefetch_l2(row + (col + 2 * pair_) * element_size<Access>(params_.dtype));
  }

  __device__ __forceinline__ VecPair gamma() const {
    const VecPair stored = load(params_.gamma_dtype, params_.gammas[head.part].data, gamma_col(), size());
    if (params_.gamma_mode == GammaMode::Plain) return stored;
    const auto shifted = [&](const Vec& g) {
      const Vec sum = make_vec([&](int k) { return g[k] + 1.0F; });
      return params_.gamma_mode == GammaMode::ZeroCentered ? sum : round_to(params_.gamma_dtype, sum);
    };
    return {shifted(stored.left), shifted(stored.right)};
  }

  template <bool kBack>
  __device__ __forceinline__ VecPair turn(std::int64_t row, const VecPair& x) const {
    if (head.part == kV || pair_ >= pairs().count) return x;
    const Turning& turning = params_.turning;
    const std::uint32_t position = position_of(turning, row);
    const VecPair cos = angles(row_of(turning.cos, position)), sin = angles(row_of(turning.sin, position));
    const auto side = [&](const Vec& own, const Vec& other, const Vec& c, const Vec& s, bool subtracts) {
      return make_vec([&](int k) {
        const bool turns = Access::kAligned || pair_ + k < pairs().count;
        return turns ? numerics::turned(own[k], other[k], c[k], s[k], subtracts) : own[k];
      });
    };
    return {side(x.left, x.right, cos.left, kBack ? sin.right : sin.left, !kBack),
            side(x.right, x.left, cos.right, kBack ? sin.left : sin.right, kBack)};
  }

  // For the whole block: the means over this unit's span of two terms.
  __device__ __forceinline__ float2 span_means(float2 own) const {
    __shared__ float2 of_units[kMostRotaryThreads], of_heads[kMostRotaryThreads];
    const auto sum = [](const float2* terms, int count) {
      float2 total{};
      for (int k = 0; k < count; ++k) total = {total.x + terms[k].x, total.y + terms[k].y};
      return total;
    };
    of_units[thread_in_block()] = own;
    __syncthreads();
    float2 total = sum(of_units + thread_in_block() - pair_ / kVec, static_cast<int>(params_.units.value));
    const int heads = params_.span == NormSpan::Head ? 1 : params_.counts[head.part];
    if (params_.span == NormSpan::AllHeads && leads()) of_heads[threadIdx.y * params_.run + slot] = total;
    __syncthreads();
    if (params_.span == NormSpan::AllHeads) total = sum(of_heads + threadIdx.y * params_.run, heads);
    const float share = numerics::fast_reciprocal(static_cast<float>(heads * size()));
    return {total.x * share, total.y * share};
  }

  int slot;  // Its head within the run.
  numerics::HeadPlace head;
  bool is_there;

 private:
  __device__ __forceinline__ const numerics::Pairs& pairs() const { return params_.turning.pairs; }
  __device__ __forceinline__ int later_vector() const {
    return pairs().is_split(pair_) ? pairs().second(pair_) : 2 * pair_ + kVec;
  }

  __device__ __forceinline__ VecPair angles(const char* row) const {
    const DType dtype = params_.turning.dtype;
    if (pairs().angle_per_element) return load(dtype, row, 0, 2 * pairs().count);
    const Vec both = Access::kAligned ? load_vector(dtype, row, pair_) : make_vec([&](int k) {
      return pair_ + k < pairs().count ? load_element(dtype, row, pair_ + k) : 0.0F;
    });
    return {both, both};
  }

  const RotaryParams& params_;
  int pair_;  // The first of its pairs.
};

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

// Calls `body(unit, share)` with the block's first share, for each of the block's items.
template <class Access, class Body>
__device__ __forceinline__ void for_each_unit(const RotaryParams& params, Body&& body) {
#pragma unroll 1
  for (std::uint32_t item = blockIdx.x; item < params.items; item += gridDim.x) {
    const std::uint32_t band = item / params.runs;
    body(Unit<Access>(params, static_cast<int>(item - band * params.runs.value)),
         std::int64_t{band} * blockDim.y);
  }
}

// Each share is one row.
template <class Access, bool kHasNorm>
__global__ void __maxnreg__(Access::kAligned ? 80 : 128)
    rotary_forward(const __grid_constant__ RotaryParams params) {
  if (!begin_kernel(params.noop)) return;
  const DType dtype = Access::type(params.dtype);
  for_each_unit<Access>(params, [&](const Unit<Access>& unit, std::int64_t first) {
    const std::int64_t row = first + threadIdx.y;
    const bool wanted = unit.is_there && row < params.rows;
    VecPair x = wanted ? unit.load(dtype, row_of(params.x, row), unit.packed_col(), unit.size()) : VecPair{};
    if constexpr (kHasNorm) {
      const float rsigma = numerics::inverse_sigma(unit.span_means({dot(x, x), 0.0F}).x, params.epsilon);
      if (wanted && unit.head.part != kV) {
        x = zip(x, unit.gamma(), [&](float value, float g) { return value * rsigma * g; });
      }
    }
    if (!wanted) return;
    unit.store(dtype, row_of(params.out[unit.head.part], row), unit.own_col(),
               unit.template turn<false>(row, x));
  });
}

template <class Access>
__global__ void __launch_bounds__(kMostRotaryThreads)
    qk_norm_backward(const __grid_constant__ RotaryParams params) {
  if (!begin_kernel(params.noop)) return;
  const DType dtype = Access::type(params.dtype);
  for_each_unit<Access>(params, [&](const Unit<Access>& unit, std::int64_t first) {
    const std::int64_t share = first + threadIdx.y;
    const bool works = unit.is_there && share < params.shares;
    const int part = works ? unit.head.part : kQ;
    const int packed_col = works ? unit.packed_col() : 0;
    VecPair dgamma{};
#pragma unroll 1
    for (std::int64_t row = share; row - threadIdx.y < params.rows; row += params.shares) {
      const bool wanted = works && row < params.rows;
      VecPair x{}, dz{}, gamma{};
      if (wanted) {
        x = unit.load(dtype, row_of(params.x, row), packed_col, unit.size());
        dz = unit.load(dtype, row_of(params.grads[part], row), unit.own_col(), unit.size());
        if (const std::int64_t next = row + params.shares; next < params.rows) {
          unit.prefetch(row_of(params.x, next), packed_col);
          unit.prefetch(row_of(params.grads[part], next), unit.own_col());
        }
        dz = unit.template turn<true>(row, dz);
        gamma = unit.gamma();  // L1 has it, and there are no registers to keep it.
      }
      const auto times = [](float a, float b) { return a * b; };
      const VecPair d = zip(dz, gamma, times);
      const float2 means = unit.span_means({dot(x, x), dot(d, x)});
      if (!wanted) continue;
      const float rsigma = numerics::inverse_sigma(means.x, params.epsilon);
      dgamma = zip(dgamma, zip(dz, x, times),
                   [&](float sum, float term) { return numerics::mad(term, rsigma, sum); });
      unit.store(dtype, row_of(params.out[part], row), unit.own_col(), zip(d, x, [&](float of_d, float of_x) {
                   return numerics::norm_input_grad(of_d, of_x * rsigma, 0.0F, means.y * rsigma, rsigma);
                 }));
    }
    if (!works) return;
    const int heads = params.counts[part];
    const std::int64_t at = params.span == NormSpan::Head
                                ? (share * heads + unit.head.index) * partial_pitch(unit.size())
                                : share * partial_pitch(heads * unit.size()) + unit.own_col();
    unit.store(DType::F32, params.partials[part] + at, 0, dgamma);
  });
}

}  // namespace

Kernel<RotaryParams> rotary_kernel(Variant variant, bool has_norm) {
  return visit_access(variant, [&]<class Access>(Access) {
    return has_norm ? handle(rotary_forward<Access, true>) : handle(rotary_forward<Access, false>);
  });
}

Kernel<RotaryParams> qk_norm_backward_kernel(Variant variant) {
  return visit_access(variant, []<class Access>(Access) { return handle(qk_norm_backward<Access>); });
}

}  // namespace fuse8::cuda
