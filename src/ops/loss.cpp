#include "ops/loss.hpp"

#include <cmath>

#include "core/workspace.hpp"
#include "ops/check_source.hpp"
#include "ops/trace.hpp"
#include "plan/select.hpp"

namespace fuse8 {
namespace ops {
namespace {

// Kernels index a row in 32 bits.
constexpr std::int64_t kMostClasses = std::int64_t{1} << 28;

// Returns the extent of the loss.
Extent check_inputs(Checker& check, const ConstView& logits, const ConstView& labels,
                    const LossOptions& options) {
  check.input("logits", logits, Types::HighPrecision, {}, kElementwise);
  check_loss_options(check, options, logits.cols);
  check.input("labels", labels, Types::I64, Extent{logits.rows, 1});
  return {options.reduction == Reduction::None ? logits.rows : 1, 1};
}

template <class Args>
void finish(Checker& check, const Args& args, const LossOptions& options, const Context& context) {
  check.finish(context, loss_workspace_bytes(args.logits.rows));
  check_labels(check, args.labels, args.logits.cols, options);
  const Trace trace(check.operation());
  run_loss(plan::native_engine(check.operation(), check.device()), args, options, context);
}

}  // namespace

void check_loss_options(const Checker& check, const LossOptions& options, std::int64_t classes) {
  if (classes < 1 || classes > kMostClasses) {
    check.refuse("there are {} classes, but a loss needs from 1 to {}", classes, kMostClasses);
  }
  check.enumerator("reduction", options.reduction, Reduction::Mean);
  if (!(options.label_smoothing >= 0.0F && options.label_smoothing <= 1.0F)) {
    check.refuse("label_smoothing is {}, but it must be from 0 to 1", options.label_smoothing);
  }
  if (!std::isfinite(options.logit_scale)) {
    check.refuse("logit_scale is {}, but it must be finite", options.logit_scale);
  }
  if (!std::isfinite(options.soft_cap) || options.soft_cap < 0.0F) {
    check.refuse("soft_cap is {}, but it must be finite and not negative", options.soft_cap);
  }
}

void check_labels(const Checker& check, const ConstView& labels, std::int64_t classes,
                  const LossOptions& options) {
  if (check.mode() == Mode::Query || labels.device.is_cuda()) return;
  for (std::int64_t row = 0; row < labels.rows; ++row) {
    const std::int64_t label = static_cast<const std::int64_t*>(labels.data)[row * labels.row_stride];
    if (label != options.ignore_index && (label < 0 || label >= classes)) {
      check.refuse("label {} is {}, but it must be from 0 to {}, or the ignore_index {}", row, label,
                   classes - 1, options.ignore_index);
    }
  }
}

void run_loss(const Engine& engine, const LossForward& args, const LossOptions& options,
              const Context& context) {
  const bool reduces = options.reduction != Reduction::None;
  auto* const losses = workspace_start<float>(context.workspace);
  LossForward by_row = args;
  if (reduces) by_row.loss = {losses, DType::F32, args.logits.rows, 1, args.logits.device};
  if (args.logits.rows > 0) engine.row_losses(by_row, options, context);
  if (!reduces) return;
  LossTotals totals{args.labels, losses, static_cast<float*>(args.loss.data)};
  totals.labels.device = args.logits.device;  // An empty view may name any.
  engine.total_loss(totals, options, context);
}

void run_loss(const Engine& engine, const LossBackward& args, const LossOptions& options,
              const Context& context) {
  if (args.logits.rows == 0) return;
  LossBackward by_row = args;
  if (options.reduction != Reduction::None) by_row.dloss = args.dloss.with_stride(0);
  float* const count =
      options.reduction == Reduction::Mean ? workspace_start<float>(context.workspace) : nullptr;
  if (count != nullptr) engine.total_loss({.labels = args.labels, .count = count}, options, context);
  engine.loss_gradient(by_row, count, options, context);
}

}  // namespace ops

void cross_entropy_forward(const LossForward& args, const LossOptions& options, const Context& context) {
  ops::Checker check("cross_entropy_forward", ops::Mode::Call);
  check.output("loss", args.loss, ops::Types::F32,
               ops::check_inputs(check, args.logits, args.labels, options));
  check.output("log_sum_exp", args.log_sum_exp, ops::Types::F32, {1, args.logits.rows});
  ops::finish(check, args, options, context);
}

void cross_entropy_backward(const LossBackward& args, const LossOptions& options, const Context& context) {
  ops::Checker check("cross_entropy_backward", ops::Mode::Call);
  const ConstView& logits = args.logits;
  check.input("dloss", args.dloss, ops::Types::F32, ops::check_inputs(check, logits, args.labels, options));
  check.input("log_sum_exp", args.log_sum_exp, ops::Types::F32, ops::Extent{1, logits.rows});
  check.output("dlogits", args.dlogits, ops::Types::HighPrecision, {logits.rows, logits.cols},
               ops::kElementwise);
  check.same_dtype("dlogits", args.dlogits.dtype, "logits", logits.dtype);
  ops::finish(check, args, options, context);
}

std::size_t cross_entropy_workspace_size(std::int64_t rows) {
  if (rows < 0) fail("cross_entropy_workspace_size: rows is {}, but it must be 0 or more", rows);
  return loss_workspace_bytes(rows);
}

}  // namespace fuse8
