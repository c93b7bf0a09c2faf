"""PEFT's `modules_to_save` with delayed scaling.

PEFT requires each key of such a copy's own state_dict in an adapter's file. So that plain adapters load, that
state_dict has no entries of ours. The whole model's keeps them, and an adapter that has them restores them.
"""

import weakref
from typing import Any

from torch import nn

from fuse8.torch._checkpoint.entries import CheckpointedModule, is_entry
from fuse8.torch._library import hook_new_modules

_COPIES = "modules_to_save"
_watched: "weakref.WeakSet[nn.Module]" = weakref.WeakSet()


def _drop_entries(_module: nn.Module, state_dict: dict[str, Any], prefix: str, _metadata: Any) -> None:
    for key in [key for key in state_dict if not prefix and is_entry(key)]:
        del state_dict[key]


def _route_entries(wrapper: nn.Module, state_dict: dict[str, Any], prefix: str, *_: Any) -> None:
    for adapter in getattr(wrapper, _COPIES):
        target = f"{prefix}{_COPIES}.{adapter}."
        if any(key.startswith(target) for key in state_dict):
            for key in [key for key in state_dict if key.startswith(prefix) and is_entry(key)]:
                if not key.startswith((prefix + _COPIES, f"{prefix}original_module")):
                    state_dict[target + key.removeprefix(prefix)] = state_dict.pop(key)


def _is_delayed(module: nn.Module) -> bool:
    return any(isinstance(part, CheckpointedModule) and part._fp8.history for part in module.modules())


def note_child(parent: nn.Module, name: str, child: nn.Module | None) -> None:
    """PEFT gives a wrapper a table of copies, and then fills that."""
    if name == _COPIES and isinstance(child, nn.ModuleDict) and child not in _watched and _is_delayed(parent):
        _watched.add(child)
        parent._register_load_state_dict_pre_hook(_route_entries, with_module=True)  # type: ignore[no-untyped-call]
    elif child is not None and parent in _watched and _drop_entries not in child._state_dict_hooks.values():
        child._register_state_dict_hook(_drop_entries)  # type: ignore[no-untyped-call]


def forget(module: nn.Module) -> None:
    for hooks in (module._state_dict_hooks, module._load_state_dict_pre_hooks):
        for key in [
            key for key, h in hooks.items() if getattr(h, "hook", h) in (_drop_entries, _route_entries)
        ]:
            del hooks[key]
    _watched.discard(module)


hook_new_modules(note_child)
