"""The linear package."""

from rorqual.ops.linear.reference import grouped_linear, linear, quantize, round_to_fp8
from rorqual.ops.linear.weight import (
    FP4_DEEPEST,
    FP4_TILE,
    HalfMatrix,
    Matrix,
    fp4_matrix,
    half_matrix,
    in_large_blocks,
    marked_if_wide,
    stacked,
)

__all__ = [
    "FP4_DEEPEST",
    "FP4_TILE",
    "HalfMatrix",
    "Matrix",
    "fp4_matrix",
    "grouped_linear",
    "half_matrix",
    "in_large_blocks",
    "linear",
    "marked_if_wide",
    "quantize",
    "round_to_fp8",
    "stacked",
]
