// Where an operation's values go, and how they are scaled. docs/recipes.md has the exact rules.
#pragma once

#include <cstdint>
#include <type_traits>

#include "fuse8/export.hpp"
#include "fuse8/view.hpp"

namespace fuse8 {

/// Every scaling but `PerTensor` needs FP8 data.
enum class Scaling : std::uint8_t {
  PerTensor,  ///< Multiply by `*scale` (delayed scaling). F32, F16 and BF16 data is stored unscaled.
  Current,    ///< Overwrite `*amax` in a read-only pass, then go on as `FromAmax`.
  FromAmax,   ///< One scale for the tensor, derived from `*amax`, which is only read.
  Block1D,    ///< One F32 scale for each 128 elements of a row, or of a column.
  Block2D,    ///< One F32 scale for each 128 x 128 block.
  MXFP8,      ///< One E8M0 scale for each 32 elements of a row, or of a column.
  MXFP8_2D,   ///< One E8M0 scale for each 32 x 32 block, repeated in the layouts of `MXFP8`.
};

enum class Direction : std::uint8_t { Rowwise, Columnwise };

/// How a scale follows from an amax under `Current`, `FromAmax`, `Block1D` and `Block2D`.
struct ScaleRule {
  bool power_of_two = false;  ///< Round the scale down to a power of two.
  float amax_epsilon = 0.0F;  ///< A floor on the amax.
};

/// A dense matrix of inverse scales: E8M0 bytes for MXFP8, floats otherwise. `{pointer}` is a single scale.
template <class Void>
struct BasicScales {
  Void* data = nullptr;
  std::int64_t rows = 1;
  std::int64_t cols = 1;

  /// Writable scales convert to read-only ones. A constructor would rule out designated initialisers.
  template <class Other, class = std::enable_if_t<std::is_convertible_v<Void*, Other*>>>
  constexpr operator BasicScales<Other>() const {  // NOLINT(google-explicit-constructor)
    return {data, rows, cols};
  }
};

using Scales = BasicScales<void>;
using ConstScales = BasicScales<const void>;

struct ScaleShape {
  std::int64_t rows = 0;
  std::int64_t cols = 0;
  std::int64_t bytes = 0;
};

/// The scales, padding included, that one direction of a `rows` x `cols` matrix needs. Pass the matrix's own
/// extents for both directions.
FUSE8_API ScaleShape scale_shape(Scaling scaling, Direction direction, std::int64_t rows, std::int64_t cols);

/// The destination of an R x C matrix of values. Either direction may be left out; both share one dtype.
/// With neither, a `PerTensor` output only accumulates its amax.
struct Output {
  View rowwise{};     ///< R x C.
  View columnwise{};  ///< C x R, the transpose. For MXFP8 it is R x C, scaled along the columns.
  Scaling scaling = Scaling::PerTensor;
  const float* scale = nullptr;  ///< `PerTensor` only. Null means 1.
  /// Becomes max(*amax, largest unscaled magnitude), skipping NaN. Optional, except that `Current` and
  /// `FromAmax` need it and treat it as they say.
  float* amax = nullptr;
  /// Written by the call, with zeros in the padding. A block scaling needs one for each direction that is
  /// present. With one scale for the tensor both are optional, and may be the same.
  Scales rowwise_scale_inv{};
  Scales columnwise_scale_inv{};
  ScaleRule rule{};
  bool swizzled = false;  ///< MXFP8 only: lay the scales out as cuBLASLt reads them.
};

/// The sum of each column, taken in FP32 before any scaling or rounding: a bias gradient.
struct ColumnSums {
  View out{};               ///< 1 x C, in F32, F16 or BF16.
  bool accumulate = false;  ///< Add to `out`, which must then be F32.
};

}  // namespace fuse8
