"""`reuse_weights` saves casts, and changes no result."""

import contextlib
import copy
import dataclasses

import pytest
import torch
from torch_cases import (
    Subject,
    both_checkpoints,
    evaluate,
    every_kind,
    every_layer,
    in_thread,
    interrupt_everywhere,
    matrices,
    recomputed,
)
from torch_support import RECIPES, assert_same, needs_cuda, step, usable

import fuse8.torch as f8


def test_functional_call_with_ones_then_threes(recipe, device):
    layer, x = f8.Linear(16, 16, False, recipe, device=device), torch.ones(2, 16, device=device)
    with f8.reuse_weights():
        for value, expected in ((1.0, 16.0), (3.0, 48.0)):
            # Each weight is freed before the next is made, which may then get its address.
            y = torch.func.functional_call(layer, {"weight": torch.full((16, 16), value, device=device)}, x)
            torch.testing.assert_close(y.detach(), torch.full_like(x, expected), rtol=1e-4, atol=0)
            del y


def assert_sees_the_change(model, change, x, dy):
    """A copy has the model's scales and none of its casts."""
    before = step(model, x, dy)
    change()
    expected = step(copy.deepcopy(model), x, dy)
    assert not torch.equal(expected["y"], before["y"])
    assert_same(step(model, x, dy), expected)


@every_kind
def test_a_fused_optimizer_inside(kind, recipe, device):
    subject = Subject(kind, recipe, device)
    model = subject.trained()
    # It writes to the parameters without counting a new version.
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.05, fused=True)
    with f8.reuse_weights():
        for _ in range(2):
            assert_sees_the_change(model, optimizer.step, subject.batch(), subject.batch())


def swap(data, first, second):
    data[[first, second]] = data[[second, first]]


