"""`convert` and `revert`."""

import sys
import warnings
from collections.abc import Callable
from typing import Any, TypeVar

from torch import nn

from fuse8.torch._checkpoint import adapters
from fuse8.torch._convert import losses, recognize, weights
from fuse8.torch._convert.blocks import make_blocks
from fuse8.torch._convert.classes import Derived, change_class, derived
from fuse8.torch._convert.language_models import WithLoss, WithoutLogits
from fuse8.torch._convert.logits import Head
from fuse8.torch._convert.report import check_model, fp8_share
from fuse8.torch._experts.hugging_face import RegisteredExperts
from fuse8.torch._experts.module import Experts, ExpertsModule
from fuse8.torch._frozen import owners
from fuse8.torch._frozen.selection import came_in_fp8, to_store
from fuse8.torch._nn.linear import FP8Module
from fuse8.torch._nn.norm import NormModule, RMSNorm
from fuse8.torch._recipes import BlockScaling, Recipe, to_recipe

_Model = TypeVar("_Model", bound=nn.Module)
_ORIGINALS = {ours: theirs for theirs, ours in recognize.SWAPS.items()}


def _swap(module: Any, kind: type, recipe: Recipe) -> None:
    if kind is RMSNorm and not isinstance(module, nn.RMSNorm):
        module._original, module.normalized_shape = type(module), tuple(module.weight.shape)
        module.eps, module.elementwise_affine = module.variance_epsilon, True
    if came_in_fp8(module) and not isinstance(recipe, BlockScaling):
        recipe = BlockScaling(emulate=recipe.emulate)
    keeps_state = isinstance(module, FP8Module) and module.recipe == recipe
    change_class(module, kind)
    if isinstance(module, (FP8Module, ExpertsModule)) and not keeps_state:
        module._set_recipe(recipe)


def _passes(filter: Callable[[str, nn.Module], bool], name: str, module: nn.Module, kind: type) -> bool:
    try:
        return filter(name, module)
    except AttributeError:
        # It may have been written for layers that have a `weight`.
        if issubclass(kind, ExpertsModule):
            return False
        raise


def _set_loss(model: Any, loss: Any, logits: bool) -> None:
    model.loss_function = loss
    if logits:
        if losses.has_inline_loss(type(model)):
            change_class(model, derived(WithLoss, type(model)))
        return
    change_class(model, derived(WithoutLogits, type(model)))
    if type(head := model.get_output_embeddings()) is nn.Linear:
        change_class(head, derived(Head, nn.Linear))


def _keep_logits(model: nn.Module) -> None:
    for module in model.modules():
        if isinstance(module, (Head, WithLoss, WithoutLogits)) and type(module) is module._exact_type:
            change_class(module, module._original)


