import copy
import math
import pickle

import peft
import pytest
import torch
import transformers
from torch.nn import functional
from torch_families import build, gradients, loss_of
from torch_support import chains, compiled, error, needs_cuda, usable

import fuse8.torch as f8
from fuse8.torch._convert.logits import PendingLogits


def reference(logits, labels, logit_scale=1.0, soft_cap=None, **options):
    z = logits * logit_scale
    z = z if soft_cap is None else soft_cap * torch.tanh(z / soft_cap)
    loss = functional.cross_entropy(z.flatten(0, -2), labels.flatten(), **options)
    return loss.view(labels.shape) if options["reduction"] == "none" else loss


@pytest.mark.parametrize("with_head", [False, True])
@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
@pytest.mark.parametrize(
    ("classes", "dtype", "options"),
    [
        (50257, torch.bfloat16, {}),
        (72, torch.float32, {"label_smoothing": 0.1, "ignore_index": 3}),
        (101, torch.float16, {"logit_scale": 0.5, "soft_cap": 2.0}),
    ],
)
def test_values_and_gradients(classes, dtype, options, reduction, with_head, device):
    labels = torch.randint(classes, (2, 70))
    labels[:, ::3] = options.get("ignore_index", -100)
    shapes = [(2, 70, 24), (classes, 24), (classes,)] if with_head else [(2, 70, classes)]
    leaves = [torch.randn(shape).to(dtype) / 2 for shape in shapes]
    results = []
    for ours in (True, False):
        x, *head = own = [(t.to(device) if ours else t.double()).clone().requires_grad_() for t in leaves]
        if not ours:
            loss = reference(
                functional.linear(x, *head) if head else x, labels, reduction=reduction, **options
            )
        elif head:
            loss = f8.linear_cross_entropy(
                x, head[0], labels.to(device), head[1], reduction=reduction, **options
            )
        else:
            loss = f8.cross_entropy(x, labels.to(device), reduction=reduction, **options)
        assert not ours or loss.dtype == torch.float32
        weights = torch.linspace(100, 300, loss.numel()).view(loss.shape).to(loss)
        results.append([loss, *torch.autograd.grad(loss, own, weights / (100 if reduction != "mean" else 1))])
    assert max(map(error, *results)) < (1e-5 if dtype == torch.float32 else 0.02)


def test_a_loss_for_each_token(device):
    x = torch.tensor([[1.0, 0], [0, 1], [1, 1]], device=device)
    weight = torch.zeros(4, 2, device=device, requires_grad=True)
    loss = f8.linear_cross_entropy(x, weight, torch.tensor([-100, 1, 2], device=device), reduction="none")
    loss.backward(torch.tensor([0.0, 1, 2], device=device))
    assert error(loss, torch.tensor([0, 1.386294, 1.386294])) < 1e-6
    assert error(weight.grad, torch.tensor([[0.5, 0.75], [0.5, -0.25], [-1.5, -1.25], [0.5, 0.75]])) < 1e-6


@pytest.mark.parametrize("tokens", [0, 5])
def test_every_label_ignored(tokens, device):
    x, weight = (torch.randn(n, 8, device=device, requires_grad=True) for n in (tokens, 8))
    labels = torch.full((tokens,), -100, device=device)
    for loss in (f8.cross_entropy(x, labels), f8.linear_cross_entropy(x, weight, labels)):
        assert loss.isnan()
        loss.backward()
    assert not x.grad.any() and not weight.grad.any()


def test_a_label_past_the_vocabulary(device):
    x, labels = torch.randn(2, 8, device=device), torch.tensor([0, 8], device=device)
    for function in (
        lambda: f8.cross_entropy(x, labels),
        lambda: f8.linear_cross_entropy(x, x.T @ x, labels),
    ):
        if device == "cuda":
            assert function().isnan()
        else:
            with pytest.raises(ValueError, match="label 1 is 8, but it must be from 0 to 7"):
                function()


@needs_cuda
def test_more_than_two_billion_logits_on_cuda():
    logits = torch.zeros(16384, 151936, dtype=torch.bfloat16, device="cuda")
    logits[-1, -1] = 12
    labels = torch.full((16384,), 151935, device="cuda")
    loss = f8.cross_entropy(logits.requires_grad_(), labels, reduction="none")
    loss.sum().backward()
    share = math.exp(12) / (151935 + math.exp(12))
    assert error(loss[-2:], torch.tensor([math.log(151936), -math.log(share)])) < 1e-5
    assert error(logits.grad[-2:, -1], torch.tensor([-1, share - 1])) < 1e-2


