"""The charts of the README and the manual."""

import io
import math

import matplotlib
from matplotlib.figure import Figure

from bench.contenders import title_of
from bench.results import HEADLINE, QUOTED_SCORE, QUOTED_TITLE, InputError, Run, figure_of, shape_of
from bench.steps import YARDSTICK

# Okabe and Ito's colours, with a shape each, so that the peers differ without colour too.
BLUE, GREEN, ORANGE, RED, PURPLE = "#0072B2", "#009E73", "#E69F00", "#D55E00", "#CC79A7"
BAR, INK, GRID = "#A9D3EE", "#222222", "#E6E6E6"
PEER_MARKS = {"cudnn": ("s", GREEN), "eager": ("v", ORANGE), "compile": ("o", RED), "liger": ("^", PURPLE)}
WIDTH_CASES = ("ln_fwd", "ln_fwd_fp8", "ln_fwd_fp8_t", "ln_bwd")

# Text stays text and ids are fixed, so that the file is small and changes only with its data.
matplotlib.rc("svg", fonttype="none", hashsalt="fuse8")
matplotlib.rc("font", monospace=["DejaVu Sans Mono", "Menlo"], **{"sans-serif": ["DejaVu Sans", "Verdana"]})
matplotlib.rc("axes", titlelocation="left", titlesize=11, titlepad=10, axisbelow=True)
matplotlib.rc("axes.spines", top=False, right=False, left=False)
matplotlib.rc("ytick.major", size=0)


def scores(run: Run) -> Figure:
    """A bar for fuse8 and a mark for each peer, case by case."""
    run = run.keep(lambda cell: shape_of(cell) == HEADLINE)
    if not (own := run.select(provider="fuse8")):
        raise InputError(f"the peers' chart needs core cases at {HEADLINE}")
    rows = range(len(own))
    figure = Figure(figsize=(9, 1.6 + 0.29 * len(own)), layout="constrained")
    axes = figure.add_subplot(title=f"{HEADLINE} on {run.describe()}")
    handles = [axes.barh(rows, list(map(figure_of, own)), 0.72, color=BAR, label="fuse8")]
    # Each peer has a lane of its own, so that equal scores do not hide each other.
    for lane, (peer, (marker, color)) in enumerate(PEER_MARKS.items()):
        if found := {cell["case"]: cell["score"] for cell in run.select(provider=peer).having()}:
            theirs = [found.get(cell["case"], math.nan) for cell in own]
            places = [row + 0.1 * (lane - 1.5) for row in rows]
            handles += axes.plot(theirs, places, marker, color=color, markersize=6, label=title_of(peer))
    if any(QUOTED_SCORE in cell for cell in own):
        quoted = [cell.get(QUOTED_SCORE, math.nan) for cell in own]
        handles += axes.plot(quoted, rows, "D", color=INK, mfc="none", markersize=7, label=QUOTED_TITLE)

    right = max(1, axes.dataLim.x1) + 0.02
    for row, cell in enumerate(own):
        text = f"{cell['score']:.2f}" if cell["status"] == "passed" else cell["status"]
        axes.text(right + 0.01, row, text, color=BLUE, fontweight="bold", va="center")
    axes.text(right + 0.01, -0.85, "fuse8", color=BLUE, va="center")
    axes.axvline(1, color=INK, linewidth=0.8)
    axes.set_yticks(rows, [cell["case"] for cell in own], fontfamily="monospace")
    axes.set(xlim=(0, right), ylim=(len(own) - 0.4, -0.6))
    axes.set_xlabel("Score: time of a copy of the same bytes ÷ time of the operation")
    axes.grid(axis="x", color=GRID)
    figure.legend(handles=handles, loc="outside lower center", ncols=3, frameon=False)
    return figure


def widths(run: Run) -> Figure:
    """A panel for each case. A refusal leaves a gap in the line."""
    figure = Figure(figsize=(9, 5.5), layout="constrained")
    figure.suptitle(f"Score by width on {run.describe()}", fontsize=11)
    lines = [("cudnn", GREEN, 0.9)] if run.select(provider="cudnn") else []
    for case, axes in zip(WIDTH_CASES, figure.subplots(2, 2, sharex=True, sharey=True).flat, strict=True):
        for provider, color, weight in (*lines, ("fuse8", BLUE, 1.5)):
            cells = sorted(run.select(case=case, provider=provider), key=lambda cell: cell["cols"])
            points = [cell["cols"] for cell in cells], list(map(figure_of, cells))
            line = ".-" if len(cells) < 30 else "-"  # Hundreds of marks would swell the file.
            axes.plot(*points, line, color=color, linewidth=weight, label=title_of(provider))
        axes.set_xscale("log", base=2)
        axes.set_xticks([64, 256, 1024, 4096, 16384], ["64", "256", "1024", "4096", "16384"])
        axes.set(title=case, ylim=(0, max([1, *map(figure_of, run.having())]) + 0.05))
        axes.grid(color=GRID)
    figure.legend(*axes.get_legend_handles_labels(), loc="outside lower center", ncols=2, frameon=False)
    return figure


def steps(run: Run) -> Figure:
    """For each model, the speed of fuse8's default over that of its fastest peer."""
    timed = run.select(provider="fuse8", status="passed")
    pairs = [(own, best) for own in timed if (best := run.fastest(own["case"], "bf16", *YARDSTICK))]
    if not pairs:
        raise InputError("no model has a time for both fuse8's default and a peer")

    figure = Figure(figsize=(9, 1.3 + 0.6 * len(pairs)), layout="constrained")
    axes = figure.add_subplot(title=f"Forward, loss and backward on {run.header['device']}")
    for row, (own, best) in enumerate(pairs):
        ms, peer_ms, peer = own["time_us"] / 1e3, best["time_us"] / 1e3, title_of(best["provider"])
        ours = axes.barh(row - 0.2, peer_ms / ms, 0.38, color=BLUE)
        theirs = axes.barh(row + 0.2, 1, 0.38, color=GRID)
        axes.bar_label(ours, [f"{peer_ms / ms:.2f}×"], padding=4, color=BLUE, fontweight="bold")
        axes.text(0.01, row - 0.2, f"{ms:.0f} ms", color="white", va="center", fontsize=9)
        axes.text(0.01, row + 0.2, f"{peer_ms:.0f} ms, {peer}", color=INK, va="center", fontsize=9)
    axes.set_yticks(range(len(pairs)), [own["title"] for own, _ in pairs])
    axes.set(xlim=(0, 1.08 * axes.dataLim.x1), ylim=(len(pairs) - 0.5, -0.5))
    axes.set_xlabel("Tokens a second, relative to the fastest peer")
    labels = ["fuse8: convert(model), not compiled", "The fastest peer"]
    figure.legend([ours, theirs], labels, loc="outside lower center", ncols=2, frameon=False)
    return figure


def svg(figure: Figure) -> str:
    text = io.StringIO()
    figure.savefig(text, format="svg", metadata={"Date": None})
    return text.getvalue()
