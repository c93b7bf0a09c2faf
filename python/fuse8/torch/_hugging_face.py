"""What `convert` knows of transformers' models. It goes by class names, and never imports the library."""

# ruff: noqa: ANN401 - PyTorch's interfaces here are untyped.

import weakref
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from fuse8.torch._autograd import NO_NORM
from fuse8.torch._classes import change_class
from fuse8.torch._deferred import defer, deferred_in
from fuse8.torch._fused import can_absorb
from fuse8.torch._linear import FP8Module, can_join, feed_forward, has_hooks
from fuse8.torch._norm import NormModule

# Other families' classes can look the same and compute something else, as Gemma's RMSNorm does.
_LLAMA_FAMILIES = ("Llama", "Mistral", "Qwen2", "Qwen3")
_RMS_NORMS = {f"{family}RMSNorm" for family in (*_LLAMA_FAMILIES, "Qwen2Moe", "Qwen3Moe")}

# Each class with its plain and its gated name. The exact GELU is absent: the kernels have the tanh form.
_ACTIVATIONS = {
    **dict.fromkeys(
        ("NewGELUActivation", "FastGELUActivation", "GELUTanh", "PytorchGELUTanh"), ("gelu", "geglu")
    ),
    **dict.fromkeys(("SiLU", "SiLUActivation"), ("silu", "swiglu")),
    "QuickGELUActivation": ("qgelu", "qgeglu"),
    "ReLU": ("relu", "reglu"),
    "ReLUSquaredActivation": ("srelu", "sreglu"),
}


class _Route(NamedTuple):
    """A norm of a block, the sibling that takes its output, and that sibling's layers which read it."""

    norm: str
    consumer: str
    consumer_class: str
    layers: tuple[str, ...]


_ROUTES = {
    "GPT2Block": (
        _Route("ln_1", "attn", "GPT2Attention", ("c_attn",)),
        _Route("ln_2", "mlp", "GPT2MLP", ("c_fc",)),
    ),
    **{
        f"{family}DecoderLayer": (
            _Route("input_layernorm", "self_attn", f"{family}Attention", ("q_proj", "k_proj", "v_proj")),
            _Route("post_attention_layernorm", "mlp", f"{family}MLP", ("gate_proj", "up_proj")),
        )
        for family in _LLAMA_FAMILIES
    },
}


def _name(kind: type) -> str:
    """The name of a class of transformers, and nothing for any other."""
    return kind.__name__ if kind.__module__.startswith("transformers.") else ""


def is_rms_norm(module: nn.Module) -> bool:
    return _name(type(module)) in _RMS_NORMS


def is_conv1d(module: nn.Module) -> bool:
    return _name(type(module)) == "Conv1D"


_classes: dict[tuple[type, type], type] = {}


def _derived(mixin: type, base: type) -> type:
    """A subclass with the base's name, which transformers and PEFT look for."""
    bases = (mixin, base)
    if bases not in _classes:
        derived: Any = type(base.__name__, bases, {"__module__": __name__, "_derived_from": bases})
        derived._exact_type = _classes[bases] = derived
    return _classes[bases]


def _new_derived(mixin: type, base: type) -> object:
    return object.__new__(_derived(mixin, base))


class _Derived(nn.Module):
    _derived_from: tuple[type, type]

    def __reduce_ex__(self, protocol: Any) -> Any:
        # Pickle cannot import a class that was made at run time.
        return _new_derived, self._derived_from, self.__getstate__()  # type: ignore[no-untyped-call]


class _Conv1D(_Derived, FP8Module):
    _transposed = True


def conv1d_class(module: nn.Module) -> type:
    return _derived(_Conv1D, type(module))


def _fused_mlp(x: Tensor, layers: Sequence[Any], act: nn.Module) -> Tensor | None:
    kind = type(act)
    names = _ACTIVATIONS.get(kind.__name__ if kind is nn.SiLU or kind is nn.ReLU else _name(kind))
    if names is None or has_hooks(act) or not can_join(layers):
        return None
    activation, deferred = names[len(layers) - 2], deferred_in(x)
    if deferred is None:
        return feed_forward(x, NO_NORM, layers, activation)
    return feed_forward(deferred.x, deferred.norm, layers, activation)


class _GatedMLP(_Derived):
    act_fn: nn.Module

    def forward(self, x: Tensor) -> Tensor:
        y = _fused_mlp(x, [self.gate_proj, self.up_proj, self.down_proj], self.act_fn)
        return super().forward(x) if y is None else y


class _GPT2MLP(_Derived):
    act: nn.Module
    dropout: nn.Module

    def forward(self, hidden_states: Tensor) -> Tensor:
        y = _fused_mlp(hidden_states, [self.c_fc, self.c_proj], self.act)
        output: Tensor = super().forward(hidden_states) if y is None else self.dropout(y)
        return output


_MLPS: dict[str, type] = {"GPT2MLP": _GPT2MLP, **{f"{family}MLP": _GatedMLP for family in _LLAMA_FAMILIES}}


class _Link:
    """Lets a norm look at its block on each call, since the block's parts can be wrapped at any time."""

    def __init__(self, block: nn.Module | None, route: _Route) -> None:
        # Weak, so that deleting a model frees its memory at once.
        self._block = None if block is None else weakref.ref(block)
        self._route = route

    def __reduce__(self) -> tuple[Any, ...]:
        return _Link, (None if self._block is None else self._block(), self._route)

    def __call__(self, norm: NormModule, x: Tensor) -> Any:
        route, block = self._route, None if self._block is None else self._block()
        if block is None or getattr(block, route.norm) is not norm or not can_absorb(norm):
            return None
        consumer = getattr(block, route.consumer)
        if type(consumer).__name__ != route.consumer_class or consumer._compiled_call_impl is not None:
            return None
        # transformers leaves forward hooks on attention modules. Eager mode's stand-in is safe with them.
        if has_hooks(consumer, after_forward=torch.compiler.is_compiling()):
            return None
        layers = [getattr(consumer, name) for name in route.layers]
        return defer(x, norm._arguments(), layers) if can_join(layers) else None


def fuse(module: nn.Module) -> None:
    """Joins the converted parts of a block or an MLP. Any other module is left as it is."""
    mixin = _MLPS.get(_name(type(module)))
    if mixin is not None and any(isinstance(part, FP8Module) for part in module.modules()):
        change_class(module, _derived(mixin, type(module)))
    for route in _ROUTES.get(_name(type(module)), ()):
        norm = getattr(module, route.norm)
        if isinstance(norm, NormModule):
            norm._defer = _Link(module, route)
