"""The JSON that steps.py writes, the verdicts on its targets, and its Markdown tables."""

import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from kernel_times import KINDS
from layer_results import Row, read
from results import InputError
from score_tables import markdown
from step_cases import (
    BF16_COMPILED,
    BLOCK,
    COMPILED,
    CONTENDERS,
    DEFAULT,
    MODELS,
    NO_LOGITS,
    TORCHAO,
    Contender,
)

GIB = 2**30

# Its "title", "tokens" and "liger_gib", and the "rows" of its contenders by name.
ModelResult = dict[str, Any]
# "device", "versions", "method", and the "models" by name.
StepRun = dict[str, Any]


@dataclass(frozen=True)
class Verdict:
    target: str
    model: str
    measured: float  # NaN if a figure is missing.
    bound: float
    at_most: bool = False

    @property
    def met(self) -> bool:
        return self.measured <= self.bound if self.at_most else self.measured >= self.bound


def load(paths: list[Path]) -> StepRun:
    """Each model comes whole from the last file that has it, since times compare only within a run."""
    run, *others = (read(path, "steps.py", "models", MODELS.keys()) for path in paths)
    for path, other in zip(paths[1:], others, strict=True):
        for key in ("device", "versions", "method"):
            if other[key] != run[key]:
                raise InputError(f"{path} and {paths[0]} differ in their {key}")
        run["models"] |= other["models"]
    return run


def timed(model: ModelResult) -> dict[str, Row]:
    return {name: row for name, row in model["rows"].items() if "ms" in row}


def figure(model: ModelResult, contender: Contender, key: str = "ms") -> float:
    return float(model["rows"].get(contender.name, {}).get(key, math.nan))


def speed_up(model: ModelResult, contender: Contender) -> float:
    """Over the faster of the two compiled peers. NaN without either, since it may be the faster."""
    peers = [figure(model, BF16_COMPILED), figure(model, TORCHAO)]
    return math.nan if any(map(math.isnan, peers)) else min(peers) / figure(model, contender)


def judge(run: StepRun) -> list[Verdict]:
    """The targets of those of fuse8's contenders that were entered."""
    models = run["models"].values()
    verdicts = [verdict for model in models for verdict in _judge(model)]
    if speed_ups := [speed_up(model, DEFAULT) for model in models if DEFAULT.name in model["rows"]]:
        mean = math.exp(statistics.fmean(map(math.log, speed_ups)))
        verdicts.append(Verdict("Speed-up", "Geometric mean", mean, 1.2))
    return verdicts


def _judge(model: ModelResult) -> list[Verdict]:
    title = model["title"]
    memory = figure(model, DEFAULT, "peak_bytes") / figure(model, TORCHAO, "peak_bytes")
    compiling = figure(model, DEFAULT) / figure(model, COMPILED)
    verdicts = [
        (DEFAULT, Verdict("Speed-up", title, speed_up(model, DEFAULT), 1.15)),
        (DEFAULT, Verdict("Peak memory over torchao's", title, memory, 1.05, at_most=True)),
        (BLOCK, Verdict("Speed-up of the block recipe", title, speed_up(model, BLOCK), 1)),
        (COMPILED, Verdict("Speed compiled over eager", title, compiling, 1)),
    ]
    if limit := model["liger_gib"]:
        peak = figure(model, NO_LOGITS, "peak_bytes") / GIB
        verdicts.append((NO_LOGITS, Verdict("Peak GiB without logits", title, peak, limit, at_most=True)))
    return [verdict for contender, verdict in verdicts if contender.name in model["rows"]]


def _number(value: float, digits: int = 1, unit: str = "") -> str:
    return "–" if math.isnan(value) else f"{value:.{digits}f}{unit}"


def _kind_ms(row: Row, kind: str) -> str:
    kernels = row.get("kernels")
    return _number(sum(kernel["ms"] for kernel in kernels if kernel["kind"] == kind) if kernels else math.nan)


