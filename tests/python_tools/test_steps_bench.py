"""bench/steps.py on the CPU: its models, its verdicts, its report and a whole run."""

import json
import math

import pytest

import kernel_times
import report
import step_results
import steps
from layer_results import save
from step_cases import BF16, BF16_COMPILED, DEFAULT, MODELS
from step_trial import Host, build

PAGE = "top\n<!-- steps:begin -->stale<!-- steps:end -->\nend\n"


def row(ms, gib):
    figures = {"ms": ms, "rounds_ms": [ms], "peak_bytes": gib * 2**30, "loss": 1, "gradient_norm": 1}
    return figures | {"kernels": [{"name": "nvjet", "kind": "gemm", "count": 1, "ms": ms / 2}]}


def run_of(name, **rows):
    model = {"title": MODELS[name].title, "tokens": 8192, "liger_gib": 12, "rows": rows}
    return {"device": "Card", "versions": {"torch": "2.11"}, "method": "Fair.", "models": {name: model}}


@pytest.mark.parametrize(
    ("name", "billions"),
    {
        "llama_8b": 8.03,
        "llama_1b": 1.236,
        "qwen3": 0.596,
        "gemma3": 1,
        "olmo2": 1.485,
        "pythia": 1.415,
    }.items(),
)
def test_the_models_have_their_published_sizes(name, billions):
    assert build(MODELS[name], BF16, "meta").num_parameters() == pytest.approx(billions * 1e9, rel=1e-3)


@pytest.mark.parametrize("name", ["qwen3", "gemma3", "olmo2", "pythia"])
def test_contenders_take_the_same_step(name):
    host = Host("cpu", None)
    plain, fused = (host.measure(MODELS[name].tiny(), contender, 1) for contender in (BF16, DEFAULT))
    assert plain["loss"] == pytest.approx(math.log(MODELS[name].tiny().vocabulary), rel=0.05)
    assert fused["loss"] == pytest.approx(plain["loss"], rel=0.005)
    assert 0 < abs(fused["gradient_norm"] / plain["gradient_norm"] - 1) < 0.1


def test_kernels_are_sorted_by_kind_and_overlap_counts_once():
    launches = [
        (0, 4_000_000, "nvjet_qqtst_128x256"),
        (3_000_000, 6_000_000, "void fuse8::(anonymous namespace)::cast<1>()"),
        (7_000_000, 8_000_000, "nvjet_qqtst_128x256"),
        (8_000_000, 9_500_000, "pytorch_flash::flash_fwd_kernel<cutlass::bfloat16_t>"),
        (10_000_000, 11_000_000, "triton_poi_fused__scaled_dot_product_flash_attention_0"),
    ]
    kernels = kernel_times.summarize(launches)
    figures = [(kernel["kind"], kernel["count"], kernel["ms"]) for kernel in kernels]
    assert figures == [("gemm", 2, 5), ("fuse8", 1, 2), ("attention", 1, 1.5), ("rest", 1, 1)]
    assert kernels[1]["name"] == "cast<1>()"


def test_targets_go_by_the_faster_peer():
    peers = {"bf16_compiled": row(117, 30), "torchao": row(200, 20)}
    ours = {
        "fuse8": row(100, 22),
        "no_logits": row(90, 12),
        "block": row(118, 1),
        "fuse8_compiled": row(99, 1),
    }
    verdicts = step_results.judge(run_of("qwen3", **peers, **ours))
    assert [(verdict.target, round(verdict.measured, 2), verdict.met) for verdict in verdicts] == [
        ("Speed-up", 1.17, True),
        ("Peak memory over torchao's", 1.1, False),
        ("Speed-up of the block recipe", 0.99, False),
        ("Speed compiled over eager", 1.01, True),
        ("Peak GiB without logits", 12, True),
        ("Speed-up", 1.17, False),
    ]


def test_a_failed_peer_is_no_win():
    run = run_of("qwen3", bf16_compiled=row(500, 30), torchao={"error": "none"}, fuse8=row(100, 1))
    assert [verdict.met for verdict in step_results.judge(run)] == [False] * 3


def test_the_report_joins_runs_of_one_device(tmp_path):
    first = run_of("llama_1b", bf16_compiled=row(150, 30), torchao=row(125, 20), fuse8=row(100, 21))
    second = run_of("qwen3", bf16_compiled=row(90, 9), torchao={"error": "no torchao"}, fuse8=row(60, 8))
    paths = [tmp_path / "first.json", tmp_path / "second.json"]
    for run, path in zip((first, second), paths, strict=True):
        save(run, path)
    (tmp_path / "pytorch.md").write_text(PAGE)
    arguments = ["--steps", *map(str, paths), "--docs", str(tmp_path)]
    report.main(arguments)
    page, chart = ((tmp_path / name).read_text(encoding="utf-8") for name in ("pytorch.md", "img/steps.svg"))
    assert page.startswith("top\n") and page.endswith("\nend\n") and "stale" not in page
    assert "| fuse8 | 100.0 (21.0) | 60.0 (8.0) |" in page
    assert "| **1.25×** | **–** |" in page
    assert "| GEMMs | 50.0 | 30.0 |" in page
    assert "Qwen3 0.6B, torchao float8 compiled: failed: `no torchao`" in page
    assert "1.25×" in chart and "125 ms, torchao float8 compiled" in chart

    save(second | {"device": "Another"}, paths[1])
    with pytest.raises(SystemExit, match="differ in their device"):
        report.main(arguments)


@pytest.mark.parametrize("arguments", [["--models", "gpt5"], ["--rounds", "0"], ["--time-limit", "nan"]])
def test_bad_options_are_refused(arguments, capsys):
    with pytest.raises(SystemExit):
        steps.main(arguments)
    assert arguments[0] in capsys.readouterr().err.splitlines()[-1]


def test_a_whole_run_outlives_a_failing_contender(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(steps.CONTENDERS["block"].options, "recipe", "fp3")
    path = tmp_path / "run.json"
    entered = ["--models", "llama_1b", "--contenders", "bf16_compiled,fuse8,block"]
    with pytest.raises(SystemExit, match="targets not met: 4"):
        steps.main([*entered, "--device", "cpu", "--json", str(path), "--kernels", "2", "--check"])
    rows = json.loads(path.read_text())["models"]["llama_1b"]["rows"]
    compiled, ours = rows[BF16_COMPILED.name], rows[DEFAULT.name]
    assert "fp3" in rows["block"]["error"]
    assert (compiled["recompiles"], compiled["graph_breaks"]) == (0, 0)
    assert ours["ms"] == sorted(ours["rounds_ms"])[1] and ours["host_ms"] > 0
    assert ours["loss"] == pytest.approx(compiled["loss"], rel=0.005)
    output = capsys.readouterr().out
    assert ours["kernels"][0]["name"] in output and "fuse8, block recipe: failed" in output
