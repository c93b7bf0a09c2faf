"""A checkpoint's recomputation must save what its first run saved, even if a hook has gone in between."""

import inspect
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch import nn

# For each live checkpoint that is not reentrant, the modules that called their parts one by one.
_apart: WeakKeyDictionary[Any, set[int]] = WeakKeyDictionary()


def _held_by_hook(name: str) -> Any:
    hooks = torch._C._autograd._top_saved_tensors_default_hooks(False)
    pack = hooks and inspect.unwrap(hooks[0])
    if getattr(pack, "__module__", None) != "torch.utils.checkpoint" or name not in pack.__code__.co_freevars:
        return None
    return pack.__closure__[pack.__code__.co_freevars.index(name)].cell_contents


def note_apart(module: nn.Module) -> None:
    if not torch.compiler.is_compiling() and (checkpoint := _held_by_hook("frame")) is not None:
        _apart.setdefault(checkpoint, set()).add(id(module))


def ran_apart(module: nn.Module) -> bool:
    """Whether this is a recomputation, in whose first run the module was not fused."""
    if (
        torch.compiler.is_compiling()
        or not _apart
        or (checkpoint := _held_by_hook("target_frame_ref")) is None
    ):
        return False
    return id(module) in _apart.get(checkpoint(), ())
