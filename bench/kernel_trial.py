"""Checks a peer's call, and times it by the method of cli/harness.cpp."""

import functools
import itertools
import statistics
import timeit
from collections.abc import Callable

import torch

from bench import kernel_check, kernel_torch
from bench.kernel_inputs import Tensors, make_set
from bench.kernels import Case
from bench.pool import Job, Setup
from bench.results import Cell
from bench.trial import Trial

Call = Callable[[list[Tensors]], list[Tensors]]

# The bytes that the sets must exceed together, about how many calls make a replay, and the replays.
METHODS = {"cuda": (400_000_000, 12, 11), "cpu": (64_000_000, 3, 5)}
UNTUNED = "cast_many"  # Each of its sizes gets kernels of its own, too many to tune.


@functools.cache
def make_call(provider: str, case: Case) -> Call:
    operation = kernel_torch.compute
    if provider == "liger":
        from bench import kernel_liger  # Late, so that the other peers run without it.

        operation = kernel_liger.compute

    def call(tensors: list[Tensors]) -> list[Tensors]:
        return [kernel_torch.run(case, inputs, operation) for inputs in tensors]

    if provider != "compile":
        return call
    from torch._dynamo import config

    config.recompile_limit = 256  # One for each shape.
    options = {"coordinate_descent_tuning": case.op != UNTUNED}
    compiled: Call = torch.compile(call, fullgraph=True, dynamic=False, options=options)
    return compiled


class KernelTrial(Trial):
    def __init__(self, job: Job, setup: Setup) -> None:
        super().__init__(job, setup)
        torch.set_grad_enabled(False)
        self._call = make_call(job.cell["provider"], job.case)
        torch.manual_seed(0)
        self._size = job.cell["rows"], job.cell["cols"]
        self._inputs = make_set(job.case, *self._size, setup.device)
        self.step()  # Compiles.

    def step(self) -> None:
        self._call(self._inputs)

    def measure(self) -> Cell:
        case, cell = self.job.case, self.job.cell
        rotation_bytes, calls, replays = METHODS[self.setup.device]
        count = min(max(rotation_bytes // cell["bytes"] + 1, 3), 128)
        sets = [self._inputs, *(make_set(case, *self._size, self.setup.device) for _ in range(count - 1))]
        untuned = self.job.contender.compiled and case.op == UNTUNED
        figures: Cell = {"message": "without coordinate-descent tuning"} if untuned else {}
        try:
            for inputs, outputs in zip(sets[0], self._call(sets[0]), strict=True):
                kernel_check.check(case, inputs, outputs)
        except ArithmeticError as error:
            # Timed all the same, as `fuse8 bench` does. PyTorch's CPU kernel sums dgamma in BF16, for one.
            figures = {"status": "failed", "message": str(error)}

        # Whole rounds only: otherwise a set would come round early where two replays meet.
        rotation = sets * max((calls + len(sets) // 2) // len(sets), 1)
        replay = _replay_graph if self.on_gpu else _replay_on_host
        # The list keeps every call's outputs alive. Freed ones would be written again while still cached.
        times = replay(lambda: [self._call(tensors) for tensors in rotation], replays)
        us = statistics.median(times) / len(rotation)
        return figures | {"time_us": us, "gb_per_s": cell["bytes"] / us / 1e3, "score": cell["copy_us"] / us}


def _replay_graph(work: Callable[[], object], replays: int) -> list[float]:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, capture_error_mode="relaxed"):
        outputs = work()
    events = [torch.cuda.Event(enable_timing=True) for _ in range(replays + 1)]
    # Nothing waits in between, so the card never idles while the host launches.
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    del outputs
    return [start.elapsed_time(end) * 1e3 for start, end in itertools.pairwise(events)]


def _replay_on_host(work: Callable[[], object], replays: int) -> list[float]:
    return [seconds * 1e6 for seconds in timeit.repeat(work, "gc.enable()", repeat=replays + 1, number=1)[1:]]
