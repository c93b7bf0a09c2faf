// Saves the routing and its input, which backward gathers again. The router's weights go into that gather.
#include "chain/expert_layer.hpp"

namespace fuse8::chain {
namespace {

class ExpertLinearStep final : public PlannedStep {
 public:
  ExpertLinearStep(const step::ExpertLinear& step, Planner& planner)
      : combines_(step.combines),
        input_(planner.value),
        router_(step.mixture, combines_, planner),
        layer_(step.mixture, step.stored, "", input_.cols / (combines_ ? step.mixture.top_k : 1),
               step.outputs, planner.reaches_step(), planner) {
    if (combines_ && input_.cols % step.mixture.top_k != 0) {
      planner.refuse("input has {} features, but it needs a part for each of {} choices", input_.cols,
                     step.mixture.top_k);
    }
    router_.keep(planner);
    if (layer_.weight_has_grad() || router_.weights_have_grad()) kept_ = planner.keep(input_);
    if (layer_.bias() && router_.weights_have_grad()) planner.read_in_backward(*layer_.bias());
    planner.value.cols = step.outputs * (combines_ ? 1 : step.mixture.top_k);
  }

  void check(const ops::Checker& check, const ChainForward& /*args*/, std::int64_t tokens) const override {
    router_.check(check, tokens);
    layer_.check(check);
  }

  void list_scales(Pass& pass, std::vector<numerics::Opening>& openings) const override {
    layer_.list_scales(pass, openings);
  }

  ValuePtr forward(Pass& pass, ValuePtr input) const override {
    const Routed routed = router_.run(pass);
    const Matrix rows =
        layer_.forward(pass, gathered(in_memory(pass, std::move(input), input_, kept_), routed), !combines_);
    return combined(rows,
                    {.per_choice = !combines_, .bias = combines_ ? pass.input(layer_.bias()) : ConstView{}},
                    routed);
  }

  ValuePtr backward(Pass& pass, ValuePtr grad) const override {
    const Routed routed = router_.run(pass);
    const Matrix dy = in_memory(pass, std::move(grad), pass.options().dtype);
    const Matrix x = kept_ ? pass.matrix(*kept_) : Matrix{};
    const Matrix rows =
        layer_.backward(pass, std::make_unique<RoutedValue>(Gathered{dy.view, !combines_}, routed),
                        !combines_, kept_ ? gathered(x, routed) : nullptr);
    const View weights_grad = router_.weights_grad(pass);
    if (weights_grad.present())
      choice_dots(pass, {rows.view, false, x.view, {}, weights_grad}, routed.routing);
    if (combines_) layer_.differentiate_bias(pass, routed, dy.view, weights_grad, weights_grad);
    return input_.has_grad ? combined(rows, {.per_choice = combines_, .weighted = combines_}, routed)
                           : nullptr;
  }

 private:
  [[nodiscard]] ExpertLayer::Rows gathered(const Matrix& x, const Routed& routed) const {
    return std::make_unique<RoutedValue>(Gathered{x.view, combines_, combines_}, routed, x.memory);
  }

  bool combines_;
  Boundary input_;
  Router router_;
  ExpertLayer layer_;
  std::optional<Kept> kept_;
};

}  // namespace

std::unique_ptr<PlannedStep> plan_step(const step::ExpertLinear& step, Planner& planner) {
  return std::make_unique<ExpertLinearStep>(step, planner);
}

}  // namespace fuse8::chain
