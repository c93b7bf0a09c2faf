"""Sums a profile's kernels by name and by kind."""

import re
from collections.abc import Iterable
from typing import Any

KINDS = {"gemm": "GEMMs", "attention": "Attention", "fuse8": "fuse8", "rest": "Rest"}

# The first match counts. Inductor names a kernel after the operators around it, attention among them.
_PATTERNS = {
    "rest": "^triton_",
    "fuse8": "fuse8",
    "attention": "flash|fmha|sdpa|attention|cudnn",
    "gemm": "gemm|nvjet|cublas|cutlass",
}


def kind_of(kernel: str) -> str:
    return next((kind for kind, pattern in _PATTERNS.items() if re.search(pattern, kernel, re.I)), "rest")


def shorten(kernel: str) -> str:
    for noise in ("void ", "(anonymous namespace)::", "at::native::", "fuse8::", "c10::"):
        kernel = kernel.replace(noise, "")
    return kernel[:150]


def summarize(launches: Iterable[tuple[int, int, str]]) -> list[dict[str, Any]]:
    """From each launch's start, end (in ns) and name: each kernel's count and time, the largest first."""
    kernels: dict[str, dict[str, Any]] = {}
    busy_until = 0
    for start, end, name in sorted(launches):
        if name not in kernels:
            kernels[name] = {"name": shorten(name), "kind": kind_of(name), "count": 0, "ms": 0.0}
        kernels[name]["count"] += 1
        # With programmatic dependent launch a kernel starts early and waits, which is not its own time.
        kernels[name]["ms"] += max(end - max(start, busy_until), 0) / 1e6
        busy_until = max(busy_until, end)
    return sorted(kernels.values(), key=lambda kernel: -kernel["ms"])
