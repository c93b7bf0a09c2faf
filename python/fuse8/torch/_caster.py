"""One of a linear layer's casts under its recipe, and the memory that the casts of one pass share."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from fuse8 import _core
from fuse8.torch import _native as native
from fuse8.torch._delayed import GRAD, INPUT, WEIGHT, History
from fuse8.torch._native import BLOCK_1D, BLOCK_2D, CURRENT, FROM_AMAX, MXFP8, PER_TENSOR, allocator
from fuse8.torch._operands import OperandForm
from fuse8.torch._plan import Plan

# Of inputs and gradients.
LAYOUTS = {"current": PER_TENSOR, "delayed": PER_TENSOR, "block": BLOCK_1D, "mxfp8": MXFP8}

# The scratch memory starts with an amax, and its workspace keeps an allocation's alignment.
WORKSPACE_OFFSET = 512


class Scratch:
    """Lives for one forward or backward pass. Its kernels are on one stream, so they can take turns.

    Attributes:
        amaxes: The address of two floats for each stage, in which current scaling keeps the input's and the
            weights' amax so that the backward pass can cast them again in one pass.
        spare_amax: The address for an amax that is not kept.
        scales: An inverse scale for each side of a product, for operands that are used up before the next
            cast for that side. Each is an allocation, since cuBLASLt wants them aligned to 16 bytes.
    """

    __slots__ = ("_memory", "amaxes", "call", "scales", "spare_amax")

    def __init__(self, device: torch.device, memory: Tensor | None, size: int, amaxes: Tensor | None) -> None:
        self._memory = memory
        self.spare_amax = address = 0 if memory is None else memory.data_ptr()
        self.call = native.context(device, address and address + WORKSPACE_OFFSET, size)
        self.amaxes = 0 if amaxes is None else amaxes.data_ptr()
        self.scales: list[Tensor | None] = [None, None]


class Caster:
    """Casts a `rows` x `cols` tensor of a stage in either direction or both.

    `again` is for a tensor that the forward pass has cast.
    """

    def __init__(
        self,
        plan: Plan,
        stage: int,
        role: int,
        extents: tuple[int, int],
        device: torch.device,
        rowwise: bool,
        columnwise: bool,
        again: bool = False,
    ) -> None:
        rows, cols = extents
        layout = BLOCK_2D if plan.scaling == "block" and role == WEIGHT else LAYOUTS[plan.scaling]
        dtype = plan.grad_dtype if role == GRAD else native.E4M3
        # What autograd saves stays contiguous, since a hook for saved tensors may not keep its strides.
        saved, reused = role == INPUT and columnwise and not again, role == WEIGHT and plan.reuse
        second = role == WEIGHT or (role == (GRAD if plan.transposed else INPUT) and not saved)
        self._rowwise = OperandForm(rows, cols, dtype, layout, device, role == WEIGHT) if rowwise else None
        self._columnwise = OperandForm(cols, rows, dtype, layout, device, second) if columnwise else None
        self._side = None if layout != PER_TENSOR or saved or reused else int(role == WEIGHT or again)
        self._kind = layout
        self._amax_offset = None
        if plan.scaling == "current":
            self._amax_offset = None if role == GRAD or reused else 8 * stage + 4 * role
            self._kind = FROM_AMAX if again and self._amax_offset is not None else CURRENT
        # A reused weight may be cast only once, in a checkpoint's first pass, where gradients are off.
        self._records = not again and (plan.recording or reused)
        self._role, self._layout, self._power_of_two = role, layout, plan.power_of_two
        self._extents, self._dtype, self._device = extents, dtype, device

    def begin(
        self, scratch: Scratch, history: History | None
    ) -> tuple[native.Output, Any, Any, Callable[[], None] | None]:
        """What a kernel must fill, the rowwise and columnwise operands, and what to call after the kernel."""
        kind, side, scale, amax = self._kind, self._side, 0, 0
        rowwise = columnwise = by_row = by_column = row_scales = column_scales = None
        finish: Callable[[], None] | None = None
        if history is None:
            if self._amax_offset is not None:
                amax = scratch.amaxes + self._amax_offset
            elif kind == CURRENT:
                amax = scratch.spare_amax
        elif history.known[self._role]:
            scale, running = history.addresses(self._role)
            amax = running if self._records else 0
        else:
            found = allocator((), torch.float32, self._device)()
            kind, amax, finish = CURRENT, found.data_ptr(), partial(self._record, history, found)

        shared = None if side is None else scratch.scales[side]
        if self._rowwise is not None:
            rowwise, by_row, row_scales = self._rowwise.new(shared)
            if self._layout == PER_TENSOR:
                shared = rowwise[1]
        if self._columnwise is not None:
            columnwise, by_column, column_scales = self._columnwise.new(shared)
            shared = columnwise[1]
            if kind == MXFP8:
                # MXFP8's columnwise data comes untransposed. Its swizzled scales already suit the transpose.
                untransposed = torch.empty(self._extents, dtype=self._dtype, device=self._device)
                finish = partial(_transpose, untransposed, by_column, scratch.call)
                by_column = native.view(untransposed)
                column_scales = (column_scales[0], column_scales[2], column_scales[1])
        if side is not None:
            scratch.scales[side] = shared
        rule = self._power_of_two
        output = (by_row, by_column, kind, scale, amax, row_scales, column_scales, rule, 0.0, kind == MXFP8)
        return output, rowwise, columnwise, finish

    def cast(
        self,
        scratch: Scratch,
        history: History | None,
        source: native.Source,
        dbias: native.View | None = None,
    ) -> tuple[Any, Any]:
        """The rowwise and columnwise operands."""
        output, rowwise, columnwise, finish = self.begin(scratch, history)
        _core.quantize(source, output, dbias, scratch.call)
        if finish is not None:
            finish()
        return rowwise, columnwise

    def _record(self, history: History, amax: Tensor) -> None:
        if self._records:
            history.record(self._role, amax)


def _transpose(x: Tensor, out: native.View, call: native.Context) -> None:
    _core.transpose(native.view(x), out, call)
