"""Small inputs for kinds of fault that users of FP8 libraries have reported."""

import copy
import os
import subprocess
import sys

import pytest
import torch
import torch_reference as ref
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch_support import (
    assert_same,
    error,
    fill_allocations,
    growing_batches,
    name_of,
    randomize_norms,
    raw,
    step,
    train,
    two_blocks,
    usable,
)

import fuse8.torch as f8

STRIDED = {
    "transposed": lambda device: torch.randn(32, 20, device=device).T,
    "every_other": lambda device: torch.randn(20, 64, device=device)[:, ::2],
    "packed_qkv": lambda device: torch.randn(2, 10, 96, device=device)[..., 32:64],
    "swapped": lambda device: torch.randn(10, 2, 32, device=device).transpose(0, 1),
    "one_row": lambda device: torch.randn(32, device=device).expand(20, 32),
    "one_column": lambda device: torch.randn(20, 1, device=device).expand(20, 32),
    "one_element": lambda device: torch.randn((), device=device).expand(2, 10, 32),
    "overlapping": lambda device: torch.randn(51, device=device).unfold(0, 32, 1),
    "misaligned": lambda device: torch.randn(641, device=device)[1:].view(20, 32),
}


@pytest.mark.parametrize("layout", STRIDED)
def test_strides_in_layers(layout, recipe, device):
    x, dy = STRIDED[layout](device), STRIDED[layout](device)
    for layer in (*two_blocks(recipe, device), f8.LayerNorm(32, device=device)):
        assert_same(step(copy.deepcopy(layer), x, dy), step(layer, x.contiguous(), dy.contiguous()))


@pytest.mark.parametrize("layout", STRIDED)
def test_strides_in_functions(layout, device):
    def results(x, weight):
        normalized = f8.norm_forward(x, weight, weight, residual=x)
        return (
            raw(f8.quantize(x, f8.Cast("block", columnwise=True)).columnwise),
            raw(f8.quantize_many([x, x])[1].rowwise),
            f8.activate_backward_dbias(x, (x, x), "swiglu"),
            normalized.output,
            f8.norm_backward(x, x, weight, normalized.mu, normalized.rsigma, add=x),
            (f8.transpose(x), f8.swap_first_dims(x), f8.compute_amax(x)),
        )

    x, weight = STRIDED[layout](device), torch.randn(64, device=device)[::2]
    assert_same(results(x, weight), results(x.contiguous(), weight.contiguous()))


def test_strided_parameters(recipe, device):
    model, x = two_blocks(recipe, device), torch.randn(20, 32, device=device)
    strided = copy.deepcopy(model)
    for parameter in strided.parameters():
        parameter.data = torch.stack([parameter.data] * 2, -1)[..., 0]
    assert_same(step(strided, x), step(model, x))


@pytest.mark.parametrize("tokens", [0, 1, 50])
def test_token_counts(tokens, recipe, device, monkeypatch):
    # Padding that is left as it was allocated is then NaN in every format.
    fill_allocations(monkeypatch, 0xFF)
    x, dy = torch.randn(2, tokens, 712, device=device)
    layers = [
        (f8.Linear(712, 712, recipe=recipe), 5e-3),
        (f8.LayerNormMLP(712, 100, "geglu", recipe), 1e-2 if device == "cpu" else 0.1),
    ]
    for layer, tolerance in layers:
        results = step(randomize_norms(layer).to(device), x, dy)
        for key, expected in ref.layer_step(layer, name_of(recipe), x, dy).items():
            assert error(results[key], expected) < tolerance, key
    if name_of(recipe) == "delayed" and tokens:
        linear = layers[0][0]
        assert_same(linear.fp8_amax_history[-1], torch.stack([t.abs().max() for t in (x, linear.weight, dy)]))


@pytest.mark.parametrize("kind", [f8.LayerNorm, f8.RMSNorm, lambda n: f8.LayerNormMLP(n, n)])
def test_aliasing(kind, device):
    layer = kind(32).to(device)
    r, dy = torch.randn(2, 16, 32, device=device)
    kept_r, kept_dy = r.clone(), dy.clone()
    dx = step(layer, r, dy, call=lambda r: r + layer(r))["dx"]
    assert_same((r, dy), (kept_r, kept_dy))
    assert_same(dx, dy + step(layer, r, dy)["dx"])


