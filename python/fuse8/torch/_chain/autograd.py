"""A chain under autograd: called directly in eager mode, and as two opaque operators when traced."""

import functools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.utils.flop_counter import register_flop_formula

from fuse8.torch._chain import in_place
from fuse8.torch._chain.plan import Plan, plan_from_text, to_text
from fuse8.torch._chain.steps import Step
from fuse8.torch._library import constant_to_compiler, operator
from fuse8.torch._recipes import CurrentScaling
from fuse8.torch._state.layer import LayerState
from fuse8.torch._state.weights import caches

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
NO_RECIPE = LayerState(CurrentScaling()).recipe_text
_plan = functools.lru_cache(maxsize=1024)(Plan)


def are_plain(tensors: Sequence[Tensor]) -> bool:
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


def _with_tokens(plan: Plan, grads: Sequence[Any], kept: Sequence[Any]) -> Any:
    """In backward, a matrix with a row for each token: a reduced loss has none, but its labels do."""
    return grads[0] if plan.output_forms[0][0][0] == -1 else kept[-1]


def _forward_body(launch: bool, tensors: list[Tensor], keys: list[Tensor], text: str, packs: bool) -> Any:
    plan, x = plan_from_text(text), tensors[0]
    packs = packs and plan.packs
    if launch:
        return plan.forward(tensors, plan.states(tensors, keys, True), packs)
    forms = plan.output_forms
    if packs:
        forms = [([-1, sum(plan.packed_widths)], forms[0][1]), *forms[1:-2]]
    fixed, chunks = plan.saved_size(0), (math.prod(x.shape[:-1]) + 127) // 128
    return _fakes(x, [*forms, ([fixed + (plan.saved_size(1) - fixed) * chunks], torch.uint8)])


class _Operators(NamedTuple):
    forward: Any
    # For `_Chain` under a compiler. It packs as eager mode does, and has no autograd kernel to run.
    bare: Any
    backward: Any


def _register(overload: str, bare_overload: str, *tags: torch.Tag) -> _Operators:
    last = "Tensor[] keys, str plan) -> Tensor[]"
    forward = operator(f"chain{overload}(Tensor[] tensors, {last}", differentiable=True, tags=tags)(
        functools.partial(_forward_body, packs=False)
    )
    bare = operator(f"chain{bare_overload}(Tensor[] tensors, {last}", tags=tags)(
        functools.partial(_forward_body, packs=True)
    )

    @operator(f"chain_backward{overload}(Tensor[] grads, Tensor[] kept, Tensor saved, {last}", tags=tags)
    def backward(launch: bool, *arguments: Any) -> list[Tensor]:
        grads, kept, saved, keys, text = arguments
        plan = plan_from_text(text)
        if launch:
            return plan.backward(grads, kept, saved, plan.states(kept, keys, False))
        return _fakes(_with_tokens(plan, grads, kept), plan.result_forms)

    def save(ctx: Any, inputs: tuple[Any, ...], output: list[Tensor]) -> None:
        tensors, keys, text = inputs
        plan = plan_from_text(text)
        if any(t.requires_grad and not wanted for t, wanted in zip(tensors, plan.wanted, strict=True)):
            plan = None  # type: ignore[assignment]
        _save(ctx, plan, tensors, keys, output, backward is _stateful.backward)

    def differentiate(ctx: Any, grads: list[Tensor]) -> tuple[Any, ...]:
        return _differentiate(ctx, grads[:-1]), [None] * len(ctx.keys), None

    torch.library.register_autograd(f"fuse8::chain{overload}", differentiate, setup_context=save)
    return _Operators(forward, bare, backward)


_stateless = _register("", ".bare")
# Histories and reused weights are managed on the host, which the compiler's own CUDA graphs would skip.
_stateful = _register(".stateful", ".stateful_bare", torch.Tag.cudagraph_unsafe)


@register_flop_formula(torch.ops.fuse8.chain)
def _forward_flops(shapes: Any, _keys: Any, plan: str, **_: Any) -> int:
    return plan_from_text(plan).flops(False) * math.prod(shapes[0][:-1])


@register_flop_formula(torch.ops.fuse8.chain_backward)
def _backward_flops(grads: Any, kept: Any, *others: Any, **_: Any) -> int:
    plan = plan_from_text(others[-1])
    return plan.flops(True) * math.prod(_with_tokens(plan, grads, kept)[:-1])


def _save(
    ctx: Any, plan: Plan | None, tensors: Any, keys: Any, results: list[Tensor], is_stateful: bool
) -> None:
    ctx.plan, ctx.keys, ctx.is_stateful = plan, keys, is_stateful
    if plan is not None:
        everything = (*tensors, *results)
        ctx.save_for_backward(results[-1], *[everything[place] for place in plan.kept_places])


def _traced_backward(text: str, is_stateful: bool, grads: Any, kept: Any, saved: Tensor, keys: Any) -> Any:
    results = (_stateful if is_stateful else _stateless).backward(list(grads), kept, saved, keys, text)
    return plan_from_text(text).spread(results, grads[0])


@constant_to_compiler
def _hide_traced_backward() -> None:
    """Dynamo cannot follow the extension. Not at import, since that would load Dynamo."""
    torch.compiler.allow_in_graph(_traced_backward)  # type: ignore[no-untyped-call]


