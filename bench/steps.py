"""Times whole training steps of transformers models with fuse8, beside BF16 and torchao."""

import argparse
import contextlib
import os
import sys
import tempfile
import time
from collections.abc import Collection
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from host_process import ContenderError, Worker
from layer_results import Row, save
from results import InputError
from step_cases import CONTENDERS, HOST_TOKENS, MODELS, TORCHAO, Contender, Model
from step_results import StepRun, judge, kernels_list, model_table, targets_table

METHOD = (
    "A step is the forward pass, loss and backward pass of `AutoModelForCausalLM` with labels: random BF16 "
    "weights, SDPA, no cache, no optimizer, sequences of {sequence}. Its time is wall time with the card to "
    'itself, the median of {rounds} rounds. "Compiled" is each decoder layer under `torch.compile`, and for '
    "the peers the loss too. Heads stay BF16, and torchao uses one scale per tensor. The speed-up is over "
    "the faster of BF16 compiled and torchao compiled. Peak memory includes weights and gradients. The "
    "kernels' times are from one profiled step."
)

# So that one that hangs leaves time for the rest: compiling's share of the time limit, and one measurement's.
WARMING_SHARE = 0.5
MEASURING_SHARE = 0.15

CORES = len(os.sched_getaffinity(0))


def parse_arguments(arguments: list[str] | None) -> argparse.Namespace:
    epilog = f"Host ms is the time to enqueue a step of {HOST_TOKENS} tokens; compiled contenders have none."
    parser = argparse.ArgumentParser(description=__doc__, epilog=epilog)
    add = parser.add_argument

    def add_names(flag: str, known: Collection[str]) -> None:
        def parse(text: str) -> list[str]:
            if unknown := [name for name in text.split(",") if name not in known]:
                raise argparse.ArgumentTypeError(f"'{unknown[0]}' is none of {', '.join(known)}")
            return [name for name in known if name in text.split(",")]

        add(flag, type=parse, default=list(known), help=f"with commas; {','.join(known)} by default")

    add_names("--models", MODELS)
    add_names("--contenders", CONTENDERS)
    add("--layers", type=int, metavar="N", help="in place of each model's own depth, for a quick look")
    add("--json", type=Path, metavar="FILE", help="written as results arrive; for report.py --steps")
    add("--check", action="store_true", help="exit with status 1 unless every target is met")
    add("--kernels", type=int, default=0, metavar="N", help="print each contender's N largest kernels")
    add("--no-profile", action="store_true", help="skip the profiled steps, to save time")
    add("--rounds", type=int, default=3, help="3 by default")
    add("--time-limit", type=float, default=540, metavar="SECONDS", help="then skip the rest; 540 by default")
    add("--device", choices=("cuda", "cpu"), default="cuda", help="the CPU runs tiny models, as a smoke test")
    options = parser.parse_args(arguments)
    if options.rounds < 1 or (options.layers is not None and options.layers < 1):
        parser.error("--rounds and --layers must be above 0")
    if not 0 < options.time_limit < 1e6:
        parser.error("--time-limit must be above 0 and below a million")
    if options.kernels < 0 or (options.kernels and options.no_profile):
        parser.error("--kernels takes a count, and does not go with --no-profile")
    return options


@dataclass
class Job:
    """One process's work: a compiled contender, or all the eager ones of a model."""

    model: Model
    contenders: list[Contender]
    rows: dict[str, Row]  # Of all the model's contenders.
    worker: Worker

    def running(self) -> list[Contender]:
        return [contender for contender in self.contenders if "error" not in self.rows[contender.name]]


