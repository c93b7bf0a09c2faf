"""The benchmark suites on the CPU: their accounting, their workers, and a whole run of each."""

import contextlib
import gc
import math
import re
import weakref
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from torch.nn import functional

import fuse8
from bench import kernel_check, kernel_torch, kernels, layers, steps
from bench.__main__ import main, parse_arguments
from bench.contenders import CONTENDERS
from bench.kernel_inputs import EPSILON, make_set, split_rows
from bench.kernels import Case
from bench.layer_trial import LayerTrial, count_saved
from bench.pool import Job, Pool, Setup, contest
from bench.results import Run, shape_of
from bench.step_trial import StepTrial, build
from bench.targets import Target
from bench.trial import sum_kernels

TOOL = Path(fuse8.__file__).parents[2] / "bin" / "fuse8"
OPERATIONS = [
    *(Case("norm_forward", rms=rms, block=block) for rms in (False, True) for block in (False, True)),
    *(Case("norm_backward", rms=rms, fp8=False, columnwise=False, add=rms) for rms in (False, True)),
    *(Case(op, silu=silu, dbias=silu) for op in ("activation_grad", "gated_grad") for silu in (False, True)),
    *(Case("transpose", fp8=fp8, dbias=fp8) for fp8 in (False, True)),
    *(Case("cast", block=block, dbias=not block) for block in (False, True)),
    Case("cast_many", columnwise=False),
]
CPU = Setup("bench.layer_trial:LayerTrial", "cpu")


def measure(trial, case, provider):
    return trial(Job(case.tiny(), CONTENDERS[provider], 0, {}), CPU).measure()


@pytest.mark.parametrize(("rows", "tensors"), [(1, 1), (40, 3), (4099, 32), (8192, 32)])
def test_rows_are_split_without_loss(rows, tensors):
    shares = split_rows(rows)
    assert (sum(shares), len(shares)) == (rows, tensors)
    assert all(share % 16 == 0 for share in shares[:-1])


@pytest.mark.parametrize("case", [case for case in OPERATIONS if case.op.endswith(("ward", "grad"))])
def test_the_reference_agrees_with_autograd(case):
    inputs = make_set(replace(case, input="f32"), 20, 136, "cpu")[0]
    y, vectors = kernel_torch.compute(case, inputs)
    x, gamma, beta = (inputs.get(name, torch.ones(1)).requires_grad_() for name in ("x", "gamma", "beta"))
    if case.op.startswith("norm"):
        centered = x if case.rms else x - x.mean(1, keepdim=True)
        wanted = centered / (centered.square().mean(1, keepdim=True) + EPSILON).sqrt() * gamma
        wanted = wanted if case.rms else wanted + beta
    else:
        a, b = x.chunk(2, 1) if case.op == "gated_grad" else (x, 1)
        wanted = (functional.silu(a) if case.silu else functional.gelu(a, approximate="tanh")) * b
    if "grad" in inputs:
        wanted.backward(inputs["grad"])
        wanted = x.grad + inputs.get("add", 0)
        sums = {"dgamma": gamma.grad, "dbeta": beta.grad}
        torch.testing.assert_close(vectors, {name: grad for name, grad in sums.items() if grad is not None})
    torch.testing.assert_close(y, wanted)


@pytest.mark.parametrize("case", OPERATIONS)
def test_the_check_passes_a_peer_and_notices_any_wrong_output(case):
    torch.manual_seed(0)
    inputs = make_set(case, 20, 136, "cpu")[0]
    outputs = kernel_torch.run(case, inputs)
    kernel_check.check(case, inputs, outputs)
    for key, output in outputs.items():
        with pytest.raises(ArithmeticError, match=key.removesuffix("_scale_inv")):
            kernel_check.check(case, inputs, outputs | {key: (output.float() * 0.7).to(output.dtype)})


