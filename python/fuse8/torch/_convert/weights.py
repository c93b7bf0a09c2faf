"""Where `convert` keeps the weights in FP8: in memory, or on their way between ranks."""

from collections.abc import Collection
from typing import Any

from torch import nn

from fuse8.torch._distributed.all_gather import GatheredModule
from fuse8.torch._frozen.selection import came_in_fp8
from fuse8.torch._frozen.storage import SUFFIX, is_restorable, is_stored, scales_of, weights_of
from fuse8.torch._state.layer import LayerState


def check_unsharded(operation: str, model: nn.Module, gathers: bool = False) -> None:
    """FSDP2 settles the form of each weight when it takes it."""
    has_fsdp = any(hasattr(type(module), "_get_fsdp_state") for module in model.modules())
    layers = [module for module in model.modules() if isinstance(module, GatheredModule)]
    if (gathers and has_fsdp) or any(
        layer._fp8.shards or (has_fsdp and layer._fp8.gathers) for layer in layers
    ):
        raise ValueError(
            f"{operation}: model is sharded by FSDP2, but with fp8_all_gather or store_frozen it must not "
            "be yet; convert before fully_shard, and to undo it load the state_dict into a new model"
        )


def to_gather(model: nn.Module, layers: Collection[nn.Module]) -> set[nn.Module]:
    """A weight that is tied to an embedding, or to another layer that was left, must arrive as it is."""
    needed = {weight for m in model.modules() if m not in layers for weight in m.parameters(recurse=False)}
    return {layer for layer in layers if needed.isdisjoint(layer.parameters(recurse=False))}


def settle(layer: Any, stores: bool, gathers: bool) -> None:
    """For a layer that has its recipe."""
    weights = weights_of(layer)
    if came_in_fp8(layer):
        for name, weight in weights.items():
            weight.requires_grad = scales_of(layer, name).requires_grad = False
    elif stores and not is_stored(layer):
        for name, weight in weights.items():
            layer._store(name, *layer._encode(weight))
    elif is_restorable(layer) and not stores:
        layer._restore()
        for name in weights:
            del layer._parameters[name + SUFFIX]
    gathers = gathers and not is_stored(layer)
    if gathers != layer._fp8.gathers:
        layer._fp8 = LayerState(layer._fp8.recipe, layer._fp8.history, gathers)
