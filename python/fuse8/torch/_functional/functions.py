"""The operations as functions. They record nothing for autograd, and change none of their arguments.

A tensor counts as R x C: its last dimension is the columns, and the others are flattened into rows.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar, overload

import torch
from torch import Tensor

from fuse8.torch._checks import check_choice, check_types
from fuse8.torch._functional import operators as ops
from fuse8.torch._functional.flat import RESULTS, as_bytes, flat_cast, to_quantized
from fuse8.torch._library import FP8
from fuse8.torch._tensor import Cast, Quantized

_Values = TypeVar("_Values", Tensor, Quantized)
_Input = Tensor | tuple[Tensor, Tensor]
_AnyCast = Cast | str | torch.dtype | None


@dataclass(frozen=True, eq=False, kw_only=True)
class NormResult(Generic[_Values]):
    """What `norm_forward` returns.

    Attributes:
        output: The normalized values.
        mu: Each row's mean, in FP32; None for RMSNorm.
        rsigma: Each row's inverse standard deviation, or inverse root mean square, in FP32.
        sum: `x + residual`, if there was a residual.
    """

    output: _Values
    mu: Tensor | None
    rsigma: Tensor
    sum: Tensor | None


def _fp8(operation: str, cast: object) -> Cast:
    if not isinstance(cast, (Cast, str)):
        raise TypeError(f"{operation}: cast is {cast!r}, but it must be a Cast or the name of a scaling")
    return Cast(cast) if isinstance(cast, str) else cast


def _target(operation: str, cast: _AnyCast, x: Tensor) -> Cast | torch.dtype:
    return x.dtype if cast is None else cast if isinstance(cast, torch.dtype) else _fp8(operation, cast)


def _quantize(operation: str, x: Tensor, cast: Cast | str, dbias: bool) -> tuple[Quantized, Tensor]:
    check_types(operation, x=x)
    cast = _fp8(operation, cast)
    results = ops.quantize(x, dbias, *flat_cast(cast))
    return to_quantized(cast, results, cast.amax), results[-1]


def quantize(x: Tensor, cast: Cast | str = "current") -> Quantized:
    """Casts `x` to FP8, in either direction or both."""
    return _quantize("quantize", x, cast, False)[0]


def quantize_dbias(x: Tensor, cast: Cast | str = "current") -> tuple[Quantized, Tensor]:
    """`quantize`, and in the same pass the sum of each column, in the dtype of `x`."""
    return _quantize("quantize_dbias", x, cast, True)


def quantize_many(xs: Sequence[Tensor], cast: Cast | str = "current") -> list[Quantized]:
    """`quantize` of each tensor, in one launch. `cast.scale` or `cast.amax` has an element for each."""
    if not hasattr(xs, "__len__"):
        raise TypeError(f"quantize_many: xs is {xs!r}, but it must be a sequence of tensors")
    check_types("quantize_many", (), **{f"xs[{k}]": x for k, x in enumerate(xs)})
    cast = _fp8("quantize_many", cast)
    results = ops.quantize_many(list(xs), *flat_cast(cast)) if len(xs) else []
    return [
        to_quantized(cast, results[RESULTS * k :], None if cast.amax is None else cast.amax.reshape(-1)[k])
        for k in range(len(xs))
    ]


def dequantize(q: Quantized, dtype: torch.dtype = torch.float32) -> Tensor:
    """Decodes the rowwise data if there is any; otherwise the columnwise data, into R x C."""
    if not isinstance(q, Quantized):
        raise TypeError(f"dequantize: q is a {type(q).__name__}, but it must be a Quantized")
    columnwise = q.rowwise is None
    data, scales = (q.columnwise, q.columnwise_scale_inv) if columnwise else (q.rowwise, q.rowwise_scale_inv)
    if data is None or scales is None:
        raise ValueError("dequantize: q lacks data or inverse scales, but it needs both in one direction")
    check_types("dequantize", data=data, scale_inv=scales)
    check_choice("dequantize", "the data's dtype", data.dtype, FP8)
    values: Tensor = ops.dequantize(
        as_bytes(data), data.dtype, as_bytes(scales), q.scaling, columnwise, q.swizzled, dtype
    )
    return values


def _activate(
    operation: str, x: _Input, activation: str, cast: _AnyCast, dbias: bool, **grad: Tensor
) -> tuple[Tensor | Quantized, Tensor]:
    if isinstance(x, (tuple, list)) and len(x) != 2:
        raise ValueError(f"{operation}: x has {len(x)} parts, but it must be a tensor or a pair")
    a, b = x if isinstance(x, (tuple, list)) else (x, None)
    check_types(operation, ("x[1]",), **{"x": a, "x[1]": b}, **grad)
    target = _target(operation, cast, a)
    results = ops.activate(a, b, grad.get("grad"), activation, dbias, *flat_cast(target))
    return to_quantized(target, results, target.amax) if isinstance(target, Cast) else results[0], results[-1]


@overload
def activate(x: _Input, activation: str, cast: torch.dtype | None = None) -> Tensor: ...
@overload
def activate(x: _Input, activation: str, cast: Cast | str) -> Quantized: ...
def activate(x: _Input, activation: str, cast: _AnyCast = None) -> Tensor | Quantized:
    """`f(x)`, or for a gated activation `f(a) * b`, where `x` is the pair or holds them side by side.

    `cast` may also be a high-precision dtype, or None for that of `x`.
    """
    return _activate("activate", x, activation, cast, False)[0]


@overload
def activate_backward(
    grad: Tensor, x: _Input, activation: str, cast: torch.dtype | None = None
) -> Tensor: ...
@overload
def activate_backward(grad: Tensor, x: _Input, activation: str, cast: Cast | str) -> Quantized: ...
def activate_backward(grad: Tensor, x: _Input, activation: str, cast: _AnyCast = None) -> Tensor | Quantized:
    """The gradient of `activate`. For a gated activation, those of `a` and `b` lie side by side."""
    return _activate("activate_backward", x, activation, cast, False, grad=grad)[0]


@overload
def activate_backward_dbias(
    grad: Tensor, x: _Input, activation: str, cast: torch.dtype | None = None
) -> tuple[Tensor, Tensor]: ...
@overload
def activate_backward_dbias(
    grad: Tensor, x: _Input, activation: str, cast: Cast | str
) -> tuple[Quantized, Tensor]: ...
def activate_backward_dbias(
    grad: Tensor, x: _Input, activation: str, cast: _AnyCast = None
) -> tuple[Tensor | Quantized, Tensor]:
    """`activate_backward`, and in the same pass the sum of each column, in the dtype of `x`."""
    return _activate("activate_backward_dbias", x, activation, cast, True, grad=grad)


@overload
def norm_forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    cast: torch.dtype | None = None,
    norm: str = "layer",
    eps: float = 1e-5,
    zero_centered: bool = False,
    residual: Tensor | None = None,
) -> NormResult[Tensor]: ...
@overload
def norm_forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    cast: Cast | str,
    norm: str = "layer",
    eps: float = 1e-5,
    zero_centered: bool = False,
    residual: Tensor | None = None,
) -> NormResult[Quantized]: ...
def norm_forward(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    cast: _AnyCast = None,
    norm: str = "layer",
    eps: float = 1e-5,
    zero_centered: bool = False,
    residual: Tensor | None = None,
) -> NormResult[Tensor] | NormResult[Quantized]:
    """LayerNorm or, with `norm="rms"`, RMSNorm of the rows of `x`, or of `x + residual`.

    `cast` may also be a high-precision dtype, or None for that of `x`. `zero_centered` multiplies by
    `weight + 1`.
    """
    check_types("norm_forward", ("bias", "residual"), x=x, weight=weight, bias=bias, residual=residual)
    target = _target("norm_forward", cast, x)
    *results, mu, rsigma, total = ops.norm_forward(
        x, weight, bias, residual, norm, eps, zero_centered, *flat_cast(target)
    )
    mu, total = mu if norm == "layer" else None, None if residual is None else total
    output = to_quantized(target, results, target.amax) if isinstance(target, Cast) else results[0]
    return NormResult(output=output, mu=mu, rsigma=rsigma, sum=total)


def norm_backward(
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    mu: Tensor | None,
    rsigma: Tensor,
    *,
    zero_centered: bool = False,
    add: Tensor | None = None,
) -> tuple[Tensor, Tensor, Tensor | None]:
    """The gradients of `x`, `weight` and the bias. With `mu` None it is RMSNorm's, which has no bias.

    `x` is what forward normalized: its `sum`, if it had one. `add` joins the gradient of `x` in FP32.
    """
    check_types("norm_backward", ("mu", "add"), grad=grad, x=x, weight=weight, mu=mu, rsigma=rsigma, add=add)
    dx, dweight, dbias = ops.norm_backward(grad, x, weight, mu, rsigma, add, zero_centered)
    return dx, dweight, None if mu is None else dbias


def transpose(x: Tensor) -> Tensor:
    """The contiguous C x R transpose of high-precision, FP8 or `uint8` data, bit for bit."""
    check_types("transpose", x=x)
    out: Tensor = ops.transpose(as_bytes(x), x.dtype)
    return out


def transpose_dbias(
    x: Tensor, scale_inv: Tensor, dtype: torch.dtype = torch.float32
) -> tuple[Tensor, Tensor]:
    """The transpose of FP8 `x`, and the sum of each column of `x * scale_inv` in `dtype`."""
    check_types("transpose_dbias", x=x, scale_inv=scale_inv)
    out, dbias = ops.transpose_dbias(as_bytes(x), x.dtype, scale_inv, dtype)
    return out, dbias


def swap_first_dims(x: Tensor) -> Tensor:
    """`x.transpose(0, 1)` as a contiguous copy."""
    check_types("swap_first_dims", x=x)
    out: Tensor = ops.swap_first_dims(as_bytes(x), x.dtype)
    return out


def compute_amax(x: Tensor) -> Tensor:
    """The largest magnitude as an FP32 scalar. It skips NaN, and is 0 for an empty tensor."""
    check_types("compute_amax", x=x)
    amax: Tensor = ops.compute_amax(x)
    return amax


def compute_scale(
    amax: Tensor,
    dtype: torch.dtype = torch.float8_e4m3fn,
    *,
    power_of_two: bool = False,
    amax_epsilon: float = 0.0,
) -> Tensor:
    """The scale that current scaling would use for each amax."""
    check_types("compute_scale", amax=amax)
    scale: Tensor = ops.compute_scale(amax, dtype, power_of_two, amax_epsilon)
    return scale


def update_delayed_scales(
    history: Tensor,
    scale: Tensor,
    dtype: torch.dtype = torch.float8_e4m3fn,
    *,
    amax: str = "max",
    margin: float = 0.0,
) -> tuple[Tensor, Tensor]:
    """The next L x n history and n scales of delayed scaling. Row 0 of `history` holds the latest amaxes.

    `amax` is "max" or "most_recent", and `margin` is headroom in powers of two.
    """
    check_types("update_delayed_scales", history=history, scale=scale)
    new_history, new_scale = ops.update_delayed_scales(history, scale, dtype, amax, margin)
    return new_history, new_scale
