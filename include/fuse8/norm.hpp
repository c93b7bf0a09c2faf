// LayerNorm and RMSNorm over the rows of an R x C matrix.
#pragma once

#include <cstddef>
#include <cstdint>

#include "fuse8/context.hpp"
#include "fuse8/export.hpp"
#include "fuse8/output.hpp"
#include "fuse8/source.hpp"
#include "fuse8/view.hpp"

namespace fuse8 {

enum class Norm : std::uint8_t { Layer, Rms };

enum class Backend : std::uint8_t {
  Automatic,    ///< cuDNN for MXFP8 output where it has a plan; otherwise `Native`.
  Native,       ///< fuse8's own kernels, on CUDA or the CPU.
  Cudnn,        ///< cuDNN, or an `UnsupportedError` that says why not.
  PreferCudnn,  ///< cuDNN where it can serve the call; otherwise `Native`.
};

struct NormOptions {
  Norm kind = Norm::Layer;
  float epsilon = 1e-5F;  ///< Forward only.
  GammaMode gamma_mode = GammaMode::Plain;
  Backend backend = Backend::Automatic;
};

struct NormForward {
  ConstView x{};      ///< F32, F16 or BF16.
  ConstView gamma{};  ///< 1 x C, in any of those three.
  ConstView beta{};   ///< Optional, and for LayerNorm only; like `gamma`.
  /// For F16 and BF16 data the amax is that of the rounded values.
  Output z{};
  View mu{};      ///< 1 x R, F32. LayerNorm only.
  View rsigma{};  ///< 1 x R, F32.
  /// Optional, together, and like `x`: `sum` receives x + residual, and those rounded values are
  /// normalized. `sum` may be `x` or `residual`.
  ConstView residual{};
  View sum{};
};

struct NormBackward {
  ConstView dz{};  ///< R x C, in F32, F16 or BF16.
  ConstView x{};   ///< What forward normalized: its `sum`, if it had one.
  ConstView mu{};  ///< LayerNorm only.
  ConstView rsigma{};
  ConstView gamma{};
  ConstView add{};          ///< Optional, R x C: added to `dx` in FP32.
  View dx{};                ///< Like `x`. It may be `dz` or `add`.
  View dgamma{};            ///< 1 x C, in F32, F16 or BF16. Optional.
  View dbeta{};             ///< The same, for LayerNorm only.
  bool accumulate = false;  ///< Add to `dgamma` and `dbeta`, which must then be F32.
};

/// Both need a workspace.
FUSE8_API void norm_forward(const NormForward& args, const NormOptions& options, const Context& context);
FUSE8_API void norm_backward(const NormBackward& args, const NormOptions& options, const Context& context);

/// Checks shapes and dtypes as the call does, but no pointer: they may all be null. The size is never 0.
/// One that was asked for a CUDA device serves the CPU too.
FUSE8_API std::size_t norm_workspace_size(const NormForward& args, const NormOptions& options,
                                          int sm_budget = 0);
FUSE8_API std::size_t norm_workspace_size(const NormBackward& args, const NormOptions& options,
                                          int sm_budget = 0);

/// Which back end would serve the call: `Native` or `Cudnn`. It enqueues nothing and needs no workspace;
/// one that is given counts, since a call that is short of what cuDNN needs falls back to `Native`.
FUSE8_API Backend norm_backend(const NormForward& args, const NormOptions& options,
                               const Context& context = {});
FUSE8_API Backend norm_backend(const NormBackward& args, const NormOptions& options,
                               const Context& context = {});

}  // namespace fuse8
