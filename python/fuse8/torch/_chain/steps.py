"""The steps that a module can name. Each is its fields in `fuse8::step`, and the tensors that it takes."""

from collections.abc import Sequence
from typing import Any, TypeAlias

from torch import Tensor

from fuse8.torch._library import ACTIVATIONS, GATED_ACTIVATIONS, NORMS

Step: TypeAlias = tuple[tuple[Any, ...], Sequence[Tensor]]


def norm(
    kind: str,
    eps: float,
    weight: Tensor,
    bias: Tensor | None = None,
    zero_centered: bool = False,
    residual: Tensor | None = None,
) -> Step:
    """With a residual, the sum is another output of the chain."""
    fields = (
        "norm",
        NORMS.index(kind),
        float(eps),
        bias is not None,
        int(zero_centered),
        residual is not None,
    )
    return fields, [tensor for tensor in (residual, weight, bias) if tensor is not None]


def linear(weights: Sequence[Tensor], biases: Sequence[Tensor], transposed: bool = False) -> Step:
    outputs = tuple([weight.shape[-1 if transposed else 0] for weight in weights])
    return ("linear", outputs, len(biases) > 0, transposed), [*weights, *biases]


def activation(name: str) -> Step:
    return ("activation", ACTIVATIONS[name], name in GATED_ACTIVATIONS), ()


def add(addend: Tensor | None = None) -> Step:
    """Without an addend it adds the chain's own input."""
    return ("add", addend is None), () if addend is None else (addend,)
