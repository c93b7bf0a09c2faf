"""What a linear layer keeps between calls, and the context in which it keeps its FP8 weight."""

import itertools
import weakref
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor

from fuse8.torch._delayed import History, hold_updates, release_updates
from fuse8.torch._operands import Operand
from fuse8.torch._recipes import DelayedScaling, Recipe, numerics_of

_numbers = itertools.count()
_states: "weakref.WeakValueDictionary[int, LayerState]" = weakref.WeakValueDictionary()


class LayerState:
    """A layer's recipe and history.

    Operators find it by `key`. That is a tensor, so that equal layers can share one compiled graph.
    """

    def __init__(self, recipe: Recipe, history: History | None = None) -> None:
        self.recipe = recipe
        self.numerics = numerics_of(recipe)
        self.history = History(recipe) if history is None and isinstance(recipe, DelayedScaling) else history
        number = next(_numbers)
        with torch.inference_mode(False):
            self.key = torch.tensor([number], device="cpu")
        _states[number] = self

    def __reduce__(self) -> tuple[Any, ...]:
        # A copy needs a key of its own.
        return LayerState, (self.recipe, self.history)


def state_of(key: Tensor) -> LayerState:
    state = _states.get(int(key))
    if state is None:
        raise RuntimeError(
            "fuse8: a compiled graph uses a layer that has since been deleted or converted again"
        )
    return state


class _Reuse:
    def __init__(self) -> None:
        self.active = False
        # By layer, number of weights and direction: the weights' version counters, and their FP8 copy.
        self.weights: dict[tuple[LayerState, int, bool], tuple[list[int], Operand]] = {}


# Not for each thread: backward passes run on threads of their own.
reuse = _Reuse()


@contextmanager
def reuse_weights() -> Iterator[None]:
    """For gradient accumulation: inside, each weight is quantized once in each direction and then reused.

    Leave the context before the optimizer's step. Delayed scales are updated once, on leaving.
    """
    outermost, finished = not reuse.active, False
    reuse.active = True
    hold_updates()
    try:
        yield
        finished = True
    finally:
        if outermost:
            reuse.active = False
            reuse.weights.clear()
        # After an error the other ranks may never reach the collective.
        release_updates(finished)
