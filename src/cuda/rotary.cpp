// Launches rotary embedding.
#include "cuda/backend.hpp"
#include "cuda/describe.hpp"
#include "cuda/engine.hpp"
#include "cuda/rotary_kernels.hpp"

namespace fuse8::cuda {
namespace {

static_assert(numerics::kWidestHead == 32 * kUnit, "a head fits a warp");
static_assert(2 * numerics::kWidestSpan <= kMostRotaryWarps * kBackwardSteps * numerics::kWidestHead,
              "q and k fit a block");

// It lacks the shares and the blocks.
template <class Args>
RotaryParams to_params(const Args& args, int steps, bool takes_v, const Context& context) {
  const Heads& heads = args.heads;
  const auto lanes = std::bit_ceil(static_cast<unsigned>(numerics::ceil_div(heads.size, kUnit)));
  const auto runs = [&](int count) {
    return static_cast<int>(numerics::ceil_div(std::int64_t{heads.groups} * count, steps * 32 / lanes));
  };
  const int before_v = runs(heads.queries) + runs(heads.keys);
  return {.turning = to_turning(heads, args.rotation),
          .dtype = args.x.dtype,
          .x = to_in(args.x),
          .span = args.norm.span,
          .epsilon = args.norm.epsilon,
          .gammas = {to_in(args.norm.q_gamma), to_in(args.norm.k_gamma)},
          .gamma_dtype = args.norm.q_gamma.dtype,
          .gamma_mode = args.norm.gamma_mode,
          .rows = static_cast<std::uint32_t>(args.x.rows),
          .lane_bits = std::countr_zero(lanes),
          .first_run = {0, runs(heads.queries), before_v},
          .runs = Divisor(static_cast<std::uint32_t>(before_v + (takes_v ? runs(heads.values) : 0))),
          .noop = context.noop};
}

template <class Args, class... Views>
Variant to_variant(const Args& args, const Views&... others) {
  return {args.x.dtype, aligned(args.heads, args.rotation) &&
                            all_aligned(args.x, args.norm.q_gamma, args.norm.k_gamma, others...)};
}

template <class Args>
bool in_halves(const Args& args) {
  return args.rotation.pairing == Pairing::Halves && args.rotation.width == args.heads.size;
}

void launch(const Queue& queue, Kernel<RotaryParams> kernel, RotaryParams& params, int usual_warps) {
  const int warps = params.span == NormSpan::AllHeads ? static_cast<int>(params.runs.value) : usual_warps;
  params.blocks =
      static_cast<std::uint32_t>(numerics::ceil_div(std::int64_t{params.shares} * params.runs.value, warps));
  if (params.blocks > 0) queue.launch(kernel, {params.blocks, 32, 0, warps}, params);
}

}  // namespace

void CudaEngine::rotary(const RotaryForward& args, const Context& context) const {
  RotaryParams params = to_params(args, kForwardSteps, args.v.present(), context);
  params.shares = params.rows;
  std::ranges::copy(std::array{to_out(args.q), to_out(args.k), to_out(args.v)}, params.out);
  launch(Queue(args.x.device, context),
         rotary_kernel(to_variant(args, args.q, args.k, args.v), in_halves(args),
                       args.norm.span != NormSpan::None),
         params, tuning::kRotaryWarps);
}

void CudaEngine::qk_norm_backward(const QkNormBackward& args, const Context& context) const {
  const Queue queue(args.x.device, context);
  RotaryParams params = to_params(args, kBackwardSteps, false, context);
  std::ranges::copy(std::array{to_in(args.dq), to_in(args.dk)}, params.grads);
  std::ranges::copy(std::array{to_out(args.dq_in), to_out(args.dk_in)}, params.out);
  // As many shares as the card holds at once.
  const bool spans_all = params.span == NormSpan::AllHeads;
  const std::int64_t sms = queue.card().sm_count, runs = params.runs.value;
  const std::int64_t held =
      spans_all ? kMostRotaryWarps / runs * sms : std::max<std::int64_t>(kMostRotaryWarps * sms / runs, 1);
  const std::int64_t shares = std::min(held, qk_norm_shares(args.heads, args.x.rows));
  const std::int64_t rows = spans_all ? shares : numerics::ceil_div(shares * runs, kMostRotaryWarps);
  params.shares = static_cast<std::uint32_t>(shares);
  params.partials[0] = workspace_start<float>(context.workspace);
  params.partials[1] = params.partials[0] + rows * partial_pitch(args.norm.q_gamma.cols);
  // The reduction reads four columns at a time, and would meet padding that nothing has written.
  if (args.norm.q_gamma.cols % 4 != 0 || args.norm.k_gamma.cols % 4 != 0) {
    const float* const end = params.partials[1] + rows * partial_pitch(args.norm.k_gamma.cols);
    cuda::fill_bytes(params.partials[0], 0, (end - params.partials[0]) * sizeof(float), args.x.device,
                     context);
  }
  launch(queue,
         qk_norm_backward_kernel(to_variant(args, args.dq, args.dk, args.dq_in, args.dk_in), in_halves(args),
                                 params.span),
         params, kMostRotaryWarps);

  const View &of_q = args.dq_gamma, &of_k = args.dk_gamma;
  const ReduceParams::Plane q{params.partials[0], of_q.data, of_q.dtype},
      k{params.partials[1], of_k.data, of_k.dtype};
  const int together = of_q.cols == of_k.cols ? 1 : 0;
  reduce_columns(
      queue,
      {.planes = {q, k}, .plane_count = 1 + together, .rows = rows, .cols = of_q.cols, .noop = context.noop});
  reduce_columns(
      queue,
      {.planes = {k}, .plane_count = 1 - together, .rows = rows, .cols = of_k.cols, .noop = context.noop});
}

}  // namespace fuse8::cuda
