"""The losses of transformers' language models, on fuse8's cross-entropy."""

import sys
from typing import Any

import torch
from torch import Tensor, nn

from fuse8.torch._convert.logits import PendingLogits
from fuse8.torch._functional.differentiable import cross_entropy
from fuse8.torch._library import HIGH_PRECISION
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


_OURS = {"ForCausalLMLoss": causal_lm_loss, "ForMaskedLMLoss": masked_lm_loss}


def has_our_loss(model: nn.Module) -> bool:
    loss = getattr(model, "_loss_function", None)
    return (loss is causal_lm_loss or loss is masked_lm_loss) and hasattr(type(model), "loss_function")


def replacement(model: Any) -> Any:
    """Our loss for a language model that has one of transformers' own; otherwise None."""
    theirs = sys.modules.get(_THEIRS)
    if theirs is None or not hasattr(type(model), "loss_function") or model.get_output_embeddings() is None:
        return None
    if "_loss_function" in vars(model):
        return model._loss_function if has_our_loss(model) else None
    # The property would warn of a missing `loss_type`.
    own = theirs.LOSS_MAPPING.get(getattr(model, "loss_type", None), theirs.LOSS_MAPPING["ForCausalLM"])
    return _OURS.get(getattr(own, "__name__", "")) if getattr(own, "__module__", "") == _THEIRS else None
