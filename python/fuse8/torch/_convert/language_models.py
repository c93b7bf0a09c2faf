"""The mixins of a language model whose loss needs more than another `loss_function`."""

import inspect
import warnings
from typing import Any

import torch
from torch import Tensor

from fuse8.torch._convert.classes import Derived
from fuse8.torch._convert.logits import PendingLogits, waiting
from fuse8.torch._convert.losses import Labels, has_inline_loss, has_our_loss
from fuse8.torch._library import constant_to_compiler
from fuse8.torch._nn.parts import origin


@constant_to_compiler
def _needs_labels(kind: Any) -> bool:
    return has_inline_loss(kind)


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


def _without_logits(output: Any, head: Any) -> Any:
    if not isinstance(output, tuple):
        fields = {name: value for name, value in output.items() if not isinstance(value, PendingLogits)}
        return type(output)(**{name: value for name, value in fields.items() if name != "logits"})
    # They follow the loss, unless a language model within this one has dropped them already.
    second = output[1] if len(output) > 1 else None
    are_whole = isinstance(second, Tensor) and second.shape[-1:] == (getattr(head, "out_features", None),)
    whole = second if are_whole else None
    return tuple([None if value is whole or isinstance(value, PendingLogits) else value for value in output])


class WithLoss(Derived):
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        args, kwargs = _marked(self, args, kwargs)
        return super().forward(*args, **kwargs)


class WithoutLogits(Derived):
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        if _labels(self, args, kwargs) is None:
            return super().forward(*args, **kwargs)
        config: Any = self.config
        if (
            not self.training
            and not torch.compiler.is_compiling()
            and getattr(config, "is_encoder_decoder", False)
        ):
            warnings.warn(
                "convert: logits is False, so Trainer's predictions would be this model's encoder states; "
                "convert it again with logits=True to compute metrics",
                stacklevel=1,
            )
        args, kwargs = _marked(self, args, kwargs)
        # Nothing but transformers' code and our loss may see what stands for the logits.
        reaches_loss = not _needs_labels(self._original) or type(_labels(self, args, kwargs)) is Labels
        may_wait = has_our_loss(self) and origin(self._original) and reaches_loss
        waiting.heads.append(self.get_output_embeddings() if may_wait else self)  # type: ignore[operator]
        try:
            output = super().forward(*args, **kwargs)
        finally:
            waiting.heads.pop()
        return _without_logits(output, self.get_output_embeddings())  # type: ignore[operator]
