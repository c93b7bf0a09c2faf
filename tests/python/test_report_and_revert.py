"""`convert` explains itself, and can be undone for a while or for good."""

import contextlib
import copy
import pickle
import warnings

import peft
import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch_cases import (
    Subject,
    both_checkpoints,
    evaluate,
    every_kind,
    in_thread,
    interrupt_everywhere,
    recomputed,
)
from torch_support import assert_same, chains, compiled, error, step, tiny, tokens_on, usable

import fuse8.torch as f8

quietly = pytest.mark.filterwarnings("ignore::UserWarning")


def share(model):
    return f8.report(model, quiet=True).fp8_share


def mixture():
    """Three quarters of its matrix weights are experts that no linear layer holds."""
    experts = nn.ParameterDict({"up": torch.randn(3, 32, 32)})
    return nn.ModuleDict({"embed": nn.Embedding(500, 32), "shared": nn.Linear(32, 32), "experts": experts})


@pytest.mark.parametrize("family", ["GPT2", "Llama", "Qwen3"])
def test_embeddings_and_heads_are_not_counted(family):
    model = tiny(family)
    assert share(model) == 0
    assert share(f8.convert(model)) == 1
    model.lm_head.weight = nn.Parameter(model.lm_head.weight.detach().clone())
    assert share(model) == 1
    assert share(f8.revert(model)) == 0


@quietly
def test_the_share_goes_by_the_number_of_weights():
    # A block has 3 x 3072 in its MLP, and 3072 in its attention.
    assert share(f8.convert(tiny("Llama"), filter=lambda name, _: ".mlp." in name)) == pytest.approx(0.75)
    assert share(f8.convert(mixture())) == pytest.approx(0.25)
    twice, once = nn.Linear(32, 32), nn.Linear(32, 32)
    model = f8.convert(nn.Sequential(twice, twice, once), filter=lambda _, module: module is once)
    assert share(model) == pytest.approx(0.5)


def test_a_weight_that_is_read_without_its_layer_is_not_in_fp8():
    # nn.MultiheadAttention has 4 x 1024, and reads them itself.
    assert share(f8.convert(nn.TransformerEncoderLayer(32, 2, 192))) == pytest.approx(0.75)


@pytest.mark.parametrize(
    ("build", "filter", "count"),
    [
        (lambda: tiny("Llama"), None, 0),
        (lambda: tiny("Llama"), lambda name, _: ".layers.0." in name, 0),
        (lambda: tiny("Llama"), lambda name, _: ".self_attn." in name, 1),
        (mixture, None, 1),
        (lambda: nn.Sequential(nn.ReLU()), None, 1),
    ],
    ids=["all", "a half", "a quarter", "experts", "no weights"],
)
def test_convert_warns_once_under_a_half(build, filter, count):
    model = build()
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        f8.convert(model, filter=filter)
    assert [(w.category, w.filename) for w in caught] == [(UserWarning, __file__)] * count


def test_the_table_is_printed_and_short(capsys):
    model = f8.convert(tiny("Llama"), "delayed")
    state, table = copy.deepcopy(model.state_dict()), str(f8.report(model, quiet=True))
    assert capsys.readouterr().out == ""
    assert str(f8.report(model)) == table and capsys.readouterr().out.strip() == table.strip()
    assert "layers.*" in table and "layers.0" not in table and "delayed" in table
    assert_same(model.state_dict(), state)
    model.model.layers.extend(copy.deepcopy(model.model.layers))
    assert len(str(f8.report(model)).splitlines()) == len(table.splitlines()) < 25


def says(model, part, reason):
    """Whether a line of the table has both. A part's own name does not count as a reason."""
    lines = str(f8.report(model, quiet=True)).splitlines()
    return any(part in line and reason in line.replace(part, "").lower() for line in lines)


def test_the_table_gives_reasons():
    assert says(f8.convert(tiny("Llama")), "lm_head", "head")
    assert says(f8.convert(tiny("Llama"), filter=lambda name, _: "o_proj" not in name), "o_proj", "filter")
    experts = nn.ModuleList(nn.Linear(32, 32) for _ in range(4))
    assert says(f8.convert(nn.ModuleDict({"gate": nn.Linear(32, 4), "experts": experts})), "gate", "router")


def test_the_table_follows_hooks():
    model = f8.convert(tiny("Llama"))
    before = str(f8.report(model, quiet=True))
    with model.model.layers[0].mlp.up_proj.register_forward_hook(lambda *arguments: None):
        assert "hook" in str(f8.report(model, quiet=True)) and share(model) == 1
    assert str(f8.report(model, quiet=True)) == before and "hook" not in before


