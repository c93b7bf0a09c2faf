"""`convert(..., logits=False)`: with labels, the head's work waits for the loss, which does it in chunks."""

import operator
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from fuse8.torch._convert.classes import Derived
from fuse8.torch._functional.differentiable import cross_entropy, linear_cross_entropy
from fuse8.torch._library import HIGH_PRECISION, result_dtype
from fuse8.torch._nn.parts import has_hooks


class PendingLogits:
    """A head's output on its way through transformers' own code, which may scale it and cap it.

    It stands for `outer * tanh(scale * logits)`, or without `outer` for `scale * logits`. Anything else
    that is done to it computes the logits after all.
    """

    def __init__(self, head: nn.Linear, x: Tensor, scale: float = 1.0, outer: float | None = None) -> None:
        self._head, self._x, self._scale, self._outer = head, x, scale, outer
        self.shape, self.device = torch.Size([*x.shape[:-1], head.weight.shape[0]]), x.device
        self._real: Tensor | None = None

    def real(self) -> Tensor:
        """Computed once, since the model may change them in place."""
        if self._real is None:
            logits = nn.functional.linear(self._x, self._head.weight, self._head.bias)
            logits = logits if self._scale == 1.0 else logits * self._scale
            self._real = logits if self._outer is None else torch.tanh(logits) * self._outer
        return self._real

    def loss(self, labels: Tensor, options: dict[str, Any]) -> Tensor:
        if self._real is not None or (self._outer is not None and self._outer <= 0):
            return cross_entropy(self.real(), labels, **options)
        scale = self._scale * (self._outer or 1.0)
        weight, bias = self._head.weight, self._head.bias
        return linear_cross_entropy(
            self._x, weight, labels, bias, logit_scale=scale, soft_cap=self._outer, **options
        )

    def __mul__(self, factor: Any) -> Any:
        if self._real is not None or not isinstance(factor, (int, float)):
            return self.real() * factor
        if self._outer is None:
            return PendingLogits(self._head, self._x, self._scale * factor)
        return PendingLogits(self._head, self._x, self._scale, self._outer * factor)

    __rmul__ = __mul__

    def __truediv__(self, divisor: Any) -> Any:
        return self * (1 / divisor)

    def tanh(self) -> Any:
        if self._real is not None or self._outer is not None:
            return self.real().tanh()
        return PendingLogits(self._head, self._x, self._scale, 1.0)

    def float(self) -> "PendingLogits":
        return self

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def view(self, *shape: Any) -> Any:
        if self._real is not None or shape != (-1, self.shape[-1]):
            return self.real().view(*shape)
        return PendingLogits(self._head, self._x.flatten(0, -2), self._scale, self._outer)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.real(), name)

    @classmethod
    def __torch_function__(cls, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.tanh and not kwargs:
            return args[0].tanh()
        if function is nn.functional.cross_entropy and type(args[1]) is not Tensor:
            return NotImplemented  # `Labels` take that to our loss.
        args, kwargs = tree_map_only(cls, cls.real, (args, kwargs or {}))
        return function(*args, **kwargs)


def _on_real(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda pending, *others: function(pending.real(), *others)


for _name in ("getitem", "setitem", "add", "sub", "neg", "pow", "matmul"):
    setattr(PendingLogits, f"__{_name}__", _on_real(getattr(operator, _name)))


class _Waiting(threading.local):
    def __init__(self) -> None:
        self.heads: list[nn.Module] = []


waiting = _Waiting()


class Head(Derived, nn.Linear):
    def forward(self, input: Tensor) -> Any:
        is_served = result_dtype(input) in HIGH_PRECISION and (input.is_cuda or input.is_cpu)
        if is_served and waiting.heads and waiting.heads[-1] is self and not has_hooks(self):
            return PendingLogits(self, input)
        return super().forward(input)
