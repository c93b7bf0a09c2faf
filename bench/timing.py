"""The timing method of cli/harness.cpp."""

import itertools
import statistics
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch

from operands import Tensors
from providers import Call


@dataclass(frozen=True)
class Method:
    rotation_bytes: int
    calls: int
    replays: int

    def set_count(self, set_bytes: int) -> int:
        return min(max(self.rotation_bytes // set_bytes + 1, 3), 128)

    def rounds(self, sets: int) -> int:
        """Whole rounds only: otherwise a set would come round early where two replays meet."""
        return max((self.calls + sets // 2) // sets, 1)


METHODS = {"cuda": Method(400_000_000, 12, 11), "cpu": Method(64_000_000, 3, 5)}


def microseconds_per_call(call: Call, sets: list[list[Tensors]], device: str) -> float:
    method = METHODS[device]
    rotation = sets * method.rounds(len(sets))

    # The list keeps every call's outputs alive. Freed ones would be written again while still in the cache.
    def work() -> object:
        return [call(tensors) for tensors in rotation]

    replay = _replay_graph if device == "cuda" else _replay_on_host
    return statistics.median(replay(work, method.replays)) / len(rotation)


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
    times = []
    for _ in range(replays + 1):
        start = time.perf_counter()
        work()
        times.append((time.perf_counter() - start) * 1e6)
    return times[1:]
