// Launches rotary embedding.
#include "cuda/backend.hpp"
#include "cuda/describe.hpp"
#include "cuda/engine.hpp"
#include "cuda/policy/others.hpp"

namespace fuse8::cuda {
namespace {

template <class Args>
RotaryParams to_params(const Args& args, const policy::Rotary& choice, const Context& context) {
  return {.turning = to_turning(args.heads, args.rotation),
          .dtype = args.x.dtype,
          .x = to_in(args.x),
          .span = args.norm.span,
          .epsilon = args.norm.epsilon,
          .gammas = {to_in(args.norm.q_gamma), to_in(args.norm.k_gamma)},
          .gamma_dtype = args.norm.q_gamma.dtype,
          .gamma_mode = args.norm.gamma_mode,
          .rows = static_cast<std::uint32_t>(args.x.rows),
          .shares = static_cast<std::uint32_t>(choice.shares),
          .lane_bits = choice.lane_bits,
          .first_run = {choice.first_run[0], choice.first_run[1], choice.first_run[2]},
          .runs = Divisor(static_cast<std::uint32_t>(choice.runs)),
          .blocks = static_cast<std::uint32_t>(choice.launch.blocks),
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

}  // namespace

void CudaEngine::rotary(const RotaryForward& args, const Context& context) const {
  const policy::Rotary choice = policy::rotary(args);
  if (choice.launch.blocks == 0) return;
  RotaryParams params = to_params(args, choice, context);
  std::ranges::copy(std::array{to_out(args.q), to_out(args.k), to_out(args.v)}, params.out);
  const auto kernel = rotary_kernel(to_variant(args, args.q, args.k, args.v), in_halves(args),
                                    args.norm.span != NormSpan::None);
  Queue(args.x.device, context).launch(kernel, choice.launch, params);
}

void CudaEngine::qk_norm_backward(const QkNormBackward& args, const Context& context) const {
  const Queue queue(args.x.device, context);
  const policy::Rotary choice = policy::qk_norm_backward(queue.card(), args);
  RotaryParams params = to_params(args, choice, context);
  std::ranges::copy(std::array{to_in(args.dq), to_in(args.dk)}, params.grads);
  std::ranges::copy(std::array{to_out(args.dq_in), to_out(args.dk_in)}, params.out);
  // Each block leaves a row of partial sums.
  const std::int64_t rows = choice.launch.blocks;
  params.partials[0] = workspace_start<float>(context.workspace);
  params.partials[1] = params.partials[0] + rows * partial_pitch(args.norm.q_gamma.cols);
  // The reduction reads four columns at a time, and would meet padding that nothing has written.
  if (args.norm.q_gamma.cols % 4 != 0 || args.norm.k_gamma.cols % 4 != 0) {
    const float* const end = params.partials[1] + rows * partial_pitch(args.norm.k_gamma.cols);
    cuda::fill_bytes(params.partials[0], 0, (end - params.partials[0]) * sizeof(float), args.x.device,
                     context);
  }
  const Variant variant = to_variant(args, args.dq, args.dk, args.dq_in, args.dk_in);
  if (choice.launch.blocks > 0)
    queue.launch(qk_norm_backward_kernel(variant, in_halves(args), params.span), choice.launch, params);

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
