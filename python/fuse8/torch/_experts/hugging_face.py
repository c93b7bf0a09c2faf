"""The experts of transformers' models, through that library's registry of implementations."""

import inspect
import sys
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from fuse8.torch._activations import of_packed
from fuse8.torch._convert.classes import Derived
from fuse8.torch._experts.module import ExpertsModule, KnownGate
from fuse8.torch._frozen.storage import SUFFIX
from fuse8.torch._library import GATED_ACTIVATIONS, HIGH_PRECISION, PLAIN_ACTIVATIONS
from fuse8.torch._nn.parts import has_hooks
from fuse8.torch._recipes import Recipe
from fuse8.torch._state.contexts import is_disabled

_IMPLEMENTATION = "fuse8"


def _registry() -> Any:
    return getattr(sys.modules.get("transformers.integrations.moe"), "ALL_EXPERTS_FUNCTIONS", None)


def asks_registry(module: nn.Module) -> bool:
    """Whether its forward method looks its implementation up there, for weights in high precision."""
    # PyTorch will change a parametrized module's class itself.
    if _registry() is None or not hasattr(module, "has_gate") or parametrize.is_parametrized(module):
        return False
    cells = getattr(type(module).forward, "__closure__", None) or ()
    weights = [
        getattr(module, name, None)
        for name in ("gate_up_proj" if module.has_gate else "up_proj", "down_proj")
    ]
    are_stacks = all(isinstance(w, Tensor) and w.dim() == 3 and w.dtype in HIGH_PRECISION for w in weights)
    return are_stacks and any(cell.cell_contents is _registry() for cell in cells)


class _Choosing:
    """The model's configuration as one module sees it. Other modules and models may share the real one."""

    def __init__(self, config: Any, weights: dict[str, Any]) -> None:
        vars(self).update(real=config, _weights=weights)

    @property
    def _experts_implementation(self) -> Any:
        # The others would take stored codes for values.
        is_plain = self._weights.get("down_proj" + SUFFIX) is None
        return self.real._experts_implementation if is_plain and is_disabled(self) else _IMPLEMENTATION

    def __getattr__(self, name: str) -> Any:
        return getattr(object.__getattribute__(self, "real"), name)

    def __setattr__(self, name: str, value: Any) -> None:
        setattr(self.real, name, value)


class _Reading:
    """Stands for the module while its gate runs, and notes what that depends on."""

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self.read: dict[str, Any] = {}

    def __getattr__(self, name: str) -> Any:
        value = self.read[name] = getattr(self._module, name)
        is_stateless = (
            isinstance(value, nn.Module)
            and not value._modules
            and not value.state_dict()
            and not has_hooks(value)
        )
        is_function = inspect.isroutine(value) and not inspect.ismethod(value)
        if not (is_stateless or is_function or isinstance(value, (int, float, type(None)))):
            raise TypeError(name)
        return value


def _with_slope(gate: Callable[[Tensor], Tensor], x: Tensor) -> tuple[Tensor, Tensor]:
    """A gate may have a gradient of its own, as a straight-through estimator does."""
    with torch.enable_grad():
        y = gate((leaf := x.clone().requires_grad_()).clone())
        return y.detach(), torch.autograd.grad(y.sum(), leaf)[0]


@torch.inference_mode(False)
def _recognize(module: Any) -> tuple[KnownGate | None, dict[str, Any]]:
    """Which activation the module's gate is, and the attributes on which that rests."""
    generator = torch.Generator().manual_seed(0)
    # Up to where a clamp might begin.
    normal, powers = (
        draw(64, 32, generator=generator, dtype=torch.float64, device="cpu")
        for draw in (torch.randn, torch.rand)
    )
    x, reading = normal * 10 ** (6 * powers**3), _Reading(module)
    try:
        with torch.random.fork_rng([]):
            theirs = _with_slope(
                partial(type(module)._apply_gate, reading) if module.has_gate else reading.act_fn, x
            )
    except Exception:
        return None, {}
    names, bound = (GATED_ACTIVATIONS, "reglu") if module.has_gate else (PLAIN_ACTIVATIONS, "relu")
    for interleaved in (False, True):
        sizes = _with_slope(partial(of_packed, bound, interleaved=interleaved), 1 + x.abs())
        for name in names:
            ours = _with_slope(partial(of_packed, name, interleaved=interleaved), x)
            if all(
                a.shape == b.shape and ((a - b).abs() <= 1e-6 * size).all()
                for a, b, size in zip(theirs, ours, sizes, strict=True)
            ):
                return (name, interleaved), reading.read
    return None, {}


class RegisteredExperts(Derived, ExpertsModule):
    """It keeps its own forward method, and has that choose our implementation."""

    config: Any

    def _set_recipe(self, recipe: Recipe) -> None:
        super()._set_recipe(recipe)
        self._attach()

    def _attach(self) -> None:
        _registry().register(_IMPLEMENTATION, _implementation)
        self.config = self._own_state()["config"]
        self._gate = *_recognize(self), type(self)._apply_gate  # type: ignore[attr-defined]

    def __setattr__(self, name: str, value: Any) -> None:
        is_real = name == "config" and not isinstance(value, _Choosing)
        super().__setattr__(name, _Choosing(value, self._parameters) if is_real else value)

    def _own_state(self) -> dict[str, Any]:
        """Its attributes without what `_attach` has made."""
        state = {
            name: value for name, value in vars(self).items() if name not in ("_gate", "_compiled_call_impl")
        }
        return state | {"config": self.config.real if isinstance(self.config, _Choosing) else self.config}

    def _detach(self) -> None:
        vars(self).update(self._own_state())
        del self._gate, self._recipe

    def __getstate__(self) -> dict[str, Any]:
        return self._own_state()

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)  # type: ignore[no-untyped-call]
        self._attach()

    def _known_gate(self) -> KnownGate | None:
        known, read, method = self._gate
        for name, value in read.items():
            now = getattr(self, name)
            if now != value if isinstance(value, (int, float)) else now is not value:
                return None
            if isinstance(now, nn.Module) and has_hooks(now):
                return None
        kind: Any = type(self)
        return known if kind._apply_gate is method and "_apply_gate" not in self.__dict__ else None

    def _get_name(self) -> str:
        return f"FP8{type(self).__name__}"


class CheckpointExperts(RegisteredExperts):
    """Those that transformers builds for an FP8 checkpoint. They have a registry of their own."""

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        return _implementation(self, *args, **kwargs)

    def _get_name(self) -> str:
        return type(self).__name__


def _implementation(module: Any, hidden_states: Tensor, *routing: Tensor, **named: Tensor) -> Tensor:
    if not isinstance(module, RegisteredExperts):
        raise ValueError(
            f"experts_implementation is {_IMPLEMENTATION!r}, which only fuse8.torch.convert may choose"
        )
    # Families have their own names for the indices and the weights.
    indices, weights = sorted((*routing, *named.values()), key=torch.is_floating_point) if named else routing
    own: Any = module
    stacks = module._stacks(own.has_gate, own.has_bias, own.is_transposed)
    gate = own._apply_gate if own.has_gate else own.act_fn
    return module._mix(hidden_states, indices, weights, stacks, gate, in_fp8=not is_disabled(module))
