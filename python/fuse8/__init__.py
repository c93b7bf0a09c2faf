"""Fused norms, activations and FP8 casts. `fuse8.torch` has the PyTorch layers.

Importing this package needs neither PyTorch nor a GPU driver.
"""

from fuse8 import _core

__all__ = ["__version__"]

__version__: str = _core.version
