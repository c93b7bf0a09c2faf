"""Delayed scaling's amax histories, and their update at the end of each backward pass.

Scales change nowhere else, so a recomputed forward pass sees the ones that the first pass saw.
"""

import gc
import itertools
import weakref
from collections import defaultdict
from typing import Any

import torch
from torch import Tensor
from torch._compile import _disable_dynamo

from fuse8 import _core
from fuse8.torch import _native as native
from fuse8.torch._recipes import DelayedScaling

# The tensors of a linear layer, which are the columns of its table.
INPUT, WEIGHT, GRAD = range(3)
ROLES = 3


class History:
    """One layer's state. It is no buffer, so `.to(dtype)` and DDP's broadcast leave it alone.

    Attributes:
        table: A row for each step of the history, and a last one for the scales. Casts accumulate in row 0.
        known: Which scales come from an amax. The others' tensors use current scaling meanwhile.
        guessed: Whether a tensor with an unknown scale has been recorded since the last update.
        packed: How many layers' weights the scales are for, as when q, k and v are cast together.
    """

    def __init__(self, recipe: DelayedScaling) -> None:
        self.recipe = recipe
        with torch.inference_mode(False):
            self.table = torch.zeros(recipe.history_length + 1, ROLES, dtype=torch.float32, device="cpu")
            self.table[-1] = 1
        self.known = [False] * ROLES
        self.guessed = False
        self.packed: int | None = None
        _schedule.join(self)

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        _schedule.join(self)

    def load(self, amaxes: Tensor | float, scales: Tensor | float) -> None:
        """In place, since a captured graph holds the table's address."""
        self.table[:-1] = amaxes
        self.table[-1] = scales
        self.known, self.packed = (self.table[-1] != 1).tolist(), None

    def move_to(self, device: torch.device) -> None:
        if self.table.device == device:
            return
        if native.capturing(device):
            raise RuntimeError(
                f"delayed scaling: a layer's state is not on {device} yet, and a CUDA graph is being "
                "captured; run a step before the capture"
            )
        with torch.inference_mode(False):
            self.table = self.table.to(device)

    def prepare(self, device: torch.device, packed: int) -> None:
        self.move_to(device)
        if self.packed is not None and self.packed != packed:
            self.known = [self.known[INPUT], False, False]
        self.packed = packed

    def addresses(self, role: int) -> tuple[int, int]:
        """Those of the scale and of the running amax."""
        amax = self.table.data_ptr() + 4 * role
        return amax + 4 * ROLES * self.recipe.history_length, amax

    def record(self, role: int, amax: Tensor) -> None:
        """Takes the amax that current scaling found."""
        self.table[0, role].clamp_(min=amax)
        self.guessed = True


def _update(recipe: DelayedScaling, device: torch.device, histories: list[History]) -> None:
    """Rolls the histories side by side, so that the launches do not grow with the layers."""
    count, length = len(histories), recipe.history_length
    tables = [history.table for history in histories]
    # Only a group's layers can be on several devices.
    old = torch.stack(tables if recipe.group is None else [table.to(device) for table in tables], dim=2)
    latest = old[0]
    if recipe.group is not None:
        torch.distributed.all_reduce(latest, torch.distributed.ReduceOp.MAX, recipe.group)
    shape, pitch = (length + 1, ROLES, count), ROLES * count
    new = torch.empty_strided(shape, (pitch, count, 1), dtype=torch.float32, device=device)
    call, choice = native.context(device), native.AMAX_CHOICES[recipe.amax]
    old_address, new_address, to_scales = old.data_ptr(), new.data_ptr(), 4 * length * pitch
    for first, roles, dtype in ((INPUT, 2, native.E4M3), (GRAD, 1, recipe.grad_dtype)):
        source, target, cols = old_address + 4 * first * count, new_address + 4 * first * count, roles * count
        _core.update_delayed_scales(
            (source, 0, length, cols, pitch),
            (source + to_scales, 0, 1, cols, pitch),
            (target, 0, length, cols, pitch),
            (target + to_scales, 0, 1, cols, pitch),
            native.DTYPES[dtype],
            choice,
            recipe.margin,
            call,
        )
    # Each layer's part is contiguous, so that one launch copies them all.
    by_layer = torch.empty_strided(
        shape, (ROLES, 1, ROLES * (length + 1)), dtype=torch.float32, device=device
    )
    # A tensor that no rank has cast keeps its history and scale.
    torch.where(latest > 0, new, old, out=by_layer)
    torch._foreach_copy_(tables, by_layer.unbind(2))

    # The one wait for the device, which ends once each tensor has shown a finite amax above zero.
    if any(history.guessed for history in histories) and not native.capturing(device):
        for layer, known in zip(histories, (by_layer[-1] != 1).t().tolist(), strict=True):
            layer.known, layer.guessed = known, False


def _in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


class _Schedule:
    """Which histories are due, and when they are updated."""

    def __init__(self) -> None:
        self._due: dict[History, None] = {}
        self._queued = self._overdue = False
        self._holds = 0
        self._order = itertools.count()
        self._reduced: weakref.WeakValueDictionary[int, History] = weakref.WeakValueDictionary()
        self._members: dict[DelayedScaling, list[History]] = {}

    def join(self, history: History) -> None:
        if history.recipe.group is not None:
            self._reduced[next(self._order)] = history
            self._members.clear()

    def note_forward(self, history: History, due: bool) -> None:
        """`due` is for a layer that has recorded amaxes but will have no backward pass of its own."""
        if _in_backward():
            # A recomputation. Queued here, the update waits for the outer pass and not for a reentrant one.
            self._queue()
        else:
            self._queued = False  # A backward pass that raised never ran its callback.
            if self._overdue:
                self._flush()
        if due:
            self._due[history] = None

    def note_backward(self, history: History) -> None:
        self._due[history] = None
        if _in_backward():
            self._queue()
        else:
            # A traced backward graph that runs without autograd. The next forward pass updates.
            self._overdue = True

    def hold(self) -> None:
        self._holds += 1

    def release(self, update: bool) -> None:
        self._holds -= 1
        if update:
            self._flush()

    def _queue(self) -> None:
        if not self._queued:
            torch.autograd.Variable._execution_engine.queue_callback(self._finish_backward)
            self._queued = True

    def _finish_backward(self) -> None:
        self._queued = False
        self._flush()

    @_disable_dynamo
    def _flush(self) -> None:
        if self._holds:
            return
        due, self._due, self._overdue = self._due, {}, False
        batches: dict[tuple[DelayedScaling, torch.device], list[History]] = defaultdict(list)
        for history in due:
            batches[history.recipe, history.table.device].append(history)
        # A tracer would record PyTorch's part of the update and miss the extension's.
        with torch._C._DisableTorchDispatch():
            for (recipe, device), histories in batches.items():
                _update(recipe, device, histories if recipe.group is None else self._all_of(recipe, device))

    def _all_of(self, recipe: DelayedScaling, device: torch.device) -> list[History]:
        """Ranks may run different layers, so the collective covers them all, in the order of creation."""
        if recipe not in self._members:
            # Ranks collect garbage at different times, and must agree on which layers are alive.
            gc.collect()
            self._members[recipe] = [h for h in self._reduced.values() if h.recipe == recipe]
            for history in self._members[recipe]:
                if history.table.is_cpu:
                    history.move_to(device)
        return self._members[recipe]


_schedule = _Schedule()
note_forward = _schedule.note_forward
note_backward = _schedule.note_backward
hold_updates = _schedule.hold
release_updates = _schedule.release
