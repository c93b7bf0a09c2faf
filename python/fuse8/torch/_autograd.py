"""The passes under autograd: called directly in eager mode, and as two opaque operators when traced."""

# ruff: noqa: ANN401 - PyTorch's interfaces here are untyped.

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fuse8.torch import _passes as passes
from fuse8.torch._library import as_bytes, can_call_directly, define, filled, refuse_double_backward
from fuse8.torch._native import E4M3
from fuse8.torch._passes import Grads, Kept
from fuse8.torch._plan import PLAN_SCHEMA, Plan, first_of
from fuse8.torch._state import LayerState, reuse, state_of

_KEPT = len(Kept._fields)
_FP8_FIELDS = ("input", "activated")


class NormArguments(NamedTuple):
    kind: str
    eps: float
    weight: Tensor | None
    bias: Tensor | None


NO_NORM = NormArguments("", 0.0, None, None)


def _needs_input(plan: Plan) -> bool:
    return bool(plan.norm) and (plan.passes_weight or plan.weight_grad)


def _split(
    plan: Plan, weights: Sequence[Tensor], has_biases: bool, grads: Grads
) -> tuple[list[Tensor | None], list[Tensor | None]]:
    """A gradient for each weight, and one for each bias."""
    first = first_of(plan, weights)

    def pieces(stacked: Tensor | None, wanted: bool) -> list[Tensor | None]:
        if stacked is None or not wanted:
            return [None] * len(first)
        return [stacked] if len(first) == 1 else list(stacked.split_with_sizes([w.shape[0] for w in first]))

    dweights, dbiases = pieces(grads.weight, plan.weight_grad), pieces(grads.bias, plan.bias_grad)
    if plan.activation:
        dweights.append(grads.out_weight if plan.out_weight_grad else None)
        dbiases.append(grads.out_bias if plan.out_bias_grad else None)
    return dweights, dbiases if has_biases else []


class _FP8Layer(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        call: tuple[Plan, list[LayerState], int],
        x: Tensor,
        gamma: Tensor | None,
        beta: Tensor | None,
        *parameters: Tensor,
    ) -> Tensor:
        plan, states, count = ctx.call = call
        weights, biases = parameters[:count], parameters[count:]
        y, kept = passes.forward(plan, x, gamma, beta, weights, biases, states)
        ctx.has_biases = bool(biases)
        ctx.save_for_backward(x if _needs_input(plan) else None, gamma, beta, *kept, *weights)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        plan, states, _ = ctx.call
        refuse_double_backward(plan.operation)
        x, gamma, beta, *rest = ctx.saved_tensors
        weights = rest[_KEPT:]
        grads = passes.backward(plan, dy, x, gamma, beta, weights, Kept(*rest[:_KEPT]), states)
        dweights, dbiases = _split(plan, weights, ctx.has_biases, grads)
        return None, grads.input, grads.gamma, grads.beta, *dweights, *dbiases


def _forward(*arguments: Any) -> tuple[Tensor, ...]:
    x, gamma, beta, weights, biases, keys, *fields = arguments
    y, kept = passes.forward(Plan(*fields), x, gamma, beta, weights, biases, [state_of(key) for key in keys])
    return y, *map(as_bytes, filled(x, kept))


def _fake_forward(*arguments: Any) -> tuple[Tensor, ...]:
    x, gamma, beta, weights, biases, _, *fields = arguments
    y, kept = passes.fake_forward(Plan(*fields), x, gamma, beta, weights, biases)
    return y, *map(as_bytes, filled(x, kept))


def _backward(*arguments: Any) -> tuple[Tensor, ...]:
    dy, x, gamma, beta, weights, kept, keys, *fields = arguments
    states = [state_of(key) for key in keys]
    kept = Kept(
        *(t.view(E4M3) if name in _FP8_FIELDS else t for name, t in zip(Kept._fields, kept, strict=True))
    )
    return filled(dy, passes.backward(Plan(*fields), dy, x, gamma, beta, weights, kept, states))


def _fake_backward(*arguments: Any) -> tuple[Tensor, ...]:
    dy, _, gamma, beta, weights, _, _, *fields = arguments
    return filled(dy, passes.fake_backward(Plan(*fields), dy, gamma, beta, weights))


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, ...]) -> None:
    x, gamma, beta, weights, biases, keys, *fields = inputs
    ctx.plan, ctx.has_biases, ctx.count = Plan(*fields), bool(biases), len(weights)
    ctx.mark_non_differentiable(*output[1:])
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(x if _needs_input(ctx.plan) else None, gamma, beta, *output[1:], *weights, *keys)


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


def _any_grad(tensors: Sequence[Tensor | None]) -> bool:
    for tensor in tensors:  # noqa: SIM110 - a generator takes three times as long.
        if tensor is not None and tensor.requires_grad:
            return True
    return False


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
    recording = torch.is_grad_enabled()
    shared = len(weights) - 1 if activation else len(weights)
    plan = Plan(
        kind,
        eps,
        activation,
        transposed,
        x.dtype,
        dtype,
        *states[0].numerics,
        reuse.active,
        recording,
        recording and x.requires_grad,
        recording and _any_grad((gamma, beta)),
        recording and _any_grad(weights[:shared]),
        recording and _any_grad(biases[:shared]),
        recording and _any_grad(weights[shared:]),
        recording and _any_grad(biases[shared:]),
    )
    stateful = plan.reuse or plan.scaling == "delayed"
    if not stateful:
        states = []
    y: Tensor
    if not can_call_directly(x, gamma, beta, *weights, *biases):
        keys = [state.key for state in states]
        y = (_stateful_layer if stateful else _layer)(x, gamma, beta, weights, biases, keys, *plan)[0]
    elif not recording:
        y = passes.forward(plan, x, gamma, beta, weights, biases, states)[0]
    else:
        call = (plan, states, len(weights))
        y = _FP8Layer.apply(call, x, gamma, beta, *weights, *biases)  # type: ignore[no-untyped-call]
    return y
