"""`store_frozen`, and the FP8 layers that transformers builds from a checkpoint."""

import copy
import io
import weakref
from importlib.util import find_spec
from unittest import mock

import peft
import pytest
import torch
import transformers
from test_adapters import with_lora
from torch import nn
from torch_families import LLAMA, build, gradients, loss_of
from torch_support import E4M3, assert_same, chains, compiled, error, raw, step, usable

import fuse8.torch as f8

pytestmark = pytest.mark.filterwarnings("ignore:fan_in_fan_out")
needs_export = pytest.mark.skipif(
    not find_spec("transformers.core_model_loading"), reason="it needs transformers 5"
)
WIDE = {"hidden_size": 256, "intermediate_size": 384, "head_dim": 64}
UP = "model.layers.0.mlp.up_proj"


def stored(model, device):
    return f8.convert(model, usable("block", device), store_frozen=True)


def values(state, name):
    codes, scales = state[f"{name}.weight"], state[f"{name}.weight_scale_inv"]
    spread = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)
    return codes.float() * spread[: codes.shape[0], : codes.shape[1]]


def load_both_ways(folder, device):
    """An FP8 checkpoint as transformers loads it without a GPU, and with one."""
    for has_gpu in (False, True):
        with (
            mock.patch("torch.cuda.is_available", return_value=has_gpu),
            mock.patch("torch.cuda.get_device_capability", return_value=(9, 0)),
        ):
            model = transformers.AutoModelForCausalLM.from_pretrained(folder)
        yield model.to(device).train()


def frozen(device, family="Llama", **options):
    return build(family, device, **options).requires_grad_(False)


def test_a_frozen_weight_takes_one_byte(device):
    plain = frozen(device, tie_word_embeddings=True, **WIDE)
    plain.model.layers[1].mlp.up_proj.requires_grad_()
    model = stored(copy.deepcopy(plain), device)
    state, wanted = model.state_dict(), plain.state_dict()
    in_fp8 = [key.removesuffix(".weight") for key, value in state.items() if value.dtype == E4M3]
    assert len(in_fp8) == 13 and state.keys() - wanted.keys() == {
        f"{name}.weight_scale_inv" for name in in_fp8
    }
    assert state[f"{UP}.weight"].untyped_storage().nbytes() == 384 * 256
    assert 0.02 < error(values(state, UP), wanted[f"{UP}.weight"]) < 0.03
    assert "FP8 block, stored" in str(f8.report(model)) and f8.report(model).fp8_share == 1


@pytest.mark.parametrize("lora_first", [True, False])
@pytest.mark.parametrize(("family", "options"), [("Llama", WIDE), ("Qwen2", {}), ("GPT2", {})])
def test_it_trains_as_the_block_recipe_does(family, options, lora_first, device):
    base = frozen(device, family, **options)
    model = stored(with_lora(base), device) if lora_first else with_lora(stored(base, device))
    assert any(weight.dtype == E4M3 for weight in model.parameters())
    twin = f8.convert(copy.deepcopy(model), usable("block", device))
    assert not any(weight.dtype == E4M3 for weight in twin.parameters())
    results, wanted = gradients(family, model), gradients(family, twin)
    assert results.keys() == wanted.keys() and len(results) > 16
    assert max(error(results[name], wanted[name]) for name in wanted) < (0.1 if device == "cuda" else 0.02)
    assert chains(lambda: loss_of(family, model)) == chains(lambda: loss_of(family, twin))


def test_compiled_and_checkpointed(device):
    model = stored(with_lora(frozen(device, num_hidden_layers=1, attn_implementation="eager")), device)
    wanted = gradients("Llama", model, use_cache=False)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    results = [gradients("Llama", model, use_cache=False)]
    model.gradient_checkpointing_disable()
    layers = model.get_base_model().model.layers
    layers[0] = compiled(layers[0], device)
    results.append(
        {k.replace("_orig_mod.", ""): v for k, v in gradients("Llama", model, use_cache=False).items()}
    )
    assert max(error(found[name], wanted[name]) for found in results for name in wanted) < 0.1


@pytest.mark.parametrize("shape", [(200, 300), (256, 384), (5, 3)])
def test_the_gemms_read_any_scales_as_they_are(shape, device):
    layer = stored(nn.Linear(*shape[::-1], device=device).requires_grad_(False), device)
    layer.weight_scale_inv.mul_(0.5 + torch.rand_like(layer.weight_scale_inv))
    weight = values({f".{key}": value for key, value in layer.state_dict().items()}, "")
    # FP8 holds these exactly.
    x, dy = (torch.randint(-4, 5, (20, width), device=device).float() for width in shape[::-1])
    results = step(layer, x, dy)
    assert error(results["y"], x @ weight.T + layer.bias) < 1e-3 and error(results["dx"], dy @ weight) < 1e-3
    with f8.disabled():
        assert error(layer(x), x @ weight.T + layer.bias) < 1e-5


