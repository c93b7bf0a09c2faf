"""The models and contenders of steps.py."""

from dataclasses import dataclass, field, replace
from typing import Any

HOST_TOKENS = 256


@dataclass(frozen=True)
class Model:
    title: str
    family: str  # transformers' `model_type`.
    hidden: int
    ffn: int
    layers: int
    heads: int
    kv_heads: int
    head_size: int
    vocabulary: int
    tied: bool = False
    batch: int = 4
    sequence: int = 2048
    window: int = 0  # If set, five layers in six attend to only so many tokens.
    liger_gib: float | None = None  # The peak of the same step with Liger-Kernel 0.8.7, on an H100.

    @property
    def tokens(self) -> int:
        return self.batch * self.sequence

    def with_layers(self, layers: int) -> "Model":
        return replace(self, title=f"{self.title}, depth {layers}", layers=layers, liger_gib=None)

    def tiny(self) -> "Model":
        widths = replace(self, hidden=64, ffn=128, heads=2, kv_heads=2, head_size=32, vocabulary=96)
        return replace(widths, batch=2, sequence=16, window=min(self.window, 8)).with_layers(3)


# The published shapes: width, MLP, layers, heads, KV heads, head size and vocabulary.
MODELS = {
    "llama_8b": Model("Llama 8B", "llama", 4096, 14336, 32, 32, 8, 128, 128256, batch=2, liger_gib=33.3),
    "llama_1b": Model("Llama 1B", "llama", 2048, 8192, 16, 32, 8, 64, 128256, tied=True, liger_gib=12.3),
    "qwen3": Model("Qwen3 0.6B", "qwen3", 1024, 3072, 28, 16, 8, 128, 151936, tied=True, liger_gib=11.2),
    "gemma3": Model("Gemma 3 1B", "gemma3_text", 1152, 6912, 26, 4, 1, 256, 262144, tied=True, window=512),
    "olmo2": Model("OLMo 2 1B", "olmo2", 2048, 8192, 16, 16, 16, 128, 100352),
    "pythia": Model("Pythia 1.4B", "gpt_neox", 2048, 8192, 24, 16, 16, 128, 50304),
}


@dataclass(frozen=True)
class Contender:
    name: str
    title: str
    library: str  # torch, torchao or fuse8.
    compiled: bool = False
    options: dict[str, Any] = field(default_factory=dict)  # For fuse8's `convert`.

    @property
    def compiles_loss(self) -> bool:
        """A converted model has fuse8's own."""
        return self.compiled and self.library != "fuse8"


BF16 = Contender("bf16", "BF16 eager", "torch")
BF16_COMPILED = Contender("bf16_compiled", "BF16 compiled", "torch", compiled=True)
TORCHAO = Contender("torchao", "torchao float8 compiled", "torchao", compiled=True)
DEFAULT = Contender("fuse8", "fuse8", "fuse8")
NO_LOGITS = Contender("no_logits", "fuse8, `logits=False`", "fuse8", options={"logits": False})
BLOCK = Contender("block", "fuse8, block recipe", "fuse8", options={"recipe": "block"})
COMPILED = Contender("fuse8_compiled", "fuse8, then compiled", "fuse8", compiled=True)

PEERS = BF16, BF16_COMPILED, TORCHAO
CONTENDERS = {contender.name: contender for contender in (*PEERS, DEFAULT, NO_LOGITS, BLOCK, COMPILED)}
