"""A process of the pool. It holds one trial at a time, and calls the methods that the pool asks for."""

import contextlib
import fcntl
import gc
import os
import pkgutil
import traceback
import warnings
from collections.abc import Iterator
from importlib import metadata
from multiprocessing.connection import Connection

import torch

from bench.pool import Job, Setup
from bench.results import Cell
from bench.trial import Trial, empty_cache


def _failure(error: Exception) -> Cell:
    traceback.print_exc(limit=-8)
    status = "failed" if isinstance(error, ArithmeticError) else "refused"
    return {"status": status, "error": " ".join(f"{type(error).__name__}: {error}".split())[:400]}


class Worker:
    def __init__(self, setup: Setup, compiles: bool, lock_path: str) -> None:
        self._setup = setup
        self._class: type[Trial] = pkgutil.resolve_name(setup.trial)
        self._trial: Trial | None = None
        self._lock, self._lock_depth = os.open(lock_path, os.O_RDWR), 0
        torch.set_num_threads(setup.threads)
        warnings.filterwarnings("ignore", ".*Profiler clears events")
        if compiles and setup.device == "cuda":
            from torch._inductor.runtime.triton_heuristics import CachingAutotuner

            # Workers compile side by side, but a tuner that shared the card would choose by noise.
            CachingAutotuner.bench = self._own_card()(CachingAutotuner.bench)

    def serve(self, pipe: Connection) -> None:
        usable = True
        while usable:
            method, job = pipe.recv()
            try:
                answer = self._answer(method, job)
            except Exception as error:
                answer = _failure(error)
            try:
                empty_cache()
            except RuntimeError as error:
                answer, usable = answer if "error" in answer else _failure(error), False
            pipe.send((answer, usable))

    def _answer(self, method: str, job: Job) -> Cell:
        if method == "unload":
            self._unload()
            return {}
        if method == "warm":
            self._class.warm(job, self._setup)
            self._unload()
            gc.freeze()  # A full collection over PyTorch's objects takes as long as a step.
            return self._describe()
        with self._own_card():
            if self._trial is None or str(self._trial.job) != str(job):
                self._unload()
                self._trial = self._class(job, self._setup)
            return dict(getattr(self._trial, method)())

    def _describe(self) -> Cell:
        versions = {"torch": str(torch.__version__)}
        for package in ("fuse8", "triton", "torchao", "transformers", "liger_kernel"):
            with contextlib.suppress(metadata.PackageNotFoundError):
                versions[package] = metadata.version(package)
        name = torch.cuda.get_device_name() if self._setup.device == "cuda" else "CPU"
        return {"device": name, "versions": versions}

    def _unload(self) -> None:
        self._trial = None
        gc.collect()
        empty_cache()

    @contextlib.contextmanager
    def _own_card(self) -> Iterator[None]:
        """Reentrant. A file lock, because the system frees that when its holder dies."""
        fcntl.flock(self._lock, fcntl.LOCK_EX)
        self._lock_depth += 1
        try:
            yield
        finally:
            self._lock_depth -= 1
            if self._lock_depth == 0:
                fcntl.flock(self._lock, fcntl.LOCK_UN)