@every_kind
@pytest.mark.parametrize("autocast", [False, True])
def test_disabled_gives_the_original_s_bits(kind, autocast, recipe, device):
    subject = Subject(kind, recipe, device)
    model, x, dy = subject.trained(), subject.batch(3), subject.batch()
    twin = copy.deepcopy(model)
    with torch.autocast(device, torch.bfloat16, enabled=autocast):
        expected = step(subject.plain(), x)
        with f8.disabled():
            assert_same(step(model, x), expected)
    # Nothing of that step stays.
    assert_same(model.state_dict(), twin.state_dict())
    assert_same(step(model, x, dy), step(twin, x, dy))


def test_disabled_calls_no_chain():
    model, tokens = f8.convert(tiny("Qwen3")), tokens_on("cpu")
    with f8.disabled():
        assert chains(lambda: model(tokens)) == []
    assert chains(lambda: model(tokens)) != []


def detector():
    """Returns a function that says whether FP8 is on."""
    layer, x = f8.Linear(16, 16), torch.randn(4, 16)
    return lambda: not torch.equal(layer(x), nn.functional.linear(x, layer.weight, layer.bias))


def test_disabled_nests_decorates_and_keeps_to_its_thread():
    in_fp8 = detector()
    decorated = f8.disabled()(in_fp8)
    assert not decorated() and not decorated() and in_fp8()
    with f8.disabled():
        assert not decorated() and not in_fp8()
        assert in_thread(in_fp8)
    with pytest.raises(ZeroDivisionError):
        f8.disabled()(lambda: 1 / 0)()
    assert in_fp8()


def inside_disabled(body):
    with f8.disabled():
        body()


@pytest.mark.parametrize(
    "around",
    [inside_disabled, lambda body: f8.disabled()(body)(), lambda body: f8.disabled()(inside_disabled)(body)],
    ids=["context", "decorator", "nested"],
)
def test_an_interrupt_while_entering_or_leaving_disabled(around):
    interrupt_everywhere(around, lambda: None, detector(), opcodes=True)


@pytest.mark.parametrize("kind", ["LayerNormMLP", "Llama"])
@pytest.mark.parametrize("reentrant", [None, False, True], ids=["kept", "non_reentrant", "reentrant"])
@pytest.mark.parametrize("inside", ["forward", "backward"])
@pytest.mark.parametrize("name", ["delayed", "speculative"])
def test_a_pass_ends_in_the_mode_that_it_began_in(kind, reentrant, inside, name, device):
    subject = Subject(kind, usable(name, device), device)
    model, x, dy = subject.fresh(), subject.batch().requires_grad_(), subject.batch()
    expected = step(subject.plain() if inside == "forward" else subject.fresh(), x, dy)
    with f8.disabled() if inside == "forward" else contextlib.nullcontext():
        y = model(x) if reentrant is None else recomputed(model, reentrant)(x)
    with f8.disabled() if inside == "backward" else contextlib.nullcontext():
        y.backward(dy)
    assert_same({"y": y, "dx": x.grad, **{name: p.grad for name, p in model.named_parameters()}}, expected)


@both_checkpoints
@pytest.mark.parametrize("order", [(0, 1), (1, 0)])
def test_passes_of_both_modes_are_recomputed_side_by_side(reentrant, order, device):
    subject = Subject("Llama", usable("speculative", device), device)
    model, x, dy = subject.fresh(), subject.batch(), subject.batch()
    xs, call = [x.clone().requires_grad_() for _ in range(2)], recomputed(model, reentrant)
    ys = [call(xs[0]), f8.disabled()(call)(xs[1])]
    for index in order:
        ys[index].backward(dy)
    assert_same([x.grad for x in xs], [step(m, x, dy)["dx"] for m in (subject.fresh(), subject.plain())])


def test_a_compiled_model_follows_disabled(device):
    subject = Subject("LayerNormMLP", usable("speculative", device), device)
    model, x = subject.fresh(), subject.batch()
    fast, exact = compiled(model, device), evaluate(subject.plain(), x)
    for _ in range(2):
        assert 1e-2 < error(evaluate(fast, x), exact) < 0.1
        with f8.disabled():
            assert error(evaluate(fast, x), exact) < 2e-3


