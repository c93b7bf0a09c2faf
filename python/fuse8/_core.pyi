"""The C++ API on PyTorch's tensors, which it reads by their attributes. Enumerations go by their values.

`ArgumentError` arrives as `ValueError`, `UnsupportedError` as `NotImplementedError` and `DeviceError` as
`RuntimeError`. Every call runs on its first tensor's device, in the current stream.
"""

from collections.abc import Callable, Sequence
from types import TracebackType
from typing import Any, TypeAlias

import torch
from torch import Tensor

from fuse8.torch import Cast, Quantized, Recipe

_Optional: TypeAlias = Tensor | None
_Values: TypeAlias = Tensor | Quantized
# The fields of `fuse8::LinearState`: two addresses, of which 0 is null, and the weight cache.
LinearState: TypeAlias = tuple[int, int, Tensor | None]
_Switches: TypeAlias = Sequence[Callable[[], object]]

version: str

def can_run_on(device: int) -> bool: ...
def bind(
    dtypes: tuple[torch.dtype, ...],  # In the order of `fuse8::DType`.
    readable: Callable[[Tensor, int, int], Tensor],  # As a matrix of those extents whose rows are runs.
    new_bytes: Callable[[Tensor, int], Tensor],
    current_stream: Callable[[int], int],
) -> None: ...
def spare_floats(device: int) -> tuple[int, int]:
    """The address and the number of floats that are static memory of a device. The CPU is -1."""

class ChainTensor:
    name: str
    rows: int
    cols: int
    has_grad: bool
    read_by_backward: bool
    step: int

class Chain:
    def __init__(
        self,
        name: str,
        width: int,
        steps: Sequence[Sequence[Any]],
        recipe: Recipe,
        dtype: torch.dtype,
        input_dtype: torch.dtype,
        frozen: Sequence[int],
    ) -> None: ...
    def inputs(self) -> list[ChainTensor]: ...
    def outputs(self) -> list[ChainTensor]: ...
    def saved_size(self, tokens: int) -> int: ...
    def weight_cache_size(self, linear: int) -> int: ...
    def forward(
        self,
        inputs: Sequence[Tensor],
        outputs: Sequence[Tensor],
        saved: Tensor,
        states: Sequence[LinearState],
    ) -> None: ...
    def backward(
        self,
        inputs: Sequence[_Optional],
        outputs: Sequence[_Optional],
        saved: Tensor,
        states: Sequence[LinearState],
        output_grads: Sequence[Tensor],
        input_grads: Sequence[_Optional],
    ) -> None: ...

class Scope:
    """`prepare` gives the calls that switch on, those that switch off, and one to learn if all went well."""

    _prepare: Callable[[], tuple[_Switches, _Switches, Callable[[bool], None]]]
    def __init__(
        self, prepare: Callable[[], tuple[_Switches, _Switches, Callable[[bool], None]]]
    ) -> None: ...
    def __enter__(self) -> None: ...
    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None: ...

def quantize(
    x: Tensor,
    activation: int | None,
    b: _Optional,
    grad: _Optional,
    out: _Values,
    cast: Cast | None,
    dbias: _Optional,
) -> None: ...
def quantize_many(xs: Sequence[Tensor], outs: Sequence[_Values], casts: Sequence[Cast]) -> None: ...
def dequantize(stored: Quantized, out: Tensor) -> None: ...
def norm_forward(
    x: Tensor,
    gamma: Tensor,
    beta: _Optional,
    out: _Values,
    cast: Cast | None,
    mu: _Optional,
    rsigma: Tensor,
    residual: _Optional,
    sum: _Optional,
    eps: float,
    zero_centered: bool,
) -> None: ...
def norm_backward(
    dz: Tensor,
    x: Tensor,
    mu: _Optional,
    rsigma: Tensor,
    gamma: Tensor,
    add: _Optional,
    dx: Tensor,
    dgamma: Tensor,
    dbeta: _Optional,
    zero_centered: bool,
) -> None: ...
def transpose(x: Tensor, out: Tensor, scale_inv: _Optional, dbias: _Optional) -> None: ...
def swap_first_dims(x: Tensor, first: int, second: int, out: Tensor) -> None: ...
def compute_amax(x: Tensor, amax: Tensor) -> None: ...
def compute_scale(
    amax: Tensor, scale: Tensor, fp8: torch.dtype, power_of_two: bool, floor: float
) -> None: ...
def update_delayed_scales(
    history: Tensor,
    scale: Tensor,
    new_history: Tensor,
    new_scale: Tensor,
    fp8: torch.dtype,
    choice: int,
    margin: float,
) -> None: ...
