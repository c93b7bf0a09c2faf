"""The charts of the README and the performance page."""

import math
from pathlib import Path

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure

from results import HEADLINE, OWN, PROVIDER_TITLES, QUOTED_SCORE, Cell, InputError, Run, score_of
from step_cases import DEFAULT, PEERS
from step_results import StepRun, timed

# Okabe and Ito's colours, with a shape each, so that the peers differ without colour too.
BLUE, GREEN, ORANGE, RED, PURPLE = "#0072B2", "#009E73", "#E69F00", "#D55E00", "#CC79A7"
BAR, INK, GRID = "#A9D3EE", "#222222", "#E6E6E6"
PEER_MARKS = {"cudnn": ("s", GREEN), "eager": ("v", ORANGE), "compile": ("o", RED), "liger": ("^", PURPLE)}

SCORE_LABEL = "Score: time of a copy of the same bytes ÷ time of the operation"

# Text stays text and ids are fixed, so that the file is small and changes only with its data.
matplotlib.rcParams.update({"svg.fonttype": "none", "svg.hashsalt": "fuse8"})
matplotlib.rcParams["font.sans-serif"] = ["DejaVu Sans", "Verdana"]
matplotlib.rcParams["font.monospace"] = ["DejaVu Sans Mono", "Menlo"]


def _new_chart(title: str, height: float) -> tuple[Figure, Axes]:
    figure = Figure(figsize=(9, height), layout="constrained")
    axes = figure.subplots()
    axes.set_title(title, loc="left", fontsize=11, pad=10)
    axes.set_axisbelow(True)
    axes.spines[["top", "right", "left"]].set_visible(False)
    axes.tick_params(axis="y", length=0)
    return figure, axes


def _height(cell: Cell | None) -> float:
    """NaN draws nothing."""
    return score_of(cell) or math.nan


def scores_chart(run: Run) -> Figure:
    """A bar for fuse8 and a mark for each peer, case by case."""
    own = run.by_case(OWN, HEADLINE)
    rows = range(len(own))
    figure, axes = _new_chart(f"{HEADLINE} on {run.describe()}", 1.6 + 0.29 * len(own))
    handles = [axes.barh(rows, [_height(cell) for cell in own.values()], 0.72, color=BAR, label="fuse8")]

    # Each peer has a lane of its own, so that equal scores do not hide each other.
    for lane, (provider, (marker, color)) in enumerate(PEER_MARKS.items()):
        if cells := run.by_case(provider, HEADLINE):
            scores = [_height(cells.get(case)) for case in own]
            places = [row + 0.1 * (lane - 1.5) for row in rows]
            title = PROVIDER_TITLES[provider]
            handles += axes.plot(scores, places, marker, color=color, markersize=6, label=title)
    if any(QUOTED_SCORE in cell for cell in own.values()):
        quoted = [cell.get(QUOTED_SCORE, math.nan) for cell in own.values()]
        title = "TransformerEngine: quoted from an H100, not measured in this run"
        handles += axes.plot(quoted, rows, "D", color=INK, markerfacecolor="none", markersize=7, label=title)

    right = max(1, axes.dataLim.x1) + 0.02
    for row, cell in enumerate(own.values()):
        text = f"{score:.2f}" if (score := score_of(cell)) else cell["status"]
        axes.text(right + 0.01, row, text, color=BLUE, fontweight="bold", va="center")
    axes.text(right + 0.01, -0.85, "fuse8", color=BLUE, va="center")
    axes.axvline(1, color=INK, linewidth=0.8)
    axes.set_yticks(rows, list(own), fontfamily="monospace")
    axes.set(xlim=(0, right), ylim=(len(own) - 0.4, -0.6), xlabel=SCORE_LABEL)
    axes.grid(axis="x", color=GRID)
    figure.legend(handles=handles, loc="outside lower center", ncols=3, frameon=False)
    return figure


def widths_chart(run: Run) -> Figure:
    """A line for each case of a `--widths` run."""
    figure, axes = _new_chart(f"fuse8 by width, at about 200 MB a call, on {run.describe()}", 4)
    axes.set_prop_cycle(color=[BLUE, RED, GREEN, ORANGE, PURPLE, INK])
    own = sorted(run.select(OWN), key=lambda cell: cell["cols"])
    for case in dict.fromkeys(cell["case"] for cell in own):
        cells = [cell for cell in own if cell["case"] == case]
        scored = [(score, cell["cols"]) for cell in cells if (score := score_of(cell))]
        label = "{}: least {:.2f}, at {}".format(case, *min(scored)) if scored else f"{case}: no score"
        axes.plot([cell["cols"] for cell in cells], list(map(_height, cells)), linewidth=1.1, label=label)
    axes.axhline(1, color=INK, linewidth=0.8)
    axes.set(xlim=(0, None), ylim=(0, max(1, axes.dataLim.y1) + 0.04), xlabel="Width", ylabel="Score")
    axes.grid(axis="y", color=GRID)
    axes.legend(loc="lower right", frameon=False)
    return figure


def steps_chart(run: StepRun) -> Figure:
    """For each model, the speed of fuse8's default over that of its fastest peer."""
    pairs = []
    for model in run["models"].values():
        rows = timed(model)
        peers = [(rows[peer.name]["ms"], peer.title) for peer in PEERS if peer.name in rows]
        if peers and DEFAULT.name in rows:
            pairs.append((model["title"], rows[DEFAULT.name]["ms"], *min(peers)))
    if not pairs:
        raise InputError("no model has a time for both fuse8's default and a peer")

    figure, axes = _new_chart(f"Forward, loss and backward on {run['device']}", 1.3 + 0.6 * len(pairs))
    for row, (_, ms, peer_ms, peer) in enumerate(pairs):
        ours = axes.barh(row - 0.2, peer_ms / ms, 0.38, color=BLUE)
        theirs = axes.barh(row + 0.2, 1, 0.38, color=GRID)
        axes.bar_label(ours, [f"{peer_ms / ms:.2f}×"], padding=4, color=BLUE, fontweight="bold")
        axes.text(0.01, row - 0.2, f"{ms:.0f} ms", color="white", va="center", fontsize=9)
        axes.text(0.01, row + 0.2, f"{peer_ms:.0f} ms, {peer}", color=INK, va="center", fontsize=9)
    axes.set_yticks(range(len(pairs)), [title for title, *_ in pairs])
    axes.set(xlim=(0, 1.08 * axes.dataLim.x1), ylim=(len(pairs) - 0.5, -0.5))
    axes.set_xlabel("Tokens a second, relative to the fastest peer")
    labels = ["fuse8: convert(model), not compiled", "The fastest peer"]
    figure.legend([ours, theirs], labels, loc="outside lower center", ncols=2, frameon=False)
    return figure


def save(figure: Figure, path: Path) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, metadata={"Date": None})
