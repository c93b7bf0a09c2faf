"""The kernels' operations in PyTorch, and the casts, transposes and sums that complete every peer's call."""

import math
from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn import functional

from bench.kernel_inputs import BLOCK, DTYPES, EPSILON, Tensors, row_statistics
from bench.kernels import Case

aten = torch.ops.aten


def compute(case: Case, inputs: Tensors) -> tuple[Tensor, Tensors]:
    """Returns the matrix, and the statistics or weight gradients beside it."""
    x = inputs["x"]
    if case.op in ("norm_forward", "norm_backward"):
        y, vectors = (_rms_norm if case.rms else _layer_norm)(case.op == "norm_forward", inputs)
        return (y.add_(inputs["add"]) if case.add else y), vectors
    if case.op == "activation_grad":
        return _activation_grad(case, inputs["grad"], x), {}
    if case.op == "gated_grad":
        a, b = x.chunk(2, 1)
        activated = functional.silu(a) if case.silu else functional.gelu(a, approximate="tanh")
        return torch.cat([_activation_grad(case, inputs["grad"] * b, a), inputs["grad"] * activated], 1), {}
    return x, {}


def run(case: Case, inputs: Tensors, operation: Callable[..., tuple[Tensor, Tensors]] = compute) -> Tensors:
    dtype, fp8 = DTYPES[case.input], DTYPES[case.output]
    if case.op == "transpose":
        outputs = {"columnwise": inputs["x"].t().contiguous()}
        if case.dbias:  # Eager PyTorch cannot sum FP8.
            outputs["dbias"] = (inputs["x"].to(dtype).sum(0, dtype=torch.float32) * inputs["scale"]).to(dtype)
        return outputs
    y, outputs = operation(case, inputs)
    if case.dbias:
        outputs["dbias"] = y.sum(0)
    if not case.fp8:
        return {"rowwise": y, **outputs}
    if case.block:
        return {**_cast_per_block(y, fp8), **outputs}
    return {**_cast_per_tensor(y, inputs["scale"], fp8, case.columnwise), **outputs}


def _activation_grad(case: Case, grad: Tensor, x: Tensor) -> Tensor:
    return aten.silu_backward(grad, x) if case.silu else aten.gelu_backward(grad, x, approximate="tanh")


def _layer_norm(forward: bool, inputs: Tensors) -> tuple[Tensor, Tensors]:
    x, gamma, beta = inputs["x"], inputs["gamma"], inputs["beta"]
    if not x.is_cuda:  # There the statistics are FP32 only if the weights are.
        gamma, beta = gamma.float(), beta.float()
    if forward:
        y, mu, rsigma = aten.native_layer_norm(x, [x.shape[1]], gamma, beta, EPSILON)
        return y, {"mu": mu, "rsigma": rsigma}
    dx, dgamma, dbeta = aten.native_layer_norm_backward(
        inputs["grad"], x, [x.shape[1]], inputs["mu"], inputs["rsigma"], gamma, beta, [True, True, True]
    )
    return dx, {"dgamma": dgamma.to(x.dtype), "dbeta": dbeta.to(x.dtype)}


def _rms_norm(forward: bool, inputs: Tensors) -> tuple[Tensor, Tensors]:
    x, gamma = inputs["x"], inputs["gamma"]
    # The fused kernels are for CUDA alone, and the compiler makes its own from the formulas.
    fused = x.is_cuda and not torch.compiler.is_compiling()
    if forward and fused:
        y, rsigma = aten._fused_rms_norm(x, [x.shape[1]], gamma, EPSILON)
        return y, {"rsigma": rsigma}
    if forward:
        statistics = row_statistics(x.float(), rms=True)
        return (x * statistics["rsigma"] * gamma).to(x.dtype), statistics
    grad, rsigma = inputs["grad"], inputs["rsigma"]
    if fused:
        dx, dgamma = aten._fused_rms_norm_backward(grad, x, [x.shape[1]], rsigma, gamma, [True, True])
        return dx, {"dgamma": dgamma}
    normalized, weighted = x * rsigma, grad.float() * gamma
    dx = (weighted - normalized * (weighted * normalized).mean(1, keepdim=True)) * rsigma
    return dx.to(x.dtype), {"dgamma": (grad * normalized).sum(0).to(x.dtype)}


def _cast_per_tensor(y: Tensor, scale: Tensor, fp8: torch.dtype, columnwise: bool) -> Tensors:
    largest = torch.finfo(fp8).max
    rowwise = (y * scale).clamp_(-largest, largest).to(fp8)  # PyTorch's cast does not saturate.
    if y.is_cuda:  # One pass, where abs().max() takes two. On the CPU the norm is not vectorized.
        amax = torch.linalg.vector_norm(y, math.inf, dtype=torch.float32)
    else:
        low, high = torch.aminmax(y)
        amax = torch.maximum(-low, high).float()
    outputs = {"rowwise": rowwise, "amax": amax, "scale_inv": scale.reciprocal()}
    if columnwise:
        outputs["columnwise"] = rowwise.t().contiguous()
    return outputs


def _cast_per_block(y: Tensor, fp8: torch.dtype) -> Tensors:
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


def _cast_blocks(blocks: Tensor, dim: int, fp8: torch.dtype) -> tuple[Tensor, Tensor]:
    amax = torch.linalg.vector_norm(blocks, math.inf, dim, keepdim=True, dtype=torch.float32)
    quotient = torch.finfo(fp8).max / amax.clamp(min=1e-30)
    scale = (quotient.view(torch.int32) & 0x7F800000).view(torch.float32)
    # A power of two is exact in BF16 and was rounded down, so this needs neither FP32 nor a clamp.
    factor = scale.to(blocks.dtype) if blocks.dtype == torch.bfloat16 else scale
    return (blocks * factor).to(fp8), scale.reciprocal().squeeze(dim)