def test_casts_copies_and_pickles_keep_the_bytes(device):
    model = stored(with_lora(frozen(device)), device)
    before, loss, file = copy.deepcopy(model.state_dict()), loss_of("Llama", model), io.BytesIO()
    torch.save(model, file)
    for twin in (copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)):
        assert loss_of("Llama", twin) == loss
        assert all(weight.dtype != E4M3 for weight in twin.merge_and_unload().parameters())
    for key, value in model.bfloat16().cpu().state_dict().items():
        assert "base_layer" not in key or torch.equal(raw(value), raw(before[key]))
    assert {weight.dtype for weight in f8.revert(model).parameters()} == {torch.bfloat16}


def test_checkpoints_of_either_kind_load(device):
    plain, other = frozen(device), stored(frozen(device), device)
    model = stored(copy.deepcopy(plain), device)
    for state in (plain.state_dict(), model.state_dict()):
        twin = copy.deepcopy(other)
        twin.load_state_dict(state)
        assert loss_of("Llama", twin) == loss_of("Llama", model)
    f8.convert(plain).load_state_dict(other.state_dict())
    assert_same(plain.get_submodule(UP).weight.data, values(other.state_dict(), UP))


def test_codes_and_values_are_never_mistaken_for_each_other(device):
    plain = nn.Linear(40, 24, device=device).requires_grad_(False)
    wanted = stored(copy.deepcopy(plain), device).state_dict()
    layer = stored(nn.Linear(40, 24, device=device).requires_grad_(False), device)
    stale = {"weight_scale_inv": torch.ones(1, 1, device=device)}
    for state in (plain.state_dict() | stale, {key: value.float() for key, value in wanted.items()}):
        layer.load_state_dict(state)
        assert all(torch.equal(raw(value), raw(wanted[key])) for key, value in layer.state_dict().items())
    with pytest.raises(RuntimeError, match="weight was cast to FP8 without a scale"):
        layer.load_state_dict({"weight": plain.weight.to(E4M3)}, strict=False)
    with pytest.raises(RuntimeError, match="weight is FP8 codes, but they need their weight_scale_inv"):
        f8.convert(plain).load_state_dict({"weight": wanted["weight"]}, strict=False)


@pytest.mark.parametrize(("family", "left"), [("Mamba", "dt_proj"), ("T5", "wo")])
def test_a_weight_that_the_model_reads_itself_is_not_stored(family, left):
    sizes = {"hidden_size": 32, "d_model": 32, "d_ff": 48, "d_kv": 8, "num_layers": 1, "num_hidden_layers": 1}
    plain = transformers.AutoModel.from_config(
        getattr(transformers, f"{family}Config")(vocab_size=60, **sizes)
    )
    model, tokens = (
        stored(copy.deepcopy(plain.eval().requires_grad_(False)), "cpu"),
        torch.randint(60, (2, 9)),
    )
    names = {key.split(".")[-2] for key, weight in model.named_parameters() if weight.dtype == E4M3}
    assert names and left not in names
    inputs = {"input_ids": tokens} | ({"decoder_input_ids": tokens} if family == "T5" else {})
    with torch.autocast("cpu", torch.bfloat16):
        assert error(model(**inputs)[0], plain(**inputs)[0]) < 0.2


@pytest.mark.parametrize("lora_first", [True, False])
def test_modules_to_save(lora_first, device, tmp_path):
    base, options = frozen(device), {"targets": ["q_proj"], "modules_to_save": ["down_proj"]}
    twin = stored(copy.deepcopy(base), device)
    model = (
        stored(with_lora(base, **options), device)
        if lora_first
        else with_lora(stored(base, device), **options)
    )
    assert any("down_proj" in name for name in gradients("Llama", model))
    model.save_pretrained(tmp_path)
    assert (
        error(loss_of("Llama", peft.PeftModel.from_pretrained(twin, tmp_path)), loss_of("Llama", model))
        < 1e-3
    )


def test_a_model_from_the_meta_device(device):
    plain = nn.Linear(40, 24, device=device).requires_grad_(False)
    layer = stored(nn.Linear(40, 24, device="meta").requires_grad_(False), device).to_empty(device=device)
    layer.load_state_dict(plain.state_dict())
    assert torch.equal(raw(layer.weight), raw(stored(plain, device).weight))


