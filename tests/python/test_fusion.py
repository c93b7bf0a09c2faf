"""Blocks of any family are fused by what they compute, and nothing else is."""

import copy
import functools
from unittest import mock

import pytest
import torch
import torch_reference as ref
from torch import nn
from torch.nn import functional
from torch.utils import checkpoint
from torch_families import FAMILIES, HandBlock, build, gradients, loss_of
from torch_support import chains, compiled, error, name_of, usable

import fuse8.torch as f8
from fuse8.torch._chain.plan import Plan


def in_fp8(model):
    return [name for name, module in model.named_modules() if hasattr(module, "recipe")]


def worst(results, expected):
    assert results.keys() == expected.keys()
    # Softmax cancels the gradient of the keys' bias, which leaves only noise.
    return max(error(value, expected[key]) for key, value in results.items() if not key.endswith(KEY_BIASES))


KEY_BIASES = "k_proj.bias", "key.bias"


def own_code():
    """Any hook makes every block run its own code, with FP8 linear layers."""
    return nn.modules.module.register_module_forward_hook(lambda *arguments: None)


def assert_fused(family, found):
    assert " | ".join(FAMILIES[family][2]) in " | ".join(found[1:])


def assert_exact(make, run, recipe="speculative"):
    def distance():
        plain = make()
        model = f8.convert(copy.deepcopy(plain), recipe)
        name = recipe if isinstance(recipe, str) else name_of(recipe)
        return worst(run(model), run(ref.stepwise(plain, name, in_fp8(model))))

    # Now and then FP64 rounds a value near a tie the other way. A wrong formula fails every draw.
    assert any(distance() < 1e-4 for _ in range(8))


@pytest.mark.parametrize("family", FAMILIES)
def test_matches_the_same_quantization_step_by_step(family):
    assert_exact(lambda: build(family), lambda model: gradients(family, model))


@pytest.mark.parametrize("family", ["Qwen3", "GPT2"])
@pytest.mark.parametrize("name", ["current", "delayed", "block", "mxfp8"])
def test_so_does_every_recipe(family, name):
    assert_exact(lambda: build(family), lambda model: gradients(family, model), name)


@pytest.mark.parametrize("family", FAMILIES)
def test_fully_fused_and_no_further_from_high_precision(family, device):
    ratios = []
    for _ in range(3):
        plain = build(family, device).bfloat16()
        model = f8.convert(copy.deepcopy(plain), usable("speculative", device))
        exact, fused = gradients(family, plain.float()), gradients(family, model)
        with own_code():
            apart = gradients(family, model)
        keys = [key for key in exact if key != "loss" and not key.endswith(KEY_BIASES)]
        ratios.append([sum(error(found[key], exact[key]) for key in keys) for found in (fused, apart)])
    assert sum(fused for fused, _ in ratios) < 1.15 * sum(apart for _, apart in ratios)
    assert_fused(family, chains(lambda: loss_of(family, model)))


@pytest.mark.parametrize("family", ["Qwen3", "Gemma3", "GPT2", "Falcon40B", "Bert", "nanoGPT"])
def test_other_lengths_stay_fused(family, device):
    if family == "Falcon40B" and torch.__version__ < "2.9":
        pytest.skip("this TorchDynamo cannot trace Falcon's attention for a length that changes")
    model = f8.convert(build(family, device), usable("speculative", device))
    for length in (12, 7, 3, 16, 64, 1):
        fused = gradients(family, model, length=length)
        assert_fused(family, chains(lambda n=length: loss_of(family, model, length=n)))
        if length > 1:
            with own_code():
                assert worst(fused, gradients(family, model, length=length)) < 0.45


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("family", ["Gemma3", "GPTNeoX", "nanoGPT"])
def test_torch_compile_gets_the_same_chains(family, dynamic, device):
    model = f8.convert(build(family, device), usable("speculative", device))
    fast = compiled(model, device, dynamic=dynamic)
    options = {} if family == "nanoGPT" else {"use_cache": False}
    assert worst(gradients(family, model, fast, **options), gradients(family, model, **options)) < 0.2
    assert_fused(family, chains(lambda: loss_of(family, model, fast, **options)))


@pytest.mark.parametrize("family", ["Llama", "Phi3"])
def test_compiled_blocks_rotate_q_and_k_where_the_gemm_left_them(family, device):
    model = f8.convert(build(family, device), usable("speculative", device))
    fast, packed, forward = compiled(model, device), [], Plan.forward
    loss_of(family, model, fast, use_cache=False)

    def logged(plan, tensors, states, packs):
        packed.append(packs)
        return forward(plan, tensors, states, packs)

    with mock.patch.object(Plan, "forward", logged):
        loss_of(family, model, fast, use_cache=False)
    assert sum(packed) == 2


