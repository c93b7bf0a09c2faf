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
from fuse8.torch._library import constant_to_compiler, operator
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


def _fakes(like: Tensor, forms: Sequence[tuple[list[int], torch.dtype]]) -> list[Tensor]:
    shapes = [(*like.shape[:-1], shape[1]) if shape[:-1] == [-1] else shape for shape, _ in forms]
    return [like.new_empty(shape, dtype=dtype) for shape, (_, dtype) in zip(shapes, forms, strict=True)]


def _register(overload: str, *tags: torch.Tag) -> tuple[Any, Any]:
    last = "Tensor[] keys, str plan) -> Tensor[]"

    @operator(f"chain{overload}(Tensor[] tensors, {last}", differentiable=True, tags=tags)
    def forward(launch: bool, tensors: list[Tensor], keys: list[Tensor], text: str) -> list[Tensor]:
        plan, x = plan_from_text(text), tensors[0]
        if launch:
            return plan.forward(tensors, plan.states(tensors, keys, True))
        fixed, chunks = plan.saved_size(0), (math.prod(x.shape[:-1]) + 127) // 128
        saved = [fixed + (plan.saved_size(1) - fixed) * chunks], torch.uint8
        return _fakes(x, [*plan.output_forms, saved])

    @operator(f"chain_backward{overload}(Tensor[] grads, Tensor[] kept, Tensor saved, {last}", tags=tags)
    def backward(launch: bool, *arguments: Any) -> list[Tensor]:
        grads, kept, saved, keys, text = arguments
        plan = plan_from_text(text)
        if launch:
            return plan.backward(grads, kept, saved, plan.states(kept, keys, False))
        return _fakes(grads[0], plan.result_forms)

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
    return plan_from_text(plan).flops(False) * math.prod(shapes[0][:-1])


@register_flop_formula(torch.ops.fuse8.chain_backward)
def _backward_flops(shapes: Any, *others: Any, **_: Any) -> int:
    return plan_from_text(others[-1]).flops(True) * math.prod(shapes[0][:-1])


def _save(ctx: Any, plan: Plan | None, tensors: Any, keys: Any, results: list[Tensor], backward: Any) -> None:
    ctx.plan, ctx.keys, ctx.backward_operator = plan, keys, backward
    if plan is not None:
        everything = (*tensors, *results)
        ctx.save_for_backward(results[-1], *[everything[place] for place in plan.kept_places])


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
        results = plan.backward(grads, kept, saved, plan.states(kept, ctx.keys, False))
    else:
        results = ctx.backward_operator(list(grads), kept, saved, ctx.keys, plan.text)
    return plan.spread(results)  # type: ignore[no-any-return]


class _Chain(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Plan, list[Tensor]], *tensors: Tensor) -> tuple[Tensor, ...]:
        plan, keys = call
        results = plan.forward(tensors, plan.states(tensors, keys, True))
        _save(ctx, plan, tensors, keys, results, _stateful[1])
        return tuple(results[:-1])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, *_differentiate(ctx, grads)


# `apply` without its Python layer, which only functorch needs.
_apply: Any = super(torch.autograd.Function, _Chain).apply


@constant_to_compiler
def _is_exporting() -> bool:
    """Traced as it is, this is true under any compilation in some versions of PyTorch."""
    return torch.compiler.is_exporting()


def _constant(value: Any) -> Any:
    """A plan is for one width and one epsilon, where a tracer may hold a symbol."""
    if isinstance(value, tuple):
        return tuple([_constant(item) for item in value])
    if isinstance(value, (int, float, torch.SymInt)):
        from torch.fx.experimental.symbolic_shapes import guard_scalar  # Slow to import.

        return guard_scalar(value)
    return value


def run(
    name: str,
    x: Tensor,
    width: int,
    steps: Sequence[Step],
    dtype: torch.dtype,
    states: Sequence[LayerState] = (),
) -> Sequence[Tensor]:
    """The chain's outputs. `states` has an entry for each linear step, and all have one recipe."""
    tensors, described = [x], []
    for fields, own in steps:
        described.append(fields)
        tensors += own
    inputs = tuple([(tensor.dtype, tensor.dim(), tensor.requires_grad) for tensor in tensors])
    recipe = states[0].recipe_text if states else _NO_RECIPE
    arguments = name, width, tuple(described), recipe, dtype, inputs, torch.is_grad_enabled()
    keys = [state.history.key for state in states if state.history is not None]
    if torch.compiler.is_compiling() or not _are_plain(tensors):
        exporting = _is_exporting()
        if exporting:
            keys = [state.history.table[-1].to(x.device) for state in states if state.history is not None]
        forward = (_stateful if (keys or caches) and not exporting else _stateless)[0]
        return forward(tensors, keys, to_text(*_constant(arguments)))[:-1]  # type: ignore[no-any-return]
    plan = _plan(*arguments)
    if torch._C._are_functorch_transforms_active():
        return _Chain.apply((plan, keys), *tensors)  # type: ignore[no-untyped-call,no-any-return]
    tensors[0] = torch._C._functorch.unwrap_if_dead(x)
    if plan.has_backward:
        return _apply((plan, keys), *tensors)  # type: ignore[no-any-return]
    return plan.forward(tensors, plan.states(tensors, keys, True))[:-1]
