"""What the tests share, apart from the references."""

import os
from typing import NamedTuple

import pytest
import torch

import fuse8.torch as f8
from fuse8 import _core
from fuse8.torch import _stage

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
RECIPES = {
    "current": f8.CurrentScaling,
    "delayed": f8.DelayedScaling,
    "block": f8.BlockScaling,
    "mxfp8": f8.MXFP8Scaling,
}

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def usable(name, device):
    """The recipe, emulated only where this GPU or this PyTorch has no product for it."""
    if device == "cpu":
        return RECIPES[name]()
    capability = torch.cuda.get_device_capability()
    native = {
        "block": capability[0] == 9
        and hasattr(torch.nn.functional, "scaled_mm")
        and torch.version.cuda not in ("12.6", "12.8"),
        "mxfp8": capability >= (10, 0),
    }.get(name, capability >= (8, 9))
    return RECIPES[name](emulate=not native)


def name_of(recipe):
    return next(name for name, kind in RECIPES.items() if isinstance(recipe, kind))


def compiled(model, device, **options):
    """Inductor needs a C++ compiler and much time on the CPU, so there it runs only on request."""
    inductor = device == "cuda" or os.environ.get("FUSE8_TEST_INDUCTOR") == "1"
    return torch.compile(model, fullgraph=True, backend="inductor" if inductor else "aot_eager", **options)


def error(actual, expected):
    """Relative, in the Frobenius norm."""
    assert actual.shape == expected.shape
    actual, expected = (t.detach().cpu().double() for t in (actual, expected))
    return float((actual - expected).norm() / expected.norm().clamp(min=1e-300))


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, check_device=False)


def raw(x):
    return x.view(torch.uint8).cpu()


def randomize_norms(model):
    """Gamma 1 and beta 0 would hide mistakes."""
    with torch.no_grad():
        for module in model.modules():
            if (
                isinstance(module, (torch.nn.LayerNorm, torch.nn.RMSNorm))
                or "RMSNorm" in type(module).__name__
            ):
                for parameter in module.parameters():
                    parameter.add_(0.3 * torch.randn_like(parameter))
    return model


def step(model, x, dy=None, call=None):
    """One forward and backward pass. Returns the output and every gradient, by name."""
    model.zero_grad()
    x = x.detach().requires_grad_()
    y = (model if call is None else call)(x)
    y.backward(y.detach().sin() if dy is None else dy)
    return {"y": y.detach(), "dx": x.grad, **{name: p.grad for name, p in model.named_parameters()}}


def train(model, batches, call=None):
    """Plain SGD. Returns what each step gave, and a copy of the last state_dict."""
    results = []
    for x in batches:
        results.append(step(model, x, call=call))
        with torch.no_grad():
            for parameter in model.parameters():
                if parameter.grad is not None:
                    parameter -= 0.01 * parameter.grad
    return results, {key: value.clone() for key, value in model.state_dict().items()}


def growing_batches(count, width, device):
    """Each has a larger amax than the last, so that delayed scales keep changing."""
    return [(1 + k) * torch.randn(20, width, device=device) for k in range(count)]


def two_blocks(recipe, device, width=32):
    layers = (f8.LayerNormMLP(width, 48, "swiglu", recipe), f8.Linear(width, width, recipe=recipe))
    return randomize_norms(torch.nn.Sequential(*layers)).to(device)


class Call(NamedTuple):
    name: str
    fp8: bool = False
    rowwise: bool = False
    columnwise: bool = False


class KernelLog:
    """Records the calls that reach the extension, and the products. `quantize` goes by its source."""

    SOURCES = ("cast", "activation", "activation_grad", "gated", "gated_grad", "normalized")

    def __init__(self, monkeypatch):
        self.calls = []
        for owner, name, describe in (
            (_core, "quantize", lambda a: self._with_output(self.SOURCES[a[0][0]], a[1])),
            (_core, "quantize_many", lambda a: self._with_output("cast_many", a[1][0])),
            (_core, "norm_forward", lambda a: self._with_output("norm", a[3])),
            (_core, "norm_backward", lambda a: Call("norm_grad")),
            (_core, "update_delayed_scales", lambda a: Call("update")),
            (_stage, "product", lambda a: Call("product")),
        ):
            monkeypatch.setattr(owner, name, self._logged(getattr(owner, name), describe))

    def _logged(self, function, describe):
        def logged(*arguments):
            self.calls.append(describe(arguments))
            return function(*arguments)

        return logged

    @staticmethod
    def _with_output(name, output):
        rowwise, columnwise = output[:2]
        data = rowwise or columnwise
        return Call(name, data is not None and data[1] in (3, 4), rowwise is not None, columnwise is not None)

    def take(self):
        calls, self.calls = self.calls, []
        return calls

    def take_counts(self):
        """A norm with high-precision output counts as "wide_norm"."""
        names = ["wide_norm" if call.name == "norm" and not call.fp8 else call.name for call in self.take()]
        return {name: names.count(name) for name in names}
