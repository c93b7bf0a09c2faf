"""Markdown tables: the manual's short ones, and those with every figure of a run."""

import math
import re
from collections.abc import Callable, Iterable, Iterator

from bench.contenders import CONTENDERS, title_of
from bench.results import QUOTED_SCORE, QUOTED_TITLE, Cell, Run, figure_of, geometric_mean, place_of, shape_of
from bench.steps import HEADLINES, YARDSTICK
from bench.targets import Target

Entry = tuple[object, object, object]  # A row, a column, and what stands there.

# The first pattern that a case's name matches gives its family.
FAMILIES = {
    "Norm forward, rowwise": "_fwd(_fp8)?$",
    "Norm forward, transposed or block-scaled": "_fwd",
    "Norm backward": "_bwd",
    "Transposes": "^transpose|^fp8_t",
    "Activations with a cast": "^(ge|si|swi|re)g?lu",
    "Activation gradients with a cast": "lu(_|$)",
    "Casts, block-scaled": "block|mxfp8",
    "Casts, one scale": "cast",
}
KINDS = {"gemm": "GEMMs", "attention": "Attention", "fuse8": "fuse8", "rest": "Rest"}
# For a cell's key: its column, its unit and its format.
FIGURES = {
    "score": ("Score", 1, "{:.2f}"),
    "time_us": ("ms", 1e3, "{:.3f}"),
    "spread": ("Spread", 1, "{:.1%}"),
    "speed_up": ("Speed-up", 1, "{:.2f}×"),
    "peak_bytes": ("Peak GiB", 2**30, "{:.2f}"),
    "saved_bytes": ("Saved MiB", 2**20, "{:.1f}"),
    "host_us": ("Host ms", 1e3, "{:.3f}"),
    **{kind: (title, 1e3, "{:.2f}") for kind, title in KINDS.items()},
    "loss": ("Loss", 1, "{:.3f}"),
    "gradient_norm": ("Gradient norm", 1, "{:.3f}"),
}
NOTES = {
    "message": "{status}: {message}",
    "profile_error": "no profile: {profile_error}",
    "recompiles": "graphs compiled anew for the full model: {recompiles}",
    "graph_breaks": "graph breaks: {graph_breaks}",
    "leftover_gib": "{leftover_gib} GiB left by earlier models, and not counted",
}


def grid(corner: str, entries: Iterable[Entry]) -> str:
    """Rows and columns come in the order of their first entries."""
    texts = {(row, column): text for row, column, text in entries}
    rows, columns = (dict.fromkeys(key[axis] for key in texts) for axis in (0, 1))
    lines: list[list[object]] = [[corner, *columns], [":--", *("--:" for _ in columns)]]
    lines += [[row, *(texts.get((row, column), "") for column in columns)] for row in rows]
    return "\n".join(f"| {' | '.join(map(str, line))} |" for line in lines)


def notes(run: Run) -> list[str]:
    """One line for all the cells of a provider that say the same."""
    places: dict[tuple[str, str], list[str]] = {}
    for cell in run:
        for text in (text.format(**cell) for key, text in NOTES.items() if cell.get(key)):
            places.setdefault((cell["provider"], text), []).append(cell.get("title", place_of(cell)))
    return [
        f"{title_of(provider)} ({found[0]}{f' and {len(found) - 1} more' if found[1:] else ''}): {text}"
        for (provider, text), found in places.items()
    ]


def mean(run: Run) -> str:
    """Three digits, so that rounding lifts no mean over its target."""
    return f"{geometric_mean(map(figure_of, run.having())):.3f}".replace("nan", "–")


def lowest(run: Run, where: Callable[[Cell], object] = shape_of) -> str:
    worst = min(run.having(), key=figure_of, default=None)
    return f"{worst['score']:.2f} at {where(worst)}" if worst else "–"


def family_of(cell: Cell) -> str:
    return next((name for name, pattern in FAMILIES.items() if re.search(pattern, cell["case"])), "Others")


def scores(run: Run) -> Iterator[Entry]:
    own = run.select(provider="fuse8")
    groups = {f"**All {group} cases**": cells for group, cells in own.by("group").items()}
    for name, cells in (dict.fromkeys(FAMILIES, Run({})) | own.by(family_of) | groups).items():
        if regular := cells.select(shapes="regular"):
            yield name, "Regular shapes", mean(regular)
            yield name, "Lowest of those", lowest(regular)
            yield name, "Small and ragged", mean(cells.select(shapes="small+ragged"))


def models(run: Run) -> Iterator[Entry]:
    own = run.select(provider="fuse8")
    for name, cells in (own.by(lambda cell: f"`{cell['case']}`") | {"**All**": own}).items():
        yield name, "Geometric mean", mean(cells)
        yield name, "Lowest", lowest(cells)


def peers(run: Run) -> Iterator[Entry]:
    regular = run.select(shapes="regular")
    own = regular.select(provider="fuse8")
    regular += [c | {"provider": QUOTED_TITLE, "score": c[QUOTED_SCORE]} for c in own if QUOTED_SCORE in c]
    for name, cells in regular.by("provider").items():
        if name != "fuse8":
            served = cells.having().by(place_of)
            same = Run({}, (cell for cell in own if place_of(cell) in served))
            yield title_of(name), "Regular cells served", len(served)
            yield title_of(name), "Geometric mean", mean(cells)
            yield title_of(name), "fuse8 on the same cells", mean(same)


