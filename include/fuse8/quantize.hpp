// Casts, cast-transposes, activations and their gradients: any source into any output, in one pass.
#pragma once

#include <cstddef>
#include <span>

#include "fuse8/context.hpp"
#include "fuse8/export.hpp"
#include "fuse8/output.hpp"
#include "fuse8/source.hpp"

namespace fuse8 {

/// Stores the source's values in `out`. It needs no workspace.
FUSE8_API void quantize(const Source& source, const Output& out, const Context& context = {});

/// The same, and sums each column into `dbias`. It needs a workspace.
FUSE8_API void quantize_dbias(const Source& source, const Output& out, const ColumnSums& dbias,
                              const Context& context);

/// Checks shapes and dtypes as the call does, but no pointer: they may all be null.
FUSE8_API std::size_t quantize_dbias_workspace_size(const Source& source, const Output& out,
                                                    const ColumnSums& dbias);

/// `quantize(Values{inputs[k]}, outputs[k])` for every k, in one launch for each 256 tensors. The inputs
/// share a dtype. The outputs share a dtype, a scaling, a rule and `swizzled`. It needs no workspace.
/// Tensors may share an amax, but no other memory that one of them writes.
FUSE8_API void quantize_many(std::span<const ConstView> inputs, std::span<const Output> outputs,
                             const Context& context = {});

/// Undoes `quantize`: the R x C values of FP8 `stored`, from its rowwise data if it has any and otherwise
/// from its columnwise data, into `out` (F32, F16 or BF16). `stored` is only read. With one scale for the
/// tensor, either direction's scale_inv serves; only `PerTensor` data with a null `scale` may have neither.
FUSE8_API void dequantize(const Output& stored, const View& out, const Context& context = {});

}  // namespace fuse8
