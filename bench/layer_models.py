"""Builds a contender's model for a comparison. Libraries load late, so that a missing one stops no other."""

import torch
from torch import Tensor, nn
from torch.nn import functional

from layer_cases import Comparison, Contender

DTYPE = torch.bfloat16
EPSILON = 1e-5


class SwiGLU(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        gate, up = x.chunk(2, -1)
        return functional.silu(gate) * up


def build(comparison: Comparison, contender: Contender, device: str) -> nn.Module:
    builders = {"norm": _norm, "mlp": _mlp, "llama": _llama, "llama_lm": _llama}
    with torch.device(device):
        model = builders[comparison.model](comparison, contender)
    _draw_weights(model, device)
    if contender.library == "fuse8" and comparison.model.startswith("llama"):
        import fuse8.torch as f8

        f8.convert(model, recipe=contender.recipe)
    if contender.library == "torchao":
        from torchao.float8 import Float8LinearConfig, convert_to_float8_training

        # The default, one scale per tensor, is its fastest recipe.
        convert_to_float8_training(model, config=Float8LinearConfig(emulate=device == "cpu"))
    if contender.compiled:
        # Decoder layers share one compiled graph, so four take no longer to compile than one.
        for part in model.layers if comparison.model == "llama" else [model]:
            backend = "inductor" if device == "cuda" else "aot_eager"
            part.forward = torch.compile(part.forward, fullgraph=True, dynamic=False, backend=backend)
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


def _llama(comparison: Comparison, _: Contender) -> nn.Module:
    from transformers import AutoModel, AutoModelForCausalLM, LlamaConfig

    with_head = comparison.model == "llama_lm"
    heads = max(comparison.hidden // 128, 4)
    config = LlamaConfig(
        # The stack is fed embeddings, and an unused table would only swell its peak memory.
        vocab_size=comparison.vocabulary if with_head else 16,
        hidden_size=comparison.hidden,
        intermediate_size=comparison.ffn,
        num_hidden_layers=comparison.layers,
        num_attention_heads=heads,
        num_key_value_heads=heads // 4,
        max_position_embeddings=comparison.sequence,
        rms_norm_eps=EPSILON,
        use_cache=False,
    )
    factory = AutoModelForCausalLM if with_head else AutoModel
    return factory.from_config(config, dtype=DTYPE, attn_implementation="sdpa")
