"""LayerNorm and RMSNorm in high precision."""

# ruff: noqa: ANN401 - PyTorch's interfaces here are untyped.

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fuse8.torch import _native as native
from fuse8.torch._autograd import NormArguments
from fuse8.torch._checks import check_tensor
from fuse8.torch._functional import norm_backward, norm_forward
from fuse8.torch._library import can_call_directly, quick_apply, refuse_double_backward
from fuse8.torch._members import weight_and_bias, weight_of
from fuse8.torch._norm_kernels import NormKernels
from fuse8.torch._prepared import prepared

_NAMES = {"layer": "LayerNorm", "rms": "RMSNorm"}

# Which of PyTorch's own norms autocast runs in FP32. It differs between versions.
_FP32_UNDER_AUTOCAST = {
    (kind, device): torch._C._dispatch_has_kernel_for_dispatch_key(f"aten::{kind}_norm", key)
    for kind in _NAMES
    for device, key in (("cpu", "AutocastCPU"), ("cuda", "AutocastCUDA"))
}


def _check(kind: str, x: Tensor, weight: Tensor, bias: Tensor | None) -> None:
    check_tensor(_NAMES[kind], "weight", weight, x.device, shape=x.shape[-1:])
    if bias is not None:
        check_tensor(_NAMES[kind], "bias", bias, x.device, (weight.dtype,), x.shape[-1:])


class _Call(NormKernels):
    """A norm by itself. `dtype` is that of the output or of its gradient."""

    def __init__(
        self, kind: str, eps: float, dtype: torch.dtype, x: Tensor, weight: Tensor, bias: Tensor | None = None
    ) -> None:
        _check(kind, x, weight, bias)
        super().__init__(kind, eps, x, weight, bias)
        self.device, self.output = x.device, (native.DTYPES[dtype], *self.input[1:])
        self.new_output = native.allocator(x.shape, dtype, x.device)
        self.new_forward_workspace = native.allocator((self.forward_workspace,), torch.uint8, x.device)
        self.new_backward_workspace = native.allocator((self.backward_workspace,), torch.uint8, x.device)


class _Norm(torch.autograd.Function):
    """The short path for eager mode, where the host's time is as long as the kernels'."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weight: Tensor, bias: Tensor | None, options: tuple[str, float, torch.dtype]
    ) -> Tensor:
        norm = prepared(_Call, options, x, weight, bias)
        y, stats, workspace = norm.new_output(), norm.new_stats(), norm.new_forward_workspace()
        _x, matrix = native.viewed(x, norm.input)
        gamma, beta = weight.contiguous(), bias if bias is None else bias.contiguous()
        call = native.context(norm.device, workspace.data_ptr(), norm.forward_workspace)
        norm.forward(
            norm.source(matrix, gamma, beta, stats), native.unscaled((y.data_ptr(), *norm.output)), call
        )
        ctx.options = options
        ctx.save_for_backward(x, weight, stats)
        return y

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        options = ctx.options
        refuse_double_backward(_NAMES[options[0]])
        x, weight, stats = ctx.saved_tensors
        # Autograd gives `dy` the output's shape and dtype, but the others' `data` may have been replaced.
        norm = prepared(_Call, options, x, weight)
        if dy.shape != x.shape:
            raise ValueError(f"{_NAMES[options[0]]}: the input's shape has changed since the forward pass")
        x, matrix = native.viewed(x, norm.input)
        dy, grad = native.viewed(dy, norm.output)
        weight, workspace, wanted = weight.contiguous(), norm.new_backward_workspace(), ctx.needs_input_grad
        call = native.context(norm.device, workspace.data_ptr(), norm.backward_workspace)
        return *norm.backward(
            norm.source(matrix, weight, None, stats), grad, wanted[1], wanted[2], call
        ), None


_apply = quick_apply(_Norm)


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
    dtype = output_dtype(kind, x)
    if can_call_directly(x, weight, bias):
        return _apply(x, weight, bias, (kind, eps, dtype))
    _check(kind, x, weight, bias)
    y: Tensor = _TracedNorm.apply(x, weight, bias, kind, eps, dtype)  # type: ignore[no-untyped-call]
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
        return NormArguments("layer", self.eps, *weight_and_bias(self))


class RMSNorm(NormModule, nn.RMSNorm):
    """`torch.nn.RMSNorm` on fuse8's kernels, with the same arguments and state_dict."""

    def _arguments(self) -> NormArguments:
        # PyTorch's default is the epsilon of the type that it computes in.
        eps = torch.finfo(torch.float32).eps if self.eps is None else self.eps
        return NormArguments("rms", eps, weight_of(self), None)