def _notes(model: ModelResult) -> list[str]:
    texts = {
        "error": "failed: `{}`",
        "profile_error": "no profile: `{}`",
        "recompiles": "graphs compiled anew for the full model: {}",
        "graph_breaks": "graph breaks: {}",
        "leftover_gib": "GiB left by earlier models, and not counted: {}",
    }
    return [
        f"{model['title']}, {CONTENDERS[name].title}: {text.format(row[key])}"
        for name, row in model["rows"].items()
        for key, text in texts.items()
        if row.get(key)
    ]


def model_table(model: ModelResult) -> str:
    """All the figures of one model."""
    header = ["ms", "Spread", "Speed-up", "Peak GiB", "Host ms", *KINDS.values(), "Loss", "Gradient norm"]
    body = [
        [
            CONTENDERS[name].title,
            _number(row["ms"]),
            f"{(max(row['rounds_ms']) - min(row['rounds_ms'])) / row['ms']:.1%}",
            _number(speed_up(model, CONTENDERS[name]), 2, "×"),
            _number(row.get("peak_bytes", math.nan) / GIB),
            _number(row.get("host_ms", math.nan)),
            *(_kind_ms(row, kind) for kind in KINDS),
            f"{row['loss']:.3f}",
            f"{row['gradient_norm']:.3f}",
        ]
        for name, row in timed(model).items()
    ]
    return "\n".join([markdown([model["title"], *header], body), *_notes(model)])


def kernels_list(row: Row, count: int) -> str:
    kernels = row["kernels"]
    lines = [f"{sum(kernel['count'] for kernel in kernels)} launches"]
    lines += ["{ms:7.2f} ms {count:4}× {kind:9} {name}".format(**kernel) for kernel in kernels[:count]]
    return "\n".join(lines)


def targets_table(run: StepRun) -> str:
    rows = [
        [
            verdict.target,
            verdict.model,
            _number(verdict.measured, 3),
            f"{'≤' if verdict.at_most else '≥'} {verdict.bound}",
            "met" if verdict.met else "not measured" if math.isnan(verdict.measured) else "missed",
        ]
        for verdict in sorted(judge(run), key=lambda verdict: verdict.target)
    ]
    return markdown(["Target", "Model", "Measured", "Wanted", "Verdict"], rows) if rows else ""


def steps_tables(run: StepRun) -> str:
    """For the docs: a column for each model."""
    models = run["models"].values()
    titles = [model["title"] for model in models]

    def line(title: str, cell: Callable[..., str], *arguments: object) -> list[str]:
        return [title, *(cell(model, *arguments) for model in models)]

    def time_and_peak(model: ModelResult, name: str) -> str:
        ms, peak = (figure(model, CONTENDERS[name], key) for key in ("ms", "peak_bytes"))
        return _number(ms) + ("" if math.isnan(peak) else f" ({peak / GIB:.1f})")

    def share(model: ModelResult, kind: str) -> str:
        return _kind_ms(model["rows"].get(DEFAULT.name, {}), kind)

    entered = [name for name in CONTENDERS if any(name in model["rows"] for model in models)]
    times = [
        line("Tokens a step", lambda model: str(model["tokens"])),
        *(line(CONTENDERS[name].title, time_and_peak, name) for name in entered),
        line("**fuse8's speed-up**", lambda model: f"**{_number(speed_up(model, DEFAULT), 2, '×')}**"),
    ]
    shares = [line(title, share, kind) for kind, title in KINDS.items()]
    versions = ", ".join(f"{package} {version}" for package, version in run["versions"].items())
    parts = [
        f"{run['device']}; {versions}.",
        markdown(["ms (peak GiB)", *titles], times),
        markdown(["Kernels in fuse8's step, ms", *titles], shares),
        run["method"],
    ]
    return "\n\n".join([*parts, *(note for model in models for note in _notes(model))])
