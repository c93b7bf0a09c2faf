"""LayerNorm and RMSNorm in high precision."""

# ruff: noqa: ANN401 - PyTorch's interfaces here are untyped.

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fuse8.torch import _native as native
from fuse8.torch import _norm_kernels as norm_kernels
from fuse8.torch._autograd import NormArguments
from fuse8.torch._checks import check_tensor
from fuse8.torch._functional import norm_backward, norm_forward
from fuse8.torch._library import can_call_directly, refuse_double_backward

_NAMES = {"layer": "LayerNorm", "rms": "RMSNorm"}

# Which of PyTorch's own norms autocast runs in FP32. It differs between versions.
_FP32_UNDER_AUTOCAST = {
    (kind, device): torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{kind}_norm", key)
    for kind in _NAMES
    for device, key in (("cpu", "AutocastCPU"), ("cuda", "AutocastCUDA"))
}


class _Norm(torch.autograd.Function):
    """The short path for eager mode, where the host's time is as long as the kernels'."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, kind: str, eps: float, dtype: torch.dtype
    ) -> Tensor:
        y = torch.empty_like(x, dtype=dtype, memory_format=torch.contiguous_format)
        dense = native.readable(x)
        _, _, rows, cols, _ = matrix = native.view(dense)
        out = native.unscaled((y.data_ptr(), native.DTYPES[dtype], rows, cols, cols))
        stats = norm_kernels.forward(kind, eps, matrix, weight, bias, out, native.context(x.device))
        ctx.kind = kind
        ctx.save_for_backward(x, weight, stats)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward(_NAMES[ctx.kind])
        x, weight, stats = ctx.saved_tensors
        dx = torch.empty_like(x, memory_format=torch.contiguous_format)
        x, dy, wanted = native.readable(x), native.readable(dy), ctx.needs_input_grad
        dweight, dbias = norm_kernels.backward(
            native.view(dy), native.view(x), dx, weight, stats, wanted[1], wanted[2], native.context(x.device)
        )
        return dx, dweight, dbias, None, None, None


class _TracedNorm(torch.autograd.Function):
    """The same through the registered operators."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, kind: str, eps: float, dtype: torch.dtype
    ) -> Tensor:
        result = norm_forward(x, weight, bias, cast=dtype, norm=kind, eps=eps)
        ctx.kind, ctx.has_bias = kind, bias is not None
        ctx.save_for_backward(x, weight, result.mu, result.rsigma)
        return result.output

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        if not torch.compiler.is_compiling():
            refuse_double_backward(_NAMES[ctx.kind])
        dx, dweight, dbias = norm_backward(dy, *ctx.saved_tensors)
        return dx, dweight, dbias if ctx.has_bias else None, None, None, None


def output_dtype(kind: str, x: Tensor) -> torch.dtype:
    device_type = "cuda" if x.is_cuda else "cpu"
    widened = torch.is_autocast_enabled(device_type) and _FP32_UNDER_AUTOCAST[kind, device_type]
    return torch.float32 if widened else x.dtype


def normalize(x: Tensor, norm: NormArguments) -> Tensor:
    """Over the last dimension."""
    kind, eps, weight, bias = norm
    if weight is None:
        weight = x.new_ones(x.shape[-1])
    name, device = _NAMES[kind], x.device
    check_tensor(name, "weight", weight, device)
    if bias is not None:
        check_tensor(name, "bias", bias, device, (weight.dtype,))
    function = _Norm if can_call_directly(x, weight, bias) else _TracedNorm
    y: Tensor = function.apply(x, weight, bias, kind, eps, output_dtype(kind, x))  # type: ignore[no-untyped-call]
    return y


class NormModule(nn.Module):
    """What the two norms share. It comes before PyTorch's class among the bases."""

    normalized_shape: tuple[int, ...]
    # Set by `convert` where the layers behind the norm can take FP8. It returns None if they cannot now.
    _defer: Callable[["NormModule", Tensor], Tensor | None] | None = None

    def _arguments(self) -> NormArguments:
        raise NotImplementedError

    def forward(self, input: Tensor) -> Tensor:
        shape = self.normalized_shape
        if input.dtype not in native.HIGH_PRECISION or not (input.is_cuda or input.is_cpu) or 0 in shape:
            own: Tensor = super().forward(input)
            return own
        if input.shape[-len(shape) :] != shape:
            name, found = type(self).__name__, list(input.shape)
            raise ValueError(f"{name}: the input has shape {found}, but it must end in {list(shape)}")
        if self._defer is not None:
            deferred = self._defer(self, input)
            if deferred is not None:
                return deferred
        norm = self._arguments()
        if len(shape) == 1:
            return normalize(input, norm)
        weight, bias = (None if p is None else p.flatten() for p in (norm.weight, norm.bias))
        flat = NormArguments(norm.kind, norm.eps, weight, bias)
        return normalize(input.flatten(-len(shape)), flat).view(input.shape)


class LayerNorm(NormModule, nn.LayerNorm):
    """`torch.nn.LayerNorm` on fuse8's kernels, with the same arguments and state_dict."""

    def _arguments(self) -> NormArguments:
        return NormArguments("layer", self.eps, self.weight, self.bias)


class RMSNorm(NormModule, nn.RMSNorm):
    """`torch.nn.RMSNorm` on fuse8's kernels, with the same arguments and state_dict."""

    def _arguments(self) -> NormArguments:
        # PyTorch's default is the epsilon of the type that it computes in.
        eps = torch.finfo(torch.float32).eps if self.eps is None else self.eps
        return NormArguments("rms", eps, self.weight, None)
