"""The one result format: the JSON of `fuse8 bench --json`, a header and a flat list of cells."""

import json
import math
import statistics
from collections.abc import Callable, Iterable
from pathlib import Path
from typing import Any

# "case", "group", "provider", "status" (passed, refused or failed), perhaps a "message", and its figures.
Cell = dict[str, Any]

HEADLINE = "8192×4096"
QUOTED_SCORE, QUOTED_TITLE = "h100_transformer_engine_score", "TransformerEngine (quoted)"


class InputError(Exception):
    """A fault in what the user gave, to be shown without a traceback."""


def shape_of(cell: Cell) -> str:
    return f"{cell['rows']}×{cell['cols']}" if "rows" in cell else ""


def place_of(cell: Cell) -> str:
    """What the cells of rival providers have in common."""
    return f"{cell['case']} {shape_of(cell)}".strip()


def figure_of(cell: Cell, key: str = "score") -> float:
    """NaN if it is missing. A wrong result has none, however fast it came."""
    return float(cell.get(key, math.nan)) if cell.get("status") == "passed" else math.nan


def geometric_mean(values: Iterable[float]) -> float:
    return statistics.geometric_mean(list(values) or [math.nan])


class Run(list[Cell]):
    """The cells of a run, or some of them."""

    def __init__(self, header: dict[str, Any], cells: Iterable[Cell] = ()) -> None:
        super().__init__(cells)
        self.header = header

    @staticmethod
    def load(path: Path) -> "Run":
        try:
            header = json.loads(path.read_text(encoding="utf-8"))
            run = Run(header, header.pop("cells"))
            run.describe(), run[0]["group"]  # They raise for any other JSON.
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise InputError(f"{path} holds no benchmark results: {error!r}") from error
        return run

    def save(self, path: Path | None) -> None:
        """One cell a line. The file is replaced at once, so that a killed run leaves whole JSON."""
        if path:
            cells = ",\n".join(f"  {json.dumps(cell)}" for cell in self if "status" in cell)
            draft = path.with_name(path.name + ".part")
            draft.write_text(f'{json.dumps(self.header)[:-1]}, "cells": [\n{cells}\n]}}\n', encoding="utf-8")
            draft.replace(path)

    def describe(self) -> str:
        header = self.header
        if "input" in header:
            return f"{header['device']}; {header['input'].upper()} in, {header['output'].upper()} out"
        return f"{header['device']}; " + ", ".join(map(" ".join, header["versions"].items()))

    def keep(self, test: Callable[[Cell], object]) -> "Run":
        return Run(self.header, filter(test, self))

    def select(self, **wanted: object) -> "Run":
        """Leaves out the cells of a `--sweep`, which are not the library's own choice."""
        return self.keep(lambda cell: wanted.items() <= cell.items() and "setting" not in cell)

    def having(self, key: str = "score") -> "Run":
        return self.keep(lambda cell: figure_of(cell, key) >= 0)

    def by(self, key: str | Callable[[Cell], object]) -> dict[Any, "Run"]:
        """Groups, in the order of their first cells."""
        groups: dict[Any, Run] = {}
        for cell in self:
            groups.setdefault(key(cell) if callable(key) else cell[key], Run(self.header)).append(cell)
        return groups

    def fastest(self, case: str, *providers: str) -> Cell:
        """Empty if none of them has a time."""
        timed = self.select(case=case).having("time_us").keep(lambda cell: cell["provider"] in providers)
        return min(timed, key=lambda cell: cell["time_us"], default={})
