"""`store_frozen` on stacked experts, their adapters, and the experts of an FP8 checkpoint."""

import copy
import io
from unittest import mock

import peft
import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from test_experts import inputs, step
from test_frozen import load_both_ways
from torch import nn
from torch_families import MIXTURES, build, gradients, loss_of
from torch_support import E4M3, assert_same, chains, compiled, error, grouped, raw

import fuse8.torch as f8

needs_stacks = pytest.mark.skipif(transformers.__version__ < "5", reason="transformers 4 stacks no experts")
STACKS = ("gate_up_proj", "down_proj")
WIDE = {"hidden_size": 128, "moe_intermediate_size": 256, "head_dim": 64, "num_hidden_layers": 1}
EXPERTS = "model.layers.0.mlp.experts"


def stored(model, device, **options):
    return f8.convert(model, grouped("block", device), store_frozen=True, **options)


def frozen(family, device, **options):
    return build(family, device, **options).requires_grad_(False)


def with_lora(model, stacks=STACKS, modules=("q_proj",), **options):
    torch.manual_seed(1)
    targets = {"target_modules": list(modules), "target_parameters": [f"experts.{name}" for name in stacks]}
    return peft.get_peft_model(
        model, peft.LoraConfig(r=4, lora_alpha=1, init_lora_weights=False, **targets), **options
    )


def values(state, key):
    codes, scales = state[key], state[f"{key}_scale_inv"]
    spread = scales.repeat_interleave(128, 1).repeat_interleave(128, 2)
    return codes.float() * spread[:, : codes.shape[1], : codes.shape[2]]


def assert_same_bytes(state, wanted):
    assert_same(*({key: raw(value) for key, value in own.items()} for own in (state, wanted)))


def assert_near(results, wanted, tolerance):
    assert results.keys() == wanted.keys()
    assert max(error(results[name], wanted[name]) for name in wanted if wanted[name] is not None) < tolerance


def own_experts(device, width=48, ffn=200):
    layer = f8.Experts(5, width, ffn, recipe=grouped("block", device), bias=True, device=device)
    for name in STACKS:
        weight = getattr(layer, name).requires_grad_(False)
        weight.mul_(4 ** torch.randn(5, weight.shape[1], 1, device=device).clamp(-1, 1))
    return layer


@pytest.mark.parametrize(("width", "ffn"), [(48, 200), (256, 128), (130, 7)])
@pytest.mark.parametrize("compiles", [False, True])
def test_stored_experts_give_the_bits_of_the_block_recipe(width, ffn, compiles, device):
    plain, arguments = own_experts(device, width, ffn), inputs(device, "sentinels", width=width)
    layer = stored(copy.deepcopy(plain), device)
    assert layer.gate_up_proj.untyped_storage().nbytes() == 5 * 2 * ffn * width and "stored=True" in repr(
        layer
    )
    assert 0.02 < error(values(layer.state_dict(), "down_proj"), plain.down_proj) < 0.03
    results = step(layer, *arguments, compiled(layer, device) if compiles else None)
    assert_same(results, step(plain, *arguments) | {f"{name}_scale_inv": None for name in STACKS})


def test_disabled_and_reverted_experts_have_the_values(device):
    layer, arguments = stored(own_experts(device), device), inputs(device)
    wanted = values(layer.state_dict(), "down_proj")
    with f8.disabled():
        y = layer(*arguments)
    assert_same(f8.revert(layer).down_proj.data, wanted)
    assert_same(layer(*arguments), y)


def test_refusals(device):
    layer = own_experts(device)
    layer.down_proj[3, 0, 0] = torch.inf
    with pytest.raises(ValueError, match=r"0\.down_proj has Inf or NaN"):
        stored(nn.Sequential(layer), device)
    assert layer.gate_up_proj.dtype == torch.float32
    layer = stored(own_experts(device), device)
    with pytest.raises(ValueError, match="reset_parameters needs weights in high precision"):
        layer.reset_parameters()
    with pytest.raises(ValueError, match="gate_up_proj requires a gradient, but one that is stored in FP8"):
        layer.requires_grad_()(*inputs(device))
    nn.utils.parametrize.register_parametrization(layer.requires_grad_(False), "down_proj", nn.Identity())
    with pytest.raises(ValueError, match="down_proj is parametrized, but one that is stored in FP8"):
        layer(*inputs(device))


class Reader(nn.Module):
    def __init__(self, experts):
        super().__init__()
        self.experts = experts

    def forward(self, x):
        return x @ self.experts.down_proj[0]


@pytest.mark.filterwarnings("ignore:convert")
def test_stacks_that_train_or_that_the_model_reads_are_not_stored():
    half = own_experts("cpu")
    half.down_proj.requires_grad_()
    for model in (half, Reader(own_experts("cpu"))):
        assert {weight.dtype for weight in stored(model, "cpu").parameters()} == {torch.float32}


