"""The `Experts` module, and what it shares with the experts of transformers."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fuse8 import _core
from fuse8.torch._activations import of_packed
from fuse8.torch._chain import steps
from fuse8.torch._chain.autograd import run
from fuse8.torch._chain.steps import Stack
from fuse8.torch._checks import check_choice, check_tensor, check_types
from fuse8.torch._experts import plain
from fuse8.torch._frozen.storage import StorableModule, check_frozen, is_stored, scales_of
from fuse8.torch._library import ACTIVATIONS, GATED_ACTIVATIONS, constant_to_compiler, result_dtype
from fuse8.torch._nn.linear import checked_recipe
from fuse8.torch._nn.parts import parameter
from fuse8.torch._recipes import DelayedScaling, Recipe, SpeculativeScaling, from_text
from fuse8.torch._state.contexts import is_disabled
from fuse8.torch._state.layer import LayerState

# An activation's name, and whether its two inputs alternate.
KnownGate = tuple[str, bool]
_MOST_EXPERTS = 4096


@functools.cache
def _ask_for_gemms(recipe: str, cuda_index: int) -> bool:
    return _core.has_grouped_gemms(from_text(recipe), cuda_index)


@constant_to_compiler
def _has_gemms(recipe: str, cuda_index: int) -> bool:
    return _ask_for_gemms(recipe, cuda_index)


def _check(x: Tensor, indices: Tensor, weights: Tensor, up: Stack, down: Stack) -> None:
    check_types("Experts", input=x, indices=indices, weights=weights)
    check_tensor("Experts", "input", x, up.weight.device, shape=(*x.shape[:-1], up.inputs))
    shape = *x.shape[:-1], indices.shape[-1] if indices.dim() else 1
    check_tensor("Experts", "indices", indices, x.device, (torch.int64, torch.int32), shape)
    if shape[-1] == 0:
        raise ValueError(
            f"Experts: indices has shape {list(shape)}, but each token needs at least one expert"
        )
    check_tensor("Experts", "weights", weights, x.device, shape=shape)
    if down.weight.shape[0] != up.weight.shape[0] or (up.bias is None) != (down.bias is None):
        raise ValueError(
            f"Experts: down_proj has shape {list(down.weight.shape)}, but it needs a matrix for each of the "
            f"{up.weight.shape[0]} experts, and a bias just if the layer before has one"
        )


class ExpertsModule(StorableModule):
    """Stacked weights under the names that transformers gives them, and a recipe."""

    _recipe: Recipe | None
    # While adapters act on stored stacks: for each, the stack's name and the two factors.
    _adapters: tuple[tuple[str, Tensor, Tensor], ...] = ()

    @property
    def recipe(self) -> Recipe | None:
        """The recipe's dataclass. `convert` changes it, and after `revert` it is None."""
        return self._recipe

    def _set_recipe(self, recipe: Recipe) -> None:
        self._recipe = recipe
        if isinstance(recipe, DelayedScaling):
            # An expert sees other tokens in each step, so it keeps no history.
            options = {name: getattr(recipe, name) for name in ("grad_dtype", "fast_accumulation", "emulate")}
            recipe = SpeculativeScaling(**options)
        self._fp8 = LayerState(recipe)

    def _runs_in_fp8(self, like: Tensor) -> bool:
        return self._recipe is not None and _has_gemms(self._fp8.recipe_text, like.get_device())

    def _known_gate(self) -> KnownGate | None:
        """None if the gate's own code must run."""
        raise NotImplementedError

    def _stacks(self, is_gated: bool, has_bias: bool, transposed: bool) -> list[Stack]:
        names = "gate_up_proj" if is_gated else "up_proj", "down_proj"
        return [self._stack(name, has_bias, transposed) for name in names]

    def _stack(self, name: str, has_bias: bool, transposed: bool) -> Stack:
        weight, bias = parameter(self, name), parameter(self, f"{name}_bias") if has_bias else None
        if (scales := scales_of(self, name)) is None:
            return Stack(weight, bias, transposed)
        check_frozen("Experts", self, name)
        adapters = [(a, b) for own, a, b in self._adapters if own == name]
        return Stack(weight, bias, transposed, scales.float(), adapters)

    def _mix(
        self,
        x: Tensor,
        indices: Tensor,
        weights: Tensor,
        stacks: list[Stack],
        gate: Callable[[Tensor], Tensor],
        dtype: torch.dtype | None = None,
        in_fp8: bool = True,
    ) -> Tensor:
        """Without a `dtype`, the result has the input's."""
        up, down = stacks
        _check(x, indices, weights, up, down)
        indices, dtype = indices.long(), dtype or x.dtype
        if not in_fp8 or not self._runs_in_fp8(x):
            x_rows, *choices = (t.reshape(-1, t.shape[-1]) for t in (x.to(result_dtype(x)), indices, weights))
            y = plain.mix(x_rows, choices[0], choices[1], up, down, gate)
            return y.to(dtype).reshape(*x.shape[:-1], down.outputs)
        states, known = [self._fp8], self._known_gate()
        if known is not None and down.outputs == up.inputs and not self._adapters:
            whole = steps.experts(indices, weights, up, down, *known)
            return run("Experts", x, up.inputs, [whole], dtype, states)[0]
        first, second = steps.expert_linear(indices, None, up), steps.expert_linear(indices, weights, down)
        hidden = run("Experts", x, up.inputs, [first], result_dtype(x), states)[0]
        hidden = plain.add_adapters(hidden, x, indices, None, up)
        width = indices.shape[-1] * down.inputs
        activated = gate(hidden.reshape(-1, up.outputs)).reshape(*x.shape[:-1], width)
        y = run("Experts", activated, width, [second], dtype, states)[0]
        return plain.add_adapters(y, activated, indices, weights, down)

    def extra_repr(self) -> str:
        return f"recipe={self._recipe and self._recipe.name!r}" + ", stored=True" * is_stored(self)


