import copy
import pickle

import pytest
import torch
import torch_reference as ref
from torch_support import assert_same, chains, error, name_of, randomize_norms, step, two_blocks, usable

import fuse8.torch as f8
from fuse8.torch._state import weights

LAYERS = {
    "linear": lambda recipe, **options: f8.Linear(136, 200, recipe=recipe, **options),
    "norm_linear": lambda recipe, **options: f8.LayerNormLinear(136, 200, recipe=recipe, **options),
    "mlp": lambda recipe, **options: f8.LayerNormMLP(136, 200, "swiglu", recipe, **options),
}


def check_against_reference(layer, recipe, x, tolerance, autocast=None):
    with torch.autocast(x.device.type, autocast, enabled=autocast is not None):
        with torch.no_grad():
            dy = torch.randn_like(layer(x))
        results = step(layer, x, dy)
    for key, expected in ref.layer_step(layer, name_of(recipe), x, dy).items():
        assert error(results[key], expected) < tolerance, key
    return results


def chain_tolerance(device, dtype):
    """A last-place change in one product moves some of the next one's FP8 operands by a whole step."""
    return 1e-2 if (device, dtype) == ("cpu", torch.float32) else 0.1


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
def test_linear(dtype, bias, recipe, device):
    layer = LAYERS["linear"](recipe, bias=bias, device=device, dtype=dtype)
    x = torch.randn(3, 50, 136, device=device, dtype=dtype)
    results = check_against_reference(layer, recipe, x, 5e-3)
    assert all(value.dtype == dtype and value.is_contiguous() for value in results.values())


def test_linear_with_no_padding(recipe, device):
    layer = f8.Linear(640, 384, recipe=recipe, device=device, dtype=torch.bfloat16)
    x = torch.randn(256, 640) * torch.logspace(-1, 1, 640) * torch.logspace(-1, 1, 256)[:, None]
    check_against_reference(layer, recipe, x.to(device, torch.bfloat16), 5e-3)


@pytest.mark.parametrize("bias", [True, False])
@pytest.mark.parametrize("norm", ["layer", "rms"])
def test_norm_linear(norm, bias, recipe, device):
    layer = randomize_norms(LAYERS["norm_linear"](recipe, norm=norm, bias=bias, eps=0.1, device=device))
    check_against_reference(layer, recipe, torch.randn(3, 50, 136, device=device), 1e-2)


@pytest.mark.parametrize("activation", ref.ACTIVATIONS)
def test_mlp(activation, recipe, device):
    norm = "rms" if activation in ref.GATED else "layer"
    layer = randomize_norms(f8.LayerNormMLP(72, 136, activation, recipe, norm=norm, device=device))
    x = torch.randn(2, 70, 72, device=device)
    check_against_reference(layer, recipe, x, chain_tolerance(device, torch.float32))


@pytest.mark.parametrize("kind", LAYERS)
def test_autocast_with_fp32_parameters(kind, recipe, device):
    layer = randomize_norms(LAYERS[kind](recipe, device=device))
    x = torch.randn(150, 136, device=device)
    results = check_against_reference(layer, recipe, x, 0.1 if kind == "mlp" else 1e-2, torch.bfloat16)
    assert results.pop("y").dtype == torch.bfloat16
    assert all(value.dtype == torch.float32 for value in results.values())


def test_recipe_options(device):
    x, dy = torch.randn(2, 32, 32, device=device)
    recipe = f8.CurrentScaling(grad_dtype=torch.float8_e4m3fn, power_of_two=True, emulate=True)
    layer = f8.Linear(32, 32, recipe=recipe, device=device)
    rounded_dy, weight = (ref.quantized(t, "current", power_of_two=True)[1] for t in (dy, layer.weight))
    assert layer.recipe == recipe
    assert error(step(layer, x, dy)["dx"], rounded_dy @ weight) < 1e-5


@pytest.mark.parametrize(
    ("kind", "steps"),
    [("linear", "linear"), ("norm_linear", "norm linear"), ("mlp", "norm linear activation linear")],
)
def test_a_layer_is_one_chain(kind, steps, recipe, device):
    layer, x = LAYERS[kind](recipe, device=device), torch.randn(16, 136, device=device)
    assert chains(lambda: step(layer, x)) == [steps]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("kind", LAYERS)
def test_the_same_output_without_gradients(kind, mode, recipe, device):
    layer, x = LAYERS[kind](recipe).to(device), torch.randn(8, 136, device=device)
    with mode():
        y = layer(x)
    assert_same(y, step(layer, x)["y"])


def saved_tensors(layer, x):
    saved = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t):
        layer(x)
    return [t for t in saved if not isinstance(t, torch.nn.Parameter)]


def test_linear_saves_fp8_and_nothing_when_frozen(recipe, device):
    layer = f8.Linear(128, 128, recipe=recipe, device=device)
    x = torch.randn(128, 128, device=device, requires_grad=True)
    assert x.numel() <= sum(t.nbytes for t in saved_tensors(layer, x)) < 1.1 * x.numel()
    layer.weight.requires_grad_(False)
    assert sum(t.nbytes for t in saved_tensors(layer, x)) <= 256