@needs_stacks
@pytest.mark.parametrize("family", MIXTURES)
def test_a_mixture_is_stored_and_stays_fused(family, device):
    plain = frozen(family, device)
    plain.get_input_embeddings().requires_grad_()
    model, twin = stored(copy.deepcopy(plain), device), f8.convert(plain, grouped("block", device))
    assert {p.dtype for name, p in model.named_parameters() if name.endswith(STACKS)} == {E4M3}
    assert chains(lambda: loss_of(family, model)) == chains(lambda: loss_of(family, twin))
    assert_near(gradients(family, model), gradients(family, twin), 0.1 if device == "cuda" else 0.02)
    assert "FP8 block, stored  grouped GEMMs" in str(f8.report(model, quiet=True))
    with f8.disabled():
        loss = loss_of(family, model)
    assert error(loss, loss_of(family, f8.revert(model))) < 1e-5


@needs_stacks
@pytest.mark.parametrize("lora_first", [True, False])
@pytest.mark.parametrize("stacks", [STACKS, STACKS[1:]])
@pytest.mark.parametrize("family", ["Qwen3Moe", "GptOss"])
def test_adapters_on_stored_stacks(family, stacks, lora_first, device):
    """Against PEFT's own code on the rounded values. The routers see no FP8."""
    base, options = (
        frozen(family, device, num_hidden_layers=1),
        {"filter": lambda _, m: hasattr(m, "has_gate")},
    )
    model = (
        stored(with_lora(base, stacks), device, **options)
        if lora_first
        else with_lora(stored(base, device, **options), stacks)
    )
    assert {p.dtype for name, p in model.named_parameters() if name.endswith(STACKS)} == {E4M3}
    plain = f8.revert(copy.deepcopy(model))
    wanted = gradients(family, plain)
    assert sum("experts" in name for name in wanted) == 2 * len(stacks)
    assert_near(gradients(family, model), wanted, 0.2)
    with f8.disabled():
        assert_near(gradients(family, model), wanted, 1e-3)
    with model.disable_adapter(), plain.disable_adapter():
        assert error(loss_of(family, model), loss_of(family, plain)) < 0.01
    assert "PyTorch runs the gate and the adapters" in str(f8.report(model, quiet=True))
    assert_same(model.merge_and_unload().state_dict(), plain.merge_and_unload().state_dict())


@needs_stacks
def test_a_block_with_adapted_experts_is_captured_and_compiles(device):
    base = frozen("Qwen3Moe", device, num_hidden_layers=1, attn_implementation="eager").bfloat16()
    model = stored(with_lora(base), device)
    wanted = gradients("Qwen3Moe", model, use_cache=False)
    found = chains(lambda: loss_of("Qwen3Moe", model))
    assert found[:5] == [*MIXTURES["Qwen3Moe"][2][:3], "expert_linear", "expert_linear"]
    base.model.layers[0].compile(fullgraph=True)  # By Inductor on the CPU too, since it chooses strides.
    assert_near(gradients("Qwen3Moe", model, use_cache=False), wanted, 0.2)


class Mixing(nn.Module):
    def __init__(self, experts):
        super().__init__()
        self.experts = experts

    def forward(self, *arguments):
        return self.experts(*arguments)


@needs_stacks
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("routing", ["even", "some empty", "sentinels"])
def test_the_terms_of_several_adapters_are_exact(routing, dtype, device):
    """With zeros for the weights and no bias, FP8 adds no error."""
    layer = f8.Experts(5, 48, 40, recipe=grouped("block", device), device=device).requires_grad_(False)
    model = with_lora(Mixing(layer.apply(lambda m: [p.zero_() for p in m.parameters()])), modules=())
    model.add_adapter("second", copy.deepcopy(model.peft_config["default"]))
    model.base_model.set_adapter(["default", "second"])
    plain, arguments = f8.revert(copy.deepcopy(model)), inputs(device, routing)
    results = step(stored(model, device).to(dtype), arguments[0].to(dtype), *arguments[1:])
    wanted = step(plain, *arguments)
    assert sum(value is not None for value in wanted.values()) == 11
    assert_near({name: results[name] for name in wanted}, wanted, 1e-3 if dtype == torch.float32 else 0.03)


@needs_stacks
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_adapted_experts_under_torch_export(dtype, device):
    model = stored(with_lora(Mixing(own_experts(device)), modules=()), device).get_base_model().to(dtype)
    arguments = inputs(device, dtype=dtype)
    assert_same(torch.export.export(model, arguments).module()(*arguments), model(*arguments))


