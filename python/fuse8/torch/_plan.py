"""The description of one call of a layer: [norm], linear, [activation, linear]."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fuse8.torch import _native as native
from fuse8.torch._checks import check_choice, check_input, check_tensor


class Plan(NamedTuple):
    """Everything about a call but its tensors, in types that an operator's schema can carry."""

    norm: str  # Empty if there is none, like `activation`.
    eps: float
    activation: str
    transposed: bool  # The weights are [in, out], as in GPT-2.
    input_dtype: torch.dtype
    dtype: torch.dtype  # That of the products.
    # The recipe's `Numerics`.
    scaling: str
    grad_dtype: torch.dtype
    power_of_two: bool
    fast_accumulation: bool
    emulate: bool
    reuse: bool  # Inside `reuse_weights`.
    recording: bool  # Gradients are enabled.
    # The gradients that are wanted. "Out" is the linear layer after the activation.
    input_grad: bool
    norm_grad: bool
    weight_grad: bool
    bias_grad: bool
    out_weight_grad: bool
    out_bias_grad: bool

    @property
    def operation(self) -> str:
        return "LayerNormMLP" if self.activation else "LayerNormLinear" if self.norm else "Linear"

    @property
    def passes_weight(self) -> bool:
        """Whether a gradient goes back through the first weight."""
        return self.input_grad or self.norm_grad

    @property
    def reaches_first(self) -> bool:
        """Whether a gradient has to reach the first linear layer's output."""
        return self.input_grad or self.norm_grad or self.weight_grad or self.bias_grad

    @property
    def needs_input(self) -> bool:
        """Whether backward reads the input in high precision."""
        return bool(self.norm) and (self.passes_weight or self.weight_grad)

    @property
    def has_backward(self) -> bool:
        return self.reaches_first or self.out_weight_grad or self.out_bias_grad


_SCHEMA_TYPES = {str: "str", float: "float", bool: "bool", torch.dtype: "ScalarType"}
PLAN_SCHEMA = ", ".join(f"{_SCHEMA_TYPES[kind]} {name}" for name, kind in Plan.__annotations__.items())


def stage_gradients(plan: Plan, index: int) -> tuple[bool, bool, bool]:
    """Whether stage 0, or stage 1 after the activation, needs its input's, weight's and bias's gradient."""
    if index:
        return plan.reaches_first, plan.out_weight_grad, plan.out_bias_grad
    return plan.passes_weight, plan.weight_grad, plan.bias_grad


class Widths(NamedTuple):
    input: int
    hidden: int  # The first linear layers' outputs, side by side.
    activated: int
    output: int


def first_of(plan: Plan, parameters: Sequence[Tensor]) -> Sequence[Tensor]:
    """The weights or biases of the layers that share the input: all but the one after the activation."""
    return parameters[:-1] if plan.activation else parameters


def widths_of(plan: Plan, weights: Sequence[Tensor]) -> Widths:
    out, into = (1, 0) if plan.transposed else (0, 1)
    hidden = sum(weight.shape[out] for weight in first_of(plan, weights))
    activated = hidden // 2 if plan.activation in native.GATED_ACTIVATIONS else hidden
    output = weights[-1].shape[out] if plan.activation else hidden
    return Widths(weights[0].shape[into], hidden, activated, output)


def checked_widths(
    plan: Plan,
    x: Tensor,
    gamma: Tensor | None,
    beta: Tensor | None,
    weights: Sequence[Tensor],
    biases: Sequence[Tensor],
) -> Widths:
    name, device = plan.operation, x.device
    check_input(name, "the input", x)
    check_choice(name, "autocast's dtype", plan.dtype, native.HIGH_PRECISION)
    for weight in weights:
        check_tensor(name, "a weight", weight, device)
        if weight.dim() != 2:
            raise ValueError(f"{name}: a weight has shape {list(weight.shape)}, but it needs two dimensions")
    widths = widths_of(plan, weights)
    if x.shape[-1] != widths.input:
        raise ValueError(
            f"{name}: the input has shape {list(x.shape)}, but its last dimension must be {widths.input}"
        )
    out, into = (1, 0) if plan.transposed else (0, 1)
    if plan.activation in native.GATED_ACTIVATIONS and widths.hidden % 2:
        raise ValueError(
            f"{name}: {plan.activation!r} gets {widths.hidden} features, but it needs an even number"
        )
    if plan.activation and weights[-1].shape[into] != widths.activated:
        raise ValueError(
            f"{name}: the last weight takes {weights[-1].shape[into]} features, but it must take the "
            f"activation's {widths.activated}"
        )
    for weight, bias in zip(weights, biases, strict=False):
        check_tensor(name, "a bias", bias, device, shape=(weight.shape[out],))
    if gamma is not None:
        check_tensor(name, "the norm's weight", gamma, device, shape=(widths.input,))
        if beta is not None:
            check_tensor(name, "the norm's bias", beta, device, (gamma.dtype,), (widths.input,))
    return widths
