"""A remembered scale may cost time, but whatever happened to the model, it may not spoil a result."""

import contextlib
import copy
import dataclasses
import itertools
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import peft
import pytest
import torch
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn
from torch_cases import (
    KINDS,
    LAYERS,
    Subject,
    both_checkpoints,
    evaluate,
    every_kind,
    every_layer,
    in_thread,
    matrices,
    recomputed,
    run_in_order,
    scale_weights,
)
from torch_support import RECIPES, assert_same, error, step, two_blocks, usable

import fuse8.torch as f8

ORDERS = ["F0 F1 B0 B1", "F0 F1 B1 B0", "F0 F1 B0 F2 B1 B2", "F0 F1 F2 B0 F3 B2 B1 B3"]


@pytest.fixture(params=["delayed", "speculative"])
def remembering(request, device):
    """The recipes that carry something from one call to the next."""
    return usable(request.param, device)


@pytest.mark.parametrize(
    ("kind", "factor"), [*((kind, 4) for kind in KINDS), *((kind, 2**-16) for kind in LAYERS)]
)
def test_weights_change(kind, factor, recipe, device):
    subject = Subject(kind, recipe, device)
    model = subject.trained()
    scale_weights(model, factor)
    subject.assert_evaluates_near(model)
    subject.assert_trains_near(model)


@every_layer
@pytest.mark.parametrize(("size", "grad_size"), [(8, 1), (2**-18, 1), (1, 8), (1, 2**-30)])
def test_inputs_and_gradients_change(kind, size, grad_size, remembering, device):
    subject = Subject(kind, remembering, device)
    subject.assert_trains_near(subject.trained(), size, grad_size)


@every_kind
@pytest.mark.parametrize("library", ["torch", "timm"])
def test_an_averaged_copy(kind, library, remembering, device):
    subject = Subject(kind, remembering, device)
    model = subject.trained()
    averaged = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.5))
    for _ in range(3):
        scale_weights(model, 1.7)
        step(model, subject.batch())
        if library == "torch":
            averaged.update_parameters(model)
        else:
            pairs = zip(averaged.module.state_dict().values(), model.state_dict().values(), strict=True)
            for ours, theirs in pairs:
                ours.copy_(0.5 * ours + 0.5 * theirs)
    subject.assert_evaluates_near(averaged.module)


@pytest.mark.parametrize(
    ("kind", "targets"), [("LayerNormMLP", ["fc1", "fc2"]), ("Llama", ["o_proj", "down_proj"])]
)
def test_a_merged_adapter(kind, targets, remembering, device):
    subject = Subject(kind, remembering, device)
    config = peft.LoraConfig(r=4, lora_alpha=24, target_modules=targets, init_lora_weights=False)
    model = peft.get_peft_model(subject.fresh(), config)
    step(model, subject.batch())
    subject.assert_evaluates_near(model.merge_and_unload())


@every_layer
def test_frozen_layers_under_a_plain_head(kind, remembering, device):
    subject = Subject(kind, remembering, device)
    frozen, head = subject.trained().requires_grad_(False), nn.Linear(32, 4, device=device)
    if kind != "Linear":
        frozen.norm.weight *= 8  # The norm would undo the input's growth.
    for _ in range(3):
        head(frozen(subject.batch(8))).sum().backward()
    x = subject.batch(8)
    subject.assert_near(frozen, lambda model: model(x))


@contextlib.contextmanager
def watched(model):
    """Hooks that do nothing, but make each linear layer run on its own."""
    with contextlib.ExitStack() as hooks:
        for name in matrices(model):
            hooks.enter_context(model.get_submodule(name).register_forward_hook(lambda *arguments: None))
        yield


@every_kind
def test_hooks_come_and_go(kind, remembering, device):
    subject = Subject(kind, remembering, device)
    model = subject.fresh()
    for hooked in (True, False, True, False):
        with watched(model) if hooked else contextlib.nullcontext():
            subject.assert_trains_near(model)
        scale_weights(model, 1.5)


def test_a_hooked_run_s_checkpoint_is_loaded_without_hooks(device):
    subject = Subject("Llama", usable("delayed", device), device)
    saved, loaded = subject.fresh(), subject.trained()
    block = saved.model.layers[0]
    for layer in (block.self_attn.v_proj, block.mlp.up_proj):
        layer.weight.data *= 6
    with watched(saved):
        step(saved, subject.batch(), subject.batch())
    loaded.load_state_dict(saved.state_dict())
    subject.assert_trains_near(loaded)


def assert_recomputation_changes_nothing(model, order, reentrant, subject):
    twin = copy.deepcopy(model)
    # Sizes that grow move the scales at each update. Those that shrink let the old scales stand.
    for sizes in ((1, 1.7, 2.9, 4.3), (5.1, 0.7, 6.2, 1.1), (0.9, 1.3, 0.8, 1.2)):
        batches = [(subject.batch(size), subject.batch(size)) for size in sizes]
        expected = run_in_order(model, order, batches)
        assert_same(run_in_order(twin, order, batches, recomputed(twin, reentrant)), expected)
        assert_same(twin.state_dict(), model.state_dict())
        for both in (model, twin):
            scale_weights(both, 0.9)


@both_checkpoints
@pytest.mark.parametrize(
    ("kind", "order"), [*itertools.product(LAYERS, ORDERS), ("Llama", ORDERS[2]), ("GPT2", ORDERS[0])]
)
def test_interleaved_passes_are_recomputed_as_they_ran(order, kind, reentrant, device):
    subject = Subject(kind, usable("delayed", device), device)
    assert_recomputation_changes_nothing(subject.fresh(), order, reentrant, subject)