@needs_stacks
def test_adapted_experts_are_checkpointed_copied_and_saved(device, tmp_path):
    base = frozen("Mixtral", device)
    model = stored(with_lora(copy.deepcopy(base)), device)
    wanted, file = gradients("Mixtral", model, use_cache=False), io.BytesIO()
    torch.save(model, file)
    model.save_pretrained(tmp_path)
    twins = [copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)]
    twins.append(peft.PeftModel.from_pretrained(stored(base, device), tmp_path, is_trainable=True))
    model.gradient_checkpointing_enable({"use_reentrant": False})
    for twin in (*twins, model):
        assert_near(gradients("Mixtral", twin, use_cache=False), wanted, 1e-5)


@needs_stacks
def test_checkpoints_of_either_kind_load(device):
    plain = frozen("Mixtral", device)
    model = stored(copy.deepcopy(plain), device)
    for state in (plain.state_dict(), model.state_dict()):
        twin = stored(frozen("Mixtral", device), device)
        twin.load_state_dict(state)
        assert_same_bytes(twin.state_dict(), model.state_dict())
    with pytest.raises(RuntimeError, match=r"Missing key.*down_proj_scale_inv"):
        twin.load_state_dict({k: v for k, v in model.state_dict().items() if "proj_scale_inv" not in k})
    assert twin.get_submodule(EXPERTS).down_proj.dtype == E4M3
    f8.convert(plain).load_state_dict(model.state_dict())
    assert_same(
        plain.get_submodule(EXPERTS).down_proj.data, values(model.state_dict(), f"{EXPERTS}.down_proj")
    )


def without_stored_experts(device):
    """As the first release of `store_frozen` left a model."""
    model = frozen("Mixtral", device)
    for layer in model.model.layers:
        layer.mlp.experts.requires_grad_()
    return stored(model, device).requires_grad_(False)


@needs_stacks
@pytest.mark.filterwarnings("ignore:torch.distributed is")
@pytest.mark.parametrize("loader", ["load_state_dict", "dcp"])
def test_plain_experts_beside_stored_weights_load_whole(loader, device, tmp_path):
    earlier = without_stored_experts(device)
    if loader == "dcp":
        dcp.save(earlier.state_dict(), checkpoint_id=tmp_path)
        model = without_stored_experts(device)
        dcp.load(model.state_dict(), checkpoint_id=tmp_path)
    else:
        model = stored(frozen("Mixtral", device), device)
        model.load_state_dict(earlier.state_dict())
    assert_same_bytes(model.state_dict(), earlier.state_dict())
    assert stored(model, device).get_submodule(EXPERTS).down_proj.dtype == E4M3
    assert loss_of("Mixtral", model) == loss_of("Mixtral", earlier)


@needs_stacks
def test_saving_and_exporting_give_the_values(device, tmp_path):
    model, load = (
        stored(frozen("Qwen3Moe", device, **WIDE), device),
        transformers.AutoModelForCausalLM.from_pretrained,
    )
    model.save_pretrained(tmp_path / "plain")
    f8.export_fp8(model, tmp_path / "fp8")
    for folder in ("plain", "fp8"):
        with mock.patch("torch.cuda.is_available", return_value=False):
            state = load(tmp_path / folder).state_dict()
        for key in (f"{EXPERTS}.{name}" for name in STACKS):
            assert_same(state[key], values(model.state_dict(), key))


@needs_stacks
def test_a_monitor_sees_the_inputs(device):
    model = stored(with_lora(frozen("Mixtral", device)), device)
    with f8.monitor(model) as monitor:
        gradients("Mixtral", model)
    roles = {key.split("/")[2] for key in monitor.as_dict() if ".down_proj" in key}
    assert roles == {"input", "gradient"}


@needs_stacks
@pytest.mark.parametrize("lora_first", [True, False])
@pytest.mark.parametrize("stacks", [STACKS, ()])
def test_an_fp8_checkpoints_experts_keep_their_bytes(stacks, lora_first, device, tmp_path):
    f8.export_fp8(build("Qwen3Moe", **WIDE), tmp_path)
    decoded, base = load_both_ways(tmp_path, device)
    plain = with_lora(decoded, stacks)
    experts, recipe = (
        base.get_submodule(EXPERTS),
        f8.SpeculativeScaling(emulate=grouped("block", device).emulate),
    )
    kind, before = type(experts), copy.deepcopy(experts.state_dict())
    model = (
        f8.convert(with_lora(base, stacks), recipe)
        if lora_first
        else with_lora(f8.convert(base, recipe), stacks)
    )
    model.load_state_dict({k: v for k, v in plain.state_dict().items() if "lora_" in k}, strict=False)

    wanted = gradients("Qwen3Moe", plain)
    assert_near(gradients("Qwen3Moe", model), wanted, 0.6)
    assert f8.report(base, quiet=True).fp8_share > 0.95
    assert stacks or MIXTURES["Qwen3Moe"][2][-1] in chains(lambda: loss_of("Qwen3Moe", model))
    with f8.disabled():
        assert_near(gradients("Qwen3Moe", model), wanted, 1e-3)
    f8.revert(model)
    assert type(experts) is kind
    assert_same_bytes(experts.state_dict(), before)
