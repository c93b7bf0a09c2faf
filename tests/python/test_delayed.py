import copy
import dataclasses
from pathlib import Path
from unittest import mock

import pytest
import torch
import torch_reference as ref
from torch import nn
from torch_support import assert_same, error, growing_batches, step, train, two_blocks, usable

import fuse8.torch as f8
from fuse8 import _core

# Written once, by a Linear(4, 2) with history_length=3 after two steps. Every later release must open it.
VERSION_1 = Path(__file__).with_name("delayed_format_1.pt")


def delayed_linear(device, **options):
    recipe = dataclasses.replace(usable("delayed", device), **options)
    return f8.Linear(32, 32, recipe=recipe, device=device)


@pytest.mark.parametrize(
    "options", [{"history_length": 3}, {"history_length": 1}, {"amax": "most_recent", "margin": 2}]
)
def test_scales_follow_the_history(options, device):
    layer, amaxes, scales = delayed_linear(device, **options), [], None
    window = options.get("history_length", 1)
    largest = torch.tensor([448.0, 448.0, 57344.0]) / 2 ** options.get("margin", 0)
    for size in (4, 1, 1, 1, 8, 3):
        x, dy = size * torch.randn(2, 20, 32, device=device)
        results = step(layer, x, dy)
        for key, expected in ref.layer_step(layer, "delayed", x, dy, scales).items():
            assert error(results[key], expected) < 5e-3, key
        amaxes.append(torch.stack([t.detach().abs().max().cpu() for t in (x, layer.weight, dy)]))
        scales = largest / torch.stack(amaxes[-window:]).amax(0)
        assert_same(layer.fp8_scale, scales)


@pytest.mark.parametrize("earlier", [None, 0.0, float("inf")])
def test_an_unknown_scale_is_not_used(earlier, device):
    """With the default scale of 1, this input would saturate and this gradient would vanish."""
    layer = delayed_linear(device)
    x, dy = 1e4 * torch.randn(20, 32, device=device), 1e-9 * torch.randn(20, 32, device=device)
    if earlier is not None:
        step(layer, 2 * x, torch.full_like(dy, earlier))
    results = step(layer, x, dy)
    assert error(results["y"], x @ layer.weight.T) < 0.1 and error(results["dx"], dy @ layer.weight) < 0.1


def test_evaluation_leaves_the_state_alone(device):
    layer, x = delayed_linear(device), torch.randn(20, 32, device=device)
    step(layer, x)
    kept = copy.deepcopy(layer.state_dict())
    with torch.no_grad():
        layer(100 * x)
    assert_same(layer.state_dict(), kept)


def test_a_layer_with_no_backward_pass_is_updated(device):
    frozen, trained = delayed_linear(device).requires_grad_(False), delayed_linear(device)
    x = torch.full((4, 32), 7.0, device=device)
    trained(frozen(x)).sum().backward()
    assert frozen.fp8_scale[[0, 2]].tolist() == [64, 1]


def test_another_model_s_backward_pass_changes_nothing(device):
    a, b, x = delayed_linear(device), delayed_linear(device), torch.full((4, 32), 7.0, device=device)
    first, second = a(x).sum(), b(x).sum()
    first.backward()
    assert b.fp8_scale.tolist() == [1, 1, 1]
    second.backward()
    assert b.fp8_scale[0] == 64


def test_one_update_for_all_layers_and_microbatches(device):
    model, batches = two_blocks(usable("delayed", device), device), growing_batches(3, 32, device)
    with (
        mock.patch.object(_core, "update_delayed_scales", wraps=_core.update_delayed_scales) as update,
        f8.reuse_weights(),
    ):
        for x in batches:
            step(model, x)
    assert update.call_count == 2  # One launch for each FP8 format.
    assert model[1].fp8_amax_history.count_nonzero(0).tolist() == [1, 1, 1]


def test_updates_go_on_after_a_failed_backward_pass(device):
    layer, x = delayed_linear(device), torch.full((4, 32), 7.0, device=device, requires_grad=True)
    x.register_hook(lambda grad: 1 / 0)
    with pytest.raises(ZeroDivisionError):
        layer(x).sum().backward()
    step(layer, x)
    assert layer.fp8_scale[0] == 64


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_state_stays_fp32(dtype, device):
    model = two_blocks(usable("delayed", device), "cpu")
    state = train(model, growing_batches(2, 32, "cpu"))[1]
    after = model.to(device, dtype).state_dict()
    for key in (key for key in state if "fp8_" in key):
        assert_same(after[key], state[key])
    assert step(model, torch.randn(4, 32, device=device, dtype=dtype))["y"].dtype == dtype
    assert not list(model.buffers())


def test_way_back():
    plain = nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 32))
    model = f8.convert(copy.deepcopy(plain), "delayed")
    state = train(model, growing_batches(2, 32, "cpu"))[1]
    assert set(state) - set(plain.state_dict()) == {"1.fp8_version", "1.fp8_amax_history", "1.fp8_scale"}
    plain.load_state_dict(f8.plain_state_dict(state), strict=True)
    assert_same(plain[1].weight, model[1].weight)
    assert list(f8.convert(plain, "current").state_dict()) == list(f8.plain_state_dict(state))
    assert plain.load_state_dict(state, strict=True).unexpected_keys == []


def test_a_partial_load_keeps_the_scales():
    layer = delayed_linear("cpu")
    step(layer, torch.full((4, 32), 7.0))
    layer.load_state_dict({"bias": torch.zeros(32)}, strict=False)
    assert layer.fp8_scale[0] == 64


def test_format_version_1(device):
    layer = f8.Linear(4, 2, recipe=f8.DelayedScaling(history_length=3, emulate=True), device=device)
    state = torch.load(VERSION_1, weights_only=True)
    layer.load_state_dict(state, strict=True)
    assert layer.fp8_amax_history.tolist() == [[0, 0, 0], [7, 0.5, 1], [3.5, 0.5, 1]]
    assert layer.fp8_scale.tolist() == [64, 896, 57344]
    # Each of the four weights is 0.5. The loaded scale makes 6.25 a 400, which rounds to 384. 14 would clip.
    for x, y in ((6.25, 12), (14.0, 28)):
        assert layer(torch.full((1, 4), x, device=device)).tolist() == [[pytest.approx(y)] * 2]


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("fp8_version", torch.tensor(2), "fp8_version is 2, but this fuse8 reads version 1; upgrade"),
        ("fp8_amax_history", torch.zeros(16, 3), r"has shape \[16, 3\], but a recipe with history_length=3"),
        ("fp8_scale", torch.zeros(3), "must be finite and positive"),
        ("fp8_scale", None, "fp8_scale is None"),
    ],
)
def test_bad_state_is_refused(key, value, message):
    layer = f8.Linear(4, 2, recipe=f8.DelayedScaling(history_length=3))
    with pytest.raises(RuntimeError, match=message):
        layer.load_state_dict({**torch.load(VERSION_1, weights_only=True), key: value})
    assert layer.fp8_scale.tolist() == [1, 1, 1]
