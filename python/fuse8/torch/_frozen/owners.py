"""PEFT and transformers would take a stored weight's codes for its values. These give them the values."""

import warnings
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from fuse8.torch._frozen import stack_adapters
from fuse8.torch._frozen.storage import (
    DEQUANTIZE,
    SCALES,
    SUFFIX,
    WEIGHTS,
    decode,
    is_restorable,
    is_stored,
    scales_of,
    weights_of,
    whole,
)
from fuse8.torch._library import HIGH_PRECISION, hook_new_modules
from fuse8.torch._nn.parts import is_distributed

_OF_CHECKPOINT = f"its base layer is of an FP8 checkpoint, but it must be in high precision; {DEQUANTIZE}"


class _Method:
    """One module's own method, with no cycle that would keep its memory."""

    def __init__(self, function: Callable[..., Any], module: nn.Module, name: str) -> None:
        self._function, self._module, self._name = function, weakref.ref(module), name

    def __reduce__(self) -> tuple[Any, ...]:
        return _Method, (self._function, self._module(), self._name)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        module = self._module()
        return self._function(module, partial(getattr(type(module), self._name), module), *args, **kwargs)


def reads_weight(wrapper: nn.Module) -> bool:
    """Whether it is one of PEFT's that may do more with its base layer than call it. DoRA does."""
    kind = type(wrapper)
    is_lora = (kind.__module__, kind.__name__) == ("peft.tuners.lora.layer", "Linear")
    only_calls = (is_lora and not getattr(wrapper, "lora_variant", None)) or stack_adapters.adapts_stack(
        wrapper
    )
    return hasattr(kind, "update_layer") and not only_calls


def _innermost(layer: Any) -> Any:
    """PEFT nests a wrapper for each parameter."""
    return _innermost(layer.base_layer) if "base_layer" in getattr(layer, "_modules", ()) else layer


def _add_adapter(wrapper: Any, own: Any, *args: Any, **kwargs: Any) -> Any:
    layer = _innermost(wrapper)
    weights = weights_of(layer)
    if not is_stored(layer) or is_distributed(*weights.values()):
        return own(*args, **kwargs)
    stored = {name: (weight.data, scales_of(layer, name).data) for name, weight in weights.items()}
    dtype = layer._plain_dtype
    layer._restore()
    try:
        result = own(*args, **kwargs)
    finally:
        is_same = all(
            weight.is_meta or torch.equal(weight, decode(*stored[name], weight.dtype))
            for name, weight in weights_of(layer).items()
        )
        only_calls = is_same and not reads_weight(wrapper)
        if only_calls or dtype is None:
            for name, parts in stored.items():
                layer._store(name, *parts)
            layer._plain_dtype = dtype
    if not only_calls and dtype is None:
        raise ValueError(f"adding an adapter that reads or changes its layer's weight: {_OF_CHECKPOINT}")
    if not only_calls:
        warnings.warn(
            "store_frozen: this kind of adapter reads or changes its base layer's weight, which is "
            "therefore in high precision again",
            stacklevel=1,
        )
    return result


def _merge(wrapper: Any, own: Any, *args: Any, **kwargs: Any) -> Any:
    """Rounding the sum to FP8 would undo most of a small change."""
    if is_restorable(layer := _innermost(wrapper)):
        layer._restore()
    if is_stored(layer):
        raise ValueError(f"merging an adapter: {_OF_CHECKPOINT}")
    return own(*args, **kwargs)


def with_plain_weights(model: nn.Module, state_dict: dict[str, Tensor]) -> dict[str, Tensor]:
    """The weights that fuse8 stored go back to high precision, on the host, which has room for them."""
    state = dict(state_dict)
    dtypes = [layer._plain_dtype for layer in model.modules() if is_restorable(layer)]
    ends = tuple(name + SUFFIX for name in WEIGHTS)
    for key in [key for key in state if key.endswith(ends) and dtypes]:
        weight = key.removesuffix(SUFFIX)
        state[weight] = decode(whole(state[weight]), whole(state.pop(key)), dtypes[0]).cpu()  # type: ignore[arg-type]
    return state


def _save(model: Any, own: Any, *args: Any, state_dict: Any = None, **kwargs: Any) -> Any:
    if any(map(is_restorable, model.modules())) and not getattr(model, "_hf_peft_config_loaded", False):
        state_dict = with_plain_weights(model, model.state_dict() if state_dict is None else state_dict)
    return own(*args, state_dict=state_dict, **kwargs)


def _stored_experts(model: nn.Module) -> dict[str, Any]:
    """By the key of their second stack."""
    return {
        f"{name}.down_proj".lstrip("."): module
        for name, module in model.named_modules()
        if is_restorable(module) and "down_proj" in module._parameters
    }


def _load(model: nn.Module, own: Any, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
    """Experts that a state_dict has in high precision beside stored weights stay so, and lose nothing."""
    for key, experts in _stored_experts(model).items() if any(k.endswith(SCALES) for k in state_dict) else ():
        dtype = getattr(state_dict.get(prefix + key), "dtype", None)
        is_plain = dtype in HIGH_PRECISION and prefix + key + SUFFIX not in state_dict
        if is_plain and not is_distributed(experts.down_proj):
            experts._restore()
    own(state_dict, prefix, *rest)


_MERGES = {"merge": _merge, "unmerge": _merge}
_OF_WRAPPERS = {
    "update_layer": _add_adapter,
    "_move_adapter_to_device_of_base_layer": _add_adapter,  # It gives the adapter the weight's dtype.
    **_MERGES,
}


def _guard_wrapper(parent: nn.Module, name: str, child: Any) -> None:
    if name == "original_module" and child is not None:  # PEFT is about to train a copy of it.
        for layer in filter(is_restorable, child.modules()):
            layer._restore()
    if name == "base_layer" and is_stored(_innermost(child)):
        methods = stack_adapters.METHODS | _MERGES if stack_adapters.adapts_stack(parent) else _OF_WRAPPERS
        for method in methods.keys() & dir(type(parent)):
            vars(parent)[method] = _Method(methods[method], parent, method)


def guard(model: nn.Module) -> None:
    """Brings the guards in line with what is stored now."""
    for module in model.modules():
        for name in [name for name, value in vars(module).items() if isinstance(value, _Method)]:
            del vars(module)[name]
        _guard_wrapper(module, "base_layer", module._modules.get("base_layer"))
        is_whole = hasattr(type(module), "config_class")
        if is_whole and any(map(is_restorable, module.modules())):
            vars(module)["save_pretrained"] = _Method(_save, module, "save_pretrained")
        if (is_whole or module is model) and _stored_experts(module):
            vars(module)["_load_from_state_dict"] = _Method(_load, module, "_load_from_state_dict")


hook_new_modules(_guard_wrapper)
