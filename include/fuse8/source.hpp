// The values that `quantize` can store. They are computed in FP32 and never written in between.
// The matrices of one source share a shape and a dtype: F32, F16 or BF16, except in `Dequantized`.
#pragma once

#include <cstdint>
#include <variant>

#include "fuse8/heads.hpp"
#include "fuse8/output.hpp"
#include "fuse8/view.hpp"

namespace fuse8 {

enum class Activation : std::uint8_t {
  Gelu,         ///< The tanh form.
  QuickGelu,    ///< x * sigmoid(1.702 x)
  Silu,         ///< x * sigmoid(x); gated, it is SwiGLU.
  Relu,         ///< NaN gives 0.
  SquaredRelu,  ///< NaN gives 0.
  Sigmoid,      ///< Gated, it is GLU.
  ExactGelu,    ///< x times the normal distribution's CDF.
  /// `QuickGelu` of min(x, 7). Gated, it multiplies by clamp(b, -7, 7) + 1: the SwiGLU of gpt-oss.
  ClampedSwish,
};

/// What a norm multiplies by.
enum class GammaMode : std::uint8_t {
  Plain,                ///< gamma
  ZeroCentered,         ///< gamma + 1, in FP32
  ZeroCenteredRounded,  ///< gamma + 1, rounded to gamma's dtype
};

/// x
struct Values {
  ConstView x{};
};

/// f(x)
struct Activated {
  Activation f = Activation::Gelu;
  ConstView x{};
};

/// grad * f'(x)
struct ActivationGrad {
  Activation f = Activation::Gelu;
  ConstView grad{};
  ConstView x{};
};

/// f(a) * b. The halves may be separate tensors, or `columns` of one.
struct Gated {
  Activation f = Activation::Silu;
  ConstView a{};
  ConstView b{};
};

/// The gradient of `Gated`. R x H inputs give R x 2H values: f'(a) * grad * b, then f(a) * grad.
struct GatedGrad {
  Activation f = Activation::Silu;
  ConstView grad{};
  ConstView a{};
  ConstView b{};
};

/// (x - mu) * rsigma * gamma + beta, from the statistics that `norm_forward` stored, with the same bits as
/// its output. `beta` is optional, and RMSNorm has no `mu`. The vectors are as in `NormForward`.
struct Normalized {
  ConstView x{};
  ConstView gamma{};
  ConstView beta{};
  ConstView mu{};
  ConstView rsigma{};
  GammaMode gamma_mode = GammaMode::Plain;
};

/// FP8 data times its inverse scales, in the shape in which `data` is stored: transposed columnwise data
/// gives the transposed matrix. With one scale for the tensor, a null `scale_inv` means 1.
struct Dequantized {
  ConstView data{};
  Scaling scaling = Scaling::PerTensor;
  ConstScales scale_inv{};
  Direction direction = Direction::Rowwise;  ///< Matters for MXFP8 alone, which does not transpose.
  bool swizzled = false;
};

/// The gradient of `rotary_forward`'s packed input, from those of q, k and v. Without a rotation it only
/// packs.
struct RotaryGrad {
  Heads heads{};
  Rotation rotation{};
  ConstView dq{};
  ConstView dk{};
  ConstView dv{};
};

using Source =
    std::variant<Values, Activated, ActivationGrad, Gated, GatedGrad, Normalized, Dequantized, RotaryGrad>;

}  // namespace fuse8
