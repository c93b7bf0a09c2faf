"""The Markdown tables of the performance page."""

from results import (
    HEADLINE,
    OWN,
    PROVIDER_TITLES,
    QUOTED_SCORE,
    REGULAR,
    SHAPE_CLASSES,
    Cell,
    Run,
    mean_of,
    score_of,
    scores_of,
    shape_of,
)

Row = list[str]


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


def scores_table(run: Run) -> str:
    """fuse8's scores by case and shape, then their geometric means by class of shape."""
    cells = {(cell["case"], shape_of(cell)): cell for cell in run.select(OWN)}
    shapes = list(dict.fromkeys(shape for _, shape in cells))
    scores = [
        [f"`{case}`", *(_text(cells.get((case, shape))) for shape in shapes)]
        for case in dict.fromkeys(case for case, _ in cells)
    ]
    means = [
        [f"{group.capitalize()} cases"]
        + [
            _mean([cell for cell in run.select(OWN, group) if shape_of(cell) in members])
            for members in SHAPE_CLASSES.values()
        ]
        for group in dict.fromkeys(cell["group"] for cell in cells.values())
    ]
    return "\n\n".join(
        [
            f"{run.describe()}.",
            markdown(["Case", *map(str, shapes)], scores),
            markdown(["Geometric mean", *(name.capitalize() for name in SHAPE_CLASSES)], means),
        ]
    )


def _peer_mean_row(title: str, served: list[Cell], scores: list[float], own: list[Cell]) -> Row:
    keys = {(cell["case"], shape_of(cell)) for cell in served}
    same = [cell for cell in own if (cell["case"], shape_of(cell)) in keys]
    return [title, str(len(served)), _number(mean_of(scores), 3), _mean(same)]


def peers_table(run: Run) -> str:
    """Every provider at the headline shape, then each peer's mean over the regular cells it serves."""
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
        ]
    )