def widths(run: Run) -> Iterator[Entry]:
    for name, cells in run.by(lambda cell: f"`{cell['case']}`").items():
        own, cudnn = cells.select(provider="fuse8"), cells.select(provider="cudnn").having()
        yield name, "Geometric mean", mean(own)
        yield name, "Lowest", lowest(own, lambda cell: cell["cols"])
        ours = {cell["cols"]: cell["score"] for cell in own.having()}
        if gaps := [(c["score"] - ours[c["cols"]], c["cols"]) for c in cudnn if c["cols"] in ours]:
            gap, width = max(gaps)
            served = f" ({len(cudnn)} of {len(own)} widths)" if len(cudnn) < len(own) else ""
            yield name, "cuDNN's mean", mean(cudnn) + served
            yield name, "Most behind cuDNN", f"{gap:.3f} at {width}" if gap > 0 else "never"


def derive(run: Run) -> Run:
    """The cells of layers or steps in the contenders' order, with the figures that follow from their own."""
    cells = Run(run.header)
    for cell in sorted(run, key=lambda cell: list(CONTENDERS).index(cell["provider"])):
        plain = "bf16_one_thread" if CONTENDERS[cell["provider"]].one_thread else "bf16"
        rivals = HEADLINES.get(cell["provider"], YARDSTICK) if cell["group"] == "step" else (plain,)
        figures = {"speed_up": Target((cell["provider"],), rivals).ratio(run, cell["case"])}
        if rounds := cell.get("rounds_us"):
            figures["spread"] = (max(rounds) - min(rounds)) / cell["time_us"]
        for kind in KINDS if "kernels" in cell else ():
            figures[kind] = sum(kernel["time_us"] for kernel in cell["kernels"] if kernel["kind"] == kind)
        cells.append(cell | figures)
    return cells


def show(cell: Cell, key: str, form: str = "") -> str:
    _, unit, usual = FIGURES[key]
    return "–" if math.isnan(value := figure_of(cell, key)) else (form or usual).format(value / unit)


def times(run: Run, beside: str, form: str = "") -> Iterator[Entry]:
    yield from (("Tokens a step", cell["title"], cell["tokens"]) for cell in run)
    for cell in derive(run):
        text = f"{show(cell, 'time_us', form)} ({show(cell, beside, form)})".removesuffix(" (–)")
        yield title_of(cell["provider"]), cell["title"], text


def steps(run: Run) -> Iterator[Entry]:
    yield from times(run, "peak_bytes", "{:.1f}")
    own = derive(run).keep(lambda cell: cell["provider"] in HEADLINES)
    yield from (("**fuse8's speed-up**", cell["title"], f"**{show(cell, 'speed_up')}**") for cell in own)
    for kind, title in KINDS.items():
        yield from ((f"Its kernels: {title}", cell["title"], show(cell, kind, "{:.1f}")) for cell in own)


def layers(run: Run) -> Iterator[Entry]:
    yield from times(run, "speed_up")
    for cell in run.having("saved_bytes").keep(lambda cell: cell["provider"] in ("bf16", "current")):
        yield f"Saved MiB: {title_of(cell['provider'])}", cell["title"], show(cell, "saved_bytes")


def _all_scores(run: Run) -> Iterator[Entry]:
    for cell in run:
        text = show(cell, "score") if cell["status"] == "passed" else cell["status"]
        case = f"`{cell['case']}`"
        # Widths are too many for columns.
        yield (cell["cols"], case, text) if "swept" in cell else (case, shape_of(cell), text)


def _all_figures(run: Run) -> Iterator[Entry]:
    for key, (column, _, _) in FIGURES.items():
        yield from ((title_of(cell["provider"]), column, show(cell, key)) for cell in derive(run).having(key))


def _profile(cell: Cell, count: int) -> Iterator[Entry]:
    for rank, kernel in enumerate(cell["kernels"][:count], 1):
        figures = {"Kind": kernel["kind"], "Count": kernel["count"], "µs": f"{kernel['time_us']:.1f}"}
        yield from ((f"{rank}. {kernel['name']}", column, text) for column, text in figures.items())


def everything(run: Run, top_kernels: int = 0) -> str:
    if "title" in run[0]:
        grids = [grid(title, _all_figures(cells)) for title, cells in run.by("title").items()]
    else:  # Model cases have shapes of their own.
        parts = run.by(lambda c: (c["provider"], c.get("setting", ""), "swept" in c, c["group"] == "model"))
        grids = [grid(f"{title_of(k[0])} {k[1]}".strip(), _all_scores(cells)) for k, cells in parts.items()]
    for cell in run.keep(lambda cell: top_kernels and "kernels" in cell):
        title = f"{place_of(cell)}, {cell['provider']}: {sum(k['count'] for k in cell['kernels'])} launches"
        grids.append(grid(title, _profile(cell, top_kernels)))
    return "\n\n".join([f"{run.describe()}.", *grids, *notes(run)])
