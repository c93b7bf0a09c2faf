"""What the functions are asked to store, and what they return."""

from dataclasses import KW_ONLY, dataclass

import torch
from torch import Tensor

from fuse8.torch import _native as native
from fuse8.torch._checks import check_choice

SCALINGS = {
    "current": native.CURRENT,
    "delayed": native.PER_TENSOR,
    "block": native.BLOCK_1D,
    "block2d": native.BLOCK_2D,
    "mxfp8": native.MXFP8,
    "mxfp8_2d": native.MXFP8_2D,
}
ONE_SCALE = ("current", "delayed")
MX = ("mxfp8", "mxfp8_2d")
_WITH_RULE = ("current", "block", "block2d")


@dataclass(frozen=True, eq=False)
class Cast:
    """How a function stores its R x C values in FP8.

    Attributes:
        scaling: "current", "delayed", "block" (1 x 128), "block2d" (128 x 128), "mxfp8" or "mxfp8_2d".
        dtype: `torch.float8_e4m3fn` or `torch.float8_e5m2`.
        rowwise: Store the values in their own shape.
        columnwise: Store the C x R transpose; for MXFP8, R x C values that are scaled along the columns.
        scale: What "delayed" multiplies by: one FP32 element.
        amax: For "current", a known amax, such as one reduced over ranks. It saves the pass that finds it.
        power_of_two: For "current" and the block scalings, round each scale down to a power of two.
        amax_epsilon: For the same three, a floor on the amax.
        swizzled: For MXFP8, lay the scales out as cuBLASLt reads them.
    """

    scaling: str = "current"
    _: KW_ONLY
    dtype: torch.dtype = torch.float8_e4m3fn
    rowwise: bool = True
    columnwise: bool = False
    scale: Tensor | None = None
    amax: Tensor | None = None
    power_of_two: bool = False
    amax_epsilon: float = 0.0
    swizzled: bool = False

    def __post_init__(self) -> None:
        check_choice("Cast", "scaling", self.scaling, SCALINGS)
        check_choice("Cast", "dtype", self.dtype, native.FP8)
        if not self.rowwise and not self.columnwise:
            raise ValueError("Cast: rowwise and columnwise are both False, but one of them must be True")
        if self.scaling == "delayed" and self.scale is None:
            raise ValueError("Cast: scale is None, but 'delayed' scaling needs one")
        for name, given, scalings in (
            ("scale", self.scale is not None, ("delayed",)),
            ("amax", self.amax is not None, ("current",)),
            ("power_of_two", self.power_of_two, _WITH_RULE),
            ("amax_epsilon", self.amax_epsilon != 0, _WITH_RULE),
            ("swizzled", self.swizzled, MX),
        ):
            if given:
                check_choice("Cast", f"{name} is set and scaling", self.scaling, scalings)


@dataclass(frozen=True, eq=False, kw_only=True)
class Quantized:
    """FP8 data with its inverse scales. A direction that was not asked for is None.

    Attributes:
        scaling: That of the `Cast`.
        rowwise: The values, in their own shape.
        rowwise_scale_inv: An FP32 scalar, a matrix of FP32 block scales, or one of `float8_e8m0fnu`.
        columnwise: C x R; for MXFP8, R x C.
        columnwise_scale_inv: Like `rowwise_scale_inv`.
        amax: For "current" and "delayed", the largest magnitude before scaling, or the one that was given.
        swizzled: That of the `Cast`.
    """

    scaling: str
    rowwise: Tensor | None = None
    rowwise_scale_inv: Tensor | None = None
    columnwise: Tensor | None = None
    columnwise_scale_inv: Tensor | None = None
    amax: Tensor | None = None
    swizzled: bool = False
