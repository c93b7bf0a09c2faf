"""The steps that a module can name. Each is its fields in `fuse8::step`, and the tensors that it takes."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

from torch import Tensor

from fuse8.torch._library import ACTIVATIONS, GATED_ACTIVATIONS, NORMS, REDUCTIONS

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


def linear(weight: Tensor, bias: Tensor | None, transposed: bool, scale_inv: Tensor | None = None) -> Step:
    """With `scale_inv` the weight is stored in FP8."""
    sizes, stored = (weight.shape[-1 if transposed else 0],), scale_inv is not None
    fields = "linear", sizes, bias is not None, transposed, 1.0, stored, ()
    return fields, [tensor for tensor in (weight, bias, scale_inv) if tensor is not None]


def with_adapter(step: Step, a: Any, b: Any, rank: int, scale: float, projected: bool) -> Step:
    """If it is `projected`, `a` is what A has given."""
    fields, tensors = step
    return (*fields[:-1], ((rank, scale, projected),)), [*tensors, a, b]


def base_count(fields: Any) -> int:
    """The tensors of a linear step that are not its adapters'."""
    return len(fields[1]) * int(1 + fields[2] + fields[5])


def base_tensors(step: Step) -> Sequence[Any]:
    fields, tensors = step
    return tensors[: base_count(fields)]


def joined(layers: Sequence[Step]) -> Step:
    """Linear steps that are alike and have a weight each, as one."""
    first, bases = layers[0][0], [base_tensors(layer) for layer in layers]
    sizes = tuple(fields[1][0] for fields, _ in layers)
    adapters = tuple(fields[-1][0] if fields[-1] else (0, 1.0) for fields, _ in layers)
    tensors = [tensor for kind in zip(*bases, strict=True) for tensor in kind]
    low_rank = [tensor for _, own in layers for tensor in own[len(bases[0]) :]]
    return ("linear", sizes, *first[2:-1], adapters if low_rank else ()), tensors + low_rank


def activation(name: str) -> Step:
    return ("activation", ACTIVATIONS[name], name in GATED_ACTIVATIONS), ()


def add(addend: Tensor | None = None) -> Step:
    """Without an addend it adds the chain's own input."""
    return ("add", addend is None), () if addend is None else (addend,)


class Heads(NamedTuple):
    size: int
    queries: int
    keys: int
    values: int
    groups: int = 1


class QkNorm(NamedTuple):
    q_gamma: Tensor
    k_gamma: Tensor
    over_all_heads: bool
    eps: float
    zero_centered: bool


class Rotation(NamedTuple):
    cos: Tensor
    sin: Tensor
    width: int
    interleaved: bool
    angle_per_element: bool


def rotate(heads: Heads, rotation: Rotation | None, qk_norm: QkNorm | None) -> Step:
    """The chain's result is q, and k and v are its last outputs."""
    turning = (0, 0, False) if rotation is None else (rotation.width, int(rotation[3]), rotation[4])
    norming = (0, 0.0, 0) if qk_norm is None else (1 + qk_norm[2], float(qk_norm.eps), int(qk_norm[4]))
    tensors = [tensor for part in (rotation, qk_norm) if part is not None for tensor in (part[0], part[1])]
    return ("rotate", *heads, *turning, *norming), tensors


def positions(table: Tensor, x: Tensor) -> Tensor:
    """A table that broadcasts over x's tokens, as one whose rows repeat in their order."""
    while table.dim() > 1 and table.shape[0] == 1:
        table = table[0]
    return table.expand(*x.shape[x.dim() - table.dim() : -1], -1)


def loss(
    labels: Tensor,
    head: Sequence[Tensor],
    reduction: str,
    ignore_index: int,
    label_smoothing: float,
    logit_scale: float,
    soft_cap: float,
) -> Step:
    """`head` is empty, or has the weight and any bias of a linear layer before the loss."""
    numbers = float(label_smoothing), float(logit_scale), float(soft_cap)
    options = REDUCTIONS.index(reduction), int(ignore_index), *numbers
    fields = ("linear_loss", *options, head[0].shape[0], len(head) > 1) if head else ("loss", *options)
    return fields, [*head, labels.unsqueeze(-1)]


@dataclass
class Stack:
    """One layer of all the experts."""

    weight: Tensor
    bias: Tensor | None
    transposed: bool
    scale_inv: Tensor | None = None  # With it the weight is stored in FP8.
    # Pairs of stacks, whose products add to the weight.
    adapters: Sequence[tuple[Tensor, Tensor]] = ()

    @property
    def inputs(self) -> int:
        return self.weight.shape[1 if self.transposed else 2]

    @property
    def outputs(self) -> int:
        return self.weight.shape[2 if self.transposed else 1]

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for tensor in (self.weight, self.bias, self.scale_inv) if tensor is not None]


def _mixture(indices: Tensor, layer: Stack) -> tuple[Any, ...]:
    return layer.weight.shape[0], indices.shape[-1], layer.bias is not None, layer.transposed


def experts(indices: Tensor, weights: Tensor, up: Stack, down: Stack, name: str, interleaved: bool) -> Step:
    gate = 1 + interleaved if name in GATED_ACTIVATIONS else 0
    fields = "experts", *_mixture(indices, up), down.inputs, ACTIVATIONS[name], gate, up.scale_inv is not None
    return fields, [indices, weights, *up.tensors, *down.tensors]


def expert_linear(indices: Tensor, weights: Tensor | None, layer: Stack) -> Step:
    """With the router's weights it is the second layer."""
    flags = weights is not None, layer.scale_inv is not None
    fields = "expert_linear", *_mixture(indices, layer), layer.outputs, *flags
    return fields, [indices, *([] if weights is None else [weights]), *layer.tensors]