class Experts(ExpertsModule):
    """An MLP for each expert, with FP8 GEMMs, and for each token the weighted sum of those that it chose.

    The parameters are `gate_up_proj`, of shape [num_experts, 2 * ffn_size, hidden_size], or without a gate
    `up_proj`; `down_proj`, of shape [num_experts, hidden_size, ffn_size]; and with `bias`, the same names
    with `_bias`. `activation` is as in `LayerNormMLP`.
    """

    def __init__(
        self,
        num_experts: int,
        hidden_size: int,
        ffn_size: int,
        activation: str = "swiglu",
        recipe: Recipe | str = "speculative",
        *,
        bias: bool = False,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        check_choice("Experts", "activation", activation, ACTIVATIONS)
        sizes = {"num_experts": num_experts, "hidden_size": hidden_size, "ffn_size": ffn_size}
        for name, size in sizes.items():
            if not isinstance(size, int) or size < 1:
                raise ValueError(f"Experts: {name} is {size!r}, but it must be an int from 1 up")
        if num_experts > _MOST_EXPERTS:
            raise ValueError(f"Experts: num_experts is {num_experts}, but it must be at most {_MOST_EXPERTS}")
        self._set_recipe(checked_recipe("Experts", bias, recipe))
        self.num_experts, self.hidden_size, self.ffn_size = num_experts, hidden_size, ffn_size
        self.activation = activation
        first = ("gate_up_proj", 2 * ffn_size) if activation in GATED_ACTIVATIONS else ("up_proj", ffn_size)
        options: Any = {"device": device, "dtype": dtype}
        for name, outputs, inputs in ((*first, hidden_size), ("down_proj", hidden_size, ffn_size)):
            self.register_parameter(name, nn.Parameter(torch.empty(num_experts, outputs, inputs, **options)))
            self.register_parameter(
                f"{name}_bias", nn.Parameter(torch.empty(num_experts, outputs, **options)) if bias else None
            )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Each expert starts as `torch.nn.Linear` would."""
        if is_stored(self):
            raise ValueError("Experts: reset_parameters needs weights in high precision, but they are stored")
        for stack in self._stacks(self.activation in GATED_ACTIVATIONS, True, False):
            for tensor in stack.tensors:
                nn.init.uniform_(tensor, -(stack.inputs**-0.5), stack.inputs**-0.5)

    def _known_gate(self) -> KnownGate:
        return self.activation, False

    def _activate(self, hidden: Tensor) -> Tensor:
        return of_packed(self.activation, hidden)

    def forward(self, input: Tensor, indices: Tensor, weights: Tensor) -> Tensor:
        """`indices` and `weights` are each token's top k. An index that is no expert's is skipped."""
        check_types("Experts", input=input)
        stacks = self._stacks(self.activation in GATED_ACTIVATIONS, True, False)
        return self._mix(
            input, indices, weights, stacks, self._activate, result_dtype(input), not is_disabled(self)
        )

    def extra_repr(self) -> str:
        sizes = f"num_experts={self.num_experts}, hidden_size={self.hidden_size}, ffn_size={self.ffn_size}"
        return f"{sizes}, activation={self.activation!r}, {super().extra_repr()}"
