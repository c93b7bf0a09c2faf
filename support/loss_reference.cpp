#include "support/loss_reference.hpp"

#include <algorithm>
#include <cmath>

namespace fuse8::reference {

LossResults cross_entropy(const Dense& logits, const Dense& labels, const LossOptions& options,
                          const Dense& dloss) {
  const bool reduces = options.reduction != Reduction::None;
  const double cap = options.soft_cap, smoothing = options.label_smoothing;
  const auto counts = [&](Index i) { return labels.at(i, 0) != static_cast<double>(options.ignore_index); };
  const double divisor = options.reduction == Reduction::Mean ? sum(logits.rows, counts) : 1;
  LossResults out{{reduces ? 1 : logits.rows, 1}, {logits.rows, logits.cols}};
  for (Index i = 0; i < logits.rows; ++i) {
    if (!counts(i)) continue;
    const Dense z = tabulate(1, logits.cols, [&](Index, Index j) {
      const double scaled = logits.at(i, j) * options.logit_scale;
      return cap == 0 ? scaled : cap * std::tanh(scaled / cap);
    });
    const double largest = *std::ranges::max_element(z.values);
    const double total =
        largest + std::log(sum(z.cols, [&](Index j) { return std::exp(z.at(0, j) - largest); }));
    for (Index j = 0; j < z.cols; ++j) {
      const bool is_label = static_cast<double>(j) == labels.at(i, 0);
      const double target = smoothing / static_cast<double>(z.cols) + (is_label ? 1 - smoothing : 0);
      if (target != 0) out.loss.at(reduces ? 0 : i, 0) += target * (total - z.at(0, j));
      const double slope = options.logit_scale * (cap == 0 ? 1 : 1 - std::pow(z.at(0, j) / cap, 2));
      out.dlogits.at(i, j) =
          (std::exp(z.at(0, j) - total) - target) * slope * dloss.at(reduces ? 0 : i, 0) / divisor;
    }
  }
  for (double& loss : out.loss.values) loss /= divisor;
  return out;
}

}  // namespace fuse8::reference
