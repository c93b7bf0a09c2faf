"""Times fuse8's PyTorch layers beside BF16 and torchao, forward and backward."""

import argparse
from dataclasses import dataclass, replace

from bench.contenders import RECIPES
from bench.pool import contest, run_training
from bench.results import Run
from bench.targets import Target, misses

SECONDS, ROUNDS = 400, 5


@dataclass(frozen=True)
class Layer:
    contenders: tuple[str, ...]
    targets: tuple[Target, ...]
    batch: int = 4
    sequence: int = 2048
    hidden: int = 4096
    ffn: int = 0  # 0 for a lone LayerNorm.
    gated: bool = False  # RMSNorm and SwiGLU without biases, otherwise LayerNorm and GELU with them.

    def title(self) -> str:
        activation = "SwiGLU" if self.gated else "GELU"
        return f"{activation} {self.hidden} → {self.ffn}" if self.ffn else f"`LayerNorm` {self.hidden}"

    def tiny(self) -> "Layer":
        return replace(self, batch=2, sequence=16, hidden=128, ffn=min(self.ffn, 384))


_EAGER = ("bf16", *RECIPES)
_WITH_COMPILED = ("bf16", "bf16_compiled", "torchao", *RECIPES)
_NORMS = ("bf16", "fuse8", "bf16_one_thread", "fuse8_one_thread")  # The host's time decides between these.
_MLP_TARGETS = (
    Target(RECIPES, ("bf16_compiled",), 1.5),
    Target(RECIPES, ("torchao",), 1),
    Target(RECIPES, ("bf16",), 1 / 0.75, "saved_bytes"),
)
# For the default recipe of `convert`, and that of the layers.
_SMALL_TARGETS = Target(("speculative",), ("bf16",), 1.3), Target(("current",), ("bf16",), 1.3)
_HOST_TARGETS = Target(("speculative",), ("bf16",), 1), Target(("current",), ("bf16",), 1)
CASES = {
    "mlp_gelu": Layer(_WITH_COMPILED, _MLP_TARGETS, ffn=16384),
    "mlp_swiglu": Layer(_WITH_COMPILED, _MLP_TARGETS, ffn=14336, gated=True),
    "mlp_small": Layer(_EAGER, _SMALL_TARGETS, batch=2, hidden=2048, ffn=8192),
    # So small that the host's time is the step's.
    "mlp_host": Layer(_EAGER, _HOST_TARGETS, batch=1, sequence=256, hidden=512, ffn=2048),
    "layer_norm": Layer(_NORMS, (Target(("fuse8",), ("bf16",), 1.4),)),
}
ENTRANTS = dict.fromkeys(name for layer in CASES.values() for name in layer.contenders)


def measure(options: argparse.Namespace) -> tuple[Run, list[str]]:
    jobs = []
    for case in options.cases:
        layer = CASES[case].tiny() if options.tiny or options.device == "cpu" else CASES[case]
        cell = {
            "case": case,
            "group": "layer",
            "title": layer.title(),
            "tokens": layer.batch * layer.sequence,
        }
        jobs += contest(layer, cell, [name for name in layer.contenders if name in options.contenders])
    run = run_training("bench.layer_trial:LayerTrial", jobs, options, options.profile > 0)
    targets = [([case], target) for case in options.cases for target in CASES[case].targets]
    return run, misses(run, targets) if options.check else []
