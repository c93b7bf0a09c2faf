"""What the worker processes of layers.py and steps.py have in common."""

import contextlib
import gc
import importlib
from importlib import metadata
from pathlib import Path
from typing import Any

import torch
from torch import nn

from card_lock import CardLock


def compile_options(device: str) -> dict[str, Any]:
    """The CPU is for smoke tests, which Inductor would make slow."""
    return {"dynamic": False, "backend": "inductor" if device == "cuda" else "aot_eager"}


def convert_with_torchao(module: nn.Module, device: str) -> None:
    from torchao.float8 import Float8LinearConfig, convert_to_float8_training

    # The default, one scale per tensor, is its fastest recipe.
    convert_to_float8_training(module, config=Float8LinearConfig(emulate=device == "cpu"))


class BaseHost:
    def __init__(self, device: str, tuning_lock: Path | None) -> None:
        self._device = device
        torch.set_num_threads(1)
        if tuning_lock and device == "cuda":
            # Workers compile side by side, but a tuner that shared the card would choose by noise.
            tuner = importlib.import_module("torch._inductor.runtime.triton_heuristics").CachingAutotuner
            tuner.bench = CardLock(tuning_lock)(tuner.bench)

    def describe(self) -> dict[str, Any]:
        versions = {"torch": str(torch.__version__)}
        for package in ("fuse8", "triton", "torchao", "transformers"):
            with contextlib.suppress(metadata.PackageNotFoundError):
                versions[package] = metadata.version(package)
        name = torch.cuda.get_device_name() if self._device == "cuda" else "CPU"
        return {"device": name, "versions": versions}

    def unload(self) -> None:
        self.__dict__.pop("_trial", None)
        gc.collect()

    def release(self) -> None:
        """Leaves the card's memory to the other workers. Raises if a fault has spoilt the context."""
        if torch.cuda.is_initialized():
            torch.cuda.synchronize()
            torch.cuda.empty_cache()
