// Rotary embedding on a packed QKV projection. Its backward pass is the source `RotaryGrad`.
#pragma once

#include <cstddef>
#include <cstdint>

#include "fuse8/context.hpp"
#include "fuse8/export.hpp"
#include "fuse8/heads.hpp"
#include "fuse8/source.hpp"

namespace fuse8 {

/// What one RMSNorm of q or k covers. With `AllHeads`, q, k and v may each be up to 8192 wide, where a head
/// counts as a power of two from 16 on.
enum class NormSpan : std::uint8_t { None, Head, AllHeads };

/// RMSNorms of q and of k, before they turn.
struct QkNorm {
  NormSpan span = NormSpan::None;
  float epsilon = 1e-6F;
  GammaMode gamma_mode = GammaMode::Plain;
  /// One row each, as wide as the span. They share a dtype: F32, F16 or BF16.
  ConstView q_gamma{};
  ConstView k_gamma{};
};

struct RotaryForward {
  Heads heads{};
  Rotation rotation{};
  QkNorm norm{};
  ConstView x{};  ///< The packed rows, in F32, F16 or BF16.
  /// In the dtype of `x`. With one group, each may be its own columns of `x`. `v` is an optional copy.
  View q{};
  View k{};
  View v{};
};

/// Back through the rotation and the norms. `RotaryGrad` with no rotation then packs the results with dv.
struct QkNormBackward {
  Heads heads{};
  Rotation rotation{};
  QkNorm norm{};
  ConstView x{};  ///< As forward found it. The other matrices share its dtype.
  ConstView dq{};
  ConstView dk{};
  /// The gradients of the norms' inputs. They may be `dq` and `dk`.
  View dq_in{};
  View dk_in{};
  /// Optional, in F32, F16 or BF16.
  View dq_gamma{};
  View dk_gamma{};
};

/// It needs no workspace.
FUSE8_API void rotary_forward(const RotaryForward& args, const Context& context = {});

/// It needs a workspace.
FUSE8_API void qk_norm_backward(const QkNormBackward& args, const Context& context);

/// Checks shapes and dtypes as the call does, but no pointer: they may all be null.
FUSE8_API std::size_t qk_norm_workspace_size(const QkNormBackward& args);

}  // namespace fuse8
