import copy
import gc
import pickle
import weakref

import peft
import pytest
import torch
import torch_reference as ref
import transformers
from accelerate.hooks import ModelHook, add_hook_to_module
from torch._dynamo.testing import CompileCounterWithBackend
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch_support import assert_same, chains, compiled, error, name_of, tiny, tokens_on, usable

import fuse8.torch as f8

FAMILIES = ["GPT2", "Llama", "Mistral", "Qwen2", "Qwen3"]


def fused_chains(family):
    """For two blocks, and the final norm."""
    qkv, gate = ("", "") if family == "GPT2" else ("*3", "*2")
    return [f"norm linear{qkv} rotate", "linear add", f"norm linear{gate} activation linear add"] * 2 + [
        "norm"
    ]


def run(model, call=None):
    model.zero_grad()
    tokens = tokens_on(next(model.parameters()).device)
    logits = (model if call is None else call)(tokens, use_cache=False).logits
    torch.nn.functional.cross_entropy(logits.flatten(0, 1).float(), tokens.flip(1).flatten()).backward()
    return {"logits": logits.detach(), **{n: p.grad for n, p in model.named_parameters() if p.requires_grad}}


def assert_near(results, expected, tolerance=0.25):
    """FP8's own error in these gradients is around a tenth; a wrong operand gives 1 or more."""
    assert results.keys() == expected.keys()
    assert error(results["logits"], expected["logits"]) < tolerance / 2.5
    for key, value in results.items():
        # Softmax all but cancels the gradient of the keys' bias, which leaves mostly noise.
        assert key.endswith("k_proj.bias") or error(value, expected[key]) < tolerance, key


def forward_chains(model):
    return chains(lambda: model(tokens_on(next(model.parameters()).device)))


@pytest.mark.parametrize("family", FAMILIES)
def test_matches_the_original(family, recipe, device):
    plain = tiny(family, device)
    model = f8.convert(copy.deepcopy(plain), recipe)
    model.load_state_dict(plain.state_dict(), strict=True)
    assert [name for name, _ in model.named_modules()] == [name for name, _ in plain.named_modules()]
    assert type(model.lm_head) is torch.nn.Linear
    assert model.lm_head.weight is model.get_input_embeddings().weight
    for _ in range(2):
        assert_near(run(model), run(plain))
    plain.load_state_dict(f8.plain_state_dict(model.state_dict()), strict=True)


@pytest.mark.parametrize("family", FAMILIES)
def test_fusions(family, device):
    model = f8.convert(tiny(family, device), usable("current", device))
    assert forward_chains(model) == fused_chains(family)
    # This leaves hooks on the blocks and the attention modules.
    model(tokens_on(device), output_hidden_states=True, output_attentions=True)
    assert forward_chains(model) == fused_chains(family)


class Joined(torch.nn.Module):
    def __init__(self, norm, layers):
        super().__init__()
        self.norm, self.layers = norm, torch.nn.ModuleList(layers)

    def forward(self, x):
        x = self.norm(x)
        return torch.cat([layer(x) for layer in self.layers], -1)


@pytest.mark.parametrize("width", [32, 256])
def test_joined_projections_equal_one_layer(width, recipe, device):
    block = f8.convert(tiny("Qwen2", device, width), recipe).model.layers[0]
    layers = [getattr(block.self_attn, f"{name}_proj") for name in "qkv"]
    for size, layer in zip((1, 30, 0.1), layers, strict=True):
        layer.weight.data *= size * torch.logspace(-1, 1, width, device=device)
    whole = f8.LayerNormLinear(width, 2 * width, norm="rms", eps=block.input_layernorm.eps)
    stacked = {f"linear.{key}": torch.cat([getattr(x, key) for x in layers]) for key in ("weight", "bias")}
    whole.load_state_dict({"norm.weight": block.input_layernorm.weight, **stacked})
    x, dy = (
        torch.randn(20, width, device=device, requires_grad=True),
        torch.randn(20, 2 * width, device=device),
    )
    joined = f8.convert(Joined(block.input_layernorm, layers), recipe)
    assert chains(lambda: copy.deepcopy(joined)(x)) == ["norm linear*3 rotate"]
    y = joined(x)
    y.backward(dy)
    expected = ref.layer_step(whole, name_of(recipe), x, dy)
    assert error(y, expected["y"]) < 1e-2 and error(x.grad, expected["dx"]) < 1e-2
    for key in ("weight", "bias"):
        assert (
            error(torch.cat([getattr(layer, key).grad for layer in layers]), expected[f"linear.{key}"]) < 1e-2
        )


