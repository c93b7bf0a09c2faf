"""A process for one contender: it has its own peak memory, and a crash or a hang stops no other."""

import importlib
import multiprocessing
import os
import time
import traceback
from multiprocessing.connection import Connection
from typing import Any


class ContenderError(Exception):
    pass


def _serve(pipe: Connection, module: str, settings: tuple[object, ...], compile_threads: int) -> None:
    # Several workers compile at once.
    os.environ.setdefault("TORCHINDUCTOR_COMPILE_THREADS", str(compile_threads))
    # Imported here, so that only workers load PyTorch.
    host = importlib.import_module(module).Host(*settings)
    usable = True
    while usable:
        method, arguments = pipe.recv()
        answer, failure = None, ""
        try:
            answer = getattr(host, method)(*arguments)
        except Exception as error:
            traceback.print_exc(limit=-8)
            failure = _reason(error)
        try:
            host.release()
        except RuntimeError as error:
            failure, usable = failure or _reason(error), False
        pipe.send((answer, failure, usable))


def _reason(error: Exception) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:400]


class Worker:
    """Calls the methods of `module.Host(*settings)`. A call after its process has ended starts another."""

    def __init__(self, module: str, *settings: object, compile_threads: int = 4) -> None:
        self._arguments = module, settings, compile_threads
        self._process: multiprocessing.process.BaseProcess | None = None

    def call(self, method: str, *arguments: object, deadline: float) -> Any:  # noqa: ANN401
        if time.monotonic() >= deadline:
            raise ContenderError("the time limit came first")
        process = self._process or self._start()
        try:
            self._pipe.send((method, arguments))
            if not self._pipe.poll(max(deadline - time.monotonic(), 0)):
                self.kill()
                raise ContenderError(f"the time limit came during '{method}'")
            answer, failure, usable = self._pipe.recv()
        except (EOFError, ConnectionError) as error:
            process.join(1)
            self.kill()
            raise ContenderError(f"its process ended with status {process.exitcode}") from error
        if not usable:
            self.kill()
        if failure:
            raise ContenderError(failure)
        return answer

    def is_running(self) -> bool:
        return self._process is not None

    def kill(self) -> None:
        if self._process:
            self._process.kill()
            self._process = None

    def _start(self) -> multiprocessing.process.BaseProcess:
        context = multiprocessing.get_context("spawn")  # CUDA does not survive a fork.
        self._pipe, other_end = context.Pipe()
        self._process = context.Process(target=_serve, args=(other_end, *self._arguments))
        self._process.start()
        other_end.close()
        return self._process
