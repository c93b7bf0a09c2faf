"""The benchmarks' result files, targets, tables and charts."""

import re

import pytest

from bench import layers, steps, tables
from bench.__main__ import ROOT, main
from bench.report import BLOCKS
from bench.results import QUOTED_SCORE, Run
from bench.targets import misses

HEADER = {"device": "Card", "versions": {"torch": "2.11"}}
KERNEL_HEADER = HEADER | {"input": "bf16", "output": "e4m3"}


def kernel(case, score, provider="fuse8", shape=(8192, 4096), group="core", **extra):
    place = {"case": case, "group": group, "rows": shape[0], "cols": shape[1]}
    place["shapes"] = {(8192, 4096): "regular", (8192, 8192): "regular", (2048, 2048): "small+ragged"}.get(
        shape
    )
    return place | {"provider": provider, "status": "passed", "score": score} | extra


def timed(group, case, **rows):
    """Each provider has its ms and GiB, or the reason why it did not run."""
    cells = []
    for provider, row in rows.items():
        cell = {"case": case, "group": group, "title": case.title(), "tokens": 600, "provider": provider}
        if isinstance(row, str):
            cells.append(cell | {"status": "refused", "message": row})
            continue
        us, size = row[0] * 1e3, row[1] * 2**30
        kernels = [{"name": "nvjet", "kind": "gemm", "count": 1, "time_us": us / 2}]
        figures = {"time_us": us, "rounds_us": [us, 1.1 * us], "peak_bytes": size, "saved_bytes": size}
        cells.append(cell | {"status": "passed", "kernels": kernels} | figures)
    return Run(HEADER, cells)


@pytest.fixture
def docs(tmp_path):
    for name, (page, _, _) in BLOCKS.items():
        with (tmp_path / page).open("a") as file:
            file.write(f"prose\n<!-- {name}:begin -->stale<!-- {name}:end -->\n")
    return tmp_path


def report(docs, *runs, write=True):
    """Returns the blocks that are no longer stale."""
    paths = [docs / f"{number}.json" for number in range(len(runs))]
    for run, path in zip(runs, paths, strict=True):
        run.save(path)
    main(["report", *map(str, paths), "--docs", str(docs), *(["--write"] if write else [])])
    text = "".join(page.read_text(encoding="utf-8") for page in docs.glob("*.md"))
    assert text.count("prose\n") == len(BLOCKS)
    return dict(re.findall(r"<!-- (\w+):begin -->\n(.*?)<!-- \1:end -->", text, re.S))


def chart(docs, name):
    return (docs / "img" / f"{name}.svg").read_text(encoding="utf-8")


@pytest.fixture
def own():
    return [
        kernel("ln_fwd", 1.0, **{QUOTED_SCORE: 0.5}),
        kernel("ln_fwd", 0.6, shape=(2048, 2048)),
        kernel("ln_fwd", 0.1, setting="lead=0"),
        kernel("cast_t", 0.64),
        kernel("rms_fwd_fp8", 0.81, shape=(8192, 8192), group="recipe"),
        kernel("rms_bwd", 2.0, group="recipe", status="failed", message="dx is wrong"),
    ]


def test_json_survives_a_round_trip(own, tmp_path):
    Run(KERNEL_HEADER, own).save(tmp_path / "run.json")
    run = Run.load(tmp_path / "run.json")
    assert (run.header, run) == (KERNEL_HEADER, own)


@pytest.mark.parametrize(
    "text", ["", "[]", '{"cells": []}', '{"device": "Card", "versions": {}, "cells": []}']
)
def test_other_files_are_refused(text, tmp_path):
    (tmp_path / "run.json").write_text(text)
    with pytest.raises(SystemExit, match=r"run\.json holds no"):
        main(["report", str(tmp_path / "run.json")])


def test_every_core_and_recipe_case_has_a_family():
    source = (ROOT / "cli/cases.cpp").read_text()
    names = source[source.index("kCoreCases") : source.index("kModelCases")].split('"')[1::2]
    families = {name: tables.family_of({"case": name}) for name in names}
    assert set(families.values()) == set(tables.FAMILIES)
    assert families["swiglu_block_t"] == "Activations with a cast"
    assert families["cast_t_dbias_dgelu"] == families["dswiglu_block_t"] == "Activation gradients with a cast"


def test_scores_leave_out_sweeps_and_name_wrong_results(own, docs):
    rotary = [
        kernel("rope_fwd", score, shape=(8, cols), group="model") for score, cols in ((1, 64), (0.81, 96))
    ]
    blocks = report(docs, Run(KERNEL_HEADER, own + rotary))
    assert blocks.keys() == {"scores", "models"}
    assert "| Norm forward, rowwise | 0.900 | 0.81 at 8192×8192 | 0.600 |" in blocks["scores"]
    assert "| **All core cases** | 0.800 | 0.64 at 8192×4096 | 0.600 |" in blocks["scores"]
    assert "| Norm backward | – | – | – |" in blocks["scores"] and "failed: dx is wrong" in blocks["scores"]
    assert "| `rope_fwd` | 0.900 | 0.81 at 8×96 |" in blocks["models"]


