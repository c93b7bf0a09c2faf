"""Joins the parts of transformers' blocks into chains.

A block's own forward method still runs, on a view of the block in which a norm hands its work on to the
layers behind it. Each call checks that nothing but that library's code lies between them, so whatever a
user's code can see is a real tensor.
"""

from typing import Any, NamedTuple

from torch import Tensor, nn

from fuse8.torch._convert.classes import Derived, change_class, derived
from fuse8.torch._convert.recognize import LLAMA_FAMILIES
from fuse8.torch._nn.linear import FP8Module, SharedInput, can_join, project
from fuse8.torch._nn.norm import norm_step
from fuse8.torch._nn.parts import has_hooks, origin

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


class Route(NamedTuple):
    """A norm of a block, the sibling that takes its output, and that sibling's layers which read it."""

    norm: str
    consumer: str
    consumer_origin: str
    layers: tuple[str, ...]


_ROUTES = {
    "GPT2Block": (
        Route("ln_1", "attn", "GPT2Attention", ("c_attn",)),
        Route("ln_2", "mlp", "GPT2MLP", ("c_fc",)),
    ),
    **{
        f"{family}DecoderLayer": (
            Route("input_layernorm", "self_attn", f"{family}Attention", ("q_proj", "k_proj", "v_proj")),
            Route("post_attention_layernorm", "mlp", f"{family}MLP", ("gate_proj", "up_proj")),
        )
        for family in LLAMA_FAMILIES
    },
}


class MLP(Derived):
    """`_parts` names the layers that share the input, the activation and the last layer."""

    _parts: tuple[str, ...]

    def _fusion(self) -> tuple[list[Any], tuple[str, Any]] | None:
        *layers, act, last = (self._modules.get(name) for name in self._parts)
        names = None if act is None or has_hooks(act) else _ACTIVATIONS.get(origin(type(act)))
        if names is None or origin(self._original) not in _MLPS or not can_join(layers, [last]):
            return None
        return layers, (names[len(layers) - 1], last)

    def _fused(self, x: Tensor) -> Tensor | None:
        fusion = self._fusion()
        if fusion is None:
            return None
        if isinstance(x, SharedInput):
            return project("LayerNormMLP", x.x, x.norm, *fusion)
        return project("MLP", x, None, *fusion)


class GatedMLP(MLP):
    _parts = ("gate_proj", "up_proj", "act_fn", "down_proj")

    def forward(self, x: Tensor) -> Tensor:
        y = self._fused(x)
        return super().forward(x) if y is None else y


class GPT2MLP(MLP):
    _parts = ("c_fc", "act", "c_proj")
    dropout: nn.Module

    def forward(self, hidden_states: Tensor) -> Tensor:
        y = self._fused(hidden_states)
        output: Tensor = super().forward(hidden_states) if y is None else self.dropout(y)
        return output


_MLPS: dict[str, type] = {"GPT2MLP": GPT2MLP, **{f"{family}MLP": GatedMLP for family in LLAMA_FAMILIES}}


class _HandOver:
    def __init__(self, norm: Any, layers: list[Any]) -> None:
        self._norm, self._layers = norm, layers

    def __call__(self, x: Tensor) -> SharedInput:
        return SharedInput(x, self._norm, self._layers)


class _View:
    # transformers checkpoints only in the method that is the class's own, which the block's has done.
    forward = None

    def __init__(self, block: nn.Module, norms: dict[str, _HandOver]) -> None:
        self._block, self._norms = block, norms

    def __getattr__(self, name: str) -> Any:
        return self._norms[name] if name in self._norms else getattr(self._block, name)


class Block(Derived):
    def _routes(self) -> tuple[Route, ...]:
        return _ROUTES.get(origin(self._original), ())

    def _hand_over(self, route: Route) -> _HandOver | None:
        consumer = self._modules.get(route.consumer)
        if consumer is None or consumer._compiled_call_impl is not None or has_hooks(consumer, False):
            return None
        is_ours = isinstance(consumer, MLP) and type(consumer) is consumer._exact_type
        if origin(consumer._original if is_ours else type(consumer)) != route.consumer_origin:
            return None
        # transformers leaves hooks on attention modules, which read only their outputs.
        for hook in consumer._forward_hooks.values():
            if getattr(hook, "__name__", "") != "output_capturing_hook":
                return None
        layers = [consumer._modules.get(name) for name in route.layers]
        norm = norm_step(self._modules.get(route.norm)) if can_join(layers) else None
        return None if norm is None else _HandOver(norm, layers)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        found = {route.norm: self._hand_over(route) for route in self._routes()}
        norms = {name: hand_over for name, hand_over in found.items() if hand_over is not None}
        return self._original.forward(_View(self, norms) if norms else self, *args, **kwargs)


def fuse_block(block: nn.Module) -> None:
    if origin(type(block)) in _ROUTES:
        change_class(block, derived(Block, type(block)))


def fuse(module: nn.Module) -> None:
    """Joins the converted parts of a block or an MLP. Any other module is left as it is."""
    name = origin(type(module))
    if (name in _MLPS or name in _ROUTES) and any(isinstance(part, FP8Module) for part in module.modules()):
        change_class(module, derived(_MLPS.get(name, Block), type(module)))
