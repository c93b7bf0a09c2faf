"""A peer's whole call for a case: its operation, then the casts, transposes and sums."""

from collections.abc import Callable

import torch

import casts
import ops_torch
from cases import Case
from operands import Tensors

Call = Callable[[list[Tensors]], list[Tensors]]


def make_call(provider: str, case: Case, dtype: torch.dtype, fp8: torch.dtype) -> Call:
    compute = ops_torch.compute
    if provider == "liger":
        # Imported late, so that the other peers run without it.
        import ops_liger

        compute = ops_liger.compute

    def run(inputs: Tensors) -> Tensors:
        if case.op == "transpose":
            return _transpose(case, inputs, dtype)
        y, outputs = compute(case, inputs)
        if case.dbias:
            outputs["dbias"] = y.sum(0)
        if not case.fp8:
            return {"rowwise": y, **outputs}
        if case.block:
            return {**casts.per_block(y, fp8), **outputs}
        return {**casts.per_tensor(y, inputs["scale"], fp8, case.columnwise), **outputs}

    def call(tensors: list[Tensors]) -> list[Tensors]:
        return [run(inputs) for inputs in tensors]

    if provider != "compile":
        return call
    options = {"coordinate_descent_tuning": is_tuned(case)}
    compiled: Call = torch.compile(call, fullgraph=True, dynamic=False, options=options)
    return compiled


def is_tuned(case: Case) -> bool:
    """Each size in the multi-tensor case gets kernels of its own, too many to tune."""
    return case.op != "cast_many"


def _transpose(case: Case, inputs: Tensors, dtype: torch.dtype) -> Tensors:
    x = inputs["x"]
    outputs = {"columnwise": x.t().contiguous()}
    if case.dbias:
        # Eager PyTorch cannot sum FP8.
        outputs["dbias"] = (x.to(dtype).sum(0, dtype=torch.float32) * inputs["scale"]).to(dtype)
    return outputs
