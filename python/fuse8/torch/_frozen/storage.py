"""A weight as E4M3 codes under its own key, with an inverse scale for each 128 x 128 block beside it.

In a stack, each expert has blocks of its own.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fuse8.torch._distributed.all_gather import GatheredModule, Shard
from fuse8.torch._functional.functions import dequantize, quantize
from fuse8.torch._library import BLOCK, E4M3, HIGH_PRECISION
from fuse8.torch._nn.parts import is_distributed
from fuse8.torch._tensor import Cast, Quantized

SUFFIX = "_scale_inv"
SCALES = "weight" + SUFFIX
STACKS = ("gate_up_proj", "up_proj", "down_proj")
WEIGHTS = ("weight", *STACKS)
DEQUANTIZE = "load the model with FineGrainedFP8Config(dequantize=True)"


def blocks_of(weight: Tensor) -> list[int]:
    return [*weight.shape[:-2], *(-(-extent // BLOCK) for extent in weight.shape[-2:])]


def encode(weight: Tensor, power_of_two: bool = False) -> tuple[Tensor, Tensor]:
    """The codes and the scales. The weight must be finite, since the cast saturates."""
    if weight.is_meta:
        return torch.empty_like(weight, dtype=E4M3), weight.new_empty(blocks_of(weight), dtype=torch.float32)
    if weight.dim() == 3:
        codes, scales = zip(*(encode(matrix, power_of_two) for matrix in weight), strict=True)
        return torch.stack([own.view(torch.uint8) for own in codes]).view(E4M3), torch.stack(scales)
    stored: Any = quantize(weight, Cast("block2d", power_of_two=power_of_two))
    return stored.rowwise, stored.rowwise_scale_inv[:, : blocks_of(weight)[1]].contiguous()


def decode(codes: Tensor, scales: Tensor, dtype: torch.dtype) -> Tensor:
    if codes.is_meta:
        return torch.empty_like(codes, dtype=dtype)
    if codes.dim() == 3:
        return torch.stack([decode(*own, dtype) for own in zip(codes, scales, strict=True)])
    padded = nn.functional.pad(scales.float(), (0, -scales.shape[1] % 4))
    return dequantize(Quantized(scaling="block2d", rowwise=codes.to(E4M3), rowwise_scale_inv=padded), dtype)


def whole(tensor: Any) -> Tensor:
    """Every rank must call this for a DTensor. gloo gathers FP8 only as another type."""
    if not is_distributed(tensor):
        return tensor.detach()  # type: ignore[no-any-return]
    return tensor.detach().float().full_tensor().to(tensor.dtype)  # type: ignore[no-any-return]


def _placed_like(tensor: Tensor, own: Any) -> Tensor:
    if not is_distributed(own):
        return tensor
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(tensor, own.device_mesh, own.placements, src_data_rank=None)


def _are_codes(weight: Tensor) -> bool:
    """A scale brings each block's amax to 224 or more, where no trained weight lies."""
    values = weight.float()
    return bool(values.abs().max() >= 224) and torch.equal(values.to(E4M3).float(), values)


def scales_of(module: nn.Module, name: str) -> Any:
    return module._parameters.get(name + SUFFIX)


def weights_of(module: nn.Module) -> dict[str, nn.Parameter]:
    """Those of its own parameters that have a name under which fuse8 stores one."""
    return {name: weight for name in WEIGHTS if (weight := module._parameters.get(name)) is not None}


def is_stored(module: Any) -> bool:
    return isinstance(module, StorableModule) and any(
        scales_of(module, name) is not None for name in weights_of(module)
    )


def is_restorable(module: Any) -> bool:
    """False for one that came in FP8."""
    return is_stored(module) and module._plain_dtype is not None


def check_frozen(operation: str, layer: "StorableModule", name: str) -> None:
    weight = layer._parameters.get(name)
    if weight is not None and not weight.requires_grad:
        return
    fault = "is parametrized" if weight is None else "requires a gradient"
    remedy = "convert again without store_frozen" if layer._plain_dtype else DEQUANTIZE
    raise ValueError(f"{operation}: {name} {fault}, but one that is stored in FP8 must stay frozen; {remedy}")


