"""The layers' recipes: how inputs, weights and gradients are scaled."""

import math
from dataclasses import dataclass
from typing import NamedTuple, TypeAlias

import torch

from fuse8.torch._checks import check_choice
from fuse8.torch._native import AMAX_CHOICES, E4M3, FP8


@dataclass(frozen=True, kw_only=True)
class CurrentScaling:
    """One scale for each tensor, from its own amax.

    Attributes:
        grad_dtype: The FP8 format of gradients. Inputs and weights are E4M3.
        power_of_two: Round each scale down to a power of two.
        fast_accumulation: Let the forward product accumulate in the tensor cores' lower precision.
        emulate: Dequantize and multiply in FP32, as on the CPU. It works on any GPU, slowly.
    """

    grad_dtype: torch.dtype = torch.float8_e5m2
    power_of_two: bool = False
    fast_accumulation: bool = True
    emulate: bool = False

    def __post_init__(self) -> None:
        check_choice("CurrentScaling", "grad_dtype", self.grad_dtype, FP8)


@dataclass(frozen=True, kw_only=True)
class DelayedScaling:
    """One scale for each tensor, from its amaxes in earlier steps. It saves a pass over each tensor.

    Attributes:
        history_length: How many steps' amaxes count.
        amax: "max" takes the largest of them, and "most_recent" the latest.
        margin: Headroom, in powers of two.
        group: A process group over which the amaxes are reduced, so that all its ranks use the same scales.
        grad_dtype, fast_accumulation, emulate: As in `CurrentScaling`.
    """

    history_length: int = 16
    amax: str = "max"
    margin: float = 0.0
    group: "torch.distributed.ProcessGroup | None" = None
    grad_dtype: torch.dtype = torch.float8_e5m2
    fast_accumulation: bool = True
    emulate: bool = False

    def __post_init__(self) -> None:
        name = "DelayedScaling"
        check_choice(name, "amax", self.amax, AMAX_CHOICES)
        check_choice(name, "grad_dtype", self.grad_dtype, FP8)
        if not isinstance(self.history_length, int) or self.history_length < 1:
            raise ValueError(
                f"{name}: history_length is {self.history_length!r}, but it must be an int from 1 up"
            )
        if not math.isfinite(self.margin):
            raise ValueError(f"{name}: margin is {self.margin}, but it must be finite")
        if self.group is not None and not isinstance(self.group, torch.distributed.ProcessGroup):
            raise TypeError(f"{name}: group is {self.group!r}, but it must be a ProcessGroup or None")

    def __deepcopy__(self, memo: dict[int, object]) -> "DelayedScaling":
        # A process group cannot be copied, and a recipe never changes.
        return self


@dataclass(frozen=True, kw_only=True)
class BlockScaling:
    """E4M3 with an FP32 scale for each 128 x 128 block of a weight, and each 1 x 128 block of the rest.

    Attributes:
        power_of_two, emulate: As in `CurrentScaling`.
    """

    power_of_two: bool = True
    emulate: bool = False


@dataclass(frozen=True, kw_only=True)
class MXFP8Scaling:
    """E4M3 with a power-of-two scale for each 32 elements.

    Attributes:
        emulate: As in `CurrentScaling`.
    """

    emulate: bool = False


Recipe: TypeAlias = CurrentScaling | DelayedScaling | BlockScaling | MXFP8Scaling

_BY_NAME: dict[str, Recipe] = {
    "current": CurrentScaling(),
    "delayed": DelayedScaling(),
    "block": BlockScaling(),
    "mxfp8": MXFP8Scaling(),
}


class Numerics(NamedTuple):
    """What the passes need of a recipe, in types that an operator's schema can carry."""

    scaling: str
    grad_dtype: torch.dtype
    power_of_two: bool
    fast_accumulation: bool
    emulate: bool


def to_recipe(operation: str, recipe: Recipe | str) -> Recipe:
    if isinstance(recipe, str):
        check_choice(operation, "recipe", recipe, _BY_NAME)
        return _BY_NAME[recipe]
    if not isinstance(recipe, Recipe):
        raise TypeError(
            f"{operation}: recipe is {recipe!r}, but it must be a name or an instance of CurrentScaling, "
            "DelayedScaling, BlockScaling or MXFP8Scaling"
        )
    return recipe


def numerics_of(r: Recipe) -> Numerics:
    if isinstance(r, CurrentScaling):
        return Numerics("current", r.grad_dtype, r.power_of_two, r.fast_accumulation, r.emulate)
    if isinstance(r, DelayedScaling):
        return Numerics("delayed", r.grad_dtype, False, r.fast_accumulation, r.emulate)
    # PyTorch's block-scaled products take neither E5M2 nor fast accumulation.
    if isinstance(r, BlockScaling):
        return Numerics("block", E4M3, r.power_of_two, False, r.emulate)
    return Numerics("mxfp8", E4M3, False, False, r.emulate)
