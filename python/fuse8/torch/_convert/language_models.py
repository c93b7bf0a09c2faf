"""The mixins of a language model whose loss needs more than another `loss_function`."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fuse8.torch._convert.classes import Derived
from fuse8.torch._convert.logits import PendingLogits, waiting
from fuse8.torch._convert.losses import Labels, calls_pytorch, has_our_loss
from fuse8.torch._library import constant_to_compiler
from fuse8.torch._nn.parts import origin

_needs_labels: Callable[[Any], bool] = functools.cache(calls_pytorch)


@constant_to_compiler
def _place_of_labels(kind: Any) -> int:
    names = list(inspect.signature(kind.forward).parameters)[1:]
    return names.index("labels") if "labels" in names else len(names)


def _labels(model: Derived, args: Any, kwargs: Any) -> Any:
    place = _place_of_labels(model._original)
    return kwargs.get("labels", args[place] if place < len(args) else None)


def _marked(model: Derived, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """A compiler fuses PyTorch's loss by itself."""
    if torch.compiler.is_compiling() or not _needs_labels(model._original):
        return args, kwargs
    if type(labels := _labels(model, args, kwargs)) is not Tensor:
        return args, kwargs
    if "labels" in kwargs:
        return args, kwargs | {"labels": labels.as_subclass(Labels)}
    place = _place_of_labels(model._original)
    return (*args[:place], labels.as_subclass(Labels), *args[place + 1 :]), kwargs


class WithLoss(Derived):
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = _marked(self, args, kwargs)
        return super().forward(*args, **kwargs)


class WithoutLogits(Derived):
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if _labels(self, args, kwargs) is None:
            return super().forward(*args, **kwargs)
        args, kwargs = _marked(self, args, kwargs)
        # Nothing but transformers' code and our loss may see what stands for the logits.
        may_wait = has_our_loss(self) and origin(self._original)
        waiting.heads.append(self.get_output_embeddings() if may_wait else self)  # type: ignore[operator]
        try:
            output = super().forward(*args, **kwargs)
        finally:
            waiting.heads.pop()
        if not isinstance(output, tuple):
            return type(output)(**{name: value for name, value in output.items() if name != "logits"})
        is_pending = [isinstance(value, PendingLogits) for value in output]
        place = is_pending.index(True) if True in is_pending else 1
        return *output[:place], None, *output[place + 1 :]
