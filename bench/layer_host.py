"""What a worker process of layers.py does for its contender."""

import contextlib
import gc
import importlib
from dataclasses import replace
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

from card_lock import CardLock
from layer_cases import Comparison, Contender
from layer_trial import Trial


class Host:
    _trial: Trial

    def __init__(self, contender: Contender, device: str, lock_file: Path) -> None:
        self._contender = contender
        self._device = device
        torch.set_num_threads(1)
        torch.autograd.set_multithreading_enabled(not contender.one_thread)
        if contender.compiled and device == "cuda":
            # Workers compile side by side, but a tuner that shared the card would choose by noise.
            tuner = importlib.import_module("torch._inductor.runtime.triton_heuristics").CachingAutotuner
            tuner.bench = CardLock(lock_file)(tuner.bench)

    def describe(self) -> dict[str, Any]:
        versions = {"torch": str(torch.__version__)}
        for package in ("fuse8", "triton", "torchao", "transformers"):
            with contextlib.suppress(metadata.PackageNotFoundError):
                versions[package] = metadata.version(package)
        name = torch.cuda.get_device_name() if self._device == "cuda" else "CPU"
        return {"device": name, "versions": versions}

    def warm(self, comparison: Comparison) -> None:
        """Loads and compiles. One layer and a small head do for that, and let all workers fit the card."""
        Trial(replace(comparison, layers=1, vocabulary=256), self._contender, self._device)
        gc.collect()

    def load(self, comparison: Comparison) -> dict[str, Any]:
        self._trial = Trial(comparison, self._contender, self._device)
        return self._trial.inspect()

    def take_turn(self) -> float:
        return self._trial.take_turn()

    def profile(self, comparison: Comparison) -> str:
        return Trial(comparison, self._contender, self._device).profile()

    def unload(self) -> None:
        self.__dict__.pop("_trial", None)
        gc.collect()

    def release(self) -> None:
        """Leaves the card's memory to the other workers. Raises if a fault has spoilt the context."""
        if hasattr(self, "_trial"):
            self._trial.rest()
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
