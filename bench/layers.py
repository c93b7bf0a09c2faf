"""Times fuse8's PyTorch layers beside BF16 and torchao, forward and backward."""

import argparse
import contextlib
import math
import statistics
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import layer_results
from host_process import ContenderError, Worker
from layer_cases import BF16, COMPARISONS, Comparison, Contender
from layer_results import LayerRun, Row
from layer_tables import comparison_table, targets_table
from results import InputError

METHOD = (
    "A step is a forward and a backward pass with BF16 parameters, weight casts and the input's gradient "
    "included. Each contender has a process of its own; all compile side by side before any is timed, with "
    "`fullgraph=True`. They then take turns on the card for "
    "{rounds} rounds. A turn warms up, then takes the wall time of several steps between two "
    "synchronizations; the tables give the median turn. torchao uses one scale per tensor."
)

# Compiling may take this share of the time limit, so that one that hangs leaves time for the rest.
WARMING_SHARE = 0.6


def parse_arguments(arguments: list[str] | None) -> argparse.Namespace:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    names = ",".join(COMPARISONS)
    add("--only", type=lambda text: text.split(","), default=names, help=f"with commas; {names} by default")
    add("--json", type=Path, metavar="FILE", help="written after every comparison; for report.py --layers")
    add("--check", action="store_true", help="exit with status 1 unless every target is met")
    add("--profile", action="store_true", help="also print fuse8's top kernels and host time per step")
    add("--rounds", type=int, default=5, help="turns of each contender; 5 by default")
    add("--time-limit", type=float, default=400, metavar="SECONDS", help="then skip the rest; 400 by default")
    add("--device", choices=("cuda", "cpu"), default="cuda", help="the CPU is for a smoke test, with --tiny")
    add("--tiny", action="store_true", help="sizes that show only whether everything runs")
    options = parser.parse_args(arguments)
    if unknown := [name for name in options.only if name not in COMPARISONS]:
        parser.error(f"'{unknown[0]}' is none of {', '.join(COMPARISONS)}")
    if options.rounds < 1 or not 0 < options.time_limit < 1e6:
        parser.error("--rounds and --time-limit must be above 0, and the limit below a million")
    if options.device == "cpu" and not options.tiny:
        parser.error("--device cpu needs --tiny")
    return options