@both_checkpoints
def test_interleaved_passes_through_a_shared_layer(reentrant, recipe, device):
    subject = Subject("LayerNormMLP", recipe, device)
    model = nn.Sequential(*[subject.fresh()] * 2)
    assert_recomputation_changes_nothing(model, ORDERS[2], reentrant, subject)


class Experts(nn.Module):
    """Each expert's number of tokens depends on the last bits of an FP8 layer's output."""

    def __init__(self, subject):
        super().__init__()
        self.before, self.experts = subject.fresh(), nn.ModuleList(subject.fresh() for _ in range(2))

    def forward(self, x):
        hidden = self.before(x).flatten(0, 1)
        choices, y = (1000 * hidden[:, 0]).long() % 2, torch.zeros_like(hidden)
        for index, expert in enumerate(self.experts):
            y[choices == index] = expert(hidden[choices == index])
        return y.view_as(x)


@both_checkpoints
def test_interleaved_passes_through_experts(reentrant, remembering, device):
    subject = Subject("Linear", remembering, device)
    assert_recomputation_changes_nothing(Experts(subject), ORDERS[0], reentrant, subject)


def test_threads_take_turns_between_passes(remembering, device):
    subject = Subject("Linear", remembering, device)
    # A frozen first layer has no backward pass of its own to say when it is updated.
    models = [nn.Sequential(subject.fresh().requires_grad_(False), subject.fresh()) for _ in range(3)]
    (ours, in_series, other), batches = models, [subject.batch(size) for size in (1, 2, 3, 1)]

    def accumulate(model, between):
        outputs = []
        for x in batches:
            outputs.append(model(x))
            between()
        torch.stack(outputs).sum().backward()
        return outputs, model.state_dict()

    with ThreadPoolExecutor(1) as thread:
        results = accumulate(ours, lambda: thread.submit(step, other, batches[0]).result())
    assert_same(results, accumulate(in_series, lambda: None))


@every_layer
def test_a_thread_trains_during_another_s_backward_pass(kind):
    """On the CPU only: a GPU's backward passes share one thread, which the hook would block."""
    subject = Subject(kind, f8.DelayedScaling(), "cpu")
    batches = [subject.batch(size) for size in (1, 3, 2)]

    def train(between):
        model, other, results = subject.fresh(), subject.fresh(), []

        def twice(x):
            hidden = model(x)
            hidden.register_hook(lambda grad: results.append(between(step, other, x.detach())))
            return model(hidden)

        for x in batches:
            results.append(step(model, x, call=twice))
        return results[1::2], model.state_dict()

    assert_same(train(in_thread), train(lambda *arguments: {}))


def load_or_be_refused(model, state):
    """A refusal names the entry, and leaves a model that still works."""
    try:
        model.load_state_dict(state)
    except RuntimeError as refusal:
        assert "fp8_" in str(refusal)


@pytest.mark.parametrize("kind", ["Linear", "LayerNormMLP"])
@pytest.mark.parametrize("key", ["fp8_amax_history", "fp8_scale"])
@pytest.mark.parametrize("value", [float("nan"), float("inf"), 1e30, 1e-30, -1.0])
def test_a_checkpoint_with_bad_numbers(kind, key, value, device):
    subject = Subject(kind, usable("delayed", device), device)
    state, model = subject.trained().state_dict(), subject.fresh()
    state = {name: torch.full_like(t, value) if name.endswith(key) else t for name, t in state.items()}
    load_or_be_refused(model, state)
    for size in (1, 8, 8):
        subject.assert_trains_near(model, size, size)


@every_layer
@pytest.mark.parametrize("options", [{"grad_dtype": torch.float8_e4m3fn}, {"margin": 16}, {"margin": -16}])
@pytest.mark.parametrize("changed", ["saved", "loaded"])
def test_a_checkpoint_made_with_other_options(kind, options, changed, device):
    subjects = dict.fromkeys(("saved", "loaded"), Subject(kind, usable("delayed", device), device))
    subjects[changed] = Subject(kind, dataclasses.replace(subjects[changed].recipe, **options), device)
    model = subjects["loaded"].fresh()
    load_or_be_refused(model, subjects["saved"].trained().state_dict())
    for _ in range(2):
        subjects["loaded"].assert_trains_near(model)


ANOTHER_PROCESS = """
import os, sys, torch, fuse8.torch as f8
os.chdir(sys.argv[1])
others = [f8.Linear(32, 32, recipe="delayed") for _ in range(50)]
for layer in others:
    layer(torch.full((1, 32), 1e-6)).sum().backward()
x = torch.load("x.pt")
with torch.no_grad():
    torch.save({name: torch.export.load(f"{name}.pt2").module()(x) for name in sys.argv[2:]}, "y.pt")
"""


def test_an_export_gives_the_same_output_in_another_process(device, tmp_path):
    x, expected = torch.randn(20, 32, device=device), {}
    for name in RECIPES:
        model = two_blocks(usable(name, device), device)
        step(model, 1.5 * x)
        program = torch.export.export(model, (x,))
        torch.export.save(program, tmp_path / f"{name}.pt2")
        expected[name] = evaluate(program.module(), x)
        # An export need not take the delayed scales along.
        assert error(expected[name], evaluate(model, x)) <= (0.15 if name == "delayed" else 0)
    torch.save(x, tmp_path / "x.pt")
    subprocess.run([sys.executable, "-c", ANOTHER_PROCESS, tmp_path, *RECIPES], check=True, timeout=300)
    assert_same(torch.load(tmp_path / "y.pt"), expected)