@pytest.mark.parametrize("family", ["GPT2", "Llama"])
def test_a_norm_called_alone_gives_its_output(family, device):
    plain = tiny(family, device)
    name = "transformer.h.0.ln_1" if family == "GPT2" else "model.layers.0.input_layernorm"
    models = (f8.convert(copy.deepcopy(plain)), plain)
    norms = [model.get_submodule(name) for model in models]
    x = torch.randn(3, 32, device=device, requires_grad=True)
    ours, theirs = (norm(x) for norm in norms)
    assert error(torch.tensor(ours.tolist()), theirs) < 1e-5 and repr(ours).count("[") == 4
    grads = [
        torch.autograd.grad(y.sin().sum(), (x, n.weight)) for y, n in zip((ours, theirs), norms, strict=True)
    ]
    torch.testing.assert_close(*grads, rtol=1e-4, atol=1e-4)
    with torch.no_grad():
        assert error(norms[0](x).mul_(2)[1:], 2 * theirs[1:]) < 1e-5


@pytest.mark.parametrize(
    "part", ["input_layernorm", "self_attn", "self_attn.k_proj", "mlp.up_proj", "mlp.act_fn"]
)
def test_hooks_take_effect(part):
    plain = tiny("Llama")
    model = f8.convert(copy.deepcopy(plain))

    def negate(module, args, kwargs):
        return tuple(-x for x in args), {k: -v if k == "hidden_states" else v for k, v in kwargs.items()}

    for both in (plain, model):
        both.model.layers[0].get_submodule(part).register_forward_pre_hook(negate, with_kwargs=True)
    assert_near(run(model), run(plain))


def test_wrapped_and_filtered_parts():
    plain = tiny("Llama")
    skipped = ("lm_head", "0.self_attn.k_proj", "0.mlp.down_proj", "1.post_attention_layernorm")
    model = f8.convert(copy.deepcopy(plain), filter=lambda name, module: not name.endswith(skipped))
    block = model.model.layers[1]
    block.self_attn = checkpoint_wrapper(block.self_attn)
    results = {key.replace("_checkpoint_wrapped_module.", ""): value for key, value in run(model).items()}
    assert_near(results, run(plain))
    found = forward_chains(model)
    assert found[:4] == ["norm", "linear*2", "linear add", "norm linear*2 activation"]
    assert found[-2].startswith("linear*2 activation linear")


def test_joining_later_does_not_inherit_q_s_scales():
    plain = tiny("Llama")
    plain.model.layers[0].self_attn.v_proj.weight.data *= 20
    model = f8.convert(copy.deepcopy(plain), "delayed")
    with model.model.layers[0].self_attn.v_proj.register_forward_hook(lambda *arguments: None):
        run(model)
    assert_near(run(model), run(plain))


@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
@pytest.mark.parametrize("convert_first", [True, False])
@pytest.mark.parametrize(
    ("family", "targets"),
    [("Llama", ["q_proj", "v_proj"]), ("Qwen2", ["gate_proj"]), ("GPT2", ["c_attn", "c_fc"])],
)
def test_lora(family, targets, convert_first, device):
    def with_lora(model):
        torch.manual_seed(1)
        return peft.get_peft_model(
            model, peft.LoraConfig(r=4, target_modules=targets, init_lora_weights=False)
        )

    base, recipe = tiny(family, device), usable("current", device)
    if convert_first:
        model = with_lora(f8.convert(copy.deepcopy(base), recipe))
    else:
        model = f8.convert(with_lora(copy.deepcopy(base)), recipe)
    plain = with_lora(base)
    wrappers = [module for module in model.modules() if hasattr(module, "lora_A")]
    assert len(wrappers) == 2 * len(targets)
    assert all(w.base_layer.recipe == recipe and type(w.lora_A.default) is torch.nn.Linear for w in wrappers)
    expected = run(plain)
    assert_near(run(model), expected)
    assert error(model.merge_and_unload()(tokens_on(device)).logits, expected["logits"]) < 0.1


@pytest.mark.parametrize("reentrant", [False, True])
@pytest.mark.parametrize("family", ["GPT2", "Llama"])
def test_gradient_checkpointing(family, reentrant, device):
    model = f8.convert(tiny(family, device), usable("delayed", device))
    twin = copy.deepcopy(model)
    twin.gradient_checkpointing_enable({"use_reentrant": reentrant})
    for _ in range(3):
        expected = run(model)
        torch.testing.assert_close(run(twin), expected, rtol=1e-5, atol=1e-7)
    assert_same(twin.state_dict(), model.state_dict())
    assert sum(steps.startswith("norm linear") for steps in chains(lambda: run(twin))) == 2 * 4