def run(model):
    tokens = tokens_on(next(model.parameters()).device)
    model.zero_grad()
    output = model(tokens, labels=tokens, use_cache=False)
    output.loss.backward()
    return {"logits": output.logits, **{name: p.grad for name, p in model.named_parameters()}}


def assert_is_the_original(model, plain):
    for (name, ours), theirs in zip(model.named_modules(), plain.modules(), strict=True):
        assert type(ours) is type(theirs) and vars(ours).keys() == vars(theirs).keys(), name
    assert b"fuse8" not in pickle.dumps(model)
    assert_same(model.state_dict(), plain.state_dict())


@pytest.mark.parametrize(
    ("family", "name"),
    [("GPT2", "delayed"), ("Llama", "delayed"), ("Llama", "speculative"), ("Qwen3", "block")],
)
def test_revert(family, name, device):
    plain, recipe = tiny(family, device), usable(name, device)
    model = f8.convert(copy.deepcopy(plain), recipe)
    parameters, in_fp8, expected = list(model.parameters()), run(model), run(plain)
    for converted in (copy.deepcopy(model), pickle.loads(pickle.dumps(model)), model):
        assert f8.revert(converted) is converted
        assert_same(run(converted), expected)
        assert_is_the_original(converted, plain)
    assert [*map(id, model.parameters())] == [*map(id, parameters)]
    assert_same(run(f8.convert(model, recipe)), in_fp8)


def test_revert_after_two_conversions_and_an_adapter():
    def with_lora(model):
        torch.manual_seed(1)
        return peft.get_peft_model(model, peft.LoraConfig(r=4, target_modules=["q_proj", "up_proj"]))

    plain = tiny("Llama")
    model = f8.convert(with_lora(f8.convert(copy.deepcopy(plain), "delayed")), "block")
    assert_is_the_original(f8.revert(f8.revert(model)), with_lora(plain))


def test_revert_keeps_the_user_s_hooks():
    model, seen = nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 32)), []
    model[0].register_forward_hook(lambda *arguments: seen.append("before"))
    f8.convert(model)[1].register_forward_hook(lambda *arguments: seen.append("after"))
    f8.revert(model)(torch.randn(4, 32))
    assert seen == ["before", "after"]


def test_revert_of_layers_that_were_built_as_fuse8_s():
    model = nn.Sequential(f8.LayerNorm(32), f8.Linear(32, 32, recipe="delayed"), f8.RMSNorm(32))
    plain = nn.Sequential(nn.LayerNorm(32), nn.Linear(32, 32), nn.RMSNorm(32))
    step(model, torch.randn(4, 32))
    plain.load_state_dict(f8.plain_state_dict(model.state_dict()))
    assert_is_the_original(f8.revert(model), plain)


@pytest.mark.parametrize("kind", ["LayerNormLinear", "LayerNormMLP"])
def test_a_reverted_fused_layer_computes_in_high_precision(kind):
    subject = Subject(kind, usable("delayed", "cpu"), "cpu")
    model, plain, x = f8.revert(subject.trained()), subject.plain(), subject.batch()
    assert_same(step(model, x), step(plain, x))
    assert_same(model.state_dict(), plain.state_dict())


@both_checkpoints
def test_a_checkpoint_may_use_a_module_in_both_modes(reentrant):
    layer, x = f8.Linear(16, 16), torch.randn(4, 16)

    def distance(x):
        ours = layer(x)
        with f8.disabled():
            return (ours - layer(x).detach()).square().sum()

    again = step(layer, x, call=lambda x: checkpoint(distance, x, use_reentrant=reentrant))
    assert_same(again, step(layer, x, call=distance))


def test_nested_checkpoints_stay_disabled():
    layer, x = f8.Linear(16, 16), torch.randn(4, 16)

    @f8.disabled()
    def nested(x):
        return checkpoint(lambda x: checkpoint(layer, x, use_reentrant=True), x, use_reentrant=True)

    assert_same(step(layer, x, call=nested), step(layer, x, call=f8.disabled()(layer.forward)))


def test_disabled_covers_a_generator():
    in_fp8 = detector()

    @f8.disabled()
    def answers():
        yield in_fp8()

    assert list(answers()) == [False] and in_fp8()


def test_revert_warns_of_a_layer_that_it_cannot_restore():
    model = f8.convert(nn.Sequential(nn.Linear(32, 32)))
    nn.utils.parametrizations.weight_norm(model[0])
    assert share(model) == 1
    with pytest.warns(UserWarning, match="0 stayed in FP8"):
        f8.revert(model)
