"""Tensors as the extension takes them: tuples of integers.

A tuple does not keep its tensor alive, so callers hold each tensor until the call has returned.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import torch
from torch import Tensor

View: TypeAlias = tuple[int, int, int, int, int]
# A view without its address.
Matrix: TypeAlias = tuple[int, int, int, int]
Scales: TypeAlias = tuple[int, int, int]
Context: TypeAlias = tuple[int, int, int, int]
Output: TypeAlias = tuple[
    View | None, View | None, int, int, int, Scales | None, Scales | None, bool, float, bool
]
Source: TypeAlias = tuple[Any, ...]

E4M3 = torch.float8_e4m3fn
E5M2 = torch.float8_e5m2
FP8 = (E4M3, E5M2)
HIGH_PRECISION = (torch.float32, torch.float16, torch.bfloat16)

# The values of the enumerations in include/fuse8/.
DTYPES = {torch.float32: 0, torch.float16: 1, torch.bfloat16: 2, E4M3: 3, E5M2: 4, torch.uint8: 5}
PER_TENSOR, CURRENT, FROM_AMAX, BLOCK_1D, BLOCK_2D, MXFP8, MXFP8_2D = range(7)
VALUES, ACTIVATED, ACTIVATION_GRAD, GATED, GATED_GRAD, NORMALIZED = range(6)
NORMS = {"layer": 0, "rms": 1}
AMAX_CHOICES = {"max": 0, "most_recent": 1}
PLAIN_ACTIVATIONS = {"gelu": 0, "qgelu": 1, "silu": 2, "relu": 3, "srelu": 4, "sigmoid": 5}
GATED_ACTIVATIONS = {"geglu": 0, "qgeglu": 1, "swiglu": 2, "reglu": 3, "sreglu": 4, "glu": 5}
ACTIVATIONS = PLAIN_ACTIVATIONS | GATED_ACTIVATIONS

_SIZES = {code: dtype.itemsize for dtype, code in DTYPES.items()}


def round_up(n: int, multiple: int) -> int:
    return (n + multiple - 1) // multiple * multiple


def extents(x: Tensor) -> tuple[int, int]:
    """Rows and columns, with all but the last dimension flattened."""
    *leading, cols = x.shape
    return math.prod(leading), cols


def readable(x: Tensor) -> Tensor:
    """`x` in a layout that `view` can describe. It is copied only if its rows are not evenly spaced runs."""
    if x.is_contiguous():
        return x
    rows, cols = extents(x)
    x = x.reshape(rows, cols)
    row_stride, col_stride = x.stride()
    if row_stride == 0:
        return x[:1].contiguous().expand(rows, cols)
    return x if col_stride == 1 and row_stride >= cols else x.contiguous()


def view(x: Tensor) -> View:
    """`x` is contiguous, or a matrix with contiguous rows."""
    cols = x.shape[-1]
    rows = x.numel() // cols if cols else extents(x)[0]
    return x.data_ptr(), DTYPES[x.dtype], rows, cols, cols if x.is_contiguous() else x.stride(0)


def dense(x: Tensor) -> Matrix:
    """That of a contiguous tensor like `x`."""
    rows, cols = extents(x)
    return DTYPES[x.dtype], rows, cols, cols


def viewed(x: Tensor, matrix: Matrix) -> tuple[Tensor, View]:
    """`readable(x)` and its view, given `dense(x)`."""
    if x.is_contiguous():
        return x, (x.data_ptr(), *matrix)
    x = readable(x)
    return x, view(x)


def allocator(
    shape: Sequence[int], dtype: torch.dtype, device: torch.device, strides: Sequence[int] | None = None
) -> Callable[[], Tensor]:
    """Makes empty tensors, which are contiguous unless `strides` is given."""
    if strides is None:
        strides, step = (), 1
        for extent in reversed(shape):
            strides, step = (step, *strides), step * (extent or 1)
    return functools.partial(torch.empty_strided, tuple(shape), strides, dtype=dtype, device=device)


def vector(x: Tensor | None) -> View | None:
    """A contiguous tensor as one row."""
    if x is None:
        return None
    count = x.numel()
    return x.data_ptr(), DTYPES[x.dtype], 1, count, count


def rows_of(matrix: View, first: int, count: int) -> View:
    address, dtype, _, cols, stride = matrix
    return address and address + first * stride * _SIZES[dtype], dtype, count, cols, stride


def columns_of(matrix: View, first: int, count: int) -> View:
    address, dtype, rows, _, stride = matrix
    return address and address + first * _SIZES[dtype], dtype, rows, count, stride


def halves(matrix: View) -> tuple[View, View]:
    half = matrix[3] // 2
    return columns_of(matrix, 0, half), columns_of(matrix, half, half)


def unscaled(matrix: View | None) -> Output:
    return matrix, None, PER_TENSOR, 0, 0, None, None, False, 0.0, False


def activation_source(name: str, x: View, grad: View | None = None) -> Source:
    """An activation of `x`, or its gradient. A gated one takes the two halves of each row."""
    code = ACTIVATIONS[name]
    if name in GATED_ACTIVATIONS:
        return (GATED, code, *halves(x)) if grad is None else (GATED_GRAD, code, grad, *halves(x))
    return (ACTIVATED, code, x) if grad is None else (ACTIVATION_GRAD, code, grad, x)


def context(device: torch.device, workspace: int = 0, size: int = 0) -> Context:
    """The device's current stream."""
    index = device.index
    if index is None or device.type == "cpu":
        return -1, 0, workspace, size
    return index, torch._C._cuda_getCurrentRawStream(index), workspace, size


def with_workspace(call: Context, device: torch.device, size: int) -> tuple[Context, Tensor]:
    """The caching allocator knows streams and graph capture, so each call takes its own workspace."""
    workspace = torch.empty(size, dtype=torch.uint8, device=device)
    return (call[0], call[1], workspace.data_ptr(), size), workspace


def capturing(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.is_current_stream_capturing()
