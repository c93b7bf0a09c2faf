"""Writes this folder's fixtures. Run it only against the release that the folder is for, commit 5001f8f.

`write.py layers` is for PyTorch 2.8, whose files every supported version opens. `write.py transformers` is
for each version of transformers, whose pickles are tied to it. The tests build their models from here too.
"""

import dataclasses
import inspect
import io
import json
import sys
import tarfile
from pathlib import Path

import torch
import transformers
from torch import nn

import fuse8.torch as f8

FOLDER = Path(__file__).parent
E4M3, E5M2 = torch.float8_e4m3fn, torch.float8_e5m2
NAMES = ("current", "delayed", "block", "mxfp8")
RECIPES = {
    "current": f8.CurrentScaling(),
    "delayed": f8.DelayedScaling(),
    "block": f8.BlockScaling(),
    "mxfp8": f8.MXFP8Scaling(),
    "current_options": f8.CurrentScaling(grad_dtype=E4M3, power_of_two=True, fast_accumulation=False),
    "delayed_options": f8.DelayedScaling(history_length=4, amax="most_recent", margin=1, grad_dtype=E4M3),
    "block_options": f8.BlockScaling(power_of_two=False, emulate=True),
    "mxfp8_options": f8.MXFP8Scaling(emulate=True),
}
# Each with its input's width and its recipes. The linear layer spans two blocks of 128.
LAYERS = {
    "layer_norm": (lambda _: f8.LayerNorm(24, eps=1e-2), 24, ["none"]),
    "rms_norm": (lambda _: f8.RMSNorm(24), 24, ["none"]),
    "linear": (lambda r: f8.Linear(136, 6, recipe=r), 136, NAMES),
    "norm_linear": (lambda r: f8.LayerNormLinear(24, 20, recipe=r, eps=1e-2), 24, NAMES),
    "mlp": (lambda r: f8.LayerNormMLP(16, 24, "gelu", r), 16, NAMES),
    "gated_mlp": (lambda r: f8.LayerNormMLP(16, 12, "swiglu", r, norm="rms", bias=False), 16, RECIPES),
    "sequential": (lambda r: f8.convert(sequential(), r), 16, RECIPES),
}
FAMILIES = ("llama", "gpt2")


def sequential():
    return nn.Sequential(nn.LayerNorm(16), nn.Linear(16, 24), nn.GELU(), nn.RMSNorm(24), nn.Linear(24, 8))


def unconverted(family):
    shared = {"vocab_size": 12, "num_hidden_layers": 1, "num_attention_heads": 2, "hidden_size": 16}
    shared |= {"bos_token_id": 0, "eos_token_id": 0, "tie_word_embeddings": True, "initializer_range": 0.2}
    if family == "llama":
        config = transformers.LlamaConfig(intermediate_size=24, num_key_value_heads=1, **shared)
        return transformers.LlamaForCausalLM(config)
    dropouts = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), 0.0)
    config = transformers.GPT2Config(n_inner=24, n_positions=8, **dropouts, **shared)
    return transformers.GPT2LMHeadModel(config)


def build(kind, recipe):
    recipe = recipe if recipe in NAMES else RECIPES.get(recipe)
    return f8.convert(unconverted(kind), recipe) if kind in FAMILIES else LAYERS[kind][0](recipe)


def forward(model, x):
    return model(inputs_embeds=x).logits if hasattr(model, "config") else model(x)


def backward(model, x, dy):
    model.zero_grad()
    x = x.detach().requires_grad_()
    y = forward(model, x)
    y.backward(dy)
    return {"y": y.detach(), "dx": x.grad, **{name: p.grad for name, p in model.named_parameters()}}


def saved(value):
    torch.save(value, file := io.BytesIO())
    return file.getvalue()


def scales_fit(before, after):
    """Whether no delayed cast clipped or wasted 2^3 of its range. Later releases may repeat such a cast."""
    for old, new in zip(before.modules(), after.modules(), strict=True):
        if hasattr(old, "fp8_scale") and old.fp8_amax_history.any():
            largest = torch.tensor([torch.finfo(t).max for t in (E4M3, E4M3, old.recipe.grad_dtype)])
            used = new.fp8_amax_history[-1] * old.fp8_scale / largest
            if not ((used > 1 / 8) & (used < 0.98)).all():
                return False
    return True


