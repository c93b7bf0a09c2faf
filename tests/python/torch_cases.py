"""Each kind of FP8 model beside its high-precision twin, and what it means for a result to be near."""

import contextlib
import copy
import functools
import os
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import pytest
import torch
import torch_reference as ref
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch_support import error, randomize_norms, step, tiny

import fuse8.torch as f8

LAYERS = ("Linear", "LayerNormLinear", "LayerNormMLP")
KINDS = (*LAYERS, "Llama", "GPT2")
every_layer = pytest.mark.parametrize("kind", LAYERS)
every_kind = pytest.mark.parametrize("kind", KINDS)
both_checkpoints = pytest.mark.parametrize("reentrant", [False, True], ids=["non_reentrant", "reentrant"])


class PlainNormLinear(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.linear = nn.LayerNorm(32), nn.Linear(32, 32)

    def forward(self, x):
        return self.linear(self.norm(x))


class PlainMLP(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm, self.fc1, self.fc2 = nn.RMSNorm(32, 1e-5), nn.Linear(32, 96), nn.Linear(48, 32)

    def forward(self, x):
        return self.fc2(ref.activation("swiglu", self.fc1(self.norm(x))))


class Decoder(nn.Module):
    """One Hugging Face block in its model, called as a layer is."""

    def __init__(self, family):
        super().__init__()
        # With the default weights, the residual stream would drown the block's errors.
        self.model = tiny(family, initializer_range=0.1).base_model
        del (self.model.h if family == "GPT2" else self.model.layers)[1:]
        self.model.get_input_embeddings().requires_grad_(False)
        # Sharp attention makes much of any rounding, so it starts mild enough for the weights to grow.
        for name, weight in matrices(self.model).items():
            if name.endswith(("q_proj", "k_proj", "c_attn")):
                weight.data[:, :64] /= 4

    def forward(self, x):
        return self.model(inputs_embeds=x, use_cache=False).last_hidden_state


@functools.cache
def _original(kind):
    builders = {"Linear": lambda: nn.Linear(32, 32), "LayerNormLinear": PlainNormLinear}
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(1)
        if kind in LAYERS:
            return randomize_norms(builders.get(kind, PlainMLP)())
        return Decoder(kind)


class Subject(NamedTuple):
    """Makes models that map 32 features to 32. Those made `like` another have its weights and no more."""

    kind: str
    recipe: object
    device: str

    def plain(self, like=None):
        model = copy.deepcopy(_original(self.kind)).to(self.device)
        if like is not None:
            for ours, theirs in zip(model.parameters(), like.parameters(), strict=True):
                ours.requires_grad_(theirs.requires_grad).detach().copy_(theirs.detach())
        return model

    def fresh(self, like=None):
        plain = self.plain(like)
        if self.kind not in LAYERS:
            return f8.convert(plain, self.recipe)
        if self.kind == "LayerNormMLP":
            model = f8.LayerNormMLP(32, 48, "swiglu", self.recipe, norm="rms", device=self.device)
        else:
            model = getattr(f8, self.kind)(32, 32, recipe=self.recipe, device=self.device)
        for ours, theirs in zip(model.parameters(), plain.parameters(), strict=True):
            ours.requires_grad_(theirs.requires_grad).detach().copy_(theirs.detach())
        return model

    def trained(self):
        """A model that has taken a step, and so has scales to remember."""
        model = self.fresh()
        step(model, self.batch(), self.batch())
        return model

    def batch(self, size=1.0):
        return (size * torch.randn(2, 24, 32)).to(self.device)

    def assert_near(self, model, run):
        """`run` takes a model, and returns a tensor or a dictionary of them."""
        exact, fresh = run(self.plain(model)), run(self.fresh(model))
        assert_as_near(run(model), fresh, exact)

    def assert_trains_near(self, model, size=1.0, grad_size=1.0):
        x, dy = self.batch(size), self.batch(grad_size)
        self.assert_near(model, lambda m: step(m, x, dy))

    def assert_evaluates_near(self, model, size=1.0):
        x = self.batch(size)
        self.assert_near(model, lambda m: evaluate(m, x))


def assert_as_near(results, fresh, exact):
    """The results are about as near to the exact ones as a freshly converted model's are."""
    if isinstance(exact, torch.Tensor):
        results, fresh, exact = ({"y": y} for y in (results, fresh, exact))
    assert results.keys() == exact.keys()
    for key, expected in exact.items():
        assert (results[key] is None) == (expected is None), key
        if expected is not None:
            ours, theirs = error(results[key], expected), error(fresh[key], expected)
            # Over a vector's few elements, the error varies more from one rounding to another.
            slack = 1.3 if expected.ndim > 1 else 2
            assert ours <= slack * theirs + 0.02, f"{key} is {ours:.1%} off; a fresh model's, {theirs:.1%}"
            # Otherwise a fault that the fresh model shares would excuse itself.
            assert theirs < 0.5, f"a fresh model's {key} is {theirs:.1%} off"


def evaluate(model, x):
    with torch.no_grad():
        return model(x)


def matrices(model):
    """The weights of the linear layers, by the layers' names."""
    kinds = [(n, m) for n, m in model.named_modules() if not isinstance(m, nn.Embedding)]
    return {name: m.weight for name, m in kinds if hasattr(m, "weight") and m.weight.ndim == 2}


def scale_weights(model, factor):
    with torch.no_grad():
        for weight in matrices(model).values():
            weight.mul_(factor)


def recomputed(model, reentrant):
    return functools.partial(checkpoint, model, use_reentrant=reentrant)


def run_in_order(model, order, batches, call=None):
    """Runs passes such as "F0 F1 B0 B1" on `(x, dy)` pairs. The parameters' gradients add up."""
    model.zero_grad()
    xs, ys = [x.detach().requires_grad_() for x, _ in batches], {}
    for word in order.split():
        index = int(word[1:])
        if word[0] == "F":
            ys[index] = (model if call is None else call)(xs[index])
        else:
            ys[index].backward(batches[index][1])
    return {
        **{f"y{index}": y.detach() for index, y in ys.items()},
        **{f"dx{index}": xs[index].grad for index in ys},
        **{name: parameter.grad for name, parameter in model.named_parameters()},
    }


def in_thread(function, *arguments):
    with ThreadPoolExecutor(1) as thread:
        return thread.submit(function, *arguments).result()


class Interrupter:
    """Raises KeyboardInterrupt at the given step of the Python code of fuse8 and contextlib."""

    FILES = (f"{Path(f8.__file__).parent}{os.sep}", contextlib.__file__)

    def __init__(self, steps, opcodes):
        self.steps, self.opcodes, self.place = steps, opcodes, None

    def __call__(self, frame, event, argument):
        if not frame.f_code.co_filename.startswith(self.FILES):
            return None
        frame.f_trace_opcodes = self.opcodes
        self.steps -= 1
        if self.steps == -1:
            self.place = f"{frame.f_code.co_filename}:{frame.f_lineno}, {event} at {frame.f_lasti}"
            raise KeyboardInterrupt
        return self


def interrupt_everywhere(around, body, is_off, opcodes):
    """Interrupts `around(body)` at each step outside the body in turn, and asks `is_off()` after each."""

    def untraced():
        tracer = sys.gettrace()
        sys.settrace(None)
        body()
        sys.settrace(tracer)

    def interrupt(steps):
        interrupter = Interrupter(steps, opcodes)
        # Python 3.12 reports opcodes only if some frame has asked for them beforehand.
        sys._getframe().f_trace_opcodes = opcodes
        try:
            sys.settrace(interrupter)
            around(untraced)
        except KeyboardInterrupt:
            pass
        finally:
            sys.settrace(None)
        return interrupter.place

    def sweep():
        around(body)  # What only a first use does would shift the steps.
        steps = 0
        while (place := interrupt(steps)) is not None:
            assert is_off(), f"still on after an interrupt in {place}"
            steps += 1
        assert steps > 0 and is_off()

    # A thread of its own keeps a mode that stays on from the other tests.
    in_thread(sweep)
