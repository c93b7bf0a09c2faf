"""Removes from a captured graph what would hide its structure, and changes nothing that it computes."""

import operator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Graph, Node, map_arg

from fuse8.torch._capture.nodes import CASTS, PURE, consumers, example, extent, is_barrier, name_of, shape_of


def _replace(node: Node, value: Any) -> None:
    for user in list(node.users):
        user.args, user.kwargs = map_arg((user.args, user.kwargs), lambda arg: value if arg is node else arg)
    node.graph.erase_node(node)


def _does_nothing(node: Node) -> bool:
    name = name_of(node)
    if name == "dropout" and node.op == "call_function":
        given = {"p": 0.5, "training": True} | dict(zip(("p", "training"), node.args[1:], strict=False))
        given |= node.kwargs
        return bool(given["p"] == 0 or given["training"] is False)
    return name in CASTS - {"contiguous", "clone"} and example(node) is example(node.args[0])


def _owns_memory(node: Any) -> bool:
    """Whether it is a new tensor that just one node reads."""
    is_chain = (
        name_of(node) == "getitem"
        and getattr(getattr(node.args[0], "target", None), "namespace", "") == "fuse8"
    )
    return len(node.users) == 1 and (is_chain or name_of(node) in ("add", "mul"))


def _write_elsewhere(node: Node) -> None:
    """Makes an operation in place on a new tensor an ordinary one."""
    first = node.args[0] if node.args else None
    if not isinstance(first, Node) or not isinstance(example(first), Tensor) or not _owns_memory(first):
        return
    others = [example(arg) for arg in node.all_input_nodes]
    if node.target is operator.iadd and all(
        getattr(x, "dtype", None) == example(first).dtype for x in others
    ):
        node.target = operator.add
    elif node.kwargs.get("inplace") and name_of(node) in ("relu", "silu"):
        node.update_kwarg("inplace", False)
    else:
        return
    node.meta["example_value"] = example(node).detach().requires_grad_(example(node).requires_grad)


def _is_plain_view(node: Node) -> bool:
    return node.target == "view" and example(node).dtype == example(node.args[0]).dtype and not node.kwargs


def tidy(graph: Graph) -> None:
    sizes: dict[Any, Node] = {}
    unsqueezed: dict[Any, Node] = {}
    for node in list(graph.nodes):
        value, name = example(node), name_of(node)
        _write_elsewhere(node)
        if isinstance(value, torch.SymInt):
            sizes.setdefault(extent(value), node)
        if name in ("size", "getitem") and isinstance(value, (int, torch.SymInt, torch.Size)):
            # A size that is asked of a tensor would keep that tensor alive.
            listed = map(extent, value if isinstance(value, torch.Size) else [value])
            same = tuple(size if isinstance(size, int) else sizes.get(size, node) for size in listed)
            if node not in same:
                _replace(node, same if isinstance(value, torch.Size) else same[0])
        elif node.args and _does_nothing(node):
            _replace(node, node.args[0])
        elif name in ("to", "type_as") and len(node.all_input_nodes) == 2 and len(node.args) == 2:
            if value.device == example(node.args[0]).device:
                node.target, node.args = "to", (node.args[0], value.dtype)
        elif name == "unsqueeze" and not any(map(is_barrier, consumers(node))):
            earlier = unsqueezed.setdefault((node.all_input_nodes[0], shape_of(node)), node)
            if earlier is not node:
                _replace(node, earlier)
    for node in reversed(graph.nodes):
        if not node.users and (name_of(node) in PURE or node.target is getattr) and not is_barrier(node):
            graph.erase_node(node)
        elif _is_plain_view(node) and not any(map(is_barrier, consumers(node))):
            # A chain's outputs may have other strides than what they replace.
            node.target = "reshape"
