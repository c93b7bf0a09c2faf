"""The operators behind the public functions. None of them changes an argument."""

# ruff: noqa: ANN401 - PyTorch's interfaces here are untyped.

from typing import Any

import torch
from torch import Tensor

from fuse8 import _core
from fuse8.torch import _native as native
from fuse8.torch._cast import MX, ONE_SCALE, SCALINGS
from fuse8.torch._checks import check_choice, check_input, check_scalars, check_tensor
from fuse8.torch._library import filled, operator
from fuse8.torch._native import context, extents, readable, vector, view, with_workspace
from fuse8.torch._outputs import (
    BUFFERS_SCHEMA,
    STORAGE_SCHEMA,
    Buffers,
    Storage,
    allocate,
    check_storage,
    describe,
    scale_shape,
)

_F32, _BYTES = (torch.float32,), (torch.uint8,)


def _store(
    x: Tensor, source: native.Source, storage: Storage, buffers: Buffers, dbias: Tensor | None
) -> None:
    call = context(x.device)
    if dbias is not None:
        size = _core.dbias_workspace_size(extents(x)[0], dbias.numel())
        call, _workspace = with_workspace(call, x.device, size)
    _core.quantize(source, describe(storage, buffers), vector(dbias), call)


@operator(f"quantize(Tensor x, bool dbias, {STORAGE_SCHEMA}) -> ({BUFFERS_SCHEMA}, Tensor)")
def quantize(launch: bool, x: Tensor, with_dbias: bool, *fields: Any) -> tuple[Tensor, ...]:
    name, storage = "quantize_dbias" if with_dbias else "quantize", Storage(*fields)
    check_input(name, "x", x)
    check_storage(name, storage, x.device)
    buffers = allocate(storage, x, x.shape)
    dbias = x.new_empty(x.shape[-1]) if with_dbias else None
    if launch:
        x = readable(x)
        _store(x, (native.VALUES, view(x)), storage, buffers, dbias)
    return filled(x, (*buffers, dbias))


@operator(
    f"activate(Tensor x, Tensor? b, Tensor? grad, str activation, bool dbias, {STORAGE_SCHEMA}) "
    f"-> ({BUFFERS_SCHEMA}, Tensor)"
)
def activate(
    launch: bool, x: Tensor, b: Tensor | None, grad: Tensor | None, kind: str, with_dbias: bool, *fields: Any
) -> tuple[Tensor, ...]:
    name, storage = "activate" if grad is None else "activate_backward", Storage(*fields)
    check_input(name, "x", x)
    check_choice(name, "activation", kind, native.ACTIVATIONS)
    check_storage(name, storage, x.device)
    *leading, width = x.shape
    gated = kind in native.GATED_ACTIVATIONS
    if b is not None:
        check_choice(name, "x is a pair and activation", kind, native.GATED_ACTIVATIONS)
        check_tensor(name, "x[1]", b, x.device, (x.dtype,), x.shape)
    elif gated:
        if width % 2:
            raise ValueError(f"{name}: x has {width} columns, but {kind!r} needs an even number")
        width //= 2
    if grad is not None:
        check_tensor(name, "grad", grad, x.device, (x.dtype,), (*leading, width))
        width *= 2 if gated else 1
    buffers = allocate(storage, x, (*leading, width))
    dbias = x.new_empty(width) if with_dbias else None
    if launch:
        x, b, grad = readable(x), b if b is None else readable(b), grad if grad is None else readable(grad)
        grad_view = None if grad is None else view(grad)
        source = native.activation_source(kind, view(x), grad_view)
        if b is not None:
            source = (*source[:-2], view(x), view(b))
        _store(x, source, storage, buffers, dbias)
    return filled(x, (*buffers, dbias))


@operator(f"quantize_many(Tensor[] xs, {STORAGE_SCHEMA}) -> Tensor[]")
def quantize_many(launch: bool, xs: list[Tensor], *fields: Any) -> list[Tensor]:
    storage, first = Storage(*fields), xs[0]
    for k, x in enumerate(xs):
        check_input("quantize_many", f"xs[{k}]", x)
        check_tensor("quantize_many", f"xs[{k}]", x, first.device, (first.dtype,))
    check_storage("quantize_many", storage, first.device, len(xs))
    buffers = [allocate(storage, x, x.shape) for x in xs]
    if launch:
        xs = [readable(x) for x in xs]
        scale, amax = (t if t is None else t.reshape(-1) for t in (storage.scale, storage.amax))
        outputs = []
        for k, own in enumerate(buffers):
            part = storage._replace(
                scale=None if scale is None else scale[k], amax=None if amax is None else amax[k]
            )
            outputs.append(describe(part, own))
        _core.quantize_many([view(x) for x in xs], outputs, context(first.device))
    return [result for own in buffers for result in filled(first, own)]


