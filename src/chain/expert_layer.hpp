// One linear layer of all the experts: its casts and its three grouped GEMMs. The rows of all experts share
// one scale, and each expert's weight has its own. As in a linear step, backward casts the weights again.
#pragma once

#include "chain/cast.hpp"
#include "chain/routed.hpp"

namespace fuse8::chain {

class ExpertLayer {
 public:
  using Rows = std::unique_ptr<RoutedValue>;

  // It declares the weight, the bias and any stored scales, whose names start with `prefix`.
  ExpertLayer(const step::Mixture& mixture, bool stored, const std::string& prefix, std::int64_t inputs,
              std::int64_t outputs, bool input_has_grad, Planner& planner);
  // Saves the transposed input for the weight's gradient, where backward could not gather it again.
  void keep_input(const Router& router, Planner& planner);

  void check(const ops::Checker& check) const;
  void list_scales(Pass& pass, std::vector<numerics::Opening>& openings) const;

  [[nodiscard]] bool weight_has_grad() const { return weight_has_grad_; }
  [[nodiscard]] bool has_grads() const { return input_has_grad_ || weight_has_grad_ || bias_has_grad_; }
  [[nodiscard]] std::optional<std::size_t> bias() const { return bias_; }

  // Into `out`, or else into the workspace.
  Matrix forward(Pass& pass, Rows input, bool adds_bias, Matrix out = {}) const;
  // Returns the input's gradient, if it has one. `input` is for the weight's gradient, unless that is kept.
  Matrix backward(Pass& pass, Rows grad, bool adds_bias, Rows input, const View& idle_for_result = {}) const;
  // The weight's gradient is written last, so until then its memory is free. `backward` has the gradient that
  // comes in take the second half, and then the FP8 weights the first.
  [[nodiscard]] View idle(const Pass& pass, int half) const;
  // For a bias that `combine` adds, times the router's weights: its gradient, and theirs through it.
  void differentiate_bias(Pass& pass, const Routed& routed, const ConstView& dy, const ConstView& addend,
                          const View& weights_grad) const;

 private:
  [[nodiscard]] numerics::TensorScale* forward_scales(const Pass& pass) const;
  [[nodiscard]] ScaleSearch search(const Pass& pass, Role role) const;
  [[nodiscard]] OperandShape transposed_input(std::int64_t rows) const;
  Operand weights(Pass& pass, const Groups& groups, bool columnwise) const;
  void multiply(Pass& pass, GroupedGemm gemm) const;
  void weight_gradient(Pass& pass, const Groups& groups, const Operand& dy, const Operand& x) const;

  step::Mixture mixture_;
  Recipe recipe_;
  std::int64_t inputs_;
  std::int64_t outputs_;
  bool input_has_grad_;
  bool weight_has_grad_ = false;
  bool bias_has_grad_ = false;
  std::size_t index_ = 0;  // Among the linear steps.
  std::size_t weight_ = 0;
  std::optional<std::size_t> bias_;
  std::optional<std::size_t> stored_scales_;
  std::optional<Saved> scales_;
  std::optional<Saved> kept_input_;
};

}  // namespace fuse8::chain
