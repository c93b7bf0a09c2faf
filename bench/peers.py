"""Times PyTorch eager, torch.compile and Liger-Kernel on the core cells of a `fuse8 bench` run.

Make that run just before, on the same card: its copy times score the peers.
"""

import argparse
import os
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from cases import CASES, CPU_CASES, LIGER_OPS, Job
from results import (
    HEADLINE,
    OWN,
    REGULAR,
    Cell,
    InputError,
    Outcome,
    Run,
    mean_of,
    peer_cell,
    scores_of,
    shape_of,
)
from worker import Setup, Worker, WorkerError

PROVIDERS = ("eager", "liger", "compile")

# Timing begins after this share of the limit at the latest. Late tuners then take turns with it on the card.
WARMING_SHARE = 1 / 3

# Keeps freed memory in glibc's heap. Otherwise PyTorch would pay for page faults and fuse8 would not.
KEEP_HEAP = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}


def parse_arguments(arguments: list[str] | None) -> argparse.Namespace:
    def words(text: str) -> list[str]:
        return text.split(",")

    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--results", type=Path, required=True, metavar="FILE", help="the JSON of `fuse8 bench`")
    add("--json", type=Path, metavar="FILE", help="where to write it with the peers; in place by default")
    add("--device", choices=("cuda", "cpu"), default="cuda", help="on the CPU, only eager in three cases")
    add("--providers", type=words, default=PROVIDERS, help=f"with commas; {','.join(PROVIDERS)} by default")
    add("--cases", type=words, default=tuple(CASES), help="with commas; every core case by default")
    add("--compile-all-shapes", action="store_true", help=f"run torch.compile at more than {HEADLINE}")
    add("--time-limit", type=float, default=150, metavar="SECONDS", help="then skip the rest; 150 by default")
    options = parser.parse_args(arguments)
    for given, known in ((options.providers, PROVIDERS), (options.cases, CASES)):
        if unknown := [word for word in given if word not in known]:
            parser.error(f"'{unknown[0]}' is none of {', '.join(known)}")
    if not options.time_limit > 0:
        parser.error("--time-limit must be above 0")
    return options


def takes_part(provider: str, cell: Cell, options: argparse.Namespace) -> bool:
    if provider not in options.providers or cell["case"] not in options.cases or "copy_us" not in cell:
        return False
    if options.device == "cpu":
        return provider == "eager" and cell["case"] in CPU_CASES
    if provider == "compile":
        return bool(options.compile_all_shapes) or shape_of(cell) == HEADLINE
    return provider == "eager" or CASES[cell["case"]].op in LIGER_OPS


def plan(run: Run, options: argparse.Namespace) -> dict[Job, Cell]:
    """Each job with fuse8's cell, in the order of importance, which decides what a time limit cuts."""
    jobs = [
        (Job(provider, cell["case"], shape_of(cell), cell["bytes"]), cell)
        for provider in PROVIDERS
        for cell in run.select(OWN, "core")
        if takes_part(provider, cell, options)
    ]
    return dict(sorted(jobs, key=lambda pair: (pair[0].shape != HEADLINE, pair[0].shape not in REGULAR)))


def share_out(jobs: list[Job]) -> list[list[Job]]:
    """A worker for each compiled case, one for each family of Liger's kernels, and one for eager."""
    shares: dict[tuple[str, str], list[Job]] = {}
    for job in jobs:
        part = {"compile": job.name, "liger": job.case.op, "eager": ""}[job.provider]
        shares.setdefault((job.provider, part), []).append(job)
    return list(shares.values())


def confirm_device(run: Run, worker: Worker, timeout: float) -> None:
    try:
        name, versions = worker.describe(timeout)
    except (WorkerError, TimeoutError) as error:
        raise InputError("PyTorch did not load, or not within the time limit") from error
    if name != run.header["device"]:
        raise InputError(f"the results are from {run.header['device']}, but this is {name}")
    run.header["versions"] |= versions


def describe(cell: Cell, own: Cell) -> str:
    text = f"{cell['provider']} {cell['case']} {shape_of(cell)}: {cell['status']}"
    if "score" in cell:
        text += f", {cell['time_us']:.1f} us, score {cell['score']:.2f} (fuse8 {own['score']:.2f})"
    return f"{text}; {cell['message']}" if "message" in cell else text


def measure(run: Run, cells: dict[Job, Cell], workers: dict[Job, Worker], path: Path, limit: float) -> None:
    start = time.monotonic()

    def elapsed() -> float:
        return time.monotonic() - start

    waiting = list(cells)
    confirm_device(run, workers[waiting[0]], limit)
    while elapsed() < WARMING_SHARE * limit and not all(w.is_ready() for w in set(workers.values())):
        time.sleep(0.1)
    late = sum(not worker.is_ready() for worker in set(workers.values()))
    print(f"{elapsed():5.1f} s  timing begins; {late} workers are still warming", flush=True)

    provider = waiting[0].provider
    while waiting and elapsed() < limit:
        job = next((job for job in waiting if workers[job].is_ready()), None)
        if job is None or job.provider != provider:
            run.save(path)
        if job is None:
            time.sleep(0.2)
            continue
        provider = job.provider
        waiting.remove(job)
        cell = peer_cell(cells[job], provider, workers[job].measure(job, limit - elapsed()))
        run.put(cell)
        if job.shape == HEADLINE or run.header["device"] == "CPU" or cell["status"] != "passed":
            print(f"{elapsed():5.1f} s  {describe(cell, cells[job])}", flush=True)

    known = {(cell["provider"], cell["case"], shape_of(cell)) for cell in run.cells}
    for job in waiting:
        if (job.provider, job.name, job.shape) not in known:
            run.put(peer_cell(cells[job], job.provider, Outcome("skipped", "the time limit came first")))
    run.save(path)
    print(f"{elapsed():5.1f} s  wrote {path}; {len(waiting)} cells not reached")


def summarize(run: Run) -> None:
    for provider in run.providers():
        cells = run.select(provider, "core")
        counts = ", ".join(f"{n} {status}" for status, n in Counter(c["status"] for c in cells).items())
        mean = mean_of(scores_of(cells))
        print(f"{provider}: {counts}" + (f"; geometric mean {mean:.3f}" if mean else ""))


def add_peers(options: argparse.Namespace) -> None:
    run = Run.load(options.results)
    on_cpu = options.device == "cpu"
    if on_cpu != (run.header["device"] == "CPU"):
        raise InputError(f"the results are from {run.header['device']}, but --device is {options.device}")
    cells = plan(run, options)
    if not cells:
        raise InputError(f"{options.results} has no cell for these peers and cases")
    path = options.json or options.results
    run.save(path)  # Shows now whether it can be written.
    if on_cpu:
        os.environ.update(KEEP_HEAP)

    workers: dict[Job, Worker] = {}
    with tempfile.TemporaryDirectory() as folder:
        threads = run.header["processors"] if on_cpu else 1
        setup = Setup(
            options.device, run.header["input"], run.header["output"], threads, Path(folder, "lock")
        )
        try:
            for jobs in share_out(list(cells)):
                workers |= dict.fromkeys(jobs, Worker(setup, jobs))
            measure(run, cells, workers, path, options.time_limit)
        finally:
            for worker in set(workers.values()):
                worker.kill()
    summarize(run)


def main(arguments: list[str] | None = None) -> None:
    try:
        add_peers(parse_arguments(arguments))
    except (InputError, OSError) as error:
        sys.exit(f"peers.py: {error}")


if __name__ == "__main__":
    main()
