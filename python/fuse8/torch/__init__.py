"""FP8 training in PyTorch: `convert(model)`, the layers that it uses, and the operations as functions."""

from fuse8.torch._cast import Cast, Quantized
from fuse8.torch._checkpoint import plain_state_dict
from fuse8.torch._convert import convert
from fuse8.torch._functional import (
    NormResult,
    activate,
    activate_backward,
    activate_backward_dbias,
    compute_amax,
    compute_scale,
    dequantize,
    norm_backward,
    norm_forward,
    quantize,
    quantize_dbias,
    quantize_many,
    swap_first_dims,
    transpose,
    transpose_dbias,
    update_delayed_scales,
)
from fuse8.torch._fused import LayerNormLinear, LayerNormMLP
from fuse8.torch._linear import Linear
from fuse8.torch._norm import LayerNorm, RMSNorm
from fuse8.torch._recipes import BlockScaling, CurrentScaling, DelayedScaling, MXFP8Scaling
from fuse8.torch._state import reuse_weights

__all__ = [
    "BlockScaling",
    "Cast",
    "CurrentScaling",
    "DelayedScaling",
    "LayerNorm",
    "LayerNormLinear",
    "LayerNormMLP",
    "Linear",
    "MXFP8Scaling",
    "NormResult",
    "Quantized",
    "RMSNorm",
    "activate",
    "activate_backward",
    "activate_backward_dbias",
    "compute_amax",
    "compute_scale",
    "convert",
    "dequantize",
    "norm_backward",
    "norm_forward",
    "plain_state_dict",
    "quantize",
    "quantize_dbias",
    "quantize_many",
    "reuse_weights",
    "swap_first_dims",
    "transpose",
    "transpose_dbias",
    "update_delayed_scales",
]
