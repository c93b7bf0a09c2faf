// Cross-entropy on runs of FP32 logits.
#pragma once

#include "cpu/kernels.hpp"

namespace fuse8::cpu::FUSE8_ISA {

inline numerics::SoftmaxSums softmax_sums(const LossOptions& options, float* logits, Index count) {
  numerics::visit_logit(options, [=](const auto logit) {
    for (Index j = 0; j < count; ++j) logits[j] = logit.value(logits[j]);
  });
  float largest = -numerics::kFloatMax;
  for (Index j = 0; j < count; ++j) largest = numerics::at_least(logits[j], largest);
  float exps = 0.0F;
  float plain = 0.0F;
#pragma omp simd reduction(+ : exps, plain) simdlen(8)
  for (Index j = 0; j < count; ++j) {
    exps += numerics::exp_of(logits[j], largest);
    plain += logits[j];
  }
  return {largest, exps, plain};
}

inline void logit_grad(const LossOptions& options, const numerics::RowGradient& row, Index label,
                       float* logits, Index count) {
  const bool has_label = label >= 0 && label < count;
  const float target = has_label ? logits[label] : 0.0F;
  numerics::visit_logit(options, [=](const auto logit) {
    for (Index j = 0; j < count; ++j) logits[j] = row.at(logit, logits[j], false);
    if (has_label) logits[label] = row.at(logit, target, true);
  });
}

}  // namespace fuse8::cpu::FUSE8_ISA