def test_peers_take_the_core_cells_and_compile_only_the_headline():
    own = {"group": "core", "provider": "fuse8", "shapes": "regular", "bytes": 1, "copy_us": 1}
    norm = {"op": "norm_forward"}
    cells = [
        own | {"case": "ln_fwd", "rows": 4099, "cols": 3001, "shapes": "odd", "operation": norm},
        own | {"case": "cast_t", "rows": 8192, "cols": 8192, "operation": {"op": "cast"}},
        own | {"case": "ln_fwd", "rows": 8192, "cols": 4096, "operation": norm},
        own | {"case": "rms_bwd", "rows": 8192, "cols": 4096, "group": "recipe"},
    ]
    jobs = kernels.plan(Run({"input": "f16", "output": "e5m2"}, cells), parse_arguments(["kernels"]))
    assert [(job.cell["provider"], shape_of(job.cell)) for job in jobs] == [
        *(("eager", shape) for shape in ("4099×3001", "8192×8192", "8192×4096")),
        *(("liger", shape) for shape in ("4099×3001", "8192×4096")),
        ("compile", "8192×4096"),
    ]
    assert {(job.case.input, job.case.output) for job in jobs} == {("f16", "e5m2")}


@pytest.mark.skipif(not TOOL.exists(), reason="the command-line tool is not built")
def test_a_run_of_kernels_scores_a_peer_by_the_tools_copy(tmp_path, capsys):
    arguments = ["kernels", "--tool", str(TOOL), "--device", "cpu", "--json", str(tmp_path / "run.json")]
    main([*arguments, "--cases", "ln_fwd,rms_bwd", "--shapes", "64x160", "--profile", "1"])
    with pytest.raises(SystemExit, match="`fuse8 bench` ended with status"):
        main([*arguments, "--cases", "none"])
    run = Run.load(tmp_path / "run.json")
    own, _, peer = run
    assert (peer["case"], peer["provider"], peer["status"]) == ("ln_fwd", "eager", "passed")
    assert peer["score"] == pytest.approx(own["copy_us"] / peer["time_us"])
    assert {"fuse8", "torch"} <= run.header["versions"].keys()
    assert peer["kernels"][0]["name"] in capsys.readouterr().out


def test_saved_storages_count_once_and_parameters_never():
    class Keep(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x, weight):
            ctx.save_for_backward(x, x[:1], weight, weight.t().contiguous().to(torch.float8_e4m3fn))
            return x.clone()

    model = torch.nn.Linear(3, 5, bias=False)
    model.forward = lambda x: Keep.apply(x, model.weight)
    assert count_saved(model, torch.ones(7, 3)) == 84 + 15


def test_counting_keeps_nothing_alive():
    model = torch.nn.Sequential(torch.nn.Linear(3, 5), torch.nn.GELU(), torch.nn.Linear(5, 3))
    weight = weakref.ref(model[0].weight)
    count_saved(model, torch.ones(7, 3))
    del model
    gc.collect()
    assert weight() is None


@pytest.mark.parametrize("name", ["mlp_gelu", "mlp_swiglu"])
def test_layers_compute_the_same_function(name):
    layer = layers.CASES[name].tiny()
    trials = (LayerTrial(Job(layer, CONTENDERS[name], 0, {}), CPU) for name in ("bf16", "speculative"))
    plain, fused = (trial.leaves[-1].grad.float() for trial in trials)
    assert 0 < (fused - plain).norm() / plain.norm() < 0.2
    assert measure(LayerTrial, layer, "speculative")["saved_bytes"] > 0


def test_an_overrun_or_a_crash_costs_only_its_own_job():
    options = parse_arguments(["layers", "--device", "cpu", "--contenders", "bf16"])
    late, crashed, last = jobs = [
        contest(layers.CASES[case].tiny(), {"case": case}, ["bf16"])[0] for case in list(layers.CASES)[:3]
    ]
    with contextlib.closing(Pool(Run({}), jobs, CPU, options)) as pool:
        assert pool.ask(late, "warm", seconds=0.05) == {}
        pool._spawn(crashed)[0].kill()
        assert pool.ask(crashed, "warm") == {}
        assert pool.ask(last, "measure")["saved_bytes"] > 0
    assert (late.cell["status"], late.cell["message"]) == ("refused", "the time limit came during 'warm'")
    assert crashed.cell["message"] == "its process ended with status -9"


def test_a_run_of_layers_checks_its_targets(tmp_path, monkeypatch, capsys):
    # At this size the real target's verdict is chance.
    targets = tuple(Target(("fuse8",), ("bf16",), factor) for factor in (1e-3, 1e3))
    monkeypatch.setitem(layers.CASES, "layer_norm", layers.Layer(("bf16", "fuse8"), targets))
    arguments = ["layers", "--device", "cpu", "--cases", "layer_norm", "--rounds", "2", "--profile", "1"]
    with pytest.raises(SystemExit, match=r"^missed: layer_norm: [^\n]*wanted 1000.000$"):
        main([*arguments, "--json", str(tmp_path / "run.json"), "--check"])
    plain, ours = Run.load(tmp_path / "run.json")
    assert plain["status"] == ours["status"] == "passed"
    assert len(ours["rounds_us"]) == 2 and ours["time_us"] == pytest.approx(sum(ours["rounds_us"]) / 2)
    assert ours["gradient_norm"] == pytest.approx(plain["gradient_norm"], rel=0.02) and ours["host_us"] > 0
    assert ours["kernels"][0]["name"] in capsys.readouterr().out


