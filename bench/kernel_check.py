"""Checks a peer's outputs against the same operation in FP32."""

import math
from dataclasses import replace

import torch
from torch import Tensor
from torch.nn import functional

from bench import kernel_torch
from bench.kernel_inputs import BLOCK, DTYPES, Tensors
from bench.kernels import Case

# Wide enough for peers that round to BF16 after every step. The floor is a share of the root mean square.
RELATIVE, FLOOR = 0.025, 0.04


def check(case: Case, inputs: Tensors, outputs: Tensors) -> None:
    dtype = DTYPES[case.output if case.fp8 else case.input]
    floats = {name: tensor.float() for name, tensor in inputs.items()}
    wanted = kernel_torch.run(replace(case, input="f32", fp8=False), floats)
    if case.fp8 and case.op != "transpose":
        y, largest = wanted["rowwise"], torch.finfo(dtype).max
        if not case.block:
            wanted |= {"amax": y.abs().max(), "scale_inv": 1 / inputs["scale"]}
            y = wanted["rowwise"] = (y * inputs["scale"]).clamp_(-largest, largest)
        if case.columnwise:
            wanted["columnwise"] = y.t()

    for name, expected in wanted.items():
        stored, values = outputs[name], outputs[name].float()
        if name not in ("rowwise", "columnwise"):
            _compare(name, values.flatten(), expected.flatten(), RELATIVE)
            continue
        if stored.dtype != dtype or stored.shape != expected.shape or not stored.is_contiguous():
            raise ArithmeticError(f"{name} is no contiguous {dtype} matrix of {list(expected.shape)}")
        if case.op == "transpose" and not torch.equal(values, expected):
            raise ArithmeticError(f"{name} is not the input's transpose")
        if case.block:
            scale_inv = outputs[f"{name}_scale_inv"].t()
            _check_block_scales(name, scale_inv, expected, dtype)
            values *= scale_inv.repeat_interleave(BLOCK, 1)[:, : values.shape[1]]
        _compare(name, values, expected, RELATIVE + torch.finfo(dtype).eps / 2)


def _compare(name: str, got: Tensor, expected: Tensor, relative: float) -> None:
    if got.shape != expected.shape:
        raise ArithmeticError(f"{name} has shape {list(got.shape)}, not {list(expected.shape)}")
    expected = expected.contiguous()
    floor = FLOOR * torch.linalg.vector_norm(expected) / math.sqrt(expected.numel())
    close = (got - expected).abs_() <= expected.abs().mul_(relative).add_(floor)  # A NaN is not close.
    if not close.all():
        k = int(close.flatten().byte().argmin())
        value, wanted = float(got.flatten()[k]), float(expected.flatten()[k])
        raise ArithmeticError(f"{name}[{k}] is {value:.6g}, not {wanted:.6g}")


def _check_block_scales(name: str, scale_inv: Tensor, y: Tensor, fp8: torch.dtype) -> None:
    amax = functional.pad(y.abs(), (0, -y.shape[1] % BLOCK)).unflatten(1, (-1, BLOCK)).amax(2)
    filled = amax / scale_inv / torch.finfo(fp8).max
    fitting = (filled <= 1 + RELATIVE) & ((filled >= 0.5 - RELATIVE) | (amax == 0))
    if not (fitting & (scale_inv.view(torch.int32) & 0x7FFFFF == 0)).all():
        raise ArithmeticError(f"a {name} scale is not the largest power of two that fits its block")
