"""The passes under autograd: called directly in eager mode, and as two opaque operators when traced."""

# ruff: noqa: ANN401 - PyTorch's interfaces here are untyped.

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fuse8.torch import _passes as passes
from fuse8.torch._library import (
    as_bytes,
    can_call_directly,
    define,
    filled,
    quick_apply,
    refuse_double_backward,
)
from fuse8.torch._native import E4M3
from fuse8.torch._passes import Backward, Forward, Grads, Kept
from fuse8.torch._plan import PLAN_SCHEMA, Plan, first_of
from fuse8.torch._prepared import prepared
from fuse8.torch._recipes import Numerics
from fuse8.torch._state import LayerState, reuse, state_of

_KEPT = len(Kept._fields)
_FP8_FIELDS = ("input", "activated")


class NormArguments(NamedTuple):
    kind: str
    eps: float
    weight: Tensor | None
    bias: Tensor | None


NO_NORM = NormArguments("", 0.0, None, None)


def _split(
    plan: Plan, weights: Sequence[Tensor], has_biases: bool, grads: Grads
) -> tuple[list[Tensor | None], list[Tensor | None]]:
    """A gradient for each weight, and one for each bias."""
    first = first_of(plan, weights)
    dweights = [grads.weight if plan.weight_grad else None]
    dbiases = [grads.bias if plan.bias_grad else None]
    if len(first) > 1:
        sizes = [weight.shape[0] for weight in first]
        for pieces in (dweights, dbiases):
            pieces[:] = [None] * len(sizes) if pieces[0] is None else pieces[0].split_with_sizes(sizes)
    if plan.activation:
        dweights.append(grads.out_weight if plan.out_weight_grad else None)
        dbiases.append(grads.out_bias if plan.out_bias_grad else None)
    return dweights, dbiases if has_biases else []


class _FP8Layer(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        call: tuple[Forward, list[LayerState]],
        gamma: Tensor | None,
        beta: Tensor | None,
        *parameters: Tensor,
    ) -> Tensor:
        forward, states = call
        weights, biases = parameters[: forward.count], parameters[forward.count :]
        y, kept = forward.run(x, gamma, beta, weights, biases, states)
        ctx.call = forward.plan, states, bool(biases)
        ctx.save_for_backward(x if forward.needs_input else None, gamma, beta, *kept, *weights)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        plan, states, has_biases = ctx.call
        refuse_double_backward(plan.operation)
        x, gamma, beta, *rest = ctx.saved_tensors
        weights = rest[_KEPT:]
        # Looked up by the tensors as they are now, since a parameter's `data` may have been replaced.
        backward = prepared(Backward, (plan,), dy, x, gamma, beta, *weights)
        grads = backward.run(dy, x, gamma, beta, weights, rest[:_KEPT], states)
        dweights, dbiases = _split(plan, weights, has_biases, grads)
        return grads.input, None, grads.gamma, grads.beta, *dweights, *dbiases


_apply = quick_apply(_FP8Layer)


def _forward(*arguments: Any) -> tuple[Tensor, ...]:
    x, gamma, beta, weights, biases, keys, *fields = arguments
    forward = prepared(Forward, (Plan(*fields), len(weights)), x, gamma, beta, *weights, *biases)
    y, kept = forward.run(x, gamma, beta, weights, biases, [state_of(key) for key in keys])
    return y, *map(as_bytes, filled(x, kept))


def _fake_forward(*arguments: Any) -> tuple[Tensor, ...]:
    x, gamma, beta, weights, biases, _, *fields = arguments
    y, kept = passes.fake_forward(Plan(*fields), x, gamma, beta, weights, biases)
    return y, *map(as_bytes, filled(x, kept))


def _backward(*arguments: Any) -> tuple[Tensor, ...]:
    dy, x, gamma, beta, weights, kept, keys, *fields = arguments
    states = [state_of(key) for key in keys]
    kept = [t.view(E4M3) if name in _FP8_FIELDS else t for name, t in zip(Kept._fields, kept, strict=True)]
    backward = prepared(Backward, (Plan(*fields),), dy, x, gamma, beta, *weights)
    return filled(dy, backward.run(dy, x, gamma, beta, weights, kept, states))


def _fake_backward(*arguments: Any) -> tuple[Tensor, ...]:
    dy, _, gamma, beta, weights, _, _, *fields = arguments
    return filled(dy, passes.fake_backward(Plan(*fields), dy, gamma, beta, weights))


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    x, gamma, beta, weights, biases, keys, *fields = inputs
    ctx.plan, ctx.has_biases, ctx.count = Plan(*fields), bool(biases), len(weights)
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(x if ctx.plan.needs_input else None, gamma, beta, *output[1:], *weights, *keys)


