"""Each operation up to its cast, in PyTorch: run as it is, or under torch.compile."""

import torch
from torch import Tensor
from torch.nn import functional

from cases import Case
from operands import EPSILON, Tensors, row_statistics

aten = torch.ops.aten


def compute(case: Case, inputs: Tensors) -> tuple[Tensor, Tensors]:
    """Returns the matrix, and the statistics or weight gradients beside it."""
    x = inputs["x"]
    if case.op == "norm_forward":
        return _rms_forward(inputs) if case.rms else _layer_forward(inputs)
    if case.op == "norm_backward":
        dx, sums = _rms_backward(inputs) if case.rms else _layer_backward(inputs)
        return (dx.add_(inputs["add"]) if case.add else dx), sums
    if case.op == "activation_grad":
        return _activation_grad(case, inputs["grad"], x), {}
    if case.op == "gated_grad":
        a, b = x.chunk(2, 1)
        grad = inputs["grad"]
        activated = functional.silu(a) if case.silu else functional.gelu(a, approximate="tanh")
        return torch.cat([_activation_grad(case, grad * b, a), grad * activated], 1), {}
    return x, {}


def _activation_grad(case: Case, grad: Tensor, x: Tensor) -> Tensor:
    return aten.silu_backward(grad, x) if case.silu else aten.gelu_backward(grad, x, approximate="tanh")


def _weights(inputs: Tensors) -> tuple[Tensor, Tensor]:
    gamma, beta = inputs["gamma"], inputs["beta"]
    # On the CPU the statistics are FP32 only if the weights are.
    return (gamma, beta) if gamma.is_cuda else (gamma.float(), beta.float())


def _layer_forward(inputs: Tensors) -> tuple[Tensor, Tensors]:
    x = inputs["x"]
    gamma, beta = _weights(inputs)
    y, mu, rsigma = aten.native_layer_norm(x, [x.shape[1]], gamma, beta, EPSILON)
    return y, {"mu": mu, "rsigma": rsigma}


def _layer_backward(inputs: Tensors) -> tuple[Tensor, Tensors]:
    x = inputs["x"]
    gamma, beta = _weights(inputs)
    dx, dgamma, dbeta = aten.native_layer_norm_backward(
        inputs["grad"], x, [x.shape[1]], inputs["mu"], inputs["rsigma"], gamma, beta, [True, True, True]
    )
    return dx, {"dgamma": dgamma.to(x.dtype), "dbeta": dbeta.to(x.dtype)}


def _has_fused_rms(x: Tensor) -> bool:
    """The kernels are for CUDA alone, and the compiler makes its own from the formulas."""
    return bool(x.is_cuda and not torch.compiler.is_compiling())


def _rms_forward(inputs: Tensors) -> tuple[Tensor, Tensors]:
    x, gamma = inputs["x"], inputs["gamma"]
    if _has_fused_rms(x):
        y, rsigma = aten._fused_rms_norm(x, [x.shape[1]], gamma, EPSILON)
        return y, {"rsigma": rsigma}
    statistics = row_statistics(x.float(), rms=True)
    return (x * statistics["rsigma"] * gamma).to(x.dtype), statistics


def _rms_backward(inputs: Tensors) -> tuple[Tensor, Tensors]:
    x, grad, gamma, rsigma = inputs["x"], inputs["grad"], inputs["gamma"], inputs["rsigma"]
    if _has_fused_rms(x):
        dx, dgamma = aten._fused_rms_norm_backward(grad, x, [x.shape[1]], rsigma, gamma, [True, True])
        return dx, {"dgamma": dgamma}
    normalized, weighted = x * rsigma, grad.float() * gamma
    dx = (weighted - normalized * (weighted * normalized).mean(1, keepdim=True)) * rsigma
    return dx.to(x.dtype), {"dgamma": (grad * normalized).sum(0).to(x.dtype)}