@pytest.mark.parametrize(
    ("family", "name", "recompute"),
    [
        ("GPT2", "current", True),
        ("Llama", "speculative", True),
        ("Llama", "delayed", False),
        ("Qwen3", "block", False),
    ],
)
def test_compiles_with_the_fusions(family, name, recompute, device):
    model = f8.convert(tiny(family, device), usable(name, device))
    expected = run(copy.deepcopy(model))
    if recompute:
        plain = tiny(family, device)
        for both in (plain, model):
            both.gradient_checkpointing_enable({"use_reentrant": False})
        try:
            run(plain, torch.compile(plain, fullgraph=True, backend="eager"))
        except torch._dynamo.exc.Unsupported:
            pytest.skip("this version of transformers cannot compile its own checkpointed model")
    fast = compiled(model, device)
    assert_near(run(model, fast), expected, 0.15)
    # With both blocks in one graph, a chain may also end one and start the next.
    assert " ".join(chains(lambda: fast(tokens_on(device), use_cache=False))) == " ".join(
        fused_chains(family)
    )


@pytest.mark.parametrize("family", ["GPT2", "Qwen3"])
@pytest.mark.parametrize("autocast", [True, False])
def test_bf16(family, autocast, device):
    plain = tiny(family, device)
    model = f8.convert(copy.deepcopy(plain), usable("current", device))
    with torch.autocast(device, torch.bfloat16, enabled=autocast):
        results = run(model if autocast else model.bfloat16())
    assert_near(results, run(plain))


@pytest.mark.parametrize("family", ["GPT2", "Llama"])
def test_generation_with_a_cache(family, device):
    model = f8.convert(tiny(family, device), usable("block", device)).eval()
    options = {
        "max_new_tokens": 4,
        "do_sample": False,
        "output_logits": True,
        "return_dict_in_generate": True,
    }
    with torch.inference_mode():
        output = model.generate(tokens_on(device), **options)
        whole = model(output.sequences).logits[:, -5:-1]
    assert error(torch.stack(output.logits, 1), whole) < 0.03


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
@pytest.mark.parametrize("family", ["GPT2", "Llama"])
def test_copies_stay_fused_and_apart(family, duplicate):
    model = f8.convert(tiny(family), "delayed")
    twin, expected = duplicate(model), run(model)
    for parameter in model.parameters():
        parameter.data.zero_()
    assert_same(run(twin), expected)
    assert forward_chains(twin) == fused_chains(family)


def test_conversion_and_capture_keep_no_weight_alive():
    model = f8.convert(tiny("Llama"), "delayed")
    run(model)
    block = model.model.layers[0]
    del model
    gc.collect()
    weight = weakref.ref(block.self_attn.q_proj.weight)
    del block
    assert weight() is None


@pytest.mark.parametrize("family", ["GPT2", "Llama"])
def test_save_pretrained_opens_without_fuse8(family, tmp_path):
    model = f8.convert(tiny(family), "delayed")
    run(model)
    model.save_pretrained(tmp_path)
    loaded = transformers.AutoModelForCausalLM.from_pretrained(tmp_path)
    assert_same(dict(loaded.state_dict()), f8.plain_state_dict(model.state_dict()))


def test_blocks_share_one_compiled_graph():
    model, counter = f8.convert(tiny("Llama"), "delayed"), CompileCounterWithBackend("aot_eager")
    expected = run(copy.deepcopy(model))
    for block in model.model.layers:
        block.compile(fullgraph=True, backend=counter)
    assert_near(run(model), expected, 1e-4)
    assert counter.frame_count == 1


def test_accelerate_s_device_hooks():
    layer = add_hook_to_module(torch.nn.Linear(16, 16), ModelHook())
    assert chains(lambda: f8.convert(layer)(torch.randn(4, 16))) == ["linear"]


@pytest.mark.parametrize("patched", [False, True])
def test_an_activation_of_one_s_own_is_not_replaced(patched):
    class SiLU(torch.nn.Module):
        def forward(self, x):
            return x * 0

    mlp = f8.convert(tiny("Llama")).model.layers[0].mlp
    x = torch.randn(5, 32)
    assert mlp(x).any()
    if patched:
        mlp.act_fn.forward = lambda x: x * 0
    else:
        mlp.act_fn = SiLU()
    assert not mlp(x).any()


def test_a_forward_method_that_was_kept_follows_the_conversion():
    model = tiny("Llama")
    for module in model.modules():
        module.forward = module.forward
    assert forward_chains(f8.convert(model)) == fused_chains("Llama")
