"""The forward and backward pass of every FP8 layer: [norm], linear, [activation, linear].

A pass is prepared once for its plan and its tensors' shapes and dtypes, and then only allocates and launches.
`weights` holds those of the layers that share the input, then the one after the activation. `biases` is empty
or matches it. `states` has an entry for each of the two stages, or none if the recipe needs none.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fuse8.torch import _native as native
from fuse8.torch._caster import LAYOUTS, WORKSPACE_OFFSET, Scratch
from fuse8.torch._checks import check_tensor
from fuse8.torch._delayed import History, note_backward, note_forward
from fuse8.torch._native import VALUES, allocator, viewed
from fuse8.torch._norm_kernels import NormKernels, stats_shape
from fuse8.torch._operands import padded, scales_like
from fuse8.torch._plan import Plan, checked_widths, first_of, widths_of
from fuse8.torch._product import trimmed
from fuse8.torch._stage import BackwardStage, ForwardStage
from fuse8.torch._state import LayerState

_ABSENT = (None, None, None)  # In place of an operand.


class Kept(NamedTuple):
    """What forward makes for backward. A norm's output is not among it: backward casts that again."""

    amaxes: Tensor | None
    stats: Tensor | None
    input: Tensor | None  # Columnwise FP8, like `activated`.
    input_scale_inv: Tensor | None
    hidden: Tensor | None  # What the activation took, with the product's padding.
    activated: Tensor | None
    activated_scale_inv: Tensor | None


class Grads(NamedTuple):
    """`weight` and `bias` are those of the first layers, stacked."""

    input: Tensor | None
    gamma: Tensor | None
    beta: Tensor | None
    weight: Tensor | None
    bias: Tensor | None
    out_weight: Tensor | None
    out_bias: Tensor | None


def _amax_count(plan: Plan) -> int:
    return 0 if plan.scaling != "current" else 4 if plan.activation else 2


class _Pass:
    def __init__(
        self, plan: Plan, device: torch.device, count: int, workspace: int, spare_amax: bool
    ) -> None:
        self.plan, self.count, self._device, self._workspace = plan, count, device, workspace
        self._shared = count - 1 if plan.activation else count
        self._new_scratch = None
        if workspace or (spare_amax and plan.scaling == "current"):
            self._new_scratch = allocator((WORKSPACE_OFFSET + workspace,), torch.uint8, device)

    def _scratch(self, amaxes: Tensor | None) -> Scratch:
        memory = None if self._new_scratch is None else self._new_scratch()
        return Scratch(self._device, memory, self._workspace, amaxes)

    def _histories(self, states: Sequence[LayerState]) -> list[History]:
        histories = [state.history for state in states if state.history is not None]
        for history, packed in zip(histories, (self._shared, 1), strict=False):
            history.prepare(self._device, packed)
        return histories


