"""Random inputs for a case."""

import torch
from torch import Tensor

from cases import Case, split_rows
from results import Shape

Tensors = dict[str, Tensor]

# As in cli/operands.hpp.
EPSILON = 1e-5
SCALE = 5.5

BLOCK = 128
DTYPES = {
    "f32": torch.float32,
    "f16": torch.float16,
    "bf16": torch.bfloat16,
    "e4m3": torch.float8_e4m3fn,
    "e5m2": torch.float8_e5m2,
}


def make_set(case: Case, shape: Shape, dtype: torch.dtype, fp8: torch.dtype, device: str) -> list[Tensors]:
    """The inputs of one call: those of one tensor, or of each in the multi-tensor case."""
    row_counts = split_rows(shape.rows) if case.op == "cast_many" else [shape.rows]
    return [_make_inputs(case, Shape(rows, shape.cols), dtype, fp8, device) for rows in row_counts]


def _make_inputs(case: Case, shape: Shape, dtype: torch.dtype, fp8: torch.dtype, device: str) -> Tensors:
    def normal(*size: int) -> Tensor:
        return torch.randn(size, dtype=dtype, device=device)

    x = normal(shape.rows, 2 * shape.cols if case.op == "gated_grad" else shape.cols)
    if case.op in ("cast", "cast_many") and not case.block:
        x[0, :1].fill_(20000)  # Shows whether the cast saturates.
    inputs = {
        "x": x.to(fp8) if case.op == "transpose" and case.fp8 else x,
        "scale": torch.full((), SCALE, dtype=torch.float32, device=device),
    }
    if case.op in ("norm_backward", "activation_grad", "gated_grad"):
        inputs["grad"] = normal(*shape)
    if case.add:
        inputs["add"] = normal(*shape)
    if case.op in ("norm_forward", "norm_backward"):
        inputs |= {"gamma": normal(shape.cols), "beta": normal(shape.cols)}
    if case.op == "norm_backward":
        inputs |= row_statistics(x.float(), case.rms)
    return inputs


def row_statistics(x: Tensor, rms: bool) -> Tensors:
    """Columns of shape [rows, 1]."""
    if rms:
        return {"rsigma": torch.rsqrt(x.square().mean(1, keepdim=True) + EPSILON)}
    variance, mu = torch.var_mean(x, 1, correction=0, keepdim=True)
    return {"mu": mu, "rsigma": torch.rsqrt(variance + EPSILON)}
