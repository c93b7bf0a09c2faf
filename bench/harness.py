"""Warms, checks and times jobs, inside a worker process."""

import contextlib
from importlib import metadata
from typing import TYPE_CHECKING

import torch

import operands
import providers
import reference
import timing
from card_lock import CardLock
from cases import Job
from results import Outcome

if TYPE_CHECKING:
    from worker import Setup


def reason(error: Exception) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:400]


class Harness:
    def __init__(self, setup: "Setup", provider: str) -> None:
        self._device = setup.device
        self._formats = operands.DTYPES[setup.input], operands.DTYPES[setup.output]
        self._lock = CardLock(setup.lock_file)
        self._calls: dict[str, providers.Call] = {}
        self._refusals: dict[Job, str] = {}
        torch.set_grad_enabled(False)
        torch.set_num_threads(setup.threads)
        if provider == "compile":
            self._prepare_compiler()

    def describe(self) -> tuple[str, dict[str, str]]:
        """The device's name as `fuse8 bench` gives it, and the peers' versions."""
        versions = {"torch": str(torch.__version__)}
        if self._device == "cpu":
            return "CPU", versions
        for package in ("triton", "liger_kernel"):
            with contextlib.suppress(metadata.PackageNotFoundError):
                versions[package] = metadata.version(package)
        return (torch.cuda.get_device_name() if torch.cuda.is_available() else "no GPU"), versions

    def warm(self, jobs: list[Job]) -> None:
        if jobs[0].provider == "eager":
            # It compiles nothing, and one shape loads most of a case's kernels.
            jobs = list({job.name: job for job in jobs}.values())
        for job in jobs:
            try:
                self._call(job)(self._make_set(job))
            except Exception as error:
                # Remembered, since a compilation takes as long to fail the second time.
                self._refusals[job] = reason(error)
            self.release()

    def measure(self, job: Job) -> Outcome:
        if job in self._refusals:
            return Outcome("refused", self._refusals[job])
        with self._lock:
            try:
                return self._check_and_time(job)
            except Exception as error:
                return Outcome("refused", reason(error))

    def release(self) -> None:
        """Leaves the card's memory to the other workers. Raises if a fault has spoilt the context."""
        if self._device == "cuda" and torch.cuda.is_initialized():
            torch.cuda.synchronize()
            torch.cuda.empty_cache()

    def _check_and_time(self, job: Job) -> Outcome:
        call = self._call(job)
        torch.manual_seed(0)
        sets = [self._make_set(job) for _ in range(timing.METHODS[self._device].set_count(job.least_bytes))]
        untuned = job.provider == "compile" and not providers.is_tuned(job.case)
        status, message = "passed", "without coordinate-descent tuning" if untuned else ""
        try:
            for inputs, outputs in zip(sets[0], call(sets[0]), strict=True):
                reference.check(job.case, inputs, outputs, self._formats[1])
        except reference.MismatchError as error:
            # Timed all the same, as `fuse8 bench` does. PyTorch's CPU kernel sums dgamma in BF16, for one.
            status, message = "failed", str(error)
        return Outcome(status, message, timing.microseconds_per_call(call, sets, self._device))

    def _call(self, job: Job) -> providers.Call:
        if job.name not in self._calls:
            self._calls[job.name] = providers.make_call(job.provider, job.case, *self._formats)
        return self._calls[job.name]

    def _make_set(self, job: Job) -> list[operands.Tensors]:
        return operands.make_set(job.case, job.shape, *self._formats, self._device)

    def _prepare_compiler(self) -> None:
        from torch._dynamo import config
        from torch._inductor.runtime.triton_heuristics import CachingAutotuner

        config.recompile_limit = 256  # One for each shape.
        # Workers compile side by side, but a tuner that shared the card would choose by noise.
        CachingAutotuner.bench = self._lock(CachingAutotuner.bench)
