"""A chain's outputs may have other strides than what they replace, and some code relies on those."""

import math
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from fuse8.torch._capture.nodes import consumers, example, is_barrier, name_of

# The mark of an output whose reader takes any strides.
ANY_STRIDES = torch.ops.aten.alias.default
# What these return is contiguous, whatever they are given.
_RENEWING = {"contiguous", "linear", "matmul", "bmm"}


def _hints(sizes: Any) -> list[float]:
    return [size if isinstance(size, int) else size.node.hint or math.inf for size in sizes]


def _is_foreign(node: Node) -> bool:
    """Whether it is the caller, a write in place, or an operator that is not PyTorch's."""
    return node.target not in (getattr, ANY_STRIDES) and (not name_of(node) or is_barrier(node))


def traced_order(node: Node) -> tuple[int, ...]:
    """Its dimensions from the slowest to the fastest."""
    strides = _hints(example(node).stride())
    return tuple(sorted(range(len(strides)), key=lambda axis: -strides[axis]))


def shows_gaps(node: Node, chains: Any) -> bool:
    """Whether an operator may rely on the gaps between its elements, which no copy would have."""
    sizes, strides, order = _hints(example(node).shape), _hints(example(node).stride()), traced_order(node)
    has_gaps = any(
        sizes[axis] != 1 and strides[axis] != math.prod(sizes[inner] for inner in order[place + 1 :])
        for place, axis in enumerate(order)
    )
    readers = (user for user in consumers(node) if user not in chains and user.op != "output")
    return has_gaps and any(map(_is_foreign, readers))


def in_order(x: Tensor, order: tuple[int, ...]) -> Tensor:
    return x.permute(order).contiguous().permute([order.index(axis) for axis in range(len(order))])


def are_relied_on(node: Node, chains: Any) -> bool:
    """Whether its strides reach foreign code. Most operations hand their order on."""
    seen, waiting = set(), list(node.users)
    while waiting:
        user = waiting.pop()
        if user in seen or user in chains or user.target is ANY_STRIDES or name_of(user) in _RENEWING:
            continue
        if _is_foreign(user):
            return True
        seen.add(user)
        if isinstance(example(user), (Tensor, tuple, list)):
            waiting += user.users
    return False