# The swaps and the signs keep every sum of magnitudes, and the amax.
CHANGES = {
    "first element": lambda weight: weight.data.view(-1)[0].add_(0.1),
    "an inner element": lambda weight: weight.data.view(-1)[517].add_(0.1),
    "last element": lambda weight: weight.data.view(-1)[-1].add_(0.1),
    "two signs": lambda weight: weight.data.view(-1)[100:102].neg_(),
    "two elements swap": lambda weight: swap(
        weight.data.view(-1), int(weight.argmin()), int(weight.argmax())
    ),
    "two rows swap": lambda weight: swap(weight.data, 3, 19),
    "doubled": lambda weight: weight.data.mul_(2),
    "other data": lambda weight: setattr(weight, "data", weight.data.flip(1)),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_change_that_counts_no_version(change, recipe, device):
    subject = Subject("LayerNormMLP", recipe, device)
    model, x, dy = subject.trained(), subject.batch(), subject.batch()
    with f8.reuse_weights():
        for weight in matrices(model).values():
            assert_sees_the_change(model, lambda weight=weight: CHANGES[change](weight), x, dy)


@pytest.mark.parametrize("kind", ["Linear", "LayerNormLinear", "Llama", "GPT2"])
def test_one_element_of_each_weight(kind, recipe, device):
    subject = Subject(kind, recipe, device)
    model, x, dy = subject.trained(), subject.batch(), subject.batch()
    with f8.reuse_weights():
        for weight in matrices(model).values():
            assert_sees_the_change(model, lambda weight=weight: weight.data[-1, -1].add_(0.5), x, dy)


def test_the_same_memory_read_another_way(recipe, device):
    subject = Subject("Linear", recipe, device)
    layer = subject.trained()

    def transpose():
        layer.weight.data = layer.weight.data.T

    with f8.reuse_weights():
        assert_sees_the_change(layer, transpose, subject.batch(), subject.batch())


@every_layer
def test_a_thread_that_never_entered(kind, recipe, device):
    subject = Subject(kind, recipe, device)
    batches = [subject.batch(size) for size in (1, 2, 3)]

    def train(model):
        optimizer, results = torch.optim.AdamW(model.parameters(), lr=0.05, fused=True), []
        for x in batches:
            results.append(step(model, x))
            optimizer.step()
        return results, copy.deepcopy(model.state_dict())

    expected = train(subject.fresh())
    with f8.reuse_weights():
        assert_same(in_thread(train, subject.fresh()), expected)


def test_another_thread_s_exit_releases_nothing_here(device):
    ours, theirs = (f8.Linear(32, 32, recipe=usable("delayed", device), device=device) for _ in range(2))
    x = torch.full((4, 32), 7.0, device=device)

    def accumulate():
        with f8.reuse_weights():
            step(theirs, x)

    with f8.reuse_weights():
        step(ours, x)
        in_thread(accumulate)
        assert (ours.fp8_scale[0], theirs.fp8_scale[0]) == (1, 64)
    assert ours.fp8_scale[0] == 64


@both_checkpoints
@pytest.mark.parametrize("kind", ["Linear", "LayerNormMLP"])
@pytest.mark.parametrize("inside", ["forward", "backward"])
def test_only_one_pass_is_inside(inside, kind, reentrant, recipe, device):
    subject = Subject(kind, recipe, device)
    model = subject.fresh()
    for weight in matrices(model).values():
        weight.data.normal_(std=0.002)  # A scale of 1 would flush much of this to zero.
    twin = copy.deepcopy(model)
    contexts = {"forward": contextlib.nullcontext, "backward": contextlib.nullcontext}
    contexts[inside] = f8.reuse_weights
    for size in (1, 2):
        x, dy = subject.batch(size).requires_grad_(), subject.batch()
        model.zero_grad()
        with contexts["forward"]():
            y = recomputed(model, reentrant)(x)
        with contexts["backward"]():
            y.backward(dy)
        results = {"y": y, "dx": x.grad, **{name: p.grad for name, p in model.named_parameters()}}
        assert_same(results, step(twin, x, dy))


@needs_cuda
@every_layer
@pytest.mark.parametrize("name", RECIPES)
@pytest.mark.parametrize("late", [0, 1])
def test_two_streams(kind, name, late):
    subject = Subject(kind, usable(name, "cuda"), "cuda")
    model, streams = subject.trained(), [torch.cuda.Stream() for _ in range(2)]
    batches = [subject.batch(size) for size in (1, 40)]

    def on_both_streams():
        torch.cuda.synchronize()
        with torch.cuda.stream(streams[late]):
            torch.cuda._sleep(200_000_000)  # A tenth of a second, in which the other stream runs ahead.
        outputs = []
        with f8.reuse_weights():
            for stream, x in zip(streams, batches, strict=True):
                with torch.cuda.stream(stream):
                    outputs.append(evaluate(model, x))
            torch.cuda.synchronize()
        return outputs

    # A stream's first call allocates, and so waits. It also leaves other weights' casts in the freed memory.
    on_both_streams()
    for weight in matrices(model).values():
        weight.data.neg_()
    outputs = on_both_streams()
    assert_same(outputs, [evaluate(model, x) for x in batches])


def inside_reuse_weights(body):
    with f8.reuse_weights():
        body()


def inside_it_twice(body):
    with f8.reuse_weights(), f8.reuse_weights():
        body()


@pytest.mark.parametrize("around", [inside_reuse_weights, inside_it_twice])
@pytest.mark.parametrize("trains", [False, True], ids=["idle", "trains"])
def test_an_interrupt_while_entering_or_leaving(around, trains):
    layer = f8.Linear(16, 16, recipe=dataclasses.replace(usable("delayed", "cpu"), amax="most_recent"))

    def body():
        if trains:
            step(layer, torch.ones(1, 16))

    def is_off():
        """Whether each backward pass updates the scales again."""
        scales = []
        for size in (14.0, 7.0):
            step(layer, torch.full((1, 16), size))
            scales.append(layer.fp8_scale[0].item())
        return scales == [32, 64]

    # Leaving after a step runs the whole update, which has too many opcodes to try each.
    interrupt_everywhere(around, body, is_off, opcodes=not trains)
