"""A module's parameters without `Module.__getattr__`, which is reached only through a failed look-up.

Whatever computes a parameter, such as a parametrization or pruning, takes it out of `_parameters`.
"""

from typing import Any

from torch import nn


def weight_of(module: nn.Module) -> Any:  # noqa: ANN401
    own = module._parameters
    if "weight" in own:
        return own["weight"]
    return module.weight


def weight_and_bias(module: nn.Module) -> tuple[Any, Any]:
    own = module._parameters
    if "weight" in own and "bias" in own:
        return own["weight"], own["bias"]
    return module.weight, module.bias
