"""The targets of `--check` for layers and steps. Those for kernels are in cli/targets.cpp."""

import math
from dataclasses import dataclass

from bench.results import Run, figure_of, geometric_mean


@dataclass(frozen=True)
class Target:
    """The best rival's figure over that of the fastest of `ours` must reach `factor`."""

    ours: tuple[str, ...]
    rivals: tuple[str, ...]
    factor: float = 1
    figure: str = "time_us"
    quoted: float | None = None  # The figure of a rival that does not run here.

    def ratio(self, run: Run, case: str) -> float:
        """NaN if any rival has no figure, since that one may be the best."""
        own = figure_of(run.fastest(case, *self.ours), self.figure)
        theirs = [self.quoted or figure_of(run.fastest(case, rival), self.figure) for rival in self.rivals]
        return math.nan if any(map(math.isnan, theirs)) else min(theirs) / own


def misses(run: Run, targets: list[tuple[list[str], Target]]) -> list[str]:
    """Each target holds for the geometric mean over its cases, if one of `ours` was entered."""
    lines = []
    for cases, target in targets:
        ratio = geometric_mean(target.ratio(run, case) for case in cases)
        entered = any(run.select(case=cases[0], provider=name) for name in target.ours)
        if entered and not ratio >= target.factor:
            sides = f"{target.figure} of {'/'.join(target.rivals)} over {'/'.join(target.ours)}"
            found = "not measured" if math.isnan(ratio) else f"{ratio:.3f}"
            lines.append(f"missed: {', '.join(cases)}: {sides} is {found}, wanted {target.factor:.3f}")
    return lines
