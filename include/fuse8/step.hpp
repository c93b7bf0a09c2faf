// The steps of a chain. Each takes the tokens x width matrix that the one before it gave.
#pragma once

#include <cstdint>
#include <variant>
#include <vector>

#include "fuse8/norm.hpp"
#include "fuse8/source.hpp"

namespace fuse8 {
namespace step {

/// Inputs: the residual if there is one, gamma, and beta if there is one.
struct Norm {
  fuse8::Norm kind = fuse8::Norm::Layer;
  float epsilon = 1e-5F;
  bool bias = false;  ///< LayerNorm only.
  GammaMode gamma_mode = GammaMode::Plain;
  bool residual = false;  ///< Normalize the sum with a second matrix, which is also an output of the chain.
};

/// FP8 GEMMs. Several weights share the input, one scale and one GEMM, and their outputs lie side by side.
/// Inputs: the weights, then a bias for each if there are any.
struct Linear {
  std::vector<std::int64_t> outputs;  ///< The features of each weight.
  bool bias = false;
  bool transposed = false;  ///< The weight is inputs x outputs, as in GPT-2. For one weight only.
};

/// Unlike the operations' ReLUs, these keep NaN.
struct Activation {
  fuse8::Activation f = fuse8::Activation::Gelu;
  bool gated = false;  ///< f of each row's first half, times its second.
};

/// Input: the matrix to add, unless `skip` is set.
struct Add {
  bool skip = false;  ///< Add the chain's own input.
};

}  // namespace step

using Step = std::variant<step::Norm, step::Linear, step::Activation, step::Add>;

}  // namespace fuse8
