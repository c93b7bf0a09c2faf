// Saves its input only for a norm's gradient. Its own gradient goes straight to the format that is asked for.
#include "chain/value.hpp"
#include "core/workspace.hpp"
#include "ops/check_rotary.hpp"

namespace fuse8::chain {
namespace {

class RotateStep final : public PlannedStep {
 public:
  RotateStep(const step::Rotate& step, Planner& planner) : step_(step), input_(planner.value) {
    const Heads& heads = step.heads;
    ops::check_heads(planner.checker(), heads, step.width, step.pairing,
                     {step.norm, step.epsilon, step.gamma_mode});
    if (input_.cols != heads.cols() || input_.dtype != planner.plan.options.dtype) {
      planner.refuse("input has {} features in {}, but it needs its heads' {} in the chain's {}", input_.cols,
                     name_of(input_.dtype), heads.cols(), name_of(planner.plan.options.dtype));
    }
    if (step.width > 0) {
      const std::int64_t cols = step.angle_per_element ? step.width : step.width / 2;
      cos_ = planner.add_constant({"cos", ChainTensor::kPositions, cols});
      sin_ = planner.add_constant({"sin", ChainTensor::kPositions, cols}, cos_);
    }
    if (step.norm != NormSpan::None) {
      q_gamma_ = planner.add_parameter("q_gamma", 1, ops::gamma_cols(step.norm, heads, heads.q_cols()));
      k_gamma_ =
          planner.add_parameter("k_gamma", 1, ops::gamma_cols(step.norm, heads, heads.k_cols()), q_gamma_);
      if (planner.reaches_step()) {
        kept_ = planner.keep(input_);
        planner.read_in_backward(*q_gamma_);
        planner.read_in_backward(*k_gamma_);
      }
    }
    k_ = planner.add_output("k", heads.k_cols(), input_.dtype);
    planner.add_output("v", heads.v_cols(), input_.dtype);
    planner.end_with(ChainTensor::kTokens, heads.q_cols(), input_.dtype);
  }

  void check(const ops::Checker& check, const ChainForward& args, std::int64_t tokens) const override {
    if (cos_ && sin_) ops::check_positions(check, args.inputs[*cos_], args.inputs[*sin_], tokens);
  }

  ValuePtr forward(Pass& pass, ValuePtr input) const override {
    return deferred(pass.tokens(), step_.heads.q_cols(),
                    [this, x = std::make_shared<ValuePtr>(std::move(input))](Pass& later, const Matrix& q) {
                      rotate(later, std::move(*x), q.view);
                    });
  }

  ValuePtr backward(Pass& pass, ValuePtr /*the result's gradient*/) const override {
    const Heads& heads = step_.heads;
    Matrix zeros;
    const auto given = [&](std::size_t place, std::int64_t cols) {
      if (pass.args().output_grads[place].present()) return pass.args().output_grads[place];
      if (!zeros.view.present()) {
        zeros = pass.matrix(1, heads.cols(), input_.dtype);
        pass.add({}, zeros.view);
      }
      return ConstView(rows_of(zeros.view.columns(0, cols).with_stride(0), 0, pass.tokens()));
    };
    RotaryGrad packed{heads, rotation(pass), pass.args().output_grads[0], given(k_, heads.k_cols()),
                      given(k_ + 1, heads.v_cols())};
    if (!kept_) return value_of(packed, zeros);

    const Matrix both = pass.matrix(pass.tokens(), heads.q_cols() + heads.k_cols(), input_.dtype);
    const QkNormBackward args{heads,
                              packed.rotation,
                              norm(pass),
                              pass.matrix(*kept_).view,
                              packed.dq,
                              packed.dk,
                              both.view.columns(0, heads.q_cols()),
                              both.view.columns(heads.q_cols(), heads.k_cols()),
                              pass.input_grad(q_gamma_),
                              pass.input_grad(k_gamma_)};
    pass.launch([&](const Context& context) { pass.engine().qk_norm_backward(args, context); },
                qk_norm_workspace_bytes(heads, pass.tokens()));
    return input_.has_grad ? value_of(RotaryGrad{heads, {}, args.dq_in, args.dk_in, packed.dv}, zeros, both)
                           : nullptr;
  }

 private:
  [[nodiscard]] Rotation rotation(const Pass& pass) const {
    return {step_.width, step_.pairing, pass.input(cos_), pass.input(sin_)};
  }
  [[nodiscard]] QkNorm norm(const Pass& pass) const {
    return {step_.norm, step_.epsilon, step_.gamma_mode, pass.input(q_gamma_), pass.input(k_gamma_)};
  }

  [[nodiscard]] bool are_packed(const View& q, const View& k, const View& v) const {
    const auto follows = [&](const View& first, const View& second) {
      return second.data == first.columns(first.cols, 0).data && second.row_stride == q.row_stride;
    };
    return step_.heads.groups == 1 && q.data != nullptr && q.row_stride >= input_.cols && follows(q, k) &&
           follows(k, v);
  }

  void rotate(Pass& pass, ValuePtr input, const View& q) const {
    const std::span<const View> outputs = pass.args().forward.outputs;
    RotaryForward args{step_.heads, rotation(pass), norm(pass), {}, q, outputs[k_], outputs[k_ + 1]};
    Matrix x{q.columns(0, input_.cols)};
    if (!kept_ && input->place() == nullptr && are_packed(q, args.k, args.v)) {
      std::exchange(input, nullptr)->store(pass, x);
      args.v = {};
      if (step_.width == 0 && step_.norm == NormSpan::None) return;
    } else {
      x = in_memory(pass, std::move(input), input_, kept_);
    }
    args.x = x.view;
    pass.launch([&](const Context& context) { pass.engine().rotary(args, context); });
  }

  step::Rotate step_;
  Boundary input_;
  std::optional<std::size_t> cos_, sin_, q_gamma_, k_gamma_;
  std::size_t k_;  // v is the next output.
  std::optional<Kept> kept_;
};

}  // namespace

std::unique_ptr<PlannedStep> plan_step(const step::Rotate& step, Planner& planner) {
  return std::make_unique<RotateStep>(step, planner);
}

}  // namespace fuse8::chain
