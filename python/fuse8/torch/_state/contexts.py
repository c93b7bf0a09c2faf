"""`reuse_weights` and `disabled`."""

import math
import threading
import weakref
from collections import deque
from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch
from torch.utils._contextlib import context_decorator

from fuse8 import _core
from fuse8.torch._state.history import schedules
from fuse8.torch._state.weights import caches

_Function = TypeVar("_Function", bound=Callable[..., Any])


class Context(_core.Scope):
    """For a `with` statement, or as a decorator."""

    def __call__(self, function: _Function) -> _Function:
        return context_decorator(partial(Context, self._prepare), function)  # type: ignore[no-any-return,no-untyped-call]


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


def _saving_hooks() -> Any:
    return torch._C._autograd._top_saved_tensors_default_hooks(False)


class _Span:
    """One stay in `disabled`: the autograd nodes that were made in it, and the modules that ran
    under a checkpoint that began in it.
    """

    def __init__(self) -> None:
        self.first, self.end = _next_node(), math.inf
        self.task = torch._C._current_graph_task_id()
        self.hooks = _saving_hooks()
        self.modules: set[int] = set()

    def began_a_checkpoint(self) -> bool:
        # A reentrant one runs in an autograd function, where forward AD is off. Others hook what is saved.
        return not torch._C._is_fwd_grad_enabled() or _saving_hooks() != self.hooks


class _OpenSpans(threading.local):
    def __init__(self) -> None:
        self.spans: list[_Span] = []


_next_node = torch.autograd._get_sequence_nr  # type: ignore[attr-defined]
_open = _OpenSpans()
_closed: deque[_Span] = deque(maxlen=4096)


def _disabling() -> Any:
    span, spans = _Span(), _open.spans

    def finish(_: bool) -> None:
        span.end = _next_node()
        if span.end > span.first and span.modules:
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


def outside_spans(function: Callable[..., Any], *arguments: Any) -> Any:
    """For a captured pass that `is_disabled` has cleared: its guards see only whether a span is open."""
    spans, _open.spans = _open.spans, []
    try:
        return function(*arguments)
    finally:
        _open.spans = spans


def is_disabled(module: object) -> bool:
    spans = _open.spans
    if torch.compiler.is_compiling():
        return len(spans) > 0
    if not spans and not _closed:
        return False
    if spans and spans[-1].task == torch._C._current_graph_task_id():
        for span in spans:
            if span.began_a_checkpoint():
                span.modules.add(id(module))
        return True
    node = torch._C._current_autograd_node()
    if node is None:
        return False
    number = node._sequence_nr()
    if not any(span.first <= number < span.end and id(module) in span.modules for span in (*spans, *_closed)):
        return False
    if not torch._C._is_fwd_grad_enabled():
        # A reentrant checkpoint within this recomputation has just made its node.
        inner = _Span()
        inner.first, inner.end, inner.modules = inner.first - 1, inner.first, {id(module)}
        _closed.append(inner)
    return True
