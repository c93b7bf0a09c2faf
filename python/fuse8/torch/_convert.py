"""Swaps an existing model's norms and linear layers."""

# ruff: noqa: ANN401 - PyTorch's interfaces here are untyped.

from collections.abc import Callable
from typing import Any, TypeVar

from torch import nn

from fuse8.torch import _hugging_face as hugging_face
from fuse8.torch._classes import change_class
from fuse8.torch._linear import FP8Module, Linear
from fuse8.torch._norm import LayerNorm, RMSNorm
from fuse8.torch._recipes import Recipe, to_recipe
from fuse8.torch._state import LayerState

_Model = TypeVar("_Model", bound=nn.Module)

# Exact types only: a subclass may compute something else.
_SWAPS: dict[type, type] = {nn.Linear: Linear, nn.LayerNorm: LayerNorm, nn.RMSNorm: RMSNorm}
_HEAD_NAMES = ("lm_head", "head", "output", "score", "classifier")


def _new_class(module: nn.Module) -> type | None:
    if isinstance(module, FP8Module):
        return type(module)
    if hugging_face.is_rms_norm(module):
        return RMSNorm
    if hugging_face.is_conv1d(module):
        return hugging_face.conv1d_class(module)
    return _SWAPS.get(type(module))


def _adapters(model: nn.Module) -> set[nn.Module]:
    """The thin matrices that PEFT puts beside a `base_layer`."""
    found: set[nn.Module] = set()
    for module in model.modules():
        children = dict(module.named_children())
        if children.pop("base_layer", None) is not None:
            for child in children.values():
                found.update(child.modules())
    return found


def _heads(model: nn.Module, adapters: set[nn.Module]) -> set[nn.Module]:
    embeddings = [module for module in model.modules() if isinstance(module, nn.Embedding)]
    linears = [
        (n, m) for n, m in model.named_modules() if n and isinstance(m, nn.Linear) and m not in adapters
    ]
    heads: set[nn.Module] = {m for _, m in linears if any(m.weight is e.weight for e in embeddings)}
    for module in model.modules():
        if hasattr(type(module), "get_output_embeddings"):
            owner: Any = module
            head = owner.get_output_embeddings()
            heads.update(() if head is None else head.modules())
    if linears:
        name, last = linears[-1]
        parts = name.removesuffix(".base_layer").split(".")
        vocabularies = {embedding.num_embeddings for embedding in embeddings}
        if parts[-1] in _HEAD_NAMES or (
            last.out_features in vocabularies and last.out_features != last.in_features
        ):
            heads.add(last)
    return heads


def _swap(module: Any, kind: type, recipe: Recipe) -> None:
    if hugging_face.is_rms_norm(module):
        module.normalized_shape = tuple(module.weight.shape)
        module.eps, module.elementwise_affine = module.variance_epsilon, True
    if issubclass(kind, FP8Module) and not (isinstance(module, FP8Module) and module.recipe == recipe):
        module._fp8 = LayerState(recipe)
    change_class(module, kind)


def convert(
    model: _Model,
    recipe: Recipe | str = "current",
    filter: Callable[[str, nn.Module], bool] | None = None,
) -> _Model:
    """Swaps the model's norms and linear layers for fuse8's, in place, and returns it.

    Parameters, their names and their ties stay as they are. In Hugging Face's GPT-2, Llama, Mistral and Qwen,
    each block's norms, projections and activation are also fused.

    Args:
        model: Any module. Converting it again changes the recipe.
        recipe: "current", "delayed", "block", "mxfp8" or one of their dataclasses.
        filter: Takes each candidate's name and module, and says whether to swap it. The default swaps all but
            the output head. A filter of your own decides about the head too.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"convert: model is a {type(model).__name__}, but it must be a torch.nn.Module")
    if filter is not None and not callable(filter):
        raise TypeError(f"convert: filter is {filter!r}, but it must be a function of a name and a module")
    chosen = to_recipe("convert", recipe)
    skipped = _adapters(model)
    if filter is None:
        skipped |= _heads(model, skipped)
    # All is decided first, so that a filter that raises leaves the model as it was.
    swaps = [
        (module, kind)
        for name, module in model.named_modules()
        if module not in skipped
        and (kind := _new_class(module)) is not None
        and (filter is None or filter(name, module))
    ]
    for module, kind in swaps:
        _swap(module, kind, chosen)
    for module in model.modules():
        hugging_face.fuse(module)
    return model
