"""Measures one contender's forward and backward pass in one comparison."""

import gc
import math
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

import layer_models
from host import BaseHost
from kernel_times import shorten
from layer_cases import Comparison, Contender

# A turn first brings the card to the clock that this contender can sustain, and is then timed.
HEATING_SECONDS = 0.1
TIMED_SECONDS = 0.15
LEAST_TIMED_STEPS = 3

SAMPLE_SIZE = 4096
TOP_KERNELS = 14


def count_saved(model: nn.Module, forward: Callable[[], object]) -> dict[str, int]:
    """Bytes of the distinct storages that autograd keeps, by what they hold."""
    saved: dict[int, Tensor] = {}

    def pack(tensor: Tensor) -> Tensor:
        # Kept alive, so that no address comes twice.
        # Detached, since the graph holds this hook, and no collector could break a cycle through it.
        kept = saved[tensor.untyped_storage().data_ptr()] = tensor.detach()
        return kept

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        forward()
    parameters = {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}
    weight_shapes = [sorted(parameter.shape) for parameter in model.parameters() if parameter.dim() == 2]
    counts = {"activation_bytes": 0, "weight_copy_bytes": 0, "parameter_bytes": 0}
    for address, tensor in saved.items():
        is_copy = tensor.element_size() == 1 and sorted(tensor.shape) in weight_shapes
        kind = "parameter" if address in parameters else "weight_copy" if is_copy else "activation"
        counts[f"{kind}_bytes"] += tensor.untyped_storage().nbytes()
    return counts | {"saved_bytes": counts["activation_bytes"] + counts["weight_copy_bytes"]}


class Trial:
    def __init__(self, comparison: Comparison, contender: Contender, device: str) -> None:
        self._kind = comparison.model
        self._on_gpu = device == "cuda"
        self._model = layer_models.build(comparison, contender, device)
        self._leaves: list[Tensor] = list(self._model.parameters())
        self._step_seconds = math.inf

        torch.manual_seed(1)
        shape = comparison.batch, comparison.sequence
        self._input = torch.randn(*shape, comparison.hidden, dtype=layer_models.DTYPE, device=device)
        self._output_grad = torch.randn_like(self._input)
        self._leaves.append(self._input.requires_grad_())

        # The first step compiles, and gives delayed scaling its amaxes.
        for _ in range(2):
            self._step()
        self.rest()

    def inspect(self) -> dict[str, Any]:
        """Memory, and a sample of the gradient that went through the whole model. Also sizes the turns."""
        facts: dict[str, Any] = {}
        if self._on_gpu:
            torch.cuda.reset_peak_memory_stats()
        self._step()
        if self._on_gpu:
            facts["peak_bytes"] = torch.cuda.max_memory_allocated()
        self._step_seconds = self._time(1)
        if self._step_seconds < HEATING_SECONDS / 20:  # One step so short is mostly latency.
            self._step_seconds = self._time(20)

        grad = self._input.grad
        if grad is None or not grad.isfinite().all():
            raise ArithmeticError("the input's gradient is missing or not finite")
        facts["sample"] = grad.flatten()[:: grad.numel() // SAMPLE_SIZE | 1].tolist()
        if self._kind == "mlp":
            facts |= count_saved(self._model, self._forward)
        return facts

    def take_turn(self) -> float:
        """Milliseconds per step."""
        self._time(1)  # Takes back the memory that `rest` gave up.
        self._time(math.ceil(HEATING_SECONDS / self._step_seconds))
        return 1e3 * self._time(max(round(TIMED_SECONDS / self._step_seconds), LEAST_TIMED_STEPS))

    def profile(self) -> str:
        steps = 3
        self._step()
        # With an empty queue no launch waits, so this is the host's time alone.
        host = statistics.median(self._time(1, wait=False) for _ in range(5))
        activity = (
            torch.profiler.ProfilerActivity.CUDA if self._on_gpu else torch.profiler.ProfilerActivity.CPU
        )
        with torch.profiler.profile(activities=[activity], acc_events=True) as profiler:
            self._time(steps)
        events = [
            (event.self_device_time_total if self._on_gpu else event.self_cpu_time_total, event)
            for event in profiler.key_averages()
            if event.device_type.name == activity.name
        ]
        events = sorted(events, key=lambda pair: -pair[0])
        total, launches = sum(us for us, _ in events), sum(event.count for _, event in events)
        lines = [f"host {host * 1e3:.3f} ms; {launches / steps:.0f} kernels, {total / steps / 1e3:.3f} ms"]
        lines += [
            f"{us / steps:9.0f} us {event.count / steps:4.0f}× {shorten(event.key)}"
            for us, event in events[:TOP_KERNELS]
        ]
        return "\n".join(lines)

    def rest(self) -> None:
        for leaf in self._leaves:
            leaf.grad = None

    def _forward(self) -> Tensor:
        return self._model(self._input)

    def _step(self) -> None:
        self.rest()
        self._forward().backward(self._output_grad)

    def _time(self, steps: int, wait: bool = True) -> float:
        """Wall seconds per step."""
        if self._on_gpu:
            torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(steps):
            self._step()
        if self._on_gpu and wait:
            torch.cuda.synchronize()
        return (time.perf_counter() - start) / steps


class Host(BaseHost):
    """What a worker process of layers.py does for its contender."""

    _trial: Trial

    def __init__(self, contender: Contender, device: str, lock_file: Path) -> None:
        super().__init__(device, lock_file if contender.compiled else None)
        self._contender = contender
        torch.autograd.set_multithreading_enabled(not contender.one_thread)

    def warm(self, comparison: Comparison) -> None:
        """Loads and compiles."""
        Trial(comparison, self._contender, self._device)
        gc.collect()

    def load(self, comparison: Comparison) -> dict[str, Any]:
        self._trial = Trial(comparison, self._contender, self._device)
        return self._trial.inspect()

    def take_turn(self) -> float:
        return self._trial.take_turn()

    def profile(self, comparison: Comparison) -> str:
        return Trial(comparison, self._contender, self._device).profile()

    def release(self) -> None:
        if hasattr(self, "_trial"):
            self._trial.rest()
        super().release()
