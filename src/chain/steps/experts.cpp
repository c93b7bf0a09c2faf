// Saves the routing, the activation's input in BF16, and its transposed output in FP8. Backward gathers the
// step's input again. The router's weights go into the activation, so the experts' outputs need not be saved.
#include "chain/expert_layer.hpp"
#include "ops/check_groups.hpp"

namespace fuse8::chain {
namespace {

class ExpertsStep final : public PlannedStep {
 public:
  ExpertsStep(const step::Experts& step, Planner& planner)
      : step_(step),
        input_(planner.value),
        hidden_cols_(step.gate == Gate::None ? step.ffn
                                             : 2 * std::clamp<std::int64_t>(step.ffn, INT32_MIN, INT32_MAX)),
        router_(step.mixture, true, planner),
        up_(step.mixture, step.stored, "first ", input_.cols, hidden_cols_, input_.has_grad, planner),
        down_(step.mixture, step.stored, "second ", step.ffn, input_.cols, planner.reaches_step(), planner) {
    ops::check_activation(planner.checker(), step.f, step.gate);
    router_.keep(planner);
    down_.keep_input(router_, planner);
    if (up_.weight_has_grad()) kept_ = planner.keep(input_);
    if (up_.has_grads() || router_.weights_have_grad()) {
      hidden_ = router_.save(
          planner, [&](std::int64_t rows) { return rows * padded(hidden_cols_) * size_of(kRowDtype); });
    }
    if (down_.bias() && router_.weights_have_grad()) planner.read_in_backward(*down_.bias());
  }

  void check(const ops::Checker& check, const ChainForward& /*args*/, std::int64_t tokens) const override {
    router_.check(check, tokens);
    up_.check(check);
  }

  void list_scales(Pass& pass, std::vector<numerics::Opening>& openings) const override {
    up_.list_scales(pass, openings);
    down_.list_scales(pass, openings);
  }

  ValuePtr forward(Pass& pass, ValuePtr input) const override {
    const Routed routed = router_.run(pass);
    Matrix hidden = up_.forward(pass, gathered(in_memory(pass, std::move(input), input_, kept_), routed),
                                true, saved_hidden(pass, routed));
    auto activated = std::make_unique<RoutedValue>(activation(hidden), routed, std::move(hidden.memory));
    return combined(down_.forward(pass, std::move(activated), false), {.bias = pass.input(down_.bias())},
                    routed);
  }

  ValuePtr backward(Pass& pass, ValuePtr grad) const override {
    const Routed routed = router_.run(pass);
    const Matrix dy = in_memory(pass, std::move(grad), pass.options().dtype);
    const View weights_grad = router_.weights_grad(pass);
    // With a bias, the router's weights have a second term.
    const Matrix first_term = down_.bias() && weights_grad.present()
                                  ? pass.matrix(weights_grad.rows, weights_grad.cols, DType::F32)
                                  : Matrix{weights_grad};
    Matrix rows = down_.backward(pass, gathered(dy, routed), false, nullptr, up_.idle(pass, 0));
    if (hidden_) {
      const RoutedActivationGrad source{activation(saved_hidden(pass, routed)), rows.view, first_term.view};
      auto dhidden = std::make_unique<RoutedValue>(source, routed, std::move(rows.memory));
      if (up_.has_grads()) {
        rows = up_.backward(pass, std::move(dhidden), true,
                            kept_ ? gathered(pass.matrix(*kept_), routed) : nullptr);
      } else {
        dhidden->emit(pass, {}, {});
      }
    }
    down_.differentiate_bias(pass, routed, dy.view, first_term.view, weights_grad);
    return input_.has_grad ? combined(rows, {}, routed) : nullptr;
  }

 private:
  static ExpertLayer::Rows gathered(const Matrix& x, const Routed& routed) {
    return std::make_unique<RoutedValue>(Gathered{x.view}, routed, x.memory);
  }

  [[nodiscard]] RoutedActivation activation(const Matrix& hidden) const {
    return {step_.f, step_.gate, hidden.view};
  }

  [[nodiscard]] Matrix saved_hidden(const Pass& pass, const Routed& routed) const {
    if (!hidden_) return {};
    return {View(pass.address(*hidden_), kRowDtype, routed.routing.rows(), hidden_cols_, pass.device())
                .with_stride(padded(hidden_cols_))};
  }

  step::Experts step_;
  Boundary input_;
  std::int64_t hidden_cols_;
  Router router_;
  ExpertLayer up_;
  ExpertLayer down_;
  std::optional<Kept> kept_;
  std::optional<Saved> hidden_;
};

}  // namespace

std::unique_ptr<PlannedStep> plan_step(const step::Experts& step, Planner& planner) {
  return std::make_unique<ExpertsStep>(step, planner);
}

}  // namespace fuse8::chain
