"""What `convert` puts in FP8, and what it leaves, in models that it has no list of."""

import copy
import pickle

import peft
import pytest
import torch
import transformers
from torch import nn
from torch_support import assert_same, error, name_of, step, tiny, tokens_on, usable

import fuse8.torch as f8

SIZES = {"vocab_size": 60, "hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}


def in_high_precision(model):
    """The names of the linear layers that do not round as FP8 does."""
    names = set()
    for name, layer in model.named_modules():
        if isinstance(layer, nn.Linear):
            x = torch.randn(50, layer.in_features, device=layer.weight.device)
            if error(layer(x), nn.functional.linear(x, layer.weight, layer.bias)) < 1e-3:
                names.add(name)
    return names


def body():
    return nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 96), nn.GELU(), nn.Linear(96, 32))


@pytest.mark.parametrize(("bias", "name"), [(False, "speculative"), (True, "delayed"), (True, "block")])
def test_falcon(bias, name, device):
    config = transformers.FalconConfig(**SIZES, bias=bias, initializer_range=0.1)
    plain = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager").to(device)
    model, tokens = f8.convert(copy.deepcopy(plain), usable(name, device)), tokens_on(device)
    assert in_high_precision(model) == {"lm_head"}
    outputs = [both(tokens, labels=tokens, use_cache=False) for both in (model, plain)]
    assert 1e-3 < error(outputs[0].logits, outputs[1].logits) < 0.15
    for output in outputs:
        output.loss.backward()
    for (path, ours), theirs in zip(model.named_modules(), plain.modules(), strict=True):
        assert isinstance(ours, type(theirs)), path
        if isinstance(ours, nn.Linear):
            assert error(ours.weight.grad, theirs.weight.grad) < 0.3, path


class OtherwiseInitialized(nn.Linear):
    def reset_parameters(self):
        super().reset_parameters()
        nn.init.orthogonal_(self.weight)


class WrittenOut(nn.Linear):
    def forward(self, x):
        return x @ self.weight.T + self.bias


@pytest.mark.parametrize("kind", [OtherwiseInitialized, WrittenOut])
def test_a_subclass_that_computes_the_same(kind):
    model = f8.convert(nn.Sequential(kind(32, 32), body()))
    for both in (model, copy.deepcopy(model), pickle.loads(pickle.dumps(model))):
        assert not in_high_precision(both) and isinstance(both[0], kind)
    assert type(f8.revert(model)[0]) is kind


class WithoutItsBias(nn.Linear):
    def forward(self, x):
        return x @ self.weight.T


class Clamped(nn.Linear):
    def forward(self, x):
        return super().forward(x).clamp(-100, 100)


class WithDropout(nn.Linear):
    def forward(self, x):
        return super().forward(nn.functional.dropout(x, 0.5, self.training))


class WithAGain(nn.Linear):
    gain = 1.0

    def forward(self, x):
        return self.gain * super().forward(x)


class WithAnotherGradient(nn.Linear):
    def forward(self, x):
        return super().forward(x.detach() + 0.5 * (x - x.detach()))


@pytest.mark.parametrize("kind", [WithoutItsBias, Clamped, WithDropout, WithAGain, WithAnotherGradient])
def test_a_subclass_that_only_seems_to_compute_the_same(kind):
    """Each gives `nn.Linear`'s output on a small input, in the state that it is converted in."""
    plain = nn.Sequential(kind(32, 32), body()).eval()
    nn.init.zeros_(plain[0].bias)
    model, x, results = f8.convert(copy.deepcopy(plain)), 500 * torch.randn(20, 32), []
    for layer in (model[0].train(), plain[0].train()):
        layer.gain = 2.0
        nn.init.constant_(layer.bias, 200)
        torch.manual_seed(1)
        results.append(step(layer, x, x))
    assert error(results[0]["y"], results[1]["y"]) < 0.15 and error(results[0]["dx"], results[1]["dx"]) < 0.3


@pytest.mark.parametrize(
    "filter", [lambda module, name: isinstance(module, nn.Linear), lambda name, module: None]
)
def test_a_filter_that_selects_nothing_is_pointed_out(filter):
    plain = tiny("Llama")
    with pytest.warns(UserWarning) as warnings:
        model = f8.convert(copy.deepcopy(plain), filter=filter)
    assert len(warnings) == 1
    assert_same(model(tokens_on("cpu")).logits, plain(tokens_on("cpu")).logits)