def case(kind, recipe, width):
    torch.manual_seed(0)
    model, shape = build(kind, recipe), (2, 8, width)
    with torch.no_grad():
        output = forward(model, torch.randn(shape))
        for parameter in model.parameters():
            parameter += 0.1 * torch.randn_like(parameter)  # Gamma 1 and beta 0 would hide mistakes.
    for _ in range(2):
        backward(model, torch.randn(shape), torch.randn_like(output))
        with torch.no_grad():
            for p in model.parameters():
                # The decay keeps the weights from clipping. Rounded, they take half the space in the archive.
                p.copy_((0.9 * p - 1e-3 * p.grad).bfloat16())
    files = {"model": saved(model), "state": saved(model.state_dict())}
    for _ in range(1000):
        x, dy = (0.8 * torch.randn(size).bfloat16().float() for size in (shape, output.shape))
        twin = torch.load(io.BytesIO(files["model"]), weights_only=False)
        backward(twin, x, dy)
        if scales_fit(model, twin):
            results = backward(model, x, dy)
            files["next"] = saved({"x": x, "dy": dy, "results": results, "state": model.state_dict()})
            return {f"{kind}-{recipe}/{name}.pt": data for name, data in files.items()}
    raise RuntimeError(f"no input suits the scales of {kind} under {recipe}")


def values():
    torch.manual_seed(0)
    x, weight = torch.randn(32, 32).bfloat16(), torch.randn(32).bfloat16()
    casts = {
        "current": f8.Cast(dtype=E5M2, columnwise=True, power_of_two=True, amax_epsilon=1e-3),
        "delayed": f8.Cast("delayed", scale=torch.tensor([48.0])),
        "block": f8.Cast("block", rowwise=False, columnwise=True),
        "block2d": f8.Cast("block2d"),
        "mxfp8": f8.Cast("mxfp8", columnwise=True, swizzled=True),
        "mxfp8_2d": f8.Cast("mxfp8_2d"),
    }
    quantized = {name: f8.quantize(x, cast) for name, cast in casts.items()}
    norms = {
        "layer": f8.norm_forward(x, weight, weight, residual=x),
        "rms": f8.norm_forward(x, weight, None, norm="rms", cast="current"),
    }
    objects = {"recipes": RECIPES, "casts": casts, "quantized": quantized, "norms": norms}
    fields = {group: {k: dataclasses.asdict(v) for k, v in each.items()} for group, each in objects.items()}
    dequantized = {name: f8.dequantize(q, torch.float32) for name, q in quantized.items()}
    files = objects | {"expected": {"x": x, "dequantized": dequantized, **fields}}
    return {f"values/{name}.pt": saved(value) for name, value in files.items()}


def parameters(function):
    return [
        {"name": p.name, "kind": p.kind.name} | ({} if p.default is p.empty else {"default": repr(p.default)})
        for p in inspect.signature(function).parameters.values()
    ]


def describe(thing):
    entry = {"parameters": parameters(thing)}
    if dataclasses.is_dataclass(thing):
        entry["fields"] = [field.name for field in dataclasses.fields(thing)]
    if inspect.isclass(thing):
        ours = [base for base in thing.__mro__ if base.__module__.startswith("fuse8.")]
        members = {n: getattr(thing, n) for base in ours for n in vars(base) if not n.startswith("_")}
        entry["torch_bases"] = [b.__name__ for b in thing.__mro__ if b.__module__.startswith("torch.nn.")]
        entry["methods"] = {name: parameters(m) for name, m in members.items() if inspect.isfunction(m)}
        entry["properties"] = [name for name, m in members.items() if isinstance(m, property)]
    return entry


def write(name, parts):
    # Unlike a zip archive, this compresses across files, and most of each model repeats in the next.
    with tarfile.open(FOLDER / f"{name}.tar.xz", "w:xz") as archive:
        for path, data in (item for part in parts for item in part.items()):
            member = tarfile.TarInfo(path)
            member.size = len(data)
            archive.addfile(member, io.BytesIO(data))


if __name__ == "__main__":
    if sys.argv[1:] == ["layers"]:
        cases = [case(kind, r, width) for kind, (_, width, recipes) in LAYERS.items() for r in recipes]
        write("layers", [*cases, values()])
        api = {name: describe(getattr(f8, name)) for name in f8.__all__}
        (FOLDER / "api.json").write_text(json.dumps(api, indent=1) + "\n")
    elif sys.argv[1:] == ["transformers"]:
        cases = [case(family, recipe, 16) for family in FAMILIES for recipe in NAMES]
        twins = {f"{family}-unconverted/model.pt": saved(unconverted(family)) for family in FAMILIES}
        write("transformers-" + ".".join(transformers.__version__.split(".")[:2]), [*cases, twins])
    else:
        sys.exit(__doc__)
