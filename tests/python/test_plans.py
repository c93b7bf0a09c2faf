"""What a layer plans once must not outlive the facts that it came from."""

import copy
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn.utils import parametrize, prune
from torch_support import assert_same, step

import fuse8.torch as f8
from fuse8.torch._chain.plan import Plan

LAYERS = {
    "Linear": lambda: f8.Linear(32, 32),
    "LayerNorm": lambda: f8.LayerNorm(32),
    "RMSNorm": lambda: f8.RMSNorm(32),
    "LayerNormMLP": lambda: f8.LayerNormMLP(32, 48),
}


@pytest.fixture(params=LAYERS)
def layer(request):
    return LAYERS[request.param]()


def test_arguments_are_checked_after_a_good_call(layer):
    x = torch.randn(4, 32)
    step(layer, x)
    next(layer.parameters()).data = torch.ones(3)
    with pytest.raises(ValueError, match=r"(gamma|weight) (is \[1, 3\]|has 1 dimensions)"):
        layer(x)


def test_backward_reads_parameters_as_they_are_then(layer):
    layer.half().float()
    x, dy = torch.randn(2, 4, 32)
    expected = step(layer, x, dy)["dx"]
    y = layer(x.requires_grad_())
    layer.half()
    assert_same(torch.autograd.grad(y, x, dy)[0], expected)


def test_saved_tensors_may_lose_their_strides(layer):
    x = torch.randn(20, 32)
    expected = step(layer, x)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: t.detach().contiguous(), lambda t: t):
        assert_same(step(layer, x), expected)


@pytest.mark.parametrize("way", ["parametrize", "prune", "functional_call"])
def test_computed_weights_are_used(layer, way):
    x, plain = torch.randn(4, 32), copy.deepcopy(layer)
    layer(x)
    weights = {name: p.relu() - 0.01 for name, p in layer.named_parameters() if name.endswith("weight")}
    for name, weight in weights.items():
        owner = layer.get_submodule(name.rpartition(".")[0])
        if way == "parametrize":
            parametrize.register_parametrization(owner, "weight", nn.Tanh())
        elif way == "prune":
            prune.random_unstructured(owner, "weight", 0.5)
        plain.get_parameter(name).data = (weight if way == "functional_call" else owner.weight).detach()
    y = torch.func.functional_call(layer, weights, x) if way == "functional_call" else layer(x)
    torch.testing.assert_close(y, plain(x), atol=0.02, rtol=0.02)


def test_a_new_token_count_needs_no_new_plan(layer):
    step(layer, torch.randn(3, 32))
    with mock.patch.object(Plan, "__init__", side_effect=AssertionError):
        for shape in ((0, 32), (1, 32), (200, 32)):
            assert step(layer, torch.randn(shape))["y"].shape == shape
