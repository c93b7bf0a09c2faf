"""Builds one contender's layer, and measures its forward and backward pass."""

import math
import statistics
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.nn import functional

from bench.contenders import Contender
from bench.layers import Layer
from bench.pool import Job, Setup
from bench.results import Cell
from bench.trial import Trial, compile_options, convert_with_torchao

DTYPE, EPSILON = torch.bfloat16, 1e-5
# A turn first brings the card to the clock that this contender can sustain, and is then timed.
HEATING_US, TIMED_US, LEAST_TIMED_STEPS = 100_000, 150_000, 3
SAMPLE_SIZE = 4096


class SwiGLU(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        gate, up = x.chunk(2, -1)
        return functional.silu(gate) * up


def _make_module(layer: Layer, contender: Contender) -> nn.Module:
    hidden, ffn, gated = layer.hidden, layer.ffn, layer.gated
    if contender.library == "fuse8":
        import fuse8.torch as f8

        if not ffn:
            return f8.LayerNorm(hidden, EPSILON, dtype=DTYPE)
        kind = {"activation": "swiglu", "norm": "rms"} if gated else {"activation": "gelu", "norm": "layer"}
        options = kind | contender.options
        return f8.LayerNormMLP(hidden, ffn, bias=not gated, eps=EPSILON, dtype=DTYPE, **options)
    norm = (nn.RMSNorm if gated else nn.LayerNorm)(hidden, EPSILON, dtype=DTYPE)
    if not ffn:
        return norm
    up = nn.Linear(hidden, 2 * ffn if gated else ffn, bias=not gated, dtype=DTYPE)
    down = nn.Linear(ffn, hidden, bias=not gated, dtype=DTYPE)
    return nn.Sequential(norm, up, SwiGLU() if gated else nn.GELU("tanh"), down)


def build(layer: Layer, contender: Contender, device: str) -> nn.Module:
    with torch.device(device):
        model = _make_module(layer, contender)
    # The same weights for all: the power that a GEMM draws, and so its speed, depends on the data.
    generator = torch.Generator(device).manual_seed(0)
    for name, parameter in model.named_parameters():
        if parameter.dim() == 2:
            nn.init.normal_(parameter, std=0.02, generator=generator)
        elif name.endswith("bias"):
            nn.init.zeros_(parameter)
    if contender.library == "torchao":
        convert_with_torchao(model, device)
    if contender.compiled:
        model.forward = torch.compile(model.forward, fullgraph=True, **compile_options(device))
    return model.train()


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


class LayerTrial(Trial):
    def __init__(self, job: Job, setup: Setup) -> None:
        super().__init__(job, setup)
        torch.autograd.set_multithreading_enabled(not job.contender.one_thread)
        layer = job.case
        self._model = build(layer, job.contender, setup.device)
        torch.manual_seed(1)
        self._input = torch.randn(layer.batch, layer.sequence, layer.hidden, dtype=DTYPE, device=setup.device)
        self._output_grad = torch.randn_like(self._input)
        self._leaves = [*self._model.parameters(), self._input.requires_grad_()]
        self._turns: list[float] = []
        for _ in range(2):  # The first step compiles, and gives delayed scaling its amaxes.
            self.step()
        self.rest()

    def step(self) -> None:
        self.rest()
        self._model(self._input).backward(self._output_grad)

    def rest(self) -> None:
        for leaf in self._leaves:
            leaf.grad = None

    def measure(self) -> Cell:
        """Memory, and a sample of the gradient that went through the whole model. Also sizes the turns."""
        if self.on_gpu:
            torch.cuda.reset_peak_memory_stats()
        self.step()
        facts: Cell = {"peak_bytes": torch.cuda.max_memory_allocated()} if self.on_gpu else {}
        self._step_us = self.time(1)
        if self._step_us < HEATING_US / 20:  # One step so short is mostly latency.
            self._step_us = self.time(20)
        grad = self._input.grad
        if grad is None or not grad.isfinite().all():
            raise ArithmeticError("the input's gradient is missing or not finite")
        facts["sample"] = grad.flatten()[:: grad.numel() // SAMPLE_SIZE | 1].tolist()
        if self.job.case.ffn:
            facts |= count_saved(self._model, lambda: self._model(self._input))
        return facts

    def take_turn(self) -> Cell:
        self.time(1)  # Takes back the memory that `rest` gave up.
        self.time(math.ceil(HEATING_US / self._step_us))
        self._turns.append(self.time(max(round(TIMED_US / self._step_us), LEAST_TIMED_STEPS)))
        return {"time_us": statistics.median(self._turns), "rounds_us": self._turns}

    def profile(self) -> Cell:
        self.step()
        # With an empty queue no launch waits, so this is the host's time alone.
        return {"host_us": statistics.median(self.time(1, wait=False) for _ in range(5))} | super().profile()
