// Saves the scales of its input and weight, and the transposed input in FP8 if the weight has a gradient and
// the step before cannot replay it. Backward casts the weight again: a kept copy would cost a byte for each
// parameter, which no sharding divides.
#include <cmath>
#include <functional>

#include "chain/adapters.hpp"
#include "chain/audit.hpp"
#include "chain/joint_gradient.hpp"
#include "chain/stored_weights.hpp"
#include "chain/weights.hpp"

namespace fuse8::chain {
namespace {

// A GEMM that waits for its output, and so can still take an addend.
class PendingGemm final : public Value {
 public:
  using Run = std::function<void(Pass&, const ConstView& addend, const Matrix& out)>;
  PendingGemm(std::int64_t row_count, std::int64_t col_count, Run run)
      : Value(row_count, col_count), run_(std::move(run)) {}

  void store(Pass& pass, const Matrix& out) override { run_(pass, addend_.view, out); }

  bool absorb(const Matrix& addend) override {
    if (addend_.view.present()) return false;
    addend_ = addend;
    return true;
  }

 private:
  Run run_;
  Matrix addend_;
};

class LinearStep final : public PlannedStep {
 public:
  LinearStep(const step::Linear& step, Planner& planner)
      : step_(step),
        recipe_(planner.plan.options.recipe),
        input_(planner.value),
        first_weight_(planner.plan.inputs.size()) {
    check_recipe(planner, recipe_);
    if (!std::isfinite(step.scale)) planner.refuse("scale is {}, but it must be finite", step.scale);
    declare_parameters(planner);
    if (!step.adapters.empty()) adapters_.emplace(step, planner);
    if (planner.reaches_step())
      scales_ = planner.save_fixed(2 * sizeof(numerics::TensorScale) + sizeof(std::uint64_t));
    for (std::size_t k = 0; input_.has_grad && k < count(); ++k) planner.read_in_backward(first_weight_ + k);
    if (weight_grad_ && planner.replayable != nullptr && planner.replayable->beats_fp8()) {
      planner.replayable->keep_for_replay(planner);
      replayable_ = planner.replayable;
    } else if (weight_grad_) {
      transposed_input_ = planner.save_per_chunk(transposed_input(kChunk).bytes());
    }
    index_ = planner.add_linear(
        step.stored ? 0 : Weights::cache_bytes(recipe_.weight.format, weight_rows(), weight_cols()), count());
    planner.plan.weight_elements += static_cast<double>(weight_rows() * weight_cols());
    planner.plan.has_gemms = planner.plan.has_fp8_gemms = true;
    planner.value.cols = outputs_;
  }

  void list_scales(Pass& pass, std::vector<numerics::Opening>& openings) const override {
    if (pass.is_backward() && !scales_) return;
    if (recipe_.input.format.is_blockwise() && cache(pass) == nullptr) return;
    openings.push_back(search(pass, kInput).opening());
    openings.push_back(search(pass, kWeight).opening());
    if (pass.is_backward()) openings.push_back(search(pass, kGradient).opening());
  }

  ValuePtr forward(Pass& pass, ValuePtr input) const override {
    Matrix exact;
    if (adapters_ && adapters_->read_input())
      input = value_of(exact = adapters_->input(pass, std::move(input)));
    std::unique_ptr<Castable> values = castable(pass, std::move(input), input_.dtype);
    const ScaleSearch of_input = search(pass, kInput);
    const Operand x =
        OperandShape(recipe_.input.format, pass.tokens(), input_.cols).take(pass, of_input.scale);
    cast(pass, *values, of_input, x, transposed_input_ ? saved_input(pass) : Operand{});
    Auditor(pass, index_, kInput, of_input, x, {}).value(*values);
    values.reset();
    return std::make_unique<PendingGemm>(
        pass.tokens(), outputs_, [this, x, exact](Pass& later, const ConstView& addend, const Matrix& out) {
          if (!adapters_) return project(later, x, addend, out);
          project(later, x, adapters_->forward(later, exact, addend, out).view, out);
        });
  }

  ValuePtr backward(Pass& pass, ValuePtr grad) const override {
    if (!input_.has_grad) {
      differentiate(pass, std::move(grad), {}, nullptr);
      return nullptr;
    }
    // All of it waits for the output, which lives longest and so is best placed first.
    return std::make_unique<PendingGemm>(pass.tokens(), input_.cols,
                                         [this, dy = std::make_shared<ValuePtr>(std::move(grad))](
                                             Pass& later, const ConstView& addend, const Matrix& out) {
                                           differentiate(later, std::move(*dy), addend, &out);
                                         });
  }

