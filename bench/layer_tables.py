"""The Markdown tables of a run of layers.py."""

import math
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from layer_cases import BF16
from layer_results import LayerRun, Row, Verdict, judge
from score_tables import markdown

MIB = 2**20

LEGEND = (
    "Spread is the range of the rounds over their median. Gradient error is the relative distance of the "
    "input's gradient from BF16 eager's. Saved memory counts the distinct storages kept for backward, "
    "parameters apart: first the activations, then those with the FP8 copies of weights, which the target "
    'goes by. Peak memory includes parameters and gradients. Rows with "one thread" run under '
    "`torch.autograd.set_multithreading_enabled(False)`; their speed-up is over BF16 run the same way, and "
    "no target goes by them."
)


def comparison_table(comparison: dict[str, Any]) -> str:
    rows: dict[str, Row] = comparison["rows"]
    timed = {label: row for label, row in rows.items() if "ms" in row}

    def speed_up(row: Row) -> str:
        base = timed.get(str(replace(BF16, one_thread=row.get("one_thread", False))))
        return f"{base['ms'] / row['ms']:.2f}×" if base else "–"

    # Each column with the figure that it needs.
    columns: list[tuple[str, str, Callable[[Row], str]]] = [
        ("ms", "ms", lambda row: f"{row['ms']:.3f}"),
        ("Spread", "ms", lambda row: f"{(max(row['rounds_ms']) - min(row['rounds_ms'])) / row['ms']:.1%}"),
        ("Speed-up", "ms", speed_up),
        ("Tokens/s", "ms", lambda row: f"{comparison['tokens'] / row['ms'] * 1e3:,.0f}"),
        ("Saved activations, MiB", "saved_bytes", lambda row: f"{row['activation_bytes'] / MIB:.1f}"),
        ("With weight copies, MiB", "saved_bytes", lambda row: f"{row['saved_bytes'] / MIB:.1f}"),
        ("Peak, MiB", "peak_bytes", lambda row: f"{row['peak_bytes'] / MIB:,.0f}"),
        ("Gradient error", "gradient_error", lambda row: f"{row['gradient_error']:.1%}"),
    ]
    columns = [column for column in columns if any(column[1] in row for row in timed.values())]
    body = [
        [label, *(text(row) if key in row else "–" for _, key, text in columns)]
        for label, row in timed.items()
    ]
    parts = [f"{comparison['title']}:"]
    if body:
        parts.append(markdown(["Contender", *(title for title, _, _ in columns)], body))
    parts += [f"{label} failed: `{row['error']}`" for label, row in rows.items() if "error" in row]
    return "\n\n".join(parts)


def _verdict_row(verdict: Verdict) -> list[str]:
    target = verdict.target

    # Rounded down, so that no figure is lifted over its target.
    def text(factor: float) -> str:
        if target.figure == "ms":
            return f"{math.floor(factor * 100 + 1e-9) / 100:.2f}×"
        return f"{math.floor((1 - 1 / factor) * 1000 + 1e-9) / 10:.1f}% less"

    what = "speed" if target.figure == "ms" else "saved memory"
    return [
        f"`{verdict.comparison}`, {what} against {target.rival}",
        verdict.best or "–",
        "–" if verdict.factor is None else text(verdict.factor),
        text(target.factor),
        "met" if verdict.met else "not measured" if verdict.factor is None else "missed",
    ]


def targets_table(run: LayerRun) -> str:
    rows = [_verdict_row(verdict) for verdict in judge(run)]
    return markdown(["Target", "Fastest of fuse8", "Measured", "Wanted", "Verdict"], rows) if rows else ""


def layers_tables(run: LayerRun) -> str:
    versions = ", ".join(f"{package} {version}" for package, version in run["versions"].items())
    parts = [f"{run['device']}; {versions}.", run["method"], targets_table(run)]
    return "\n\n".join(filter(None, [*parts, *map(comparison_table, run["comparisons"].values()), LEGEND]))
