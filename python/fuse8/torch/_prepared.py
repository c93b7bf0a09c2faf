"""A cache for what follows from a call's options, shapes and dtypes, so that a step need not derive it again.

Entries hold no tensors and no addresses.
"""

from collections.abc import Callable, Hashable
from typing import Any, TypeVar

from torch import Tensor

_T = TypeVar("_T")
_MOST_ENTRIES = 512
_entries: dict[Hashable, Any] = {}


def prepared(build: Callable[..., _T], options: tuple[Hashable, ...], *tensors: Tensor | None) -> _T:
    """`build(*options, *tensors)`, which may read only each tensor's shape, dtype, device and grad flag."""
    key = (
        build,
        options,
        *[t if t is None else (t.shape, t.dtype, t.device, t.requires_grad) for t in tensors],
    )
    entry: _T | None = _entries.get(key)
    if entry is None:
        if len(_entries) >= _MOST_ENTRIES:
            _entries.clear()
        entry = _entries[key] = build(*options, *tensors)
    return entry
