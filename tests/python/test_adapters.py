"""LoRA's adapters inside the chains."""

import copy

import peft
import pytest
import torch
import torch._inductor.config
from torch import nn
from torch_families import FAMILIES, build, gradients, loss_of
from torch_support import chains, compiled, error, step, usable

import fuse8.torch as f8

pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out")


def with_lora(model, targets="all-linear", **options):
    torch.manual_seed(1)
    config = peft.LoraConfig(r=4, lora_alpha=2, target_modules=targets, init_lora_weights=False, **options)
    return peft.get_peft_model(model, config)


def unfused(model):
    """The same FP8 layers, with the adapters in PyTorch."""
    twin = copy.deepcopy(model)
    for module in twin.modules():
        if hasattr(module, "lora_A"):
            module.base_layer.register_forward_hook(lambda *_: None)
    return twin


def assert_no_further(results, others, exact):
    assert results.keys() == exact.keys()
    errors = [
        sum(error(found[name], exact[name]) ** 2 for name in exact if exact[name] is not None) ** 0.5
        for found in (results, others)
    ]
    assert errors[0] < 1.25 * errors[1]


@pytest.mark.parametrize("family", ["Llama", "Qwen2", "Qwen3", "Gemma3", "Phi3", "Granite", "GPT2", "Bert"])
def test_adapters_on_every_layer_keep_the_fusion(family, device):
    plain = with_lora(build(family, device))
    model = f8.convert(copy.deepcopy(plain), usable("speculative", device))
    twin, wanted = unfused(model), FAMILIES[family][2]
    assert_no_further(*(gradients(family, m) for m in (model, twin, plain)))
    found = " | ".join(chains(lambda: loss_of(family, model)))
    assert " | ".join(wanted) in found
    captured = [line for line in str(f8.report(model, quiet=True)).splitlines() if "PyTorch runs" in line]
    assert captured and (family == "Bert" or not any("linear" in line.split("runs")[1] for line in captured))


class Adapted(nn.Module):
    """Written by hand, with the factor on the inside."""

    def __init__(self, inputs, outputs, rank, dropout=0.0):
        super().__init__()
        self.layer, self.dropout = nn.Linear(inputs, outputs), nn.Dropout(dropout)
        self.a, self.b = nn.Parameter(torch.randn(rank, inputs)), nn.Parameter(torch.randn(outputs, rank))

    def forward(self, x):
        hidden = nn.functional.linear(self.dropout(x), self.a)
        return nn.functional.linear(0.25 * hidden, self.b) + self.layer(x)


class Pair(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.first, self.plain, self.second = (
            Adapted(40, 24, 3),
            nn.Linear(40, 8),
            Adapted(40, 56, 16, dropout),
        )

    def forward(self, x):
        return torch.cat([self.first(x), self.plain(x), self.second(x)], -1)


@pytest.mark.parametrize("dropout", [0.0, 0.5])
@pytest.mark.parametrize("compiles", [False, True])
@torch._inductor.config.patch(fallback_random=True)
def test_the_adapters_own_terms_are_exact(compiles, dropout, recipe, device):
    """With zeros for the weights, FP8 adds no error."""
    plain, x = Pair(dropout).to(device), torch.randn(3, 7, 40, device=device)
    for layer in (plain.first.layer, plain.plain, plain.second.layer):
        nn.init.zeros_(layer.weight).requires_grad_(False)
    model = f8.convert(copy.deepcopy(plain), recipe)
    call = compiled(model, device) if compiles else model
    with torch.random.fork_rng():
        results = step(model, x, call=call)
    torch.testing.assert_close(results, step(plain, x), rtol=1e-3, atol=1e-2)
    assert chains(lambda: call(x)) == ["linear*3 rotate"]


def test_adapters_in_fp32_on_a_bf16_model(device):
    plain = with_lora(build("Llama", device).bfloat16(), ["q_proj", "v_proj", "down_proj"])
    model = f8.convert(copy.deepcopy(plain), usable("block", device))
    results = [gradients("Llama", m) for m in (model, unfused(model), plain)]
    assert_no_further(*results)
    assert {grad.dtype for grad in results[0].values()} == {torch.float32}
    assert chains(lambda: loss_of("Llama", model))[:3] == FAMILIES["Llama"][2]


def seeded(family, model, **options):
    torch.manual_seed(2)
    return gradients(family, model, **options)


@pytest.mark.parametrize("family", ["Llama", "Qwen3", "Phi3", "GPT2"])
def test_dropout_has_pytorchs_masks(family, device):
    plain = with_lora(build(family, device), lora_dropout=0.5)
    model = f8.convert(copy.deepcopy(plain), usable("speculative", device))
    assert_no_further(*(seeded(family, m) for m in (model, unfused(model), plain)))
    assert loss_of(family, model) != loss_of(family, model)


def test_dropout_ends_a_chain_only_where_it_reads(device):
    model = with_lora(build("Llama", device).bfloat16(), lora_dropout=0.1)
    f8.convert(model, usable("block", device), store_frozen=True)
    wanted = ["norm", "linear*3 rotate", "linear add", "norm", "linear*2 activation", "linear add"]
    assert chains(lambda: loss_of("Llama", model))[:6] == wanted
    assert chains(lambda: loss_of("Llama", model.eval()))[:3] == FAMILIES["Llama"][2]


@pytest.mark.parametrize("reentrant", [False, True])
def test_a_checkpoint_repeats_the_masks(reentrant, device):
    model = f8.convert(with_lora(build("Llama", device), lora_dropout=0.5), usable("current", device))
    model.enable_input_require_grads()
    wanted = seeded("Llama", model, use_cache=False)
    model.gradient_checkpointing_enable({"use_reentrant": reentrant})
    torch.testing.assert_close(seeded("Llama", model, use_cache=False), wanted)


def test_switching_and_scaling_adapters_takes_effect(device):
    recipe, base = usable("speculative", device), build("Llama", device)
    model = f8.convert(with_lora(copy.deepcopy(base)), recipe)
    losses = [loss_of("Llama", model)]
    with model.disable_adapter():
        assert loss_of("Llama", model) == loss_of("Llama", f8.convert(base, recipe))
    for module in model.modules():
        if hasattr(module, "lora_A"):
            module.scale_layer(4)
    losses += [loss_of("Llama", m) for m in (model, unfused(model))]
    assert abs(losses[1] - losses[2]) < 0.3 * abs(losses[1] - losses[0])


def test_our_own_mlp_with_adapters(device):
    mlp = f8.LayerNormMLP(32, 48, "swiglu", usable("current", device), device=device)
    model, x = with_lora(mlp, ["fc1", "fc2"]), torch.randn(9, 32, device=device)
    assert_no_further(step(model, x), step(unfused(model), x), step(f8.revert(copy.deepcopy(model)), x))
    assert chains(lambda: model(x)) == ["norm linear activation linear"]
