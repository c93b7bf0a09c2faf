// What the two steps that end in a loss share.
#pragma once

#include "chain/value.hpp"
#include "ops/loss.hpp"

namespace fuse8::chain {

class LabelledStep : public PlannedStep {
 public:
  void check(const ops::Checker& check, const ChainForward& args, std::int64_t /*tokens*/) const override {
    ops::check_labels(check, args.inputs[labels_], classes_, options_);
  }

 protected:
  LabelledStep(const LossOptions& options, std::int64_t classes, const Planner& planner)
      : options_(options), classes_(classes), input_(planner.value) {
    ops::check_loss_options(planner.checker(), options, classes);
  }

  // They are the step's last input.
  void declare_labels(Planner& planner) {
    planner.plan.labels = labels_ = planner.add_constant({"labels", ChainTensor::kTokens, 1, DType::I64});
    planner.end_with(reduces() ? 1 : ChainTensor::kTokens, 1, DType::F32);
  }

  [[nodiscard]] bool reduces() const { return options_.reduction != Reduction::None; }
  [[nodiscard]] std::int64_t result_rows(const Pass& pass) const { return reduces() ? 1 : pass.tokens(); }

  LossOptions options_;
  std::int64_t classes_;
  Boundary input_;
  std::size_t labels_ = 0;
};

}  // namespace fuse8::chain