class Contest:
    def __init__(self, options: argparse.Namespace, lock_file: Path) -> None:
        self._start = time.monotonic()
        self._options = options
        self._deadline = self._start + options.time_limit
        self._jobs: dict[str, list[Job]] = {}
        self.run: StepRun = {"models": {}}

        contenders = [CONTENDERS[name] for name in options.contenders]
        groups = [[contender] for contender in contenders if contender.compiled]
        groups.append([contender for contender in contenders if not contender.compiled])
        compilers = len(options.models) * (len(groups) - 1)
        threads = max(CORES // max(compilers, 1), 1)
        for name in options.models:
            model = MODELS[name] if options.device == "cuda" else MODELS[name].tiny()
            model = model.with_layers(options.layers) if options.layers else model
            rows: dict[str, Row] = {contender.name: {} for contender in contenders}
            facts = {"title": model.title, "tokens": model.tokens, "liger_gib": model.liger_gib}
            self.run["models"][name] = facts | {"rows": rows}
            self.run["method"] = METHOD.format(sequence=model.sequence, rounds=options.rounds)
            self._jobs[name] = []
            for group in filter(None, groups):
                lock = lock_file if group[0].compiled else None
                worker = Worker("step_trial", options.device, lock, compile_threads=threads if lock else 1)
                self._jobs[name].append(Job(model, group, rows, worker))

    def warm(self) -> None:
        """Compiles side by side. It waits until every worker is idle, so that none disturbs a timing."""
        self._save()  # Shows now whether it can be written.
        jobs = [job for jobs in self._jobs.values() for job in jobs]
        # The longest first.
        jobs.sort(key=lambda job: (TORCHAO not in job.contenders, not job.contenders[0].compiled))
        self._say(f"warming {len(jobs)} processes")
        # No `with`, which would wait for every compilation after an interrupt.
        list(ThreadPoolExecutor(CORES).map(self._warm, jobs))
        if "device" not in self.run:
            raise InputError(f"no contender runs on --device {self._options.device}")
        self._say(f"{self.run['device']}; {self.run['versions']}")

    def measure(self) -> None:
        for name, jobs in self._jobs.items():
            for job in jobs:
                self._measure(job)
            self._say(f"done\n\n{model_table(self.run['models'][name])}\n")

    def close(self) -> None:
        self._deadline = 0  # Or threads that are still warming would start new processes.
        for jobs in self._jobs.values():
            for job in jobs:
                job.worker.kill()

    def _warm(self, job: Job) -> None:
        deadline = self._start + WARMING_SHARE * self._options.time_limit
        for contender in job.contenders:
            self._ask(job, contender, "warm", deadline=deadline)
        if job.running():
            with contextlib.suppress(ContenderError):
                self.run |= job.worker.call("describe", deadline=self._deadline)
            if job.contenders[0].compiled:
                self._say(f"{job.model.title}, {job.contenders[0].title}: compiled")
        else:
            job.worker.kill()

    def _measure(self, job: Job) -> None:
        for contender in job.running():
            row = job.rows[contender.name]
            row |= self._ask(job, contender, "measure", self._options.rounds) or {}
            if "ms" in row:
                self._say(f"{job.model.title}, {contender.title}: {row['ms']:.1f} ms")
            self._save()
        # Last, because a process launches kernels more slowly once it has been profiled.
        # In reverse, because the last model is still loaded.
        for contender in () if self._options.no_profile else reversed(job.running()):
            row = job.rows[contender.name]
            row["kernels"] = self._ask(job, contender, "profile", error_key="profile_error")
            if row["kernels"] and self._options.kernels:
                self._say(f"{job.model.title}, {contender.title}: {kernels_list(row, self._options.kernels)}")
            self._save()
        if job.worker.is_running():
            # A killed process gives its memory back too late for the next one.
            with contextlib.suppress(ContenderError):
                job.worker.call("unload", deadline=self._deadline)
            job.worker.kill()

    def _ask(
        self,
        job: Job,
        contender: Contender,
        method: str,
        *values: object,
        deadline: float | None = None,
        error_key: str = "error",
    ) -> Any:  # noqa: ANN401
        """The answer; or None, with the reason in the contender's row."""
        deadline = deadline or time.monotonic() + MEASURING_SHARE * self._options.time_limit
        try:
            return job.worker.call(
                method, job.model, contender, *values, deadline=min(deadline, self._deadline)
            )
        except ContenderError as error:
            job.rows[contender.name][error_key] = str(error)
            self._say(f"{job.model.title}, {contender.title}: '{method}' failed: {error}")
            return None

    def _save(self) -> None:
        if self._options.json:
            save(self.run, self._options.json)

    def _say(self, text: str) -> None:
        print(f"[{time.monotonic() - self._start:3.0f} s] {text}\n", end="", flush=True)


def main(arguments: list[str] | None = None) -> None:
    options = parse_arguments(arguments)
    try:
        with (
            tempfile.TemporaryDirectory() as folder,
            contextlib.closing(Contest(options, Path(folder, "lock"))) as contest,
        ):
            contest.warm()
            contest.measure()
    except (InputError, OSError) as error:
        sys.exit(f"steps.py: {error}")
    print(targets_table(contest.run))
    if options.check and (unmet := sum(not verdict.met for verdict in judge(contest.run))):
        sys.exit(f"steps.py: targets not met: {unmet}")


if __name__ == "__main__":
    main()