def test_a_peer_is_compared_on_the_regular_cells_it_serves(own, docs):
    peers = [kernel("ln_fwd", 0.4, "eager"), kernel("ln_fwd", 0.1, "eager", (2048, 2048))]
    run = Run(KERNEL_HEADER, [*own, *peers, kernel("cast_t", 3, "eager", status="failed")])
    blocks, first = report(docs, run), chart(docs, "scores")
    assert "| PyTorch eager | 1 | 0.400 | 1.000 |" in blocks["peers"]
    assert "| TransformerEngine (quoted) | 1 | 0.500 | 1.000 |" in blocks["peers"]
    assert "PyTorch eager" in first and "Liger" not in first
    assert report(docs, run) == blocks and chart(docs, "scores") == first


def test_sweeps_are_joined_and_compared_where_cudnn_serves(docs):
    narrow = [kernel("ln_fwd", 0.64, shape=(9, 64)), kernel("ln_fwd", 0.7, "cudnn", (9, 64))]
    wide = [kernel("ln_fwd", 1, shape=(9, 128)), kernel("ln_fwd", 0, "cudnn", (9, 128), status="refused")]
    wide += [kernel("ln_bwd", 0.9), kernel("ln_bwd", 0.8, "cudnn"), kernel("rms_bwd", 0.9)]
    swept = ([cell | {"swept": True} for cell in cells] for cells in (narrow, wide))
    blocks = report(docs, *(Run(KERNEL_HEADER, cells) for cells in swept))
    assert blocks.keys() == {"widths"} and "cuDNN" in chart(docs, "widths")
    assert "| `ln_fwd` | 0.800 | 0.64 at 64 | 0.700 (1 of 2 widths) | 0.060 at 64 |" in blocks["widths"]
    assert "| 0.800 | never |" in blocks["widths"] and "| 0.90 at 4096 |  |  |" in blocks["widths"]


def test_a_sweep_without_cudnn_does_not_name_it(docs):
    block = report(docs, Run(KERNEL_HEADER, [kernel("ln_fwd", 0.9) | {"swept": True}]))["widths"]
    assert "| `ln_fwd` | 0.900 | 0.90 at 4096 |" in block and "cuDNN" not in block + chart(docs, "widths")


def test_layers_are_judged_by_the_fastest_recipe_and_a_missing_rival_is_no_win():
    ours = {"current": (7, 0.1), "delayed": (6, 0.75), "block": "no GEMM"}
    run = timed("layer", "mlp_gelu", bf16=(12, 1), bf16_compiled=(8.99, 1), torchao="absent", **ours)
    speed, torchao = misses(run, [(["mlp_gelu"], target) for target in layers.CASES["mlp_gelu"].targets])
    assert speed.endswith("is 1.498, wanted 1.500") and "torchao" in torchao and "not measured" in torchao


def test_steps_are_judged_by_the_faster_peer():
    ours = {"fuse8": (100, 22), "no_logits": (90, 11.3), "block": (118, 1), "fuse8_compiled": (99, 1)}
    run = timed("step", "qwen3", bf16_compiled=(117, 30), torchao=(200, 20), **ours)
    lines = misses(run, steps.targets({"qwen3": steps.CASES["qwen3"]}))
    assert [line.partition(" over ")[2] for line in lines] == [
        "fuse8 is 0.909, wanted 0.952",
        "block is 0.992, wanted 1.000",
        "no_logits is 0.991, wanted 1.000",
        "fuse8 is 1.170, wanted 1.200",
    ]


def test_a_layer_on_one_thread_is_compared_with_bf16_run_the_same_way(docs, capsys):
    rows = {"bf16": (12, 1), "current": (6, 0.5), "bf16_one_thread": (9, 1), "fuse8_one_thread": (3, 1)}
    run = timed("layer", "mlp", **rows)
    assert report(docs, run, write=False) == {}
    assert "| fuse8, current recipe | 6.000 | 10.0% | 2.00× | 0.50 | 512.0 |" in capsys.readouterr().out
    block = report(docs, run)["layers"]
    assert "Card; torch 2.11." in block and "| fuse8, one thread | 3.000 (3.00×) |" in block
    assert "| Saved MiB: fuse8, current recipe | 512.0 |" in block


def test_steps_are_joined_from_runs_of_one_device(docs):
    first = timed("step", "llama", bf16_compiled=(150, 30), torchao=(125, 20), fuse8=(100, 21))
    first += timed("step", "qwen", torchao=(1, 1))
    second = timed("step", "qwen", bf16_compiled=(90, 9), torchao="absent", fuse8=(60, 8))
    block = report(docs, first, second)["steps"]
    assert "| fuse8 | 100.0 (21.0) | 60.0 (8.0) |" in block and "| **1.25×** | **–** |" in block
    assert (
        "| Its kernels: GEMMs | 50.0 | 30.0 |" in block
        and "torchao float8 compiled (Qwen): refused: absent" in block
    )
    assert "1.25×" in chart(docs, "steps") and "125 ms, torchao float8 compiled" in chart(docs, "steps")
    with pytest.raises(SystemExit, match="cannot join"):
        report(docs, first, Run(HEADER | {"device": "Another"}, second))


def test_a_missing_marker_leaves_the_manual_as_it_was(own, docs):
    (docs / "training-speed.md").write_text("<!-- layers:end --><!-- layers:begin -->")
    before = (docs / "performance.md").read_text()
    with pytest.raises(SystemExit, match=r"training-speed\.md needs one <!-- layers:begin -->"):
        report(docs, Run(KERNEL_HEADER, own), timed("layer", "mlp", bf16=(1, 1)))
    assert (docs / "performance.md").read_text() == before
