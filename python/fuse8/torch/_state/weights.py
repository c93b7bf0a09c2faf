"""What is remembered for a weight, whichever module holds it: guesses of scales, and its FP8 copy.

A weight goes by its storage, which FSDP2 keeps while it frees and refills the memory.
"""

import functools
import weakref
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from fuse8 import _core
from fuse8.torch._library import capturing, current_stream
from fuse8.torch._state.history import ROLES

_spare_floats = functools.cache(_core.spare_floats)
_slots: dict[tuple[int, int], int] = {}

# For each open `reuse_weights`, of any thread, the same table: recomputation runs on autograd's threads.
caches: list["weakref.WeakKeyDictionary[Any, dict[Hashable, Tensor]]"] = []


def _identity(weight: Tensor) -> tuple[int, int]:
    return weight.untyped_storage()._cdata, int(weight.storage_offset())


def guesses_for(weight: Tensor) -> int:
    """An address. Any guess is safe, so nothing is ever freed: a slot just passes on to another weight."""
    start, count = _spare_floats(weight.get_device())
    if ROLES * (len(_slots) + 1) > count:
        _slots.clear()
    return start + 4 * ROLES * (_slots.setdefault(_identity(weight), len(_slots)) % (count // ROLES))


def cache_for(weights: Sequence[Tensor], form: Hashable, new_size: int | None) -> Tensor | None:
    """Their FP8 copy in that form. Only forward, which brings it up to date, gives a size to make one."""
    first, table = weights[0], caches[-1:]
    # A graph's replay could not tell whether a kept copy is still allocated.
    if not table or capturing(first):
        return None
    own = table[0].setdefault(first.untyped_storage(), {})
    key = (form, current_stream(first.get_device()), *((_identity(w), w.shape, w.stride()) for w in weights))
    if key not in own and new_size is not None:
        with torch.inference_mode(False):
            own[key] = first.new_zeros(new_size, dtype=torch.uint8)
    return own.get(key)
