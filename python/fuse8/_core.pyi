"""The C++ API on plain integers. Enumerations go by their values in include/fuse8/; address 0 is null.

`ArgumentError` arrives as `ValueError`, `UnsupportedError` as `NotImplementedError` and `DeviceError` as
`RuntimeError`.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

# Address, dtype, rows, columns, row stride in elements.
View: TypeAlias = tuple[int, int, int, int, int] | None
# Address, rows, columns.
Scales: TypeAlias = tuple[int, int, int] | None
# Device (-1 for the CPU), stream, workspace address, workspace bytes.
Context: TypeAlias = tuple[int, int, int, int]
# The fields of `fuse8::Output` in order, with the rule as power_of_two and amax_epsilon.
Output: TypeAlias = tuple[View, View, int, int, int, Scales, Scales, bool, float, bool]
# The index of an alternative of `fuse8::Source`, and then its fields in order.
Source: TypeAlias = tuple[Any, ...]
# Kind, epsilon, gamma mode.
NormOptions: TypeAlias = tuple[int, float, int]

version: str

def compiled_architectures() -> str: ...
def can_run_on(device: int) -> bool: ...
def scale_shape(scaling: int, direction: int, rows: int, cols: int) -> tuple[int, int]: ...

# These depend on no device and no dtype.
def dbias_workspace_size(rows: int, cols: int) -> int: ...
def norm_forward_workspace_size(rows: int, cols: int) -> int: ...
def norm_backward_workspace_size(rows: int, cols: int) -> int: ...
def quantize(source: Source, out: Output, dbias: View, context: Context) -> None: ...
def quantize_many(inputs: Sequence[View], outputs: Sequence[Output], context: Context) -> None: ...
def dequantize(stored: Output, out: View, context: Context) -> None: ...
def norm_forward(
    x: View,
    gamma: View,
    beta: View,
    z: Output,
    mu: View,
    rsigma: View,
    residual: View,
    sum: View,
    options: NormOptions,
    context: Context,
) -> None: ...
def norm_backward(
    dz: View,
    x: View,
    mu: View,
    rsigma: View,
    gamma: View,
    add: View,
    dx: View,
    dgamma: View,
    dbeta: View,
    options: NormOptions,
    context: Context,
) -> None: ...
def transpose(x: View, out: View, context: Context) -> None: ...
def transpose_dbias(x: View, scale_inv: int, out: View, dbias: View, context: Context) -> None: ...
def swap_first_dims(x: View, first: int, second: int, out: View, context: Context) -> None: ...
def compute_amax(source: Source, amax: int, context: Context) -> None: ...
def compute_scale(
    amax: View, scale: View, fp8: int, power_of_two: bool, amax_epsilon: float, context: Context
) -> None: ...
def update_delayed_scales(
    history: View,
    scale: View,
    new_history: View,
    new_scale: View,
    fp8: int,
    choice: int,
    margin: float,
    context: Context,
) -> None: ...
