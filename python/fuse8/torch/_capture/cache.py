"""transformers makes a key-value cache even in training, which would give each layer a graph of its own."""

from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn

from fuse8.torch._capture.strides import ANY_STRIDES


def is_cache(value: object) -> bool:
    return hasattr(type(value), "get_seq_length")


def is_empty_for(cache: Any, parts: Sequence[nn.Module]) -> bool:
    """Whether it will hand these modules' keys and values back as they are."""
    named = (vars(part).get(name) for part in parts for name in ("layer_idx", "layer_id"))
    layers = {index for index in named if isinstance(index, int)}
    kind = type(cache)
    if not layers or kind.__name__ != "DynamicCache" or not kind.__module__.startswith("transformers."):
        return False
    kinds = {type(cache.layers[index]).__name__ for index in layers if index < len(cache.layers)}
    return kinds <= {"DynamicLayer", "DynamicSlidingWindowLayer"} and not any(
        map(cache.get_seq_length, layers)
    )


class EmptyCache:
    """Stands for one in a captured graph. Code that wants more than one update of it cannot be captured."""

    def __init__(self) -> None:
        self.updates: list[Any] = []

    def update(self, keys: Tensor, values: Tensor, *args: Any, **kwargs: Any) -> tuple[Tensor, Tensor]:
        if self.updates:
            raise NotImplementedError("a second update of the cache")
        self.updates.append(((ANY_STRIDES(keys), ANY_STRIDES(values), *args), kwargs))
        return keys, values

    def pass_on(self, cache: Any) -> None:
        for args, kwargs in self.updates:
            if cache.update(*args, **kwargs)[0].shape != args[0].shape:
                raise RuntimeError(
                    "fuse8: a block wrote to the cache of a layer that none of its modules' layer_idx names; "
                    "pass use_cache=False"
                )