def _register(name: str, tags: tuple[torch.Tag, ...]) -> Any:
    def results(count: int) -> str:
        return f"({', '.join(['Tensor'] * count)})"

    shared = "Tensor? gamma, Tensor? beta, Tensor[] weights"
    last = f"Tensor[] keys, {PLAN_SCHEMA}"
    forward_schema = f"{name}(Tensor x, {shared}, Tensor[] biases, {last}) -> {results(1 + _KEPT)}"
    backward_schema = f"{name}_backward(Tensor dy, Tensor? x, {shared}, Tensor[] kept, {last})"
    backward_schema += f" -> {results(len(Grads._fields))}"
    forward = define(forward_schema, _forward, _fake_forward, differentiable=True, tags=tags)
    backward = define(backward_schema, _backward, _fake_backward, tags=tags)

    def differentiate(ctx: Any, dy: Tensor, *_: Tensor | None) -> tuple[Any, ...]:
        plan = ctx.plan
        refuse_double_backward(plan.operation)
        x, gamma, beta, *rest = ctx.saved_tensors
        kept, weights, keys = rest[:_KEPT], rest[_KEPT : _KEPT + ctx.count], rest[_KEPT + ctx.count :]
        grads = Grads(*backward(dy, x, gamma, beta, weights, kept, keys, *plan))
        return (
            grads.input if plan.input_grad else None,
            grads.gamma if plan.norm_grad else None,
            grads.beta if plan.norm_grad and beta is not None else None,
            *_split(plan, weights, ctx.has_biases, grads),
            [None] * len(keys),
            *[None] * len(plan),
        )

    torch.library.register_autograd(f"fuse8::{name}", differentiate, setup_context=_save)
    return forward


_layer = _register("_layer", ())
# Histories and reused weights are managed on the host, which the compiler's own CUDA graphs would skip.
_stateful_layer = _register("_stateful_layer", (torch.Tag.cudagraph_unsafe,))


def _plan(
    norm: str,
    eps: float,
    activation: str,
    transposed: bool,
    dtype: torch.dtype,
    numerics: Numerics,
    reusing: bool,
    recording: bool,
    count: int,
    x: Tensor,
    *parameters: Tensor | None,
) -> Plan:
    """`parameters` are gamma, beta, the `count` weights and the biases."""
    wanted = [recording and parameter is not None and parameter.requires_grad for parameter in parameters]
    weights, biases = wanted[2 : 2 + count], wanted[2 + count :]
    shared = count - 1 if activation else count
    return Plan(
        norm,
        eps,
        activation,
        transposed,
        x.dtype,
        dtype,
        *numerics,
        reusing,
        recording,
        recording and x.requires_grad,
        any(wanted[:2]),
        any(weights[:shared]),
        any(biases[:shared]),
        any(weights[shared:]),
        any(biases[shared:]),
    )


def _planned_forward(*arguments: Any) -> Forward:
    """Takes the arguments of `_plan`, which end in those of `Forward`."""
    return Forward(_plan(*arguments), *arguments[8:])


def run_layer(
    x: Tensor,
    norm: NormArguments,
    weights: list[Tensor],
    biases: list[Tensor],
    states: list[LayerState],
    transposed: bool,
    activation: str = "",
) -> Tensor:
    """[norm], linear, [activation, linear], with the arguments of `_passes`."""
    kind, eps, gamma, beta = norm
    device_type = "cuda" if x.is_cuda else "cpu"
    dtype = torch.get_autocast_dtype(device_type) if torch.is_autocast_enabled(device_type) else x.dtype
    recording, numerics, reusing = torch.is_grad_enabled(), states[0].numerics, reuse.active
    options = (kind, eps, activation, transposed, dtype, numerics, reusing, recording, len(weights))
    parameters = (gamma, beta, *weights, *biases)
    stateful = reusing or numerics.scaling == "delayed"
    if not stateful:
        states = []
    if not can_call_directly(x, *parameters):
        keys, plan = [state.key for state in states], _plan(*options, x, *parameters)
        y: Tensor = (_stateful_layer if stateful else _layer)(x, gamma, beta, weights, biases, keys, *plan)[0]
        return y
    forward = prepared(_planned_forward, options, x, *parameters)
    if recording:
        return _apply(x, (forward, states), *parameters)
    return forward.run(x, gamma, beta, weights, biases, states)[0]
