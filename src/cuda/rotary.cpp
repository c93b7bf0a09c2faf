// Launches rotary embedding.
#include "cuda/describe.hpp"
#include "cuda/engine.hpp"
#include "cuda/rotary_kernels.hpp"

namespace fuse8::cuda {
namespace {

constexpr int kUsualThreads = 256;

template <class Args>
RotaryParams to_params(const Args& args, bool takes_v, std::int64_t shares, const Context& context) {
  const Heads& heads = args.heads;
  return {.turning = to_turning(heads, args.rotation),
          .dtype = args.x.dtype,
          .x = to_in(args.x),
          .counts = {heads.groups * heads.queries, heads.groups * heads.keys,
                     takes_v ? heads.groups * heads.values : 0},
          .span = args.norm.span,
          .epsilon = args.norm.epsilon,
          .gammas = {to_in(args.norm.q_gamma), to_in(args.norm.k_gamma)},
          .gamma_dtype = args.norm.q_gamma.dtype,
          .gamma_mode = args.norm.gamma_mode,
          .rows = args.x.rows,
          .shares = shares,
          .units = Divisor(static_cast<std::uint32_t>(numerics::ceil_div(heads.size, kUnit))),
          .noop = context.noop};
}

template <class Args, class... Views>
Variant to_variant(const Args& args, const Views&... others) {
  return {args.x.dtype, aligned(args.heads, args.rotation) &&
                            all_aligned(args.x, args.norm.q_gamma, args.norm.k_gamma, others...)};
}

// Runs of about equal length, and as many rows of them as fill a block.
void launch(const Queue& queue, Kernel<RotaryParams> kernel, RotaryParams params) {
  const int units = static_cast<int>(params.units.value);
  const auto [q, k, v] = params.counts;
  std::int64_t runs = numerics::ceil_div(q + k + v, std::max(kUsualThreads / 4 / units, 1));
  params.run = static_cast<int>(numerics::ceil_div(q + k + v, runs));
  if (params.span == NormSpan::AllHeads) {
    runs = v > 0 ? 3 : 2;
    params.run = std::max({q, k, v});
  }
  const int threads = params.run * units;
  const int bands = std::max(kUsualThreads / threads, 1);
  params.runs = Divisor(static_cast<std::uint32_t>(runs));
  params.items = static_cast<std::uint32_t>(runs * numerics::ceil_div(params.shares, bands));
  if (params.items > 0) queue.launch(kernel, {params.items, threads, 0, bands}, params);
}

}  // namespace

void CudaEngine::rotary(const RotaryForward& args, const Context& context) const {
  RotaryParams params = to_params(args, args.v.present(), args.x.rows, context);
  std::ranges::copy(std::array{to_out(args.q), to_out(args.k), to_out(args.v)}, params.out);
  launch(Queue(args.x.device, context),
         rotary_kernel(to_variant(args, args.q, args.k, args.v), args.norm.span != NormSpan::None), params);
}

void CudaEngine::qk_norm_backward(const QkNormBackward& args, const Context& context) const {
  const Queue queue(args.x.device, context);
  RotaryParams params = to_params(args, false, qk_norm_shares(args.heads, args.x.rows), context);
  std::ranges::copy(std::array{to_in(args.dq), to_in(args.dk)}, params.grads);
  std::ranges::copy(std::array{to_out(args.dq_in), to_out(args.dk_in)}, params.out);
  params.partials[0] = workspace_start<float>(context.workspace);
  params.partials[1] = params.partials[0] + params.shares * params.counts[0] * partial_pitch(args.heads.size);
  launch(queue, qk_norm_backward_kernel(to_variant(args, args.dq, args.dk, args.dq_in, args.dk_in)), params);
  for (const int part : {numerics::kQ, numerics::kK}) {
    const View& dgamma = part == numerics::kQ ? args.dq_gamma : args.dk_gamma;
    reduce_columns(queue, {.planes = {{params.partials[part], dgamma.data, dgamma.dtype}},
                           .plane_count = 1,
                           .rows = params.shares * (params.span == NormSpan::Head ? params.counts[part] : 1),
                           .cols = dgamma.cols,
                           .noop = context.noop});
  }
}

}  // namespace fuse8::cuda
