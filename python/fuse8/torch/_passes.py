"""The forward and backward pass of every FP8 layer: [norm], linear, [activation, linear].

`weights` holds those of the layers that share the input, then the one after the activation. `biases` is empty
or matches it. `states` has an entry for each of the two stages, or none if the recipe needs none.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fuse8.torch import _native as native
from fuse8.torch import _norm_kernels as norm_kernels
from fuse8.torch._delayed import INPUT, note_backward, note_forward
from fuse8.torch._native import VALUES, corner, readable, view
from fuse8.torch._operands import Operand, empty_operand, padded
from fuse8.torch._plan import Plan, checked_widths, first_of, widths_of
from fuse8.torch._product import trimmed
from fuse8.torch._stage import LAYOUTS, Stage
from fuse8.torch._state import LayerState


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


def _present(tensor: Tensor | None) -> Tensor:
    assert tensor is not None
    return tensor


def _new_amaxes(plan: Plan, device: torch.device) -> Tensor | None:
    if plan.scaling != "current":
        return None
    # A reused weight leaves its entry unwritten.
    new = torch.zeros if plan.reuse else torch.empty
    return new(4 if plan.activation else 2, dtype=torch.float32, device=device)


def _stages(
    plan: Plan, weights: Sequence[Tensor], states: Sequence[LayerState], amaxes: Tensor | None
) -> list[Stage]:
    device = weights[0].device
    call, address = native.context(device), 0 if amaxes is None else amaxes.data_ptr()
    stages = [Stage(plan, first_of(plan, weights), states[0] if states else None, address, device, call)]
    if plan.activation:
        stages.append(Stage(plan, weights[-1:], states[1] if states else None, address + 8, device, call))
    return stages


def forward(
    plan: Plan,
    x: Tensor,
    gamma: Tensor | None,
    beta: Tensor | None,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor],
    states: Sequence[LayerState],
) -> tuple[Tensor, Kept]:
    widths = checked_widths(plan, x, gamma, beta, weights, biases)
    shape = (*x.shape[:-1], widths.output)
    amaxes = _new_amaxes(plan, x.device)
    stages = _stages(plan, weights, states, amaxes)
    first, last = stages[0], stages[-1]
    for state in states:
        if state.history is not None:
            note_forward(state.history, plan.recording and not plan.has_backward)

    x = readable(x)
    matrix = view(x)
    rows = matrix[2]
    stats = kept_input = kept_input_scale = hidden = kept_activated = kept_activated_scale = None
    if gamma is not None:
        cast = first.target(INPUT, rows, widths.input, True, False, False)
        stats = norm_kernels.forward(plan.norm, plan.eps, matrix, gamma, beta, cast.output, first.call)
        first.finish(INPUT, cast, False)
    else:
        cast = first.cast_input((VALUES, matrix), rows, widths.input, plan.weight_grad)
        if plan.weight_grad:
            kept_input, kept_input_scale, _ = cast.columnwise
    y = first.output(cast.rowwise, first_of(plan, biases))

    if plan.activation:
        source = native.activation_source(plan.activation, corner(y, rows, widths.hidden))
        cast = last.cast_input(source, rows, widths.activated, plan.out_weight_grad)
        if plan.out_weight_grad:
            kept_activated, kept_activated_scale, _ = cast.columnwise
        hidden = y if plan.reaches_first else None
        del y
        y = last.output(cast.rowwise, biases[-1:])
    kept = Kept(amaxes, stats, kept_input, kept_input_scale, hidden, kept_activated, kept_activated_scale)
    return trimmed(y, shape), kept


def backward(
    plan: Plan,
    dy: Tensor,
    x: Tensor | None,
    gamma: Tensor | None,
    beta: Tensor | None,
    weights: Sequence[Tensor],
    kept: Kept,
    states: Sequence[LayerState],
) -> Grads:
    """`x` is needed only behind a norm."""
    widths, layout = widths_of(plan, weights), LAYOUTS[plan.scaling]
    shape = (*dy.shape[:-1], widths.input)
    stages = _stages(plan, weights, states, kept.amaxes)
    first, last = stages[0], stages[-1]
    for state in states:
        if state.history is not None:
            note_backward(state.history)

    dy = readable(dy)
    matrix = view(dy)
    rows = matrix[2]
    source: native.Source = (VALUES, matrix)
    dx = dgamma = dbeta = dweight = dout_weight = dout_bias = None
    if plan.activation:
        grad, dout_bias = last.cast_grad(
            source, rows, widths.output, plan.reaches_first, plan.out_weight_grad, plan.out_bias_grad
        )
        if plan.out_weight_grad:
            activated = Operand(_present(kept.activated), _present(kept.activated_scale_inv), layout)
            dout_weight = last.weight_grad(grad.columnwise, activated, widths.output, widths.activated)
        if not plan.reaches_first:
            return Grads(None, None, None, None, None, dout_weight, dout_bias)
        dy = last.input_grad(grad.rowwise, plan.dtype)
        hidden = corner(_present(kept.hidden), rows, widths.hidden)
        source = native.activation_source(plan.activation, hidden, corner(dy, rows, widths.activated))

    grad, dbias = first.cast_grad(
        source, rows, widths.hidden, plan.passes_weight, plan.weight_grad, plan.bias_grad
    )
    del dy
    if gamma is None:
        if plan.input_grad:
            dx = trimmed(first.input_grad(grad.rowwise, plan.input_dtype), shape)
        if plan.weight_grad:
            cast = Operand(_present(kept.input), _present(kept.input_scale_inv), layout)
            dweight = first.weight_grad(grad.columnwise, cast, widths.hidden, widths.input)
    elif x is not None:
        x, stats = readable(x), _present(kept.stats)
        matrix = view(x)
        if plan.passes_weight:
            dz, dx = first.input_grad(grad.rowwise, plan.dtype), x.new_empty(shape)
            wanted = plan.norm_grad, plan.norm_grad and beta is not None
            dgamma, dbeta = norm_kernels.backward(
                corner(dz, rows, widths.input), matrix, dx, gamma, stats, *wanted, first.call
            )
            del dz
        if plan.weight_grad:
            gamma, beta = gamma.contiguous(), None if beta is None else beta.contiguous()
            cast = first.recast_input(norm_kernels.recomputed(matrix, gamma, beta, stats), rows, widths.input)
            dweight = first.weight_grad(grad.columnwise, cast, widths.hidden, widths.input)
    return Grads(dx if plan.input_grad else None, dgamma, dbeta, dweight, dbias, dout_weight, dout_bias)


def fake_forward(
    plan: Plan,
    x: Tensor,
    gamma: Tensor | None,
    beta: Tensor | None,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor],
) -> tuple[Tensor, Kept]:
    """The shapes that `forward` returns."""
    widths = checked_widths(plan, x, gamma, beta, weights, biases)
    rows, layout, device = native.extents(x)[0], LAYOUTS[plan.scaling], x.device

    def columnwise(wanted: bool, cols: int) -> tuple[Tensor | None, Tensor | None]:
        return empty_operand(cols, rows, native.E4M3, layout, device)[:2] if wanted else (None, None)

    hidden = None
    if plan.activation and plan.reaches_first:
        hidden = x.new_empty((padded(rows, layout), padded(widths.hidden, layout)), dtype=plan.dtype)
    kept = Kept(
        _new_amaxes(plan, device),
        None if gamma is None else norm_kernels.empty_stats(plan.norm, rows, device),
        *columnwise(gamma is None and plan.weight_grad, widths.input),
        hidden,
        *columnwise(plan.out_weight_grad, widths.activated),
    )
    return x.new_empty((*x.shape[:-1], widths.output), dtype=plan.dtype), kept


def fake_backward(
    plan: Plan, dy: Tensor, gamma: Tensor | None, beta: Tensor | None, weights: Sequence[Tensor]
) -> Grads:
    """The shapes that `backward` returns."""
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
