"""Runs jobs in worker processes, which compile side by side and are then timed one at a time.

A process keeps what it compiled and has its own peak memory, and its crash or hang stops no other.
"""

import argparse
import contextlib
import math
import multiprocessing
import os
import tempfile
import time
import traceback
from collections.abc import Hashable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from multiprocessing.connection import Connection
from typing import Any

from bench.contenders import Contender
from bench.results import Cell, InputError, Run, place_of


@dataclass(frozen=True)
class Setup:
    trial: str  # The subclass of `Trial`, as module:class.
    device: str
    rounds: int = 1
    compile_threads: int = 1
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


class WorkerError(Exception):
    """Its arguments are the status and the message for the job's cell."""


def _serve(pipe: Connection, setup: Setup, compiles: bool, lock_path: str) -> None:
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", str(setup.compile_threads if compiles else 1))
    from bench.trial import Host

    host, usable = Host(setup, compiles, lock_path), True
    while usable:
        method, job = pipe.recv()
        answer, failure = None, None
        try:
            answer = host.serve(method, job)
        except Exception as error:
            traceback.print_exc(limit=-8)
            failure = _failure(error)
        try:
            host.release()
        except RuntimeError as error:
            failure, usable = failure or _failure(error), False
        pipe.send((answer, failure, usable))


def _failure(error: Exception) -> tuple[str, str]:
    status = "failed" if isinstance(error, ArithmeticError) else "refused"
    return status, " ".join(f"{type(error).__name__}: {error}".split())[:400]


class Worker:
    """A call after its process has ended starts another."""

    def __init__(self, setup: Setup, lock_path: str) -> None:
        self._setup, self._lock_path = setup, lock_path
        self.process: multiprocessing.process.BaseProcess | None = None

    def call(self, method: str, job: Job, deadline: float) -> Any:  # noqa: ANN401
        if time.monotonic() >= deadline:
            raise WorkerError("refused", "the time limit came first")
        process = self.process or self._start(job.contender.compiled)
        try:
            self._pipe.send((method, job))
            if not self._pipe.poll(max(deadline - time.monotonic(), 0)):
                self.kill()
                raise WorkerError("refused", f"the time limit came during '{method}'")
            answer, failure, usable = self._pipe.recv()
        except (EOFError, ConnectionError) as error:
            process.join(1)
            self.kill()
            raise WorkerError("refused", f"its process ended with status {process.exitcode}") from error
        if not usable:
            self.kill()
        if failure:
            raise WorkerError(*failure)
        return answer

    def kill(self) -> None:
        if process := self.process:
            process.kill()
            self.process = None

    def _start(self, compiles: bool) -> multiprocessing.process.BaseProcess:
        context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork.
        self._pipe, other_end = context.Pipe()
        process = context.Process(target=_serve, args=(other_end, self._setup, compiles, self._lock_path))
        process.start()
        other_end.close()
        self.process = process
        return process


class Pool:
    """Adds the jobs' cells to a run and fills them in. A `share` is one of the time limit."""

    def __init__(self, run: Run, jobs: list[Job], setup: Setup, options: argparse.Namespace) -> None:
        if not jobs:
            raise InputError("none of these contenders takes part in these cases")
        self._run, self._options, self._start = run, options, time.monotonic()
        self._deadline = self._start + options.time_limit
        self._lock_file = tempfile.NamedTemporaryFile()  # noqa: SIM115
        self.workers = {job.process: Worker(setup, self._lock_file.name) for job in jobs}
        run.cells += [job.cell for job in jobs]
        self.save()  # Shows now whether it can be written.

    def start_warming(self, jobs: list[Job], share: float, at_once: int = 0) -> dict[Hashable, Future[None]]:
        """Processes start in the order of their first jobs."""
        deadline = self._start + share * self._options.time_limit

        def warm(process: Hashable) -> None:
            own = [job for job in jobs if job.process == process]
            for job in own:
                if found := self.ask(job, "warm", deadline):
                    self._run.header["device"] = self._run.header["device"] or found["device"]
                    self._run.header["versions"] |= found["versions"]
            if not any(job.is_alive() for job in own):
                self.workers[process].kill()

        self.say(f"warming {len(self.workers)} processes")
        # No `with`, which would wait for every compilation after an interrupt.
        threads = ThreadPoolExecutor(at_once or len(self.workers))
        return {key: threads.submit(warm, key) for key in dict.fromkeys(job.process for job in jobs)}

    def warm(self, jobs: list[Job], share: float, at_once: int = 0) -> None:
        """Waits until every worker is idle, so that none disturbs a timing."""
        for future in self.start_warming(jobs, share, at_once).values():
            future.result()
        if not self._run.header["device"]:
            raise InputError(f"no contender runs on --device {self._options.device}")
        self.say(self._run.describe())

    def ask(self, job: Job, method: str, deadline: float = math.inf) -> Any:  # noqa: ANN401
        """The answer, or None once the job has failed. Its time stands if only the profile fails."""
        try:
            if job.is_alive():
                return self.workers[job.process].call(method, job, min(deadline, self._deadline))
        except WorkerError as error:
            status, message = error.args
            self.say(f"{job}: '{method}' {status}: {message}")
            failure = {"status": status, "message": message}
            job.cell |= {"profile_error": message} if method == "profile" else failure
        return None

    def record(self, job: Job, figures: Cell | None) -> None:
        if figures and job.is_alive():
            job.cell |= {"status": "passed"} | figures
            self.say(f"{job}: {job.cell['status']}, {job.cell['time_us']:,.1f} us")

    def profile(self, jobs: Iterable[Job], seconds: float = math.inf) -> None:
        """Comes last, because a process launches kernels more slowly once it has been profiled."""
        for job in jobs:
            job.cell |= self.ask(job, "profile", time.monotonic() + seconds) or {}

    def unload(self, job: Job) -> None:
        if self.workers[job.process].process:
            with contextlib.suppress(WorkerError):
                self.workers[job.process].call("unload", job, self._deadline)

    def save(self) -> None:
        if self._options.json:
            self._run.save(self._options.json)

    def say(self, text: str) -> None:
        print(f"[{time.monotonic() - self._start:3.0f} s] {text}\n", end="", flush=True)

    def close(self) -> None:
        self._deadline = 0  # Or threads that are still warming would start new processes.
        for worker in self.workers.values():
            worker.kill()
        self._lock_file.close()
        self.save()
