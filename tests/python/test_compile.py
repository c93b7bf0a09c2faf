import copy
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend
from torch._functorch import config as autograd_config
from torch._inductor import config as inductor_config
from torch.fx.experimental.proxy_tensor import make_fx
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode
from torch_families import HandBlock, build, gradients, loss_of
from torch_support import assert_same, compiled, growing_batches, needs_cuda, step, train, two_blocks, usable

import fuse8.torch as f8
from fuse8.torch._state import weights


def test_training_gives_the_same_bits(recipe, device):
    model, batches = two_blocks(recipe, device), growing_batches(3, 32, device)
    twin = copy.deepcopy(model)
    assert_same(train(twin, batches, compiled(twin, device)), train(model, batches))


def test_autocast_and_changing_shapes(recipe, device):
    model = two_blocks(recipe, device)
    twin = copy.deepcopy(model)
    fast = compiled(twin, device, dynamic=True)
    for tokens in (5, 64, 131):
        x = torch.randn(2, tokens, 32, device=device)
        with torch.autocast(device, torch.bfloat16):
            assert_same(step(twin, x, call=fast), step(model, x))


def test_frozen_weights_and_no_grad(device):
    model, x = two_blocks(usable("current", device), device), torch.randn(20, 32, device=device)
    model[0].fc1.requires_grad_(False)
    model[1].weight.requires_grad_(False)
    fast, expected = compiled(model, device), step(model, x)
    assert_same(step(model, x, call=fast), expected)
    with torch.no_grad():
        assert_same(fast(x), expected["y"])


@pytest.mark.parametrize("name", ["speculative", "delayed"])
def test_checkpointing_inside_the_graph(name, device):
    model, batches = two_blocks(usable(name, device), device), growing_batches(3, 32, device)
    twin = copy.deepcopy(model)
    fast = compiled(lambda x: checkpoint(twin, x, use_reentrant=False), device)
    assert_same(train(twin, batches, fast), train(model, batches))


def test_equal_layers_share_a_graph_but_not_their_state():
    counter = CompileCounterWithBackend("aot_eager")
    for size in (7.0, 14.0, 28.0):
        layer = f8.Linear(32, 32, recipe="delayed")
        layer.compile(fullgraph=True, backend=counter)
        train(layer, [torch.full((4, 32), size)] * 2)
        assert layer.fp8_scale[0] == 448 / size
    assert counter.frame_count == 1


def test_reused_weights(device):
    layer, x = f8.Linear(32, 32, recipe=usable("current", device)).to(device), torch.randn(8, 32).to(device)
    fast = compiled(layer, device)
    expected = step(layer, x, call=fast)
    with f8.reuse_weights():
        assert_same([step(layer, x, call=fast) for _ in range(3)], [expected] * 3)
        assert len(weights.caches[0][layer.weight.untyped_storage()]) == 1


@needs_cuda
@pytest.mark.parametrize("name", ["speculative", "current", "delayed", "block"])
def test_the_compiler_s_own_cuda_graphs(name):
    model, batches = two_blocks(usable(name, "cuda"), "cuda"), growing_batches(5, 32, "cuda")
    twin = copy.deepcopy(model)
    fast = compiled(twin, "cuda", mode="reduce-overhead")
    for x in batches:
        torch.compiler.cudagraph_mark_step_begin()
        assert_same(train(twin, [x], fast), train(model, [x]))


def test_a_traced_backward_pass_updates_at_the_next_forward_pass():
    layer = f8.Linear(32, 32, recipe="delayed")

    def both_passes(x):
        return torch.autograd.grad(layer(x).sum(), x)

    graph = make_fx(both_passes)(torch.full((4, 32), 7.0, requires_grad=True))
    with torch.no_grad():
        for _ in range(2):
            graph(torch.full((4, 32), 14.0))
    assert layer.fp8_scale[0] == 32


@pytest.fixture
def inductor():
    """Counts the graphs that reach it, and compiles none."""
    with mock.patch(
        "torch._inductor.compile_fx.compile_fx", side_effect=lambda m, *_, **__: m.forward
    ) as spy:
        yield spy


def with_compiled_layers(family, recipe, device, config=(), **options):
    model = f8.convert(build(family, device, use_cache=False, **dict(config)), usable(recipe, device))
    twin = copy.deepcopy(model)
    for layer in getattr(twin, "model", twin.base_model).layers:
        layer.compile(fullgraph=True, **options)
    return twin, model


@pytest.mark.parametrize("dynamic", [False, None])
@pytest.mark.parametrize("family", ["Llama", "Qwen3", "Gemma3", "GPTNeoX"])
def test_a_wholly_fused_layer_skips_inductor_and_gives_the_same_bits(family, dynamic, device, inductor):
    twin, model = with_compiled_layers(family, "delayed", device, dynamic=dynamic)
    for length in (12, 20, 12):
        assert_same(gradients(family, twin, length=length), gradients(family, model, length=length))
    assert not inductor.called


@pytest.mark.parametrize(
    ("options", "settings"),
    [
        ({"config": {"attn_implementation": "eager"}}, nullcontext()),
        ({"mode": "max-autotune-no-cudagraphs"}, nullcontext()),
        ({}, inductor_config.patch({"triton.cudagraphs": True})),
        ({}, autograd_config.patch(activation_memory_budget=0.5)),
        ({}, inductor_config.patch(post_grad_custom_post_pass=print)),
        ({}, sdpa_kernel(SDPBackend.MATH)),
    ],
    ids=["work", "mode", "graphs", "budget", "pass", "attention"],
)
def test_inductor_gets_a_layer_with_work_left_or_any_setting(options, settings, inductor):
    with settings:
        loss_of("Llama", with_compiled_layers("Llama", "current", "cpu", **options)[0])
    assert inductor.called


def test_a_dispatch_mode_sees_the_chains_of_a_layer_that_skipped_inductor(inductor):
    totals = []
    for model in with_compiled_layers("Llama", "current", "cpu"):
        gradients("Llama", model)
        with torch.compiler.set_stance("eager_on_recompile"), FlopCounterMode(display=False) as counter:
            gradients("Llama", model)
        totals.append(counter.get_total_flops())
    assert totals[0] == totals[1] and not inductor.called


@pytest.mark.parametrize("name", ["speculative", "delayed"])
@pytest.mark.parametrize("how", ["within a compiled function", "compiled autograd"])
def test_a_compiled_backward_pass_of_an_eager_block(how, name, device):
    model, x = f8.convert(HandBlock().to(device), usable(name, device)), torch.randn(2, 12, 64, device=device)
    twin, whole = copy.deepcopy(model), torch.compile(backend="aot_eager", fullgraph=True)
    model(x).sum().backward()
    loss = twin(x).sum()
    if how == "compiled autograd":
        with torch._dynamo.compiled_autograd._enable(whole):
            loss.backward()
    else:
        torch.compile(lambda: loss.backward(), backend="aot_eager")()
    assert_same(*([p.grad for p in own.parameters()] for own in (twin, model)))


def test_compiled_autograd_can_trace_past_the_hooks_on_new_modules():
    layer = torch.nn.Linear(4, 4)
    with torch._dynamo.config.patch(compiled_autograd=True):
        torch.compile(lambda x: layer(x).sum().backward(), backend="aot_eager")(torch.ones(2, 4))
    assert_same(layer.bias.grad, torch.full((4,), 2.0))
