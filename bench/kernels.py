"""Runs `fuse8 bench`, then times PyTorch eager, torch.compile and Liger-Kernel on its core cells."""

import argparse
import os
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from bench.contenders import CONTENDERS
from bench.pool import Job, Setup, run_jobs
from bench.results import HEADLINE, Cell, InputError, Run, shape_of

PEERS = ("eager", "liger", "compile")
TOOL_OPTIONS = ("cases", "shapes", "widths", "input", "output")
CPU_CASES = ("ln_fwd", "ln_bwd", "cast_t")
LIGER_OPS = ("norm_forward", "norm_backward", "gated_grad")
SECONDS = 500
# Keeps freed memory in glibc's heap. Otherwise PyTorch would pay for page faults and fuse8 would not.
KEEP_HEAP = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}


@dataclass(frozen=True)
class Case:
    """A cell's "operation", and the formats of its run."""

    op: str
    rms: bool = False
    silu: bool = False  # Otherwise GELU, in its tanh form.
    block: bool = False  # 1x128 scales, otherwise one per tensor.
    fp8: bool = True  # Otherwise the output has the input's dtype. A transpose's input is FP8 too.
    columnwise: bool = True
    dbias: bool = False
    add: bool = False
    input: str = "bf16"
    output: str = "e4m3"


def run_tool(options: argparse.Namespace) -> tuple[Run, list[str]]:
    """The tool also fails for a wrong result or a missed target, and then still writes its cells."""
    with tempfile.NamedTemporaryFile() as file:
        path = Path(file.name)
        command = [options.tool.absolute(), "bench", "--device", options.device, "--json", path]
        command += [f"--{flag}={vars(options)[flag]}" for flag in TOOL_OPTIONS if vars(options)[flag]]
        command += [f"--{flag}" for flag in ("cudnn", "check") if vars(options)[flag]]
        status = subprocess.run(command).returncode
        fault = f"`fuse8 bench` ended with status {status}; its output above says why"
        if not path.stat().st_size:
            raise InputError(fault)
        return Run.load(path), [fault] if status else []


def takes_part(peer: str, cell: Cell, options: argparse.Namespace) -> bool:
    if "operation" not in cell or "copy_us" not in cell:
        return False
    if options.device == "cpu":
        return peer == "eager" and cell["case"] in CPU_CASES
    if peer == "compile":
        return bool(options.compile_all_shapes) or shape_of(cell) == HEADLINE
    return peer == "eager" or cell["operation"]["op"] in LIGER_OPS


def plan(run: Run, options: argparse.Namespace) -> list[Job]:
    jobs = []
    for peer in options.peers:
        for own in (cell for cell in run.select(provider="fuse8") if takes_part(peer, cell, options)):
            case = Case(**own["operation"], input=run.header["input"], output=run.header["output"])
            # A process for each compiled case, one for each family of Liger's kernels, and one for eager.
            process = peer, {"compile": own["case"], "liger": case.op, "eager": ""}[peer]
            cell = {key: own[key] for key in ("case", "group", "rows", "cols", "shapes", "bytes", "copy_us")}
            jobs.append(Job(case, CONTENDERS[peer], process, cell | {"provider": peer}))
    return jobs


def measure(options: argparse.Namespace) -> tuple[Run, list[str]]:
    if options.json:
        options.json.touch()  # Shows now whether it can be written.
    run, faults = run_tool(options)
    run.save(options.json)
    if not (jobs := plan(run, options)):
        return run, faults
    if on_cpu := options.device == "cpu":
        os.environ.update(KEEP_HEAP)
    setup = Setup(
        "bench.kernel_trial:KernelTrial", options.device, threads=run.header["processors"] if on_cpu else 1
    )
    run_jobs(run, jobs, setup, options, options.profile > 0)
    return run, faults
