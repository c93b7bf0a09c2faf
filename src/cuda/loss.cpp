// Launches cross-entropy.
#include "cuda/describe.hpp"
#include "cuda/engine.hpp"
#include "cuda/policy/others.hpp"

namespace fuse8::cuda {
namespace {

template <class Args>
LossParams to_params(const Args& args, const ConstView& losses, const LossOptions& options,
                     const Context& context) {
  const auto writable = [](const ConstView& view) { return const_cast<void*>(view.data); };
  return {.logits = to_in(args.logits),
          .dtype = args.logits.dtype,
          .rows = args.logits.rows,
          .cols = static_cast<int>(args.logits.cols),
          .labels = to_in(args.labels),
          .options = options,
          .losses = {static_cast<char*>(writable(losses)), pitch_of(losses)},
          .log_sum_exp = static_cast<float*>(writable(args.log_sum_exp)),
          .noop = context.noop};
}

}  // namespace

void CudaEngine::row_losses(const LossForward& args, const LossOptions& options,
                            const Context& context) const {
  Queue(args.logits.device, context)
      .launch(row_losses_kernel({args.logits.dtype, aligned(args.logits)}), policy::row_losses(args.logits),
              to_params(args, args.loss, options, context));
}

void CudaEngine::total_loss(const LossTotals& args, const LossOptions& options,
                            const Context& context) const {
  Queue(args.labels.device, context)
      .launch(total_loss_kernel(), policy::total_loss(), {args, options, context.noop});
}

void CudaEngine::loss_gradient(const LossBackward& args, const float* count, const LossOptions& options,
                               const Context& context) const {
  LossParams params = to_params(args, args.dloss, options, context);
  params.count = count;
  params.dlogits = to_out(args.dlogits);
  // Each row may have any alignment, if its gradient has the same.
  const auto address = [](const char* data) { return reinterpret_cast<std::uintptr_t>(data); };
  const bool is_aligned = (address(params.logits.data) - address(params.dlogits.data)) % 16 == 0 &&
                          (params.logits.pitch - params.dlogits.pitch) % 16 == 0;
  Queue(args.logits.device, context)
      .launch(loss_gradient_kernel({params.dtype, is_aligned}),
              policy::loss_gradient(args.logits, is_aligned), params);
}

}  // namespace fuse8::cuda
