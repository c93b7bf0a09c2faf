"""Fusion does not show: each tensor that user code can see is a real one, and means what PyTorch's would."""

import copy
import functools

import pytest
import torch
from torch import nn
from torch.distributed._functional_collectives import AsyncCollectiveTensor
from torch.utils.flop_counter import FlopCounterMode
from torch_cases import KINDS, Subject, evaluate, every_kind, every_layer
from torch_support import assert_same, error, step, tiny, usable
from transformers.models.llama import modeling_llama as llama

import fuse8.torch as f8

# A block's norm, and a module that the block hands its output to.
ROUTES = [
    ("Llama", "layers.0.post_attention_layernorm", "layers.0.mlp"),
    ("Llama", "layers.0.input_layernorm", "layers.0.self_attn.k_proj"),
    ("GPT2", "h.0.ln_2", "h.0.mlp"),
    ("GPT2", "h.0.ln_1", "h.0.attn.c_attn"),
]
every_route = pytest.mark.parametrize("route", ROUTES, ids=lambda route: route[2])


def ends_of(route, model):
    return (model.model.get_submodule(name) for name in route[1:])


CHANGES = {
    "x": lambda x, norm, h: x.add_(x.flip(0)),
    "x.data": lambda x, norm, h: x.data.neg_(),
    "weight": lambda x, norm, h: norm.weight.data.neg_(),
    "h": lambda x, norm, h: h.mul_(-2),
    "h.data": lambda x, norm, h: h.data[0].zero_(),
}


@every_route
@pytest.mark.parametrize("changed", CHANGES)
@pytest.mark.parametrize("grad_mode", [torch.enable_grad, torch.inference_mode])
def test_a_change_between_a_norm_and_its_reader(route, changed, grad_mode, device):
    subject = Subject(route[0], usable("speculative", device), device)
    batch, outputs = subject.batch(), []
    for model in (subject.fresh(), subject.plain()):
        norm, reader = ends_of(route, model)
        with grad_mode():
            x = batch.clone()
            h = norm(x)
            CHANGES[changed](x, norm, h)
            outputs.append(reader(h))
    assert error(*outputs) < 0.1


@every_route
def test_a_norm_under_no_grad_passes_no_gradient_on(route, recipe, device):
    subject = Subject(route[0], recipe, device)
    model, x = subject.fresh(), subject.batch().requires_grad_()
    norm, reader = ends_of(route, model)
    reader(evaluate(norm, x)).sum().backward()
    assert x.grad is None and norm.weight.grad is None
    assert all(parameter.grad is not None for parameter in reader.parameters())


@every_route
def test_a_norm_s_output_takes_part_in_autograd(route, recipe, device):
    subject = Subject(route[0], recipe, device)
    batch, results = subject.batch(), []
    for model in (subject.fresh(), subject.plain()):
        (norm, reader), x, seen = ends_of(route, model), batch.clone().requires_grad_(), []
        h = norm(x)
        h.register_hook(lambda grad, seen=seen: seen.append(grad) or -3 * grad)
        h.retain_grad()
        reader(h).square().sum().backward()
        assert len(seen) == 1 and type(h) is torch.Tensor
        results.append((seen[0], h.grad, x.grad, norm.weight.grad))
    for ours, theirs in zip(*results, strict=True):
        assert error(ours, theirs) < 0.2


@pytest.mark.parametrize("kind", KINDS[1:])
@pytest.mark.parametrize("register", ["register_forward_pre_hook", "register_forward_hook"])
def test_what_a_hook_on_any_module_sees(kind, register, device):
    subject = Subject(kind, usable("speculative", device), device)
    x, dy, models = subject.batch(), subject.batch(), (subject.fresh(), subject.plain())

    def watch(model, name):
        values, grads = [], {}

        def look(module, args, kwargs, *output):
            for t in (*args, *kwargs.values(), *output):
                if isinstance(t, torch.Tensor) and t.requires_grad:
                    assert type(t) is torch.Tensor, name
                    t.register_hook(functools.partial(grads.__setitem__, len(values)))
                    values.append(t.detach().clone())

        with getattr(model.get_submodule(name), register)(look, with_kwargs=True):
            step(model, x, dy)
        assert len(grads) == len(values), name
        return [*values, *(grads[index] for index in sorted(grads))]

    for name, _ in models[1].named_modules():
        for ours, theirs in zip(*(watch(model, name) for model in models), strict=True):
            assert error(ours, theirs) < 0.25, name


def mlp_that_subtracts(self, x):
    return self.down_proj(self.act_fn(self.gate_proj(x)) - self.up_proj(x))


def norm_with_an_offset(self, x):
    return nn.functional.rms_norm(x, x.shape[-1:], 1 + self.weight, self.variance_epsilon)


def block_that_reads_its_norm_twice(self, hidden_states, *args, **kwargs):
    h = self.post_attention_layernorm(hidden_states)
    return h + self.mlp(h) - self.mlp(hidden_states)


