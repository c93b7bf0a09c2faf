"""Tests of the report, the JSON and the plan of a peer run. They need neither PyTorch nor a GPU."""

from pathlib import Path

import pytest

import peers
import report
from cases import CASES, split_rows
from results import HEADLINE, QUOTED_SCORE, Cell, InputError, Outcome, Run, Shape, peer_cell
from score_tables import models_table, peers_table, scores_table

PAGE = "top\n<!-- scores:begin -->old<!-- scores:end -->\n<!-- peers:begin -->\n<!-- peers:end -->\nend\n"


def own_cell(case: str, shape: Shape, score: float) -> Cell:
    cell: Cell = {"case": case, "group": "core", "rows": shape.rows, "cols": shape.cols, "provider": "fuse8"}
    return cell | {"status": "passed", "bytes": 10**8, "copy_us": 40, "score": score, QUOTED_SCORE: 0.5}


@pytest.fixture
def run() -> Run:
    header = {"device": "Card", "processors": 2, "versions": {}, "input": "bf16", "output": "e4m3"}
    own = [
        own_cell("ln_fwd", Shape(4099, 3001), 0.6),
        own_cell("ln_fwd", HEADLINE, 1.0),
        own_cell("cast_t", HEADLINE, 0.81),
    ]
    others = [
        peer_cell(own[0], "eager", Outcome("passed", time_us=400)),
        peer_cell(own[1], "eager", Outcome("passed", time_us=80)),
        peer_cell(own[2], "eager", Outcome("failed", "amax is wrong", 10)),
        peer_cell(own[1], "liger", Outcome("refused", 'no "kernel"')),
        peer_cell(own[1], "compile", Outcome("skipped", "late")),
    ]
    return Run(header, own + others)


def test_a_peer_is_scored_by_the_copy_of_its_cell(run: Run) -> None:
    cell = run.by_case("eager", HEADLINE)["ln_fwd"]
    assert (cell["score"], cell["gb_per_s"]) == (0.5, 1250)


def test_json_survives_a_round_trip(run: Run, tmp_path: Path) -> None:
    run.save(tmp_path / "run.json")
    assert Run.load(tmp_path / "run.json") == run


def test_a_new_measurement_replaces_the_old(run: Run) -> None:
    run.put(peer_cell(run.cells[1], "liger", Outcome("passed", time_us=50)))
    assert [cell["score"] for cell in run.select("liger")] == [0.8]


@pytest.mark.parametrize("text", ["", "[]", '{"cells": []}'])
def test_other_files_are_refused(text: str, tmp_path: Path) -> None:
    (tmp_path / "run.json").write_text(text)
    with pytest.raises(InputError):
        Run.load(tmp_path / "run.json")


def test_scores_have_a_mean_for_each_class_and_ignore_sweeps(run: Run) -> None:
    run.cells.append(own_cell("cast_t", HEADLINE, 0.1) | {"setting": "lead=0"})
    table = scores_table(run)
    assert "| `cast_t` |  | 0.81 |" in table
    assert "| Core cases | 0.900 | – | 0.600 |" in table


def test_a_peer_is_compared_on_the_regular_cells_it_serves(run: Run) -> None:
    table = peers_table(run)
    assert "| `ln_fwd` | 1.00 | 0.50 |  | – | 0.50 |" in table
    assert "| `cast_t` | 0.81 | wrong |  |  | 0.50 |" in table
    assert "| PyTorch eager | 1 | 0.500 | 1.000 |" in table
    assert "| TransformerEngine (quoted) | 2 | 0.500 | 0.900 |" in table


def test_each_cell_names_its_best_correct_peer(run: Run) -> None:
    run.put(peer_cell(run.cells[1], "liger", Outcome("passed", time_us=50)))
    table = peers_table(run)
    assert "| `ln_fwd` | 0.10e / 0.50 | 0.80l / 0.50 |" in table
    assert "| `cast_t` |  | – / 0.50 |" in table


@pytest.mark.parametrize("page", ["", PAGE + PAGE, "<!-- scores:end --><!-- scores:begin -->"])
def test_splice_needs_one_pair_of_markers(page: str) -> None:
    with pytest.raises(InputError):
        report.splice(page, "scores", "new")


def test_report_keeps_the_prose_and_repeats_itself(run: Run, tmp_path: Path) -> None:
    results, page = tmp_path / "run.json", tmp_path / "performance.md"
    run.save(results)
    page.write_text(PAGE)
    written = []
    for _ in range(2):
        report.main(["--results", str(results), "--widths", str(results), "--docs", str(tmp_path)])
        files = (page, tmp_path / "img/scores.svg", tmp_path / "img/widths.svg")
        written.append([file.read_text(encoding="utf-8") for file in files])
    assert written[0] == written[1]
    text, scores, widths = written[0]
    assert text.startswith("top\n") and text.endswith("\nend\n") and "old" not in text
    assert "not measured in this run" in scores
    assert "ln_fwd: least 0.60, at 3001" in widths


def test_the_plan_takes_the_headline_first(run: Run) -> None:
    jobs = peers.plan(run, peers.parse_arguments(["--results", "unused"]))
    assert [(job.provider, job.name, job.shape == HEADLINE) for job in jobs] == [
        ("eager", "ln_fwd", True),
        ("eager", "cast_t", True),
        ("liger", "ln_fwd", True),
        ("compile", "ln_fwd", True),
        ("compile", "cast_t", True),
        ("eager", "ln_fwd", False),
        ("liger", "ln_fwd", False),
    ]


def test_peers_refuse_results_from_another_device(run: Run, tmp_path: Path) -> None:
    run.save(tmp_path / "run.json")
    with pytest.raises(SystemExit, match="from Card"):
        peers.main(["--results", str(tmp_path / "run.json"), "--device", "cpu"])


def test_the_cases_are_those_of_the_command_line_tool() -> None:
    source = (Path(__file__).parents[1] / "cli/cases.cpp").read_text()
    core = source[source.index("kCoreCases") : source.index("kRecipeCases")]
    assert core.split('"')[1::2] == list(CASES)


@pytest.mark.parametrize(("rows", "tensors"), [(1, 1), (40, 3), (4099, 32), (8192, 32)])
def test_rows_are_split_without_loss(rows: int, tensors: int) -> None:
    shares = split_rows(rows)
    assert (sum(shares), len(shares)) == (rows, tensors)
    assert all(share % 16 == 0 for share in shares[:-1])


def test_model_cases_list_their_own_shapes(run: Run) -> None:
    run.cells += [own_cell("rope_fwd", Shape(8, cols), 0.5) | {"group": "model"} for cols in (64, 96)]
    table = models_table(run)
    assert "| `rope_fwd` | 0.50 at 8×64, 0.50 at 8×96 |" in table and "ln_fwd" not in table
