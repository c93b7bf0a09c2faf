"""The operators behind the public functions. None of them changes an argument."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from fuse8 import _core
from fuse8.torch._checks import check_choice, check_input, check_scalars, check_tensor
from fuse8.torch._functional.flat import (
    CAST_SCHEMA,
    RESULTS_SCHEMA,
    allocate,
    checked_cast,
    extents,
    filled,
    scale_shape,
    to_output,
)
from fuse8.torch._library import (
    ACTIVATIONS,
    AMAX_CHOICES,
    DTYPES,
    FP8,
    GATED_ACTIVATIONS,
    HIGH_PRECISION,
    NORMS,
    operator,
)
from fuse8.torch._tensor import SCALINGS, Quantized, format_of

_F32, _BYTES = (torch.float32,), (torch.uint8,)


@operator(f"quantize(Tensor x, bool dbias, {CAST_SCHEMA}) -> ({RESULTS_SCHEMA}, Tensor)")
def quantize(launch: bool, x: Tensor, with_dbias: bool, *flat: Any) -> tuple[Tensor, ...]:
    name = "quantize_dbias" if with_dbias else "quantize"
    check_input(name, "x", x)
    cast = checked_cast(name, flat, x.device)
    results, dbias = allocate(cast, flat[1], x, x.shape), x.new_empty(x.shape[-1]) if with_dbias else None
    if launch:
        _core.quantize(x, None, None, None, to_output(cast, results), cast, dbias)
    return filled(x, (*results, dbias))


@operator(
    f"activate(Tensor x, Tensor? b, Tensor? grad, str activation, bool dbias, {CAST_SCHEMA}) "
    f"-> ({RESULTS_SCHEMA}, Tensor)"
)
def activate(
    launch: bool, x: Tensor, b: Tensor | None, grad: Tensor | None, kind: str, with_dbias: bool, *flat: Any
) -> tuple[Tensor, ...]:
    name = "activate" if grad is None else "activate_backward"
    check_input(name, "x", x)
    check_choice(name, "activation", kind, ACTIVATIONS)
    cast = checked_cast(name, flat, x.device)
    *leading, width = x.shape
    if b is not None:
        check_choice(name, "x is a pair and activation", kind, GATED_ACTIVATIONS)
        check_tensor(name, "x[1]", b, x.device, (x.dtype,), x.shape)
    elif kind in GATED_ACTIVATIONS:
        if width % 2:
            raise ValueError(f"{name}: x has {width} columns, but {kind!r} needs an even number")
        width //= 2
        x, b = x[..., :width], x[..., width:]
    if grad is not None:
        check_tensor(name, "grad", grad, x.device, (x.dtype,), (*leading, width))
        width *= 1 if b is None else 2
    results, dbias = allocate(cast, flat[1], x, (*leading, width)), x.new_empty(width) if with_dbias else None
    if launch:
        _core.quantize(x, ACTIVATIONS[kind], b, grad, to_output(cast, results), cast, dbias)
    return filled(x, (*results, dbias))


@operator(f"quantize_many(Tensor[] xs, {CAST_SCHEMA}) -> Tensor[]")
def quantize_many(launch: bool, xs: list[Tensor], *flat: Any) -> list[Tensor]:
    for k, x in enumerate(xs):
        check_input("quantize_many", f"xs[{k}]", x)
        check_tensor("quantize_many", f"xs[{k}]", x, xs[0].device, (xs[0].dtype,))
    cast = checked_cast("quantize_many", flat, xs[0].device, len(xs))
    results = [allocate(cast, flat[1], x, x.shape) for x in xs]
    if launch and cast is not None:
        given = {name: t.reshape(-1) for name in ("scale", "amax") if (t := getattr(cast, name)) is not None}
        casts = [replace(cast, **{name: t[k] for name, t in given.items()}) for k in range(len(xs))]
        _core.quantize_many(xs, list(map(to_output, casts, results)), casts)
    return [result for own in results for result in filled(xs[0], own)]


@operator(
    "dequantize(Tensor data, ScalarType fp8, Tensor scale_inv, str scaling, bool columnwise, "
    "bool swizzled, ScalarType dtype) -> Tensor"
)
def dequantize(launch: bool, data: Tensor, fp8: torch.dtype, scale_inv: Tensor, *options: Any) -> Tensor:
    scaling, columnwise, swizzled, dtype = options
    direction = "columnwise" if columnwise else "rowwise"
    check_input("dequantize", direction, data, _BYTES)
    check_choice("dequantize", "scaling", scaling, SCALINGS)
    check_choice("dequantize", "dtype", dtype, HIGH_PRECISION)
    form, name = format_of(scaling), f"{direction}_scale_inv"
    transposed = columnwise and form.transposes
    rows, cols = extents(data.shape)[:: -1 if transposed else 1]
    if form.block is None:
        check_scalars("dequantize", name, scale_inv, data.device)
    else:
        shape = scale_shape(form, columnwise, rows, cols)
        check_tensor("dequantize", name, scale_inv, data.device, _F32 if form.transposes else _BYTES, shape)
    out = data.new_empty((rows, cols) if transposed else data.shape, dtype=dtype)
    if launch:
        parts: dict[str, Any] = {direction: data.view(fp8), name: scale_inv}
        _core.dequantize(Quantized(scaling=scaling, swizzled=swizzled, **parts), out)
    return out


@operator(
    "norm_forward(Tensor x, Tensor weight, Tensor? bias, Tensor? residual, str norm, float eps, "
    f"bool zero_centered, {CAST_SCHEMA}) -> ({RESULTS_SCHEMA}, Tensor, Tensor, Tensor)"
)
def norm_forward(
    launch: bool, x: Tensor, weight: Tensor, bias: Tensor | None, residual: Tensor | None, *options: Any
) -> tuple[Tensor, ...]:
    name, (norm, eps, zero_centered, *flat) = "norm_forward", options
    check_input(name, "x", x)
    check_choice(name, "norm", norm, NORMS)
    check_tensor(name, "weight", weight, x.device, shape=x.shape[-1:])
    if bias is not None:
        check_choice(name, "bias is given and norm", norm, ("layer",))
        check_tensor(name, "bias", bias, x.device, (weight.dtype,), weight.shape)
    if residual is not None:
        check_tensor(name, "residual", residual, x.device, (x.dtype,), x.shape)
    cast = checked_cast(name, flat, x.device)
    results, rsigma = allocate(cast, flat[1], x, x.shape), x.new_empty(x.shape[:-1], dtype=torch.float32)
    mu = torch.empty_like(rsigma) if norm == "layer" else None
    total = None if residual is None else x.new_empty(x.shape)
    if launch:
        out = to_output(cast, results)
        _core.norm_forward(x, weight, bias, out, cast, mu, rsigma, residual, total, eps, zero_centered)
    return filled(x, (*results, mu, rsigma, total))


@operator(
    "norm_backward(Tensor grad, Tensor x, Tensor weight, Tensor? mu, Tensor rsigma, Tensor? add, "
    "bool zero_centered) -> (Tensor, Tensor, Tensor)"
)
def norm_backward(launch: bool, grad: Tensor, x: Tensor, weight: Tensor, *rest: Any) -> tuple[Tensor, ...]:
    name, (mu, rsigma, add, zero_centered) = "norm_backward", rest
    check_input(name, "grad", grad)
    check_tensor(name, "x", x, grad.device, shape=grad.shape)
    check_tensor(name, "weight", weight, x.device, shape=x.shape[-1:])
    check_tensor(name, "rsigma", rsigma, x.device, _F32, x.shape[:-1])
    if mu is not None:
        check_tensor(name, "mu", mu, x.device, _F32, x.shape[:-1])
    if add is not None:
        check_tensor(name, "add", add, x.device, shape=x.shape)
    dx, dweight = x.new_empty(x.shape), weight.new_empty(weight.shape)
    dbias = None if mu is None else torch.empty_like(dweight)
    if launch:
        _core.norm_backward(grad, x, mu, rsigma, weight, add, dx, dweight, dbias, zero_centered)
    return filled(x, (dx, dweight, dbias))


@operator("transpose(Tensor x, ScalarType dtype) -> Tensor")
def transpose(launch: bool, x: Tensor, dtype: torch.dtype) -> Tensor:
    x = x.view(dtype)
    check_input("transpose", "x", x, DTYPES)
    out = x.new_empty(extents(x.shape)[::-1])
    if launch:
        _core.transpose(x, out, None, None)
    return out


@operator("transpose_dbias(Tensor x, ScalarType fp8, Tensor scale_inv, ScalarType dtype) -> (Tensor, Tensor)")
def transpose_dbias(
    launch: bool, x: Tensor, fp8: torch.dtype, scale_inv: Tensor, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    check_choice("transpose_dbias", "x's dtype", fp8, FP8)
    check_input("transpose_dbias", "x", x, _BYTES)
    check_scalars("transpose_dbias", "scale_inv", scale_inv, x.device)
    check_choice("transpose_dbias", "dtype", dtype, HIGH_PRECISION)
    rows, cols = extents(x.shape)
    out, dbias = x.new_empty((cols, rows), dtype=fp8), x.new_empty(cols, dtype=dtype)
    if launch:
        _core.transpose(x.view(fp8), out, scale_inv, dbias)
    return out, dbias


@operator("swap_first_dims(Tensor x, ScalarType dtype) -> Tensor")
def swap_first_dims(launch: bool, x: Tensor, dtype: torch.dtype) -> Tensor:
    x = x.view(dtype)
    check_input("swap_first_dims", "x", x, DTYPES)
    if x.dim() < 2:
        raise ValueError(
            f"swap_first_dims: x has shape {list(x.shape)}, but it needs at least two dimensions"
        )
    first, second, *rest = x.shape
    out = x.new_empty((second, first, *rest))
    if launch and out.numel():
        _core.swap_first_dims(x.reshape(first * second, -1), first, second, out.view(first * second, -1))
    return out


@operator("compute_amax(Tensor x) -> Tensor")
def compute_amax(launch: bool, x: Tensor) -> Tensor:
    check_input("compute_amax", "x", x)
    amax = x.new_empty((), dtype=torch.float32)
    if launch:
        _core.compute_amax(x, amax)
    return amax


@operator("compute_scale(Tensor amax, ScalarType dtype, bool power_of_two, float amax_epsilon) -> Tensor")
def compute_scale(launch: bool, amax: Tensor, dtype: torch.dtype, power_of_two: bool, floor: float) -> Tensor:
    check_tensor("compute_scale", "amax", amax, amax.device, _F32)
    check_choice("compute_scale", "dtype", dtype, FP8)
    scale = amax.new_empty(amax.shape)
    if launch:
        _core.compute_scale(amax, scale, dtype, power_of_two, floor)
    return scale


@operator(
    "update_delayed_scales(Tensor history, Tensor scale, ScalarType dtype, str amax, float margin) "
    "-> (Tensor, Tensor)"
)
def update_delayed_scales(
    launch: bool, history: Tensor, scale: Tensor, dtype: torch.dtype, amax: str, margin: float
) -> tuple[Tensor, Tensor]:
    name = "update_delayed_scales"
    check_input(name, "history", history, _F32)
    if history.dim() != 2:
        raise ValueError(f"{name}: history has shape {list(history.shape)}, but it needs two dimensions")
    check_tensor(name, "scale", scale, history.device, _F32, history.shape[1:])
    check_choice(name, "dtype", dtype, FP8)
    check_choice(name, "amax", amax, AMAX_CHOICES)
    new = history.new_empty(history.shape), scale.new_empty(scale.shape)
    if launch:
        _core.update_delayed_scales(history, scale, *new, dtype, AMAX_CHOICES.index(amax), margin)
    return new
