"""Delayed scaling's entries in a state_dict. The other recipes have no state."""

from collections.abc import Mapping
from typing import Any, TypeVar

import torch
from torch import Tensor

from fuse8.torch._delayed import History

FORMAT_VERSION = 1
KEYS = ("fp8_version", "fp8_amax_history", "fp8_scale")

_Value = TypeVar("_Value")


def plain_state_dict(state_dict: Mapping[str, _Value]) -> dict[str, _Value]:
    """A converted model's state_dict without its FP8 state, which the original model loads strictly."""
    return {key: value for key, value in state_dict.items() if key.rpartition(".")[2] not in KEYS}


def entry(history: History, name: str, device: torch.device | None = None) -> Tensor:
    """A copy, since safetensors refuses tensors that share memory."""
    if name == "fp8_version":
        return torch.tensor(FORMAT_VERSION, device=device)
    return (history.table[-1] if name == "fp8_scale" else history.table[:-1]).to(device=device, copy=True)


def load(history: History | None, entries: dict[str, Any], prefix: str, has_weight: bool) -> str | None:
    """Takes a layer's entries, by their names in `KEYS`. Returns what is wrong with them, if anything."""
    if not entries:
        # New weights have no use for the old ones' scales. A partial load, such as an adapter's, keeps them.
        if history is not None and has_weight:
            history.load(0.0, 1.0)
        return None
    version = entries.get("fp8_version")
    if isinstance(version, Tensor) and version.flatten().tolist() != [FORMAT_VERSION]:
        return (
            f"{prefix}fp8_version is {version.tolist()}, but this fuse8 reads version {FORMAT_VERSION}; "
            "upgrade fuse8, or drop the FP8 state with plain_state_dict"
        )
    if history is None:
        return None
    for name in KEYS:
        found, needed = entries.get(name), entry(history, name).shape
        if not isinstance(found, Tensor) or found.shape != needed:
            what = f"has shape {list(found.shape)}" if isinstance(found, Tensor) else f"is {found!r}"
            return (
                f"{prefix}{name} {what}, but a recipe with history_length={history.recipe.history_length} "
                f"needs a tensor of shape {list(needed)}"
            )
    scales = entries["fp8_scale"].detach()
    if not bool(((scales > 0) & scales.isfinite()).all()):
        return f"{prefix}fp8_scale is {scales.tolist()}, but scales must be finite and positive"
    history.load(entries["fp8_amax_history"].detach(), scales)
    return None
