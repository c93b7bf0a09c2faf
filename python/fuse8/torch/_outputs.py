"""A `Cast` on its way through an operator: flat arguments in, five tensors out."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fuse8.torch import _native as native
from fuse8.torch._cast import MX, ONE_SCALE, SCALINGS, Cast, Quantized
from fuse8.torch._checks import check_choice, check_scalars
from fuse8.torch._native import round_up

STORAGE_SCHEMA = (
    "str scaling, ScalarType dtype, bool rowwise, bool columnwise, Tensor? scale, Tensor? amax, "
    "bool power_of_two, float amax_epsilon, bool swizzled"
)
BUFFERS_SCHEMA = "Tensor, Tensor, Tensor, Tensor, Tensor"


class Storage(NamedTuple):
    """The fields of a `Cast`. With no scaling, the output is rowwise and in high precision."""

    scaling: str
    dtype: torch.dtype
    rowwise: bool = True
    columnwise: bool = False
    scale: Tensor | None = None
    amax: Tensor | None = None
    power_of_two: bool = False
    amax_epsilon: float = 0.0
    swizzled: bool = False


class Buffers(NamedTuple):
    """With one scale for the tensor, `rowwise_scale_inv` serves both directions."""

    rowwise: Tensor | None
    columnwise: Tensor | None = None
    rowwise_scale_inv: Tensor | None = None
    columnwise_scale_inv: Tensor | None = None
    amax: Tensor | None = None


def to_storage(operation: str, cast: Cast | str) -> Storage:
    if isinstance(cast, str):
        cast = Cast(cast)
    if not isinstance(cast, Cast):
        raise TypeError(f"{operation}: cast is {cast!r}, but it must be a Cast or the name of a scaling")
    return Storage(
        cast.scaling,
        cast.dtype,
        cast.rowwise,
        cast.columnwise,
        cast.scale,
        cast.amax,
        cast.power_of_two,
        cast.amax_epsilon,
        cast.swizzled,
    )


def to_quantized(storage: Storage, results: Sequence[Tensor]) -> Quantized:
    one_scale = storage.scaling in ONE_SCALE
    return Quantized(
        scaling=storage.scaling,
        rowwise=results[0] if storage.rowwise else None,
        columnwise=results[1] if storage.columnwise else None,
        rowwise_scale_inv=results[2] if storage.rowwise else None,
        columnwise_scale_inv=results[2 if one_scale else 3] if storage.columnwise else None,
        amax=results[4] if one_scale and storage.amax is None else storage.amax,
        swizzled=storage.swizzled,
    )


def scale_shape(scaling: str, columnwise: bool, rows: int, cols: int) -> tuple[int, int]:
    """The extension's `scale_shape` for the block scalings, in arithmetic that symbolic sizes can follow."""
    across, along = (cols, rows) if columnwise else (rows, cols)
    blocks = (along + 127) // 128
    if scaling == "block":
        return blocks, round_up(across, 4)
    if scaling == "block2d":
        return (across + 127) // 128, round_up(blocks, 4)
    return (4 * blocks, round_up(across, 128)) if columnwise else (round_up(across, 128), 4 * blocks)


def check_storage(operation: str, storage: Storage, device: torch.device, count: int = 1) -> None:
    if not storage.scaling:
        check_choice(operation, "the output's dtype", storage.dtype, native.HIGH_PRECISION)
    for name, scalars in (("cast.scale", storage.scale), ("cast.amax", storage.amax)):
        if scalars is not None:
            check_scalars(operation, name, scalars, device, count)


def allocate(storage: Storage, like: Tensor, shape: Sequence[int]) -> Buffers:
    scaling = storage.scaling
    rowwise = like.new_empty(shape, dtype=storage.dtype) if storage.rowwise else None
    if not scaling:
        return Buffers(rowwise)
    rows, cols = native.extents(like)[0], shape[-1]
    columnwise = None
    if storage.columnwise:
        columnwise = like.new_empty((rows, cols) if scaling in MX else (cols, rows), dtype=storage.dtype)
    if scaling in ONE_SCALE:
        new_amax = like.new_zeros if scaling == "delayed" else like.new_empty
        amax = new_amax((), dtype=torch.float32) if storage.amax is None else None
        return Buffers(rowwise, columnwise, like.new_empty((), dtype=torch.float32), None, amax)

    def scales(direction: bool) -> Tensor:
        dtype = torch.float8_e8m0fnu if scaling in MX else torch.float32
        return like.new_empty(scale_shape(scaling, direction, rows, cols), dtype=dtype)

    return Buffers(
        rowwise,
        columnwise,
        scales(False) if storage.rowwise else None,
        scales(True) if storage.columnwise else None,
    )


def describe(storage: Storage, buffers: Buffers) -> native.Output:
    def matrix(data: Tensor | None) -> native.View | None:
        return None if data is None else native.view(data)

    def scales(data: Tensor | None) -> native.Scales | None:
        if data is None:
            return None
        return (data.data_ptr(), 1, 1) if data.dim() == 0 else (data.data_ptr(), data.shape[0], data.shape[1])

    if not storage.scaling:
        return native.unscaled(matrix(buffers.rowwise))
    amax = buffers.amax if storage.amax is None else storage.amax
    return (
        matrix(buffers.rowwise),
        matrix(buffers.columnwise),
        SCALINGS[storage.scaling] if storage.amax is None else native.FROM_AMAX,
        0 if storage.scale is None else storage.scale.data_ptr(),
        0 if amax is None else amax.data_ptr(),
        scales(buffers.rowwise_scale_inv),
        scales(buffers.columnwise_scale_inv),
        storage.power_of_two,
        storage.amax_epsilon,
        storage.swizzled,
    )