def _differentiate(ctx: Any, grads: Sequence[Tensor], is_eager: bool = False) -> list[Tensor | None]:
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
    is_compiled = torch.compiler.is_dynamo_compiling()  # By compiled autograd, or within a compiled function.
    if is_compiled:
        _hide_traced_backward()
    if is_compiled or not are_plain((*grads, saved, *kept)):
        return _traced_backward(plan.text, ctx.is_stateful, grads, kept, saved, ctx.keys)  # type: ignore[no-any-return]
    into = None
    if is_eager and plan.trained_linears:
        into = in_place.weight_gradients(ctx, plan)
    elif is_eager and plan.overwrites_logits and ctx.may_donate:
        into = in_place.donated(kept, len(plan.wanted))
    results = plan.backward(grads, kept, saved, plan.states(kept, ctx.keys, False), into)
    return plan.spread(results, grads[0])  # type: ignore[no-any-return]


def _forward(
    plan: Plan, tensors: Sequence[Tensor], keys: Sequence[Tensor], operators: _Operators | None = None
) -> list[Tensor]:
    results: list[Tensor]
    if operators is None:
        results = plan.forward(tensors, plan.states(tensors, keys, True), plan.packs)
    elif type(tensors[0]) in _PLAIN_TYPES:
        # A selective checkpoint that kept the packed tensor would not notice a write to one of its parts.
        return operators.forward(tensors, keys, plan.text)  # type: ignore[no-any-return]
    else:
        results = operators.bare(tensors, keys, plan.text)
    if not plan.packs:
        return results
    # To autograd these are no views, so each may be changed in place.
    q, k, v = results[0].unsafe_split_with_sizes(plan.packed_widths, -1)
    return [q, *results[1:-1], k, v, results[-1]]


class _Chain(torch.autograd.Function):
    """`call` has the plan, the keys, the operators if it is traced, and whether to hand the input on."""

    @staticmethod
    def forward(ctx: Any, call: tuple[Plan, list[Tensor], Any, bool], *tensors: Tensor) -> tuple[Tensor, ...]:
        plan, keys, operators, hands_on = call
        x, ctx.is_eager = tensors[0], operators is None
        results = _forward(plan, tensors, keys, operators)
        if ctx.is_eager and plan.trained_linears:
            ctx.lane = in_place.current_lane(x)
        if plan.overwrites_logits:
            # An alias, so that the storage's owners tell whether the caller still has the logits.
            tensors, ctx.may_donate = (x.detach(), *tensors[1:]), in_place.may_donate()
        _save(ctx, plan, tensors, keys, results, operators is not _stateless)
        return (*results[:-1], x) if hands_on else tuple(results[:-1])

    @staticmethod
    def backward(ctx: Any, *grads: Tensor) -> tuple[Tensor | None, ...]:
        return None, *_differentiate(ctx, grads, ctx.is_eager)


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
    recipe = states[0].recipe_text if states else NO_RECIPE
    keys = [state.history.key for state in states if state.history is not None]
    if keys and torch.compiler.is_compiling() and _is_exporting():
        keys = [state.history.table[-1].to(x.device) for state in states if state.history is not None]
    return call((name, width, tuple(described), recipe, dtype), tensors, keys)


def _inputs(tensors: Sequence[Tensor]) -> tuple[Any, ...]:
    return tuple([(tensor.dtype, tensor.dim(), tensor.requires_grad) for tensor in tensors])


def call(
    chain: tuple[Any, ...], tensors: list[Tensor], keys: list[Tensor], hands_on: bool | None = None
) -> Sequence[Tensor]:
    """With `hands_on`, the input is a last output, whose gradient the chain adds to its own.

    It is None outside a rewritten graph, where a tracer must record an operator that has a derivative.
    """
    arguments = *chain, _inputs(tensors), torch.is_grad_enabled()
    if torch.compiler.is_compiling() or not are_plain(tensors):
        operators = _stateful if (keys or caches) and not _is_exporting() else _stateless
        text = to_text(*_constant(arguments))
        if hands_on is not None:
            return _apply((plan_from_text(text), keys, operators, hands_on), *tensors)  # type: ignore[no-any-return]
        return operators.forward(tensors, keys, text)[:-1]  # type: ignore[no-any-return]
    plan = _plan(*arguments)
    if torch._C._are_functorch_transforms_active():
        return _Chain.apply((plan, keys, None, hands_on), *tensors)  # type: ignore[no-untyped-call,no-any-return]
    tensors = [torch._C._functorch.unwrap_if_dead(tensors[0]), *tensors[1:]]
    # The function refuses a tangent, which would otherwise be dropped.
    if plan.has_backward or hands_on or forward_ad._current_level >= 0:
        return _apply((plan, keys, None, hands_on), *tensors)  # type: ignore[no-any-return]
    return _forward(plan, tensors, keys)[:-1]


def fixed_call() -> Any:
    """`call` for one place in a graph whose guards fix the plan."""
    plan: Plan | None = None

    def chain(described: tuple[Any, ...], tensors: list[Tensor], keys: list[Tensor], hands_on: bool) -> Any:
        nonlocal plan
        if plan is not None and not torch._C._len_torch_dispatch_stack():
            return _apply((plan, keys, None, hands_on), *tensors)
        if are_plain(tensors):
            plan = _plan(*described, _inputs(tensors), torch.is_grad_enabled())
        return call(described, tensors, keys, hands_on)

    return chain
