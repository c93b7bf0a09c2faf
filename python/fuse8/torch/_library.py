"""How the extension meets PyTorch: its enumerations, what it needs of tensors, and `torch.library`."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import torch
from torch import Tensor
from torch._compile import _disable_dynamo

from fuse8 import _core

_Function = TypeVar("_Function", bound=Callable[..., Any])

E4M3, E5M2 = FP8 = (torch.float8_e4m3fn, torch.float8_e5m2)
HIGH_PRECISION = (torch.float32, torch.float16, torch.bfloat16)
BLOCK = 128  # The side of a block that shares an FP32 scale.

# In the order of the enumerations in include/fuse8/.
DTYPES = (*HIGH_PRECISION, *FP8, torch.uint8)
NORMS = ("layer", "rms")
REDUCTIONS = ("none", "sum", "mean")
AMAX_CHOICES = ("max", "most_recent")
PLAIN_ACTIVATIONS = ("gelu", "qgelu", "silu", "relu", "srelu", "sigmoid", "exact_gelu", "clamped_swish")
GATED_ACTIVATIONS = ("geglu", "qgeglu", "swiglu", "reglu", "sreglu", "glu", "exact_geglu", "clamped_swiglu")
ACTIVATIONS = {name: k for names in (PLAIN_ACTIVATIONS, GATED_ACTIVATIONS) for k, name in enumerate(names)}


def _readable(x: Tensor, rows: int, cols: int) -> Tensor:
    """It is copied only if its rows are not evenly spaced runs of its values."""
    x = (x.clone() if x._is_zerotensor() else x.resolve_neg()).reshape(rows, cols)
    row_stride, col_stride = x.stride()
    if row_stride == 0:
        return x[:1].contiguous().expand(rows, cols)
    return x if col_stride == 1 and row_stride >= cols else x.contiguous()


def _allocator(device: int) -> Callable[..., Tensor]:
    """Inductor's allocators skip the dispatcher, but know only the current device. The CPU is -1."""
    quick: Any = torch._C._dynamo.guards
    if device < 0 or device == torch._C._cuda_getDevice():
        return quick._empty_strided_cpu if device < 0 else quick._empty_strided_cuda  # type: ignore[no-any-return]
    return lambda sizes, strides, dtype: torch.empty_strided(
        sizes, strides, dtype=dtype, device=f"cuda:{device}"
    )


def current_stream(device: int) -> int:
    return 0 if device < 0 else torch._C._cuda_getCurrentRawStream(device)


def result_dtype(x: Tensor) -> torch.dtype:
    """That of a linear layer."""
    device = "cuda" if x.is_cuda else "cpu"
    return torch.get_autocast_dtype(device) if torch.is_autocast_enabled(device) else x.dtype


def capturing(x: Tensor) -> bool:
    return x.is_cuda and torch.cuda.is_current_stream_capturing()


def constant_to_compiler(function: _Function) -> _Function:
    """`torch.compiler.assume_constant_result`, without importing the compiler."""
    vars(function)["_dynamo_marked_constant"] = True
    return function


def hook_new_modules(hook: Callable[[torch.nn.Module, str, Any], None]) -> None:
    """It also meets the half-built wrappers of `torch.compile`, so Dynamo must not trace it."""
    frames: Any = torch._C._dynamo.eval_frame
    skip = frames._FrameAction.SKIP
    frames.set_code_exec_strategy(hook.__code__, frames._FrameExecStrategy(skip, skip))
    torch.nn.modules.module.register_module_module_registration_hook(hook)


_core.bind((*DTYPES, torch.int64), _readable, _allocator, current_stream)

_LIBRARY = torch.library.Library("fuse8", "DEF")  # type: ignore[no-untyped-call]


def operator(
    schema: str, *, differentiable: bool = False, tags: tuple[torch.Tag, ...] = ()
) -> Callable[[Callable[..., Any]], Any]:
    """Registers `body(launch, *arguments)`. With `launch` false it only checks and allocates: the fake."""

    def register(body: Callable[..., Any]) -> Any:
        def run(launch: bool) -> Callable[..., Any]:
            return functools.wraps(body)(lambda *arguments: body(launch, *arguments))

        name = schema.partition("(")[0]
        _LIBRARY.define(schema, tags=(torch.Tag.pt2_compliant_tag, *tags))  # type: ignore[no-untyped-call]
        kernels = dict.fromkeys(("CPU", "CUDA"), _disable_dynamo(run(True)))
        if not differentiable:
            kernels["Autograd"] = torch.library.fallthrough_kernel
        for key, kernel in kernels.items():
            _LIBRARY.impl(name, kernel, key)  # type: ignore[no-untyped-call]
        torch.library.register_fake(f"fuse8::{name}", run(False), lib=_LIBRARY)
        packet, _, overload = name.partition(".")
        return getattr(getattr(torch.ops.fuse8, packet), overload or "default")

    return register
