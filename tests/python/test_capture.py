"""A captured block does what its own code would, however unusual that code or its surroundings."""

import copy
import functools

import pytest
import torch
import transformers
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.flop_counter import FlopCounterMode
from torch_families import HandBlock, build, gradients
from torch_support import chains, error, step, usable

import fuse8.torch as f8


class Custom(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.norm = function, nn.LayerNorm(64)
        self.a, self.b, self.c = nn.Linear(64, 64), nn.Linear(64, 64), nn.Linear(64, 64)

    def forward(self, x, *others):
        return self.function(self, x, *others)


def distance(function):
    plain, x = Custom(function), torch.randn(2, 9, 64)
    model = f8.convert(copy.deepcopy(plain))
    ours, theirs = step(model, x), step(plain, x)
    assert [key for key in ours if ours[key] is None] == [key for key in theirs if theirs[key] is None]
    return max(error(value, theirs[key]) for key, value in ours.items() if value is not None)


def table(model):
    return str(f8.report(model, quiet=True))


@torch.library.custom_op("fuse8_tests::read_memory", mutates_args=())
def read_memory(x: torch.Tensor, strides: list[int]) -> torch.Tensor:
    """As a kernel that is handed a pointer does."""
    return x.as_strided(x.shape, strides).clone(memory_format=torch.contiguous_format)


read_memory.register_fake(lambda x, strides: x.new_empty(x.shape))
read_memory.register_autograd(lambda ctx, grad: (grad, None))


def kernel(x):
    return read_memory(x, list(x.stride()))


def joined(block, x):
    x = block.norm(x)
    return kernel(block.a(x)) * kernel(block.b(x)) + kernel(block.c(x))


def heads(block, x):
    q, k, v = (layer(x).view(2, 9, 4, 16).transpose(1, 2) for layer in (block.a, block.b, block.c))
    q, k = (nn.functional.rms_norm(part.contiguous(), (16,)) for part in (q, k))
    return kernel(q * 2) * kernel(k) + kernel(v)


def with_gaps(block, x):
    q, k, v = block.a(block.norm(x)).split([32, 16, 16], -1)
    return torch.cat([kernel(q), kernel(k), kernel(v)], -1)


def written(block, x):
    a, b = block.a(x), block.b(x)
    a.view(-1)[::2] = 0
    return a * b


def detached(block, x):
    return block.a(x) * block.b(x).detach()


def added_in_place(block, x):
    x = x.bfloat16()
    wide = x.float()
    x += block.a(wide * (wide.square().mean(-1, keepdim=True) + 1e-6).rsqrt() * block.norm.weight)
    return x


@pytest.mark.parametrize("function", [joined, heads, with_gaps, written, detached, added_in_place])
def test_code_that_minds_memory(function):
    assert distance(function) < 0.25


def test_report_lists_a_custom_operator():
    model = f8.convert(Custom(joined))
    model(torch.randn(2, 9, 64))
    assert "read_memory" in table(model)


def test_results_have_the_strides_of_the_original():
    model = f8.convert(Custom(lambda block, x: (block.a(x), block.b(x).transpose(0, 1))))
    x, found = torch.randn(2, 9, 64), []
    assert chains(lambda: found.extend(model(x))) == ["linear*2"]
    assert [y.stride() for y in found] == [(576, 64, 1), (64, 576, 1)]


@functools.cache
def features():
    return torch.randn(64)


class Features:
    @functools.lru_cache  # noqa: B019
    def method(self):
        return torch.randn(64)

    @functools.cached_property
    def value(self):
        return torch.randn(64)


FEATURES = Features()


@pytest.mark.parametrize("draw", [lambda: features(), lambda: FEATURES.method(), lambda: FEATURES.value])
def test_a_cached_value_is_computed_once(draw):
    model, x = f8.convert(Custom(lambda block, x: block.a(block.norm(x)) * draw())), torch.randn(2, 9, 64)
    assert torch.equal(model(x), model(x))


def test_numpy_keeps_its_own_generator():
    numpy = pytest.importorskip("numpy")
    model = f8.convert(Custom(lambda block, x: block.a(x) * torch.as_tensor(numpy.random.rand(64)).float()))
    x, results = torch.randn(2, 9, 64), []
    for _ in range(2):
        numpy.random.seed(1)
        results.append(model(x))
    assert torch.equal(*results)


def test_a_later_hook_on_a_module_that_is_no_part():
    model = f8.convert(Custom(lambda block, x, other: other(block.a(block.norm(x)))))
    x, other = torch.randn(2, 9, 64), nn.Tanh()
    before = model(x, other)
    with other.register_forward_hook(lambda module, inputs, output: output * 2):
        assert torch.equal(model(x, other), before * 2)
    assert torch.equal(model(x, other), before)


@pytest.mark.parametrize("make", [HandBlock, lambda: f8.LayerNormMLP(64, 96)])
@pytest.mark.parametrize("counts_flops", [False, True])
def test_a_recomputation_takes_the_route_of_its_first_run(make, counts_flops, device):
    model = f8.convert(make().to(device), usable("speculative", device))
    x = torch.randn(2, 9, 64, device=device)

    def two_passes(call):
        def both(x):
            hook = next(model.children()).register_forward_hook
            with FlopCounterMode(display=False) if counts_flops else hook(lambda *arguments: None):
                observed = call(x)
            return observed + call(2 * x)

        return step(model, x, call=both)

    expected = two_passes(model)
    found = two_passes(lambda x: checkpoint(model, x, use_reentrant=False))
    assert max(error(found[key], expected[key]) for key in expected) < 1e-3


def test_one_checkpoint_runs_a_block_both_fused_and_apart():
    model, x = f8.convert(HandBlock()), torch.randn(2, 9, 64)

    def distilled(x):
        with torch.no_grad(), f8.disabled():
            teacher = model(x)
        return model(x) - teacher

    expected = step(model, x, call=distilled)
    found = step(model, x, call=lambda x: checkpoint(distilled, x, use_reentrant=False))
    assert max(error(found[key], expected[key]) for key in expected) < 1e-6


def test_checkpointing_with_attentions_as_outputs():
    model = f8.convert(build("Llama", attn_implementation="eager"))
    expected = gradients("Llama", model, output_attentions=True)
    model.gradient_checkpointing_enable({"use_reentrant": False})
    found = gradients("Llama", model, output_attentions=True)
    assert max(error(found[key], expected[key]) for key in expected) < 1e-3


def test_a_factor_that_keeps_changing_needs_no_more_graphs():
    model = f8.convert(Custom(lambda block, x: x + block.a(block.norm(x)) * block.factor))
    x, counts = torch.zeros(2, 9, 64), []
    for step_number in range(1, 7):
        model.factor = step_number / 8
        assert error(model(x), (model.a.bias * model.factor).expand_as(x)) < 1e-6
        counts.append(torch._dynamo.utils.counters["stats"]["unique_graphs"])
    assert counts[-1] == counts[2]


def test_one_refusal_does_not_stop_other_blocks():
    x = torch.randn(2, 9, 64)
    first = f8.convert(Custom(lambda block, x: block.a(block.norm(x)) if x.sum() > 0 else x))
    second = f8.convert(Custom(lambda block, x: block.a(block.norm(x))))
    first(x)
    assert chains(lambda: second(x)) == ["norm linear"]
    assert "cannot be captured" in table(first) and "cannot be captured" not in table(second)


@pytest.mark.parametrize("stance", ["force_eager", "fail_on_recompile"])
def test_a_stance_of_the_compiler_only_delays_the_capture(stance):
    model, x = f8.convert(Custom(lambda block, x: block.a(block.norm(x)))), torch.randn(2, 9, 64)
    with torch.compiler.set_stance(stance):
        assert chains(lambda: model(x)) == ["norm", "linear"]
    assert chains(lambda: model(x)) == ["norm linear"]


def test_report_names_a_cache_that_keeps_a_block_apart():
    sizes = {"d_model": 64, "decoder_layers": 1, "encoder_layers": 1, "vocab_size": 60}
    model = transformers.BartModel(transformers.BartConfig(**sizes, decoder_ffn_dim=64, encoder_ffn_dim=64))
    f8.convert(model)(torch.randint(3, 60, (2, 8)), use_cache=True)
    assert "use_cache=False" in table(model)
