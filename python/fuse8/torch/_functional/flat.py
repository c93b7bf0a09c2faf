"""A `Cast` and a `Quantized` on their way through an operator, which takes and gives only flat values."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import fields
from typing import Any

import torch
from torch import Tensor

from fuse8.torch._checks import check_choice, check_scalars
from fuse8.torch._library import HIGH_PRECISION
from fuse8.torch._tensor import Cast, Format, Quantized

# The fields of a `Cast`. With no scaling, the output is a tensor of that dtype.
CAST_SCHEMA = (
    "str scaling, ScalarType dtype, bool rowwise, bool columnwise, Tensor? scale, Tensor? amax, "
    "bool power_of_two, float amax_epsilon, bool swizzled"
)
_CAST_FIELDS = tuple(field.name for field in fields(Cast))
# Data and inverse scales in both directions, and the amax.
RESULTS = 5
RESULTS_SCHEMA = ", ".join(["Tensor"] * RESULTS)


def flat_cast(target: Cast | torch.dtype) -> tuple[Any, ...]:
    if isinstance(target, Cast):
        return tuple(getattr(target, name) for name in _CAST_FIELDS)
    return "", target, True, False, None, None, False, 0.0, False


def checked_cast(operation: str, flat: Sequence[Any], device: torch.device, count: int = 1) -> Cast | None:
    if not flat[0]:
        check_choice(operation, "the output's dtype", flat[1], HIGH_PRECISION)
        return None
    cast = Cast(**dict(zip(_CAST_FIELDS, flat, strict=True)))
    for name, scalars in (("cast.scale", cast.scale), ("cast.amax", cast.amax)):
        if scalars is not None:
            check_scalars(operation, name, scalars, device, count)
    return cast


def extents(shape: Sequence[int]) -> tuple[int, int]:
    return math.prod(shape[:-1]), shape[-1]


def scale_shape(form: Format, columnwise: bool, rows: int, cols: int) -> tuple[int, ...]:
    """`fuse8::scale_shape`, in arithmetic that symbolic sizes can follow."""
    if form.block is None:
        return ()
    across, along = (cols, rows) if columnwise else (rows, cols)
    lines, blocks = (across + 127) // 128, (along + 127) // 128
    if not form.transposes:
        return (4 * blocks, 128 * lines) if columnwise else (128 * lines, 4 * blocks)
    return (blocks, (across + 3) // 4 * 4) if form.block[0] == 1 else (lines, (blocks + 3) // 4 * 4)


def allocate(
    cast: Cast | None, dtype: torch.dtype, like: Tensor, shape: Sequence[int]
) -> list[Tensor | None]:
    """The `RESULTS`. With one scale for the tensor, the rowwise one serves both directions."""
    if cast is None:
        return [like.new_empty(shape, dtype=dtype), None, None, None, None]
    form, (rows, cols) = cast.format, extents(shape)
    one_scale = form.block is None

    def new(wanted: bool, size: Sequence[int], dtype: torch.dtype) -> Tensor | None:
        return like.new_empty(size, dtype=dtype) if wanted else None

    amax = new(one_scale and cast.amax is None, (), torch.float32)
    return [
        new(cast.rowwise, shape, dtype),
        new(cast.columnwise, (cols, rows) if form.transposes else (rows, cols), dtype),
        new(cast.rowwise or one_scale, scale_shape(form, False, rows, cols), form.scale_dtype),
        new(cast.columnwise and not one_scale, scale_shape(form, True, rows, cols), form.scale_dtype),
        amax if amax is None or cast.scale is None else amax.zero_(),
    ]


def to_quantized(cast: Cast, results: Sequence[Any], known_amax: Tensor | None) -> Quantized:
    one_scale = cast.format.block is None
    return Quantized(
        scaling=cast.scaling,
        rowwise=results[0] if cast.rowwise else None,
        columnwise=results[1] if cast.columnwise else None,
        rowwise_scale_inv=results[2] if cast.rowwise else None,
        columnwise_scale_inv=results[2 if one_scale else 3] if cast.columnwise else None,
        amax=results[4] if one_scale and known_amax is None else known_amax,
        swizzled=cast.swizzled,
    )


def to_output(cast: Cast | None, results: Sequence[Any]) -> Tensor | Quantized:
    return results[0] if cast is None else to_quantized(cast, results, cast.amax)


def filled(like: Tensor, results: Iterable[Tensor | None]) -> tuple[Tensor, ...]:
    """An operator cannot return None, so an empty tensor stands for each absent result."""
    return tuple(like.new_empty(0, dtype=torch.float32) if x is None else x for x in results)


def as_bytes(x: Tensor) -> Tensor:
    """Operators take float8 data as `uint8`, since opcheck cannot compare float8 arguments."""
    return x.view(torch.uint8) if x.dtype.is_floating_point and x.dtype.itemsize == 1 else x
