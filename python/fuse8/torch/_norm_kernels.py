"""The norms' calls as the layers make them, on arguments that are already checked."""

import torch
from torch import Tensor

from fuse8 import _core
from fuse8.torch import _native as native
from fuse8.torch._native import Context, View, allocator


def stats_shape(norm: str, rows: int) -> tuple[int, int]:
    """The statistics are FP32, with a row for rsigma and, for LayerNorm, a second one for the mean."""
    return 2 if norm == "layer" else 1, rows


class NormKernels:
    """For tensors like `x`, `gamma` and `beta`. Each call's context brings the workspace."""

    def __init__(self, norm: str, eps: float, x: Tensor, gamma: Tensor, beta: Tensor | None) -> None:
        self.input = native.dense(x)
        _, rows, cols, _ = self.input
        self.forward_workspace = _core.norm_forward_workspace_size(rows, cols)
        self.backward_workspace = _core.norm_backward_workspace_size(rows, cols)
        self.new_stats = allocator(stats_shape(norm, rows), torch.float32, x.device)
        self._new_dx = allocator(x.shape, x.dtype, x.device)
        self._new_dgamma = allocator(gamma.shape, gamma.dtype, x.device)
        self._gamma = native.dense(gamma)
        self._beta = self._gamma if beta is None else native.dense(beta)
        self._rows, self._has_mean = rows, norm == "layer"
        self._kind, self._eps = native.NORMS[norm], eps

    def source(self, x: View, gamma: Tensor, beta: Tensor | None, stats: Tensor) -> native.Source:
        """The norm's output, from contiguous tensors. The other calls take their arguments from it."""
        rows, address = self._rows, stats.data_ptr()
        return (
            native.NORMALIZED,
            x,
            (gamma.data_ptr(), *self._gamma),
            None if beta is None else (beta.data_ptr(), *self._beta),
            (address + 4 * rows, 0, 1, rows, rows) if self._has_mean else None,
            (address, 0, 1, rows, rows),
            0,
        )

    def forward(self, source: native.Source, out: native.Output, call: Context) -> None:
        """Also fills the statistics."""
        _, x, gamma, beta, mu, rsigma, _ = source
        _core.norm_forward(x, gamma, beta, out, mu, rsigma, None, None, (self._kind, self._eps, 0), call)

    def backward(
        self, source: native.Source, dz: View, for_gamma: bool, for_beta: bool, call: Context
    ) -> tuple[Tensor, Tensor | None, Tensor | None]:
        """The gradients of x, gamma and beta."""
        _, x, gamma, _, mu, rsigma, _ = source
        dx = self._new_dx()
        dgamma = self._new_dgamma() if for_gamma else None
        dbeta = self._new_dgamma() if for_beta else None
        _core.norm_backward(
            dz,
            x,
            mu,
            rsigma,
            gamma,
            None,
            (dx.data_ptr(), *self.input),
            None if dgamma is None else (dgamma.data_ptr(), *self._gamma),
            None if dbeta is None else (dbeta.data_ptr(), *self._gamma),
            (self._kind, 0.0, 0),
            call,
        )
        return dx, dgamma, dbeta
