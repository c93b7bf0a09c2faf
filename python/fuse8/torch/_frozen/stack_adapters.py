"""PEFT's LoRA on stored experts.

PEFT adds an adapter to the weight before each call. Rounding that sum would give back the codes, and so undo
it. These methods hand the two factors to the experts instead.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor

from fuse8.torch._frozen.storage import STACKS, is_stored


def adapts_stack(wrapper: Any) -> bool:
    """Whether it is PEFT's wrapper of a parameter, and has the methods that this file relies on."""
    kind = type(wrapper)
    is_known = (kind.__module__, kind.__name__) == ("peft.tuners.lora.layer", "ParamWrapper")
    has_methods = all(hasattr(kind, name) for name in (*METHODS, "get_delta_factors"))
    return is_known and has_methods and wrapper.parameter_name in STACKS


def _parameter(wrapper: Any, own: Any) -> Tensor:
    """PEFT wants its shape and device, and casts the adapter to its dtype."""
    weight: Tensor = own()
    experts = wrapper.get_base_layer()
    if not is_stored(experts):
        return weight
    return weight.new_zeros((), dtype=experts._plain_dtype or torch.float32).expand(weight.shape)


@contextlib.contextmanager
def _activate(wrapper: Any, own: Any, active_adapters: list[str]) -> Iterator[None]:
    experts = wrapper.get_base_layer()
    if not is_stored(experts):
        with own(active_adapters):
            yield
        return
    earlier = experts._adapters
    factors = [wrapper.get_delta_factors(name) for name in active_adapters if name in wrapper.lora_A]
    experts._adapters = (*earlier, *[(wrapper.parameter_name, a * scale, b) for a, b, scale in factors])
    try:
        yield
    finally:
        experts._adapters = earlier


METHODS: dict[str, Callable[..., Any]] = {"get_param": _parameter, "_activate_lora": _activate}
