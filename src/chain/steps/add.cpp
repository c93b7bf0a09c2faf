// Saves nothing. A GEMM or a norm before it does the sum, and a skip's gradient joins the first step's in the
// same way.
#include "chain/value.hpp"

namespace fuse8::chain {
namespace {

class AddStep final : public PlannedStep {
 public:
  AddStep(const step::Add& step, Planner& planner) : input_(planner.value) {
    const std::int64_t width = planner.plan.inputs[0].cols;
    if (step.skip && input_.cols != width) {
      planner.refuse("input has {} features, but a skip needs the chain's {}", input_.cols, width);
    }
    addend_ = step.skip ? 0 : planner.add_matrix("addend", planner.plan.options.dtype);
    addend_has_grad_ = planner.has_grad(addend_);
  }

  ValuePtr forward(Pass& pass, ValuePtr input) const override {
    return sum_of(pass, std::move(input), read_only(pass.input(addend_)), input_.dtype);
  }

  ValuePtr backward(Pass& pass, ValuePtr grad) const override {
    if (!addend_has_grad_) return grad;
    Matrix dy{pass.input_grad(addend_)};
    if (addend_ == 0) {
      dy = pass.skipped_grads().emplace_back(in_memory(pass, std::move(grad), pass.options().dtype));
    } else {
      std::exchange(grad, nullptr)->store(pass, dy);
    }
    return input_.has_grad ? value_of(std::move(dy)) : nullptr;
  }

 private:
  Boundary input_;
  std::size_t addend_;
  bool addend_has_grad_;
};

}  // namespace

std::unique_ptr<PlannedStep> plan_step(const step::Add& step, Planner& planner) {
  return std::make_unique<AddStep>(step, planner);
}

}  // namespace fuse8::chain
