// Cross-entropy over the rows of R x C logits, computed in FP32 with no copy of them.
#pragma once

#include <cstddef>
#include <cstdint>

#include "fuse8/context.hpp"
#include "fuse8/export.hpp"
#include "fuse8/view.hpp"

namespace fuse8 {

/// `Mean` is over the rows that are not ignored. With none it is NaN, and its gradient is 0.
enum class Reduction : std::uint8_t { None, Sum, Mean };

struct LossOptions {
  Reduction reduction = Reduction::Mean;
  std::int64_t ignore_index = -100;  ///< A row with this label has no loss and no gradient.
  float label_smoothing = 0.0F;
  float logit_scale = 1.0F;  ///< Multiplies the logits first.
  float soft_cap = 0.0F;     ///< Unless it is 0, each z then becomes soft_cap * tanh(z / soft_cap).
};

struct LossForward {
  ConstView logits{};  ///< F32, F16 or BF16.
  /// R x 1, I64. The CPU refuses a label that is no column. A GPU gives NaN for its loss and gradient.
  ConstView labels{};
  View loss{};         ///< F32: R x 1 with no reduction, else 1 x 1.
  View log_sum_exp{};  ///< 1 x R, F32, for backward.
};

struct LossBackward {
  ConstView logits{};
  ConstView labels{};
  ConstView log_sum_exp{};
  ConstView dloss{};  ///< Like `loss`.
  View dlogits{};     ///< Like `logits`, which it may be.
};

/// Both need a workspace.
FUSE8_API void cross_entropy_forward(const LossForward& args, const LossOptions& options,
                                     const Context& context);
FUSE8_API void cross_entropy_backward(const LossBackward& args, const LossOptions& options,
                                      const Context& context);

/// For either call.
FUSE8_API std::size_t cross_entropy_workspace_size(std::int64_t rows);

}  // namespace fuse8