def test_mlp_saves_a_quarter_less_than_bf16(recipe, device):
    x = torch.randn(256, 128, device=device, dtype=torch.bfloat16, requires_grad=True)
    plain = [torch.nn.LayerNorm(128), torch.nn.Linear(128, 512), torch.nn.GELU(), torch.nn.Linear(512, 128)]
    sizes = []
    for layer in (f8.LayerNormMLP(128, 512, recipe=recipe), torch.nn.Sequential(*plain)):
        layer.to(device, torch.bfloat16)
        storages = {t.untyped_storage().data_ptr(): t.nbytes for t in saved_tensors(layer, x)}
        parameters = {p.untyped_storage().data_ptr() for p in layer.parameters()}
        sizes.append(sum(size for address, size in storages.items() if address not in parameters))
    assert sizes[0] < 0.75 * sizes[1]


@pytest.mark.parametrize("kind", LAYERS)
def test_each_gradient_alone(kind, recipe, device):
    whole = randomize_norms(LAYERS[kind](recipe, device=device))
    x = torch.randn(20, 136, device=device)
    expected = step(copy.deepcopy(whole), x)
    for wanted in list(expected)[1:]:
        layer = copy.deepcopy(whole)
        leaves = {"dx": x.clone(), **dict(layer.named_parameters())}
        for name, leaf in leaves.items():
            leaf.requires_grad_(name == wanted)
        layer(leaves["dx"]).backward(expected["y"].sin())
        assert [name for name, leaf in leaves.items() if leaf.grad is not None] == [wanted]
        assert error(leaves[wanted].grad, expected[wanted]) < 1e-6


@pytest.mark.parametrize("shape", [(16,), (5, 16), (16, 16), (2, 8, 16)])
@pytest.mark.parametrize("outputs", [16, 9])
def test_output_can_change_in_place(shape, outputs, device):
    layer, x = f8.Linear(16, outputs, recipe=usable("current", device), device=device), torch.randn(shape)
    results = step(layer, x.to(device), call=lambda x: layer(x).relu_())
    assert results["y"].shape == (*shape[:-1], outputs)
    assert_same(results, step(layer, x.to(device), call=lambda x: layer(x).relu()))


@pytest.mark.parametrize("activation", ref.ACTIVATIONS)
def test_hooks_on_the_parts_run(activation):
    layer, x, seen = f8.LayerNormMLP(32, 48, activation), torch.randn(20, 32), []
    fused = step(layer, x)
    layer.fc1.register_forward_hook(lambda module, inputs, output: seen.append(inputs[0]))
    for key, value in step(layer, x).items():
        assert error(value, fused[key]) < 2e-2, key
    assert error(seen[0], ref.norm("layer", x.double(), 1)) < 1e-6


def test_weights_are_reused_only_in_the_context(recipe, device):
    layer, batches = f8.Linear(32, 32, recipe=recipe, device=device), torch.randn(3, 8, 32, device=device)
    twin = copy.deepcopy(layer)
    with f8.reuse_weights():
        results = [step(layer, x) for x in batches]
        (cache,) = weights.caches[0][layer.weight.untyped_storage()].values()
        # Past its header, so that the copy is spoilt and still counts as fresh.
        cache[256:] = 0
        assert_same(layer(batches[0]), layer.bias.expand(8, 32))
    assert_same(results, [step(copy.deepcopy(twin), x) for x in batches])
    assert not weights.caches and error(layer(batches[0]), results[0]["y"]) < 0.1


def test_reuse_notices_a_step_and_outlives_its_context(device):
    layer, x = f8.Linear(32, 32, recipe=usable("current", device), device=device), torch.randn(8, 32)
    x = x.to(device).requires_grad_()
    with f8.reuse_weights():
        layer(x)
        with torch.no_grad():
            layer.weight *= -100
        layer(x)
        y = layer(x)
    y.backward(y.detach().sin())
    expected = step(layer, x)
    assert_same((y.detach(), x.grad), (expected["y"], expected["dx"]))


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda model: pickle.loads(pickle.dumps(model))])
def test_copies_are_independent(duplicate, recipe, device):
    model, x = two_blocks(recipe, device), torch.randn(20, 32, device=device)
    step(model, x)
    twin = duplicate(model)
    expected = step(model, 2 * x)
    step(model, 100 * x)
    assert_same(step(twin, 2 * x), expected)


def test_built_on_the_meta_device(recipe, device):
    with torch.device("meta"):
        model = two_blocks(recipe, "meta")
        assert model(torch.empty(3, 32)).shape == (3, 32)
    source, x = two_blocks(recipe, device), torch.randn(20, 32, device=device)
    model.to_empty(device=device).load_state_dict(source.state_dict())
    assert_same(step(model, x), step(source, x))
