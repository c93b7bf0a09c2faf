// The per-element and per-row formulas of cross-entropy.
#pragma once

#include <cmath>

#include "fuse8/loss.hpp"
#include "numerics/activations.hpp"

namespace fuse8::numerics {

// What the softmax sees of a logit, and the slope of that.
template <bool kCapped>
class Logit {
 public:
  FUSE8_INLINE explicit Logit(const LossOptions& options)
      : scale_(options.logit_scale),
        cap_(options.soft_cap),
        rate_(kCapped ? -2.0F * kLog2e * scale_ / cap_ : 0.0F) {}

  // tanh(u) is 2 sigmoid(2u) - 1.
  [[nodiscard]] FUSE8_INLINE float value(float x) const {
    return kCapped ? mad(2.0F * cap_, logistic(x * rate_).value, -cap_) : x * scale_;
  }
  [[nodiscard]] FUSE8_INLINE float slope(float x) const {
    return kCapped ? 4.0F * scale_ * logistic(x * rate_).slope : scale_;
  }

 private:
  float scale_;
  float cap_;
  float rate_;
};

template <class Body>
FUSE8_INLINE void visit_logit(const LossOptions& options, Body&& body) {
  options.soft_cap != 0.0F ? body(Logit<true>(options)) : body(Logit<false>(options));
}

FUSE8_INLINE float exp_of(float z, float shift) { return fast_exp2((z - shift) * kLog2e); }

// Sums over part of a row. The largest value starts finite, so that logits of -Inf count for nothing.
struct SoftmaxSums {
  float largest = -kFloatMax;
  float exps = 0.0F;  // Of exp(z - largest).
  float plain = 0.0F;

  FUSE8_INLINE void raise(float bound) {
    const float raised = at_least(bound, largest);
    exps *= exp_of(largest, raised);
    largest = raised;
  }
  FUSE8_INLINE void merge(SoftmaxSums other) {
    raise(other.largest);
    other.raise(largest);
    exps += other.exps;
    plain += other.plain;
  }
  [[nodiscard]] FUSE8_INLINE float log_sum_exp() const { return largest + logf(exps); }

  [[nodiscard]] FUSE8_INLINE float loss(float target, float smoothing, std::int64_t classes) const {
    const float hard = (largest - target) + logf(exps);
    if (smoothing == 0.0F) return hard;
    return mad(1.0F - smoothing, hard, smoothing * (log_sum_exp() - plain / static_cast<float>(classes)));
  }
};

// One row's gradient. `weight` is the gradient of that row's loss.
struct RowGradient {
  float log_sum_exp;
  float weight;
  float spread;  // The smoothed target's share for every class,
  float peak;    // and for the label's.

  FUSE8_INLINE RowGradient(float row_log_sum_exp, float row_weight, float smoothing, std::int64_t classes)
      : log_sum_exp(row_log_sum_exp),
        weight(row_weight),
        spread(smoothing / static_cast<float>(classes)),
        peak(spread + (1.0F - smoothing)) {}

  template <class AnyLogit>
  [[nodiscard]] FUSE8_INLINE float at(const AnyLogit& logit, float x, bool is_label) const {
    return (exp_of(logit.value(x), log_sum_exp) - (is_label ? peak : spread)) * (weight * logit.slope(x));
  }
};

}  // namespace fuse8::numerics
