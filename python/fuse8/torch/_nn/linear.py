"""The FP8 linear layer, and the chains that hold several."""

from typing import Any

import torch
from torch import Tensor, nn

from fuse8.torch._chain import steps
from fuse8.torch._chain.autograd import run
from fuse8.torch._checkpoint.entries import CheckpointedModule
from fuse8.torch._checks import check_types
from fuse8.torch._frozen.storage import SCALES, StorableModule, check_frozen, decode, is_stored
from fuse8.torch._library import result_dtype
from fuse8.torch._nn.parts import has_hooks, is_distributed, parameter
from fuse8.torch._recipes import Recipe, to_recipe
from fuse8.torch._state.contexts import is_disabled


class FP8Module(StorableModule, CheckpointedModule):
    """Makes a module with a weight and a bias an FP8 layer. It comes first among the bases."""

    _transposed = False
    # Each class that fuse8 defines names itself here, so that a subclass is not taken for it.
    _exact_type: type

    @property
    def recipe(self) -> Recipe:
        """The recipe's dataclass. `convert` changes it."""
        return self._fp8.recipe

    def forward(self, input: Tensor) -> Tensor:
        has_codes, is_off = self._parameters.get(SCALES) is not None, is_disabled(self)
        if is_off and not has_codes:
            own: Tensor = super().forward(input)
            return own
        weight, bias = parameter(self, "weight"), parameter(self, "bias")
        if is_off:
            weight = decode(weight, parameter(self, SCALES), input.dtype)
            return nn.functional.linear(input, weight.t() if self._transposed else weight, bias)
        if is_distributed(input, weight):
            from fuse8.torch._distributed import shards

            if has_codes:
                raise ValueError(
                    "Linear: weight is stored in FP8, but tensor parallelism needs it in high precision"
                )
            return shards.linear(self._multiply, input, weight, bias, self._transposed)
        return self._multiply(input, weight, bias)

    def _step(self, weight: Tensor, bias: Tensor | None) -> steps.Step:
        scales = self._parameters.get(SCALES)
        if scales is None:
            return steps.linear(weight, bias, self._transposed)
        check_frozen("Linear", self, "weight")
        return steps.linear(weight, bias, self._transposed, scales.float())

    def _multiply(self, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if not isinstance(x, Tensor):
            check_types("Linear", input=x)
        width = weight.shape[0 if self._transposed else -1]
        return run("Linear", x, width, [self._step(weight, bias)], result_dtype(x), [self._fp8])[0]


class Linear(FP8Module, nn.Linear):
    """`torch.nn.Linear` with its three GEMMs in FP8. The parameters stay in high precision.

    `recipe` is a `Recipe` or its name. The output has autocast's dtype where that is on, and otherwise the
    input's.
    """

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        recipe: Recipe | str = "current",
        *,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        chosen = checked_recipe("Linear", bias, recipe)
        super().__init__(in_features, out_features, bias, device, dtype)
        self._set_recipe(chosen)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, recipe={self.recipe.name!r}" + ", stored=True" * is_stored(self)


Linear._exact_type = Linear


def checked_recipe(operation: str, bias: object, recipe: Recipe | str) -> Recipe:
    if isinstance(bias, (str, Recipe)):
        raise TypeError(
            f"{operation}: bias is {bias!r}, but it must be True or False; a recipe goes in recipe="
        )
    return to_recipe(operation, recipe)


def can_join(*layers: Any) -> bool:
    """Whether one chain may stand for these layers' calls."""
    for layer in layers:
        if not isinstance(layer, FP8Module) or type(layer) is not layer._exact_type or has_hooks(layer):
            return False
        if layer._fp8.recipe_text != layers[0]._fp8.recipe_text:
            return False
    return not is_disabled(layers[0])


def _step(layer: FP8Module) -> steps.Step:
    return layer._step(parameter(layer, "weight"), parameter(layer, "bias"))


def project(
    name: str, x: Tensor, norm: steps.Step, layer: FP8Module, then: tuple[str, FP8Module] | None = None
) -> Tensor:
    """A norm, a layer, and `then` an activation and a last layer."""
    if not isinstance(x, Tensor):
        check_types(name, input=x)
    first = _step(layer)
    chain, states = [norm, first], [layer._fp8]
    if then is not None:
        chain += [steps.activation(then[0]), _step(then[1])]
        states.append(then[1]._fp8)
    width = first[1][0].shape[0 if layer._transposed else -1]
    return run(name, x, width, chain, result_dtype(x), states)[0]
