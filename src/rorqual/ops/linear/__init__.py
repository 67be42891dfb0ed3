"""Matmuls of activations with float, FP8 or FP4 weights, and the layouts of those weights."""

from rorqual.ops.linear.fp4_layout import FP4_MAX_SCALE_SHIFT, FP4_TILE_SIZE
from rorqual.ops.linear.reference import grouped_linear, linear, quantize_activations
from rorqual.ops.linear.weight import (
    CpuFp16Weight,
    LinearWeight,
    mark_wide_scales,
    merge_fp8_blocks,
    pack_cpu_fp16_weight,
    repack_fp4_weight,
    stack_weights,
)

__all__ = [
    "FP4_MAX_SCALE_SHIFT",
    "FP4_TILE_SIZE",
    "CpuFp16Weight",
    "LinearWeight",
    "grouped_linear",
    "linear",
    "mark_wide_scales",
    "merge_fp8_blocks",
    "pack_cpu_fp16_weight",
    "quantize_activations",
    "repack_fp4_weight",
    "stack_weights",
]
