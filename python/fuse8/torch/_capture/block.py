"""A module whose forward method is captured, whenever nobody could tell the difference."""

import sys
from typing import Any

import torch
from torch import Tensor, nn
from torch._compile import _disable_dynamo
from torch.autograd import forward_ad
from torch.utils._pytree import tree_leaves

from fuse8.torch._capture.cache import EmptyCache, is_cache, is_empty_for
from fuse8.torch._chain.autograd import are_plain
from fuse8.torch._convert.classes import Derived
from fuse8.torch._distributed.styles import has_only_a_style, local_part
from fuse8.torch._library import capturing, constant_to_compiler
from fuse8.torch._nn.parts import has_global_hooks, is_wrapped
from fuse8.torch._state.contexts import is_disabled, outside_spans
from fuse8.torch._state.routes import Route, route_of_call

_captures: dict[Any, Any] = {}


def _is_idle(hook: Any) -> bool:
    """transformers leaves hooks on attention modules, which act only while their outputs are asked for."""
    collecting = sys.modules.get("transformers.utils.output_capturing")
    if collecting is None or getattr(hook, "__globals__", None) is not vars(collecting):
        return False
    cells = dict(zip(hook.__code__.co_freevars, hook.__closure__ or (), strict=True))
    return "key" in cells and cells["key"].cell_contents not in (collecting._active_collector.get() or ())


def parts_of(block: nn.Module) -> list[nn.Module]:
    """`modules()` without the block itself, and much faster."""
    parts = [part for part in block._modules.values() if part is not None]
    for part in parts:
        if part._modules:
            parts += [child for child in part._modules.values() if child is not None and child not in parts]
    return parts


def obstacle(parts: list[nn.Module]) -> str:
    """Why a graph may not stand for these modules' calls; "" if it may."""
    if has_global_hooks():
        return "every module has a hook"
    for part in parts:
        is_hooked = part._forward_hooks and not all(map(_is_idle, part._forward_hooks.values()))
        if (is_hooked or is_wrapped(part)) and not has_only_a_style(part):
            return "a part has a hook"
        if part._compiled_call_impl is not None or "_orig_mod" in part._modules:
            return "a part is compiled on its own"
    return ""


def capture_of(block: Any, parts: list[nn.Module], create: bool = False) -> Any:
    # No guard is sure to see that the class which a norm or a block stands for has got another method.
    kinds = [type(block), *map(type, parts)]
    originals = [part.__dict__["_original"] for part in parts if "_original" in part.__dict__]
    originals += [kind._original for kind in kinds if issubclass(kind, Block)]
    styles = [
        (place, len(part._forward_pre_hooks), len(part._forward_hooks))
        for place, part in enumerate(parts)
        if (part._forward_pre_hooks or part._forward_hooks) and has_only_a_style(part)
    ]
    key = *kinds, *[kind.forward for kind in originals], *styles
    capture = _captures.get(key)
    if capture is None and create:
        from fuse8.torch._capture.capture import Capture  # It imports Dynamo, which is slow.

        capture = _captures[key] = Capture(type(block).__name__)
    return capture


@constant_to_compiler
def _join_compilation() -> None:
    from fuse8.torch._capture.compiler import rewrite_current_graph

    rewrite_current_graph()


@_disable_dynamo
def _try_graph(block: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[bool, Any]:
    """Whether a graph ran, and its result. If none did, the second is None or a call for afterwards."""
    values = [*args, *kwargs.values()]
    tensors = [value for value in values if isinstance(value, Tensor)]
    if not tensors or forward_ad._current_level >= 0 or is_disabled(block):
        return False, None
    parts, caches = parts_of(block), [value for value in values if is_cache(value)]
    if not are_plain(tensors) and not (
        are_plain(list(map(local_part, tensors))) and any(map(has_only_a_style, parts))
    ):
        return False, None
    if obstacle(parts) or torch._C._are_functorch_transforms_active():
        return False, None
    capture = capture_of(block, parts, create=True)
    if len(caches) > 1 or (caches and not is_empty_for(caches[0], [block, *parts])):
        capture.has_run.setdefault(block, False)
        return False, None
    stand_in = EmptyCache()
    if caches:
        args = tuple([stand_in if value is caches[0] else value for value in args])
        kwargs = {name: stand_in if value is caches[0] else value for name, value in kwargs.items()}
    missed = capture.MISSED
    result = outside_spans(capture.replay, block, args, kwargs)
    if result is missed:
        kind = block.training, torch.is_grad_enabled(), *map(type, values)
        refusals = capture.refusals.setdefault(block, {})
        if kind in refusals or capturing(tensors[0]) or not capture.may_record():
            return False, None
        hooked = [part for part in parts if part._forward_hooks and not has_only_a_style(part)]
        result, reason = outside_spans(capture.record, block, args, kwargs, hooked)
        if result is missed:
            return False, lambda: refusals.update({kind: reason})
    capture.has_run[block] = True
    if caches:
        if any(leaf is stand_in for leaf in tree_leaves(result)):
            result = torch.utils._pytree.tree_map_only(EmptyCache, lambda _: caches[0], result)
        stand_in.pass_on(caches[0])
    return True, result


def run_block(block: Any, route: Route, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """Runs its `_own_forward`, as a graph if it may."""
    if torch.compiler.is_compiling():
        if torch.compiler.is_dynamo_compiling() and not is_disabled(block):
            _join_compilation()
        return block._own_forward(*args, **kwargs)
    ran, result = _try_graph(block, args, kwargs) if route.may_fuse else (False, None)
    if ran:
        return result
    route.may_fuse = False
    output = block._own_forward(*args, **kwargs)
    # A call that was simply wrong has raised by now, and says nothing about the next.
    if result is not None:
        result()
    return output


class Block(Derived):
    def _own_forward(self, *args: Any, **kwargs: Any) -> Any:
        return super().forward(*args, **kwargs)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return run_block(self, route_of_call(self), args, kwargs)
