"""Weight matrices as they lie in memory."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rorqual.ops.formats import FP4_GROUP, FP8_BLOCK, decode_fp4, pack_nibbles, unpack_nibbles

FP4_MAX_EXPONENT = 160  # of an FP4 weight's scale: the kernels shift scales to unpack with one multiplication


class Matrix(NamedTuple):
    """[out, in], or a stack of such. The type of `values` tells the format:

    float   no scales.
    e4m3    float32 scales [out / 128, in / 128].
    int16   FP4, as [in / 128, out, 32]. Word w holds channel 32 g + w of its 128 in nibble g, so one nibble of 32
            words is one group, and a kernel unpacks it with no shuffle. int32 scales [in / 128, out] hold the scale
            of group g in byte g.
    """

    values: Tensor
    scales: Tensor | None = None

    @property
    def is_fp4(self) -> bool:
        return self.values.dtype == torch.int16

    @property
    def rows(self) -> int:
        return self.values.shape[-2]

    def select(self, index: int) -> "Matrix":
        return Matrix(self.values[index], None if self.scales is None else self.scales[index])

    def split(self, parts: int) -> "Matrix":
        """A stack of equal runs of rows. Not for FP4."""
        scales = None if self.scales is None else self.scales.unflatten(0, (parts, -1))
        return Matrix(self.values.unflatten(0, (parts, -1)), scales)

    def expand(self) -> Tensor:
        """One matrix in float32."""
        if self.scales is None:
            return self.values.float()
        if self.is_fp4:
            codes = unpack_nibbles(self.values.view(torch.uint8)).unflatten(2, (FP4_GROUP, 4)).permute(1, 0, 3, 2)
            return decode_fp4(codes.flatten(1), self.scales.T.flatten().view(torch.uint8).view(self.rows, -1))
        blocks = self.values.float().view(len(self.scales), FP8_BLOCK, -1, FP8_BLOCK)
        return blocks.mul_(self.scales[:, None, :, None]).view(self.values.shape)


def fp4_matrix(packed: Tensor, exponents: Tensor) -> Matrix:
    """From a checkpoint's uint8 [out, in / 2] and [out, in / 32]."""
    codes = unpack_nibbles(packed).unflatten(1, (-1, 4, FP4_GROUP)).permute(1, 0, 3, 2).contiguous().flatten(2)
    return Matrix(pack_nibbles(codes).view(torch.int16), exponents.view(torch.int32).T.contiguous())


class HalfMatrix(NamedTuple):
    """Weights held in float16 for a float32 product on a CPU, which halves the bytes that a decode step reads."""

    packed: Any  # FBGEMM's own layout
    scale: float


def half_matrix(weight: Tensor) -> HalfMatrix | None:
    """None unless this CPU has the kernel, and float16 holds the weights after a change of exponent.

    It does hold bfloat16 weights, but for the last bits of those under 2^-32 of the largest: far below what a
    float32 sum resolves.
    """
    if torch.backends.quantized.engine not in ("x86", "fbgemm") or not weight.is_cpu:
        return None
    lowest, highest = torch.aminmax(weight)
    largest = max(-float(lowest), float(highest))
    if not 2.0**-60 < largest < 2.0**60:
        return None
    scale = 2.0 ** (math.frexp(largest)[1] - 15)
    scaled = weight.to(torch.float32, copy=True).div_(scale)
    if weight.dtype == torch.float32 and float(scaled.half().float().sub_(scaled).abs_().max()) > 2.0**-24:
        return None
    return HalfMatrix(torch.ops.quantized.linear_prepack_fp16(scaled, None), scale)
