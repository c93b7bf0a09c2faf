"""Builds a contender's model for a comparison. Libraries load late, so that a missing one stops no other."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from host import compile_options, convert_with_torchao
from layer_cases import Comparison, Contender

DTYPE = torch.bfloat16
EPSILON = 1e-5


class SwiGLU(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        gate, up = x.chunk(2, -1)
        return functional.silu(gate) * up


def build(comparison: Comparison, contender: Contender, device: str) -> nn.Module:
    with torch.device(device):
        model = (_norm if comparison.model == "norm" else _mlp)(comparison, contender)
    _draw_weights(model, device)
    if contender.library == "torchao":
        convert_with_torchao(model, device)
    if contender.compiled:
        model.forward = torch.compile(model.forward, fullgraph=True, **compile_options(device))
    return model.train()


def _draw_weights(model: nn.Module, device: str) -> None:
    """The same for every contender: the power that a product draws, and so its speed, depends on the data."""
    generator = torch.Generator(device).manual_seed(0)
    for name, parameter in model.named_parameters():
        if parameter.dim() == 2:
            nn.init.normal_(parameter, std=0.02, generator=generator)
        elif name.endswith("bias"):
            nn.init.zeros_(parameter)


def _norm(comparison: Comparison, contender: Contender) -> nn.Module:
    if contender.library == "fuse8":
        import fuse8.torch as f8

        return f8.LayerNorm(comparison.hidden, EPSILON, dtype=DTYPE)
    return nn.LayerNorm(comparison.hidden, EPSILON, dtype=DTYPE)


def _mlp(comparison: Comparison, contender: Contender) -> nn.Module:
    hidden, ffn, gated = comparison.hidden, comparison.ffn, comparison.gated
    if contender.library == "fuse8":
        import fuse8.torch as f8

        return f8.LayerNormMLP(
            hidden,
            ffn,
            activation="swiglu" if gated else "gelu",
            recipe=contender.recipe,
            norm="rms" if gated else "layer",
            bias=not gated,
            eps=EPSILON,
            dtype=DTYPE,
        )
    return nn.Sequential(
        (nn.RMSNorm if gated else nn.LayerNorm)(hidden, EPSILON, dtype=DTYPE),
        nn.Linear(hidden, 2 * ffn if gated else ffn, bias=not gated, dtype=DTYPE),
        SwiGLU() if gated else nn.GELU("tanh"),
        nn.Linear(ffn, hidden, bias=not gated, dtype=DTYPE),
    )
