"""Finds low-rank adapters (LoRA): a linear layer's result plus a multiple of x A^T B^T.

If A reads x through a dropout, only B joins the chain. The masks stay PyTorch's own.
"""

import math
from dataclasses import replace
from typing import Any

from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import guard_scalar

from fuse8.torch._capture.chains import Chain, Editor, module_path
from fuse8.torch._capture.nodes import CASTS, example, is_float, name_of, shape_of
from fuse8.torch._chain import steps


def _is_cast(node: Any) -> bool:
    if name_of(node) not in CASTS or not is_float(node) or not is_float(node.args[0]):
        return False
    return bool(example(node).device == example(node.args[0]).device)


def _uncast(node: Any) -> Any:
    return _uncast(node.args[0]) if _is_cast(node) else node


def _behind_factors(node: Any, path: list[Node]) -> tuple[Any, float]:
    """Goes back over casts and constant factors, which join the path."""
    scale = 1.0
    while isinstance(node, Node) and not (name_of(node) == "mul" and node.kwargs):
        factors = (
            [arg for arg in node.args if isinstance(arg, (int, float))] if name_of(node) == "mul" else []
        )
        if not factors and not _is_cast(node):
            break
        path.append(node)
        node, scale = node.all_input_nodes[0], scale * math.prod(factors)
    return node, scale


def _is_dropout_of(node: Any, x: Node) -> bool:
    return (
        isinstance(node, Node)
        and name_of(node) == "dropout"
        and _uncast(node.all_input_nodes[0]) is _uncast(x)
    )


def _is_matrix_product(node: Any) -> bool:
    if not isinstance(node, Node) or name_of(node) != "linear" or node.kwargs:
        return False
    return node.args[2:] in ((), (None,)) and is_float(node.args[1]) and len(shape_of(node.args[1])) == 2


def take_adapter(editor: Editor, chain: Chain) -> None:
    if chain.kinds != ["linear"] or not editor.producer(result := chain.result):
        return
    total = next(iter(result.users))
    terms = [arg for arg in total.args if arg is not result]
    if name_of(total) != "add" or total.kwargs or len(terms) != 1 or not is_float(total):
        return
    path: list[Node] = []
    up, outer = _behind_factors(terms[0], path)
    if not _is_matrix_product(up) or shape_of(up) != shape_of(result):
        return
    path.append(up)
    down, inner = _behind_factors(up.args[0], path)
    if not _is_matrix_product(down):
        return
    projected = _uncast(down.args[0]) is not _uncast(chain.x)
    if projected and not _is_dropout_of(_uncast(down.args[0]), chain.x):
        return
    path += [] if projected else [down]
    # An adapter in FP32 widens the sum, which is then narrowed again.
    end = next(iter(total.users)) if len(total.users) == 1 else total
    end = end if _is_cast(end) and example(end).dtype == chain.dtype else total
    x, a, b = down.args[0], down if projected else down.args[1], up.args[1]
    rank = int(guard_scalar(example(down).shape[-1]))
    if any(len(node.users) > 1 for node in path) or not editor.may_move([chain.node, *path, end]):
        return
    if rank == 0 or not math.isfinite(outer * inner):
        return
    step = steps.with_adapter(chain.steps[0], a, b, rank, outer * inner, projected)
    modules = [module_path(node) for node in (down, up) if node in path]
    adapted = replace(chain, steps=[step], modules=[*chain.modules, *modules])
    editor.replace(end, editor.add(adapted, end).result, chain.dtype)
    for node in path:
        if not node._erased:
            node.graph.erase_node(node)
    editor.discard(x)
