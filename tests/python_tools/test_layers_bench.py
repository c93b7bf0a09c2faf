"""bench/layers.py on the CPU: its accounting, its verdicts and its tables."""

import functools
import gc
import json
import time
import weakref

import pytest
import torch

import layer_results
import layers
import report
from host_process import ContenderError, Worker
from layer_cases import BF16, COMPARISONS, OWN_EAGER
from layer_trial import Trial, count_saved

PAGE = "top\n<!-- layers:begin -->stale<!-- layers:end -->\nend\n"


def row(ms, saved_bytes):
    return {"ms": ms, "rounds_ms": [ms], "activation_bytes": saved_bytes, "saved_bytes": saved_bytes}


@pytest.fixture
def run():
    rows = {
        "BF16 eager": row(12, 1000),
        "BF16 compiled": row(8.999, 900),
        "torchao float8 compiled": {"error": "ImportError: no torchao"},
        "fuse8 current eager": row(7, 100),
        "fuse8 delayed eager": row(6, 750),
        "fuse8 block eager": {"error": "RuntimeError: no product"},
    }
    comparisons = {"mlp_gelu": {"title": "MLP", "tokens": 600, "rows": rows}}
    return {"device": "Card", "versions": {"torch": "2.11"}, "method": "Fair.", "comparisons": comparisons}


def test_the_fastest_recipe_is_judged_and_a_missing_rival_is_no_win(run):
    verdicts = [(verdict.best, verdict.met) for verdict in layer_results.judge(run)]
    assert verdicts == [("fuse8 delayed eager", False), ("", False), ("fuse8 delayed eager", True)]


def test_the_report_splices_tables_and_errors(run, tmp_path):
    layer_results.save(run, tmp_path / "run.json")
    (tmp_path / "pytorch.md").write_text(PAGE)
    report.main(["--layers", str(tmp_path / "run.json"), "--docs", str(tmp_path)])
    page = (tmp_path / "pytorch.md").read_text(encoding="utf-8")
    assert page.startswith("top\n") and page.endswith("\nend\n") and "stale" not in page
    assert "Card; torch 2.11." in page
    assert "| fuse8 delayed eager | 6.000 | 0.0% | 2.00× | 100,000 |" in page
    assert "| 1.49× | 1.50× | missed |" in page
    assert "| 25.0% less | 25.0% less | met |" in page
    assert "fuse8 block eager failed: `RuntimeError: no product`" in page


@pytest.mark.parametrize("text", ["", "[]", '{"comparisons": {}}'])
def test_the_report_refuses_other_files(text, tmp_path):
    (tmp_path / "run.json").write_text(text)
    with pytest.raises(SystemExit, match=r"run\.json"):
        report.main(["--layers", str(tmp_path / "run.json"), "--docs", str(tmp_path)])


def test_saved_storages_count_once_and_by_kind():
    class Keep(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.save_for_backward(x, x[:1], weight, weight.t().contiguous().to(torch.float8_e4m3fn))
            return x.clone()

    model = torch.nn.Linear(3, 5, bias=False)
    counts = count_saved(model, lambda: Keep.apply(torch.ones(7, 3), model.weight))
    assert counts == {
        "activation_bytes": 84,
        "weight_copy_bytes": 15,
        "parameter_bytes": 60,
        "saved_bytes": 99,
    }


def test_counting_keeps_nothing_alive():
    model = torch.nn.Sequential(torch.nn.Linear(3, 5), torch.nn.GELU(), torch.nn.Linear(5, 3))
    weight = weakref.ref(model[0].weight)
    count_saved(model, functools.partial(model, torch.ones(7, 3)))
    del model
    gc.collect()
    assert weight() is None


@pytest.mark.parametrize("name", ["mlp_gelu", "mlp_swiglu"])
def test_contenders_compute_the_same_function(name):
    plain, fused = (
        torch.tensor(Trial(COMPARISONS[name].tiny(), contender, "cpu").inspect()["sample"])
        for contender in (BF16, OWN_EAGER[0])
    )
    assert 0 < (fused - plain).norm() / plain.norm() < 0.2


def test_a_worker_that_overruns_is_stopped(tmp_path):
    worker = Worker("layer_trial", BF16, "cpu", tmp_path / "lock")
    with pytest.raises(ContenderError, match="time limit came during"):
        worker.call("describe", deadline=time.monotonic() + 0.05)
    assert not worker.is_running()


def test_a_whole_run_writes_json_and_checks_its_target(tmp_path, monkeypatch, capsys):
    # A verdict at this size is chance, so this one is fixed.
    missed = layer_results.Verdict("layer_norm", COMPARISONS["layer_norm"].targets[0])
    monkeypatch.setattr(layer_results, "judge", lambda _: [missed])
    path = tmp_path / "run.json"
    small = ["--device", "cpu", "--tiny", "--only", "layer_norm", "--rounds", "2"]
    with pytest.raises(SystemExit, match="targets not met: 1"):
        layers.main([*small, "--json", str(path), "--check", "--profile"])
    rows = json.loads(path.read_text())["comparisons"]["layer_norm"]["rows"]
    assert list(rows) == ["BF16 eager", "fuse8 eager", "BF16 eager, one thread", "fuse8 eager, one thread"]
    assert all("ms" in row for row in rows.values())
    ours = rows["fuse8 eager"]
    assert len(ours["rounds_ms"]) == 2 and ours["gradient_error"] < 0.02
    assert ours["profile"].startswith("host ") and ours["profile"] in capsys.readouterr().out
