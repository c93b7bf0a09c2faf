"""The losses of transformers' language models, on fuse8's cross-entropy."""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from fuse8.torch._convert.logits import PendingLogits
from fuse8.torch._functional.differentiable import cross_entropy
from fuse8.torch._library import HIGH_PRECISION
from fuse8.torch._nn.parts import origin
from fuse8.torch._state.contexts import is_disabled

_THEIRS = "transformers.loss.loss_utils"


def _serves(logits: Any, labels: Tensor, vocab_size: int) -> bool:
    if isinstance(logits, Tensor):
        is_dense = type(logits).__name__ != "DTensor" and (logits.is_cuda or logits.is_cpu)
        if not is_dense or logits.dtype not in HIGH_PRECISION:
            return False
    fits = logits.shape[-1] == vocab_size and logits.shape[:-1].numel() == labels.numel()
    return fits and labels.dtype == torch.int64 and not is_disabled(_serves)


def masked_lm_loss(
    logits: Any,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100,
    **_: Any,
) -> Tensor:
    if not _serves(logits, labels, vocab_size):
        logits = logits.real() if isinstance(logits, PendingLogits) else logits
        own: Tensor = sys.modules[_THEIRS].ForMaskedLMLoss(
            logits, labels, vocab_size, num_items_in_batch, ignore_index
        )
        return own
    labels = labels.to(logits.device).reshape(logits.shape[:-1])
    options: Any = {
        "ignore_index": ignore_index,
        "reduction": "mean" if num_items_in_batch is None else "sum",
    }
    loss = (
        logits.loss(labels, options)
        if isinstance(logits, PendingLogits)
        else cross_entropy(logits, labels, **options)
    )
    if isinstance(num_items_in_batch, Tensor):
        num_items_in_batch = num_items_in_batch.to(loss.device)
    return loss if num_items_in_batch is None else loss / num_items_in_batch


def causal_lm_loss(
    logits: Any,
    labels: Tensor,
    vocab_size: int,
    num_items_in_batch: Tensor | int | None = None,
    ignore_index: int = -100,
    shift_labels: Tensor | None = None,
    **_: Any,
) -> Tensor:
    if shift_labels is None:
        shift_labels = nn.functional.pad(labels[..., 1:], (0, 1), value=ignore_index)
    return masked_lm_loss(logits, shift_labels, vocab_size, num_items_in_batch, ignore_index)


def _cross_entropy(logits: Any, labels: Any, weight: Any = None, **options: Any) -> Any:
    """For a call of PyTorch's; None if it is not served."""
    options = {name: value for name, value in options.items() if value is not None}
    is_plain = weight is None and options.keys() <= {"ignore_index", "reduction", "label_smoothing"}
    if (
        not is_plain
        or len(logits.shape) != 2
        or labels.dim() != 1
        or not _serves(logits, labels, logits.shape[1])
    ):
        return None
    if isinstance(logits, PendingLogits):
        return logits.loss(labels, options)
    return cross_entropy(logits, labels, **options)


class Labels(Tensor):
    """For a model that calls PyTorch's cross-entropy itself: these labels turn that into ours."""

    @classmethod
    def __torch_function__(cls, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        is_passed_on = function in _RESHAPING and isinstance(args[0], cls)
        with torch._C.DisableTorchFunctionSubclass():
            args, kwargs = tree_map_only(cls, lambda labels: labels.as_subclass(Tensor), (args, kwargs or {}))
        if function is nn.functional.cross_entropy and (loss := _cross_entropy(*args, **kwargs)) is not None:
            return loss
        result = function(*args, **kwargs)
        return result.as_subclass(cls) if is_passed_on else result


_RESHAPING = {Tensor.view, Tensor.reshape, Tensor.contiguous, Tensor.to, Tensor.__getitem__}
_OURS = {"ForCausalLMLoss": causal_lm_loss, "ForMaskedLMLoss": masked_lm_loss}


def has_our_loss(model: nn.Module) -> bool:
    loss = getattr(model, "_loss_function", None)
    return (loss is causal_lm_loss or loss is masked_lm_loss) and hasattr(type(model), "loss_function")


def _names_in(kind: Any) -> set[str]:
    methods = [inspect.unwrap(vars(base)["forward"]) for base in kind.__mro__ if "forward" in vars(base)]
    return {name for method in methods if hasattr(method, "__code__") for name in method.__code__.co_names}


def _has_inline_loss(kind: Any) -> bool:
    """Whether it is a class of transformers that, like BERT's, does not go through `loss_function`."""
    return bool(origin(kind)) and "loss_function" not in _names_in(kind)


has_inline_loss: Callable[[Any], bool] = functools.cache(_has_inline_loss)


def replacement(model: Any) -> Any:
    """Our loss for a language model that has one of transformers' own; otherwise None."""
    theirs = sys.modules.get(_THEIRS)
    if theirs is None or not hasattr(type(model), "loss_function") or model.get_output_embeddings() is None:
        return None
    if "_loss_function" in vars(model):
        return model._loss_function if has_our_loss(model) else None
    if "loss_function" not in _names_in(type(model)):
        holds_one = any(type(part) is nn.CrossEntropyLoss for part in model.children())
        calls_one = holds_one or bool(_names_in(type(model)) & {"CrossEntropyLoss", "cross_entropy"})
        return masked_lm_loss if calls_one and has_inline_loss(type(model)) else None
    # The property would warn of a missing `loss_type`.
    own = theirs.LOSS_MAPPING.get(getattr(model, "loss_type", None), theirs.LOSS_MAPPING["ForCausalLM"])
    return _OURS.get(getattr(own, "__name__", "")) if getattr(own, "__module__", "") == _THEIRS else None
