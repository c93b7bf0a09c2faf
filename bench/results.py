"""The JSON that `fuse8 bench --json` writes, and the cells that peers add to it."""

import json
import statistics
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

Cell = dict[str, Any]

OWN = "fuse8"
QUOTED_SCORE = "h100_transformer_engine_score"
PROVIDER_TITLES = {
    OWN: "fuse8",
    "cudnn": "cuDNN",
    "eager": "PyTorch eager",
    "compile": "torch.compile",
    "liger": "Liger-Kernel",
}


class InputError(Exception):
    """A fault in what the user gave, to be shown without a traceback."""


class Shape(NamedTuple):
    rows: int
    cols: int

    def __str__(self) -> str:
        return f"{self.rows}×{self.cols}"


HEADLINE = Shape(8192, 4096)

# As in cli/cases.hpp.
REGULAR = (
    Shape(32768, 768),
    Shape(16384, 2048),
    Shape(8192, 4096),
    Shape(8192, 7168),
    Shape(8192, 8192),
    Shape(4096, 12288),
    Shape(4096, 16384),
    Shape(262144, 128),
)
SHAPE_CLASSES = {
    "regular": REGULAR,
    "small and ragged": (Shape(2048, 2048), Shape(8200, 4104)),
    "odd pitch": (Shape(4099, 3001),),
}


@dataclass(frozen=True)
class Outcome:
    status: str  # passed, refused, failed (a wrong result) or skipped (out of time).
    message: str = ""
    time_us: float = 0


def shape_of(cell: Cell) -> Shape:
    return Shape(cell["rows"], cell["cols"])


def score_of(cell: Cell | None) -> float | None:
    """A wrong result has no score, however fast it came."""
    return cell.get("score") if cell and cell["status"] == "passed" else None


def scores_of(cells: Iterable[Cell]) -> list[float]:
    return [score for score in map(score_of, cells) if score is not None]


def mean_of(scores: list[float]) -> float | None:
    return statistics.geometric_mean(scores) if scores else None


def peer_cell(own: Cell, provider: str, outcome: Outcome) -> Cell:
    """Scores a peer against the bytes and the copy of fuse8's cell."""
    cell = {key: own[key] for key in ("case", "group", "rows", "cols")}
    cell |= {"provider": provider, "status": outcome.status}
    if outcome.message:
        cell["message"] = outcome.message
    cell["bytes"] = own["bytes"]
    if outcome.time_us > 0:
        numbers = {
            "time_us": outcome.time_us,
            "copy_us": own["copy_us"],
            "gb_per_s": own["bytes"] / outcome.time_us / 1e3,
            "score": own["copy_us"] / outcome.time_us,
        }
        cell |= {key: float(f"{value:.6g}") for key, value in numbers.items()}
    return cell


@dataclass
class Run:
    header: dict[str, Any]
    cells: list[Cell]

    @staticmethod
    def load(path: Path) -> "Run":
        try:
            header = json.loads(path.read_text(encoding="utf-8"))
        except (OSError, ValueError) as error:
            raise InputError(f"cannot read {path}: {error}") from error
        needed = {"device", "processors", "versions", "input", "output", "cells"}
        if not isinstance(header, dict) or not needed <= header.keys():
            raise InputError(f"{path} was not written by `fuse8 bench --json`")
        run = Run(header, header.pop("cells"))
        if not any("copy_us" in cell for cell in run.select(OWN)):
            raise InputError(f"{path} has no scores of fuse8: run `fuse8 bench` without --host and --sweep")
        return run

    def save(self, path: Path) -> None:
        """One cell a line. The file is replaced at once, so that a killed run leaves whole JSON."""
        cells = ",\n".join(f"  {json.dumps(cell)}" for cell in self.cells)
        draft = path.with_name(path.name + ".part")
        draft.write_text(f'{json.dumps(self.header)[:-1]}, "cells": [\n{cells}\n]}}\n', encoding="utf-8")
        draft.replace(path)

    def select(self, provider: str, group: str | None = None) -> list[Cell]:
        """Leaves out the cells of a sweep, which are not the library's own choice."""
        return [
            cell
            for cell in self.cells
            if cell["provider"] == provider and group in (None, cell["group"]) and "setting" not in cell
        ]

    def by_case(self, provider: str, shape: Shape) -> dict[str, Cell]:
        return {cell["case"]: cell for cell in self.select(provider, "core") if shape_of(cell) == shape}

    def providers(self) -> list[str]:
        return [provider for provider in PROVIDER_TITLES if self.select(provider)]

    def put(self, cell: Cell) -> None:
        """Adds a cell, in place of an earlier measurement of the same."""
        keys = ("provider", "case", "rows", "cols")
        self.cells = [old for old in self.cells if any(old[key] != cell[key] for key in keys)] + [cell]

    def describe(self) -> str:
        header = self.header
        return f"{header['device']}; {header['input'].upper()} in, {header['output'].upper()} out"
