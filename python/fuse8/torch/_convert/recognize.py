"""What a module computes, and which linear layers are better left in high precision."""

import inspect
from typing import Any

import torch
from torch import nn
from torch.nn.modules.lazy import LazyModuleMixin
from torch.nn.utils import parametrize
from torch.overrides import TorchFunctionMode

from fuse8.torch._convert.classes import Conv1D, LinearSubclass, derived
from fuse8.torch._convert.logits import Head
from fuse8.torch._experts.hugging_face import CheckpointExperts, RegisteredExperts, asks_registry
from fuse8.torch._experts.module import ExpertsModule
from fuse8.torch._frozen.selection import came_in_fp8
from fuse8.torch._nn.linear import FP8Module, Linear
from fuse8.torch._nn.norm import LayerNorm, RMSNorm
from fuse8.torch._nn.parts import origin

# Programs rely on these becoming `RMSNorm`. Any other norm keeps its class, and goes by what it computes.
RMS_NORMS = {f"{family}RMSNorm" for family in ("Llama", "Mistral", "Qwen2", "Qwen3", "Qwen2Moe", "Qwen3Moe")}
SWAPS: dict[type, type] = {nn.Linear: Linear, nn.LayerNorm: LayerNorm, nn.RMSNorm: RMSNorm}

_AFFINE = {
    "linear",
    "matmul",
    "__matmul__",
    "add",
    "__add__",
    "__radd__",
    "t",
    "transpose",
    "T",
    "mT",
    "dtype",
}
_HEADS = ("lm_head", "head", "score", "classifier", "qa_outputs")


class _OnlyAffine(TorchFunctionMode):
    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = (func.__self__ if func.__name__ == "__get__" else func).__name__
        if name not in _AFFINE:
            raise TypeError(name)
        return func(*args, **(kwargs or {}))


class _OnlyParameters:
    def __init__(self, weight: torch.Tensor, bias: torch.Tensor | None) -> None:
        self.weight, self.bias = weight, bias

    def __getattr__(self, name: str) -> Any:
        raise TypeError(name)  # `hasattr` would pass over an AttributeError.


def _is_linear(module: nn.Linear) -> bool:
    """Tries a subclass's code on a weight and a bias alone, so that it cannot depend on anything else."""
    kind = type(module)
    if parametrize.is_parametrized(module) or isinstance(module, LazyModuleMixin):
        return False  # PyTorch will change their classes itself.
    generator = torch.Generator().manual_seed(0)
    x, weight, bias = (
        torch.randn(shape, generator=generator, dtype=torch.float64, device="cpu")
        for shape in ((2, 3, 5), (4, 5), 4)
    )
    own = _OnlyParameters(weight, None if module.bias is None else bias)
    try:
        with _OnlyAffine():
            y = kind.forward(own, x)  # type: ignore[arg-type]
        torch.testing.assert_close(y, nn.functional.linear(x, weight, own.bias))
    except Exception:
        return False
    return kind.__call__ is nn.Module.__call__ and len(inspect.signature(kind.forward).parameters) == 2


def new_class(module: nn.Module) -> Any:
    """The class that computes the same on fuse8's kernels, if there is one."""
    kind = nn.Linear if isinstance(module, Head) else type(module)
    if isinstance(module, (FP8Module, ExpertsModule)):
        return kind
    if asks_registry(module):
        return derived(RegisteredExperts, kind)
    if kind in SWAPS:
        return SWAPS[kind]
    if came_in_fp8(module):
        return derived(LinearSubclass if isinstance(module, nn.Linear) else CheckpointExperts, kind)
    if isinstance(module, nn.Linear):
        return derived(LinearSubclass, kind) if _is_linear(module) else None
    # The class must be that library's too: a subclass's other members would be lost.
    name = origin(kind) if kind.__module__.startswith("transformers.") else ""
    return RMSNorm if name in RMS_NORMS else derived(Conv1D, kind) if name == "Conv1D" else None


def _linears(module: nn.Module) -> list[nn.Module]:
    return [part for part in module.modules() if isinstance(part, nn.Linear)]


def out_of_reach(model: nn.Module) -> dict[nn.Module, str]:
    """The layers that no filter is asked about, each with the reason."""
    found: dict[nn.Module, str] = {}
    for module in model.modules():
        if "base_layer" in module._modules:
            others = [child for name, child in module.named_children() if name != "base_layer"]
            found |= {part: "an adapter" for child in others for part in child.modules()}
        if isinstance(module, nn.MultiheadAttention):
            found[module.out_proj] = "its owner reads the weight and never calls it"
    return found


def heads(model: nn.Module) -> set[nn.Module]:
    embeddings = [module for module in model.modules() if isinstance(module, nn.Embedding)]
    adapters = out_of_reach(model)
    paths = {
        m: n.split(".")
        for n, m in model.named_modules()
        if n and isinstance(m, nn.Linear) and m not in adapters
    }
    found: set[nn.Module] = {m for m in paths if any(m.weight is e.weight for e in embeddings)}
    # A name counts outside the stack of blocks, whose paths have numbers.
    for linear, path in paths.items():
        outside = path[: next((k for k, part in enumerate(path) if part.isdigit()), None)]
        if any(
            part in _HEADS or part.endswith(("_head", "_classifier"))
            for part in outside
            if part != "multi_head"
        ):
            found.add(linear)
    for module in model.modules():
        owner: Any = module
        if (
            hasattr(type(module), "get_output_embeddings")
            and (head := owner.get_output_embeddings()) is not None
        ):
            found.update(head.modules())
        # What a model of transformers puts on top of its base model.
        if "base_model_prefix" in dir(type(module)) and (
            base := module._modules.get(owner.base_model_prefix)
        ):
            above = [(n, m) for n, m in module.named_modules() if m in paths and n.count(".") < 4]
            inside = set(base.modules())
            found.update(
                m for n, m in above if m not in inside and not any(map(str.isdigit, n.split(".")[:-1]))
            )
    if paths:
        last, path = list(paths.items())[-1]
        vocabularies = {embedding.num_embeddings for embedding in embeddings} - {last.in_features}
        leaf = [part for part in path if part != "base_layer"][-1:]
        if last.out_features in vocabularies or set(leaf) & {*_HEADS, "output"}:
            found.add(last)
    return found


def _parameters(module: nn.Module) -> list[nn.Parameter]:
    return [p for p in module.parameters(recurse=False) if not nn.parameter.is_lazy(p)]


def routers(model: nn.Module) -> set[nn.Module]:
    """Layers that choose among experts. FP8's error would send some tokens to others."""
    found: set[nn.Module] = set()
    for module in model.modules():
        children = dict(module.named_children())
        # Experts lie in a list, or are stacked in weights of three dimensions.
        counts = {len(p) for p in _parameters(module) if p.dim() == 3}
        for experts in (
            child for name, child in children.items() if "expert" in name.lower() and "shared" not in name
        ):
            counts |= {len(experts._modules), *(len(p) for p in _parameters(experts) if p.dim())}
        for name, child in children.items():
            is_gate = bool(counts) and (name in ("gate", "gating", "wg") or name.endswith("_gate"))
            has_one_for_each = isinstance(child, nn.Linear) and child.out_features in counts
            if "router" in name.lower() or is_gate or has_one_for_each:
                found.update(_linears(child))
                found.update([child] if any(p.dim() == 2 for p in _parameters(child)) else [])
    return found
