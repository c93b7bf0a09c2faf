import math

import pytest
import torch
import torch_reference as ref
from torch_support import compiled, error

import fuse8.torch as f8


def reference(qkv, cos, sin, heads, kv_heads, width, interleaved, gammas):
    q, k, v = qkv.unflatten(-1, (heads + 2 * kv_heads, -1)).split([heads, kv_heads, kv_heads], -2)

    def turned(x, gamma):
        if gamma is not None:
            x = ref.norm("rms", x.reshape(*x.shape[:-2], -1, len(gamma)), gamma, eps=1e-6).view(x.shape)
        pairs = (
            x[..., :width].unflatten(-1, (-1, 2)) if interleaved else x[..., :width].unflatten(-1, (2, -1)).mT
        )
        pairs = torch.view_as_real(torch.complex(*pairs.unbind(-1)) * torch.complex(cos, sin)[..., None, :])
        return torch.cat([(pairs if interleaved else pairs.mT).flatten(-2), x[..., width:]], -1)

    return turned(q, gammas[0]), turned(k, gammas[1]), v


@pytest.mark.parametrize("norm", [None, "head", "all"])
@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(
    ("size", "width", "positions"), [(64, 64, (5,)), (80, 32, (3, 5)), (7, 4, (1, 5)), (16, 16, (3, 1))]
)
def test_values_and_gradients(size, width, positions, interleaved, norm, device):
    angles = torch.randn(*positions, width // 2)
    leaves = [torch.randn(3, 5, 8 * size)]
    leaves += [torch.randn(size * (count if norm == "all" else 1)) for count in (4, 2) if norm]
    results = []
    for ours in (True, False):
        qkv, *gammas = own = [(x.to(device) if ours else x.double()).clone().requires_grad_() for x in leaves]
        cos, sin = (table.to(qkv) for table in (angles.cos(), angles.sin()))
        named = dict(zip(("q_gamma", "k_gamma"), gammas, strict=False))
        parts = (
            f8.rotary(qkv, cos, sin, 4, 2, rotary_dim=width, interleaved=interleaved, **named)
            if ours
            else reference(qkv, cos, sin, 4, 2, width, interleaved, gammas or [None] * 2)
        )
        results.append([*parts, *torch.autograd.grad(sum(part.sin().sum() for part in parts), own)])
    assert max(map(error, *results)) < 1e-5


def test_each_sequence_has_its_own_positions(device):
    angles = torch.tensor([[0.0, 1], [3, 0]], device=device)[..., None]
    q = f8.rotary(torch.tensor([1.0, 0], device=device).expand(2, 2, 2), angles.cos(), angles.sin(), 1, 0)[0]
    expected = [[[1, 0], [0.540302, 0.841471]], [[-0.989992, 0.141120], [1, 0]]]
    assert error(q[:, :, 0], torch.tensor(expected)) < 1e-6


def test_part_of_a_head_turns(device):
    angles = torch.tensor([math.pi / 2, math.pi], device=device)
    q = f8.rotary(torch.arange(1.0, 9, device=device), angles.cos(), angles.sin(), 1, 0, rotary_dim=4)[0]
    assert error(q[0], torch.tensor([-3, -2, 1, -4, 5, 6, 7, 8])) < 1e-6


def test_outputs_may_be_changed_in_place_or_left_unused(device):
    qkv, table = torch.randn(4, 48, device=device, requires_grad=True), torch.ones(4, 8, device=device)
    q, k, _ = f8.rotary(qkv, table, 0 * table, 1)
    (q.mul_(3).sum() + k.sum()).backward()
    assert torch.equal(qkv.grad, torch.tensor([3.0, 1, 0], device=device).repeat_interleave(16).expand(4, 48))


def test_compiles(device):
    def function(qkv, table):
        return sum(part.sin().sum() for part in f8.rotary(qkv, table.cos(), table.sin(), 2, 1))

    qkv, table = torch.randn(2, 6, 64, device=device, requires_grad=True), torch.randn(6, 16, device=device)
    grads = [torch.autograd.grad(f(qkv, table), qkv)[0] for f in (compiled(function, device), function)]
    assert error(*grads) < 1e-5


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"heads": 5}, "qkv has 48 features"),
        ({"cos": torch.ones(3, 8), "sin": torch.ones(3, 8)}, r"must broadcast to \[4\]"),
        ({"rotary_dim": 4}, "last dimension of 2 or 4"),
        ({"cos": torch.ones(4, 8, requires_grad=True)}, "cos requires a gradient"),
        ({"q_gamma": torch.ones(16)}, "both or neither"),
        ({"q_gamma": torch.ones(16), "k_gamma": torch.ones(3)}, r"k_gamma is \[1, 3\]"),
    ],
)
def test_errors(change, message):
    arguments = {"qkv": torch.ones(4, 48), "cos": torch.ones(4, 8), "sin": torch.ones(4, 8), "heads": 1}
    with pytest.raises(ValueError, match=message):
        f8.rotary(**arguments | change)
