"""The casts and products of one linear layer, or of several that share an input, prepared for one size."""

from collections.abc import Sequence

import torch
from torch import Tensor

from fuse8 import _core
from fuse8.torch import _native as native
from fuse8.torch._caster import LAYOUTS, Caster, Scratch
from fuse8.torch._delayed import GRAD, INPUT, WEIGHT, History
from fuse8.torch._operands import Operand, fill_stacked, padded
from fuse8.torch._plan import Plan, stage_gradients
from fuse8.torch._product import is_emulated, product, trimmed
from fuse8.torch._state import LayerState, reuse


class _Stage:
    """`index` is 1 after the activation. Wherever a `state` is taken, it is None if the recipe needs none."""

    def __init__(self, plan: Plan, index: int, rows: int, weights: Sequence[Tensor], backward: bool) -> None:
        self._device = device = weights[0].device
        self._parts = [native.dense(weight) for weight in weights]
        stacked = (sum(part[1] for part in self._parts), self._parts[0][2])
        self._outputs, self._inputs = stacked[::-1] if plan.transposed else stacked
        self._emulated = is_emulated(plan.operation, plan.scaling, plan.emulate, device) or 0 in (
            rows,
            *stacked,
        )
        rowwise = backward == plan.transposed
        self._weights = Caster(plan, index, WEIGHT, stacked, device, rowwise, not rowwise, backward)
        self._reuses, self._backward = plan.reuse, backward
        layout = LAYOUTS[plan.scaling]
        # The products on either side of the weights, without their padding.
        self.input, self.output = (
            (native.DTYPES[plan.dtype], rows, cols, padded(cols, layout))
            for cols in (self._inputs, self._outputs)
        )

    def _cast_weights(self, scratch: Scratch, history: History | None, weights: Sequence[Tensor]) -> Operand:
        output, rowwise, columnwise, finish = self._weights.begin(scratch, history)
        operand: Operand = rowwise or columnwise
        if len(weights) == 1:
            _weight, matrix = native.viewed(weights[0], self._parts[0])
            _core.quantize((native.VALUES, matrix), output, None, scratch.call)
        else:
            fill_stacked([native.readable(weight) for weight in weights], output, operand[1], scratch.call)
        if finish is not None:
            finish()
        return operand

    def _weight(self, scratch: Scratch, state: LayerState | None, weights: Sequence[Tensor]) -> Operand:
        """Backward casts the weight again: a kept copy would cost a byte for each parameter, unsharded."""
        if state is None:
            return self._cast_weights(scratch, None, weights)
        # A graph's replay could not tell whether a kept copy is stale, or even still allocated.
        if not (self._reuses and reuse.active) or native.capturing(self._device):
            return self._cast_weights(scratch, state.history, weights)
        key = (state, len(weights), self._backward)
        versions = [0 if weight.is_inference() else weight._version for weight in weights]
        kept = reuse.weights.get(key)
        if kept is None or kept[0] != versions:
            kept = reuse.weights[key] = (versions, self._cast_weights(scratch, state.history, weights))
        return kept[1]


class ForwardStage(_Stage):
    def __init__(self, plan: Plan, index: int, rows: int, weights: Sequence[Tensor]) -> None:
        super().__init__(plan, index, rows, weights, False)
        keep = plan.out_weight_grad if index else plan.weight_grad and not plan.norm
        self.caster = Caster(plan, index, INPUT, (rows, self._inputs), self._device, True, keep)
        self._dtype, self._fast = plan.dtype, plan.fast_accumulation

    def multiply(
        self,
        scratch: Scratch,
        state: LayerState | None,
        x: Operand,
        weights: Sequence[Tensor],
        biases: Sequence[Tensor],
    ) -> Tensor:
        """With padding."""
        bias = None if not biases else biases[0] if len(biases) == 1 else torch.cat(list(biases))
        weight = self._weight(scratch, state, weights)
        return product(x, weight, self._dtype, self._emulated, bias, self._fast)


class BackwardStage(_Stage):
    def __init__(self, plan: Plan, index: int, rows: int, weights: Sequence[Tensor]) -> None:
        super().__init__(plan, index, rows, weights, True)
        device, outputs, inputs = self._device, self._outputs, self._inputs
        for_input, for_weight, for_bias = stage_gradients(plan, index)
        self._grads = None
        if for_input or for_weight:
            self._grads = Caster(plan, index, GRAD, (rows, outputs), device, for_input, for_weight)
        self.recaster = Caster(plan, index, INPUT, (rows, inputs), device, False, True, True)
        self.workspace = _core.dbias_workspace_size(rows, outputs) if for_bias else 0
        self._dtype, self._transposed, self._layout = weights[0].dtype, plan.transposed, LAYOUTS[plan.scaling]
        self._new_dbias = native.allocator((outputs,), self._dtype, device) if for_bias else None
        self._dbias = (native.DTYPES[self._dtype], 1, outputs, outputs)

    def cast_grad(
        self, scratch: Scratch, history: History | None, source: native.Source
    ) -> tuple[Operand | None, Operand | None, Tensor | None]:
        """The output's gradient for the input's and for the weight's, and the bias's gradient."""
        dbias = sums = None
        if self._new_dbias is not None:
            dbias = self._new_dbias()
            sums = (dbias.data_ptr(), *self._dbias)
        if self._grads is None:
            _core.quantize(source, native.unscaled(None), sums, scratch.call)
            return None, None, dbias
        rowwise, columnwise = self._grads.cast(scratch, history, source, sums)
        return rowwise, columnwise, dbias

    def input_grad(
        self,
        scratch: Scratch,
        state: LayerState | None,
        grad: Operand,
        weights: Sequence[Tensor],
        dtype: torch.dtype,
    ) -> Tensor:
        """With padding."""
        return product(grad, self._weight(scratch, state, weights), dtype, self._emulated)

    def saved_input(self, data: Tensor | None, scale_inv: Tensor | None) -> Operand:
        assert data is not None and scale_inv is not None
        return data if self._transposed else data.t(), scale_inv, self._layout

    def weight_grad(self, grad: Operand, x: Operand) -> Tensor:
        """From the columnwise operands, in the weights' own dtype and layout."""
        if self._transposed:
            return trimmed(product(x, grad, self._dtype, self._emulated), (self._inputs, self._outputs))
        return trimmed(product(grad, x, self._dtype, self._emulated), (self._outputs, self._inputs))