@pytest.mark.parametrize("reentrant", [False, True])
def test_recompute(reentrant, recipe, device):
    model, batches = two_blocks(recipe, device), growing_batches(3, 32, device)
    twin = copy.deepcopy(model)

    def recomputed(x):
        # The first layer comes again, so that an update between two segments would show.
        for layer in (twin[0], twin[1], twin[0]):
            x = checkpoint(layer, x, use_reentrant=reentrant)
        return x

    assert_same(train(twin, batches, recomputed), train(model, batches, lambda x: model[0](model(x))))


def test_weights_changed_behind_the_version_counter(recipe, device):
    """FSDP2 and graph replay do this; their own tests are beside the other distributed and graph tests."""
    layer, x = f8.Linear(32, 32, False, recipe, device=device), torch.randn(8, 32, device=device)
    with torch.no_grad():
        before = layer(x)
        layer.weight.data.neg_()
        assert error(layer(x), -before) < 1e-3


def test_idle_layers(device):
    a, b = (f8.Linear(32, 32, recipe=usable("delayed", device), device=device) for _ in range(2))
    first, *rest = growing_batches(6, 32, device)
    step(nn.Sequential(a, b), first)
    kept, busy = copy.deepcopy(a.state_dict()), b.fp8_scale
    assert a.fp8_amax_history[-1, 0] == first.abs().max()
    train(b, rest)
    assert_same(a.state_dict(), kept)
    assert b.fp8_scale[0] < busy[0]


def test_plain_checkpoint_gives_default_scales(recipe, device):
    plain = nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 32)).to(device)
    fresh, used = (f8.convert(copy.deepcopy(plain), recipe) for _ in range(2))
    batches = growing_batches(2, 32, device)
    train(used, batches)
    used.load_state_dict(plain.state_dict(), strict=True)
    if name_of(recipe) == "delayed":
        assert used[1].fp8_scale.tolist() == [1, 1, 1] and not used[1].fp8_amax_history.any()
    assert_same(train(used, batches), train(fresh, batches))


def test_resumed_run(recipe, device, tmp_path):
    model, batches = two_blocks(recipe, device), growing_batches(5, 32, device)
    torch.save(train(model, batches[:2])[1], tmp_path / "model.pt")
    resumed = two_blocks(recipe, device)
    resumed.load_state_dict(torch.load(tmp_path / "model.pt", map_location="cpu", weights_only=True))
    assert_same(train(resumed, batches[2:]), train(model, batches[2:]))


def test_checkpoint_opens_with_no_gpu_and_no_fuse8(device, tmp_path):
    state = train(two_blocks(usable("delayed", device), device), growing_batches(2, 32, device))[1]
    torch.save(state, tmp_path / "saved.pt")
    script = (
        "import sys, torch; sys.modules['fuse8'] = None; "
        "torch.save(torch.load('saved.pt', map_location='cpu', weights_only=True), 'again.pt')"
    )
    hidden = {**os.environ, "CUDA_VISIBLE_DEVICES": ""}
    subprocess.run([sys.executable, "-c", script], cwd=tmp_path, env=hidden, check=True)
    model = two_blocks("delayed", "cpu")
    model.load_state_dict(torch.load(tmp_path / "again.pt", weights_only=True))
    assert_same(dict(model.state_dict()), state)


def test_rounding_order(device):
    norm = f8.RMSNorm(2, eps=0.0, device=device, dtype=torch.bfloat16)
    nn.init.constant_(norm.weight, 1.5)
    x = torch.tensor([3.0, 4.0], device=device, dtype=torch.bfloat16)
    assert norm(x)[1].item() == 1.6953125
    rounded_first = ref.norm("rms", x.float(), 1, eps=0).bfloat16() * norm.weight
    assert rounded_first[1].item() == 1.703125


def test_a_subclass_that_reads_more_than_its_parameters_is_left():
    class Masked(torch.nn.Linear):
        def forward(self, x):
            return torch.nn.functional.linear(x, self.weight * getattr(self, "mask", 1))

    class Optional(torch.nn.Linear):
        def forward(self, x):
            y = torch.nn.functional.linear(x, self.weight, self.bias)
            return y * self.scale if hasattr(self, "scale") or x.ndim == 4 else y

    model = torch.nn.ModuleList(
        [Masked(8, 8), Optional(8, 8), torch.nn.LazyLinear(8), torch.nn.Linear(80, 80)]
    )
    assert [hasattr(layer, "recipe") for layer in f8.convert(model)] == [False, False, False, True]


def test_a_tangent_is_not_dropped():
    layer = f8.Linear(8, 8).requires_grad_(False)
    with torch.autograd.forward_ad.dual_level(), pytest.raises(NotImplementedError, match="jvp"):
        layer(torch.autograd.forward_ad.make_dual(torch.ones(8), torch.ones(8)))
