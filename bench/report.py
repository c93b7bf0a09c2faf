"""Prints the tables of result files, or writes the manual's tables and charts from them."""

import argparse
from pathlib import Path

from bench import tables
from bench.kernels import PEERS
from bench.results import InputError, Run, place_of
from bench.steps import SPECIAL

# Each block's page, the corner of its table, and its chart under img/. Its table has its name.
BLOCKS = {
    "scores": ("performance.md", "Cases", None),
    "models": ("performance.md", "Case", None),
    "peers": ("performance.md", "Peer", "scores"),
    "widths": ("performance.md", "Case", "widths"),
    "steps": ("training-speed.md", "ms (peak GiB)", "steps"),
    "layers": ("training-speed.md", "ms (speed-up over BF16 eager)", None),
}


def table_of(name: str, run: Run) -> str:
    """Dense models have a table of their own."""
    parts = run.by(lambda cell: cell["case"] in SPECIAL).values()
    return "\n\n".join(tables.grid(BLOCKS[name][1], getattr(tables, name)(part)) for part in parts)


def blocks_of(run: Run) -> dict[str, Run]:
    """The blocks that a run can fill, each with its cells."""
    usual = run.keep(lambda cell: "swept" not in cell and cell["group"] != "model")
    regular = usual.select(shapes="regular").by("group")
    has_peers = any(cell["provider"] in PEERS for cell in regular.get("core", ()))
    blocks = {
        "scores": usual if {"core", "recipe"} <= regular.keys() else None,
        "models": run.select(group="model").keep(lambda cell: "swept" not in cell),
        "peers": usual.select(group="core") if has_peers else None,
        "widths": run.select(swept=True),
        "steps": run.select(group="step"),
        "layers": run.select(group="layer"),
    }
    return {name: cells for name, cells in blocks.items() if cells}


def join(earlier: Run, later: Run) -> Run:
    """Each case and shape comes whole from the later run, since times compare only within a run."""
    if earlier.describe() != later.describe():
        raise InputError(f"cannot join runs on '{earlier.describe()}' and on '{later.describe()}'")
    places = {place_of(cell) for cell in later}
    return Run(later.header, earlier.keep(lambda cell: place_of(cell) not in places) + later)


def splice(page: str, name: str, text: str) -> str:
    begin, end = f"<!-- {name}:begin -->", f"<!-- {name}:end -->"
    if page.count(begin) != 1 or page.count(end) != 1 or page.index(end) < page.index(begin):
        raise InputError(f"{BLOCKS[name][0]} needs one {begin}, and one {end} after it")
    return f"{page[: page.index(begin)]}{begin}\n\n{text}\n\n{page[page.index(end) :]}"


def write(paths: list[Path], docs: Path) -> None:
    from bench import charts  # Only this needs matplotlib.

    sources: dict[str, Run] = {}
    for path in paths:
        if not (blocks := blocks_of(Run.load(path))):
            raise InputError(f"{path} has the cells of none of the manual's blocks")
        sources |= {name: join(sources.get(name, run), run) for name, run in blocks.items()}
    # Everything is made before anything is written, so that an error leaves the manual as it was.
    texts: dict[Path, str] = {}
    for name, run in sources.items():
        page, _, chart = BLOCKS[name]
        # Of kernels, a peer's refusals are too many for the manual.
        notes = tables.notes(run.keep(lambda cell: cell["provider"] == "fuse8" or "title" in cell))
        old = texts.get(docs / page) or (docs / page).read_text(encoding="utf-8")
        texts[docs / page] = splice(
            old, name, "\n\n".join([f"{run.describe()}.", table_of(name, run), *notes])
        )
        if chart:
            texts[docs / "img" / f"{chart}.svg"] = charts.svg(getattr(charts, chart)(run))
    for path, text in texts.items():
        path.parent.mkdir(exist_ok=True)
        path.write_text(text, encoding="utf-8")
    print(f"wrote {', '.join(sources)}")


def report(options: argparse.Namespace) -> None:
    if options.write:
        write(options.files, options.docs)
        return
    for run in map(Run.load, options.files):
        means = [table_of(name, cells) for name, cells in blocks_of(run).items()]
        print(tables.everything(run, options.profile), *means, sep="\n\n", end="\n\n")
