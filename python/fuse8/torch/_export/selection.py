"""Which of a model's weights the format, and each of its loaders, can take in FP8."""

import re
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.fsdp import FSDPModule
from transformers.core_model_loading import revert_weight_conversion
from transformers.integrations import moe
from transformers.integrations.finegrained_fp8 import FP8Experts
from transformers.quantizers.quantizers_utils import should_convert_module

from fuse8.torch._convert import recognize
from fuse8.torch._experts.hugging_face import RegisteredExperts, asks_registry
from fuse8.torch._frozen.storage import SUFFIX
from fuse8.torch._library import BLOCK
from fuse8.torch._nn.linear import FP8Module, Linear

# vLLM and SGLang run each set as one layer, so its members must share a precision.
_PACKED = (
    {"q_proj", "k_proj", "v_proj"},
    {"gate_proj", "up_proj"},
    {"q_a_proj", "kv_a_proj_with_mqa"},
)


def without_wrappers(name: str) -> str:
    return re.sub(r"\.?(_orig_mod|_checkpoint_wrapped_module)\b", "", name)


def own_class(module: nn.Module) -> type:
    return next(kind for kind in type(module).__mro__ if not issubclass(kind, FSDPModule))


def as_in_file(model: nn.Module, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
    """A file has the keys of the family's first release, and a matrix for each expert."""
    # A model remembers how its own checkpoint was read, which may have been decoded or renamed.
    fresh: Any = object.__new__(type(model))
    vars(fresh).update(vars(model), _weight_conversions=None)
    converted: dict[str, Tensor] = revert_weight_conversion(fresh, tensors)
    return converted


def _has_fp8_twin(name: str, module: Any) -> bool:
    """The loader swaps `nn.Linear` itself, and whatever is called `experts` for a class of its own."""
    if not name.endswith(".experts"):
        return own_class(module) in (nn.Linear, Linear)
    if not (isinstance(module, RegisteredExperts) or asks_registry(module)) or module.has_bias:
        return False
    try:
        with torch.device("meta"):
            twin = FP8Experts(module.config, (BLOCK, BLOCK), has_gate=module.has_gate)
    except AttributeError:  # The configuration has other names for what it reads.
        return False
    has_usual_gate = module._apply_gate.__module__ == moe.__name__
    return bool(has_usual_gate and twin.down_proj.shape == module.down_proj.shape)


def _trained_in_fp8(model: nn.Module) -> set[nn.Module]:
    """For a model that is not converted, what `convert` would choose."""
    converted: set[nn.Module] = {m for m in model.modules() if isinstance(m, (FP8Module, RegisteredExperts))}
    left = recognize.heads(model) | recognize.routers(model) | set(recognize.out_of_reach(model))
    return converted or set(model.modules()) - left


def select(model: Any, state: dict[str, Tensor]) -> tuple[list[list[str]], list[str]]:
    """The keys of each module that goes to FP8, and the names of the modules that do not."""
    shapes = {key: torch.empty(tensor.shape, device="meta") for key, tensor in state.items()}
    in_file = as_in_file(model, shapes)
    wanted, shared = (
        _trained_in_fp8(model),
        {*model.all_tied_weights_keys, *model.all_tied_weights_keys.values()},
    )
    chosen: dict[str, list[str]] = {}
    aliases: dict[str, set[str]] = {}
    for path, module in model.named_modules(remove_duplicate=False):
        name = without_wrappers(path)
        keys = [f"{name}.{own}" for own, p in module.named_parameters(recurse=False) if p.dim() > 1]
        keys = [key for key in keys if not key.endswith(SUFFIX)]
        is_layer = keys and (isinstance(module, nn.Linear) or not module._modules)
        if not is_layer and not name.endswith(".experts"):
            continue
        parts = as_in_file(model, {key: shapes[key] for key in keys if key in shapes})
        aliases[name] = {name, *(key.removesuffix(".weight") for key in parts if key.endswith(".weight"))}
        # transformers' decoder divides a weight evenly among its scales, so no block may be short.
        fits = all(
            key.endswith(".weight")
            and key in in_file
            and part.shape == in_file[key].shape
            and [extent % BLOCK for extent in part.shape] == [0, 0]
            for key, part in parts.items()
        )
        if parts and fits and module in wanted and shared.isdisjoint(keys) and _has_fp8_twin(name, module):
            chosen[name] = keys

    while True:
        left = aliases.keys() - chosen.keys()
        listed = sorted({alias for name in left for alias in aliases[name]})
        # The loader takes each name for a pattern, which may match other modules too.
        patterns = [*left, *(model._keep_in_fp32_modules or ())]
        dropped = [n for n in chosen if not should_convert_module(n, patterns) or _partners(n) & left]
        if not dropped:
            return list(chosen.values()), listed
        for name in dropped:
            del chosen[name]


def _partners(name: str) -> set[str]:
    parent, _, own = name.rpartition(".")
    return {f"{parent}.{other}" for packed in _PACKED if own in packed for other in packed}
