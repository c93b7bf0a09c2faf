"""Checks a peer's outputs against formulas in FP32."""

import math

import torch
from torch import Tensor
from torch.nn import functional

from bench.kernel_inputs import BLOCK, DTYPES, Tensors, row_statistics
from bench.kernels import Case

# Wide enough for peers that round to BF16 after every step. The floor is a share of the root mean square.
RELATIVE, FLOOR = 0.025, 0.04


def check(case: Case, inputs: Tensors, outputs: Tensors) -> None:
    fp8 = DTYPES[case.output]
    y, vectors = _expected(case, {name: tensor.float() for name, tensor in inputs.items()})
    for name, expected in vectors.items():
        _compare(name, outputs[name].float().flatten(), expected.flatten(), RELATIVE)

    directions = {} if case.op == "transpose" else {"rowwise": y}
    if case.columnwise:
        directions["columnwise"] = y.t()
    for name, expected in directions.items():
        stored = outputs[name]
        dtype = fp8 if case.fp8 else inputs["x"].dtype
        if stored.dtype != dtype or stored.shape != expected.shape or not stored.is_contiguous():
            raise ArithmeticError(f"{name} is no contiguous {dtype} matrix of {list(expected.shape)}")
        values = stored.float()
        tolerance = RELATIVE + torch.finfo(dtype).eps / 2
        if case.op == "transpose":
            if not torch.equal(values, expected):
                raise ArithmeticError(f"{name} is not the input's transpose")
        elif case.block:
            scale_inv = outputs[f"{name}_scale_inv"].t()
            _check_block_scales(name, scale_inv, expected, fp8)
            spread = scale_inv.repeat_interleave(BLOCK, 1)[:, : values.shape[1]]
            _compare(name, values * spread, expected, tolerance)
        elif case.fp8:
            largest = torch.finfo(fp8).max
            _compare(name, values, (expected * inputs["scale"]).clamp_(-largest, largest), tolerance)
        else:
            _compare(name, values, expected, tolerance)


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


def _expected(case: Case, inputs: Tensors) -> tuple[Tensor, Tensors]:
    y = x = inputs["x"]
    vectors: Tensors = {}
    if case.op == "norm_forward":
        vectors = row_statistics(x, case.rms)
        y = (x - vectors.get("mu", 0)) * vectors["rsigma"] * inputs["gamma"]
        if not case.rms:
            y += inputs["beta"]
    elif case.op == "norm_backward":
        y, vectors = _norm_backward(case, inputs)
    elif case.op == "activation_grad":
        y = inputs["grad"] * _activation(case, x)[1]
    elif case.op == "gated_grad":
        a, b = x.chunk(2, 1)
        value, slope = _activation(case, a)
        y = torch.cat([inputs["grad"] * b * slope, inputs["grad"] * value], 1)

    if case.dbias:
        vectors["dbias"] = y.sum(0) * (inputs["scale"] if case.op == "transpose" else 1)
    if case.fp8 and not case.block and case.op != "transpose":
        vectors |= {"amax": y.abs().max(), "scale_inv": 1 / inputs["scale"]}
    return y, vectors


def _norm_backward(case: Case, inputs: Tensors) -> tuple[Tensor, Tensors]:
    grad, normalized = inputs["grad"], (inputs["x"] - inputs.get("mu", 0)) * inputs["rsigma"]
    weighted = grad * inputs["gamma"]
    dx = weighted - normalized * (weighted * normalized).mean(1, keepdim=True)
    sums = {"dgamma": (grad * normalized).sum(0)}
    if not case.rms:
        dx -= weighted.mean(1, keepdim=True)
        sums["dbeta"] = grad.sum(0)
    return dx * inputs["rsigma"] + inputs.get("add", 0), sums


def _activation(case: Case, x: Tensor) -> tuple[Tensor, Tensor]:
    """The value and the slope of x * sigmoid(u), which is both SiLU and the tanh form of GELU."""
    linear, cubic = (1, 0) if case.silu else (math.sqrt(8 / math.pi), 0.044715)
    gate = torch.sigmoid(linear * x * (1 + cubic * x * x))
    return x * gate, gate + x * gate * (1 - gate) * linear * (1 + 3 * cubic * x * x)
