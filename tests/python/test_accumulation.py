"""With gradient accumulation the GEMMs add to the weights' gradients, unless anything could tell."""

import contextlib
import gc
from unittest import mock

import pytest
import torch
from torch_families import build, gradients, loss_of
from torch_support import error, usable

import fuse8.torch as f8
from fuse8.torch._chain.plan import Plan


@contextlib.contextmanager
def added_in_place():
    """Collects, for each chain with a linear step, whether it did."""
    found, backward = [], Plan.backward

    def logged(plan, *arguments):
        found.extend([arguments[-1] is not None] * bool(plan.linears))
        return backward(plan, *arguments)

    gc.collect()  # Graphs of other streams would switch it off.
    with mock.patch.object(Plan, "backward", logged):
        yield found


@pytest.mark.parametrize("checkpointing", [False, True])
@pytest.mark.parametrize("name", ["speculative", "block"])
@pytest.mark.parametrize("family", ["Qwen2", "GPT2"])
def test_a_second_pass_doubles_the_gradients(family, name, checkpointing, device):
    model = f8.convert(build(family, device), usable(name, device))
    if checkpointing:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    once = {key: value.clone() for key, value in gradients(family, model).items()}
    with added_in_place() as found:
        loss_of(family, model).backward()
    assert found == [True] * 6
    assert max(error(p.grad, 2 * once[key]) for key, p in model.named_parameters()) < 1e-3


@pytest.fixture
def layer(device):
    layer = f8.Linear(32, 32, recipe=usable("current", device), device=device)
    layer(torch.ones(4, 32, device=device)).sum().backward()
    return layer


def another_pass(layer):
    return layer(torch.ones(4, 32, device=layer.weight.device)).sum()


def test_hooks_see_each_gradient(layer):
    once, seen = layer.weight.grad.clone(), []
    with layer.weight.register_hook(seen.append):
        another_pass(layer).backward()
    with layer.weight.register_post_accumulate_grad_hook(lambda weight: seen.append(weight.grad.clone())):
        another_pass(layer).backward()
    assert error(seen[0], once) == 0 and error(seen[1], 3 * once) < 1e-6


def test_a_pass_that_is_not_for_the_weight_leaves_its_gradient(layer):
    once = layer.weight.grad.clone()
    assert torch.equal(torch.autograd.grad(another_pass(layer), layer.weight)[0], once)
    torch.autograd.grad(another_pass(layer), layer.bias)
    another_pass(layer).backward(inputs=[layer.bias])
    assert torch.equal(layer.weight.grad, once)


def test_tied_weights_add_up(device):
    model = f8.LayerNormMLP(32, 32, recipe=usable("current", device), device=device)
    model.fc2.weight, x = model.fc1.weight, torch.randn(8, 32, device=device)
    model(x).sum().backward()
    once = model.fc1.weight.grad.clone()
    with f8.reuse_weights():
        model(x).sum().backward()
    assert error(model.fc1.weight.grad, 2 * once) < 1e-6
