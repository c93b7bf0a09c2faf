"""A chain under autograd: called directly in eager mode, and as two opaque operators when traced."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils.flop_counter import register_flop_formula

from fuse8.torch._chain.plan import Plan, plan_from_text, to_text
from fuse8.torch._chain.steps import Step
from fuse8.torch._library import operator
from fuse8.torch._recipes import CurrentScaling
from fuse8.torch._state.layer import LayerState
from fuse8.torch._state.weights import caches

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_NO_RECIPE = LayerState(CurrentScaling()).recipe_text
_plan = functools.lru_cache(maxsize=1024)(Plan)


def _are_plain(tensors: Sequence[Tensor]) -> bool:
    """True when these are ordinary tensors and nothing is tracing them. It saves the dispatcher's time."""
    if torch._C._len_torch_dispatch_stack() or torch._C._is_tracing():
        return False
    for tensor in tensors:
        if type(tensor) not in _PLAIN_TYPES:
            return False
    return tensors[0].is_cuda or tensors[0].is_cpu


def _register(overload: str, *tags: torch.Tag) -> tuple[Any, Any]:
    last = "Tensor[] keys, str plan) -> Tensor[]"

    @operator(f"chain{overload}(Tensor[] tensors, {last}", differentiable=True, tags=tags)
    def forward(launch: bool, tensors: list[Tensor], keys: list[Tensor], plan: str) -> list[Tensor]:
        return plan_from_text(plan).forward(tensors, keys, launch)

    @operator(f"chain_backward{overload}(Tensor[] grads, Tensor[] kept, Tensor saved, {last}", tags=tags)
    def backward(launch: bool, *arguments: Any) -> list[Tensor]:
        grads, kept, saved, keys, plan = arguments
        return plan_from_text(plan).backward(grads, kept, saved, keys, launch)

    def save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
        tensors, keys, text = inputs
        plan = plan_from_text(text)
        if any(t.requires_grad and not wanted for t, wanted in zip(tensors, plan.wanted, strict=True)):
            plan = None  # type: ignore[assignment]
        _save(ctx, plan, tensors, keys, output, backward)

    def differentiate(ctx: Any, grads: list[Tensor]) -> tuple[Any, ...]:
        return _differentiate(ctx, grads[:-1]), [None] * len(ctx.keys), None

    torch.library.register_autograd(f"fuse8::chain{overload}", differentiate, setup_context=save)
    return forward, backward


_stateless = _register("")
# Histories and reused weights are managed on the host, which the compiler's own CUDA graphs would skip.
_stateful = _register(".stateful", torch.Tag.cudagraph_unsafe)


@register_flop_formula(torch.ops.fuse8.chain)
def _forward_flops(shapes: Any, _keys: Any, plan: str, **_: Any) -> int:
    return plan_from_text(plan).flops(math.prod(shapes[0][:-1]), False)


@register_flop_formula(torch.ops.fuse8.chain_backward)
def _backward_flops(shapes: Any, *others: Any, **_: Any) -> int:
    return plan_from_text(others[-1]).flops(math.prod(shapes[0][:-1]), True)


def _save(ctx: Any, plan: Plan | None, tensors: Any, keys: Any, results: list[Tensor], backward: Any) -> None:
    ctx.plan, ctx.keys, ctx.backward_operator = plan, keys, backward
    if plan is not None:
        everything = (*tensors, *results)
        ctx.save_for_backward(results[-1], *[everything[place] for place in plan.kept])


def _differentiate(ctx: Any, grads: Sequence[Tensor]) -> list[Tensor | None]:
    plan = ctx.plan
    if plan is None:
        raise RuntimeError(
            "fuse8: a gradient is wanted that was off when this graph was traced; trace it again"
        )
    if torch.is_grad_enabled():
        raise RuntimeError(
            f"{plan.name}: backward ran with create_graph=True, but it has no second derivative"
        )
    saved, *kept = ctx.saved_tensors
    if _are_plain((*grads, saved, *kept)):
        results = plan.backward(grads, kept, saved, ctx.keys)
    else:
        results = ctx.backward_operator(list(grads), kept, saved, ctx.keys, plan.text)
    return [grad if wanted else None for grad, wanted in zip(plan.spread(results), plan.wanted, strict=True)]


class _Chain(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Plan, list[Tensor]], *tensors: Tensor) -> tuple[Tensor, ...]:
        plan, keys = call
        results = plan.forward(tensors, keys)
        _save(ctx, plan, tensors, keys, results, _stateful[1])
        return tuple(results[:-1])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, *_differentiate(ctx, grads)


# `apply` without its Python layer, which only functorch needs.
_apply: Any = super(torch.autograd.Function, _Chain).apply
# As `torch.compiler.assume_constant_result` does, which would import the compiler.
to_text._dynamo_marked_constant = True  # type: ignore[attr-defined]


def run(
    name: str,
    x: Tensor,
    width: int,
    steps: Sequence[Step],
    dtype: torch.dtype,
    states: Sequence[LayerState] = (),
) -> Sequence[Tensor]:
    """The chain's outputs. `states` has an entry for each linear step, and all have one recipe."""
    tensors = [x]
    for _, own in steps:
        tensors += own
    inputs = tuple([(tensor.dtype, tensor.dim(), tensor.requires_grad) for tensor in tensors])
    recipe = states[0].recipe_text if states else _NO_RECIPE
    arguments = (
        name,
        width,
        tuple([step[0] for step in steps]),
        recipe,
        dtype,
        inputs,
        torch.is_grad_enabled(),
    )
    histories = [state.history for state in states if state.history is not None]
    if torch.compiler._is_exporting_flag:
        scales = [history.table[-1].to(x.device) for history in histories]
        return _stateless[0](tensors, scales, to_text(*arguments))[:-1]  # type: ignore[no-any-return]
    keys = [history.key for history in histories]
    if torch.compiler.is_compiling() or not _are_plain(tensors):
        forward = (_stateful if keys or caches else _stateless)[0]
        return forward(tensors, keys, to_text(*arguments))[:-1]  # type: ignore[no-any-return]
    plan = _plan(*arguments)
    if torch._C._are_functorch_transforms_active():
        return _Chain.apply((plan, keys), *tensors)  # type: ignore[no-untyped-call,no-any-return]
    tensors[0] = torch._C._functorch.unwrap_if_dead(x)
    return _apply((plan, keys), *tensors) if plan.has_backward else plan.forward(tensors, keys)[:-1]
