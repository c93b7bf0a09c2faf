"""Runs parts of a captured graph on the CPU, in FP64, on a few tokens."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node, map_arg
from torch.fx.experimental.symbolic_shapes import free_symbols, guard_scalar

from fuse8.torch._capture import nodes
from fuse8.torch._capture.nodes import example, extent, name_of

_FEW = 3


class _Unfit(Exception):
    """The operation depends on the number of tokens, or on something else that a probe lacks."""


class Probe:
    """The leading dimensions of `start` count tokens, and each shrinks. The last keeps its size."""

    def __init__(self, start: Node) -> None:
        *leading, width = example(start).shape
        self.width = int(guard_scalar(width))
        self._symbols = set(free_symbols(leading))
        self._shrunk = {size for size in map(extent, leading) if not isinstance(size, int) or size > _FEW}
        self.tokens = tuple(_FEW if extent(size) in self._shrunk else extent(size) for size in leading)
        self.values: dict[Node, Any] = {}
        self.scalars: list[Any] = []  # Symbols whose present values were used.

    def step(self, node: Node) -> bool:
        """Computes the node from its inputs' values, if that can be done."""
        try:
            value = self._compute(node, name_of(node))
            self._check(value, example(node))
        except (_Unfit, RuntimeError, IndexError, TypeError, ValueError):
            return False
        self.values[node] = value
        return True

    def run(self, path: Iterable[Node], inputs: dict[Node, Tensor]) -> Any:
        self.values = dict(inputs)
        last = None
        for last in path:
            if not self.step(last):
                return None
        return None if last is None else self.values[last]

    def shape_beside(self, node: Node, operand: Node) -> tuple[int, ...] | None:
        """The small shape of a tensor that broadcasts over one that has a value."""
        own, other, small = nodes.shape_of(node), nodes.shape_of(operand), self.values[operand].shape
        if len(own) > len(other) or any(own[-k] not in (1, other[-k]) for k in range(1, len(own) + 1)):
            return None
        return tuple(1 if own[k] == 1 else small[k] for k in range(-len(own), 0))

    def _size(self, size: Any) -> Any:
        """A symbol that has nothing to do with the tokens becomes a constant of the graph."""
        if isinstance(size, int) or self._symbols & set(free_symbols(size)):
            return extent(size)
        return guard_scalar(size)

    def _argument(self, node: Node) -> Any:
        if node in self.values:
            return self.values[node]
        value = example(node)
        if not isinstance(value, (torch.SymInt, torch.SymFloat)) or value.node.hint is None:
            raise _Unfit
        if self._symbols & set(free_symbols(value)):
            raise _Unfit
        self.scalars.append(value)
        return value.node.hint

    def _compute(self, node: Node, name: str) -> Any:
        first: Any = node.args[0] if node.args else None
        if name in nodes.CASTS or name in nodes.RESHAPES:
            if first not in self.values or example(node).device != example(first).device:
                raise _Unfit
            if name in nodes.RESHAPES and example(node).dtype != example(first).dtype:
                raise _Unfit
            return self._reshaped(self.values[first], example(first).shape, example(node).shape)
        if name in nodes.BROADCASTS and first in self.values:
            sizes = zip(nodes.shape_of(first), example(node).shape, strict=True)
            return self.values[first].expand(
                [-1 if old == extent(new) else self._size(new) for old, new in sizes]
            )
        args, kwargs = map_arg((node.args, node.kwargs), self._argument)
        if name == "rms_norm" and kwargs.get("eps", args[3] if len(args) > 3 else None) is None:
            # The default goes by the type that it computes in.
            args, kwargs = args[:3], {**kwargs, "eps": torch.finfo(torch.float32).eps}
        function: Any = getattr(Tensor, name) if node.op == "call_method" else node.target
        return function(*args, **kwargs)

    def _reshaped(self, x: Tensor, old: Any, new: Any) -> Tensor:
        """Shrunk dimensions must stay as they are."""
        left = [
            (self._size(size), small) for size, small in zip(old, x.shape, strict=True) if extent(size) != 1
        ]
        shape, pending = [], 1
        for size in map(self._size, new):
            if size != 1 and pending == 1 and left[0][0] == size:
                shape.append(left.pop(0)[1])
                continue
            while not isinstance(size, int) or pending % size != 0:
                real, small = left.pop(0)
                if real != small:
                    raise _Unfit
                pending *= small
            pending //= size
            shape.append(size)
        return x.reshape(shape)

    def _check(self, value: Any, real: Any) -> None:
        if isinstance(value, (tuple, list)):
            for part, real_part in zip(value, real, strict=True):
                self._check(part, real_part)
            return
        if not isinstance(value, Tensor) or not real.is_floating_point():
            raise _Unfit
        for small, size in zip(value.shape, real.shape, strict=True):
            if not (small == _FEW and extent(size) in self._shrunk) and small != self._size(size):
                raise _Unfit
        if real.dtype.itemsize < 2:
            raise _Unfit
