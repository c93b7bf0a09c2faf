// A reduced loss has one gradient, so forward takes all three GEMMs while each chunk's logits are there, and
// saves gradients that backward only has to scale. Otherwise it saves its input, and backward computes the
// logits again. So it does in F16, whose gradients would underflow without the loss's scale.
#include "chain/operand.hpp"
#include "chain/steps/loss.hpp"

namespace fuse8::chain {
namespace {

// Below 2048 rows the GEMMs slow down quickly, and beyond 4096 they gain nothing.
std::int64_t chunk_rows(std::int64_t tokens, std::int64_t row_bytes) {
  constexpr std::int64_t kChunkBytes = std::int64_t{640} << 20U;
  const std::int64_t most = std::clamp<std::int64_t>(kChunkBytes / row_bytes, 2048, 4096);
  const std::int64_t chunks = std::max<std::int64_t>(numerics::ceil_div(tokens, most), 2);
  return numerics::round_up(numerics::ceil_div(tokens, chunks), kChunk);
}

// Those that are wanted.
struct Gradients {
  Matrix input;
  Matrix weight;
  Matrix bias;
};

class LinearLossStep final : public LabelledStep {
 public:
  LinearLossStep(const step::LinearLoss& step, Planner& planner)
      : LabelledStep(step.options, step.classes, planner),
        dtype_(planner.plan.options.dtype),
        weight_(planner.add_parameter("weight", classes_, input_.cols)),
        weight_grad_(planner.has_grad(weight_)) {
    if (input_.cols == 0)
      planner.refuse("input has 0 features, but a loss's linear layer needs at least one");
    if (step.bias) bias_ = planner.add_parameter("bias", 1, classes_);
    bias_grad_ = bias_ && planner.has_grad(*bias_);
    declare_labels(planner);
    planner.plan.weight_elements += static_cast<double>(classes_ * input_.cols);
    planner.plan.has_gemms = true;
    if (!planner.reaches_step()) return;
    if (reduces() && dtype_ != DType::F16) {
      if (input_.has_grad) input_grad_ = planner.keep({input_.cols, dtype_, true, false});
      if (weight_grad_) weight_sums_ = planner.save_fixed(classes_ * padded(input_.cols) * size_of(dtype_));
      if (bias_grad_) bias_sums_ = planner.save_fixed(classes_ * sizeof(float));
      return;
    }
    kept_ = planner.keep(input_);
    planner.read_in_backward(weight_);
    if (bias_) planner.read_in_backward(*bias_);
  }

  ValuePtr forward(Pass& pass, ValuePtr input) const override {
    const Matrix x = in_memory(pass, std::move(input), input_, kept_);
    return deferred(result_rows(pass), 1, [this, x](Pass& later, const Matrix& loss) {
      sweep(later, x, loss.view, {}, saved_gradients(later));
    });
  }

  ValuePtr backward(Pass& pass, ValuePtr /*the result's gradient*/) const override {
    const ConstView dloss = pass.args().output_grads[0];
    Gradients found = saved_gradients(pass);
    Factor factor{.stored = static_cast<const float*>(dloss.data)};
    if (kept_) {
      if (input_.has_grad) found.input = pass.matrix(pass.tokens(), input_.cols, dtype_);
      if (weight_grad_) found.weight = pass.matrix(classes_, input_.cols, dtype_);
      if (bias_grad_) found.bias = pass.matrix(1, classes_, DType::F32);
      sweep(pass, pass.matrix(*kept_), {}, reduces() ? dloss.with_stride(0) : dloss, found);
      factor = {};
    }
    pass.scale(found.weight.view, factor, pass.input_grad(weight_));
    pass.scale(found.bias.view, factor, pass.input_grad(bias_));
    if (!input_.has_grad) return nullptr;
    return deferred(pass.tokens(), input_.cols, [dx = found.input, factor](Pass& later, const Matrix& out) {
      later.scale(dx.view, factor, out.view);
    });
  }

