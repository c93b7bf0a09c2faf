"""What the trials of all suites share: timing, profiling, and the making of peers."""

import math
import re
import statistics
import time
from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor, nn

from bench.pool import Job, Setup
from bench.results import Cell

ROUND_US = 200_000
# The first match counts. Inductor names a kernel after the operators around it, attention among them.
# The grouped GEMMs' names are so long that they arrive mangled.
KINDS = {
    "rest": "^triton_",
    "fuse8": "fuse8(?!.{2}cutlass_gemm)",
    "attention": "flash|fmha|sdpa|attention|cudnn",
    "gemm": "gemm|nvjet|cublas|cutlass",
}


def sum_kernels(launches: Iterable[tuple[int, int, str]]) -> list[dict[str, Any]]:
    """From each launch's start, end (in ns) and name: each kernel's count and time, the largest first."""
    kernels: dict[str, dict[str, Any]] = {}
    busy_until = 0
    for start, end, name in sorted(launches):
        if name not in kernels:
            kind = next((kind for kind, pattern in KINDS.items() if re.search(pattern, name, re.I)), "rest")
            short = re.sub(r"void |(\(anonymous namespace\)|at::native|fuse8|c10)::", "", name)[:150]
            kernels[name] = {"name": short, "kind": kind, "count": 0, "time_us": 0.0}
        kernels[name]["count"] += 1
        # With programmatic dependent launch a kernel starts early and waits, which is not its own time.
        kernels[name]["time_us"] += max(end - max(start, busy_until), 0) / 1e3
        busy_until = max(busy_until, end)
    return sorted(kernels.values(), key=lambda kernel: -kernel["time_us"])


def compile_options(device: str) -> dict[str, Any]:
    """The CPU is for smoke tests, which Inductor would make slow."""
    return {"dynamic": False, "backend": "inductor" if device == "cuda" else "aot_eager"}


def convert_with_torchao(module: nn.Module, device: str) -> None:
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    # The default, one scale per tensor, is its fastest recipe.
    convert_to_float8_training(module, config=Float8LinearConfig(emulate=device == "cpu"))


def empty_cache() -> None:
    """Leaves the card's memory to the other workers. Raises if a fault has spoilt the context."""
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
        torch.cuda.empty_cache()


class Trial(ABC):
    """One contender in one case. It stays loaded until its worker turns to another job."""

    def __init__(self, job: Job, setup: Setup) -> None:
        self.job, self.setup, self.on_gpu = job, setup, setup.device == "cuda"

    @classmethod
    def warm(cls, job: Job, setup: Setup) -> None:
        """Loads and compiles, while other workers do the same."""
        cls(job, setup)

    @abstractmethod
    def step(self) -> None: ...

    @abstractmethod
    def measure(self) -> Cell: ...

    def profile(self) -> Cell:
        """The kernels of one step. On the CPU, its outermost operators."""
        activities = torch.profiler.ProfilerActivity
        activity = activities.CUDA if self.on_gpu else activities.CPU
        self.time(1)  # After a shorter step, fuse8 would guess its scales wrong.
        with torch.profiler.profile(activities=[activity]) as profiler:
            self.time(1)
        # The raw events, since `key_averages` takes longer than the steps do.
        launches = (
            (event.start_ns(), event.end_ns(), event.name())
            for event in profiler.profiler.kineto_results.events()
            if event.device_type().name == activity.name and not event.is_user_annotation()
        )
        return {"kernels": sum_kernels(launches)}

    def time(self, steps: int, wait: bool = True) -> float:
        """Wall microseconds per step."""
        if self.on_gpu:
            torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(steps):
            self.step()
        if self.on_gpu and wait:
            torch.cuda.synchronize()
        return 1e6 * (time.perf_counter() - start) / steps


class TrainingTrial(Trial):
    """Of a forward and a backward pass. A subclass builds its model after this constructor."""

    leaves: list[Tensor]

    def __init__(self, job: Job, setup: Setup) -> None:
        super().__init__(job, setup)
        torch.autograd.set_multithreading_enabled(not job.contender.one_thread)
        self._leftover = torch.cuda.memory_allocated() if self.on_gpu else 0

    @abstractmethod
    def forward_and_backward(self) -> None: ...

    def step(self) -> None:
        for leaf in self.leaves:
            leaf.grad = None
        self.forward_and_backward()

    def measure(self) -> Cell:
        if self.on_gpu:
            torch.cuda.reset_peak_memory_stats()
        steps = math.ceil(ROUND_US / self.time(1))
        rounds = [self.time(steps) for _ in range(self.setup.rounds)]
        figures: Cell = {"time_us": statistics.median(rounds), "rounds_us": rounds}
        if self.on_gpu:
            figures["peak_bytes"] = torch.cuda.max_memory_allocated() - self._leftover
            figures["leftover_gib"] = self._leftover // 2**28 / 4  # Less is the libraries' workspaces.
        norms = [torch.linalg.vector_norm(leaf.grad, dtype=torch.float32) for leaf in self.leaves]
        if not math.isfinite(norm := torch.stack(norms).norm().item()):
            raise ArithmeticError("a gradient is not finite")
        return figures | {"gradient_norm": norm}

    def host_us(self) -> float:
        """The time to enqueue a step, which must be short enough not to fill the queue."""
        return statistics.median([self.time(1, wait=False) for _ in range(4)][1:])
