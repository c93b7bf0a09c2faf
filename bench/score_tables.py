"""The Markdown tables of the performance page."""

from collections.abc import Callable

from results import (
    HEADLINE,
    OWN,
    PROVIDER_TITLES,
    QUOTED_SCORE,
    REGULAR,
    SHAPE_CLASSES,
    Cell,
    Run,
    Shape,
    mean_of,
    score_of,
    scores_of,
    shape_of,
)

Row = list[str]

_LETTERS = {"cudnn": "c", "eager": "e", "compile": "t", "liger": "l"}


def markdown(header: Row, rows: list[Row]) -> str:
    rule = [":--"] + ["--:"] * (len(header) - 1)
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, rule, *rows))


def _number(score: float | None, digits: int = 2) -> str:
    return "–" if score is None else f"{score:.{digits}f}"


def _text(cell: Cell | None) -> str:
    if cell is None or cell["status"] == "skipped":
        return ""
    return "wrong" if cell["status"] == "failed" else _number(score_of(cell))


def _mean(cells: list[Cell]) -> str:
    """Three digits, so that rounding lifts no mean over its target."""
    return _number(mean_of(scores_of(cells)), 3)


def _by_case_and_shape(cells: list[Cell], text: Callable[[Cell], str]) -> str:
    texts = {(cell["case"], shape_of(cell)): text(cell) for cell in cells}
    shapes = list(dict.fromkeys(shape for _, shape in texts))
    rows = [
        [f"`{case}`", *(texts.get((case, shape), "") for shape in shapes)]
        for case in dict.fromkeys(case for case, _ in texts)
    ]
    return markdown(["Case", *map(str, shapes)], rows)


def scores_table(run: Run) -> str:
    """fuse8's scores by case and shape, then their geometric means by class of shape."""
    cells = run.select(OWN, "core") + run.select(OWN, "recipe")
    means = [
        [f"{group.capitalize()} cases"]
        + [
            _mean([cell for cell in run.select(OWN, group) if shape_of(cell) in members])
            for members in SHAPE_CLASSES.values()
        ]
        for group in dict.fromkeys(cell["group"] for cell in cells)
    ]
    return "\n\n".join(
        [
            f"{run.describe()}.",
            _by_case_and_shape(cells, _text),
            markdown(["Geometric mean", *(name.capitalize() for name in SHAPE_CLASSES)], means),
        ]
    )


def models_table(run: Run) -> str:
    """The model cases, each at its own shapes."""
    cells = run.select(OWN, "model")
    rows = [
        [
            f"`{case}`",
            ", ".join(f"{_text(cell)} at {shape_of(cell)}" for cell in cells if cell["case"] == case),
        ]
        for case in dict.fromkeys(cell["case"] for cell in cells)
    ]
    return f"{run.describe()}.\n\n" + markdown(["Case", "Scores"], [*rows, ["Geometric mean", _mean(cells)]])


def _peer_mean_row(title: str, served: list[Cell], scores: list[float], own: list[Cell]) -> Row:
    keys = {(cell["case"], shape_of(cell)) for cell in served}
    same = [cell for cell in own if (cell["case"], shape_of(cell)) in keys]
    return [title, str(len(served)), _number(mean_of(scores), 3), _mean(same)]


def _best_peers(run: Run) -> str:
    best: dict[tuple[str, Shape], tuple[float, str]] = {}
    for provider, letter in _LETTERS.items():
        for cell in run.select(provider, "core"):
            if score := score_of(cell):
                key = (cell["case"], shape_of(cell))
                best[key] = max(best.get(key, (0.0, "")), (score, letter))

    def text(own: Cell) -> str:
        score, letter = best.get((own["case"], shape_of(own)), (None, ""))
        return f"{_number(score)}{letter} / {_number(own.get(QUOTED_SCORE))}"

    letters = ", ".join(f"{letter} {PROVIDER_TITLES[provider]}" for provider, letter in _LETTERS.items())
    legend = f"For every shape, the best peer of this run ({letters}), then TransformerEngine's quoted score:"
    return f"{legend}\n\n{_by_case_and_shape(run.select(OWN, 'core'), text)}"


def peers_table(run: Run) -> str:
    """Every provider at the headline shape, each peer's mean where it serves, and each cell's best peer."""
    quoted_title = "TransformerEngine (quoted)"
    columns = {provider: run.by_case(provider, HEADLINE) for provider in run.providers()}
    scores = [
        [
            f"`{case}`",
            *(_text(column.get(case)) for column in columns.values()),
            _number(cell.get(QUOTED_SCORE)),
        ]
        for case, cell in columns[OWN].items()
    ]

    own = [cell for cell in run.select(OWN, "core") if shape_of(cell) in REGULAR]
    means = []
    for provider in run.providers()[1:]:
        served = [c for c in run.select(provider, "core") if shape_of(c) in REGULAR and score_of(c)]
        means.append(_peer_mean_row(PROVIDER_TITLES[provider], served, scores_of(served), own))
    quoted = [cell for cell in own if QUOTED_SCORE in cell]
    means.append(_peer_mean_row(quoted_title, quoted, [cell[QUOTED_SCORE] for cell in quoted], own))

    notes = [
        f"{PROVIDER_TITLES[provider]} ran `{case}` {cell['message']}."
        for provider, column in columns.items()
        for case, cell in column.items()
        if score_of(cell) and "message" in cell
    ]
    legend = (
        "– means refused or missing; an empty cell was not measured. "
        "TransformerEngine's scores are quoted from an earlier run on an H100."
    )
    return "\n\n".join(
        [
            f"{HEADLINE} on {run.describe()}.",
            markdown(["Case", *(PROVIDER_TITLES[provider] for provider in columns), quoted_title], scores),
            " ".join([legend, *notes]),
            markdown(["Peer", "Regular cells served", "Geometric mean", "fuse8 on the same cells"], means),
            _best_peers(run),
        ]
    )