class StorableModule(GatheredModule):
    """A layer whose weights may be stored so, all or none. Casts of the model and loads keep them right."""

    _plain_dtype: torch.dtype | None = None  # What the weights had, if fuse8 stored them.
    _weight_names = tuple(name + end for name in WEIGHTS for end in ("", SUFFIX))

    def _shard_class(self, ranks: int) -> type[Shard] | None:
        return Shard if is_stored(self) else super()._shard_class(ranks)

    def _store(self, name: str, codes: Tensor, scales: Tensor) -> None:
        weight = getattr(self, name)
        self._plain_dtype, weight.grad, weight.data = weight.dtype, None, codes
        # Loaders patch `register_parameter` to put what it gets on the meta device.
        self._parameters[name + SUFFIX] = nn.Parameter(scales, requires_grad=False)

    def _encode(self, weight: Tensor) -> tuple[Tensor, Tensor]:
        return encode(weight, getattr(self._fp8.recipe, "power_of_two", True))

    def _restore(self) -> None:
        weights = weights_of(self)
        if is_distributed(*weights.values()):
            raise ValueError(
                "store_frozen: a weight is needed in high precision, as for merging an adapter, but it is "
                "sharded; do that on a model that is not"
            )
        for name, weight in weights.items():
            weight.data = decode(weight, scales_of(self, name), self._plain_dtype or torch.float32)
            # The key stays, since PEFT may be going through the parameters.
            self._parameters[name + SUFFIX] = None
        vars(self).pop("_plain_dtype", None)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        if not is_stored(self):
            return super()._apply(fn, recurse)
        fixed = [own for name, weight in weights_of(self).items() for own in (weight, scales_of(self, name))]

        def outcome(dtype: torch.dtype) -> Tensor:
            return fn(torch.empty(0, dtype=dtype, device=fixed[0].device))

        def keeping_dtypes(tensor: Tensor) -> Tensor:
            if any(tensor is own for own in fixed) and (probe := outcome(tensor.dtype)).dtype != tensor.dtype:
                return tensor.to(probe.device)
            return fn(tensor)

        if self._plain_dtype is not None and (dtype := outcome(self._plain_dtype).dtype) in HIGH_PRECISION:
            self._plain_dtype = dtype
        return super()._apply(keeping_dtypes, recurse)

    def _entries_for(self, name: str, weight: Tensor, scales: Any) -> dict[str, Tensor | None]:
        """What a checkpoint of either kind must become for this layer. It raises if it cannot tell."""
        own = getattr(self, name)
        if not is_stored(self):
            if scales is not None and list(scales.shape) == blocks_of(weight):
                values = decode(whole(weight), whole(scales), own.dtype)
                return {name: _placed_like(values, own), name + SUFFIX: None}
            if weight.dtype == E4M3 and not weight.is_meta and _are_codes(whole(weight)):
                raise ValueError(f"is FP8 codes, but they need their {name}{SUFFIX} in the same state_dict")
            return {}
        values = whole(weight)
        # A loader may put new values beside the layer's own scales, or cast them into its codes.
        if weight.dtype == E4M3 or (scales is not None and not values.is_meta and _are_codes(values)):
            if is_restorable(self) and not values.is_meta and values.float().any() and not _are_codes(values):
                raise ValueError(
                    "was cast to FP8 without a scale, but a stored weight needs one; load a plain checkpoint "
                    "with load_state_dict, or before convert"
                )
            return {}
        if not values.is_meta and not values.isfinite().all():
            raise ValueError("has Inf or NaN, but a weight that is stored in FP8 must be finite")
        codes, scales = self._encode(values if values.dtype in HIGH_PRECISION else values.float())
        return {name: _placed_like(codes, own), name + SUFFIX: _placed_like(scales, scales_of(self, name))}

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        for name, own in weights_of(self).items():
            weight = state_dict.get(prefix + name)
            if not isinstance(weight, Tensor) or weight.shape != own.shape or not own.numel():
                continue
            try:
                entries = self._entries_for(name, weight, state_dict.get(prefix + name + SUFFIX))
            except ValueError as error:
                rest[-1].append(f"{prefix}{name} {error}")
                return
            for key, value in entries.items():
                state_dict.pop(prefix + key, None)
                state_dict.update({} if value is None else {prefix + key: value})
        super()._load_from_state_dict(state_dict, prefix, *rest)