class Forward(_Pass):
    """`parameters` are the `count` weights and then the biases."""

    def __init__(
        self,
        plan: Plan,
        count: int,
        x: Tensor,
        gamma: Tensor | None,
        beta: Tensor | None,
        *parameters: Tensor,
    ) -> None:
        weights, biases = parameters[:count], parameters[count:]
        self._shape = (*x.shape[:-1], checked_widths(plan, x, gamma, beta, weights, biases).output)
        self._input = native.dense(x)
        rows = self._input[1]
        self._norm = None if gamma is None else NormKernels(plan.norm, plan.eps, x, gamma, beta)
        self._first = ForwardStage(plan, 0, rows, first_of(plan, weights))
        self._last = ForwardStage(plan, 1, rows, weights[-1:]) if plan.activation else None
        amaxes = _amax_count(plan)
        self._new_amaxes = allocator((amaxes,), torch.float32, x.device) if amaxes else None
        self._keeps_hidden, self._is_due = plan.reaches_first, plan.recording and not plan.has_backward
        self.needs_input = plan.needs_input
        workspace = 0 if self._norm is None else self._norm.forward_workspace
        super().__init__(plan, x.device, count, workspace, plan.reuse)

    def run(
        self,
        x: Tensor,
        gamma: Tensor | None,
        beta: Tensor | None,
        weights: Sequence[Tensor],
        biases: Sequence[Tensor],
        states: Sequence[LayerState],
    ) -> tuple[Tensor, Kept]:
        first, last, norm, shared = self._first, self._last, self._norm, self._shared
        state = out_state = history = out_history = amaxes = stats = hidden = activated = None
        if states:
            state, out_state = states[0], states[-1]
            history, out_history = state.history, out_state.history
            for noted in self._histories(states):
                note_forward(noted, self._is_due)
        if self._new_amaxes is not None:
            # A reused weight leaves its entry unwritten.
            amaxes = self._new_amaxes().zero_() if self.plan.reuse else self._new_amaxes()
        scratch = self._scratch(amaxes)

        x, matrix = viewed(x, self._input)
        if norm is None or gamma is None:
            cast, kept_input = first.caster.cast(scratch, history, (VALUES, matrix))
        else:
            output, cast, kept_input, finish = first.caster.begin(scratch, history)
            gamma, beta, stats = (
                gamma.contiguous(),
                beta if beta is None else beta.contiguous(),
                norm.new_stats(),
            )
            norm.forward(norm.source(matrix, gamma, beta, stats), output, scratch.call)
            if finish is not None:
                finish()
        y = first.multiply(scratch, state, cast, weights[:shared], biases[:shared])

        if last is not None:
            source = native.activation_source(self.plan.activation, (y.data_ptr(), *first.output))
            cast, activated = last.caster.cast(scratch, out_history, source)
            hidden = y if self._keeps_hidden else None
            del y
            y = last.multiply(scratch, out_state, cast, weights[shared:], biases[shared:])
        input_data, input_scale_inv, _ = kept_input or _ABSENT
        activated_data, activated_scale_inv, _ = activated or _ABSENT
        kept = Kept(amaxes, stats, input_data, input_scale_inv, hidden, activated_data, activated_scale_inv)
        return trimmed(y, self._shape), kept


class Backward(_Pass):
    """`x` is needed only behind a norm."""

    def __init__(
        self,
        plan: Plan,
        dy: Tensor,
        x: Tensor | None,
        gamma: Tensor | None,
        beta: Tensor | None,
        *weights: Tensor,
    ) -> None:
        for parameter in (gamma, beta, *weights):
            if parameter is not None:
                check_tensor(plan.operation, "a parameter", parameter, dy.device)
        self._shape = (*dy.shape[:-1], widths_of(plan, weights).input)
        self._grad = native.dense(dy)
        rows = self._grad[1]
        self._norm = None if x is None or gamma is None else NormKernels(plan.norm, 0.0, x, gamma, beta)
        self._first = BackwardStage(plan, 0, rows, first_of(plan, weights))
        self._last = BackwardStage(plan, 1, rows, weights[-1:]) if plan.activation else None
        workspace = max(
            self._first.workspace,
            0 if self._last is None else self._last.workspace,
            self._norm.backward_workspace if self._norm is not None and plan.passes_weight else 0,
        )
        super().__init__(plan, dy.device, len(weights), workspace, True)

    def run(
        self,
        dy: Tensor,
        x: Tensor | None,
        gamma: Tensor | None,
        beta: Tensor | None,
        weights: Sequence[Tensor],
        kept: Sequence[Tensor | None],
        states: Sequence[LayerState],
    ) -> Grads:
        plan, first, last, norm, shared = self.plan, self._first, self._last, self._norm, self._shared
        amaxes, stats, kept_input, input_scale_inv, hidden, activated, activated_scale_inv = kept
        state = out_state = history = out_history = None
        if states:
            state, out_state = states[0], states[-1]
            history, out_history = state.history, out_state.history
            for noted in self._histories(states):
                note_backward(noted)
        scratch = self._scratch(amaxes)

        dy, matrix = viewed(dy, self._grad)
        source: native.Source = (VALUES, matrix)
        dx = dgamma = dbeta = dweight = dout_weight = dout_bias = None
        if last is not None:
            for_input, for_weight, dout_bias = last.cast_grad(scratch, out_history, source)
            if for_weight is not None:
                dout_weight = last.weight_grad(for_weight, last.saved_input(activated, activated_scale_inv))
            if for_input is None or hidden is None:
                return Grads(None, None, None, None, None, dout_weight, dout_bias)
            dy = last.input_grad(scratch, out_state, for_input, weights[shared:], plan.dtype)
            source = native.activation_source(
                plan.activation, (hidden.data_ptr(), *first.output), (dy.data_ptr(), *last.input)
            )

        for_input, for_weight, dbias = first.cast_grad(scratch, history, source)
        del dy
        if gamma is None:
            if for_input is not None:
                dx = first.input_grad(scratch, state, for_input, weights[:shared], plan.input_dtype)
                dx = trimmed(dx, self._shape)
            if for_weight is not None:
                dweight = first.weight_grad(for_weight, first.saved_input(kept_input, input_scale_inv))
        elif norm is not None:
            assert x is not None and stats is not None
            x, matrix = viewed(x, norm.input)
            gamma, beta = gamma.contiguous(), beta if beta is None else beta.contiguous()
            source = norm.source(matrix, gamma, beta, stats)
            if for_input is not None:
                dz = first.input_grad(scratch, state, for_input, weights[:shared], plan.dtype)
                wanted = plan.norm_grad, plan.norm_grad and beta is not None
                dx, dgamma, dbeta = norm.backward(
                    source, (dz.data_ptr(), *first.input), *wanted, scratch.call
                )
                del dz
            if for_weight is not None:
                dweight = first.weight_grad(for_weight, first.recaster.cast(scratch, history, source)[1])
        return Grads(dx if plan.input_grad else None, dgamma, dbeta, dweight, dbias, dout_weight, dout_bias)


