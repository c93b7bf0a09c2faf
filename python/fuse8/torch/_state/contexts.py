"""`reuse_weights` and `disabled`."""

import math
import threading
import weakref
from collections import deque
from contextlib import ContextDecorator
from functools import partial
from typing import Any

import torch
from torch import nn

from fuse8 import _core
from fuse8.torch._state.history import schedules
from fuse8.torch._state.weights import caches


class Context(_core.Scope, ContextDecorator):
    """For a `with` statement, or as a decorator."""

    def _recreate_cm(self) -> "Context":
        return Context(self._prepare)


def _reusing() -> Any:
    schedule, table = schedules.own, (caches[-1:] or [weakref.WeakKeyDictionary()])[0]

    def finish(succeeded: bool) -> None:
        # After an error the other ranks may never reach the collective.
        if succeeded:
            schedule.flush()

    on = partial(caches.append, table), partial(schedule.holds.append, None)
    return on, (caches.pop, schedule.holds.pop), finish


def reuse_weights() -> Context:
    """For gradient accumulation: inside, each weight is quantized once, and again only if its values change.

    This thread's delayed scales are updated once, on leaving.
    """
    return Context(_reusing)


class _Span:
    """One stay in `disabled`: the autograd nodes that were made in it, and the modules that ran."""

    def __init__(self) -> None:
        self.first, self.end = _next_node(), math.inf
        self.task = torch._C._current_graph_task_id()
        self.modules: set[int] = set()


class _OpenSpans(threading.local):
    def __init__(self) -> None:
        self.spans: list[_Span] = []


_next_node = torch.autograd._get_sequence_nr  # type: ignore[attr-defined]
_open = _OpenSpans()
_closed: deque[_Span] = deque(maxlen=256)


def _disabling() -> Any:
    span, spans = _Span(), _open.spans

    def finish(_: bool) -> None:
        span.end = _next_node()
        if span.end > span.first and span.task == -1:
            _closed.append(span)

    # Backward then runs on this thread, where a compiled graph's guards can see the context.
    threads = torch._C._set_multithreading_enabled
    on = partial(spans.append, span), partial(threads, False)
    return on, (spans.pop, partial(threads, torch._C._is_multithreading_enabled())), finish


def disabled() -> Context:
    """Inside, and in this thread, fuse8's modules run the original code in high precision.

    A checkpointed pass is recomputed as it first ran, wherever its backward pass is called.
    """
    return Context(_disabling)


def is_disabled(module: nn.Module) -> bool:
    spans = _open.spans
    if torch.compiler.is_compiling():
        return len(spans) > 0
    if not spans and not _closed:
        return False
    task = torch._C._current_graph_task_id()
    if spans and spans[-1].task == task:
        spans[-1].modules.add(id(module))
        return True
    node = torch._C._current_autograd_node()
    if node is None:
        return False
    number = node._sequence_nr()
    return any(span.first <= number < span.end and id(module) in span.modules for span in (*spans, *_closed))
