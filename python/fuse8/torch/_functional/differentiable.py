"""Rotary embedding and the loss, as functions that autograd differentiates."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fuse8.torch._chain import steps
from fuse8.torch._chain.autograd import run
from fuse8.torch._checks import check_choice, check_input, check_numbers, check_tensor, check_types
from fuse8.torch._library import REDUCTIONS, result_dtype


def _rotation(qkv: Tensor, cos: Tensor, sin: Tensor, width: int, interleaved: bool) -> steps.Rotation:
    check_input("rotary", "cos", cos)
    check_tensor("rotary", "sin", sin, cos.device, (cos.dtype,), cos.shape)
    axes = range(-min(cos.dim(), qkv.dim()), -1)
    misfits = [axis for axis in axes if cos.shape[axis] != 1 and cos.shape[axis] != qkv.shape[axis]]
    if misfits or cos.dim() > qkv.dim() or cos.shape[-1] not in (width, width // 2):
        raise ValueError(
            f"rotary: cos has shape {list(cos.shape)}, but it must broadcast to {list(qkv.shape[:-1])} with "
            f"a last dimension of {width // 2} or {width}; rotary_dim sets how much of a head turns"
        )
    tables = steps.positions(cos, qkv), steps.positions(sin, qkv)
    return steps.Rotation(*tables, width, interleaved, cos.shape[-1] == width)


def rotary(
    qkv: Tensor,
    cos: Tensor,
    sin: Tensor,
    heads: int,
    kv_heads: int | None = None,
    *,
    rotary_dim: int | None = None,
    interleaved: bool = False,
    q_gamma: Tensor | None = None,
    k_gamma: Tensor | None = None,
    eps: float = 1e-6,
    zero_centered: bool = False,
) -> tuple[Tensor, Tensor, Tensor]:
    """Parts a packed projection into q, k and v, each [..., its heads, head size], and rotates q and k.

    Args:
        qkv: [..., (heads + 2 * kv_heads) * head size], with all of q first, then k, then v.
        cos: Broadcasts over the tokens, with a last entry for each pair or for each rotated element.
        sin: Like `cos`. Neither gets a gradient.
        heads: Those of q.
        kv_heads: Those of k, and of v. The default is `heads`.
        rotary_dim: The leading elements of a head that turn. The default is all.
        interleaved: Pair neighbours, and not the two halves.
        q_gamma: With `k_gamma`, RMSNorm comes first: over each head, or over all if the gammas are that wide.
        k_gamma: See `q_gamma`.
        eps: Of those norms.
        zero_centered: They multiply by gamma + 1.
    """
    check_types("rotary", ("q_gamma", "k_gamma"), qkv=qkv, cos=cos, sin=sin, q_gamma=q_gamma, k_gamma=k_gamma)
    check_input("rotary", "qkv", qkv)
    kv_heads = heads if kv_heads is None else kv_heads
    check_numbers("rotary", int, heads=heads, kv_heads=kv_heads, rotary_dim=rotary_dim or 0)
    check_numbers("rotary", float, eps=eps)
    if heads < 1 or kv_heads < 0 or qkv.shape[-1] % (heads + 2 * kv_heads) != 0:
        raise ValueError(
            f"rotary: qkv has {qkv.shape[-1]} features, but it needs equal heads: {heads} of q, and "
            f"{kv_heads} each of k and v"
        )
    size, norm = qkv.shape[-1] // (heads + 2 * kv_heads), None
    if q_gamma is not None and k_gamma is not None:
        norm = steps.QkNorm(q_gamma, k_gamma, q_gamma.numel() != size, eps, zero_centered)
    elif q_gamma is not None or k_gamma is not None:
        raise ValueError("rotary: only one of q_gamma and k_gamma is given, but it needs both or neither")
    rotation = _rotation(qkv, cos, sin, size if rotary_dim is None else rotary_dim, interleaved)
    step = steps.rotate(
        steps.Heads(size, heads, kv_heads, kv_heads), rotation if rotation.width else None, norm
    )
    q, k, v = run("rotary", qkv, qkv.shape[-1], [step], qkv.dtype)
    q, k, v = (part.view(*part.shape[:-1], part.shape[-1] // size, size) for part in (q, k, v))
    return q, k, v


def _loss(
    name: str, x: Tensor, head: Sequence[Tensor], labels: Tensor, reduction: str, *options: Any
) -> Tensor:
    check_input(name, "x" if head else "logits", x)
    check_tensor(name, "labels", labels, x.device, (torch.int64,), x.shape[:-1])
    check_choice(name, "reduction", reduction, REDUCTIONS)
    check_numbers(name, int, ignore_index=options[0])
    check_numbers(name, float, label_smoothing=options[1], logit_scale=options[2], soft_cap=options[3])
    step = steps.loss(labels, head, reduction, *options)
    loss = run(name, x, x.shape[-1], [step], result_dtype(x) if head else x.dtype)[0]
    return loss.view(labels.shape if reduction == "none" else ())


def cross_entropy(
    logits: Tensor,
    labels: Tensor,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    logit_scale: float = 1.0,
    soft_cap: float | None = None,
) -> Tensor:
    """`torch.nn.functional.cross_entropy` in FP32, with no FP32 copy of the logits, whose classes come last.

    The logits are first multiplied by `logit_scale`, and then become `soft_cap * tanh(z / soft_cap)`. A label
    that is no class raises on the CPU, and gives NaN on a GPU.
    """
    check_types("cross_entropy", logits=logits, labels=labels)
    options = ignore_index, label_smoothing, logit_scale, 0.0 if soft_cap is None else soft_cap
    return _loss("cross_entropy", logits, (), labels, reduction, *options)


def linear_cross_entropy(
    x: Tensor,
    weight: Tensor,
    labels: Tensor,
    bias: Tensor | None = None,
    *,
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    logit_scale: float = 1.0,
    soft_cap: float | None = None,
) -> Tensor:
    """`cross_entropy(linear(x, weight, bias), labels)` in chunks of tokens, so the logits never exist whole.

    The GEMMs are in autocast's dtype where that is on, and otherwise in that of `x`.
    """
    name = "linear_cross_entropy"
    check_types(name, ("bias",), x=x, weight=weight, labels=labels, bias=bias)
    check_input(name, "weight", weight)
    options = ignore_index, label_smoothing, logit_scale, 0.0 if soft_cap is None else soft_cap
    return _loss(name, x, [weight] if bias is None else [weight, bias], labels, reduction, *options)
