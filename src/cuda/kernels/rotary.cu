// Rotary embedding forward, with the norms of q and k. Each element is read once and written once.
#include "cuda/device/head_run.cuh"

namespace fuse8::cuda {
namespace {

// Each share is one row.
template <VectorAccess Access, bool kHasNorm>
__global__ void __launch_bounds__(32 * kMostRotaryWarps)
    rotary_forward(const __grid_constant__ RotaryParams params) {
  if (!begin_kernel(params.noop)) return;
  using Run = HeadRun<Access, kForwardSteps>;
#pragma unroll 1
  for (std::uint32_t block = blockIdx.x; block < params.blocks; block += gridDim.x) {
    const Run run(params, block);
    typename Run::Raw raw[kForwardSteps];
#pragma unroll
    for (int step = 0; step < kForwardSteps; ++step) {
      raw[step] = run.fetch(row_of(params.x, run.share), run.packed_col(step), run.has(step));
    }
    const Angles angles = run.turns() ? run.angles(run.share) : Angles{};
    const bool is_normed = kHasNorm && run.part != numerics::kV && run.has(0);
    VecPair gamma = is_normed ? run.gamma(0) : VecPair{};
    float squares[kForwardSteps][1];
    if constexpr (kHasNorm) {
#pragma unroll
      for (int step = 0; step < kForwardSteps; ++step) {
        const VecPair x = run.decode(raw[step]);
        squares[step][0] = dot(x, x);
        if constexpr (Access::kAligned) forget_origin(raw[step].earlier), forget_origin(raw[step].later);
      }
      run.average(squares);
    }
#pragma unroll
    for (int step = 0; step < kForwardSteps; ++step) {
      if (!run.has(step)) break;
      VecPair x = run.decode(raw[step]);
      if (is_normed) {
        if (step > 0 && params.span == NormSpan::AllHeads) gamma = run.gamma(step);
        const float rsigma = numerics::inverse_sigma(squares[step][0], params.epsilon);
        x = zip(x, gamma, [&](float value, float g) { return value * rsigma * g; });
      }
      if (run.turns()) x = run.template turn<false>(x, angles);
      run.store(Access::type(params.dtype), row_of(params.out[run.part], run.share), run.own_col(step), x);
    }
  }
}

}  // namespace

Kernel<RotaryParams> rotary_kernel(Variant variant, bool in_halves, bool has_norm) {
  return visit_head_access(variant, in_halves, [&]<class Access>(Access) {
    return has_norm ? handle(rotary_forward<Access, true>) : handle(rotary_forward<Access, false>);
  });
}

}  // namespace fuse8::cuda
