"""Experts, or their adapters, in high precision: PyTorch's grouped GEMMs between fuse8's gather and sum."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fuse8 import _core
from fuse8.torch._chain.steps import Stack
from fuse8.torch._frozen.storage import decode
from fuse8.torch._library import constant_to_compiler, operator

_GROUP_ROWS = 128
_SCHEMA = "(Tensor x, Tensor tables, SymInt tokens, int top_k, int experts, bool per_choice) -> Tensor"


def _whole_groups(rows: Any) -> Any:
    return (rows + _GROUP_ROWS - 1) // _GROUP_ROWS


def _padded_rows(choices: Any, experts: int) -> Any:
    """Enough for any routing."""
    return (_whole_groups(choices) + experts) * _GROUP_ROWS


@operator("route(Tensor indices, int experts) -> Tensor")
def _route(launch: bool, indices: Tensor, experts: int) -> Tensor:
    tokens, top_k = indices.shape[0], int(indices.shape[1])
    fixed, first = (_core.routing_size((count, top_k, experts)) for count in (0, _GROUP_ROWS))
    tables = indices.new_empty(fixed + (first - fixed) * _whole_groups(tokens), dtype=torch.uint8)
    if launch:
        _core.route((tokens, top_k, experts), indices, tables)
    return tables


@operator(f"gather{_SCHEMA}", differentiable=True)
def _gather(
    launch: bool, x: Tensor, tables: Tensor, tokens: int, top_k: int, experts: int, per_choice: bool
) -> Tensor:
    out = x.new_empty(_padded_rows(tokens * top_k, experts), x.shape[1] // (top_k if per_choice else 1))
    if launch:
        _core.gather((tokens, top_k, experts), tables, x, per_choice, out)
    return out


@operator(f"combine{_SCHEMA}", differentiable=True)
def _combine(
    launch: bool, x: Tensor, tables: Tensor, tokens: int, top_k: int, experts: int, per_choice: bool
) -> Tensor:
    out = x.new_empty(tokens, x.shape[1] * (top_k if per_choice else 1))
    if launch:
        _core.combine((tokens, top_k, experts), tables, x, per_choice, out)
    return out


def _register_gradient(name: str, other: Any) -> None:
    def save(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
        ctx.save_for_backward(inputs[1])
        ctx.rest = inputs[2:]

    def differentiate(ctx: Any, grad: Tensor) -> tuple[Any, ...]:
        return other(grad, *ctx.saved_tensors, *ctx.rest), *[None] * 5

    torch.library.register_autograd(f"fuse8::{name}", differentiate, setup_context=save)


_register_gradient("gather", _combine)
_register_gradient("combine", _gather)


@operator("contiguous(Tensor x) -> Tensor", differentiable=True)
def _contiguous(_launch: bool, x: Tensor) -> Tensor:
    """Inductor ignores the method, and may then give a grouped GEMM strides that it refuses."""
    return x.clone(memory_format=torch.contiguous_format)


torch.library.register_autograd("fuse8::contiguous", lambda _, grad: grad)


@constant_to_compiler
def _has_grouped_mm(cuda_index: int) -> bool:
    return torch.__version__ >= "2.9" or (
        cuda_index >= 0 and torch.cuda.get_device_capability(cuda_index)[0] == 9
    )


def _values(layer: Stack, dtype: torch.dtype) -> Tensor:
    weight = (
        layer.weight.to(dtype) if layer.scale_inv is None else decode(layer.weight, layer.scale_inv, dtype)
    )
    for left, right in layer.adapters:
        weight = torch.baddbmm(weight, left.to(dtype), right.to(dtype))
    return weight


class _Rows:
    """The tokens' choices, sorted by expert. The rows after the last group may hold anything."""

    def __init__(self, indices: Tensor, experts: int) -> None:
        tables = _route(indices, experts)
        self._routing, self._experts = (tables, *indices.shape, experts), experts
        counts = tables[: 4 * (experts + 1)].view(torch.int32).diff()
        self._ends = (_whole_groups(counts) * _GROUP_ROWS).cumsum(0, dtype=torch.int32)
        places = torch.arange(
            _padded_rows(indices.numel(), experts), dtype=torch.int32, device=indices.device
        )
        self._owners = torch.bucketize(places, self._ends, right=True)

    def gather(self, x: Tensor, per_choice: bool) -> Tensor:
        return _gather(x, *self._routing, per_choice)  # type: ignore[no-any-return]

    def combine(self, rows: Tensor, per_choice: bool) -> Tensor:
        return _combine(rows, *self._routing, per_choice)  # type: ignore[no-any-return]

    def in_use(self, values: Tensor, dtype: torch.dtype) -> Tensor:
        return torch.where(self._owners[:, None] < self._experts, values, 0).to(dtype)

    def biases(self, bias: Tensor, dtype: torch.dtype) -> Tensor:
        owners = self._owners.clamp(max=self._experts - 1)
        return self.in_use(torch.nn.functional.embedding(owners, bias.float()), dtype)

    def multiply(self, x: Tensor, layer: Stack) -> Tensor:
        weight = _values(layer, x.dtype)
        weight = weight if layer.transposed else weight.mT
        is_aligned = layer.inputs % 8 == 0 and layer.outputs % 8 == 0
        if x.dtype == torch.bfloat16 and is_aligned and _has_grouped_mm(x.get_device()):
            return torch._grouped_mm(x, weight, self._ends)
        *groups, rest = x.tensor_split(self._ends.tolist())
        return torch.cat(
            [*map(torch.mm, groups, weight.unbind()), rest.new_zeros(rest.shape[0], layer.outputs)]
        )


def mix(
    x: Tensor, indices: Tensor, weights: Tensor, up: Stack, down: Stack, gate: Callable[[Tensor], Tensor]
) -> Tensor:
    """`x`, `indices` and `weights` are matrices."""
    rows, dtype = _Rows(indices, up.weight.shape[0]), x.dtype
    hidden = rows.in_use(rows.multiply(rows.gather(x, False), up), dtype)
    factors = rows.in_use(rows.gather(weights, True), dtype)
    activated = gate(hidden if up.bias is None else hidden + rows.biases(up.bias, dtype))
    y = rows.multiply(rows.in_use(activated * factors, dtype), down)
    return rows.combine(y if down.bias is None else y + rows.biases(down.bias, dtype) * factors, False)


def add_adapters(y: Tensor, x: Tensor, indices: Tensor, weights: Tensor | None, layer: Stack) -> Tensor:
    """To `y`, which `expert_linear` has made of the other arguments."""
    if not layer.adapters:
        return y
    # Several are one of their joint rank. Zeros align that for the grouped GEMM.
    lefts, rights = zip(
        *[(left.to(y.dtype), right.to(y.dtype).mT) for left, right in layer.adapters], strict=True
    )
    rank = sum(left.shape[2] for left in lefts)
    left, right = (
        _contiguous(torch.nn.functional.pad(torch.cat(own, 2), (0, -rank % 16))) for own in (lefts, rights)
    )
    a, b = (left, right) if layer.transposed else (right, left)
    rows, combines = _Rows(indices.reshape(-1, indices.shape[-1]), len(a)), weights is not None
    gathered = rows.gather(x.reshape(-1, x.shape[-1]).to(y.dtype), combines)
    hidden = rows.in_use(rows.multiply(gathered, Stack(a, None, True)), y.dtype)
    if weights is not None:
        hidden = hidden * rows.in_use(rows.gather(weights.reshape(-1, weights.shape[-1]), True), y.dtype)
    return y + rows.combine(rows.multiply(hidden, Stack(b, None, False)), not combines).view(y.shape)
