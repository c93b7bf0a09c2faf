"""Runs jobs in worker processes, which compile side by side and are then timed one at a time.

A process keeps what it compiled and has its own peak memory, and its crash or hang stops no other.
"""

import argparse
import math
import multiprocessing
import os
import tempfile
import time
from collections.abc import Hashable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

from bench.contenders import CONTENDERS, Contender
from bench.results import Cell, InputError, Run, place_of

SPAWN = multiprocessing.get_context("spawn")  # CUDA does not survive a fork.
# So that one that hangs leaves time for the rest: compiling's share of the time limit, and one measurement's.
WARMING_SHARE, MEASURING_SHARE = 0.5, 0.15
CORES = len(os.sched_getaffinity(0))


@dataclass(frozen=True)
class Setup:
    trial: str  # The subclass of `Trial`, as module:class.
    device: str
    rounds: int = 1
    threads: int = 1


@dataclass(eq=False)
class Job:
    case: Any
    contender: Contender
    process: Hashable  # Jobs with the same share a worker.
    cell: Cell

    def __str__(self) -> str:
        return f"{place_of(self.cell)}, {self.cell['provider']}"

    def is_alive(self) -> bool:
        return bool(self.cell.get("status", "passed") == "passed")


def _work(pipe: Connection, setup: Setup, compiles: bool, threads: int, lock_path: str) -> None:
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", str(threads if compiles else 1))
    from bench.worker import Worker

    Worker(setup, compiles, lock_path).serve(pipe)


class Pool:
    """Adds the jobs' cells to a run and fills them in."""

    def __init__(self, run: Run, jobs: list[Job], setup: Setup, options: argparse.Namespace) -> None:
        if not jobs:
            raise InputError("none of these contenders takes part in these cases")
        self._run, self._setup, self._options, self._start = run, setup, options, time.monotonic()
        self._deadline = self._start + options.time_limit
        self._lock_file = tempfile.NamedTemporaryFile()  # noqa: SIM115
        self._workers: dict[Hashable, tuple[multiprocessing.process.BaseProcess, Connection]] = {}
        self._processes = {job.process: [own for own in jobs if own.process == job.process] for job in jobs}
        self._threads = max(
            CORES // max(sum(own[0].contender.compiled for own in self._processes.values()), 1), 1
        )
        run.extend(job.cell for job in jobs)
        run.save(options.json)  # Shows now whether it can be written.

    def warm(self) -> None:
        """Waits until every worker is idle, so that none disturbs a timing."""
        deadline, header = self._start + WARMING_SHARE * self._options.time_limit, self._run.header

        def warm(jobs: list[Job]) -> None:
            for job in jobs:
                if found := self.ask(job, "warm", deadline - time.monotonic()):
                    header["device"] = header["device"] or found["device"]
                    header["versions"] |= found["versions"]

        self._say(f"warming {len(self._processes)} processes")
        # The longest compilations first. No `with`, which would wait for all of them after an interrupt.
        order = sorted(
            self._processes.values(),
            key=lambda own: (own[0].contender.library != "torchao", not own[0].contender.compiled),
        )
        list(ThreadPoolExecutor(CORES).map(warm, order))
        if not header["device"]:
            raise InputError(f"no contender runs on --device {self._options.device}")
        self._say(self._run.describe())

    def measure(self, profiles: bool) -> None:
        """Gives each process the card in turn."""
        seconds = MEASURING_SHARE * self._options.time_limit
        for process, jobs in self._processes.items():
            for job in jobs:
                if figures := self.ask(job, "measure", seconds):
                    job.cell |= {"status": "passed"} | figures
                    self._say(f"{job}: {job.cell['status']}, {job.cell['time_us']:,.1f} us")
                self._run.save(self._options.json)
            # A process launches kernels more slowly once it has been profiled. The last job is still loaded.
            for job in reversed(jobs) if profiles else ():
                job.cell |= self.ask(job, "profile", seconds)
            if process in self._workers:  # A killed one gives its memory back too late for the next.
                self._call(jobs[0], "unload", math.inf)
            self.kill(process)

    def ask(self, job: Job, method: str, seconds: float = math.inf) -> Cell:
        """The answer, which is empty once the job has failed. Its time stands if only the profile fails."""
        answer = self._call(job, method, seconds) if job.is_alive() else {}
        if "error" not in answer:
            return answer
        failure = {"status": answer.get("status", "refused"), "message": answer["error"]}
        self._say(f"{job}: '{method}' {failure['status']}: {failure['message']}")
        job.cell |= {"profile_error": answer["error"]} if method == "profile" else failure
        return {}

    def kill(self, process: Hashable) -> None:
        if worker := self._workers.pop(process, None):
            worker[0].kill()

    def close(self) -> None:
        self._deadline = 0  # Or threads that are still warming would start new processes.
        for process in list(self._workers):
            self.kill(process)
        self._lock_file.close()
        self._run.save(self._options.json)

    def _call(self, job: Job, method: str, seconds: float) -> Cell:
        """A call after its process has ended starts another."""
        if (seconds := min(seconds, self._deadline - time.monotonic())) <= 0:
            return {"error": "the time limit came first"}
        process, pipe = self._workers.get(job.process) or self._spawn(job)
        answer, usable = {"error": f"the time limit came during '{method}'"}, False
        try:
            pipe.send((method, job))
            if pipe.poll(seconds):
                answer, usable = pipe.recv()
        except (EOFError, ConnectionError):
            process.join(1)
            answer = {"error": f"its process ended with status {process.exitcode}"}
        if not usable:
            self.kill(job.process)
        return answer

    def _spawn(self, job: Job) -> tuple[multiprocessing.process.BaseProcess, Connection]:
        pipe, other_end = SPAWN.Pipe()
        arguments = other_end, self._setup, job.contender.compiled, self._threads, self._lock_file.name
        process = SPAWN.Process(target=_work, args=arguments)
        process.start()
        other_end.close()
        self._workers[job.process] = process, pipe
        return process, pipe

    def _say(self, text: str) -> None:
        print(f"[{time.monotonic() - self._start:3.0f} s] {text}\n", end="", flush=True)


def run_jobs(run: Run, jobs: list[Job], setup: Setup, options: argparse.Namespace, profiles: bool) -> None:
    with closing(Pool(run, jobs, setup, options)) as pool:
        pool.warm()
        pool.measure(profiles)


def run_training(trial: str, jobs: list[Job], options: argparse.Namespace, profiles: bool) -> Run:
    run = Run({"device": "", "versions": {}})
    run_jobs(run, jobs, Setup(trial, options.device, options.rounds), options, profiles)
    return run


def contest(case: object, cell: Cell, names: list[str]) -> list[Job]:
    """A process for each compiled contender, then one for all the eager ones."""
    return [
        Job(
            case,
            CONTENDERS[name],
            (cell["case"], CONTENDERS[name].compiled and name),
            cell | {"provider": name},
        )
        for name in sorted(names, key=lambda name: not CONTENDERS[name].compiled)
    ]
