"""A checkpoint's recomputation must save what its first run saved, even if a hook has gone in between."""

import inspect
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn


@dataclass
class Route:
    may_fuse: bool = True


# The calls of each module in each live checkpoint that is not reentrant, and how many were recomputed.
_routes: WeakKeyDictionary[Any, dict[int, list[Route]]] = WeakKeyDictionary()
_replayed: WeakKeyDictionary[Any, Counter[int]] = WeakKeyDictionary()


def route_of_call(module: nn.Module) -> Route:
    """Ask once in each call, and clear `may_fuse` if it calls its parts one by one."""
    hooks = (
        None if torch.compiler.is_compiling() else torch._C._autograd._top_saved_tensors_default_hooks(False)
    )
    pack = hooks and inspect.unwrap(hooks[0])
    if not pack or getattr(pack, "__module__", None) != "torch.utils.checkpoint":
        return Route()
    held, key = dict(zip(pack.__code__.co_freevars, pack.__closure__ or (), strict=True)), id(module)
    route = Route()
    if "frame" in held:
        _routes.setdefault(held["frame"].cell_contents, defaultdict(list))[key].append(route)
    elif "target_frame_ref" in held:
        calls = _routes.get(held["target_frame_ref"].cell_contents(), {}).get(key, [])
        counts = _replayed.setdefault(pack, Counter())
        counts[key] += 1
        route.may_fuse = counts[key] > len(calls) or calls[counts[key] - 1].may_fuse
    return route
