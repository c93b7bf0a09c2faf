"""A norm's output that is not computed, so that the layers behind it can make FP8 from the norm's input.

This is how `convert` fuses across modules whose forward methods belong to another library. The norm returns a
stand-in, that library's code hands it on, and the first linear layer to get it computes for all of them.
"""

# ruff: noqa: ANN401 - PyTorch's interfaces here are untyped.

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from fuse8.torch._autograd import NormArguments
from fuse8.torch._functional import norm_backward, norm_forward
from fuse8.torch._library import refuse_double_backward
from fuse8.torch._norm import output_dtype

Projection = Callable[[Tensor, NormArguments, Sequence[Any]], Sequence[Tensor]]


class Deferred:
    """The norm's arguments and the layers that share its output. Under the compiler it is the stand-in."""

    def __init__(self, x: Tensor, norm: NormArguments, layers: Sequence[nn.Module]) -> None:
        self.x, self.norm, self.layers = x, norm, layers
        self.shape, self.dtype, self.device = x.shape, output_dtype(norm.kind, x), x.device
        self._outputs: list[Tensor | None] = [None] * len(layers)

    def size(self) -> torch.Size:
        return self.shape

    def output_of(self, layer: nn.Module, project: Projection) -> Tensor:
        for index, candidate in enumerate(self.layers):
            if candidate is layer:
                output = self._outputs[index]
                if output is None:
                    outputs = project(self.x, self.norm, self.layers)
                    self._outputs, output = list(outputs), outputs[index]
                self._outputs[index] = None
                return output
        return project(self.x, self.norm, [layer])[0]


def _versions(deferred: Deferred) -> list[int]:
    tensors = (deferred.x, deferred.norm.weight, deferred.norm.bias)
    return [t._version for t in tensors if t is not None and not t.is_inference()]


class LazyNorm(Tensor):
    """The stand-in of eager mode. Any other reader, such as a hook, gets the norm's real output."""

    deferred: Deferred
    versions: list[int]
    output: Tensor | None

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]

    def __new__(cls, deferred: Deferred) -> "LazyNorm":
        self = Tensor._make_wrapper_subclass(
            cls, deferred.shape, dtype=deferred.dtype, device=deferred.device
        )
        self.deferred, self.versions, self.output = deferred, _versions(deferred), None
        return self

    def _read(self) -> Tensor:
        if self.output is None:
            if _versions(self.deferred) != self.versions:
                raise RuntimeError(
                    "a fused norm's input or weight was changed in place before its output was read; "
                    "clone the output first"
                )
            kind, eps, weight, bias = self.deferred.norm
            assert weight is not None
            self.output = norm_forward(
                self.deferred.x, weight, bias, cast=self.dtype, norm=kind, eps=eps
            ).output
        return self.output

    @classmethod
    def __torch_dispatch__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        args, kwargs = tree_map_only(cls, cls._read, (args, kwargs or {}))
        return func(*args, **kwargs)

    # These read memory without an operator.
    def data_ptr(self) -> int:
        return self._read().data_ptr()

    def numpy(self, *, force: bool = False) -> Any:
        return self.view_as(self).numpy(force=force)

    def tolist(self) -> Any:
        return self._read().tolist()

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self._read().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]


class _Lazy(torch.autograd.Function):
    """Gives the stand-in the norm's gradient. The fused layers go around this node."""

    @staticmethod
    def forward(ctx: Any, deferred: Deferred, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        ctx.kind, ctx.eps = deferred.norm.kind, deferred.norm.eps
        ctx.save_for_backward(x, weight, bias)
        return LazyNorm(deferred)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        refuse_double_backward("a fused norm")
        x, weight, bias = ctx.saved_tensors
        result = norm_forward(x, weight, bias, norm=ctx.kind, eps=ctx.eps)
        dx, dweight, dbias = norm_backward(dy, x, weight, result.mu, result.rsigma)
        return None, dx, dweight, None if bias is None else dbias


def defer(x: Tensor, norm: NormArguments, layers: Sequence[nn.Module]) -> Any:
    deferred = Deferred(x, norm, layers)
    if torch.compiler.is_compiling():
        return deferred
    return _Lazy.apply(deferred, x, norm.weight, norm.bias)  # type: ignore[no-untyped-call]


def deferred_in(x: object) -> Deferred | None:
    """Once its values have been read they may also have been changed, so they are used from then on."""
    if isinstance(x, Deferred):
        return x
    return x.deferred if isinstance(x, LazyNorm) and x.output is None else None