@pytest.mark.parametrize("way", ["a namesake", "a subclass", "the class", "the class, later", "one module"])
@pytest.mark.parametrize(
    ("original", "forward"),
    [
        (llama.LlamaMLP, mlp_that_subtracts),
        (llama.LlamaRMSNorm, norm_with_an_offset),
        (llama.LlamaDecoderLayer, block_that_reads_its_norm_twice),
    ],
    ids=["mlp", "norm", "block"],
)
def test_llama_s_name_with_another_forward(original, forward, way, device, monkeypatch):
    subject = Subject("Llama", usable("speculative", device), device)
    x, dy, plain, model = subject.batch(), subject.batch(), subject.plain(), subject.plain()
    as_llama = step(subject.plain(), x, dy)
    if way == "the class, later":
        step(f8.convert(model, subject.recipe), x, dy)
    if way.startswith("the class"):
        monkeypatch.setattr(original, "forward", forward)
    bases = (original,) if way == "a subclass" else original.__bases__
    other = type(original.__name__, bases, {"forward": forward, "__module__": original.__module__})
    for module in (module for both in (plain, model) for module in both.modules()):
        if type(module) is original and way == "one module":
            module.forward = forward.__get__(module)
        elif type(module) is original and way.startswith("a "):
            module.__class__ = other
    if way != "the class, later":
        f8.convert(model, subject.recipe)
    results, expected = step(model, x, dy), step(plain, x, dy)
    assert error(as_llama["y"], expected["y"]) > 0.2
    assert 1e-3 < error(results["y"], expected["y"]) < 0.1 and error(results["dx"], expected["dx"]) < 0.2


def negated_view(x):
    """The same values, stored with the other sign and a flag that says so."""
    return torch._neg_view(-x)


def models_of_every_class(recipe, device):
    layers = [Subject(kind, recipe, device).fresh() for kind in KINDS]
    return [*layers, f8.LayerNorm(32, device=device), f8.RMSNorm(32, device=device)]


@pytest.mark.parametrize("disguise", [AsyncCollectiveTensor, negated_view])
@pytest.mark.parametrize("place", ["input", "gradient"])
def test_a_tensor_whose_memory_is_not_its_values(disguise, place, recipe, device):
    x, dy = torch.randn(2, 2, 24, 32, device=device)
    for model in models_of_every_class(recipe, device):
        expected = step(copy.deepcopy(model), x, dy)
        results = step(model, disguise(x), dy) if place == "input" else step(model, x, disguise(dy))
        waited = {key: t.wait() if type(t) is AsyncCollectiveTensor else t for key, t in results.items()}
        if place == "input" and disguise is AsyncCollectiveTensor and hasattr(model, "model"):
            # The wrapper runs on through the block's own code, which may then fuse otherwise.
            assert error(waited["y"], expected["y"]) < 0.1 and error(waited["dx"], expected["dx"]) < 0.2
        else:
            assert_same(waited, expected)


@every_layer
def test_parameters_that_are_negated_views(kind, recipe, device):
    subject = Subject(kind, recipe, device)
    model, x = subject.fresh(), subject.batch()
    views = {name: negated_view(parameter.detach()) for name, parameter in model.named_parameters()}
    assert_same(torch.func.functional_call(model, views, x), evaluate(subject.fresh(), x))


@pytest.mark.parametrize("disguise", [AsyncCollectiveTensor, negated_view])
def test_the_functions_take_such_tensors_too(disguise, device):
    x = torch.randn(20, 32, device=device)
    for function in (lambda x: f8.dequantize(f8.quantize(x, "current")), f8.transpose):
        assert_same(function(disguise(x)) + 0, function(x))


def test_a_gradient_that_is_a_zero_tensor(recipe, device):
    for model in models_of_every_class(recipe, device):
        x = torch.randn(2, 24, 32, device=device, requires_grad=True)
        model(x).sgn().sum().backward()
        for tensor in (x, *(p for p in model.parameters() if p.requires_grad)):
            assert_same(tensor.grad + 0, torch.zeros_like(tensor))


@pytest.mark.filterwarnings("ignore:Mismatch dtype")
@pytest.mark.parametrize("autocast", [True, False])
@pytest.mark.parametrize("input_dtype", [torch.bfloat16, torch.float32], ids=str)
@pytest.mark.parametrize("weight_dtype", [torch.bfloat16, torch.float32], ids=str)
def test_a_llama_norm_returns_the_original_s_dtype(weight_dtype, input_dtype, autocast, device):
    plain = tiny("Llama", device).to(weight_dtype)
    model = f8.convert(copy.deepcopy(plain), usable("current", device))
    x = torch.randn(5, 32, device=device, dtype=input_dtype)
    for name in ("model.norm", "model.layers.0.input_layernorm"):
        with torch.autocast(device, torch.bfloat16, enabled=autocast):
            ours, theirs = (both.get_submodule(name)(x) for both in (model, plain))
        assert ours.dtype == theirs.dtype and error(ours, theirs) < 0.01


@pytest.mark.parametrize("kind", ["Linear", "LayerNormMLP"])
def test_export_with_a_dynamic_batch(kind, recipe, device):
    model, example = Subject(kind, recipe, device).fresh(), torch.randn(20, 32, device=device)
    exported = torch.export.export(model, (example,), dynamic_shapes=[{0: torch.export.Dim("rows")}]).module()
    for rows in (3, 128, 130):
        x = torch.randn(rows, 32, device=device)
        assert_same(evaluate(exported, x), evaluate(model, x))


@every_kind
def test_flops_are_counted_as_the_plain_model_s(kind, recipe, device):
    subject = Subject(kind, recipe, device)
    x, counts = subject.batch(), []
    for model in (subject.fresh(), subject.plain()):
        for run in (evaluate, step, lambda model, x: step(model.requires_grad_(False), x)):
            with FlopCounterMode(display=False) as counter:
                run(model, x)
            counts.append(counter.get_total_flops())
    assert counts[:3] == counts[3:]
