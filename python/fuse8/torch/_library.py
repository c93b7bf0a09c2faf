"""Registration with torch.library, and the test for when a call may skip the dispatcher."""

# ruff: noqa: ANN401 - PyTorch's interfaces here are untyped.

import functools
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch._compile import _disable_dynamo

_LIBRARY = torch.library.Library("fuse8", "DEF")  # type: ignore[no-untyped-call]
_PLAIN_TYPES = (Tensor, torch.nn.Parameter, type(None))


def define(
    schema: str,
    real: Callable[..., Any],
    fake: Callable[..., Any],
    *,
    differentiable: bool = False,
    tags: tuple[torch.Tag, ...] = (),
) -> Any:
    """Registers an operator and returns it. A differentiable one still needs its `register_autograd`."""
    name = schema.partition("(")[0]
    _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag, *tags))  # type: ignore[no-untyped-call]
    kernels = dict.fromkeys(("CPU", "CUDA"), _disable_dynamo(real))
    if not differentiable:
        kernels["Autograd"] = torch.library.fallthrough_kernel
    for key, kernel in kernels.items():
        _LIBRARY.impl(name, kernel, key)  # type: ignore[no-untyped-call]
    torch.library.register_fake(f"fuse8::{name}", fake, lib=_LIBRARY)
    return getattr(torch.ops.fuse8, name).default


def operator(schema: str) -> Callable[[Callable[..., Any]], Any]:
    """Registers `body(launch, *arguments)`. With `launch` false it only checks and allocates: the fake."""

    def register(body: Callable[..., Any]) -> Any:
        def run(launch: bool) -> Callable[..., Any]:
            return functools.wraps(body)(lambda *arguments: body(launch, *arguments))

        return define(schema, run(True), run(False))

    return register


def filled(like: Tensor, results: Iterable[Tensor | None]) -> tuple[Tensor, ...]:
    """An operator cannot return None, so an empty tensor stands for each absent result."""
    return tuple(like.new_empty(0, dtype=torch.float32) if x is None else x for x in results)


def as_bytes(x: Tensor) -> Tensor:
    """Operators take float8 data as `uint8`, since opcheck cannot compare float8 arguments."""
    return x.view(torch.uint8) if x.dtype.is_floating_point and x.dtype.itemsize == 1 else x


def can_call_directly(x: Tensor, *others: Tensor | None) -> bool:
    """True when these are ordinary tensors and nothing is tracing them. It saves the dispatcher's time."""
    if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack() or torch._C._is_tracing():
        return False
    for other in others:
        if type(other) not in _PLAIN_TYPES:
            return False
    return type(x) in _PLAIN_TYPES and (x.is_cuda or x.is_cpu)


def quick_apply(function: type[torch.autograd.Function]) -> Callable[..., Tensor]:
    """`function.apply` without its Python layer, which only functorch needs. The input comes first."""
    bare = super(torch.autograd.Function, function).apply  # type: ignore[misc]
    transforming, unwrap = torch._C._are_functorch_transforms_active, torch._C._functorch.unwrap_if_dead

    def apply(x: Tensor, *others: Any) -> Any:
        return function.apply(x, *others) if transforming() else bare(unwrap(x), *others)  # type: ignore[no-untyped-call]

    return apply


def refuse_double_backward(operation: str) -> None:
    if torch.is_grad_enabled():
        raise RuntimeError(
            f"{operation}: backward ran with create_graph=True, but it has no second derivative"
        )