 private:
  [[nodiscard]] Gradients saved_gradients(const Pass& pass) const {
    Gradients saved;
    if (input_grad_) saved.input = pass.matrix(*input_grad_);
    if (weight_sums_) {
      saved.weight.view = View(pass.address(*weight_sums_), dtype_, classes_, input_.cols, pass.device())
                              .with_stride(padded(input_.cols));
    }
    if (bias_sums_) saved.bias.view = {pass.address(*bias_sums_), DType::F32, 1, classes_, pass.device()};
    return saved;
  }

  // As a GEMM can read it.
  Matrix operand(Pass& pass, const ConstView& x) const {
    if (!x.present() || (x.dtype == dtype_ && is_aligned(x) && x.row_stride >= x.cols)) return read_only(x);
    Matrix copy = pass.matrix(x.rows, x.cols, dtype_);
    pass.copy(x, copy.view);
    return copy;
  }

  // `loss` and each of the gradients may be left out. Without `dloss`, those are for a gradient of 1.
  void sweep(Pass& pass, const Matrix& input, const View& loss, const ConstView& dloss,
             const Gradients& out) const {
    const std::int64_t tokens = pass.tokens();
    const ConstView labels = pass.input(labels_);
    const Matrix x = operand(pass, input.view), weight = operand(pass, pass.input(weight_));
    const Matrix bias = operand(pass, pass.input(bias_));
    const Block floats = pass.take((2 * tokens + 1) * sizeof(float));
    auto* const count = reinterpret_cast<float*>(floats.get());
    const View sums(count + 1, DType::F32, 1, tokens, pass.device());
    const View losses =
        loss.present() && !reduces() ? loss : View(count + 1 + tokens, DType::F32, tokens, 1, pass.device());
    const auto total = [&](const LossTotals& totals) {
      pass.launch([&](const Context& context) { pass.engine().total_loss(totals, options_, context); });
    };
    const bool has_grad = out.input.view.present() || out.weight.view.present() || out.bias.view.present();
    const bool averages = has_grad && options_.reduction == Reduction::Mean;
    if (averages) total({.labels = labels, .count = count});
    if (tokens == 0) pass.add({}, out.weight.view);
    pass.add({}, out.bias.view);

    const std::int64_t step = chunk_rows(tokens, classes_ * size_of(dtype_));
    const Matrix chunk = pass.matrix(std::min(step, tokens), classes_, dtype_);
    for (std::int64_t first = 0; first < tokens; first += step) {
      const auto part = [&](const auto& whole) {
        return rows_of(whole, first, std::min(step, tokens - first));
      };
      const View logits = rows_of(chunk.view, 0, part(labels).rows);
      const LossForward rows{logits, part(labels), part(losses), sums.columns(first, logits.rows)};
      multiply(pass, PlainOperand{part(x.view)}, {weight.view}, {bias}, logits);
      pass.launch([&](const Context& context) { pass.engine().row_losses(rows, options_, context); });
      if (!has_grad) continue;
      pass.launch([&](const Context& context) {
        pass.engine().loss_gradient(
            {logits, rows.labels, rows.log_sum_exp, dloss.present() ? part(dloss) : dloss, logits},
            averages ? count : nullptr, options_, context);
      });
      if (out.input.view.present())
        multiply(pass, PlainOperand{logits}, {weight.view, true}, {}, part(out.input.view));
      if (out.weight.view.present()) {
        multiply(pass, PlainOperand{logits, true}, {part(x.view), true},
                 {.addend = first > 0 ? out.weight.view : View{}}, out.weight.view);
      }
      if (out.bias.view.present()) emit_source(pass, Values{logits}, {}, {.dbias = {out.bias.view, true}});
    }
    if (loss.present() && reduces())
      total({labels, static_cast<float*>(losses.data), static_cast<float*>(loss.data)});
  }

  DType dtype_;
  std::size_t weight_;
  std::optional<std::size_t> bias_;
  bool weight_grad_;
  bool bias_grad_ = false;
  std::optional<Kept> kept_, input_grad_;
  std::optional<Saved> weight_sums_, bias_sums_;
};

}  // namespace

std::unique_ptr<PlannedStep> plan_step(const step::LinearLoss& step, Planner& planner) {
  return std::make_unique<LinearLossStep>(step, planner);
}

}  // namespace fuse8::chain
