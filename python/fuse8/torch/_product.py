"""The matrix product of two FP8 operands: cuBLASLt's through PyTorch, or an emulation."""

import functools

import torch
from torch import Tensor
from torch.nn import functional

from fuse8 import _core
from fuse8.torch import _native as native
from fuse8.torch._native import BLOCK_2D, MXFP8, PER_TENSOR
from fuse8.torch._operands import Operand


def _missing(scaling: str, capability: tuple[int, int]) -> str | None:
    if scaling == "mxfp8":
        return None if capability >= (10, 0) else "compute capability 10.0 or more"
    if scaling != "block":
        return None if capability >= (8, 9) else "compute capability 8.9 or more"
    if capability[0] != 9:
        return "compute capability 9.0"
    if not hasattr(functional, "scaled_mm"):
        return f"torch.nn.functional.scaled_mm, which PyTorch {torch.__version__} lacks"
    if tuple(map(int, str(torch.version.cuda).split(".")[:2])) < (12, 9):
        return f"a PyTorch built for CUDA 12.9 or later, not {torch.version.cuda}"
    return None


@functools.cache
def is_emulated(operation: str, scaling: str, emulate: bool, device: torch.device) -> bool:
    """Raises if the device has no product for the recipe, and the recipe does not ask for emulation."""
    if emulate or device.type != "cuda":
        return True
    major, minor = torch.cuda.get_device_capability(device)
    need = _missing(scaling, (major, minor))
    if need is not None:
        raise NotImplementedError(
            f"{operation}: {device}, with compute capability {major}.{minor}, has no matrix product for the "
            f"{scaling!r} recipe, which needs {need}; choose another recipe, or give this one's dataclass "
            "emulate=True"
        )
    return False


def _decoded(data: Tensor, scale_inv: Tensor, layout: int) -> Tensor:
    values = torch.empty(data.shape, dtype=torch.float32, device=data.device)
    rows, cols = scale_inv.shape or (1, 1)
    scales = (scale_inv.data_ptr(), rows, cols)
    stored = (native.view(data), None, layout, 0, 0, scales, None, False, 0.0, layout == MXFP8)
    _core.dequantize(stored, native.view(values), native.context(data.device))
    return values


def _emulated(a: Operand, b: Operand, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    x, weight = _decoded(*a), _decoded(b[0].t(), b[1], b[2])
    with torch.autocast(x.device.type, enabled=False):
        return functional.linear(x, weight, None if bias is None else bias.float()).to(dtype)


def _block_scaled(a: Operand, b: Operand, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    (data_a, scale_a, _), (data_b, scale_b, layout) = a, b
    if layout == MXFP8:
        scale_a, scale_b = scale_a.view(torch.float8_e8m0fnu), scale_b.view(torch.float8_e8m0fnu)
        return torch._scaled_mm(data_a, data_b, scale_a, scale_b, bias, None, dtype, False)
    kinds = functional.ScalingType
    kind_b = kinds.BlockWise128x128 if layout == BLOCK_2D else kinds.BlockWise1x128
    return functional.scaled_mm(
        data_a, data_b, scale_a.t(), kinds.BlockWise1x128, scale_b.t(), kind_b, bias=bias, output_dtype=dtype
    )


def product(
    a: Operand, b: Operand, dtype: torch.dtype, emulated: bool, bias: Tensor | None = None, fast: bool = False
) -> Tensor:
    """`a @ b.T + bias`, padding included. `b` comes transposed. An empty product must be `emulated`."""
    if bias is not None:
        cols = b[0].shape[1]
        if bias.dtype != dtype:
            bias = bias.to(dtype)
        if bias.shape[0] != cols:
            bias = functional.pad(bias, (0, cols - bias.shape[0]))
        elif bias.data_ptr() % 16 or not bias.is_contiguous():
            bias = bias.clone(memory_format=torch.contiguous_format)
        if dtype == torch.float32 and not emulated:
            # PyTorch takes a bias only with a 16-bit output.
            return product(a, b, dtype, False, None, fast).add_(bias)
    if emulated:
        return _emulated(a, b, bias, dtype)
    if a[2] == PER_TENSOR:
        return torch._scaled_mm(a[0], b[0], a[1], b[1], bias, None, dtype, fast)
    return _block_scaled(a, b, bias, dtype)


def trimmed(matrix: Tensor, shape: tuple[int, ...]) -> Tensor:
    """A product without its padding, in its final shape. It is not a view, so it can be changed in place."""
    if matrix.shape == shape:
        return matrix
    if matrix.shape[1] != shape[-1]:
        matrix = matrix[:, : shape[-1]].clone(memory_format=torch.contiguous_format)
    # Shrinking keeps the memory and drops the last rows.
    return matrix.resize_(shape)