def with_a_head(family, task):
    sizes = {"n_embd": 32, "n_layer": 2, "n_head": 2} if family == "GPT2" else SIZES
    config = getattr(transformers, f"{family}Config")(**sizes, intermediate_size=64, pad_token_id=0)
    config.vocab_size = 60
    return getattr(transformers, f"AutoModelFor{task}").from_config(config)


@pytest.mark.parametrize("convert_first", [False, True])
@pytest.mark.parametrize(
    ("task", "task_type", "head"),
    [
        ("SequenceClassification", "SEQ_CLS", "score"),
        ("TokenClassification", "TOKEN_CLS", "score"),
        ("QuestionAnswering", "QUESTION_ANS", "qa_outputs"),
    ],
)
def test_peft_s_copies_of_a_head(task, task_type, head, convert_first):
    model, config = with_a_head("Llama", task), peft.LoraConfig(task_type=task_type, r=4)
    model = f8.convert(peft.get_peft_model(f8.convert(model) if convert_first else model, config))
    left = {name for name in in_high_precision(model) if "lora_" not in name}
    assert left == {f"base_model.model.{head}.{x}" for x in ("original_module", "modules_to_save.default")}


@pytest.mark.parametrize("family", ["Llama", "Bert", "GPT2"])
def test_a_question_answering_head(family):
    assert in_high_precision(f8.convert(with_a_head(family, "QuestionAnswering"))) == {"qa_outputs"}


def test_a_head_as_timm_builds_it():
    head = {"global_pool": nn.AdaptiveAvgPool2d(1), "norm": nn.LayerNorm(32), "fc": nn.Linear(32, 48)}
    parts = {"stem": nn.Conv2d(3, 32, 1), "stages": nn.Sequential(body(), body())}
    model = nn.ModuleDict({**parts, "head": nn.ModuleDict({**head, "flatten": nn.Flatten()})})
    assert in_high_precision(f8.convert(model)) == {"head.fc"}


def test_an_attention_head_is_no_output_head():
    block = nn.ModuleDict({"heads": nn.ModuleList(nn.Linear(32, 16) for _ in range(2)), "mlp": body()})
    assert not in_high_precision(f8.convert(block))


@pytest.mark.filterwarnings("ignore::UserWarning")  # In transformers 5 the experts are no linear layers.
def test_jamba_s_routers():
    layout = {"attn_layer_period": 1, "attn_layer_offset": 0, "expert_layer_period": 1}
    config = transformers.JambaConfig(
        **SIZES, **layout, expert_layer_offset=0, num_key_value_heads=1, intermediate_size=64, num_experts=4
    )
    model = transformers.JambaForCausalLM(config)
    routers = {name for name in in_high_precision(model) if name.endswith(".router")}
    if not routers:
        pytest.skip("this transformers has a class of its own for the router")
    assert in_high_precision(f8.convert(model)) == {"lm_head", *routers}


@pytest.mark.parametrize("name", ["gate", "router"])
@pytest.mark.parametrize("router_first", [False, True])
def test_a_hand_made_router(name, router_first):
    parts = [("experts", nn.ModuleList(body() for _ in range(16))), (name, nn.Linear(32, 16, bias=False))]
    model = nn.Sequential(nn.ModuleDict(parts[::-1] if router_first else parts), body())
    assert in_high_precision(f8.convert(model)) == {f"0.{name}"}


def test_the_gate_of_a_gated_mlp_is_no_router():
    def mlp():
        return nn.ModuleDict({"gate": nn.Linear(32, 64), "up": nn.Linear(32, 64), "down": nn.Linear(64, 32)})

    mixture = nn.ModuleDict({"experts": nn.ModuleList([mlp(), mlp()]), "gate": nn.Linear(32, 2)})
    assert in_high_precision(f8.convert(nn.Sequential(mixture, mlp()))) == {"0.gate"}


def test_a_filter_may_ask_for_a_router():
    mixture = nn.ModuleDict({"gate": nn.Linear(32, 2), "experts": nn.ModuleList([body(), body()])})
    assert not in_high_precision(f8.convert(mixture, filter=lambda name, module: True))


@pytest.mark.parametrize(
    ("family", "layer"), [("GPT2", "transformer.h.0.mlp.c_fc"), ("Llama", "model.layers.0.mlp.up_proj")]
)
def test_printing_shows_the_recipe(family, layer, recipe, device):
    model, name = f8.convert(tiny(family, device), recipe), name_of(recipe)
    assert name in repr(model.get_submodule(layer)).lower() and name in str(model).lower()
    assert name not in repr(model.lm_head).lower()


def test_the_default_recipes():
    assert f8.convert(body())[1].recipe == usable("speculative", "cpu")
    assert f8.Linear(32, 32).recipe == usable("current", "cpu")
