"""Builds one contender's layer, and measures its forward and backward pass."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from bench.contenders import Contender
from bench.layers import Layer
from bench.pool import Job, Setup
from bench.results import Cell
from bench.trial import TrainingTrial, compile_options, convert_with_torchao

DTYPE, EPSILON = torch.bfloat16, 1e-5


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


def count_saved(model: nn.Module, x: Tensor) -> int:
    """Bytes of the distinct storages that autograd keeps, but for the parameters."""
    saved: dict[int, Tensor] = {}

    def pack(tensor: Tensor) -> Tensor:
        # Kept alive, so that no address comes twice.
        # Detached, since the graph holds this hook, and no collector could break a cycle through it.
        kept = saved[tensor.untyped_storage().data_ptr()] = tensor.detach()
        return kept

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        model(x)
    parameters = {parameter.untyped_storage().data_ptr() for parameter in model.parameters()}
    return sum(saved[address].untyped_storage().nbytes() for address in saved.keys() - parameters)


class LayerTrial(TrainingTrial):
    def __init__(self, job: Job, setup: Setup) -> None:
        super().__init__(job, setup)
        layer = job.case
        self._model = build(layer, job.contender, setup.device)
        torch.manual_seed(1)
        self._input = torch.randn(layer.batch, layer.sequence, layer.hidden, dtype=DTYPE, device=setup.device)
        self._output_grad = torch.randn_like(self._input)
        self.leaves = [*self._model.parameters(), self._input.requires_grad_()]
        self.time(5)  # Compiles, gives delayed scaling its amaxes, and lets small chains record their graphs.

    def forward_and_backward(self) -> None:
        self._model(self._input).backward(self._output_grad)

    def measure(self) -> Cell:
        figures = super().measure() | {"host_us": self.host_us()}
        return figures | ({"saved_bytes": count_saved(self._model, self._input)} if self.job.case.ffn else {})
