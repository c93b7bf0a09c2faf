"""The private names that pickles of earlier releases hold, and what they stand for now."""

import sys
from collections import namedtuple
from types import ModuleType
from typing import Any

import torch
from torch import nn

from fuse8.torch._capture.block import Block
from fuse8.torch._convert import blocks, classes
from fuse8.torch._functional.functions import NormResult
from fuse8.torch._nn.fused import LayerNormLinear, LayerNormMLP
from fuse8.torch._nn.linear import Linear
from fuse8.torch._nn.norm import LayerNorm, RMSNorm
from fuse8.torch._state.history import History
from fuse8.torch._state.layer import LayerState
from fuse8.torch._tensor import Cast, Quantized


def _link(block: nn.Module | None, _route: Any) -> None:
    """A norm once pointed to its block in order to be fused. Now the block's class does that."""
    if block is not None:
        blocks.make_block(block)


_NAMES: dict[str, dict[str, Any]] = {
    "_cast": {"Cast": Cast, "Quantized": Quantized},
    "_delayed": {"History": History},
    "_fused": {"LayerNormLinear": LayerNormLinear, "LayerNormMLP": LayerNormMLP},
    "_hugging_face": {
        "_Conv1D": classes.Conv1D,
        "_GPT2MLP": Block,
        "_GatedMLP": Block,
        "_Link": _link,
        "_Route": namedtuple("_Route", "norm consumer consumer_class layers"),
        "_new_derived": classes.new_derived,
    },
    "_linear": {"Linear": Linear},
    "_norm": {"LayerNorm": LayerNorm, "RMSNorm": RMSNorm},
    "_functional": {"NormResult": NormResult},
    "_state": {"LayerState": LayerState},
}

for _module, _names in _NAMES.items():
    _path = f"fuse8.torch.{_module}"
    vars(sys.modules.setdefault(_path, ModuleType(_path))).update(_names)

# With `weights_only`, a class goes by its present name, so allowing these would not let old files in.
torch.serialization.add_safe_globals(
    [
        (Cast, "fuse8.torch._cast.Cast"),
        (Quantized, "fuse8.torch._cast.Quantized"),
        (NormResult, "fuse8.torch._functional.NormResult"),
    ]
)