BILLIONS = {"llama_8b": 8.03, "llama_1b": 1.236, "qwen3": 0.596, "gemma3": 1, "olmo2": 1.485, "pythia": 1.415}
BILLIONS |= {"qwen3_moe": 30.53, "mixtral": 46.7, "lora": 8.03 + 0.042}
FULL_DEPTHS = {"qwen3_moe": 48, "mixtral": 32}


@pytest.mark.parametrize("name", steps.CASES)
def test_the_models_have_their_published_sizes(name):
    model = steps.CASES[name]
    network = build(
        model.with_layers(FULL_DEPTHS.get(name, model.config["num_hidden_layers"])),
        CONTENDERS["bf16"],
        "meta",
    )
    assert network.num_parameters() == pytest.approx(BILLIONS[name] * 1e9, rel=1e-3)


@pytest.mark.parametrize("name", ["qwen3", "gemma3", "olmo2", "pythia", "lora"])
def test_models_take_the_same_step(name):
    providers = "bf16", "frozen" if name == "lora" else "fuse8"
    plain, fused = (measure(StepTrial, steps.CASES[name], provider) for provider in providers)
    assert plain["loss"] == pytest.approx(math.log(steps.CASES[name].tiny().config["vocab_size"]), rel=0.05)
    assert fused["loss"] == pytest.approx(plain["loss"], rel=0.005)
    assert 0 < abs(fused["gradient_norm"] / plain["gradient_norm"] - 1) < 0.1


def test_kernels_are_sorted_by_kind_and_overlap_counts_once():
    launches = [
        (0, 4000, "nvjet_qqtst_128x256"),
        (3000, 6000, "void fuse8::(anonymous namespace)::cast<1>()"),
        (7000, 8000, "nvjet_qqtst_128x256"),
        (8000, 9500, "pytorch_flash::flash_fwd_kernel<cutlass::bfloat16_t>"),
        (10000, 11000, "triton_poi_fused__scaled_dot_product_flash_attention_0"),
    ]
    found = sum_kernels(launches)
    figures = [(kernel["kind"], kernel["count"], kernel["time_us"]) for kernel in found]
    assert figures == [("gemm", 2, 5), ("fuse8", 1, 2), ("attention", 1, 1.5), ("rest", 1, 1)]
    assert found[1]["name"] == "cast<1>()"


def test_a_run_of_steps_outlives_a_failing_contender(tmp_path, monkeypatch, capsys):
    monkeypatch.setitem(CONTENDERS["block"].options, "recipe", "fp3")
    arguments = [
        "steps",
        "--device",
        "cpu",
        "--cases",
        "llama_1b",
        "--contenders",
        "bf16_compiled,fuse8,block",
    ]
    with pytest.raises(SystemExit) as exit_:
        main([*arguments, "--json", str(tmp_path / "run.json"), "--profile", "2", "--check"])
    assert str(exit_.value).count("is not measured") == 4
    compiled, ours, block = Run.load(tmp_path / "run.json")
    assert block["status"] == "refused" and "fp3" in block["message"]
    assert (compiled["recompiles"], compiled["graph_breaks"]) == (0, 0)
    assert ours["time_us"] == sorted(ours["rounds_us"])[1] and ours["host_us"] > 0
    assert ours["loss"] == pytest.approx(compiled["loss"], rel=0.005)
    output = capsys.readouterr().out
    assert ours["kernels"][0]["name"] in output and re.search("block recipe .*: refused: .*fp3", output)


@pytest.mark.parametrize("arguments", [["--cases", "gpt5"], ["--rounds", "0"], ["--time-limit", "nan"]])
def test_bad_options_are_refused(arguments, capsys):
    with pytest.raises(SystemExit):
        main(["steps", *arguments])
    assert arguments[0] in capsys.readouterr().err.splitlines()[-1]
