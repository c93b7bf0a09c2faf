"""Delayed scaling's amax histories, and their update at the end of each backward pass."""

import gc
import secrets
import threading
import weakref
from collections import defaultdict, deque
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch._compile import _disable_dynamo

from fuse8 import _core
from fuse8.torch._library import AMAX_CHOICES, E4M3
from fuse8.torch._recipes import DelayedScaling

ROLES = 3  # The input, the weight and the gradient.
# How many updates a checkpointed pass may wait for its backward pass, as in a pipeline, and keep its bits.
_MOST_PAST = 64

# In the order of creation.
_histories: "weakref.WeakValueDictionary[int, History]" = weakref.WeakValueDictionary()
_group_members: dict[DelayedScaling, list["History"]] = {}


@dataclass
class _Period:
    """The passes between two updates, by the numbers that autograd gave its nodes meanwhile."""

    first: int
    end: int
    scales: tuple[Tensor, int] | None = None  # Once they are no longer the table's.


class History:
    """One layer's state.

    Attributes:
        table: A column for each role, a row for each step of the history, and a last row for the scales.
            Casts accumulate in row 0.
        key: What operators find it by. It is a tensor, so that equal layers can share one compiled graph, and
            random, so that a graph from another process finds nothing.
        awaits_weight: Its entries were loaded without their weight, which must then not reset them.
    """

    def __init__(self, recipe: DelayedScaling) -> None:
        self.__setstate__({"recipe": recipe, "table": torch.empty(0, device="meta")})

    def __getstate__(self) -> dict[str, Any]:
        return {"recipe": self.recipe, "table": self.table}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.recipe: DelayedScaling = state["recipe"]
        self.table: Tensor = state["table"]
        number = secrets.randbits(63)
        with torch.inference_mode(False):
            if self.table.is_meta:
                self.table = torch.zeros(
                    self.recipe.history_length + 1, ROLES, dtype=torch.float32, device="cpu"
                )
                self.table[-1] = 1
            self.key = torch.tensor([number], device="cpu")
        self.awaits_weight = False
        self._schedule = schedules.own
        self._now: _Period | None = None
        self._past: deque[_Period] = deque(maxlen=_MOST_PAST)
        self._replayed: _Period | None = None
        _histories[number] = self
        if self.recipe.group is not None:
            _group_members.clear()

    def move_to(self, device: torch.device) -> None:
        if self.table.device == device:
            return
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            raise RuntimeError(
                f"delayed scaling: a layer's state is not on {device} yet, and a CUDA graph is being "
                "captured; run a step before the capture"
            )
        with torch.inference_mode(False):
            self.table = self.table.to(device)
        self._past.clear()
        self._replayed = None

    def for_forward(self, device: torch.device, records: bool) -> tuple[int, int]:
        """The addresses of the scales and amaxes. Backward records those, if the layer has such a pass."""
        self.move_to(device)
        node = torch._C._current_autograd_node()
        if node is None:
            self._begin_pass()
        elif self._schedule.join_backward():
            # A nested recomputation keeps the outer one's choice, since its nodes may be another thread's.
            self._replayed = self._period_of(node._sequence_nr())
        if records:
            self._schedule.due[self] = None
        past = None if self._replayed is None else self._replayed.scales
        scales = self._scales() if past is None else past[0][past[1]].data_ptr()
        return scales, self.table.data_ptr() if records else 0

    def for_backward(self, device: torch.device) -> tuple[int, int]:
        self.move_to(device)
        self._schedule.due[self] = None
        self._schedule.join_backward()
        return self._scales(), self.table.data_ptr()

    def _scales(self) -> int:
        return self.table.data_ptr() + 4 * ROLES * self.recipe.history_length

    def _begin_pass(self) -> None:
        self._schedule, self._replayed, self.awaits_weight = schedules.own, None, False
        self._schedule.begin_forward()
        number = torch.autograd._get_sequence_nr()  # type: ignore[attr-defined]
        if self._now is None:
            # Forward AD is off inside an autograd function, whose node exists already.
            inside = not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()
            self._now = _Period(number - inside, number)
        self._now.end = number

    def _period_of(self, node: int) -> _Period | None:
        """When the pass that this node recomputes first ran."""
        periods = [*self._past, self._now] if self._now is not None else self._past
        if torch._C._autograd._top_saved_tensors_default_hooks(False) is None:
            # A reentrant checkpoint's node is made before its pass.
            return next((period for period in periods if node < period.end), None)
        return next((period for period in reversed(periods) if period.first <= node), None)

    def retire(self, scales: Tensor, index: int) -> None:
        """`scales[index]` are those that an update has just replaced."""
        if self._now is not None:
            self._now.scales = scales, index
            self._past.append(self._now)
        self._now = self._replayed = None


