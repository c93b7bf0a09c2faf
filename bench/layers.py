"""Times fuse8's PyTorch layers beside BF16 and torchao, forward and backward."""

import argparse
import math
from contextlib import closing
from dataclasses import dataclass, replace

from bench.contenders import CONTENDERS, RECIPES
from bench.pool import Job, Pool, Setup
from bench.results import Run
from bench.targets import Target, misses

SECONDS, ROUNDS = 400, 5
WARMING_SHARE = 0.6  # Of the time limit, so that a compilation that hangs leaves time for the rest.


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


def plan(case: str, options: argparse.Namespace) -> list[Job]:
    layer = CASES[case].tiny() if options.tiny or options.device == "cpu" else CASES[case]
    cell = {"case": case, "group": "layer", "title": layer.title(), "tokens": layer.batch * layer.sequence}
    # An eager contender keeps one process throughout. Each compiled model has its own, to save time.
    return [
        Job(layer, CONTENDERS[name], (name, CONTENDERS[name].compiled and case), cell | {"provider": name})
        for name in layer.contenders
        if name in options.contenders
    ]


def compare(pool: Pool, jobs: list[Job], rounds: int) -> None:
    facts = {job: pool.ask(job, "measure") for job in jobs}
    for round_ in range(rounds):
        # Both ways round, so that nobody always follows the contender that heats the card most.
        for job in reversed(jobs) if round_ % 2 else jobs:
            facts[job] |= pool.ask(job, "take_turn")

    samples = {job.cell["provider"]: found.pop("sample", None) for job, found in facts.items()}
    for job, found in facts.items():
        if job.is_alive() and (plain := samples.get("bf16")):
            found["gradient_error"] = math.dist(samples[job.cell["provider"]], plain) / math.hypot(*plain)
        pool.record(job, found)
        pool.unload(job)


def measure(options: argparse.Namespace) -> tuple[Run, list[str]]:
    run = Run({"device": "", "versions": {}})
    comparisons = [plan(case, options) for case in options.cases]
    jobs = [job for comparison in comparisons for job in comparison]
    setup = Setup("bench.layer_trial:LayerTrial", options.device, compile_threads=4)
    with closing(Pool(run, jobs, setup, options)) as pool:
        pool.warm(jobs, WARMING_SHARE)
        for comparison in comparisons:
            compare(pool, comparison, options.rounds)
            run.save(options.json)
        pool.profile(job for job in jobs if options.profile and job.contender.library == "fuse8")
    targets = [([case], target) for case in options.cases for target in CASES[case].targets]
    return run, misses(run, targets) if options.check else []
