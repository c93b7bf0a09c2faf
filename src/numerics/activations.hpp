// Each activation is a functor with a value and a slope. `visit_activation` is the only list of them.
#pragma once

#include "fuse8/source.hpp"
#include "numerics/scalar.hpp"

namespace fuse8::numerics {

inline constexpr Activation kLastActivation = Activation::ClampedSwish;

inline constexpr float kLog2e = 1.44269504089F;

struct Logistic {
  float value;  // sigmoid(u)
  float slope;  // sigmoid(u) * (1 - sigmoid(u))
};

// Takes t = -u * log2(e). Unlike a tanh approximation, this keeps relative accuracy in both tails.
FUSE8_INLINE Logistic logistic(float t) {
  const float e = fast_exp2(t);
  const float s = fast_reciprocal(1.0F + e);
  // e * s is 1 - s without the cancellation; the bound turns Inf * 0 into 1.
  return {s, at_most(e * s, 1.0F) * s};
}

// x * sigmoid(rate * x): SiLU and QuickGELU.
struct Swish {
  float rate;

  [[nodiscard]] FUSE8_INLINE float value(float x) const { return x * logistic(x * (-kLog2e * rate)).value; }
  [[nodiscard]] FUSE8_INLINE float slope(float x) const {
    const Logistic s = logistic(x * (-kLog2e * rate));
    return mad(x * s.slope, rate, s.value);
  }
};

// The tanh form, as x * sigmoid(x * (kLinear + kCubic * x^2)).
struct Gelu {
  static constexpr float kLinear = 1.59576912F;
  static constexpr float kCubic = 0.07135482F;

  [[nodiscard]] static FUSE8_INLINE Logistic gate(float x) {
    return logistic(x * mad(-kLog2e * kCubic, x * x, -kLog2e * kLinear));
  }
  [[nodiscard]] static FUSE8_INLINE float value(float x) { return x * gate(x).value; }
  [[nodiscard]] static FUSE8_INLINE float slope(float x) {
    const Logistic s = gate(x);
    // Past 100 the sigmoid has long saturated, and an infinite square would give 0 * Inf.
    return mad(x * s.slope, mad(3.0F * kCubic, at_most(x * x, 1e4F), kLinear), s.value);
  }
};

// x * CDF(x). The tail beyond |x| is exp(-x^2 / 2) times a polynomial in 1 / (1 + 0.3 |x|), fitted to a
// relative error of 1.2e-7.
struct ExactGelu {
  [[nodiscard]] static FUSE8_INLINE float bell(float x) { return fast_exp2(x * x * (-0.5F * kLog2e)); }
  [[nodiscard]] static FUSE8_INLINE float cdf(float x) {
    const float t = fast_reciprocal(mad(0.3F, max_magnitude(0.0F, x), 1.0F));
    float p = mad(0.036090598F, t, -0.15894115F);
    p = mad(p, t, 0.20935933F);
    p = mad(p, t, -0.056462176F);
    p = mad(p, t, 0.13003911F);
    p = mad(p, t, 0.099463060F);
    p = mad(p, t, 0.12082664F);
    const float tail = mad(p, t, 0.11962452F) * t * bell(x);
    return x > 0.0F ? 1.0F - tail : tail;
  }
  [[nodiscard]] static FUSE8_INLINE float value(float x) { return x * cdf(x); }
  [[nodiscard]] static FUSE8_INLINE float slope(float x) { return mad(x * bell(x), 0.39894228F, cdf(x)); }
};

// The comparisons keep NaN. Alone among the activations, it also changes the factor of its gated form.
struct ClampedSwish {
  static constexpr float kLimit = 7.0F;

  [[nodiscard]] static FUSE8_INLINE float value(float x) {
    return Swish{1.702F}.value(x > kLimit ? kLimit : x);
  }
  [[nodiscard]] static FUSE8_INLINE float slope(float x) {
    const float unclamped = Swish{1.702F}.slope(x);
    return x > kLimit ? 0.0F : unclamped;
  }
  [[nodiscard]] static FUSE8_INLINE float factor(float b) {
    return (b > kLimit ? kLimit : b < -kLimit ? -kLimit : b) + 1.0F;
  }
  [[nodiscard]] static FUSE8_INLINE float factor_slope(float b) {
    return max_magnitude(0.0F, b) > kLimit ? 0.0F : 1.0F;
  }
};

struct Relu {
  bool keeps_nan;

  [[nodiscard]] FUSE8_INLINE bool passes(float x) const { return (x > 0.0F) | (keeps_nan & (x != x)); }
  [[nodiscard]] FUSE8_INLINE float value(float x) const { return passes(x) ? x : 0.0F; }
  [[nodiscard]] FUSE8_INLINE float slope(float x) const { return passes(x) ? 1.0F : 0.0F; }
};

struct SquaredRelu {
  Relu relu;

  [[nodiscard]] FUSE8_INLINE float value(float x) const { return relu.value(x) * relu.value(x); }
  [[nodiscard]] FUSE8_INLINE float slope(float x) const { return 2.0F * relu.value(x); }
};

struct Sigmoid {
  [[nodiscard]] static FUSE8_INLINE float value(float x) { return logistic(-kLog2e * x).value; }
  [[nodiscard]] static FUSE8_INLINE float slope(float x) { return logistic(-kLog2e * x).slope; }
};

// The public ReLUs turn NaN into 0, as TransformerEngine's do. A chain's keep it, as PyTorch's do, and have a
// mark that the public operations refuse.
inline constexpr unsigned kKeepsNan = 0x80;
constexpr Activation keeping_nan(Activation f) {
  return static_cast<Activation>(static_cast<unsigned>(f) | kKeepsNan);
}

constexpr Activation unmarked(Activation f) {
  return static_cast<Activation>(static_cast<unsigned>(f) & ~kKeepsNan);
}

// A GPU kernel holds one set, since the code of all would cost it up to 0.1 in spills and instruction misses.
enum class ActivationSet : std::uint8_t { Basic, Extended, All };

constexpr ActivationSet set_of(Activation marked) {
  return unmarked(marked) >= Activation::ExactGelu ? ActivationSet::Extended : ActivationSet::Basic;
}

template <ActivationSet kSet = ActivationSet::All>
constexpr bool clamps_factor(Activation marked) {
  return kSet != ActivationSet::Basic && unmarked(marked) == Activation::ClampedSwish;
}

// Calls `body` with the activation's functor.
template <ActivationSet kSet = ActivationSet::All, class Body>
FUSE8_INLINE void visit_activation(Activation marked, Body&& body) {
  const Activation f = unmarked(marked);
  if constexpr (kSet == ActivationSet::All) {
    set_of(f) == ActivationSet::Basic ? visit_activation<ActivationSet::Basic>(marked, body)
                                      : visit_activation<ActivationSet::Extended>(marked, body);
  } else if constexpr (kSet == ActivationSet::Extended) {
    f == Activation::ExactGelu ? body(ExactGelu{}) : body(ClampedSwish{});
  } else if (f == Activation::Silu || f == Activation::QuickGelu) {
    body(Swish{f == Activation::Silu ? 1.0F : 1.702F});
  } else if (f == Activation::Gelu) {
    body(Gelu{});
  } else if (f == Activation::Relu) {
    body(Relu{f != marked});
  } else if (f == Activation::SquaredRelu) {
    body(SquaredRelu{{f != marked}});
  } else {
    body(Sigmoid{});
  }
}

}  // namespace fuse8::numerics
