"""Argument checks. The extension sees matrices, so whatever it cannot know is checked here."""

from collections.abc import Collection, Sequence
from numbers import Integral, Real

import torch
from torch import Tensor

from fuse8.torch._library import HIGH_PRECISION


def _listed(options: Collection[object]) -> str:
    *others, last = (repr(option) for option in options)
    return f"{', '.join(others)} or {last}" if others else last


def check_choice(operation: str, name: str, value: object, options: Collection[object]) -> None:
    if value not in tuple(options):
        raise ValueError(f"{operation}: {name} is {value!r}, but it must be {_listed(options)}")


def check_types(operation: str, optional: Collection[str] = (), **tensors: object) -> None:
    for name, x in tensors.items():
        if not isinstance(x, Tensor) and (x is not None or name not in optional):
            found = "None" if x is None else f"a {type(x).__name__}"
            raise TypeError(f"{operation}: {name} is {found}, but it must be a tensor")


def check_numbers(operation: str, kind: type, **numbers: object) -> None:
    kinds = (Integral, torch.SymInt) if kind is int else (Real, torch.SymInt, torch.SymFloat)
    for name, value in numbers.items():
        if not isinstance(value, kinds):
            needed = "an integer" if kind is int else "a plain number"
            raise TypeError(f"{operation}: {name} is {value!r}, but it must be {needed}")


def check_tensor(
    operation: str,
    name: str,
    x: Tensor,
    device: torch.device,
    dtypes: Collection[torch.dtype] = HIGH_PRECISION,
    shape: Sequence[int] | None = None,
) -> None:
    if x.dtype not in dtypes:
        raise ValueError(f"{operation}: {name} is {x.dtype}, but it must be {_listed(dtypes)}")
    if x.device != device:
        raise ValueError(
            f"{operation}: {name} is on {x.device}, but it must be on {device} like the first argument"
        )
    if shape is not None and x.shape != tuple(shape):
        raise ValueError(f"{operation}: {name} has shape {list(x.shape)}, but it needs {list(shape)}")


def check_input(
    operation: str, name: str, x: Tensor, dtypes: Collection[torch.dtype] = HIGH_PRECISION
) -> None:
    """For the first argument, which sets the device and the extents."""
    check_tensor(operation, name, x, x.device, dtypes)
    if x.dim() == 0:
        raise ValueError(f"{operation}: {name} has no dimensions, but it needs at least one")


def check_scalars(operation: str, name: str, x: Tensor, device: torch.device, count: int = 1) -> None:
    check_tensor(operation, name, x, device, (torch.float32,))
    if x.numel() != count:
        raise ValueError(f"{operation}: {name} has {x.numel()} elements, but it needs {count}")
