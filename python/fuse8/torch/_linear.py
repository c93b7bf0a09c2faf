"""The FP8 linear layer, and the test for when a neighbour may compute in its place."""

# ruff: noqa: ANN401 - PyTorch's interfaces here are untyped.

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.modules import module as everywhere

from fuse8.torch import _checkpoint as checkpoint
from fuse8.torch._autograd import NO_NORM, NormArguments, run_layer
from fuse8.torch._deferred import deferred_in
from fuse8.torch._members import weight_and_bias
from fuse8.torch._recipes import Recipe, to_recipe
from fuse8.torch._state import LayerState


class FP8Module(nn.Module):
    """Makes a module with a weight and a bias an FP8 layer. It comes first among the bases."""

    weight: Tensor
    bias: Any
    _fp8: LayerState
    _transposed = False
    # Each class that fuse8 defines names itself here, so that a subclass is not taken for it.
    _exact_type: type

    @property
    def recipe(self) -> Recipe:
        """The recipe's dataclass. `convert` changes it."""
        return self._fp8.recipe

    def forward(self, input: Tensor) -> Tensor:
        deferred = deferred_in(input)
        if deferred is not None:
            return deferred.output_of(self, project)
        return project(input, NO_NORM, [self])[0]

    def _entry(self, name: str) -> Tensor:
        if self._fp8.history is None:
            raise AttributeError(name)
        # Beside the weight, since torch.distributed.checkpoint wants a state_dict on one device.
        device = torch.device("cpu") if self.weight.is_meta else self.weight.device
        return checkpoint.entry(self._fp8.history, name, device)

    # torch.distributed.checkpoint looks up each key of a state_dict as an attribute.
    @property
    def fp8_version(self) -> Tensor:
        """With delayed scaling, the version of the checkpoint format."""
        return self._entry("fp8_version")

    @property
    def fp8_amax_history(self) -> Tensor:
        """With delayed scaling, a copy of the amaxes: a column each for the input, weight and gradient."""
        return self._entry("fp8_amax_history")

    @property
    def fp8_scale(self) -> Tensor:
        """With delayed scaling, a copy of the scales of the input, weight and gradient."""
        return self._entry("fp8_scale")

    def _save_to_state_dict(self, destination: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(destination, prefix, keep_vars)
        if self._fp8.history is not None:
            destination.update({prefix + name: self._entry(name) for name in checkpoint.KEYS})

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        entries = {
            name: state_dict.pop(prefix + name) for name in checkpoint.KEYS if prefix + name in state_dict
        }
        super()._load_from_state_dict(state_dict, prefix, *rest)
        fault = checkpoint.load(self._fp8.history, entries, prefix, prefix + "weight" in state_dict)
        if fault is not None:
            error_messages = rest[-1]
            error_messages.append(fault)


class Linear(FP8Module, nn.Linear):
    """`torch.nn.Linear` with its three matrix products in FP8. The parameters stay in high precision.

    `recipe` is "current", "delayed", "block", "mxfp8" or one of their dataclasses. The output has autocast's
    dtype where that is on, and otherwise the input's.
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
        chosen = to_recipe("Linear", recipe)
        super().__init__(in_features, out_features, bias, device, dtype)
        self._fp8 = LayerState(chosen)

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, recipe={self._fp8.numerics.scaling!r}"


Linear._exact_type = Linear


def has_hooks(module: nn.Module, after_forward: bool = True) -> bool:
    """Whether calling the module does more than run its class's forward method."""
    return bool(
        module._forward_pre_hooks
        or module._backward_hooks
        or module._backward_pre_hooks
        or everywhere._global_forward_pre_hooks
        or everywhere._global_backward_hooks
        or everywhere._global_backward_pre_hooks
        or (after_forward and (module._forward_hooks or everywhere._global_forward_hooks))
        # transformers 4 patches `forward` to record outputs, and then puts the bound method in its place.
        or (
            "forward" in module.__dict__
            and getattr(module.forward, "__func__", None) is not type(module).forward
        )
    )


def can_join(layers: Sequence[Any]) -> bool:
    """Whether one call may stand for these layers' own: nothing wraps or watches them, and they are alike."""
    first = layers[0]
    for layer in layers:
        if not isinstance(layer, FP8Module) or type(layer) is not layer._exact_type or has_hooks(layer):
            return False
        if layer is not first:
            (weight, bias), (first_weight, first_bias) = weight_and_bias(layer), weight_and_bias(first)
            if (
                layer._fp8.numerics != first._fp8.numerics
                or layer._transposed != first._transposed
                or weight.dtype != first_weight.dtype
                or (bias is None) != (first_bias is None)
            ):
                return False
    return True


def _parameters(layers: Sequence[FP8Module]) -> tuple[list[Tensor], list[Tensor]]:
    weights, biases = [], []
    for layer in layers:
        weight, bias = weight_and_bias(layer)
        weights.append(weight)
        biases.append(bias)
    return weights, [] if biases[0] is None else biases


def project(x: Tensor, norm: NormArguments, layers: Sequence[FP8Module]) -> Sequence[Tensor]:
    """The outputs of layers that share an input, from one product. The first one's state serves all."""
    weights, biases = _parameters(layers)
    y = run_layer(x, norm, weights, biases, [layers[0]._fp8], layers[0]._transposed)
    return [y] if len(layers) == 1 else y.split_with_sizes([weight.shape[0] for weight in weights], dim=-1)


def feed_forward(x: Tensor, norm: NormArguments, layers: Sequence[FP8Module], activation: str) -> Tensor:
    """The last layer takes the activation of the others' outputs, side by side."""
    weights, biases = _parameters(layers)
    return run_layer(
        x, norm, weights, biases, [layers[0]._fp8, layers[-1]._fp8], layers[0]._transposed, activation
    )
