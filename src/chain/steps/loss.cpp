// Saves the logits, unless they are a tensor of the caller's, and each row's log-sum-exp.
#include "chain/steps/loss.hpp"

#include "core/workspace.hpp"

namespace fuse8::chain {
namespace {

class LossStep final : public LabelledStep {
 public:
  LossStep(const step::Loss& step, Planner& planner)
      : LabelledStep(step.options, planner.value.cols, planner) {
    declare_labels(planner);
    planner.plan.overwrites_input = input_.is_chain_input;
    if (!input_.has_grad) return;
    kept_ = planner.keep(input_);
    log_sum_exp_ = planner.save_per_chunk(sizeof(float) * kChunk);
  }

  ValuePtr forward(Pass& pass, ValuePtr input) const override {
    const Matrix logits = in_memory(pass, std::move(input), input_, kept_);
    return deferred(result_rows(pass), 1, [this, logits](Pass& later, const Matrix& loss) {
      const Matrix sums =
          log_sum_exp_ ? Matrix{saved_sums(later)} : later.matrix(1, later.tokens(), DType::F32);
      launch(later, LossForward{logits.view, later.input(labels_), loss.view, sums.view});
    });
  }

  ValuePtr backward(Pass& pass, ValuePtr /*the result's gradient*/) const override {
    return deferred(pass.tokens(), classes_, [this](Pass& later, const Matrix& out) {
      launch(later, LossBackward{later.matrix(kept_.value()).view, later.input(labels_), saved_sums(later),
                                 later.args().output_grads[0], out.view});
    });
  }

 private:
  [[nodiscard]] View saved_sums(const Pass& pass) const {
    return {pass.address(log_sum_exp_.value()), DType::F32, 1, pass.tokens(), pass.device()};
  }

  template <class Args>
  void launch(Pass& pass, const Args& args) const {
    pass.launch([&](const Context& context) { ops::run_loss(pass.engine(), args, options_, context); },
                loss_workspace_bytes(pass.tokens()));
  }

  std::optional<Kept> kept_;
  std::optional<Saved> log_sum_exp_;
};

}  // namespace

std::unique_ptr<PlannedStep> plan_step(const step::Loss& step, Planner& planner) {
  return std::make_unique<LossStep>(step, planner);
}

}  // namespace fuse8::chain
