"""A native chain, and the tensors that its two calls need allocated."""

import functools
import json
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fuse8 import _core
from fuse8.torch._checks import check_choice
from fuse8.torch._library import HIGH_PRECISION, new_bytes
from fuse8.torch._recipes import from_text
from fuse8.torch._state.history import history_of
from fuse8.torch._state.weights import cache_for, caches, guesses_for

_TOKENS = -1


def to_text(
    name: str, width: int, steps: Any, recipe: str, dtype: torch.dtype, inputs: Any, *rest: Any
) -> str:
    """The arguments of `Plan` as an operator carries them. They mean the same in any process."""
    inputs = [(str(own), *others) for own, *others in inputs]
    return json.dumps([name, width, steps, recipe, str(dtype), inputs, *rest])


@functools.lru_cache(maxsize=1024)
def plan_from_text(text: str) -> "Plan":
    def dtype(name: str) -> Any:
        return getattr(torch, name.removeprefix("torch."))

    name, width, steps, recipe, result, inputs, recording = json.loads(text)
    return Plan(name, width, steps, recipe, dtype(result), [(dtype(d), *o) for d, *o in inputs], recording)


class Plan:
    """For any token count and device.

    `inputs` gives each tensor's dtype, its number of dimensions and whether it requires a gradient.
    """

    def __init__(
        self, name: str, width: int, steps: Any, recipe: str, dtype: torch.dtype, inputs: Any, recording: bool
    ) -> None:
        self.name, self.text = name, to_text(name, width, steps, recipe, dtype, inputs, recording)
        self._dtypes = [own for own, _, _ in inputs]
        check_choice(name, "the input", self._dtypes[0], HIGH_PRECISION)
        check_choice(name, "autocast's dtype", dtype, HIGH_PRECISION)
        self.wanted = [recording and requires_grad for _, _, requires_grad in inputs]
        self.has_backward, self._recording, chosen = any(self.wanted), recording, from_text(recipe)
        new_chain = functools.partial(_core.Chain, name, width, steps, chosen, dtype, self._dtypes[0])
        tensors = self._tensors = new_chain([]).inputs()
        for tensor, (own, dims, _) in zip(tensors, inputs, strict=True):
            check_choice(name, tensor.name, own, HIGH_PRECISION)
            self._check_dims(tensor, dims, "weight" in tensor.name)

        # Weights that share a GEMM get their gradients in one tensor, and so do their biases.
        self._linears: list[range] = []
        groups = {place: range(place, place + 1) for place in range(len(tensors))}
        for index, (kind, *fields) in enumerate(steps):
            own = [place for place, tensor in enumerate(tensors) if tensor.step == index]
            if kind == "linear":
                count = len(fields[0])
                self._linears.append(range(own[0], own[0] + count))
                groups |= {
                    p: range(first, first + count)
                    for first in own[::count]
                    for p in range(first, first + count)
                }
        self._groups = [g for g in dict.fromkeys(groups.values()) if any(self.wanted[place] for place in g)]
        self._chain = new_chain([place for place, group in groups.items() if group not in self._groups])

        # A weight's state is found by the weight, so backward always gets those.
        weights = {place for linear in self._linears for place in linear}
        outputs = self._chain.outputs()
        everything = enumerate((*self._chain.inputs(), *outputs))
        self.kept = [place for place, tensor in everything if tensor.read_by_backward or place in weights]
        self._outputs = [(out.cols, dtype if out.step else self._dtypes[0]) for out in outputs]
        self._grads = [(self._grad_shape(group, inputs), self._dtypes[group[0]]) for group in self._groups]
        self._saved = self._chain.saved_size(0), self._chain.saved_size(1) - self._chain.saved_size(0)
        self._guesses = any(q.exponent_step and q.format.block is None for q in chosen._quantizers())
        self._recipe = recipe

    def _check_dims(self, tensor: _core.ChainTensor, dims: int, is_weight: bool) -> None:
        needed = max(dims, 1) if tensor.rows == _TOKENS else 2 if is_weight else 1
        if dims != needed:
            raise ValueError(f"{self.name}: {tensor.name} has {dims} dimensions, but it needs {needed}")

    def _grad_shape(self, group: range, inputs: Any) -> tuple[int, ...]:
        tensors = [self._tensors[place] for place in group]
        if tensors[0].rows == _TOKENS or inputs[group[0]][1] == 2:
            return sum(tensor.rows for tensor in tensors), tensors[0].cols
        return (sum(tensor.cols for tensor in tensors),)

    def forward(self, tensors: Sequence[Tensor], keys: Sequence[Tensor], launch: bool = True) -> list[Tensor]:
        """The outputs, and then the saved block."""
        x = tensors[0]
        *leading, width = x.shape
        if width != self._tensors[0].cols:
            raise ValueError(
                f"{self.name}: the input has shape {list(x.shape)}, but its last dimension must be "
                f"{self._tensors[0].cols}"
            )
        outputs = [x.new_empty((*leading, cols), dtype=dtype) for cols, dtype in self._outputs]
        fixed, per_chunk = self._saved
        saved = new_bytes(x, fixed + per_chunk * ((math.prod(leading) + 127) // 128))
        if launch:
            self._chain.forward(tensors, outputs, saved, self._states(tensors, keys, True))
        return [*outputs, saved]

    def backward(
        self,
        grads: Sequence[Tensor],
        kept: Sequence[Tensor],
        saved: Tensor,
        keys: Sequence[Tensor],
        launch: bool = True,
    ) -> list[Tensor]:
        """A tensor for each group of gradients, for `spread`."""
        dy, count = grads[0], len(self._tensors)
        results = [
            dy.new_empty((*dy.shape[:-1], shape[1]) if shape[0] == _TOKENS else shape, dtype=dtype)
            for shape, dtype in self._grads
        ]
        if launch:
            tensors: list[Any] = [None] * (count + len(grads))
            for place, tensor in zip(self.kept, kept, strict=True):
                tensors[place] = tensor
            states = self._states(tensors, keys, False)
            self._chain.backward(tensors[:count], tensors[count:], saved, states, grads, self.spread(results))
        return results

    def spread(self, results: Sequence[Tensor]) -> list[Tensor | None]:
        """A gradient for each input."""
        grads: list[Tensor | None] = [None] * len(self._tensors)
        for group, result in zip(self._groups, results, strict=True):
            if len(group) == 1:
                grads[group[0]] = result
            else:
                sizes = [self._tensors[p].rows if result.dim() == 2 else self._tensors[p].cols for p in group]
                grads[group.start : group.stop] = result.split_with_sizes(sizes)
        return grads

    def flops(self, tokens: int, backward: bool) -> int:
        """Those of the GEMMs."""
        total = 0
        for linear in self._linears:
            gemms = any(self.wanted[: linear.start]) + (linear in self._groups) if backward else 1
            total += 2 * tokens * gemms * sum(self._tensors[p].rows * self._tensors[p].cols for p in linear)
        return total

    def _states(self, tensors: Sequence[Any], keys: Sequence[Tensor], forward: bool) -> list[Any]:
        if not (keys or self._guesses or caches):
            return []
        states = []
        for index, linear in enumerate(self._linears):
            weights, addresses = tensors[linear.start : linear.stop], (0, 0)
            if keys:
                addresses = self._delayed(keys[index], weights[0].device, forward)
            elif self._guesses:
                addresses = guesses_for(weights[0]), 0
            size = self._chain.weight_cache_size(index) if forward and caches else None
            states.append((*addresses, cache_for(weights, self._recipe, size)))
        return states

    def _delayed(self, key: Tensor, device: torch.device, forward: bool) -> tuple[int, int]:
        if key.is_floating_point():
            # An exported program has the scales themselves, and no history.
            return key.data_ptr() if key.device == device and key.is_contiguous() else 0, 0
        history = history_of(key)
        if history is None and forward:
            raise RuntimeError(
                f"{self.name}: a traced graph uses the delayed scales of a layer that was deleted, converted "
                "again or left in another process; trace it again, or use torch.export"
            )
        if history is None:
            return 0, 0
        if forward:
            return history.for_forward(device, self._recording and not self.has_backward)
        return history.for_backward(device)
