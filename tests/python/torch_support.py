"""What the tests share, apart from the references."""

import json
import os
from unittest import mock

import pytest
import torch

import fuse8.torch as f8
from fuse8.torch._chain.plan import Plan

E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
RECIPES = {
    "speculative": f8.SpeculativeScaling,
    "current": f8.CurrentScaling,
    "delayed": f8.DelayedScaling,
    "block": f8.BlockScaling,
    "mxfp8": f8.MXFP8Scaling,
}

needs_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def usable(name, device):
    """The recipe, emulated only where this GPU or this PyTorch has no GEMM for it."""
    if device == "cpu":
        return RECIPES[name]()
    capability = torch.cuda.get_device_capability()
    native = {
        "block": capability == (9, 0) and torch.version.cuda not in ("12.6", "12.8"),
        "mxfp8": capability >= (10, 0),
    }.get(name, capability >= (8, 9))
    return RECIPES[name](emulate=not native)


def grouped(name, device):
    """Likewise for experts."""
    return RECIPES[name](emulate=device == "cuda" and torch.cuda.get_device_capability() != (9, 0))


def name_of(recipe):
    return next(name for name, kind in RECIPES.items() if isinstance(recipe, kind))


def compiled(model, device, **options):
    """Inductor needs a C++ compiler and much time on the CPU, so there it runs only on request."""
    inductor = device == "cuda" or os.environ.get("FUSE8_TEST_INDUCTOR") == "1"
    if inductor and "mode" not in options:
        options["options"] = {"epilogue_fusion": True}  # With no option, a fused block would skip it.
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


def tiny(family, device="cpu", width=32, **options):
    import transformers

    options |= {"vocab_size": 60, "bos_token_id": 0, "eos_token_id": None, "tie_word_embeddings": True}
    if family == "GPT2":
        dropouts = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
        config = transformers.GPT2Config(
            n_embd=width, n_layer=2, n_head=2, n_positions=32, **dropouts, **options
        )
    else:
        sizes = {"hidden_size": width, "intermediate_size": 3 * width, "head_dim": width // 2}
        counts = {"num_hidden_layers": 2, "num_attention_heads": 2, "num_key_value_heads": 1}
        config = getattr(transformers, f"{family}Config")(**sizes, **counts, **options)
    # Eager attention gives the same bits on every run.
    model = transformers.AutoModelForCausalLM.from_config(config, attn_implementation="eager")
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            if name.endswith("bias"):
                parameter.normal_(std=0.02)
    return randomize_norms(model).to(device).train()


def tokens_on(device):
    return torch.randint(60, (2, 12), generator=torch.Generator().manual_seed(1)).to(device)


def chains(function):
    """Calls it, and returns the steps of each native forward call that it made, as in "norm linear*3"."""
    calls, forward = [], Plan.forward

    def logged(plan, *arguments):
        steps = json.loads(plan.text)[2]
        counts = [len(fields[0]) if kind == "linear" else 1 for kind, *fields in steps]
        calls.append(" ".join(s[0] + f"*{n}" * (n > 1) for s, n in zip(steps, counts, strict=True)))
        return forward(plan, *arguments)

    with mock.patch.object(Plan, "forward", logged):
        function()
    return calls


def fill_allocations(monkeypatch, byte):
    """What the extension allocates then starts with this in every byte."""
    for device in ("cpu", "cuda"):
        name = f"_empty_strided_{device}"

        def filled(*arguments, allocate=getattr(torch._C._dynamo.guards, name)):  # noqa: B008
            tensor = allocate(*arguments)
            tensor.view(-1).view(torch.uint8).fill_(byte)
            return tensor

        monkeypatch.setattr(torch._C._dynamo.guards, name, filled)
