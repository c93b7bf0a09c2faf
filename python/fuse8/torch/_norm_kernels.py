"""The norms' calls as the layers make them, on arguments that are already checked.

`stats` is one FP32 tensor with a row for rsigma and, for LayerNorm, a second one for the mean.
"""

import torch
from torch import Tensor

from fuse8 import _core
from fuse8.torch import _native as native
from fuse8.torch._native import Context, View, vector, with_workspace


def empty_stats(norm: str, rows: int, device: torch.device) -> Tensor:
    return torch.empty(2 if norm == "layer" else 1, rows, dtype=torch.float32, device=device)


def _mu_and_rsigma(stats: Tensor) -> tuple[View | None, View]:
    count, rows = stats.shape
    address = stats.data_ptr()
    return (address + 4 * rows, 0, 1, rows, rows) if count == 2 else None, (address, 0, 1, rows, rows)


def forward(
    norm: str, eps: float, x: View, gamma: Tensor, beta: Tensor | None, out: native.Output, call: Context
) -> Tensor:
    """Returns the statistics."""
    rows, cols, device = x[2], x[3], gamma.device
    gamma, beta = gamma.contiguous(), None if beta is None else beta.contiguous()
    stats = empty_stats(norm, rows, device)
    mu, rsigma = _mu_and_rsigma(stats)
    call, _workspace = with_workspace(call, device, _core.norm_forward_workspace_size(rows, cols))
    options = (native.NORMS[norm], eps, 0)
    _core.norm_forward(x, vector(gamma), vector(beta), out, mu, rsigma, None, None, options, call)
    return stats


def recomputed(x: View, gamma: Tensor, beta: Tensor | None, stats: Tensor) -> native.Source:
    """The norm's output as a source. The tensors must be contiguous."""
    return native.NORMALIZED, x, vector(gamma), vector(beta), *_mu_and_rsigma(stats), 0


def backward(
    dz: View,
    x: View,
    dx: Tensor,
    gamma: Tensor,
    stats: Tensor,
    for_gamma: bool,
    for_beta: bool,
    call: Context,
) -> tuple[Tensor | None, Tensor | None]:
    """Fills `dx`, which is contiguous, and returns the gradients of gamma and beta."""
    _, dtype, rows, cols, _ = x
    gamma = gamma.contiguous()
    dgamma = torch.empty_like(gamma) if for_gamma else None
    dbeta = torch.empty_like(gamma) if for_beta else None
    mu, rsigma = _mu_and_rsigma(stats)
    call, _workspace = with_workspace(call, gamma.device, _core.norm_backward_workspace_size(rows, cols))
    out = (dx.data_ptr(), dtype, rows, cols, cols)
    options = (native.NORMS["rms" if mu is None else "layer"], 0.0, 0)
    _core.norm_backward(
        dz, x, mu, rsigma, vector(gamma), None, out, vector(dgamma), vector(dbeta), options, call
    )
    return dgamma, dbeta
