"""Fused norms, activations and FP8 casts. `fuse8.torch` has the PyTorch layers.

Importing this package needs neither PyTorch nor a GPU driver.
"""

__all__ = ["__version__"]

__version__: str


def __getattr__(name: str) -> str:
    # The extension waits until it is needed. Loaded before conda's PyTorch, it would bring in the system's
    # libstdc++, which can be too old for that.
    if name == "__version__":
        from fuse8._core import version

        return version
    raise AttributeError(f"module 'fuse8' has no attribute {name!r}")
