"""A process that compiles some jobs and later times them.

What it compiled stays loaded, so nothing is traced twice, and a crash or a hang costs no other worker's jobs.
"""

import multiprocessing
import os
from dataclasses import dataclass
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from cases import Job
from results import Outcome


@dataclass(frozen=True)
class Setup:
    device: str
    input: str
    output: str
    threads: int
    lock_file: Path


class WorkerError(Exception):
    pass


def _serve(pipe: Connection, setup: Setup, jobs: list[Job]) -> None:
    # The workers fill the cores already.
    os.environ["TORCHINDUCTOR_COMPILE_THREADS"] = "1"
    # Imported here, so that only workers load PyTorch.
    from harness import Harness

    harness = Harness(setup, jobs[0].provider)
    pipe.send(harness.describe())
    harness.warm(jobs)
    pipe.send(None)
    while True:
        outcome = harness.measure(pipe.recv())
        try:
            harness.release()
        except RuntimeError:
            pipe.send((outcome, False))
            return
        pipe.send((outcome, True))


class Worker:
    _description: tuple[str, dict[str, str]] | None
    _warm: bool

    def __init__(self, setup: Setup, jobs: list[Job]) -> None:
        self._setup = setup
        self._waiting = list(jobs)
        self._start()

    def describe(self, timeout: float) -> tuple[str, dict[str, str]]:
        """The device's name and the peers' versions."""
        if self._description is None:
            self._description = self._receive(timeout)
        return self._description

    def is_ready(self) -> bool:
        """Whether `measure` can begin at once. A worker that died while warming is ready to say so."""
        try:
            while not self._warm and self._pipe.poll():
                message = self._receive(0)
                self._description = message or self._description
                self._warm = message is None
        except WorkerError:
            return True
        return self._warm

    def measure(self, job: Job, timeout: float) -> Outcome:
        self._waiting.remove(job)
        try:
            self._pipe.send(job)
            outcome, usable = self._receive(timeout)
        except TimeoutError:
            self.stop()
            return Outcome("skipped", "the time limit came while it ran")
        except (WorkerError, ConnectionError):
            self.stop()
            outcome = Outcome("refused", f"its process ended with status {self._process.exitcode}")
            usable = False
        if not usable:
            self.stop()
            # One that never got warm would only die again.
            if self._warm and self._waiting:
                self._start()
        assert isinstance(outcome, Outcome)
        return outcome

    def stop(self) -> None:
        self._process.kill()
        self._process.join()

    def kill(self) -> None:
        """Does not wait, so that many can end side by side."""
        self._process.kill()

    def _start(self) -> None:
        context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork.
        self._pipe, other_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(other_end, self._setup, self._waiting))
        self._process.start()
        other_end.close()
        self._description = None
        self._warm = False

    def _receive(self, timeout: float) -> Any:  # noqa: ANN401
        if not self._pipe.poll(max(timeout, 0)):
            raise TimeoutError
        try:
            return self._pipe.recv()
        except (EOFError, ConnectionError) as error:
            raise WorkerError from error
