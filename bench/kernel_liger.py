"""The operations for which Liger-Kernel 0.8 has a kernel, called without autograd."""

import torch
from liger_kernel.ops import fused_add_rms_norm, geglu, layer_norm, rms_norm, swiglu, utils
from torch import Tensor

from bench.kernel_inputs import EPSILON, Tensors
from bench.kernels import Case

CASTING = "gemma"  # Liger's name for computing in FP32 and rounding once, as fuse8 does.


def compute(case: Case, inputs: Tensors) -> tuple[Tensor, Tensors]:
    """Returns the matrix, and the statistics or weight gradients beside it."""
    x = inputs["x"]
    grad, gamma, beta, mu, rsigma = map(inputs.get, ("grad", "gamma", "beta", "mu", "rsigma"))
    if case.op == "norm_forward" and case.rms:
        y, _, rsigma, *_ = rms_norm.rms_norm_forward(x, gamma, EPSILON, 0.0, CASTING, row_mode=None)
        return y, {"rsigma": rsigma}
    if case.op == "norm_forward":
        y, _, mu, rsigma, *_ = layer_norm.layer_norm_forward(x, gamma, beta, EPSILON)
        return y, {"mu": mu, "rsigma": rsigma}
    if case.op == "norm_backward" and case.rms:
        block_size, warps = utils.calculate_settings(x.shape[1])
        mode = fused_add_rms_norm._str_to_casting_mode[CASTING]
        dx, _, dgamma = fused_add_rms_norm.fused_add_rms_norm_backward(
            grad, inputs["add"], x, gamma, rsigma, 0.0, mode, block_size, warps, num_stages=2, in_place=False
        )
        return dx, {"dgamma": dgamma}
    if case.op == "norm_backward":
        dx, dgamma, dbeta = layer_norm.layer_norm_backward(grad, x, gamma, beta, mu, rsigma)
        return (dx.add_(inputs["add"]) if case.add else dx), {"dgamma": dgamma, "dbeta": dbeta}
    if case.silu:
        return swiglu.swiglu_fused_gate_up_backward(x, grad), {}
    # The GeGLU kernel takes two contiguous halves and overwrites them.
    a, b = (half.clone(memory_format=torch.contiguous_format) for half in x.chunk(2, 1))
    return torch.cat(geglu.geglu_backward(a, b, grad), 1), {}