@pytest.mark.parametrize("keeps", ["nothing", "the logits", "a view", "the graph", "what is saved"])
def test_the_gradient_replaces_only_logits_that_nobody_has(keeps, device):
    x = torch.randn(6, 40, device=device, requires_grad=True)
    logits, labels, seen, kept = x * 1, torch.arange(6, device=device), [], []
    address = logits.data_ptr()
    logits.register_hook(lambda grad: seen.append(grad.data_ptr()))
    if keeps == "what is saved":
        with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
            loss = f8.cross_entropy(logits, labels)
    else:
        loss = f8.cross_entropy(logits, labels)
    kept += {"the logits": [logits], "a view": [logits.detach()[:]]}.get(keeps, [])
    del logits
    loss.backward(retain_graph=keeps == "the graph")
    assert (seen == [address]) == (keeps == "nothing")
    assert all(torch.equal(t, x) for t in kept if t.shape == x.shape)
    assert error(x.grad, torch.autograd.grad(functional.cross_entropy(x, labels), x)[0]) < 1e-5


@pytest.mark.parametrize(
    ("labels", "options", "message"),
    [
        (torch.zeros(4, dtype=torch.int32), {}, "labels is torch.int32"),
        (torch.zeros(5, dtype=torch.int64), {}, r"labels has shape \[5\], but it needs \[4\]"),
        (torch.zeros(4, dtype=torch.int64), {"reduction": "avg"}, "reduction is 'avg'"),
        (torch.zeros(4, dtype=torch.int64), {"label_smoothing": 2}, "label_smoothing is 2"),
    ],
)
def test_errors(labels, options, message):
    with pytest.raises(ValueError, match=message):
        f8.cross_entropy(torch.ones(4, 8), labels, **options)


def heads_alone(model, logits):
    """With no FP8 layer, the results must be the plain model's."""
    with pytest.warns(UserWarning, match="convert"):
        return f8.convert(model, filter=lambda name, module: "Norm" in type(module).__name__, logits=logits)


@pytest.mark.parametrize("items", [None, 7, torch.tensor(7)])
@pytest.mark.parametrize("logits", [True, False])
@pytest.mark.parametrize("family", ["Llama", "Gemma2", "Granite", "Cohere", "GPT2", "ModernBert", "Bert"])
def test_a_language_model_s_loss(family, logits, items, device):
    plain = build(family, device)
    model, options = (
        heads_alone(copy.deepcopy(plain), False),
        {} if family == "Bert" else {"num_items_in_batch": items},
    )
    model = heads_alone(model, logits)
    results, expected = gradients(family, model, **options), gradients(family, plain, **options)
    assert max(error(results[key], expected[key]) for key in expected if "key.bias" not in key) < 1e-4
    assert chains(lambda: loss_of(family, model))[-1] == ("loss" if logits else "linear_loss")
    tokens = torch.randint(1, 60, (2, 5), device=device)
    real = plain(tokens).logits
    assert error(model(tokens).logits, real) < 1e-5
    given = model(tokens, labels=tokens)
    assert error(given.logits, real) < 1e-5 if logits else given.logits is None and "logits" not in given


def test_a_model_that_shifts_its_labels_and_calls_pytorch_s_loss():
    config = transformers.T5Config(vocab_size=60, d_model=64, d_ff=96, num_layers=1, decoder_start_token_id=0)
    model, tokens = (
        f8.convert(transformers.T5ForConditionalGeneration(config).eval()),
        torch.randint(60, (2, 5)),
    )
    labels, outputs = tokens.flip(1).masked_fill(tokens < 10, -100), []
    assert chains(lambda: outputs.append(model(tokens, labels=labels)))[-1] == "loss"
    loss, logits = outputs[0].loss, outputs[0].logits
    assert type(loss) is type(logits) is torch.Tensor
    assert error(loss, functional.cross_entropy(logits.flatten(0, 1), labels.flatten())) < 1e-6
    with pytest.warns(UserWarning, match="encoder states"):
        assert chains(lambda: f8.convert(model, logits=False)(tokens, labels=labels))[-1] == "linear_loss"