 private:
  [[nodiscard]] std::size_t count() const { return step_.outputs.size(); }
  [[nodiscard]] std::int64_t weight_rows() const { return step_.transposed ? input_.cols : outputs_; }
  [[nodiscard]] std::int64_t weight_cols() const { return step_.transposed ? outputs_ : input_.cols; }
  [[nodiscard]] char* cache(const Pass& pass) const {
    return step_.stored ? nullptr : static_cast<char*>(pass.state(index_).weight_cache);
  }

  void declare_parameters(Planner& planner) {
    if (count() == 0 || (step_.transposed && count() > 1)) {
      planner.refuse("outputs has {} entries, but it needs {}", count(),
                     step_.transposed ? "one for a transposed weight" : "at least one");
    }
    const Format& format = recipe_.weight.format;
    if (step_.stored) check_stored(planner, format);
    const auto name = [&](const char* kind, std::size_t k) {
      return count() == 1 ? kind : text("{} {}", kind, k);
    };
    for (std::size_t k = 0; k < count(); ++k) {
      const std::int64_t size = step_.outputs[k];
      if (size < 0) planner.refuse("outputs has {}, but no width may be negative", size);
      const std::int64_t rows = step_.transposed ? input_.cols : size,
                         cols = step_.transposed ? size : input_.cols;
      const std::size_t place = step_.stored
                                    ? planner.add_constant({name("weight", k), rows, cols, format.dtype})
                                    : planner.add_parameter(name("weight", k), rows, cols, first_weight_);
      weight_grad_ = weight_grad_ || planner.has_grad(place);
      outputs_ += size;
    }
    for (std::size_t k = 0; step_.bias && k < count(); ++k) {
      const std::size_t place = planner.add_parameter(name("bias", k), 1, step_.outputs[k]);
      bias_grad_ = bias_grad_ || planner.has_grad(place);
    }
    for (std::size_t k = 0; step_.stored && k < count(); ++k)
      add_stored_scales(planner, name("scale_inv", k), first_weight_ + k);
  }

  // The weights are kind 0. The biases and then the scales follow, if there are any.
  [[nodiscard]] std::span<const ConstView> parts(const Pass& pass, std::size_t kind) const {
    return pass.args().forward.inputs.subspan(first_weight_ + kind * count(), count());
  }

  [[nodiscard]] StoredWeights stored(const Pass& pass) const {
    return {parts(pass, 0), parts(pass, step_.bias ? 2 : 1), recipe_.weight.format};
  }

  // Where forward works, so that backward finds its scales.
  [[nodiscard]] numerics::TensorScale* forward_scale(const Pass& pass, Role role) const {
    return (scales_ ? reinterpret_cast<numerics::TensorScale*>(pass.address(*scales_))
                    : pass.scales(index_)) +
           role;
  }

  [[nodiscard]] ScaleSearch search(const Pass& pass, Role role) const {
    return ScaleSearch::in_pass(pass, quantizer_of(recipe_, role), index_, role, forward_scale(pass, kInput));
  }

  [[nodiscard]] OperandShape transposed_input(std::int64_t tokens) const {
    return {recipe_.input.format, input_.cols, tokens};
  }

  [[nodiscard]] Operand saved_input(const Pass& pass) const {
    return transposed_input(pass.tokens())
        .at(pass.address(transposed_input_.value()), pass.device(), forward_scale(pass, kInput));
  }

  Operand replayed_input(Pass& pass) const {
    const ScaleSearch of_input = search(pass, kInput);
    Operand x = transposed_input(pass.tokens()).take(pass, of_input.scale);
    cast(pass, *castable(pass, replayable_->replay(pass), input_.dtype), of_input, {}, x);
    return x;
  }

  Operand weight(Pass& pass, bool columnwise) const {
    // Only a transposed weight, which is alone, is wanted rowwise here.
    if (step_.stored) return columnwise ? stored(pass).transposed(pass) : stored(pass).part(pass, 0);
    Weights weights(parts(pass, 0), weight_rows(), recipe_.weight.format);
    const ScaleSearch of_weight = search(pass, kWeight);
    char* const kept = cache(pass);
    if (kept != nullptr) {
      // The weights' fingerprint follows the two saved scales.
      weights.refresh(pass, of_weight, kept,
                      scales_ ? reinterpret_cast<std::uint64_t*>(forward_scale(pass, kGradient)) : nullptr);
    }
    Operand operand =
        kept != nullptr ? weights.cached(kept, columnwise) : weights.cast_afresh(pass, of_weight, columnwise);
    if (!pass.is_backward()) {
      Auditor(pass, index_, kWeight, of_weight, columnwise ? Operand{} : operand, operand)
          .weights(parts(pass, 0), kept != nullptr ? Weights::was_skipped(kept) : nullptr);
    }
    return operand;
  }

