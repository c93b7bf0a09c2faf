"""FP8 casts in PyTorch, with which every peer completes a case."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from operands import BLOCK, Tensors


def per_tensor(y: Tensor, scale: Tensor, fp8: torch.dtype, columnwise: bool) -> Tensors:
    largest = torch.finfo(fp8).max
    # PyTorch's cast does not saturate.
    rowwise = (y * scale).clamp_(-largest, largest).to(fp8)
    outputs = {"rowwise": rowwise, "amax": _amax(y), "scale_inv": scale.reciprocal()}
    if columnwise:
        outputs["columnwise"] = rowwise.t().contiguous()
    return outputs


def per_block(y: Tensor, fp8: torch.dtype) -> Tensors:
    """The scales have the layout that a GEMM takes: [blocks, rows of the FP8 matrix]."""
    rows, cols = y.shape
    if rows % BLOCK or cols % BLOCK:
        y = functional.pad(y, (0, -cols % BLOCK, 0, -rows % BLOCK))
    across, across_inv = _cast_blocks(y.view(y.shape[0], -1, BLOCK), 2, fp8)
    down, down_inv = _cast_blocks(y.view(-1, BLOCK, y.shape[1]), 1, fp8)
    return {
        "rowwise": across.view(y.shape)[:rows, :cols].contiguous(),
        "rowwise_scale_inv": across_inv[:rows].t().contiguous(),
        "columnwise": down.view(y.shape)[:rows, :cols].t().contiguous(),
        "columnwise_scale_inv": down_inv[:, :cols].contiguous(),
    }


def _amax(y: Tensor) -> Tensor:
    """One pass, where abs().max() takes two."""
    if y.is_cuda:
        return torch.linalg.vector_norm(y, math.inf, dtype=torch.float32)
    # On the CPU the norm is not vectorized.
    low, high = torch.aminmax(y)
    return torch.maximum(-low, high).float()


def _cast_blocks(blocks: Tensor, dim: int, fp8: torch.dtype) -> tuple[Tensor, Tensor]:
    amax = torch.linalg.vector_norm(blocks, math.inf, dim, keepdim=True, dtype=torch.float32)
    quotient = torch.finfo(fp8).max / amax.clamp(min=1e-30)
    scale = (quotient.view(torch.int32) & 0x7F800000).view(torch.float32)
    # A power of two is exact in BF16 and was rounded down, so this needs neither FP32 nor a clamp.
    factor = scale.to(blocks.dtype) if blocks.dtype == torch.bfloat16 else scale
    return (blocks * factor).to(fp8), scale.reciprocal().squeeze(dim)
