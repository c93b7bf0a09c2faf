"""The JSON that layers.py writes, and the verdicts on its targets."""

import json
from collections.abc import Set
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from layer_cases import COMPARISONS, Target
from results import InputError

# A contender's figures in one comparison, or its "error".
Row = dict[str, Any]
# "device", "versions", "method", and by name the "comparisons", each with its "title", "tokens" and "rows".
LayerRun = dict[str, Any]


@dataclass(frozen=True)
class Verdict:
    comparison: str
    target: Target
    best: str = ""
    factor: float | None = None  # None if either side has no result.

    @property
    def met(self) -> bool:
        return self.factor is not None and self.factor >= self.target.factor


def save(run: LayerRun, path: Path) -> None:
    """The file is replaced at once, so that a killed run leaves whole JSON."""
    draft = path.with_name(path.name + ".part")
    draft.write_text(json.dumps(run, indent=1) + "\n", encoding="utf-8")
    draft.replace(path)


def read(path: Path, script: str, key: str, known: Set[str]) -> dict[str, Any]:
    """The run of `script`, whose cases stand under `key`."""
    try:
        run = json.loads(path.read_text(encoding="utf-8"))
    except (OSError, ValueError) as error:
        raise InputError(f"cannot read {path}: {error}") from error
    if not isinstance(run, dict) or not {"device", "versions", "method", key} <= run.keys():
        raise InputError(f"{path} was not written by `{script} --json`")
    if not run[key] or not run[key].keys() <= known:
        raise InputError(f"{path} has no {key}, or unknown ones")
    return run


def load(path: Path) -> LayerRun:
    return read(path, "layers.py", "comparisons", COMPARISONS.keys())


def judge(run: LayerRun) -> list[Verdict]:
    return [
        _judge(name, target, {label: row for label, row in comparison["rows"].items() if "ms" in row})
        for name, comparison in run["comparisons"].items()
        for target in COMPARISONS[name].targets
    ]


def _judge(name: str, target: Target, timed: dict[str, Row]) -> Verdict:
    ours = [label for label in map(str, target.ours) if label in timed]
    if not ours or str(target.rival) not in timed:
        return Verdict(name, target)
    best = min(ours, key=lambda label: timed[label]["ms"])
    return Verdict(name, target, best, timed[str(target.rival)][target.figure] / timed[best][target.figure])