class Contest:
    def __init__(self, comparisons: list[Comparison], options: argparse.Namespace, lock_file: Path) -> None:
        self._start = time.monotonic()
        self._options = options
        self._deadline = self._start + options.time_limit
        self._rows: dict[tuple[Comparison, Contender], Row] = {}
        self._workers: dict[tuple[Comparison, Contender], Worker] = {}
        # An eager contender keeps one process throughout. Each compiled model has its own, to save time.
        eager: dict[Contender, Worker] = {}
        for comparison in comparisons:
            for contender in comparison.contenders:
                worker = Worker("layer_trial", contender, options.device, lock_file)
                shared = worker if contender.compiled else eager.setdefault(contender, worker)
                self._workers[comparison, contender] = shared
                self._rows[comparison, contender] = {}

    def say(self, text: str) -> None:
        print(f"[{time.monotonic() - self._start:3.0f} s] {text}\n", end="", flush=True)

    def warm(self) -> dict[str, Any]:
        """Returns the device's name and the libraries' versions."""
        deadline = self._start + WARMING_SHARE * self._options.time_limit

        def warm_worker(worker: Worker) -> dict[str, Any]:
            try:
                description: dict[str, Any] = worker.call("describe", deadline=deadline)
            except ContenderError as error:
                raise InputError(f"PyTorch cannot use --device {self._options.device}: {error}") from error
            for comparison, contender in (key for key, owner in self._workers.items() if owner is worker):
                self._ask(comparison, contender, "warm", comparison, deadline=deadline)
                if contender.compiled and "error" not in self._rows[comparison, contender]:
                    self.say(f"{comparison.name}, {contender}: ready")
            return description

        workers = list(dict.fromkeys(self._workers.values()))
        self.say(f"warming {len(workers)} processes")
        # No `with`, which would wait for every compilation after an interrupt.
        descriptions = list(ThreadPoolExecutor(len(workers)).map(warm_worker, workers))
        return descriptions[0]

    def compare(self, comparison: Comparison) -> dict[str, Any]:
        contenders = comparison.contenders
        facts = {contender: self._ask(comparison, contender, "load", comparison) for contender in contenders}
        turns: dict[Contender, list[float]] = {contender: [] for contender in contenders}
        for round_ in range(self._options.rounds):
            # Both ways round, so that nobody always follows the contender that heats the card most.
            for contender in reversed(contenders) if round_ % 2 else contenders:
                turns[contender].append(self._ask(comparison, contender, "take_turn"))

        samples = {contender: found.pop("sample") for contender, found in facts.items() if found}
        for contender in contenders:
            row, worker = self._rows[comparison, contender], self._workers[comparison, contender]
            if "error" not in row:
                row |= {"ms": statistics.median(turns[contender]), "rounds_ms": turns[contender]}
                row |= facts[contender] | {"one_thread": contender.one_thread}
                if contender != BF16 and BF16 in samples:
                    distance = math.dist(samples[contender], samples[BF16])
                    row["gradient_error"] = distance / math.hypot(*samples[BF16])
            if worker.is_running():
                with contextlib.suppress(ContenderError):
                    worker.call("unload", deadline=self._deadline)
        rows = {str(contender): self._rows[comparison, contender] for contender in contenders}
        return {"title": comparison.title(), "tokens": comparison.tokens, "rows": rows}

    def profile(self, comparison: Comparison) -> None:
        for contender in comparison.contenders:
            row = self._rows[comparison, contender]
            if contender.library == "fuse8" and "ms" in row:
                try:
                    worker = self._workers[comparison, contender]
                    row["profile"] = worker.call("profile", comparison, deadline=self._deadline)
                except ContenderError as error:
                    row["profile"] = f"no profile: {error}"
                self.say(f"{comparison.name}, {contender}: step {row['ms']:.3f} ms; {row['profile']}")

    def close(self) -> None:
        self._deadline = 0  # Or threads that are still warming would start new processes.
        for worker in self._workers.values():
            worker.kill()

    def _ask(
        self,
        comparison: Comparison,
        contender: Contender,
        method: str,
        *values: object,
        deadline: float = math.inf,
    ) -> Any:  # noqa: ANN401
        """The answer, or None once the contender has failed in this comparison."""
        row, worker = self._rows[comparison, contender], self._workers[comparison, contender]
        if "error" not in row:
            try:
                return worker.call(method, *values, deadline=min(deadline, self._deadline))
            except ContenderError as error:
                row["error"] = str(error)
                self.say(f"{comparison.name}, {contender} failed: {error}")
        return None


def measure(options: argparse.Namespace, lock_file: Path) -> LayerRun:
    comparisons = [c.tiny() if options.tiny else c for c in COMPARISONS.values() if c.name in options.only]
    run: LayerRun = {"method": METHOD.format(rounds=options.rounds), "comparisons": {}}

    def save() -> None:
        if options.json:
            layer_results.save(run, options.json)

    save()  # Shows now whether it can be written.
    with contextlib.closing(Contest(comparisons, options, lock_file)) as contest:
        run |= contest.warm()
        contest.say(f"{run['device']}; {run['versions']}\n{run['method']}\n")
        for comparison in comparisons:
            result = run["comparisons"][comparison.name] = contest.compare(comparison)
            contest.say(f"{comparison_table(result)}\n")
            save()
        # Last, because a process launches kernels more slowly once it has been profiled.
        for comparison in comparisons if options.profile else ():
            contest.profile(comparison)
            save()
    return run


def main(arguments: list[str] | None = None) -> None:
    options = parse_arguments(arguments)
    try:
        with tempfile.TemporaryDirectory() as folder:
            run = measure(options, Path(folder, "lock"))
    except (InputError, OSError) as error:
        sys.exit(f"layers.py: {error}")
    print(targets_table(run))
    if options.check and (unmet := sum(not verdict.met for verdict in layer_results.judge(run))):
        sys.exit(f"layers.py: targets not met: {unmet}")


if __name__ == "__main__":
    main()
