"""The operations for which Liger-Kernel 0.8 has a kernel, called without autograd."""

import torch
from liger_kernel.ops import fused_add_rms_norm, geglu, layer_norm, rms_norm, swiglu, utils
from torch import Tensor

from cases import Case
from operands import EPSILON, Tensors

# Liger's name for computing in FP32 and rounding once, as fuse8 does.
CASTING = "gemma"


def compute(case: Case, inputs: Tensors) -> tuple[Tensor, Tensors]:
    """Returns the matrix, and the statistics or weight gradients beside it."""
    operations = {"norm_forward": _norm_forward, "norm_backward": _norm_backward, "gated_grad": _gated_grad}
    return operations[case.op](case, inputs)


def _norm_forward(case: Case, inputs: Tensors) -> tuple[Tensor, Tensors]:
    x, gamma = inputs["x"], inputs["gamma"]
    if case.rms:
        y, _, rsigma, *_ = rms_norm.rms_norm_forward(x, gamma, EPSILON, 0.0, CASTING, row_mode=None)
        return y, {"rsigma": rsigma}
    y, _, mu, rsigma, *_ = layer_norm.layer_norm_forward(x, gamma, inputs["beta"], EPSILON)
    return y, {"mu": mu, "rsigma": rsigma}


def _norm_backward(case: Case, inputs: Tensors) -> tuple[Tensor, Tensors]:
    x, grad, gamma, rsigma = inputs["x"], inputs["grad"], inputs["gamma"], inputs["rsigma"]
    if case.rms:
        block_size, warps = utils.calculate_settings(x.shape[1])
        mode = fused_add_rms_norm._str_to_casting_mode[CASTING]
        dx, _, dgamma = fused_add_rms_norm.fused_add_rms_norm_backward(
            grad, inputs["add"], x, gamma, rsigma, 0.0, mode, block_size, warps, num_stages=2, in_place=False
        )
        return dx, {"dgamma": dgamma}
    dx, dgamma, dbeta = layer_norm.layer_norm_backward(grad, x, gamma, inputs["beta"], inputs["mu"], rsigma)
    return (dx.add_(inputs["add"]) if case.add else dx), {"dgamma": dgamma, "dbeta": dbeta}


def _gated_grad(case: Case, inputs: Tensors) -> tuple[Tensor, Tensors]:
    if case.silu:
        return swiglu.swiglu_fused_gate_up_backward(inputs["x"], inputs["grad"]), {}
    # The GeGLU kernel takes two contiguous halves and overwrites them.
    a, b = (half.clone(memory_format=torch.contiguous_format) for half in inputs["x"].chunk(2, 1))
    return torch.cat(geglu.geglu_backward(a, b, inputs["grad"]), 1), {}
