"""The FP8 linear layer, and the chains that hold several."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fuse8.torch._chain import steps
from fuse8.torch._chain.autograd import run
from fuse8.torch._checkpoint.entries import CheckpointedModule
from fuse8.torch._checks import check_types
from fuse8.torch._nn.parts import has_hooks, parameter
from fuse8.torch._recipes import Recipe, to_recipe
from fuse8.torch._state.contexts import is_disabled


class FP8Module(CheckpointedModule):
    """Makes a module with a weight and a bias an FP8 layer. It comes first among the bases."""

    _transposed = False
    # Each class that fuse8 defines names itself here, so that a subclass is not taken for it.
    _exact_type: type

    @property
    def recipe(self) -> Recipe:
        """The recipe's dataclass. `convert` changes it."""
        return self._fp8.recipe

    def forward(self, input: Tensor) -> Tensor:
        if isinstance(input, SharedInput):
            return input.output_of(self)
        if is_disabled(self):
            own: Tensor = super().forward(input)
            return own
        return project("Linear", input, None, [self])


class Linear(FP8Module, nn.Linear):
    """`torch.nn.Linear` with its three matrix products in FP8. The parameters stay in high precision.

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
        return f"{super().extra_repr()}, recipe={self.recipe.name!r}"


Linear._exact_type = Linear


def checked_recipe(operation: str, bias: object, recipe: Recipe | str) -> Recipe:
    if isinstance(bias, (str, Recipe)):
        raise TypeError(
            f"{operation}: bias is {bias!r}, but it must be True or False; a recipe goes in recipe="
        )
    return to_recipe(operation, recipe)


def can_join(*groups: Sequence[Any]) -> bool:
    """Whether one chain may stand for these layers' calls. The layers of a group share an input."""
    first = groups[0][0]
    for group in groups:
        for layer in group:
            if not isinstance(layer, FP8Module) or type(layer) is not layer._exact_type or has_hooks(layer):
                return False
            if layer._fp8.recipe_text != first._fp8.recipe_text:
                return False
            if layer is not group[0] and (layer._transposed or _kind(layer) != _kind(group[0])):
                return False
    return not is_disabled(first)


def _kind(layer: FP8Module) -> tuple[Any, ...]:
    bias = parameter(layer, "bias")
    return layer._transposed, parameter(layer, "weight").dtype, None if bias is None else bias.dtype


def _step(layers: Sequence[FP8Module]) -> steps.Step:
    biases = [parameter(layer, "bias") for layer in layers]
    weights = [parameter(layer, "weight") for layer in layers]
    return steps.linear(weights, () if biases[0] is None else biases, layers[0]._transposed)


def project(
    name: str,
    x: Tensor,
    norm: steps.Step | None,
    layers: Sequence[FP8Module],
    then: tuple[str, FP8Module] | None = None,
) -> Tensor:
    """[norm], layers that share an input, and `then` an activation and a last layer.

    The first of the layers holds their delayed scales.
    """
    if not isinstance(x, Tensor):
        check_types(name, input=x)
    first = _step(layers)
    chain, states = [first] if norm is None else [norm, first], [layers[0]._fp8]
    if then is not None:
        chain += [steps.activation(then[0]), _step(then[1:])]
        states.append(then[1]._fp8)
    device = "cuda" if x.is_cuda else "cpu"
    dtype = torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype
    width = first[1][0].shape[0 if layers[0]._transposed else -1]
    return run(name, x, width, chain, dtype, states)[0]


class SharedInput:
    """A norm's output, on its way to layers that compute it together with their own. It is no tensor.

    Only code that is known to do nothing else with it ever holds one.
    """

    def __init__(self, x: Tensor, norm: steps.Step, layers: Sequence[Any]) -> None:
        self.x, self.norm, self.layers = x, norm, layers
        self.shape, self.device = x.shape, x.device
        self._outputs: Sequence[Tensor] = ()

    def output_of(self, layer: FP8Module) -> Tensor:
        if not self._outputs:
            y = project("LayerNormLinear", self.x, self.norm, self.layers)
            sizes = _step(self.layers)[0][1]
            self._outputs = (y,) if len(sizes) == 1 else y.split_with_sizes(sizes, dim=-1)
        return next(output for own, output in zip(self.layers, self._outputs, strict=True) if own is layer)
