"""`convert(..., logits=False)`: with labels, the head's work waits for the loss, which does it in chunks."""

import inspect
import operator
import threading
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from fuse8.torch._convert.classes import Derived
from fuse8.torch._functional.differentiable import cross_entropy, linear_cross_entropy
from fuse8.torch._library import HIGH_PRECISION, constant_to_compiler, result_dtype
from fuse8.torch._nn.parts import has_hooks, origin


class PendingLogits:
    """A head's output on its way through transformers' own code, which may scale it and cap it.

    It stands for `outer * tanh(scale * logits)`, or without `outer` for `scale * logits`. Anything else
    that is done to it computes the logits after all.
    """

    def __init__(self, head: nn.Linear, x: Tensor, scale: float = 1.0, outer: float | None = None) -> None:
        self._head, self._x, self._scale, self._outer = head, x, scale, outer
        self.shape, self.device = torch.Size([*x.shape[:-1], head.weight.shape[0]]), x.device

    def real(self) -> Tensor:
        logits = nn.functional.linear(self._x, self._head.weight, self._head.bias)
        logits = logits if self._scale == 1.0 else logits * self._scale
        return logits if self._outer is None else torch.tanh(logits) * self._outer

    def loss(self, labels: Tensor, options: dict[str, Any]) -> Tensor:
        if self._outer is not None and self._outer <= 0:
            return cross_entropy(self.real(), labels, **options)
        scale = self._scale * (self._outer or 1.0)
        weight, bias = self._head.weight, self._head.bias
        return linear_cross_entropy(
            self._x, weight, labels, bias, logit_scale=scale, soft_cap=self._outer, **options
        )

    def __mul__(self, factor: Any) -> Any:
        if not isinstance(factor, (int, float)):
            return self.real() * factor
        if self._outer is None:
            return PendingLogits(self._head, self._x, self._scale * factor)
        return PendingLogits(self._head, self._x, self._scale, self._outer * factor)

    __rmul__ = __mul__

    def __truediv__(self, divisor: Any) -> Any:
        return self * (1 / divisor)

    def tanh(self) -> Any:
        return (
            PendingLogits(self._head, self._x, self._scale, 1.0)
            if self._outer is None
            else self.real().tanh()
        )

    def float(self) -> "PendingLogits":
        return self

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):
            raise AttributeError(name)
        return getattr(self.real(), name)

    @classmethod
    def __torch_function__(cls, function: Any, _types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if function is torch.tanh and not kwargs:
            return args[0].tanh()
        args, kwargs = tree_map_only(cls, cls.real, (args, kwargs or {}))
        return function(*args, **kwargs)


def _on_real(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda pending, *others: function(pending.real(), *others)


for _name in ("getitem", "add", "sub", "neg", "pow", "matmul"):
    setattr(PendingLogits, f"__{_name}__", _on_real(getattr(operator, _name)))


class _Waiting(threading.local):
    def __init__(self) -> None:
        self.heads: list[nn.Module] = []


_waiting = _Waiting()


class Head(Derived, nn.Linear):
    def forward(self, input: Tensor) -> Any:
        is_served = result_dtype(input) in HIGH_PRECISION and (input.is_cuda or input.is_cpu)
        if is_served and _waiting.heads and _waiting.heads[-1] is self and not has_hooks(self):
            return PendingLogits(self, input)
        return super().forward(input)


@constant_to_compiler
def _place_of_labels(kind: Any) -> int:
    names = list(inspect.signature(kind.forward).parameters)[1:]
    return names.index("labels") if "labels" in names else len(names)


class WithoutLogits(Derived):
    def forward(self, *args: Any, **kwargs: Any) -> Any:
        from fuse8.torch._convert.losses import has_our_loss

        place = _place_of_labels(self._original)
        if kwargs.get("labels", args[place] if place < len(args) else None) is None:
            return super().forward(*args, **kwargs)
        # Nothing but transformers' code and our loss may see what stands for the logits.
        may_wait = has_our_loss(self) and origin(self._original)
        _waiting.heads.append(self.get_output_embeddings() if may_wait else self)  # type: ignore[operator]
        try:
            output = super().forward(*args, **kwargs)
        finally:
            _waiting.heads.pop()
        if not isinstance(output, tuple):
            return type(output)(**{name: value for name, value in output.items() if name != "logits"})
        is_pending = [isinstance(value, PendingLogits) for value in output]
        place = is_pending.index(True) if True in is_pending else 1
        return *output[:place], None, *output[place + 1 :]
