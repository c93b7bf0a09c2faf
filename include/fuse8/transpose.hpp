// Operations that move elements and keep their bits.
#pragma once

#include <cstddef>
#include <cstdint>

#include "fuse8/context.hpp"
#include "fuse8/export.hpp"
#include "fuse8/output.hpp"
#include "fuse8/view.hpp"

namespace fuse8 {

/// out[j][i] = x[i][j], for any one dtype.
FUSE8_API void transpose(const ConstView& x, const View& out, const Context& context = {});

/// Transposes FP8 `x`, and sums each column of x * scale_inv into `dbias`. A null `scale_inv` means 1.
/// It needs a workspace.
FUSE8_API void transpose_dbias(const ConstView& x, const float* scale_inv, const View& out,
                               const ColumnSums& dbias, const Context& context);

/// Checks shapes and dtypes as the call does, but no pointer: they may all be null.
FUSE8_API std::size_t transpose_dbias_workspace_size(const ConstView& x, const View& out,
                                                     const ColumnSums& dbias);

/// Turns [first, second, cols] into [second, first, cols]. Both views have first * second rows.
FUSE8_API void swap_first_dims(const ConstView& x, std::int64_t first, std::int64_t second, const View& out,
                               const Context& context = {});

}  // namespace fuse8
