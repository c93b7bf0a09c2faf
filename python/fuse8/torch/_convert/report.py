"""`report`: what is in FP8, what is fused, and what was left and why."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn

from fuse8.torch._capture.block import Block, capture_of, obstacle, parts_of
from fuse8.torch._convert import recognize
from fuse8.torch._convert.language_models import WithoutLogits
from fuse8.torch._convert.losses import has_our_loss
from fuse8.torch._experts.module import ExpertsModule
from fuse8.torch._frozen.storage import is_stored
from fuse8.torch._nn.fused import LayerNormLinear, LayerNormMLP
from fuse8.torch._nn.linear import FP8Module, can_join
from fuse8.torch._nn.norm import NormModule, norm_step


@dataclass(frozen=True)
class Report:
    """What `report` returns. `str` gives its table.

    Attributes:
        fp8_share: The FP8 part of the matrix weights, from 0 to 1, with experts but no embeddings or heads.
    """

    fp8_share: float
    _table: str = field(repr=False)

    def __str__(self) -> str:
        return self._table


def check_model(operation: str, model: object) -> None:
    if not isinstance(model, nn.Module):
        raise TypeError(f"{operation}: model is a {type(model).__name__}, but it must be a torch.nn.Module")


def _matrices(module: nn.Module) -> Iterator[Tensor]:
    for name, weight in module.named_parameters(recurse=False):
        is_matrix = not nn.parameter.is_lazy(weight) and sum(extent > 1 for extent in weight.shape) > 1
        if is_matrix and not name.endswith(("bias", "scale_inv")) and not re.search("embed|token", name):
            yield weight


def _apart(model: nn.Module) -> dict[nn.Module, str]:
    embeddings = {
        module: "an embedding"
        for name, module in model.named_modules()
        if isinstance(module, (nn.Embedding, nn.EmbeddingBag))
        or ("embed" in name and not isinstance(module, (nn.Linear, FP8Module)))
    }
    return embeddings | dict.fromkeys(recognize.heads(model), "an output head")


def _is_fp8(module: nn.Module) -> bool:
    if isinstance(module, ExpertsModule):
        return module._runs_in_fp8(next(module.parameters()))
    return isinstance(module, FP8Module)


def _describe(experts: ExpertsModule, is_adapted: bool) -> tuple[str, str]:
    if experts.recipe is None:
        return "high precision", "it was reverted"
    if not _is_fp8(experts):
        need = (
            "another recipe"
            if experts.recipe.name == "mxfp8"
            else "compute capability 9.0 and a build with CUTLASS"
        )
        return "high precision", f"PyTorch's grouped GEMMs and fuse8's gathers, since FP8 ones need {need}"
    runs, gate = f"FP8 {experts._fp8.recipe.name}" + ", stored" * is_stored(experts), experts._known_gate()
    if is_adapted and is_stored(experts):
        return runs, "grouped GEMMs; PyTorch runs the gate and the adapters"
    return runs, f"grouped GEMMs, with {gate[0] + ' fused' if gate else 'its own gate'} between them"


def fp8_share(model: nn.Module, chosen: set[nn.Module] | None = None) -> float | None:
    """Of the `chosen` layers, by default those that run in FP8. None if the model has no such weights."""
    apart = _apart(model)
    layers = filter(_is_fp8, model.modules()) if chosen is None else chosen
    # A parametrization holds its layer's weight.
    in_fp8 = {part for module in layers for part in module.modules()}
    weights = {
        id(w): (w.numel(), m in in_fp8) for m in model.modules() if m not in apart for w in _matrices(m)
    }
    total = sum(size for size, _ in weights.values())
    return sum(size for size, is_fp8 in weights.values() if is_fp8) / total if total else None


def _fusions(
    module: Any, found: dict[nn.Module, str], prefix: str = ""
) -> Iterator[tuple[str, str, str, int]]:
    """Notes in `found` what each part joins, and gives a row for each outermost block that has run."""
    is_ours = isinstance(module, (LayerNormLinear, LayerNormMLP))
    norm, *layers = list(module.children()) or [None]
    if is_ours and norm_step(norm) is not None and can_join(*layers):
        found |= dict.fromkeys(module.children(), "fused")
    elif is_ours or isinstance(module, Block):
        parts = parts_of(module)
        capture, why = capture_of(module, parts), obstacle(parts)
        refusals = list(capture.refusals.get(module, {}).values()) if capture else []
        if not why and refusals:
            why = "it cannot be captured: " + refusals[-1]
        elif not why and capture and not capture.has_run.get(module, True):
            why = "it is given a cache that is in use or of a special kind; try use_cache=False"
        if not why and (capture is None or capture.left is None):
            found |= dict.fromkeys([module, *parts], "fused at its block's first call")
            return
        if not why:
            for name, part in module.named_modules():
                if name in capture.chains and (len(capture.chains[name]) > 1 or isinstance(part, Block)):
                    found[part] = "fused: " + ", ".join(capture.chains[name])
            if parts:
                yield prefix, "captured", "PyTorch runs " + (", ".join(capture.left) or "nothing"), 0
            return
        found |= dict.fromkeys([module, *parts], f"not fused: {why}")
        yield prefix, "its own code", why, 0
    for name, child in module.named_children():
        yield from _fusions(child, found, f"{prefix}.{name}".lstrip("."))


def _rows(model: nn.Module) -> Iterator[tuple[str, str, str, int]]:
    fusions: dict[nn.Module, str] = {}
    yield from _fusions(model, fusions)
    reasons = (
        dict.fromkeys(recognize.routers(model), "a router") | _apart(model) | recognize.out_of_reach(model)
    )
    for name, module in model.named_modules():
        size = sum(weight.numel() for weight in _matrices(module))
        if has_our_loss(module):
            in_chunks = "with the head, in chunks, if the model's code only scales or caps the logits"
            note = in_chunks if isinstance(module, WithoutLogits) else "on the logits"
            yield f"{name}.loss_function".lstrip("."), "fuse8 loss", note, 0
        if (
            isinstance(module, Block)
            and not module._modules
            and "norm" in fusions.get(module, "").split(":")[-1]
        ):
            yield name, "fuse8 norm", fusions[module], 0
        elif isinstance(module, Block) and not module._modules and "first call" in fusions.get(module, ""):
            yield name, "not run yet", "if it is a norm, it is " + fusions[module], 0
        elif isinstance(module, ExpertsModule):
            yield name, *_describe(module, name.endswith("base_layer")), size
        elif isinstance(module, (FP8Module, NormModule)):
            runs = f"FP8 {module.recipe.name}" if isinstance(module, FP8Module) else "fuse8 norm"
            runs += ", stored" * is_stored(module)
            yield name, runs, fusions.get(module, "on its own"), size
        elif module in reasons and size:
            fusion = f", {fusions[module]}" if fusions.get(module, "").startswith("fused:") else ""
            yield name, "left", reasons[module] + fusion, size
        elif recognize.new_class(module) is not None:
            yield name, "left", "the filter skipped it, or convert has not seen it", size
        elif size or ("Norm" in type(module).__name__ and not module._modules):
            yield name, "left", f"{type(module).__name__} is no linear layer or norm that fuse8 knows", size


def report(model: nn.Module, *, quiet: bool = False) -> Report:
    """Prints what runs in FP8, what is fused, and what was left and why. `quiet` only returns the table."""
    check_model("report", model)
    counts: Counter[tuple[str, ...]] = Counter()
    sizes: Counter[tuple[str, ...]] = Counter()
    for name, runs, note, size in _rows(model):
        key = re.sub(r"(?<![^.])\d+(?![^.])", "*", name) or "(the model)", runs, note
        counts[key] += 1
        sizes[key] += size
    rows: list[tuple[str, ...]] = [("Module", "Count", "Weights", "Runs as", "Note")]
    rows += [
        (key[0], str(count), f"{sizes[key]:,}" if sizes[key] else "", *key[1:])
        for key, count in counts.items()
    ]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ["  ".join(map(format, row, map("{}{}".format, "<>><<", widths))).rstrip() for row in rows]
    share = fp8_share(model) or 0.0
    lines.append(f"{share:.1%} of the matrix weights are in FP8, embeddings and heads apart.")
    result = Report(share, "\n".join(lines))
    if not quiet:
        print(result)
    return result
