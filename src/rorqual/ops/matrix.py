"""Weight matrices as they lie in memory."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from rorqual.ops.formats import FP4_GROUP, decode_fp4, pack_nibbles, unpack_nibbles

_CPU_SLAB_ROWS = 128
FP4_MAX_EXPONENT = 160  # of an FP4 weight's scale: the kernels shift scales to unpack with one multiplication


class Matrix(NamedTuple):
    """[out, in], or a stack of such. The type of `values` tells the format:

    float   no scales.
    e4m3    float32 scales [out / block, in / block].
    int16   FP4, as [in / 128, out, 32]. Word w holds channel 32 g + w of its 128 in nibble g, so one nibble of 32
            words is one group, and a kernel unpacks it with no shuffle. int32 scales [in / 128, out] hold the scale
            of group g in byte g. Zeros pad `in` to a multiple of 128.
    """

    values: Tensor
    scales: Tensor | None = None

    @property
    def is_fp4(self) -> bool:
        return self.values.dtype == torch.int16

    @property
    def rows(self) -> int:
        return self.values.shape[-2]

    @property
    def block(self) -> int:
        """Of an FP8 matrix; otherwise 0."""
        return 0 if self.scales is None or self.is_fp4 else self.values.shape[-1] // self.scales.shape[-1]

    def select(self, index: int) -> "Matrix":
        return Matrix(self.values[index], None if self.scales is None else self.scales[index])

    def rows_from(self, first: int) -> "Matrix":
        """Not for FP4."""
        return Matrix(self.values[first:], None if self.scales is None else self.scales[first // self.block :])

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
        # In a float16, the same bits mean 2^-8 times as much. A CPU does this several times faster than a cast.
        small = (self.values.view(torch.int8).to(torch.int16) << 7).bitwise_and_(~0x4000).view(torch.float16)
        blocks = small.float().view(len(self.scales), self.block, -1, self.block)
        return blocks.mul_(self.scales[:, None, :, None] * 2.0**8).view(self.values.shape)

    def times(self, x: Tensor) -> Tensor:
        """x [T, in] by one matrix, in float32. It is expanded a slab at a time, small enough for a CPU's cache."""
        step, x, products = _CPU_SLAB_ROWS if x.is_cpu else self.rows, x.float(), []
        for start in range(0, self.rows, step):
            rows = slice(start, start + step)
            if self.scales is None:
                slab = Matrix(self.values[rows])
            elif self.is_fp4:
                slab = Matrix(self.values[:, rows], self.scales[:, rows])
            else:
                slab = Matrix(self.values[rows], self.scales[start // self.block : rows.stop // self.block])
            products.append(x @ slab.expand()[:, : x.shape[1]].T)
        return torch.cat(products, 1)


def fp4_matrix(packed: Tensor, exponents: Tensor) -> Matrix:
    """From a checkpoint's uint8 [out, in / 2] and [out, in / 32]."""
    if missing := -exponents.shape[1] % 4:
        packed, exponents = pad(packed, (0, missing * FP4_GROUP // 2)), pad(exponents, (0, missing))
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
