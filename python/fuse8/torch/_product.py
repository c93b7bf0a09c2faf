"""The matrix product of two FP8 operands: cuBLASLt's through PyTorch, or an emulation."""

import functools

import torch
from torch import Tensor
from torch.nn import functional

from fuse8 import _core
from fuse8.torch import _native as native
from fuse8.torch._native import BLOCK_2D, MXFP8, PER_TENSOR
from fuse8.torch._operands import Operand, scales_of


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


def _decoded(operand: Operand) -> Tensor:
    data, _, layout = operand
    values = torch.empty_like(data, dtype=torch.float32)
    stored = (native.view(data), None, layout, 0, 0, scales_of(operand), None, False, 0.0, layout == MXFP8)
    _core.dequantize(stored, native.view(values), native.context(data.device))
    return values


def _emulated(a: Operand, b: Operand, bias: Tensor | None, dtype: torch.dtype) -> Tensor:
    with torch.autocast(a.data.device.type, enabled=False):
        return functional.linear(_decoded(a), _decoded(b), None if bias is None else bias.float()).to(dtype)


def _scaled(a: Operand, b: Operand, bias: Tensor | None, dtype: torch.dtype, fast: bool) -> Tensor:
    if a.layout == PER_TENSOR:
        return torch._scaled_mm(a.data, b.data.t(), a.scale_inv, b.scale_inv, bias, None, dtype, fast)
    if a.layout == MXFP8:
        scale_a, scale_b = (x.scale_inv.view(torch.float8_e8m0fnu) for x in (a, b))
        return torch._scaled_mm(a.data, b.data.t(), scale_a, scale_b, bias, None, dtype, False)
    kinds = functional.ScalingType
    kind_b = kinds.BlockWise128x128 if b.layout == BLOCK_2D else kinds.BlockWise1x128
    return functional.scaled_mm(
        a.data,
        b.data.t(),
        a.scale_inv.t(),
        kinds.BlockWise1x128,
        b.scale_inv.t(),
        kind_b,
        bias=bias,
        output_dtype=dtype,
    )


def product(
    a: Operand, b: Operand, dtype: torch.dtype, emulated: bool, bias: Tensor | None = None, fast: bool = False
) -> Tensor:
    """`a @ b.T + bias`, padding included."""
    cols = b.data.shape[0]
    if bias is not None:
        if bias.dtype != dtype:
            bias = bias.to(dtype)
        if bias.shape[0] != cols:
            bias = functional.pad(bias, (0, cols - bias.shape[0]))
        elif bias.data_ptr() % 16 or not bias.is_contiguous():
            bias = bias.clone(memory_format=torch.contiguous_format)
    if emulated or not a.data.numel() or not cols:
        return _emulated(a, b, bias, dtype)
    if bias is not None and dtype == torch.float32:
        # PyTorch takes a bias only with a 16-bit output.
        return _scaled(a, b, None, dtype, fast).add_(bias)
    return _scaled(a, b, bias, dtype, fast)


def trimmed(matrix: Tensor, shape: tuple[int, ...]) -> Tensor:
    """A product without its padding, in its final shape. It is not a view, so it can be changed in place."""
    if matrix.shape == shape:
        return matrix
    if matrix.shape[1] != shape[-1]:
        matrix = matrix[:, : shape[-1]].clone(memory_format=torch.contiguous_format)
    # Shrinking keeps the memory and drops the last rows.
    return matrix.resize_(shape)