@operator(
    "dequantize(Tensor data, ScalarType fp8, Tensor scale_inv, str scaling, bool columnwise, "
    "bool swizzled, ScalarType dtype) -> Tensor"
)
def dequantize(
    launch: bool,
    data: Tensor,
    fp8: torch.dtype,
    scale_inv: Tensor,
    scaling: str,
    columnwise: bool,
    swizzled: bool,
    dtype: torch.dtype,
) -> Tensor:
    direction = "columnwise" if columnwise else "rowwise"
    check_choice("dequantize", f"{direction}'s dtype", fp8, native.FP8)
    check_input("dequantize", direction, data, _BYTES)
    check_choice("dequantize", "scaling", scaling, SCALINGS)
    check_choice("dequantize", "dtype", dtype, native.HIGH_PRECISION)
    transposed = columnwise and scaling not in MX
    rows, cols = extents(data)[:: -1 if transposed else 1]
    name = f"{direction}_scale_inv"
    if scaling in ONE_SCALE:
        check_scalars("dequantize", name, scale_inv, data.device)
        shape = (1, 1)
    else:
        shape = scale_shape(scaling, columnwise, rows, cols)
        check_tensor("dequantize", name, scale_inv, data.device, _BYTES if scaling in MX else _F32, shape)
    out = data.new_empty((rows, cols) if transposed else data.shape, dtype=dtype)
    if launch:
        data, scale_inv = readable(data).view(fp8), scale_inv.contiguous()
        scales, kind = (scale_inv.data_ptr(), shape[0], shape[1]), SCALINGS[scaling]
        stored: native.Output = (view(data), None, kind, 0, 0, scales, None, False, 0.0, swizzled)
        if columnwise:
            stored = (None, view(data), kind, 0, 0, None, scales, False, 0.0, swizzled)
        _core.dequantize(stored, view(out), context(data.device))
    return out


@operator(
    "norm_forward(Tensor x, Tensor weight, Tensor? bias, Tensor? residual, str norm, float eps, "
    f"bool zero_centered, {STORAGE_SCHEMA}) -> ({BUFFERS_SCHEMA}, Tensor, Tensor, Tensor)"
)
def norm_forward(
    launch: bool,
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    residual: Tensor | None,
    norm: str,
    eps: float,
    zero_centered: bool,
    *fields: Any,
) -> tuple[Tensor, ...]:
    name, storage, device = "norm_forward", Storage(*fields), x.device
    check_input(name, "x", x)
    check_choice(name, "norm", norm, native.NORMS)
    check_tensor(name, "weight", weight, device, shape=x.shape[-1:])
    if bias is not None:
        check_choice(name, "bias is given and norm", norm, ("layer",))
        check_tensor(name, "bias", bias, device, (weight.dtype,), weight.shape)
    if residual is not None:
        check_tensor(name, "residual", residual, device, (x.dtype,), x.shape)
    check_storage(name, storage, device)
    buffers = allocate(storage, x, x.shape)
    rsigma = x.new_empty(x.shape[:-1], dtype=torch.float32)
    mu = torch.empty_like(rsigma) if norm == "layer" else None
    total = None if residual is None else x.new_empty(x.shape)
    if launch:
        x, weight = readable(x), weight.contiguous()
        bias = None if bias is None else bias.contiguous()
        residual = None if residual is None else readable(residual)
        size = _core.norm_forward_workspace_size(*extents(x))
        call, _workspace = with_workspace(context(device), device, size)
        _core.norm_forward(
            view(x),
            vector(weight),
            vector(bias),
            describe(storage, buffers),
            vector(mu),
            vector(rsigma),
            None if residual is None else view(residual),
            None if total is None else view(total),
            (native.NORMS[norm], eps, int(zero_centered)),
            call,
        )
    return filled(x, (*buffers, mu, rsigma, total))


