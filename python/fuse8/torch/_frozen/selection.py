"""Which layers keep their weights in FP8."""

import dis
import functools
import inspect
import itertools
from collections import Counter
from collections.abc import Callable, Iterable
from typing import Any

from torch import nn

from fuse8.torch._frozen.owners import reads_weight
from fuse8.torch._frozen.storage import WEIGHTS, blocks_of, is_restorable, scales_of, weights_of
from fuse8.torch._library import BLOCK, E4M3, HIGH_PRECISION
from fuse8.torch._nn.parts import is_distributed, origin


def came_in_fp8(module: Any) -> bool:
    """Whether transformers built it from an FP8 checkpoint with 128 x 128 blocks."""
    pairs = [(weight, scales_of(module, name)) for name, weight in weights_of(module).items()]
    if not pairs or any(scales is None for _, scales in pairs):
        return False
    return (
        origin(getattr(module, "_original", None) or type(module)) in ("FP8Linear", "FP8Experts")
        and tuple(module.block_size or ()) == (BLOCK, BLOCK)
        and all(weight.dtype == E4M3 and list(scales.shape) == blocks_of(weight) for weight, scales in pairs)
    )


def _find_parts_read(kind: type) -> frozenset[tuple[str, str]]:
    """Each `part.weight` that the class has in its code, as Mamba's and T5's have, and each such stack."""
    bases = [base for base in kind.__mro__ if not base.__module__.startswith(("fuse8.", "torch."))]
    members = [member for base in bases for member in vars(base).items()]
    methods = [
        inspect.unwrap(value) for name, value in members if inspect.isfunction(value) and "init" not in name
    ]
    return frozenset(
        (first.argval, second.argval)
        for method in filter(inspect.isfunction, methods)
        for first, second in itertools.pairwise(dis.get_instructions(method))
        if first.opname == second.opname == "LOAD_ATTR" and second.argval in WEIGHTS
    )


_parts_read_by: Callable[[type], frozenset[tuple[str, str]]] = functools.cache(_find_parts_read)


def _read_directly(model: nn.Module) -> set[nn.Module]:
    found: set[nn.Module] = set()
    for module in model.modules():
        # PEFT's `modules_to_save` needs the original's keys to be those of its copies.
        names = {"original_module", *["base_layer"] * reads_weight(module)}
        read = frozenset() if "base_layer" in module._modules else _parts_read_by(type(module))
        names |= {name for name, weight in read if weight == "weight"}
        for path, part in module.named_modules():
            name = path.rpartition(".")[2]
            if name in names or any((name, weight) in read for weight in weights_of(part)):
                found.update(part.modules())
    return found


def to_store(model: nn.Module, layers: Iterable[nn.Module]) -> set[nn.Module]:
    """Those whose weights are frozen, and that nothing else is known to read."""
    owners = Counter(id(weight) for module in model.modules() for weight in module._parameters.values())
    read = _read_directly(model)
    names = {module: name or "the model" for name, module in model.named_modules()}
    chosen = set()
    for layer in layers:
        weights = weights_of(layer)
        is_free = all(not weight.requires_grad and owners[id(weight)] == 1 for weight in weights.values())
        # A parametrization takes a weight out of the table.
        if len(weights) != (1 if "weight" in weights else 2) or not is_free or layer in read:
            continue
        if is_distributed(*weights.values()):
            if "weight" not in weights:  # Experts alone are sharded under expert parallelism.
                continue
            raise ValueError(
                f"convert: store_frozen is True and {names[layer]} is sharded, but it must not be yet"
            )
        is_plain = all(weight.dtype in HIGH_PRECISION and weight.numel() for weight in weights.values())
        for name, weight in weights.items():
            if is_plain and not weight.is_meta and not weight.isfinite().all():
                raise ValueError(
                    f"convert: {names[layer]}.{name} has Inf or NaN, but store_frozen needs finite weights"
                )
        if is_plain or is_restorable(layer):
            chosen.add(layer)
    return chosen
