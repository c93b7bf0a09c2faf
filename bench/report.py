"""Draws the charts and fills in the tables of the pages under docs/, from the JSON of benchmark runs."""

import argparse
import sys
from pathlib import Path

import charts
import layer_results
import step_results
from layer_tables import layers_tables
from results import HEADLINE, OWN, InputError, Run
from score_tables import models_table, peers_table, scores_table


def splice(page: str, name: str, text: str) -> str:
    """Replaces what stands between the markers of `name`."""
    begin, end = f"<!-- {name}:begin -->", f"<!-- {name}:end -->"
    if page.count(begin) != 1 or page.count(end) != 1 or page.index(end) < page.index(begin):
        raise InputError(f"the page needs one {begin}, and one {end} after it")
    return f"{page[: page.index(begin)]}{begin}\n\n{text}\n\n{page[page.index(end) :]}"


def report_scores(results: Path, docs: Path) -> None:
    run = Run.load(results)
    if not run.by_case(OWN, HEADLINE):
        raise InputError(f"{results} has no core case at {HEADLINE}")
    path = docs / "performance.md"
    page = splice(path.read_text(encoding="utf-8"), "scores", scores_table(run))
    path.write_text(splice(page, "peers", peers_table(run)), encoding="utf-8")
    charts.save(charts.scores_chart(run), docs / "img" / "scores.svg")


def report_models(results: Path, docs: Path) -> None:
    run, path = Run.load(results), docs / "performance.md"
    if not run.select(OWN, "model"):
        raise InputError(f"{results} has no model case")
    path.write_text(splice(path.read_text(encoding="utf-8"), "models", models_table(run)), encoding="utf-8")


def report_layers(results: Path, docs: Path) -> None:
    tables = layers_tables(layer_results.load(results))
    path = docs / "pytorch.md"
    path.write_text(splice(path.read_text(encoding="utf-8"), "layers", tables), encoding="utf-8")


def report_steps(results: list[Path], docs: Path) -> None:
    run = step_results.load(results)
    charts.save(charts.steps_chart(run), docs / "img" / "steps.svg")
    tables = step_results.steps_tables(run)
    path = docs / "pytorch.md"
    path.write_text(splice(path.read_text(encoding="utf-8"), "steps", tables), encoding="utf-8")


def main(arguments: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--results", type=Path, metavar="FILE", help="from peers.py or `fuse8 bench`: tables and scores.svg")
    add("--models", type=Path, metavar="FILE", help="from `fuse8 bench --cases model`: their table")
    add("--widths", type=Path, metavar="FILE", help="from `fuse8 bench --widths`: widths.svg")
    add("--layers", type=Path, metavar="FILE", help="from layers.py: tables of pytorch.md")
    add(
        "--steps",
        type=Path,
        nargs="+",
        metavar="FILE",
        help="from steps.py: tables of pytorch.md, and steps.svg",
    )
    add("--docs", type=Path, default=Path(__file__).resolve().parents[1] / "docs", metavar="FOLDER")
    options = parser.parse_args(arguments)
    if not (options.results or options.models or options.widths or options.layers or options.steps):
        parser.error("give at least one of --results, --models, --widths, --layers and --steps")
    try:
        if options.results:
            report_scores(options.results, options.docs)
        if options.models:
            report_models(options.models, options.docs)
        if options.widths:
            charts.save(charts.widths_chart(Run.load(options.widths)), options.docs / "img" / "widths.svg")
        if options.layers:
            report_layers(options.layers, options.docs)
        if options.steps:
            report_steps(options.steps, options.docs)
    except (InputError, OSError) as error:
        sys.exit(f"report.py: {error}")


if __name__ == "__main__":
    main()
