"""When backward may write into memory that exists already."""

import threading
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fuse8.torch._chain.plan import Plan
from fuse8.torch._library import current_stream


class Lane:
    """A stream, or a thread of the CPU. It lives as long as an autograd graph that was made on it."""


_lanes: "weakref.WeakValueDictionary[tuple[int, int], Lane]" = weakref.WeakValueDictionary()


def current_lane(x: Tensor) -> Lane:
    device = x.get_device()
    key = device, threading.get_ident() if device < 0 else current_stream(device)
    return _lanes.get(key) or _lanes.setdefault(key, Lane())


def _gradient_of(node: Any) -> Tensor | None:
    """The gradient that this node will add to, if nothing else will see what it is given."""
    weight = getattr(node, "variable", None)
    grad: Tensor | None = None if weight is None else weight.grad
    if weight is None or grad is None or weight._backward_hooks or weight._post_accumulate_grad_hooks:
        return None
    if type(grad) is not Tensor or grad.layout != torch.strided or grad.dtype != weight.dtype:
        return None
    try:
        return grad if grad.is_contiguous() and torch._C._will_engine_execute_node(node) else None
    except RuntimeError:  # `autograd.grad` is to return this one.
        return None


def weight_gradients(ctx: Any, plan: Plan) -> list[Tensor | None] | None:
    """Those of all the chain's weights, by their places, if the GEMMs can add to them."""
    # Autograd orders the sums of several streams, and would know nothing of these.
    if len(_lanes) > 1:
        return None
    nodes = ctx.next_functions
    into: list[Tensor | None] = [None] * len(nodes)
    starts: set[int] = set()
    for first, count in plan.trained_linears:
        end = None
        for place in range(first, first + count):
            grad = into[place] = _gradient_of(nodes[place][0])
            if grad is None or grad.data_ptr() in starts or end not in (None, grad.data_ptr()):
                return None
            starts.add(grad.data_ptr())
            end = grad.data_ptr() + grad.nbytes
    torch.autograd.graph.increment_version([grad for grad in into if grad is not None])
    return into


def may_donate() -> bool:
    """In forward: whether saved tensors go to nobody else."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is None


def donated(kept: Sequence[Tensor], inputs: int) -> list[Tensor | None] | None:
    """The saved logits, to be overwritten by their gradient, if nothing can read them again."""
    logits = kept[0]
    storage = logits.untyped_storage()
    # The saved alias and `storage` itself are two owners.
    is_last = torch._C._storage_Use_Count(storage._cdata) == 2 and storage.resizable()
    if not is_last or not logits.is_contiguous() or torch._C._autograd._get_current_graph_task_keep_graph():
        return None
    return [logits, *[None] * (inputs - 1)]