def history_of(key: Tensor) -> History | None:
    return _histories.get(int(key))


def _update(recipe: DelayedScaling, device: torch.device, histories: list[History]) -> None:
    """Rolls the histories side by side, so that the launches do not grow with the layers."""
    tables = [history.table for history in histories]
    # Only a group's layers can be on several devices.
    old = torch.stack(tables if recipe.group is None else [table.to(device) for table in tables], dim=2)
    if recipe.group is not None:
        torch.distributed.all_reduce(old[0], torch.distributed.ReduceOp.MAX, recipe.group)
    new, choice = torch.empty_like(old), AMAX_CHOICES.index(recipe.amax)
    for roles, dtype in ((slice(0, 2), E4M3), (slice(2, 3), recipe.grad_dtype)):
        source, target = old[:, roles].flatten(1), new[:, roles].flatten(1)
        _core.update_delayed_scales(
            source[:-1], source[-1], target[:-1], target[-1], dtype, choice, recipe.margin
        )
    # A tensor that no rank has cast keeps its history and scale. One launch copies all the contiguous tables.
    by_layer = torch.where(old[0] > 0, new, old).permute(2, 0, 1).contiguous()
    torch._foreach_copy_(tables, by_layer.unbind())
    replaced = old[-1].t().contiguous()
    for index, history in enumerate(histories):
        history.retire(replaced, index)


def _members(recipe: DelayedScaling, device: torch.device) -> list[History]:
    """Ranks may run different layers, so the collective covers them all."""
    if recipe not in _group_members:
        # Ranks collect garbage at different times, and must agree on which layers are alive.
        gc.collect()
        _group_members[recipe] = [history for history in _histories.values() if history.recipe == recipe]
        for history in _group_members[recipe]:
            if history.table.is_cpu:
                history.move_to(device)
    return _group_members[recipe]


class Schedule:
    """The updates that are due for the layers of one thread, whichever thread runs their backward passes."""

    def __init__(self) -> None:
        self.due: dict[History, None] = {}
        self.holds: list[None] = []
        self._task: int | None = None

    def begin_forward(self) -> None:
        # A traced backward graph runs without autograd, and a pass that raised never ran its callback.
        task, self._task = self._task, None
        if task == -1:
            self.flush()

    def join_backward(self) -> bool:
        """Has the outermost backward pass end with the update, and tells whether this is that pass."""
        task = torch._C._current_graph_task_id()
        if self._task in (None, -1):
            self._task = task
            if task != -1:
                torch.autograd.Variable._execution_engine.queue_callback(self._end_backward)
        return task == self._task

    def _end_backward(self) -> None:
        self._task = None
        self.flush()

    @_disable_dynamo
    def flush(self) -> None:
        if self.holds:
            return
        due, self.due = self.due, {}
        batches: dict[tuple[DelayedScaling, torch.device], list[History]] = defaultdict(list)
        for history in due:
            batches[history.recipe, history.table.device].append(history)
        # A tracer would record PyTorch's part of the update and miss the extension's.
        with torch._C._DisableTorchDispatch():
            for (recipe, device), histories in batches.items():
                _update(recipe, device, histories if recipe.group is None else _members(recipe, device))


class _Schedules(threading.local):
    def __init__(self) -> None:
        self.own = Schedule()


schedules = _Schedules()