class ScalesKeptQ(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.qkv = nn.LayerNorm(64), nn.Linear(64, 192)
        self.register_buffer("angles", torch.randn(1, 8).repeat(1, 2))

    def attend(self, x, cos, sin):
        q, k, v = (t.view(1, 1, 4, 16).transpose(1, 2) for t in self.qkv(self.norm(x)).chunk(3, -1))
        q, k = (t * cos + torch.cat((-t[..., 8:], t[..., :8]), -1) * sin for t in (q, k))
        return q.mul_(0.5) @ k.mT @ v

    def forward(self, x):
        keep = functools.partial(checkpoint.create_selective_checkpoint_contexts, keep_chains)
        tables = self.angles.cos(), self.angles.sin()
        return checkpoint.checkpoint(self.attend, x, *tables, use_reentrant=False, context_fn=keep)


def keep_chains(_, op, *args, **kwargs):
    return op.overloadpacket is torch.ops.fuse8.chain


def test_a_selective_checkpoint_notices_a_write_to_the_q_that_it_kept():
    block, x = f8.convert(ScalesKeptQ()), torch.randn(1, 1, 64, requires_grad=True)
    assert chains(lambda: block(x)) == ["norm linear rotate"]
    with pytest.raises(RuntimeError, match="has been mutated"):
        block(x).sum().backward()


@pytest.mark.parametrize("family", ["Qwen3", "GPT2", "Olmo2"])
def test_under_autocast(family, device):
    model = f8.convert(build(family, device), usable("speculative", device))
    with torch.autocast(device, torch.bfloat16):
        fused = gradients(family, model)
        assert sum("rotate" in steps for steps in chains(lambda: loss_of(family, model))) == 2
        with own_code():
            assert worst(fused, gradients(family, model)) < 0.5


def test_positions_for_each_sequence():
    positions = torch.stack([torch.arange(12), torch.arange(12) * 3 + 5])
    assert_exact(lambda: build("Llama"), lambda model: gradients("Llama", model, position_ids=positions))


def test_the_cache_is_filled_and_all_layers_share_a_graph():
    plain = build("Mistral", num_hidden_layers=4)
    model, tokens = f8.convert(copy.deepcopy(plain)), torch.randint(60, (2, 6))
    before = torch._dynamo.utils.counters["stats"]["unique_graphs"]
    caches = [both(tokens).past_key_values for both in (model, plain)]
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"] == before + 1
    for ours, theirs in zip(*(cache.layers for cache in caches), strict=True):
        assert error(ours.keys, theirs.keys) < 0.25 and error(ours.values, theirs.values) < 0.25


class Formula(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


def hand_results(model):
    x = torch.randn(2, 9, 64, generator=torch.Generator().manual_seed(2)).to(next(model.parameters()).dtype)
    model.zero_grad()
    y = model(x.requires_grad_())
    y.sin().sum().backward()
    return {"y": y, "dx": x.grad, **{name: p.grad for name, p in model.named_parameters()}}


@pytest.mark.parametrize(
    ("function", "is_known"),
    [
        (lambda x: x * 0.5 * (1 + torch.erf(x / 1.41421)), True),
        (lambda x: x / (1 + torch.exp(-x)), True),
        (nn.ReLU(inplace=True), True),
        (lambda x: functional.gelu(x) * 1.001, False),
        (lambda x: functional.relu(x) - functional.relu(x - 500), False),
        (lambda x: functional.silu(x).clamp(max=1000), False),
        (lambda x: x * torch.sigmoid(x).detach(), False),
        (lambda x: functional.silu(x) + 0 * x.mean(1, keepdim=True), False),
    ],
)
def test_activations_go_by_their_values(function, is_known):
    def make():
        return HandBlock(activation=Formula(function))

    assert_exact(make, hand_results)
    model = f8.convert(make())
    assert ("norm linear activation linear add" in chains(lambda: hand_results(model))) == is_known


class OddNorm(nn.Module):
    def __init__(self, formula):
        super().__init__()
        self.formula, self.weight = formula, nn.Parameter(torch.randn(64))

    def forward(self, x):
        return self.formula(x, self.weight)


@pytest.mark.parametrize(
    ("formula", "is_known"),
    [
        (lambda x, w: x / (x.square().sum(-1, keepdim=True) / 64 + 0.3).sqrt() * (w + 1), True),
        (lambda x, w: functional.rms_norm(x, (64,)) * w, True),
        (lambda x, w: w * (x - x.mean(-1, keepdim=True)) * (x.var(-1, keepdim=True) + 1e-5).rsqrt(), False),
        (lambda x, w: w * x / (x.square().mean(-1, keepdim=True).sqrt() + 0.01), False),
        (lambda x, w: w * x * (x.square().mean((-2, -1), keepdim=True) + 1e-5).rsqrt(), False),
    ],
)
def test_norms_go_by_their_values(formula, is_known):
    def make():
        block = HandBlock()
        block.first = OddNorm(formula)
        return block

    assert_exact(make, hand_results)
    model = f8.convert(make())
    assert ("norm linear rotate" in chains(lambda: hand_results(model))) == is_known


class Turning(nn.Module):
    """q, k and v, turned by a function of one's own."""

    def __init__(self, turn, learned=False):
        super().__init__()
        self.turn, self.norm, self.qkv = turn, nn.LayerNorm(64), nn.Linear(64, 192)
        self.cos = nn.Parameter(torch.randn(9, 1, 8), learned)
        self.sin = nn.Parameter(torch.randn(9, 1, 8), learned)

    def forward(self, x):
        q, k, v = self.qkv(self.norm(x)).unflatten(-1, (3, 4, 16)).unbind(2)
        with torch.set_grad_enabled(self.cos.requires_grad), torch.autocast(x.device.type, enabled=False):
            tables = self.cos.cos(), self.sin.sin()
        cos, sin = (table.unsqueeze(0) for table in tables)
        return self.turn(q, cos, sin) * self.turn(k, cos, sin).flip(1) + v


def in_halves(x, cos, sin):
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


def interleaved(x, cos, sin):
    a, b = x[..., ::2], x[..., 1::2]
    return torch.stack([a * cos - b * sin, b * cos + a * sin], -1).flatten(-2)


def backwards(x, cos, sin):
    a, b = x.chunk(2, -1)
    return torch.cat([a * cos + b * sin, b * cos - a * sin], -1)


@pytest.mark.parametrize(
    ("turn", "learned", "is_known"),
    [
        (in_halves, False, True),
        (interleaved, False, True),
        (backwards, False, False),
        (in_halves, True, False),
    ],
)
def test_rotations_go_by_their_values(turn, learned, is_known):
    def run(model):
        return {key: value for key, value in hand_results(model).items() if value is not None}

    assert_exact(lambda: Turning(turn, learned), run)
    model = f8.convert(Turning(turn, learned))
    run(model)
    assert ("cat" not in (table := str(f8.report(model, quiet=True))) and "stack" not in table) == is_known


class Meddling(HandBlock):
    """It changes a norm's input and a layer's output in place, and counts its calls."""

    calls = 0

    def forward(self, x):
        self.calls += 1
        x = x * 1
        with torch.no_grad():
            frozen = self.first(x)
        x[:, 0] = 0
        hidden = self.mlp[0](self.second(x))
        alias = hidden[..., :3]
        alias += 1
        return x + self.mlp[2](self.mlp[1](hidden)) + self.out(frozen) + self.qkv(x)[..., :64]


def test_nothing_moves_across_a_write_or_a_mode():
    def run(model):
        return {key: value for key, value in hand_results(model).items() if value is not None}

    assert_exact(Meddling, run)
    model = f8.convert(Meddling())
    for count in (1, 2, 3):
        assert run(model).keys() == run(Meddling()).keys() and model.calls == count


def test_dropout_keeps_its_place_and_the_sum_joins_the_next_norm():
    model = f8.convert(HandBlock(dropout=0.5))
    torch.manual_seed(3)
    fused = hand_results(model)
    with own_code():
        torch.manual_seed(3)
        assert worst(fused, hand_results(model)) < 0.05
    hand_results(model)
    assert "PyTorch runs scaled_dot_product_attention, dropout, add" in str(f8.report(model, quiet=True))


class Branching(HandBlock):
    def forward(self, x):
        return super().forward(x if x.sum() > 0 else -x)


def test_what_cannot_be_captured_runs_its_own_code_and_report_says_why():
    model = f8.convert(Branching())
    assert "first call" in str(f8.report(model, quiet=True))
    assert_exact(Branching, hand_results)
    assert "linear activation linear" in chains(lambda: hand_results(model))
    assert "it cannot be captured" in str(f8.report(model, quiet=True))


def test_a_wrong_call_raises_its_own_error_and_spoils_nothing():
    model = f8.convert(HandBlock())
    with pytest.raises(RuntimeError, match="normalized_shape"):
        model(torch.randn(2, 9, 60))
    assert chains(lambda: hand_results(model))[0] == "norm linear rotate"


def test_a_changed_attribute_takes_effect():
    model = f8.convert(build("Granite"))
    before = gradients("Granite", model)
    for factor in (0.5, 0.125, 0.25):
        model.model.layers[1].residual_multiplier = factor
        with own_code():
            expected = gradients("Granite", model)
        assert worst(gradients("Granite", model), expected) < 0.2
    assert worst(gradients("Granite", model), before) == 0


@pytest.mark.parametrize("family", ["Gemma3", "Bert", "timm"])
def test_revert_and_disabled_give_the_original(family):
    plain = build(family)
    model, expected = f8.convert(copy.deepcopy(plain)), gradients(family, plain)
    gradients(family, model)
    with f8.disabled():
        assert worst(gradients(family, model), expected) == 0
    assert [type(m) for m in f8.revert(model).modules()] == [type(m) for m in plain.modules()]
    assert worst(gradients(family, model), expected) == 0