@operator(
    "norm_backward(Tensor grad, Tensor x, Tensor weight, Tensor? mu, Tensor rsigma, Tensor? add, "
    "bool zero_centered) -> (Tensor, Tensor, Tensor)"
)
def norm_backward(
    launch: bool,
    grad: Tensor,
    x: Tensor,
    weight: Tensor,
    mu: Tensor | None,
    rsigma: Tensor,
    add: Tensor | None,
    zero_centered: bool,
) -> tuple[Tensor, ...]:
    name, device = "norm_backward", grad.device
    check_input(name, "grad", grad)
    check_tensor(name, "x", x, device, shape=grad.shape)
    check_tensor(name, "weight", weight, device, shape=x.shape[-1:])
    check_tensor(name, "rsigma", rsigma, device, _F32, x.shape[:-1])
    if mu is not None:
        check_tensor(name, "mu", mu, device, _F32, x.shape[:-1])
    if add is not None:
        check_tensor(name, "add", add, device, shape=x.shape)
    dx, dweight = x.new_empty(x.shape), weight.new_empty(weight.shape)
    dbias = None if mu is None else torch.empty_like(dweight)
    if launch:
        grad, x, weight, rsigma = readable(grad), readable(x), weight.contiguous(), rsigma.contiguous()
        mu = None if mu is None else mu.contiguous()
        add = None if add is None else readable(add)
        size = _core.norm_backward_workspace_size(*extents(x))
        call, _workspace = with_workspace(context(device), device, size)
        _core.norm_backward(
            view(grad),
            view(x),
            vector(mu),
            vector(rsigma),
            vector(weight),
            None if add is None else view(add),
            view(dx),
            vector(dweight),
            vector(dbias),
            (native.NORMS["rms" if mu is None else "layer"], 0.0, int(zero_centered)),
            call,
        )
    return filled(x, (dx, dweight, dbias))


@operator("transpose(Tensor x, ScalarType dtype) -> Tensor")
def transpose(launch: bool, x: Tensor, dtype: torch.dtype) -> Tensor:
    x = x.view(dtype)
    check_input("transpose", "x", x, native.DTYPES)
    out = x.new_empty(extents(x)[::-1])
    if launch:
        x = readable(x)
        _core.transpose(view(x), view(out), context(x.device))
    return out


@operator("transpose_dbias(Tensor x, ScalarType fp8, Tensor scale_inv, ScalarType dtype) -> (Tensor, Tensor)")
def transpose_dbias(
    launch: bool, x: Tensor, fp8: torch.dtype, scale_inv: Tensor, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    check_choice("transpose_dbias", "x's dtype", fp8, native.FP8)
    check_input("transpose_dbias", "x", x, _BYTES)
    check_scalars("transpose_dbias", "scale_inv", scale_inv, x.device)
    check_choice("transpose_dbias", "dtype", dtype, native.HIGH_PRECISION)
    rows, cols = extents(x)
    out, dbias = x.new_empty((cols, rows), dtype=fp8), x.new_empty(cols, dtype=dtype)
    if launch:
        x = readable(x).view(fp8)
        call, _workspace = with_workspace(context(x.device), x.device, _core.dbias_workspace_size(rows, cols))
        _core.transpose_dbias(view(x), scale_inv.data_ptr(), view(out), vector(dbias), call)
    return out, dbias


@operator("swap_first_dims(Tensor x, ScalarType dtype) -> Tensor")
def swap_first_dims(launch: bool, x: Tensor, dtype: torch.dtype) -> Tensor:
    x = x.view(dtype)
    check_input("swap_first_dims", "x", x, native.DTYPES)
    if x.dim() < 2:
        raise ValueError(
            f"swap_first_dims: x has shape {list(x.shape)}, but it needs at least two dimensions"
        )
    first, second, *rest = x.shape
    out = x.new_empty((second, first, *rest))
    if launch and out.numel():
        x = readable(x.reshape(first * second, -1))
        _core.swap_first_dims(view(x), first, second, view(out.view(x.shape)), context(x.device))
    return out


@operator("compute_amax(Tensor x) -> Tensor")
def compute_amax(launch: bool, x: Tensor) -> Tensor:
    check_input("compute_amax", "x", x)
    amax = x.new_empty((), dtype=torch.float32)
    if launch:
        x = readable(x)
        _core.compute_amax((native.VALUES, view(x)), amax.data_ptr(), context(x.device))
    return amax


@operator("compute_scale(Tensor amax, ScalarType dtype, bool power_of_two, float amax_epsilon) -> Tensor")
def compute_scale(launch: bool, amax: Tensor, dtype: torch.dtype, power_of_two: bool, floor: float) -> Tensor:
    check_tensor("compute_scale", "amax", amax, amax.device, _F32)
    check_choice("compute_scale", "dtype", dtype, native.FP8)
    scale = amax.new_empty(amax.shape)
    if launch:
        amax, fp8 = amax.contiguous(), native.DTYPES[dtype]
        _core.compute_scale(vector(amax), vector(scale), fp8, power_of_two, floor, context(amax.device))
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
    check_choice(name, "dtype", dtype, native.FP8)
    check_choice(name, "amax", amax, native.AMAX_CHOICES)
    new_history, new_scale = history.new_empty(history.shape), scale.new_empty(scale.shape)
    if launch:
        history, scale = history.contiguous(), scale.contiguous()
        _core.update_delayed_scales(
            view(history),
            vector(scale),
            view(new_history),
            vector(new_scale),
            native.DTYPES[dtype],
            native.AMAX_CHOICES[amax],
            margin,
            context(history.device),
        )
    return new_history, new_scale
