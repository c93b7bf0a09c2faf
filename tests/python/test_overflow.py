"""An overflow shows in a layer's results, as it does in torch.nn's, so that a training loop can react."""

import itertools

import pytest
import torch
import torch_reference as ref
from torch_cases import Subject, evaluate, every_kind, every_layer, matrices
from torch_support import assert_same, step, tiny, tokens_on

import fuse8.torch as f8

INF, NAN = float("inf"), float("nan")


def spoiled(results):
    return {key for key, t in results.items() if t is not None and not t.isfinite().all()}


@every_kind
@pytest.mark.parametrize("place", ["input", "gradient"])
def test_one_bad_element_of_a_batch(kind, place, recipe, device):
    subject = Subject(kind, recipe, device)
    model, plain = subject.fresh(), subject.plain()
    # The first meets a model with no scales yet, and the others meet the scales of a good step.
    for value, index in ((INF, 0), (-INF, -1), (NAN, 700)):
        tensors = {"input": subject.batch(), "gradient": subject.batch()}
        tensors[place].view(-1)[index] = value
        assert spoiled(step(model, *tensors.values())) >= spoiled(step(plain, *tensors.values())) != set()
        subject.assert_trains_near(model)


@every_kind
def test_one_bad_element_of_each_weight(kind, recipe, device):
    subject = Subject(kind, recipe, device)
    model, x, dy = subject.trained(), subject.batch(), subject.batch()
    for (name, weight), value in itertools.product(matrices(model).items(), (INF, NAN)):
        good, weight.data[5, 7] = weight[5, 7].item(), value
        assert spoiled(step(model, x, dy)) >= {"y", "dx"}, name
        assert not evaluate(model, x).isfinite().all(), name
        weight.data[5, 7] = good
    subject.assert_trains_near(model)


@every_layer
def test_a_weight_that_overflows_while_it_is_reused(kind, recipe, device):
    subject = Subject(kind, recipe, device)
    model, x = subject.trained(), subject.batch()
    with f8.reuse_weights():
        assert not spoiled(step(model, x))
        next(iter(matrices(model).values())).data[5, 7] = INF
        for _ in range(2):
            assert spoiled(step(model, x, x)) >= {"y", "dx"}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_an_infinite_input_in_half_precision(dtype, recipe, device):
    layer, x = f8.Linear(32, 32, recipe=recipe, device=device, dtype=dtype), torch.randn(20, 32).to(dtype)
    dy = x.to(device, copy=True)
    x[3, 4] = INF
    assert spoiled(step(layer, x.to(device), dy)) >= {"y", "weight"}


@every_layer
def test_the_grad_scaler_skips_a_step_that_overflows(kind, recipe, device):
    subject = Subject(kind, recipe, device)
    model = subject.trained()
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler(device, 2.0**10)
    for parameter in model.parameters():
        # A bias's gradient is summed in high precision, and would give the overflow away.
        parameter.requires_grad_(parameter.ndim == 2)
    for peak, skips in ((1e3, True), (1.0, False)):
        before, dy = [parameter.clone() for parameter in model.parameters()], subject.batch(0.01)
        dy[0, 0, 0] = peak  # Times the scale, 1000 is past FP16's range.
        optimizer.zero_grad()
        with torch.autocast(device, torch.float16):
            y = model(subject.batch())
        scaler.scale((y.float() * dy).sum()).backward()
        scaler.step(optimizer)
        scaler.update()
        assert all(map(torch.equal, model.parameters(), before)) == skips
        assert scaler.get_scale() == 2.0**9


@pytest.mark.parametrize("activation", ref.ACTIVATIONS)
def test_nan_passes_through_each_activation(activation, recipe, device):
    x = torch.randn(20, 32, device=device)
    for name, part in (("fc1.weight", slice(None)), ("fc1.bias", 3)):
        mlp = f8.LayerNormMLP(32, 48, activation, recipe, device=device)
        mlp.get_parameter(name).data[part] = NAN
        results = step(mlp, x, x)
        assert results["y"].isnan().all() and "fc2.weight" in spoiled(results), name


@pytest.mark.parametrize(
    ("family", "options", "layer"),
    [("GPT2", {"activation_function": "relu"}, "c_fc"), ("Llama", {"hidden_act": "relu2"}, "gate_proj")],
)
def test_nan_passes_through_a_converted_block_s_relu(family, options, layer, recipe, device):
    model = f8.convert(tiny(family, device, **options), recipe)
    next(weight for name, weight in matrices(model).items() if name.endswith(layer)).data.fill_(NAN)
    assert model(tokens_on(device)).logits.isnan().all()


@pytest.mark.parametrize("dtype", [ref.E4M3, ref.E5M2], ids=str)
def test_the_functions_still_saturate(dtype, device):
    x, largest = torch.zeros(16, 16, device=device), torch.finfo(dtype).max
    x[0, :3] = torch.tensor([INF, -INF, 1e6])
    q = f8.quantize(x, f8.Cast("delayed", dtype=dtype, scale=torch.ones(1, device=device)))
    assert_same(f8.dequantize(q, torch.float32), x.clamp(-largest, largest))
