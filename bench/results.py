"""The one result format: the JSON of `fuse8 bench --json`, a header and a flat list of cells."""

import json
import math
import statistics
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

# "case", "group", "provider", "status" (passed, refused or failed), perhaps a "message", and its figures.
Cell = dict[str, Any]

QUOTED_SCORE, QUOTED_TITLE = "h100_transformer_engine_score", "TransformerEngine (quoted)"

# As in cli/cases.hpp.
HEADLINE = "8192×4096"
REGULAR = {HEADLINE, "32768×768", "16384×2048", "8192×7168", "8192×8192"}
REGULAR |= {"4096×12288", "4096×16384", "262144×128"}
SMALL_OR_RAGGED = {"2048×2048", "8200×4104"}


class InputError(Exception):
    """A fault in what the user gave, to be shown without a traceback."""


def shape_of(cell: Cell) -> str:
    return f"{cell['rows']}×{cell['cols']}" if "rows" in cell else ""


def place_of(cell: Cell) -> str:
    """What the cells of rival providers have in common."""
    return f"{cell['case']} {shape_of(cell)}".strip()


def figure_of(cell: Cell | None, key: str = "score") -> float:
    """NaN if it is missing. A wrong result has none, however fast it came."""
    return float(cell.get(key, math.nan)) if cell and cell["status"] == "passed" else math.nan


def scored(cells: Iterable[Cell]) -> list[Cell]:
    return [cell for cell in cells if figure_of(cell) > 0]


def geometric_mean(values: Iterable[float]) -> float:
    return math.exp(statistics.fmean([math.log(value) for value in values] or [math.nan]))


@dataclass
class Run:
    header: dict[str, Any]
    cells: list[Cell]

    @staticmethod
    def load(path: Path) -> "Run":
        try:
            header = json.loads(path.read_text(encoding="utf-8"))
            run = Run(header, header.pop("cells"))
            run.describe(), run.kind()  # They raise for any other JSON.
        except (ValueError, LookupError, TypeError, AttributeError) as error:
            raise InputError(f"{path} holds no benchmark results: {error!r}") from error
        return run

    def save(self, path: Path) -> None:
        """One cell a line. The file is replaced at once, so that a killed run leaves whole JSON."""
        cells = ",\n".join(f"  {json.dumps(cell)}" for cell in self.cells if "status" in cell)
        draft = path.with_name(path.name + ".part")
        draft.write_text(f'{json.dumps(self.header)[:-1]}, "cells": [\n{cells}\n]}}\n', encoding="utf-8")
        draft.replace(path)

    def kind(self) -> str:
        kernels = "widths" if "swept" in self.cells[0] else "kernels"
        return {"layer": "layers", "step": "steps"}.get(self.cells[0]["group"], kernels)

    def parts(self) -> list["Run"]:
        """`--check` has a sweep of widths beside the usual shapes."""
        both = ([cell for cell in self.cells if ("swept" in cell) == swept] for swept in (False, True))
        return [Run(self.header, cells) for cells in both if cells]

    def describe(self) -> str:
        header = self.header
        if "input" in header:
            return f"{header['device']}; {header['input'].upper()} in, {header['output'].upper()} out"
        return f"{header['device']}; " + ", ".join(map(" ".join, header["versions"].items()))

    def select(self, **wanted: object) -> list[Cell]:
        """Leaves out the cells of a `--sweep`, which are not the library's own choice."""
        return [cell for cell in self.cells if wanted.items() <= cell.items() and "setting" not in cell]

    def find(self, case: str, provider: str) -> Cell | None:
        return next(iter(self.select(case=case, provider=provider)), None)

    def fastest(self, case: str, providers: tuple[str, ...]) -> Cell | None:
        timed = [cell for cell in self.select(case=case, status="passed") if cell["provider"] in providers]
        return min(timed, key=lambda cell: cell["time_us"], default=None)

    def distinct(self, key: str) -> list[Any]:
        return list(dict.fromkeys(cell[key] for cell in self.cells))
