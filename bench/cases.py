"""The core cases of cli/cases.cpp, and which peer takes part in which."""

from dataclasses import dataclass

from results import Shape


@dataclass(frozen=True)
class Case:
    op: str
    rms: bool = False
    silu: bool = False  # Otherwise GELU, in its tanh form.
    block: bool = False  # 1x128 scales, otherwise one per tensor.
    fp8: bool = True  # Otherwise the output has the input's dtype. A transpose's input is FP8 too.
    columnwise: bool = True
    dbias: bool = False
    add: bool = False


CASES = {
    "ln_fwd": Case("norm_forward", fp8=False, columnwise=False),
    "ln_fwd_fp8": Case("norm_forward", columnwise=False),
    "ln_fwd_fp8_t": Case("norm_forward"),
    "ln_fwd_block_t": Case("norm_forward", block=True),
    "rms_fwd_fp8_t": Case("norm_forward", rms=True),
    "ln_bwd": Case("norm_backward", fp8=False, columnwise=False),
    "ln_bwd_add": Case("norm_backward", fp8=False, columnwise=False, add=True),
    "rms_bwd_add": Case("norm_backward", rms=True, fp8=False, columnwise=False, add=True),
    "transpose_fp8": Case("transpose"),
    "transpose_bf16": Case("transpose", fp8=False),
    "cast_t": Case("cast"),
    "cast_t_block": Case("cast", block=True),
    "cast_t_dbias": Case("cast", dbias=True),
    "fp8_t_dbias": Case("transpose", dbias=True),
    "cast_t_dbias_dgelu": Case("activation_grad", dbias=True),
    "cast_t_dbias_dsilu": Case("activation_grad", silu=True, dbias=True),
    "dgeglu_cast_t": Case("gated_grad"),
    "dswiglu_cast_t": Case("gated_grad", silu=True),
    "multi_cast_t": Case("cast_many"),
}

CPU_CASES = ("ln_fwd", "ln_bwd", "cast_t")
LIGER_OPS = ("norm_forward", "norm_backward", "gated_grad")


@dataclass(frozen=True)
class Job:
    provider: str
    name: str
    shape: Shape
    least_bytes: int

    @property
    def case(self) -> Case:
        return CASES[self.name]


def split_rows(rows: int) -> list[int]:
    """The row counts of multi_cast_t, as in cli/operands.cpp."""
    weights = [1 + 7 * k % 13 for k in range(32)]
    shares: list[int] = []
    for weight in weights[:-1]:
        shares.append(min(max(rows * weight // sum(weights) // 16 * 16, 16), rows - sum(shares)))
    return [share for share in (*shares, rows - sum(shares)) if share > 0]
