// Cross-entropy, a row at a time.
#include "cpu/operations.hpp"
#include "cpu/parallel.hpp"
#include "cpu/runs.hpp"

namespace fuse8::cpu {
namespace {

std::int64_t label_of(const ConstView& labels, Index row) {
  return static_cast<const std::int64_t*>(labels.data)[row * labels.row_stride];
}

}  // namespace

void run_row_losses(const LossForward& args, const LossOptions& options) {
  const ConstView& logits = args.logits;
  parallel_for(logits.rows, logits.rows * logits.cols, [&](Index row) {
    const std::int64_t label = label_of(args.labels, row);
    float_at(args.loss, row, 0) = float_at(args.log_sum_exp, 0, row) = 0.0F;
    if (label == options.ignore_index) return;
    numerics::SoftmaxSums sums;
    float target = 0.0F;
    for_each_run(logits.cols, [&](Index col, Index count) {
      alignas(64) float values[kLongestRun];
      load_run(logits, row, col, count, values);
      sums.merge(kernels().softmax_sums(options, values, count));
      if (label >= col && label < col + count) target = values[label - col];
    });
    float_at(args.log_sum_exp, 0, row) = sums.log_sum_exp();
    float_at(args.loss, row, 0) = sums.loss(target, options.label_smoothing, logits.cols);
  });
}

void run_total_loss(const LossTotals& args, const LossOptions& options) {
  double sum = 0.0;
  double count = 0.0;
  for (Index row = 0; row < args.labels.rows; ++row) {
    sum += args.losses != nullptr ? args.losses[row] : 0.0F;
    count += label_of(args.labels, row) != options.ignore_index ? 1.0 : 0.0;
  }
  if (args.count != nullptr) *args.count = static_cast<float>(count);
  if (args.loss != nullptr)
    *args.loss = static_cast<float>(options.reduction == Reduction::Mean ? sum / count : sum);
}

void run_loss_gradient(const LossBackward& args, const float* count, const LossOptions& options) {
  const ConstView& logits = args.logits;
  parallel_for(logits.rows, logits.rows * logits.cols, [&](Index row) {
    const std::int64_t label = label_of(args.labels, row);
    const float dloss = args.dloss.present() ? float_at(args.dloss, row, 0) : 1.0F;
    const float weight = dloss / (count != nullptr ? *count : 1.0F);
    const numerics::RowGradient gradient(float_at(args.log_sum_exp, 0, row), weight, options.label_smoothing,
                                         logits.cols);
    for_each_run(logits.cols, [&](Index col, Index length) {
      alignas(64) float values[kLongestRun];
      if (label == options.ignore_index) {
        std::fill_n(values, length, 0.0F);
      } else {
        load_run(logits, row, col, length, values);
        kernels().logit_grad(options, gradient, label - col, values, length);
      }
      store_run(args.dlogits, row, col, length, values);
    });
  });
}

}  // namespace fuse8::cpu