def convert(
    model: _Model,
    recipe: Recipe | str = "speculative",
    filter: Callable[[str, nn.Module], bool] | None = None,
    *,
    logits: bool = True,
    store_frozen: bool = False,
    fp8_all_gather: bool = False,
) -> _Model:
    """Swaps the model's norms, linear layers and experts for fuse8's, in place, and returns it.

    Parameters, their names and their ties stay as they are. Each block is fused at its first call, by
    what it computes, and a language model of transformers gets fuse8's loss. It warns if most weights stay as
    they were.

    Args:
        model: Any module. Converting it again changes the recipe.
        recipe: A `Recipe`, or "speculative", "current", "delayed", "block" or "mxfp8".
        filter: Takes each candidate's name and module, and says whether to swap it. The default swaps all but
            output heads and routers. A filter of your own decides about those too.
        logits: If False, such a language model returns `logits=None` when it is given labels. Its head and
            its loss then run together in chunks, which saves the logits' memory.
        store_frozen: With the block recipe, keeps the weights of linear layers and experts that need no
            gradient in FP8 alone. Their high-precision values are then gone.
        fp8_all_gather: Has FSDP2, which must come afterwards, send the converted layers' weights in FP8.
    """
    check_model("convert", model)
    if filter is not None and not callable(filter):
        raise TypeError(f"convert: filter is {filter!r}, but it must be a function of a name and a module")
    chosen = to_recipe("convert", recipe)
    if store_frozen and not isinstance(chosen, BlockScaling):
        raise ValueError(
            f"convert: store_frozen is True and recipe is {chosen.name!r}, but it must be 'block'"
        )
    weights.check_unsharded("convert", model, fp8_all_gather)
    language_models = {module: loss for module in model.modules() if (loss := losses.replacement(module))}
    if not logits and not language_models:
        raise ValueError(
            "convert: logits is False, but that needs a language model of transformers with its usual loss, "
            f"and this {type(model).__name__} has none; a model of your own can call linear_cross_entropy"
        )
    skipped = set(recognize.out_of_reach(model))
    if filter is None:
        skipped |= recognize.heads(model) | recognize.routers(model)
    # All is decided first, so that a filter that raises leaves the model as it was.
    swaps = [
        (module, kind)
        for name, module in model.named_modules()
        if module not in skipped
        and (kind := recognize.new_class(module)) is not None
        and (filter is None or _passes(filter, name, module, kind))
    ]
    layers = {module for module, kind in swaps if issubclass(kind, (FP8Module, ExpertsModule))}
    stored = to_store(model, [module for module, _ in swaps if module in layers]) if store_frozen else set()
    gathered = weights.to_gather(model, layers) if fp8_all_gather else set()
    _keep_logits(model)
    for module, kind in swaps:
        _swap(module, kind, chosen)
        if module in layers:
            weights.settle(module, module in stored, module in gathered)
    owners.guard(model)
    make_blocks(model)
    for module, loss in language_models.items():
        if swaps or not logits or losses.has_our_loss(module):
            _set_loss(module, loss, logits)
    for module in model.modules():
        for name, child in module.named_children():
            adapters.note_child(module, name, child)

    share = fp8_share(model)
    if not swaps or (share is not None and share < 0.5):
        outcome = (
            f"only {share or 0:.0%} of the model's matrix weights are in FP8"
            if swaps
            else "nothing was converted"
        )
        hint = "" if filter is None else " (a filter takes the name first, then the module)"
        warnings.warn(f"convert: {outcome}{hint}; fuse8.torch.report(model) says why", stacklevel=2)
    elif store_frozen and not stored and not any(map(came_in_fp8, layers)):
        warnings.warn(
            "convert: store_frozen is True, but no weight could be stored; first freeze them, as LoRA does",
            stacklevel=2,
        )
    return model


def _original_norm(norm: NormModule, model: nn.Module) -> Any:
    """The first release's pickles do not name a norm's class in transformers, but its owner's file does."""
    if norm._original is not None or not hasattr(norm, "variance_epsilon"):
        return norm._original
    owners = [module for module in model.modules() if norm in module.children()]
    files = [vars(sys.modules[getattr(owner, "_original", type(owner)).__module__]) for owner in owners]
    return next(
        (names[name] for names in files for name in sorted(recognize.RMS_NORMS) if name in names), None
    )


def revert(model: _Model) -> _Model:
    """Gives each converted module its original class again, in place, and returns the model.

    Parameters stay as they are, but for those of `store_frozen`, which get their dtype back and keep their
    rounding. Delayed scaling's state is dropped. fuse8's own `Linear`, `LayerNorm` and `RMSNorm` become
    PyTorch's, and its `Experts` run in high precision.
    """
    check_model("revert", model)
    weights.check_unsharded("revert", model)
    for module in model.modules():
        if isinstance(module, (FP8Module, ExpertsModule)):
            weights.settle(module, False, False)
        adapters.forget(module)
        if losses.has_our_loss(module):
            del module._loss_function
        kind, added = _ORIGINALS.get(type(module)), ["_fp8", "_defer", "_adapters"]
        if isinstance(module, Derived):
            kind = module._original if type(module) is module._exact_type else None
        elif isinstance(module, NormModule) and kind and (original := _original_norm(module, model)):
            kind, added = original, [*added, "_original", "normalized_shape", "eps", "elementwise_affine"]
        if isinstance(module, Experts):
            module._recipe = None
        elif isinstance(module, RegisteredExperts) and kind is not None:
            module._detach()
        if kind is not None:
            change_class(module, kind)
            module._buffers = dict(module._buffers)
            for name in added:
                vars(module).pop(name, None)
    owners.guard(model)
    in_fp8 = FP8Module, RegisteredExperts
    if left := [name or "the model" for name, m in model.named_modules() if isinstance(m, in_fp8)]:
        warnings.warn(
            f"revert: {', '.join(left)} stayed in FP8, since their classes derive from fuse8's; remove any "
            "parametrization first",
            stacklevel=2,
        )
    return model
