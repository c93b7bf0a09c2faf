"""Random inputs for a kernel's case, as in cli/problems/."""

import torch
from torch import Tensor

from bench.kernels import Case

Tensors = dict[str, Tensor]

EPSILON, SCALE, BLOCK = 1e-5, 5.5, 128
DTYPES = {"f32": torch.float32, "f16": torch.float16, "bf16": torch.bfloat16}
DTYPES |= {"e4m3": torch.float8_e4m3fn, "e5m2": torch.float8_e5m2}


def split_rows(rows: int) -> list[int]:
    weights = [1 + 7 * k % 13 for k in range(32)]
    shares: list[int] = []
    for weight in weights[:-1]:
        shares.append(min(max(rows * weight // sum(weights) // 16 * 16, 16), rows - sum(shares)))
    return [share for share in (*shares, rows - sum(shares)) if share > 0]


def make_set(case: Case, rows: int, cols: int, device: str) -> list[Tensors]:
    """The inputs of one call: those of one tensor, or of each in the multi-tensor case."""
    shares = split_rows(rows) if case.op == "cast_many" else [rows]
    return [_make_inputs(case, share, cols, device) for share in shares]


def _make_inputs(case: Case, rows: int, cols: int, device: str) -> Tensors:
    def normal(*size: int) -> Tensor:
        return torch.randn(size, dtype=DTYPES[case.input], device=device)

    x = normal(rows, 2 * cols if case.op == "gated_grad" else cols)
    if case.op in ("cast", "cast_many") and not case.block:
        x[0, :1].fill_(20000)  # Shows whether the cast saturates.
    inputs = {
        "x": x.to(DTYPES[case.output]) if case.op == "transpose" and case.fp8 else x,
        "scale": torch.full((), SCALE, dtype=torch.float32, device=device),
    }
    if case.op in ("norm_backward", "activation_grad", "gated_grad"):
        inputs["grad"] = normal(rows, cols)
    if case.add:
        inputs["add"] = normal(rows, cols)
    if case.op in ("norm_forward", "norm_backward"):
        inputs |= {"gamma": normal(cols), "beta": normal(cols)}
    if case.op == "norm_backward":
        inputs |= row_statistics(x.float(), case.rms)
    return inputs


def row_statistics(x: Tensor, rms: bool) -> Tensors:
    """Columns of shape [rows, 1]."""
    if rms:
        return {"rsigma": torch.rsqrt(x.square().mean(1, keepdim=True) + EPSILON)}
    variance, mu = torch.var_mean(x, 1, correction=0, keepdim=True)
    return {"mu": mu, "rsigma": torch.rsqrt(variance + EPSILON)}