def test_saving_and_reverting_give_the_values(device, tmp_path):
    model = stored(frozen(device), device)
    wanted = values(model.state_dict(), UP)
    model.save_pretrained(tmp_path)
    loaded, found = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, output_loading_info=True)
    assert not any(found.values())
    for plain in (loaded, f8.revert(model)):
        assert_same(plain.get_submodule(UP).weight.data, wanted)
    assert model.state_dict().keys() == loaded.state_dict().keys() and "save_pretrained" not in vars(model)


def test_the_model_is_freed_at_once(device):
    model = stored(frozen(device), device)
    alive = weakref.ref(model)
    del model
    assert alive() is None


@pytest.mark.parametrize("through_meta", [False, True])
def test_an_adapter_is_saved_loaded_and_merged(through_meta, device, tmp_path):
    base = frozen(device)
    model = stored(with_lora(copy.deepcopy(base)), device)
    model.save_pretrained(tmp_path)
    loaded = peft.PeftModel.from_pretrained(stored(base, device), tmp_path, low_cpu_mem_usage=through_meta)
    assert loss_of("Llama", loaded) == loss_of("Llama", model)
    wrapper = model.get_base_model().get_submodule(UP)
    wanted = values(wrapper.state_dict(), "base_layer") + wrapper.get_delta_weight("default")
    assert_same(model.merge_and_unload().get_submodule(UP).weight.data, wanted.detach())


def test_adapters_that_read_the_weight_get_its_values(device):
    base = frozen(device)
    with pytest.warns(UserWarning, match="in high precision again"):
        model = with_lora(stored(copy.deepcopy(base), device), ["up_proj"], use_dora=True)
    first = stored(with_lora(base, ["up_proj"], use_dora=True), device)
    for own in (model, first):
        assert own.get_base_model().get_submodule(UP).base_layer.weight.dtype == torch.float32
    assert error(loss_of("Llama", model), loss_of("Llama", first)) < 0.02


def test_refusals_leave_the_model_alone():
    model = frozen("cpu")
    with pytest.raises(
        ValueError, match="store_frozen is True and recipe is 'speculative', but it must be 'block'"
    ):
        f8.convert(model, store_frozen=True)
    model.model.layers[1].mlp.up_proj.weight[0, 0] = torch.inf
    with pytest.raises(ValueError, match=r"model\.layers\.1\.mlp\.up_proj\.weight has Inf or NaN"):
        stored(model, "cpu")
    assert not any(isinstance(module, f8.Linear) for module in model.modules())
    with pytest.warns(UserWarning, match="no weight could be stored"):
        stored(build("Llama"), "cpu")
    layer = stored(nn.Linear(8, 8).requires_grad_(False), "cpu").requires_grad_()
    with pytest.raises(ValueError, match="weight requires a gradient, but one that is stored in FP8"):
        layer(torch.ones(8))


@needs_export
def test_an_export_keeps_the_stored_values(device, tmp_path):
    from safetensors.torch import load_file

    model = stored(frozen(device, **WIDE), device)
    f8.export_fp8(model, tmp_path)
    assert_same(values(load_file(tmp_path / "model.safetensors"), UP), values(model.state_dict(), UP))


@needs_export
@pytest.mark.filterwarnings("ignore:Already found")
@pytest.mark.parametrize("lora_first", [True, False])
def test_an_fp8_checkpoint_keeps_its_bytes(lora_first, device, tmp_path):
    f8.export_fp8(build("Llama", **WIDE), tmp_path)
    decoded, base = load_both_ways(tmp_path, device)
    plain = with_lora(decoded)
    layer, recipe = (
        base.get_submodule(UP),
        f8.SpeculativeScaling(emulate=usable("block", device).emulate),
    )
    kind, before = type(layer), copy.deepcopy(layer.state_dict())
    model = f8.convert(with_lora(base), recipe) if lora_first else with_lora(f8.convert(base, recipe))
    model.load_state_dict(
        {key: value for key, value in plain.state_dict().items() if "lora_" in key}, strict=False
    )

    results, wanted = gradients("Llama", model), gradients("Llama", plain)
    assert (
        results.keys() == wanted.keys() and max(error(results[name], wanted[name]) for name in wanted) < 0.5
    )
    assert chains(lambda: loss_of("Llama", model))[:3] == LLAMA and f8.report(base).fp8_share > 0.9
    with f8.disabled():
        assert error(loss_of("Llama", model), wanted["loss"]) < 1e-5
    with pytest.raises(ValueError, match="its base layer is of an FP8 checkpoint"):
        model.merge_and_unload()
    model.save_pretrained(tmp_path / "adapter")
    base.load_adapter(str(tmp_path / "adapter"), "again")
    assert_same(*(own.weight.float() for own in base.get_submodule(UP).lora_B.values()))
    f8.revert(model)
    assert type(layer) is kind and all(
        torch.equal(raw(t), raw(before[key])) for key, t in layer.state_dict().items()
    )
