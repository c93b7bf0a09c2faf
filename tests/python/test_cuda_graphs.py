import copy

import pytest
import torch
from torch_families import build
from torch_support import assert_same, growing_batches, needs_cuda, step, train, two_blocks, usable

import fuse8.torch as f8

pytestmark = needs_cuda


def warmed_up(function):
    side = torch.cuda.Stream()
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        function()
    torch.cuda.synchronize()


@pytest.mark.parametrize("name", ["speculative", "current", "delayed", "block", "mxfp8"])
def test_replayed_steps_see_new_weights_and_scales(name):
    model = two_blocks(usable(name, "cuda"), "cuda")
    twin, (first, *rest) = copy.deepcopy(model), growing_batches(5, 32, "cuda")
    x, graph = first.clone(), torch.cuda.CUDAGraph()
    train(model, [first])
    warmed_up(lambda: train(twin, [x]))
    with torch.cuda.graph(graph):
        results = step(twin, x)
        with torch.no_grad():
            for parameter in twin.parameters():
                parameter -= 0.01 * parameter.grad
    for batch in rest:
        x.copy_(batch)
        graph.replay()
        assert_same(([results], dict(twin.state_dict())), train(model, [batch]))


@pytest.mark.parametrize("logits", [True, False])
@pytest.mark.parametrize("family", ["Llama", "Qwen3"])
def test_a_language_model_trains_in_a_graph(family, logits):
    model = f8.convert(build(family, "cuda").bfloat16(), usable("speculative", "cuda"), logits=logits)
    twin, tokens, graph = (
        copy.deepcopy(model),
        torch.randint(60, (2, 16), device="cuda"),
        torch.cuda.CUDAGraph(),
    )
    mask = torch.ones(16, 16, dtype=torch.bool, device="cuda").tril().expand(2, 1, 16, 16)

    def one_step(model):
        model.zero_grad()
        loss = model(tokens, attention_mask=mask, labels=tokens, use_cache=False).loss
        loss.backward()
        with torch.no_grad():
            for parameter in model.parameters():
                parameter -= 0.1 * parameter.grad
        return loss.detach()

    losses = [one_step(model) for _ in range(9)]
    warmed_up(lambda: one_step(twin))
    with torch.cuda.graph(graph):
        loss = one_step(twin)
    for expected in losses[1:]:
        graph.replay()
        assert abs(loss - expected) < 0.03 * expected
    assert loss < 0.8 * losses[0]


def test_reused_weights_stay_out_of_a_graph():
    layer, x = f8.Linear(32, 32, False, usable("current", "cuda")).cuda(), torch.randn(16, 32, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.no_grad():
        with f8.reuse_weights():
            warmed_up(lambda: layer(x))
            with torch.cuda.graph(graph):
                y = layer(x)
        layer.weight.normal_()
        graph.replay()
        assert_same(y, layer(x))


@pytest.mark.parametrize("name", ["speculative", "current", "delayed", "block"])
def test_later_steps_never_wait_for_the_device(name):
    model, x = two_blocks(usable(name, "cuda"), "cuda"), torch.randn(20, 32, device="cuda")
    step(model, x)
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = step(model, x)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert results["dx"].isfinite().all()
