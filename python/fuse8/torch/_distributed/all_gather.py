"""FSDP2's all-gather in FP8.

Each rank sends its shard with scales of its own, so they need no collective and are never stale. The weight
that arrives is an ordinary tensor, and casting it again by powers of two keeps its values.
"""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fuse8 import _core
from fuse8.torch._functional.functions import compute_amax, dequantize, quantize
from fuse8.torch._library import BLOCK, E4M3
from fuse8.torch._nn.parts import is_distributed
from fuse8.torch._state.layer import LayerState
from fuse8.torch._tensor import Cast, Quantized

_CAST = Cast("block2d", power_of_two=True)


def _keeping_class(method: Any) -> Any:
    def call(shard: "Shard", *args: Any, **kwargs: Any) -> "Shard":
        return shard.of(method(shard, *args, **kwargs), shard.padded_size)

    return call


class Shard(Tensor):
    """A parameter's local tensor, where FSDP2 looks for two methods. Operations give plain tensors.

    This class sends it as it is, where mixed precision would cast it.
    """

    __torch_function__ = torch._C._disabled_torch_function_impl  # type: ignore[assignment]
    padded_size: int  # The elements that each rank sends.

    # FSDP2 replaces a shard by what these give, to pad it or to move it.
    new_zeros, narrow, cpu, pin_memory, to = map(
        _keeping_class, (Tensor.new_zeros, Tensor.narrow, Tensor.cpu, Tensor.pin_memory, Tensor.to)
    )

    @classmethod
    def of(cls, tensor: Tensor, padded_size: int) -> "Shard":
        shard = Tensor._make_subclass(cls, tensor)
        shard.padded_size = padded_size
        return shard

    def __reduce_ex__(self, protocol: Any) -> Any:
        return self.detach().__reduce_ex__(protocol)  # type: ignore[no-untyped-call]

    def _padded_rows(self) -> Tensor:
        rows = self.detach().flatten(0, -2)
        missing = self.padded_size // rows.shape[1] - len(rows)
        return torch.cat([rows, rows.new_zeros(missing, rows.shape[1])]) if missing else rows

    # With its longer signature, uneven shards could send no scales.
    def fsdp_pre_all_gather(self, mesh: Any) -> tuple[tuple[Tensor, ...], None]:
        return (self._padded_rows(),), None

    def fsdp_post_all_gather(
        self, gathered: Any, _metadata: None, dtype: torch.dtype, *, out: Any = None
    ) -> Any:
        return (gathered[0], gathered) if out is None else None


class _CastShard(Shard):
    def fsdp_pre_all_gather(self, mesh: Any) -> tuple[tuple[Tensor, ...], None]:
        rows = self._padded_rows()
        sent: Any = quantize(rows, _CAST)
        # The cast saturates, but an overflow must show.
        return (sent.rowwise.view(torch.uint8), sent.rowwise_scale_inv + 0 * compute_amax(rows)), None

    def fsdp_post_all_gather(
        self, gathered: Any, _metadata: None, dtype: torch.dtype, *, out: Any = None
    ) -> Any:
        codes, scales = gathered
        rows, cols = self.padded_size // codes.shape[1], codes.shape[1]
        # Blocks end where shards do, so each row gets scales of its own.
        by_row = scales.unflatten(0, (len(codes) // rows, -1)).repeat_interleave(BLOCK, 1)
        by_row = by_row[:, :rows, : math.ceil(cols / BLOCK)].flatten(0, 1).t()
        by_row = nn.functional.pad(by_row, (0, -len(codes) % 4)).contiguous()
        arrived = Quantized(scaling="block", rowwise=codes.view(E4M3), rowwise_scale_inv=by_row)
        if out is None:
            weight = dequantize(arrived, dtype)
            return weight, (weight,)
        _core.dequantize(arrived, getattr(out, "_local_tensor", out).as_strided(codes.shape, (cols, 1)))
        return None


def _mesh_dim_of_fsdp(weight: Any) -> int:
    """The first that is not a replica's, as in HSDP."""
    return next((dim for dim, own in enumerate(weight.placements) if not own.is_replicate()), 0)


class GatheredModule(nn.Module):
    """A layer that marks the shards that FSDP2 makes of its weights, if its state says so."""

    _fp8: LayerState
    _weight_names: tuple[str, ...]

    def _shard_class(self, ranks: int) -> type[Shard] | None:
        return _CastShard if self._fp8.gathers and ranks > 1 else None

    def _mark(self, name: str, weight: Any) -> None:
        state = vars(self).get("_fp8")
        if state is None or not is_distributed(weight):
            return
        local, mesh, dim = weight._local_tensor, weight.device_mesh, _mesh_dim_of_fsdp(weight)
        if (kind := self._shard_class(mesh.size(dim))) is None:
            return
        mesh_dims, padded_size = state.shards.get(name, (0, 0))
        if mesh.ndim > mesh_dims:  # FSDP2 has just sharded it, within zeros that pad it.
            mesh_dims, padded_size = state.shards[name] = (
                mesh.ndim,
                local.untyped_storage().nbytes() // local.itemsize,
            )
        is_by_rows = getattr(weight.placements[dim], "dim", None) == 0
        # With fewer dimensions it is gathered already, and left to tensor parallelism.
        if mesh.ndim == mesh_dims and is_by_rows and padded_size and not isinstance(local, Shard):
            weight._local_tensor = kind.of(local, padded_size)

    def _mark_all(self) -> None:
        for name in self._weight_names:
            self._mark(name, self._parameters.get(name))

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self._weight_names:
            self._mark(name, value)
        super().__setattr__(name, value)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        super()._apply(fn, recurse)  # type: ignore[no-untyped-call]
        self._mark_all()
        return self

    def _load_from_state_dict(self, *arguments: Any) -> None:
        super()._load_from_state_dict(*arguments)
        self._mark_all()
