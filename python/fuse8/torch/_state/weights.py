"""The FP8 copies that `reuse_weights` keeps. A weight goes by its storage, whichever module holds it."""

import weakref
from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor

from fuse8.torch._library import capturing, current_stream

# For each open `reuse_weights`, of any thread, the same table: recomputation runs on autograd's threads.
caches: list["weakref.WeakKeyDictionary[Any, dict[Hashable, Tensor]]"] = []


def cache_for(weights: Sequence[Tensor], form: Hashable, new_size: int | None) -> Tensor | None:
    """Their FP8 copy in that form. Only forward, which brings it up to date, gives a size to make one."""
    first, table = weights[0], caches[-1:]
    # A graph's replay could not tell whether a kept copy is still allocated.
    if not table or capturing(first):
        return None
    own = table[0].setdefault(first.untyped_storage(), {})
    places = [(w.untyped_storage()._cdata, w.storage_offset(), w.shape, w.stride()) for w in weights]
    key = (form, current_stream(first.get_device()), *places)
    if key not in own and new_size is not None:
        with torch.inference_mode(False):
            own[key] = first.new_zeros(new_size, dtype=torch.uint8)
    return own.get(key)