  void project(Pass& pass, const Operand& x, const ConstView& addend, const Matrix& out) const {
    const auto biases = step_.bias ? parts(pass, 1) : std::span<const ConstView>{};
    if (!step_.stored || count() == 1) {
      return multiply(pass, x, weight(pass, step_.transposed),
                      {bias(pass, biases, outputs_), addend, recipe_.fast_accumulation, step_.scale}, out);
    }
    // A GEMM for each reads the weights where they are, and costs less than joining them would.
    std::int64_t first = 0;
    for (std::size_t k = 0; k < count(); first += step_.outputs[k++]) {
      const std::int64_t size = step_.outputs[k];
      multiply(pass, x, stored(pass).part(pass, k),
               {bias(pass, step_.bias ? biases.subspan(k, 1) : biases, size),
                addend.present() ? addend.columns(first, size) : addend, false, step_.scale},
               {out.view.columns(first, size), out.has_padding && size == padded(size)});
    }
  }

  Matrix bias(Pass& pass, std::span<const ConstView> biases, std::int64_t size) const {
    if (biases.empty()) return {};
    const DType dtype = pass.options().dtype;
    if (biases.size() == 1 && biases[0].dtype == dtype && is_aligned(biases[0]) && size == padded(size) &&
        step_.scale == 1.0F) {
      return read_only(biases[0]);
    }
    Matrix whole = pass.matrix(1, size, dtype);
    std::int64_t first = 0;
    for (const ConstView& part : biases) {
      pass.scale(part, {step_.scale}, whole.view.columns(first, part.cols));
      first += part.cols;
    }
    return whole;
  }

  void differentiate(Pass& pass, ValuePtr grad, const ConstView& addend, const Matrix* dx) const {
    const std::span<const View> grads = pass.args().input_grads.subspan(first_weight_);
    JointGradient dweight(grads.first(count()), weight_rows(), weight_cols(), pass.args().accumulate);
    std::optional<JointGradient> dbias;
    if (bias_grad_) dbias.emplace(grads.subspan(count(), count()), 1, outputs_);

    Matrix term;
    if (adapters_) {
      const Matrix exact = in_memory(pass, std::move(grad), pass.options().dtype);
      term = adapters_->backward(pass, exact, addend, dx);
      grad = value_of(exact);
    }
    std::unique_ptr<Castable> values = castable(pass, std::move(grad), pass.options().dtype);
    const ScaleSearch of_grad = search(pass, kGradient);
    const Format& format = recipe_.gradient.format;
    Operand dy, dy_transposed;
    if (weight_grad_) dy_transposed = OperandShape(format, outputs_, pass.tokens()).take(pass, of_grad.scale);
    // The weight's gradient is written last, so until then its memory is free.
    if (dx != nullptr)
      dy = OperandShape(format, pass.tokens(), outputs_).take(pass, of_grad.scale, dweight.idle());
    const View sums = dbias ? dbias->begin(pass).view : View{};
    cast(pass, *values, of_grad, dy, dy_transposed, {.dbias = {sums}});
    Auditor(pass, index_, kGradient, of_grad, dy, dy_transposed).value(*values, step_.outputs);
    values.reset();
    if (step_.scale != 1.0F) pass.scale(sums, {step_.scale}, sums);
    if (dbias) dbias->finish(pass, step_.outputs, true);

    if (dx != nullptr)
      multiply(pass, dy, weight(pass, !step_.transposed),
               {.addend = adapters_ ? ConstView(term.view) : addend, .scale = step_.scale}, *dx);
    dy = {};
    if (!weight_grad_) return;
    const Operand x_transposed = replayable_ != nullptr ? replayed_input(pass) : saved_input(pass);
    multiply(pass, step_.transposed ? x_transposed : dy_transposed,
             step_.transposed ? dy_transposed : x_transposed,
             {.addend = dweight.earlier(), .scale = step_.scale}, dweight.begin(pass));
    dweight.finish(pass, step_.outputs, false);
  }

  step::Linear step_;
  Recipe recipe_;
  Boundary input_;
  std::size_t first_weight_;
  std::size_t index_ = 0;  // Among the linear steps.
  std::int64_t outputs_ = 0;
  bool weight_grad_ = false;
  bool bias_grad_ = false;
  const Replayable* replayable_ = nullptr;
  std::optional<Adapters> adapters_;
  std::optional<Saved> scales_;
  std::optional<Saved> transposed_input_;
};

}  // namespace

std::unique_ptr<PlannedStep> plan_step(const step::Linear& step, Planner& planner) {
  return std::make_unique<LinearStep>(step, planner);
}

}  // namespace fuse8::chain
