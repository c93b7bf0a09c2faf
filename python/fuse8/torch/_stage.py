"""The casts and products of one linear layer, under its recipe."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fuse8 import _core
from fuse8.torch import _native as native
from fuse8.torch._delayed import GRAD, INPUT, WEIGHT
from fuse8.torch._native import BLOCK_1D, BLOCK_2D, CURRENT, FROM_AMAX, MXFP8, PER_TENSOR
from fuse8.torch._operands import Operand, Scaling, Target
from fuse8.torch._plan import Plan
from fuse8.torch._product import is_emulated, product, trimmed
from fuse8.torch._state import LayerState, reuse

# Of inputs and gradients.
LAYOUTS = {"current": PER_TENSOR, "delayed": PER_TENSOR, "block": BLOCK_1D, "mxfp8": MXFP8}


class Stage:
    """One linear layer, or several that share an input, during one forward or backward pass.

    `amaxes` is the address of two floats, in which current scaling keeps the input's and the weights' amax so
    that the backward pass can cast them again in one pass. `state` may be None if the recipe needs none.
    """

    __slots__ = ("_amax", "_amaxes", "_emulated", "_history", "_state", "call", "device", "plan", "weights")

    def __init__(
        self,
        plan: Plan,
        weights: Sequence[Tensor],
        state: LayerState | None,
        amaxes: int,
        device: torch.device,
        call: native.Context,
    ) -> None:
        self._emulated = is_emulated(plan.operation, plan.scaling, plan.emulate, device)
        self.plan, self.weights, self.device, self.call = plan, weights, device, call
        self._state, self._amaxes = state, amaxes
        self._history = None if state is None else state.history
        self._amax: Tensor | None = None
        if self._history is not None:
            self._history.prepare(device, len(weights))

    def _records(self, role: int, again: bool) -> bool:
        # A reused weight may be cast only once, in a checkpoint's first pass, where gradients are off.
        return not again and (self.plan.recording or (self.plan.reuse and role == WEIGHT))

    def _scaling(self, role: int, again: bool) -> Scaling:
        plan, history = self.plan, self._history
        if plan.scaling == "block":
            return Scaling(BLOCK_2D if role == WEIGHT else BLOCK_1D, 0, 0, plan.power_of_two)
        if plan.scaling == "mxfp8":
            return Scaling(MXFP8)
        if history is not None:
            if history.known[role]:
                scale, amax = history.addresses(role)
                return Scaling(PER_TENSOR, scale, amax if self._records(role, again) else 0)
        elif role == INPUT or (role == WEIGHT and not plan.reuse):
            return Scaling(FROM_AMAX if again else CURRENT, 0, self._amaxes + 4 * role, plan.power_of_two)
        self._amax = torch.empty((), dtype=torch.float32, device=self.device)
        return Scaling(CURRENT, 0, self._amax.data_ptr(), plan.power_of_two)

    def target(self, role: int, rows: int, cols: int, rowwise: bool, columnwise: bool, again: bool) -> Target:
        """`again` is for a tensor that the forward pass has cast. Call `finish` after the kernel."""
        dtype = self.plan.grad_dtype if role == GRAD else native.E4M3
        return Target(rows, cols, dtype, self._scaling(role, again), self.device, rowwise, columnwise)

    def finish(self, role: int, target: Target, again: bool) -> None:
        target.finish(self.call)
        if self._amax is not None and self._history is not None and self._records(role, again):
            self._history.record(role, self._amax)
        self._amax = None

    def cast_input(self, source: native.Source, rows: int, cols: int, keep: bool) -> Target:
        """`keep` adds the columnwise copy that the weight's gradient needs."""
        target = self.target(INPUT, rows, cols, True, keep, False)
        _core.quantize(source, target.output, None, self.call)
        self.finish(INPUT, target, False)
        return target

    def recast_input(self, source: native.Source, rows: int, cols: int) -> Operand:
        target = self.target(INPUT, rows, cols, False, True, True)
        _core.quantize(source, target.output, None, self.call)
        self.finish(INPUT, target, True)
        return target.columnwise

    def cast_grad(
        self, source: native.Source, rows: int, cols: int, for_input: bool, for_weight: bool, for_bias: bool
    ) -> tuple[Target, Tensor | None]:
        """The output's gradient in the directions that the other gradients need, and the bias's gradient."""
        dbias, call = None, self.call
        if for_bias:
            dbias = self.weights[0].new_empty(cols)
            call, _workspace = native.with_workspace(
                call, self.device, _core.dbias_workspace_size(rows, cols)
            )
        if for_input or for_weight:
            target = self.target(GRAD, rows, cols, for_input, for_weight, False)
        else:
            target = Target(rows, cols, native.E4M3, Scaling(PER_TENSOR), self.device, False, False)
        _core.quantize(source, target.output, native.vector(dbias), call)
        self.finish(GRAD, target, False)
        return target, dbias

    def _cast_weights(self, backward: bool) -> Operand:
        parts = [native.readable(weight) for weight in self.weights]
        rows, cols = parts[0].shape
        if len(parts) > 1:
            rows = sum(part.shape[0] for part in parts)
        rowwise = backward == self.plan.transposed
        target = self.target(WEIGHT, rows, cols, rowwise, not rowwise, backward)
        if len(parts) > 1:
            target.fill_stacked(parts, self.call)
        else:
            _core.quantize((native.VALUES, native.view(parts[0])), target.output, None, self.call)
        self.finish(WEIGHT, target, backward)
        return target.rowwise if rowwise else target.columnwise

    def _weight(self, backward: bool) -> Operand:
        """Backward casts the weight again: a kept copy would cost a byte for each parameter, unsharded."""
        # A graph's replay could not tell whether a kept copy is stale, or even still allocated.
        if not (self.plan.reuse and reuse.active) or self._state is None or native.capturing(self.device):
            return self._cast_weights(backward)
        key = (self._state, len(self.weights), backward)
        versions = [0 if weight.is_inference() else weight._version for weight in self.weights]
        kept = reuse.weights.get(key)
        if kept is None or kept[0] != versions:
            kept = reuse.weights[key] = (versions, self._cast_weights(backward))
        return kept[1]

    def output(self, x: Operand, biases: Sequence[Tensor]) -> Tensor:
        """With padding."""
        bias = None if not biases else biases[0] if len(biases) == 1 else torch.cat(list(biases))
        return product(
            x, self._weight(False), self.plan.dtype, self._emulated, bias, self.plan.fast_accumulation
        )

    def input_grad(self, grad: Operand, dtype: torch.dtype) -> Tensor:
        """With padding."""
        return product(grad, self._weight(True), dtype, self._emulated)

    def weight_grad(self, grad: Operand, x: Operand, outputs: int, inputs: int) -> Tensor:
        """From the columnwise operands, in the weights' own dtype and layout."""
        dtype = self.weights[0].dtype
        if self.plan.transposed:
            return trimmed(product(x, grad, dtype, self._emulated), (inputs, outputs))
        return trimmed(product(grad, x, dtype, self._emulated), (outputs, inputs))
