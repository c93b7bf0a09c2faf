"""FP8 matrices in the layout that the scaled product reads.

The product is `a @ b.T`, so a matrix's columnwise copy is the operand that stands for its transpose.
Both extents are padded with zeros, outside the views that the kernels write.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from fuse8 import _core
from fuse8.torch import _native as native
from fuse8.torch._native import BLOCK_1D, BLOCK_2D, MXFP8, PER_TENSOR, corner, round_up


class Operand(NamedTuple):
    """`layout` is `PER_TENSOR`, `BLOCK_1D`, `BLOCK_2D`, or `MXFP8` with swizzled scales as `uint8`."""

    data: Tensor
    scale_inv: Tensor
    layout: int


def padded(extent: int, layout: int) -> int:
    return round_up(extent, 16 if layout == PER_TENSOR else 128)


def empty_operand(
    rows: int, depth: int, dtype: torch.dtype, layout: int, device: torch.device, shared: Tensor | None = None
) -> Operand:
    """`shared` is the other direction's scale, where one serves both."""
    rows, depth = padded(rows, layout), padded(depth, layout)
    data = torch.empty(rows, depth, dtype=dtype, device=device)
    if layout == PER_TENSOR:
        # An allocation of its own, since cuBLASLt wants scales aligned to 16 bytes.
        scale_inv = torch.empty((), dtype=torch.float32, device=device) if shared is None else shared
    elif layout == BLOCK_1D:
        scale_inv = torch.empty(depth // 128, rows, dtype=torch.float32, device=device)
    elif layout == BLOCK_2D:
        scale_inv = torch.empty(rows // 128, round_up(depth // 128, 4), dtype=torch.float32, device=device)
    else:
        scale_inv = torch.empty(rows, depth // 32, dtype=torch.uint8, device=device)
    return Operand(data, scale_inv, layout)


def scales_of(operand: Operand) -> native.Scales:
    scale_inv = operand.scale_inv
    if operand.layout == PER_TENSOR:
        return scale_inv.data_ptr(), 1, 1
    rows, cols = scale_inv.shape
    return scale_inv.data_ptr(), rows, cols


def _zero_padding(data: Tensor, rows: int, cols: int) -> native.View:
    """Returns the part that is left."""
    all_rows, all_cols = data.shape
    if rows != all_rows:
        data.view(torch.uint8)[rows:].zero_()
    if cols != all_cols:
        data.view(torch.uint8)[:, cols:].zero_()
    return data.data_ptr(), native.DTYPES[data.dtype], rows, cols, all_cols


class Scaling(NamedTuple):
    """How a kernel finds the scales: a value of `fuse8::Scaling`, and the addresses that it needs."""

    kind: int
    scale: int = 0
    amax: int = 0
    power_of_two: bool = False


class Target:
    """Operands for a matrix in either direction or both. A kernel fills `output`; then call `finish`."""

    __slots__ = ("_untransposed", "columnwise", "output", "rowwise")
    rowwise: Operand
    columnwise: Operand

    def __init__(
        self,
        rows: int,
        cols: int,
        dtype: torch.dtype,
        scaling: Scaling,
        device: torch.device,
        rowwise: bool,
        columnwise: bool,
    ) -> None:
        kind, scale, amax, power_of_two = scaling
        layout = kind if kind >= BLOCK_1D else PER_TENSOR
        by_row = by_column = row_scales = column_scales = shared = self._untransposed = None
        if rowwise:
            self.rowwise = operand = empty_operand(rows, cols, dtype, layout, device)
            by_row, row_scales = _zero_padding(operand.data, rows, cols), scales_of(operand)
            shared = operand.scale_inv
        if columnwise:
            self.columnwise = operand = empty_operand(cols, rows, dtype, layout, device, shared)
            by_column, column_scales = _zero_padding(operand.data, cols, rows), scales_of(operand)
            if layout == MXFP8:
                # MXFP8's columnwise data comes untransposed. Its swizzled scales already suit the transpose.
                self._untransposed = torch.empty(rows, cols, dtype=dtype, device=device)
                by_column = native.view(self._untransposed)
                column_scales = (column_scales[0], column_scales[2], column_scales[1])
        self.output: native.Output = (
            by_row,
            by_column,
            kind,
            scale,
            amax,
            row_scales,
            column_scales,
            power_of_two,
            0.0,
            layout == MXFP8,
        )

    def finish(self, call: native.Context) -> None:
        if self._untransposed is not None:
            rows, cols = self._untransposed.shape
            _core.transpose(native.view(self._untransposed), corner(self.columnwise.data, cols, rows), call)
            self._untransposed = None

    def fill_stacked(self, parts: list[Tensor], call: native.Context) -> None:
        """Casts matrices that lie one below the other, in one launch and one direction."""
        by_row, by_column, kind, scale, amax, row_scales, column_scales, *rule = self.output
        if kind == MXFP8 or (kind == BLOCK_2D and any(part.shape[0] % 128 for part in parts)):
            # These scales cannot be split at the seams.
            whole = torch.cat(parts)
            _core.quantize((native.VALUES, native.view(whole)), self.output, None, call)
            return
        outputs, pieces, first = [], [], 0
        for part in parts:
            count = part.shape[0]
            own_row_scales, own_column_scales = (None, None) if first else (row_scales, column_scales)
            if kind == BLOCK_2D and by_row is not None:
                scales = self.rowwise.scale_inv[first // 128 : (first + count) // 128]
                own_row_scales = (scales.data_ptr(), count // 128, scales.shape[1])
            elif kind == BLOCK_2D:
                scales = self.columnwise.scale_inv
                pieces.append(scales.new_empty(scales.shape[0], count // 128))
                own_column_scales = (pieces[-1].data_ptr(), scales.shape[0], count // 128)
            rows = by_row and native.rows_of(by_row, first, count)
            columns = by_column and native.columns_of(by_column, first, count)
            outputs.append((rows, columns, kind, scale, amax, own_row_scales, own_column_scales, *rule))
            first += count
        _core.quantize_many([native.view(part) for part in parts], outputs, call)  # type: ignore[arg-type]
        if pieces:
            # The extension writes dense scales, and these are ranges of columns.
            scales = self.columnwise.scale_inv
            pieces.append(scales.new_zeros(scales.shape[0], scales.shape[1] - first // 128))
            torch.cat(pieces, dim=1, out=scales)