@pytest.mark.parametrize("name", ["BertForPreTraining", "DistilBertForMaskedLM"])
def test_no_stand_in_leaves_a_model_with_its_own_loss(name):
    kind, tokens = getattr(transformers, name), torch.randint(60, (2, 5))
    plain = kind(kind.config_class(vocab_size=60, hidden_size=32, num_hidden_layers=1, num_attention_heads=2))
    model = f8.convert(copy.deepcopy(plain.eval()), logits=False)
    options = {"labels": tokens} | ({"next_sentence_label": tokens[:, 0] % 2} if "Pre" in name else {})
    expected = plain(tokens, **options).loss
    assert "linear_loss" in chains(lambda: model(tokens, **options))
    for call in (model, f8.disabled()(model.forward), compiled(model, "cpu")):
        output = call(tokens, **options)
        assert {type(value) for value in output.values()} == {torch.Tensor}
        assert error(output.loss, expected) < 0.01


def test_pending_logits_that_are_changed_in_place():
    head, x, labels = torch.nn.Linear(8, 5), torch.randn(3, 8), torch.tensor([0, 1, 4])
    pending, real = PendingLogits(head, x), head(x)
    pending[:, 2:4] = real[:, 2:4] = -1e4
    assert torch.equal(pending * 2, real * 2)
    assert error(pending.loss(labels, {}), functional.cross_entropy(real, labels)) < 1e-6


@pytest.mark.parametrize("options", [{"ignore_index": None}, {"logit_scale": torch.ones(())}])
def test_options_must_be_numbers(options):
    with pytest.raises(TypeError, match=f"cross_entropy: {next(iter(options))} is"):
        f8.cross_entropy(torch.zeros(2, 3), torch.tensor([0, 1]), **options)


@pytest.mark.parametrize("family", ["Llama", "Bert"])
def test_without_logits_in_tuples_copies_and_after_revert(family):
    plain = build(family)
    model, tokens = f8.convert(copy.deepcopy(plain), logits=False), torch.randint(60, (2, 5))
    loss, logits, *_ = model(tokens, labels=tokens, return_dict=False)
    assert logits is None and loss == pickle.loads(pickle.dumps(model))(tokens, labels=tokens).loss
    assert type(f8.revert(model)) is type(plain) and type(model.get_output_embeddings()) is torch.nn.Linear
    assert torch.equal(model(tokens, labels=tokens).loss, plain(tokens, labels=tokens).loss)


@pytest.mark.filterwarnings("ignore:.*tie_word_embeddings")
@pytest.mark.parametrize("change", ["lora", "hook", "fp8"])
def test_a_head_that_does_more_is_called(change):
    model = f8.convert(build("Llama"), filter=(lambda *_: True) if change == "fp8" else None, logits=False)
    if change == "lora":
        model = peft.get_peft_model(
            model, peft.LoraConfig(target_modules=["lm_head"], init_lora_weights=False)
        )
    if change == "hook":
        model.lm_head.register_forward_hook(lambda module, inputs, output: 3 * output)
    tokens = torch.randint(60, (2, 5))
    expected = functional.cross_entropy(model(tokens).logits[:, :-1].flatten(0, 1), tokens[:, 1:].flatten())
    output = model(tokens, labels=tokens)
    assert error(output.loss, expected) < 1e-5 and output.logits is None


def test_a_loss_of_one_s_own_stays():
    model = build("Llama")
    model.loss_function = lambda logits, **_: logits.sum()
    assert "loss" not in chains(lambda: loss_of("Llama", f8.convert(model)))
    with pytest.raises(ValueError, match="logits is False"):
        f8.convert(model, logits=False)


@pytest.mark.parametrize("logits", [True, False])
def test_compiles(logits, device):
    model = f8.convert(build("Gemma2", device), usable("speculative", device), logits=logits)
    fast = compiled(model, device)
    results, expected = (gradients("Gemma2", model, call, use_cache=False) for call in (fast, model))
    assert max(error(results[key], expected[key]) for key in expected) < 0.2
    assert chains(lambda: loss_of("Gemma2", model, fast, use_cache=False))[-1].endswith("loss")