def fake_forward(
    plan: Plan,
    x: Tensor,
    gamma: Tensor | None,
    beta: Tensor | None,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor],
) -> tuple[Tensor, Kept]:
    """The shapes that `Forward` returns."""
    widths = checked_widths(plan, x, gamma, beta, weights, biases)
    rows, layout, amaxes = native.extents(x)[0], LAYOUTS[plan.scaling], _amax_count(plan)

    def columnwise(wanted: bool, cols: int) -> tuple[Tensor | None, Tensor | None]:
        if not wanted:
            return None, None
        extents = padded(cols, layout), padded(rows, layout)
        shape, dtype = scales_like(*extents, layout)
        return x.new_empty(extents, dtype=native.E4M3), x.new_empty(shape, dtype=dtype)

    hidden = None
    if plan.activation and plan.reaches_first:
        hidden = x.new_empty((padded(rows, layout), padded(widths.hidden, layout)), dtype=plan.dtype)
    kept = Kept(
        x.new_empty(amaxes, dtype=torch.float32) if amaxes else None,
        None if gamma is None else x.new_empty(stats_shape(plan.norm, rows), dtype=torch.float32),
        *columnwise(gamma is None and plan.weight_grad, widths.input),
        hidden,
        *columnwise(plan.out_weight_grad, widths.activated),
    )
    return x.new_empty((*x.shape[:-1], widths.output), dtype=plan.dtype), kept


def fake_backward(
    plan: Plan, dy: Tensor, gamma: Tensor | None, beta: Tensor | None, weights: Sequence[Tensor]
) -> Grads:
    """The shapes that `Backward` returns."""
    widths, first, last = widths_of(plan, weights), weights[0], weights[-1]
    stacked = (widths.input, widths.hidden) if plan.transposed else (widths.hidden, widths.input)
    return Grads(
        dy.new_empty((*dy.shape[:-1], widths.input), dtype=plan.input_dtype) if plan.input_grad else None,
        gamma.new_empty(gamma.shape) if plan.norm_grad and gamma is not None else None,
        beta.new_empty(beta.shape) if plan.norm_grad and beta is not None else None,
        first.new_empty(stacked) if plan.weight_grad else None,
        first.new_empty(widths.hidden) if plan.bias_grad else None,
        last.new_empty(last.shape) if plan.out_weight_grad else None,
        last.new_empty(widths.output) if plan.out_bias_grad else None,
    )
