"""Times whole training steps of transformers models with fuse8, beside BF16 and torchao."""

import argparse
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any

from bench.pool import contest, run_training
from bench.results import Run
from bench.targets import Target, misses

SECONDS, ROUNDS = 540, 3
_HEADS = ("num_attention_heads", "num_key_value_heads", "head_dim")
SIZES = ("hidden_size", "intermediate_size", "num_hidden_layers", "vocab_size", *_HEADS)
TINY = dict(zip(SIZES, (64, 128, 3, 96, 2, 2, 32), strict=True))
TINY |= {"sliding_window": 8, "num_local_experts": 8, "moe_intermediate_size": 128}


@dataclass(frozen=True)
class Model:
    title: str
    config: dict[str, Any]  # For transformers' `AutoConfig`.
    batch: int = 4
    sequence: int = 2048
    lora_rank: int = 0  # If set, only adapters on every linear layer are trained.

    @property
    def has_experts(self) -> bool:
        return "num_local_experts" in self.config

    def resized(self, **sizes: int) -> "Model":
        """Changes only the sizes that this family has."""
        return replace(self, config={key: sizes.get(key, value) for key, value in self.config.items()})

    def with_layers(self, layers: int) -> "Model":
        """A shallow model still gets a layer with a window and one without."""
        model = self.resized(num_hidden_layers=layers, sliding_window_pattern=min(layers, 6))
        return replace(model, title=f"{self.title}, depth {layers}")

    def tiny(self) -> "Model":
        return replace(self.resized(**TINY), batch=2, sequence=16).with_layers(3)


def _config(family: str, *sizes: int) -> dict[str, Any]:
    return {"model_type": family, "tie_word_embeddings": False, **dict(zip(SIZES, sizes, strict=False))}


# The published shapes. Those with experts have depths that fit one card.
_TIED = {"tie_word_embeddings": True}
_LOCAL = {"sliding_window": 512, "sliding_window_pattern": 6}
_MANY = {"num_local_experts": 128, "num_experts_per_tok": 8, "moe_intermediate_size": 768}
_FEW = {"num_local_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 14336}
CASES = {
    "llama_8b": Model("Llama 8B", _config("llama", 4096, 14336, 32, 128256, 32, 8, 128), batch=2),
    "llama_1b": Model("Llama 1B", _config("llama", 2048, 8192, 16, 128256, 32, 8, 64) | _TIED),
    "qwen3": Model("Qwen3 0.6B", _config("qwen3", 1024, 3072, 28, 151936, 16, 8, 128) | _TIED),
    "gemma3": Model("Gemma 3 1B", _config("gemma3_text", 1152, 6912, 26, 262144, 4, 1, 256) | _TIED | _LOCAL),
    "olmo2": Model("OLMo 2 1B", _config("olmo2", 2048, 8192, 16, 100352, 16, 16, 128)),
    "pythia": Model("Pythia 1.4B", _config("gpt_neox", 2048, 8192, 24, 50304, 16)),
    "qwen3_moe": Model("Qwen3-MoE, 8 layers", _config("qwen3_moe", 2048, 768, 8, 151936, 32, 4, 128) | _MANY),
    "mixtral": Model("Mixtral, 4 layers", _config("mixtral", 4096, 14336, 4, 32000, 32, 8, 128) | _FEW),
}
CASES["lora"] = replace(CASES["llama_8b"], title="Llama 8B, LoRA", lora_rank=16)
SPECIAL = ("qwen3_moe", "mixtral", "lora")  # The rest are dense, and trained in full.
IN_FULL = ("bf16", "bf16_compiled", "torchao", "fuse8", "no_logits", "block", "fuse8_compiled")
WITH_LORA = ("bf16", "bf16_compiled", "frozen")
ENTRANTS = (*IN_FULL, "frozen")

YARDSTICK = ("bf16_compiled", "torchao")
# The contenders with default settings, and their peers.
HEADLINES = {"fuse8": YARDSTICK, "frozen": ("bf16_compiled",)}
SPEED_UPS = dict.fromkeys(CASES, 1.15) | {"qwen3_moe": 1.2, "mixtral": 1.4}
# The peaks of the same steps with Liger-Kernel 0.8.7, on an H100.
LIGER_GIB = {"llama_8b": 33.3, "llama_1b": 12.3, "qwen3": 11.2}


def targets_of(case: str, model: Model) -> Iterator[Target]:
    """Those of a contender that takes no part are not judged."""
    for ours, peers in HEADLINES.items():
        yield Target((ours,), peers, SPEED_UPS[case])
    yield Target(("frozen",), HEADLINES["frozen"], 1 / 0.75, "peak_bytes")
    yield Target(("fuse8",), YARDSTICK if model.has_experts else ("torchao",), 1 / 1.05, "peak_bytes")
    yield Target(("block",), YARDSTICK, 1)
    yield Target(("fuse8_compiled",), ("fuse8",), 1)
    if case in LIGER_GIB and model == CASES[case]:
        yield Target(("no_logits",), ("liger",), 1, "peak_bytes", quoted=LIGER_GIB[case] * 2**30)


def targets(models: dict[str, Model]) -> list[tuple[list[str], Target]]:
    found = [([case], target) for case, model in models.items() for target in targets_of(case, model)]
    dense = [case for case in models if case not in SPECIAL]
    return [*found, (dense, Target(("fuse8",), YARDSTICK, 1.2))] if dense else found


def measure(options: argparse.Namespace) -> tuple[Run, list[str]]:
    models, jobs = {}, []
    for case in options.cases:
        model = CASES[case].tiny() if options.tiny or options.device == "cpu" else CASES[case]
        model = models[case] = model.with_layers(options.layers) if options.layers else model
        cell = {"case": case, "group": "step", "title": model.title, "tokens": model.batch * model.sequence}
        entered = WITH_LORA if model.lora_rank else IN_FULL
        jobs += contest(model, cell, [name for name in options.contenders if name in entered])
    run = run_training("bench.step_trial:StepTrial", jobs, options, not options.no_profile)
    return run, misses(run, targets(models)) if options.check else []
