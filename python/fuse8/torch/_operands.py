"""FP8 matrices in the layout that the scaled product reads.

The product is `a @ b.T`, so a matrix's columnwise copy is the operand that stands for its transpose.
Both extents are padded with zeros, outside the views that the kernels write.
"""

from typing import TypeAlias

import torch
from torch import Tensor

from fuse8 import _core
from fuse8.torch import _native as native
from fuse8.torch._native import BLOCK_1D, BLOCK_2D, MXFP8, PER_TENSOR, allocator, round_up

# Data, inverse scales and layout: `PER_TENSOR`, `BLOCK_1D`, `BLOCK_2D`, or `MXFP8` with swizzled `uint8`.
Operand: TypeAlias = tuple[Tensor, Tensor, int]


def padded(extent: int, layout: int) -> int:
    return round_up(extent, 16 if layout == PER_TENSOR else 128)


def scales_like(rows: int, depth: int, layout: int) -> tuple[tuple[int, ...], torch.dtype]:
    """The shape and dtype of the inverse scales, for padded extents."""
    if layout == PER_TENSOR:
        return (), torch.float32
    if layout == BLOCK_1D:
        return (depth // 128, rows), torch.float32
    if layout == BLOCK_2D:
        return (rows // 128, round_up(depth // 128, 4)), torch.float32
    return (rows, depth // 32), torch.uint8


class OperandForm:
    """Makes operands of one size. The data of a `second` one comes as `b.T`, as the product takes it."""

    def __init__(
        self, rows: int, depth: int, dtype: torch.dtype, layout: int, device: torch.device, second: bool
    ) -> None:
        all_rows, all_depth = padded(rows, layout), padded(depth, layout)
        shape = (all_depth, all_rows) if second else (all_rows, all_depth)
        self._new_data = allocator(shape, dtype, device, (1, all_depth) if second else None)
        scale_shape, scale_dtype = scales_like(all_rows, all_depth, layout)
        self._new_scales = allocator(scale_shape, scale_dtype, device)
        self._scale_rows, self._scale_cols = scale_shape or (1, 1)
        self._matrix = (native.DTYPES[dtype], rows, depth, all_depth)
        self._layout, self._second, self._is_padded = layout, second, (rows, depth) != (all_rows, all_depth)

    def new(self, scale_inv: Tensor | None) -> tuple[Operand, native.View, native.Scales]:
        """Also returns the parts that a kernel must fill. `scale_inv` is allocated unless it is given."""
        data = self._new_data()
        if scale_inv is None:
            scale_inv = self._new_scales()
        if self._is_padded:
            self._zero_padding(data.t() if self._second else data)
        scales = (scale_inv.data_ptr(), self._scale_rows, self._scale_cols)
        return (data, scale_inv, self._layout), (data.data_ptr(), *self._matrix), scales

    def _zero_padding(self, data: Tensor) -> None:
        _, rows, depth, all_depth = self._matrix
        if rows != data.shape[0]:
            data.view(torch.uint8)[rows:].zero_()
        if depth != all_depth:
            data.view(torch.uint8)[:, depth:].zero_()


def fill_stacked(parts: list[Tensor], output: native.Output, scale_inv: Tensor, call: native.Context) -> None:
    """Casts matrices that lie one below the other, in one launch and one direction."""
    by_row, by_column, kind, scale, amax, row_scales, column_scales, *rule = output
    if kind == MXFP8 or (kind == BLOCK_2D and any(part.shape[0] % 128 for part in parts)):
        # These scales cannot be split at the seams.
        whole = torch.cat(parts)
        _core.quantize((native.VALUES, native.view(whole)), output, None, call)
        return
    outputs, pieces, first = [], [], 0
    for part in parts:
        count = part.shape[0]
        own_row_scales, own_column_scales = (None, None) if first else (row_scales, column_scales)
        if kind == BLOCK_2D and by_row is not None:
            scales = scale_inv[first // 128 : (first + count) // 128]
            own_row_scales = (scales.data_ptr(), count // 128, scales.shape[1])
        elif kind == BLOCK_2D:
            pieces.append(scale_inv.new_empty(scale_inv.shape[0], count // 128))
            own_column_scales = (pieces[-1].data_ptr(), scale_inv.shape[0], count // 128)
        rows = by_row and native.rows_of(by_row, first, count)
        columns = by_column and native.columns_of(by_column, first, count)
        outputs.append((rows, columns, kind, scale, amax, own_row_scales, own_column_scales, *rule))
        first += count
    _core.quantize_many([native.view(part) for part in parts], outputs, call)  # type: ignore[arg-type]
    if pieces:
        # The extension writes dense scales, and these are ranges of columns.
        pieces.append(scale_inv.new_zeros(scale_inv.shape[0], scale_inv.shape[1] - first // 128))
        torch.cat(pieces, dim=1, out=scale_inv)
