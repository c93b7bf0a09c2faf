#include "chain/expert_layer.hpp"

#include "chain/audit.hpp"
#include "chain/stored_weights.hpp"
#include "ops/check_groups.hpp"

namespace fuse8::chain {
namespace {

// The tensor cores' own sums drop low bits, which biases a sum whose terms share a sign, as a gradient's can.
// docs/recipes.md has the error at each depth.
constexpr std::int64_t kFastGradientDepth = 2048;

class Stack final : public Castable {
 public:
  Stack(const ConstView& x, const Groups& groups) : Castable(x.rows, x.cols), x_(x), groups_(groups) {}

  void emit(Pass& pass, const Output& out, const Emission& emission) override {
    pass.launch([&](const Context& context) {
      pass.group_engine().quantize_stack(x_, groups_, out, context, emission.doubt());
    });
  }

 private:
  ConstView x_;
  Groups groups_;
};

}  // namespace

ExpertLayer::ExpertLayer(const step::Mixture& mixture, bool stored, const std::string& prefix,
                         std::int64_t inputs, std::int64_t outputs, bool input_has_grad, Planner& planner)
    : mixture_(mixture),
      recipe_(planner.plan.options.recipe),
      inputs_(inputs),
      outputs_(outputs),
      input_has_grad_(input_has_grad) {
  check_recipe(planner, recipe_);
  if (recipe_.input.delayed || recipe_.weight.delayed || recipe_.gradient.delayed ||
      !recipe_.input.format.transposes()) {
    planner.refuse(
        "recipe is delayed or has E8M0 scales, but experts need current, speculative or block scaling");
  }
  constexpr std::int64_t kWidest = std::int64_t{1} << 28;
  if (std::min(inputs, outputs) < 1 || std::max(inputs, outputs) > kWidest) {
    planner.refuse("{}weight takes {} features to {}, but each must be from 1 to {}", prefix, inputs, outputs,
                   kWidest);
  }
  const Format& format = recipe_.weight.format;
  if (stored) check_stored(planner, format);
  const std::int64_t rows = mixture.transposed ? inputs : outputs,
                     cols = mixture.transposed ? outputs : inputs;
  weight_ = stored ? planner.add_constant({prefix + "weight", mixture.experts * rows, cols, format.dtype})
                   : planner.add_parameter(prefix + "weight", mixture.experts * rows, cols);
  weight_has_grad_ = planner.has_grad(weight_);
  if (mixture.bias) {
    bias_ = planner.add_parameter(prefix + "bias", mixture.experts, outputs);
    bias_has_grad_ = planner.has_grad(*bias_);
  }
  if (stored) stored_scales_ = add_stored_scales(planner, prefix + "scale_inv", weight_, mixture.experts);
  if (input_has_grad) planner.read_in_backward(weight_);
  if (has_grads()) scales_ = planner.save_fixed((kRoles + mixture.experts) * sizeof(numerics::TensorScale));
  index_ = planner.add_linear(0, 1, mixture.experts);
  planner.plan.weight_elements += static_cast<double>(inputs * outputs) * mixture.top_k;
}

void ExpertLayer::keep_input(const Router& router, Planner& planner) {
  if (weight_has_grad_)
    kept_input_ = router.save(planner, [&](std::int64_t rows) { return transposed_input(rows).bytes(); });
}

void ExpertLayer::check(const ops::Checker& check) const {
  if (check.mode() == ops::Mode::Query || recipe_.emulate) return;
  for (const Quantizer* rows : {&recipe_.input, &recipe_.gradient}) {
    ops::check_grouped_gemms(check.operation(), rows->format, recipe_.weight.format, check.device());
  }
}

void ExpertLayer::list_scales(Pass& pass, std::vector<numerics::Opening>& openings) const {
  if ((pass.is_backward() && !scales_) || recipe_.input.format.is_blockwise()) return;
  openings.push_back(search(pass, kInput).opening());
  openings.push_back(search(pass, kWeight).opening());
  if (pass.is_backward()) openings.push_back(search(pass, kGradient).opening());
}

numerics::TensorScale* ExpertLayer::forward_scales(const Pass& pass) const {
  return scales_ ? reinterpret_cast<numerics::TensorScale*>(pass.address(*scales_)) : pass.scales(index_);
}

ScaleSearch ExpertLayer::search(const Pass& pass, Role role) const {
  // The experts' weights come after the three roles.
  const Role place = role == kWeight ? kRoles : role;
  ScaleSearch found =
      ScaleSearch::in_pass(pass, quantizer_of(recipe_, role), index_, place, forward_scales(pass));
  found.count = role == kWeight ? mixture_.experts : 1;
  return found;
}

OperandShape ExpertLayer::transposed_input(std::int64_t rows) const {
  return OperandShape::grouped(recipe_.input.format, inputs_, rows);
}

View ExpertLayer::idle(const Pass& pass, int half) const {
  if (!pass.is_backward() || pass.args().accumulate) return {};
  const View whole = pass.input_grad(weight_);
  return rows_of(whole, half * (whole.rows / 2), whole.rows / 2);
}

Operand ExpertLayer::weights(Pass& pass, const Groups& groups, bool columnwise) const {
  const ConstView x = pass.input(weight_);
  if (stored_scales_)
    return stored_stack(pass, x, pass.input(stored_scales_), recipe_.weight.format, mixture_.experts,
                        columnwise);
  const std::int64_t rows = x.rows / mixture_.experts;
  const ScaleSearch of_weights = search(pass, kWeight);
  Operand operand = OperandShape::grouped(recipe_.weight.format, columnwise ? x.cols : rows,
                                          columnwise ? rows : x.cols, mixture_.experts)
                        .take(pass, of_weights.scale, idle(pass, 0));
  Stack stack(x, groups);
  const Operand by_row = columnwise ? Operand{} : operand, by_column = columnwise ? operand : Operand{};
  cast(pass, stack, of_weights, by_row, by_column);
  if (!pass.is_backward()) Auditor(pass, index_, kWeight, of_weights, by_row, by_column).stack(x, groups);
  return operand;
}

void ExpertLayer::multiply(Pass& pass, GroupedGemm gemm) const {
  if (recipe_.fast_accumulation)
    gemm.fast_accumulation_depth = pass.is_backward() ? kFastGradientDepth : inputs_;
  gemm.emulate = recipe_.emulate;
  pass.launch([&](const Context& context) { pass.group_engine().gemm(gemm, context); },
              grouped_gemm_workspace_bytes(mixture_.experts));
}

Matrix ExpertLayer::forward(Pass& pass, Rows input, bool adds_bias, Matrix out) const {
  const Routing routing = input->routing();
  if (!out.view.present()) out = pass.matrix(routing.rows(), outputs_, kRowDtype);
  const ScaleSearch of_input = search(pass, kInput);
  const Operand x =
      OperandShape::grouped(recipe_.input.format, routing.rows(), inputs_).take(pass, of_input.scale);
  cast(pass, *input, of_input, x,
       kept_input_
           ? transposed_input(routing.rows()).at(pass.address(*kept_input_), pass.device(), of_input.scale)
           : Operand{});
  Auditor(pass, index_, kInput, of_input, x, {}).value(*input);
  input.reset();
  Matrix bias;
  if (bias_ && adds_bias) {
    bias = pass.matrix(mixture_.experts, outputs_, kRowDtype);
    pass.copy(pass.input(bias_), bias.view);
  }
  const Operand weight = weights(pass, routing.groups(), mixture_.transposed);
  multiply(pass, {routing.groups(), GroupedAlong::Rows, x.matrix, weight.matrix, out.view, bias.view});
  return out;
}

Matrix ExpertLayer::backward(Pass& pass, Rows grad, bool adds_bias, Rows input,
                             const View& idle_for_result) const {
  const Routing routing = grad->routing();
  const std::int64_t rows = routing.rows();
  const ScaleSearch of_grad = search(pass, kGradient);
  const Format& format = recipe_.gradient.format;
  Matrix dx;
  Operand dy, dy_transposed;
  if (input_has_grad_) dx = pass.matrix(rows, inputs_, kRowDtype, idle_for_result);
  if (weight_has_grad_)
    dy_transposed = OperandShape::grouped(format, outputs_, rows).take(pass, of_grad.scale);
  if (input_has_grad_)
    dy = OperandShape::grouped(format, rows, outputs_).take(pass, of_grad.scale, idle(pass, 1));
  cast(pass, *grad, of_grad, dy, dy_transposed, {.dbias = {adds_bias ? pass.input_grad(bias_) : View{}}});
  Auditor(pass, index_, kGradient, of_grad, dy, dy_transposed).value(*grad);
  grad.reset();
  if (input_has_grad_) {
    const Operand weight = weights(pass, routing.groups(), !mixture_.transposed);
    multiply(pass, {routing.groups(), GroupedAlong::Rows, dy.matrix, weight.matrix, dx.view});
    dy = {};
  }
  if (!weight_has_grad_) return dx;

  Operand x;
  if (kept_input_) {
    x = transposed_input(rows).at(pass.address(*kept_input_), pass.device(), forward_scales(pass) + kInput);
  } else {
    const ScaleSearch of_input = search(pass, kInput);
    x = transposed_input(rows).take(pass, of_input.scale);
    cast(pass, *input, of_input, {}, x);
  }
  weight_gradient(pass, routing.groups(), dy_transposed, x);
  return dx;
}

void ExpertLayer::weight_gradient(Pass& pass, const Groups& groups, const Operand& dy,
                                  const Operand& x) const {
  const View out = pass.input_grad(weight_);
  const bool accumulates = pass.args().accumulate;
  const bool is_direct = out.dtype == kRowDtype && is_aligned(out) && out.cols % 8 == 0;
  const Matrix raw = is_direct ? Matrix{out} : pass.matrix(out.rows, out.cols, kRowDtype);
  multiply(pass, {groups,
                  GroupedAlong::Depth,
                  (mixture_.transposed ? x : dy).matrix,
                  (mixture_.transposed ? dy : x).matrix,
                  raw.view,
                  {},
                  is_direct && accumulates});
  if (!is_direct) pass.add({raw.view, accumulates ? out : View{}}, out);
}

void ExpertLayer::differentiate_bias(Pass& pass, const Routed& routed, const ConstView& dy,
                                     const ConstView& addend, const View& weights_grad) const {
  if (bias_has_grad_)
    RoutedValue(Gathered{.x = dy, .weighted = true}, routed)
        .emit(pass, {}, {.dbias = {pass.input_grad(bias_)}});
  if (bias_ && weights_grad.present())
    choice_dots(pass, {pass.input(bias_), true, dy, addend, weights_grad}, routed.routing);
}

}  // namespace fuse8::chain
