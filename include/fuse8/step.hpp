// The steps of a chain. Each takes the tokens x width matrix that the one before it gave.
#pragma once

#include <cstdint>
#include <variant>
#include <vector>

#include "fuse8/loss.hpp"
#include "fuse8/norm.hpp"
#include "fuse8/rotary.hpp"
#include "fuse8/routing.hpp"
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

/// A low-rank adapter (LoRA). It adds `scale` x A^T B^T to a weight's outputs, with GEMMs in the chain's
/// dtype.
struct Adapter {
  std::int64_t rank = 0;  ///< 0 for a weight that has none.
  float scale = 1.0F;
  /// The caller applies A, as after a dropout. In A's place the step takes that result, tokens x rank.
  bool projected = false;
};

/// FP8 GEMMs. Several weights share the input, one scale and one GEMM, and their outputs lie side by side.
/// Inputs: the weights; a bias for each, if there are any; the inverse scales of each, if they are stored;
/// and each adapter's A (rank x inputs) and B (outputs x rank).
struct Linear {
  std::vector<std::int64_t> outputs;  ///< The features of each weight.
  bool bias = false;
  bool transposed = false;  ///< The weight is inputs x outputs, as in GPT-2. For one weight only.
  float scale = 1.0F;       ///< Multiplies the result, bias and adapters included.
  /// The weights are constants in the recipe's format, which must be Block2D. Their scales are F32 matrices
  /// with an entry for each block, and no padding.
  bool stored = false;
  std::vector<Adapter> adapters{};  ///< One for each weight, or none.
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

/// A last step. It parts a packed projection into q, the result, and k and v, two more outputs. If those
/// three are the columns of one matrix, with one group and no norm to differentiate, nothing is copied.
/// Inputs: cos and sin unless `width` is 0, which have no gradient; then the gammas of q and k, with a norm.
struct Rotate {
  Heads heads{};
  int width = 0;
  Pairing pairing = Pairing::Halves;
  bool angle_per_element = false;  ///< The tables have `width` columns, and not one for each pair.
  NormSpan norm = NormSpan::None;
  float epsilon = 1e-6F;
  GammaMode gamma_mode = GammaMode::Plain;
};

/// A last step: cross-entropy, in F32. Input: the labels.
struct Loss {
  LossOptions options{};
};

/// A last step: a linear layer in the chain's dtype, and `Loss` on its result. It takes the tokens in chunks,
/// so the logits never exist whole. Inputs: the weight, the bias if there is one, and the labels.
struct LinearLoss {
  std::int64_t classes = 0;
  bool bias = false;
  LossOptions options{};
};

/// What the steps of a mixture of experts share. Their weights are stacks, with a matrix for each expert, and
/// their biases have a row for each. Their first input is the tokens x top_k indices, as in `route`.
struct Mixture {
  int experts = 1;
  int top_k = 1;
  bool bias = false;
  bool transposed = false;  ///< Each expert's weight is inputs x outputs, as in gpt-oss.
};

/// An MLP for each expert, and for each token the weighted sum of those that it chose. It counts as two
/// linear steps. Inputs: the indices, the router's weights, the first weight and its bias, the second and its
/// bias.
struct Experts {
  Mixture mixture{};
  std::int64_t ffn = 0;  ///< The features that the activation gives.
  fuse8::Activation f = fuse8::Activation::Silu;
  Gate gate = Gate::Halves;
  /// As in `Linear`. Each layer's last input is then the stack of its experts' inverse scales.
  bool stored = false;
};

/// One of the two layers of `Experts`, for an activation of the caller's own. Between them, a token's row has
/// a part for each choice. Inputs: the indices, the router's weights if it `combines`, the weight and its
/// bias.
struct ExpertLinear {
  Mixture mixture{};
  std::int64_t outputs = 0;  ///< The features of one expert.
  bool combines = false;     ///< It is the second layer, which ends with the weighted sum.
  bool stored = false;       ///< As in `Experts`.
};

}  // namespace step

using Step = std::variant<step::Norm, step::Linear, step::Activation, step::Add, step::Rotate, step::Loss,
                          step::LinearLoss, step::Experts, step::ExpertLinear>;

}  // namespace fuse8
