"""Weight matrices as they lie in memory."""

import math
from collections.abc import Iterable, Iterator
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from rorqual.heartbeat import record_progress
from rorqual.ops.common.formats import FP4_GROUP_SIZE, dequantize_fp4, unpack_nibbles

_CPU_SLAB_ROWS = 128
_MERGE_SLAB_VALUES = 1 << 21  # larger temporaries would leave gaps among the weights that are loaded after them
_ALL = slice(None)
FP4_TILE_SIZE = 128  # zeros pad the input channels of an FP4 matrix to a multiple of this
FP4_MAX_SCALE_SHIFT = 11  # e4m3 holds any e2m1 value as a normal number, at this many halvings from 2^6 times it


class LinearWeight(NamedTuple):
    """[out, in], or a stack of such. The type of `values` tells the format:

    float   no scales.
    e4m3    float32 scales [out / block, in / block].
    uint8   FP4, as [in / 128, out, 64]. Word w holds channels 4 w to 4 w + 3 of its 128, then those 64 further on, so a
            kernel unpacks it with no shuffle. A group's scale is its row's peak, halved as often as byte g of the
            int32 scales [in / 128, out] says. Zeros pad `in` to a multiple of 128.
    """

    values: Tensor
    scales: Tensor | None = None
    row_max_exponents: Tensor | None = None  # uint8 [out]: the exponent of each FP4 row's largest scale
    has_wide_scales: bool = False  # some group lies deeper than FP4_DEEPEST, so FP8 tensor cores cannot take the values

    @classmethod
    def from_tensors(cls, tensors: list[Tensor]) -> "LinearWeight":
        return cls(**dict(zip(cls._fields, tensors, strict=False)))  # type: ignore[arg-type]

    @property
    def is_fp4(self) -> bool:
        return self.values.dtype == torch.uint8

    @property
    def out_features(self) -> int:
        return self.values.shape[-2]

    @property
    def block_size(self) -> int:
        """Of an FP8 matrix; otherwise 0."""
        return 0 if self.scales is None or self.is_fp4 else self.values.shape[-1] // self.scales.shape[-1]

    @property
    def tensors(self) -> list[Tensor]:
        return [part for part in (self.values, self.scales, self.row_max_exponents) if part is not None]

    def select(self, index: int) -> "LinearWeight":
        scales, peaks = (None if part is None else part[index] for part in (self.scales, self.row_max_exponents))
        return LinearWeight(self.values[index], scales, peaks, self.has_wide_scales)

    def drop_first_rows(self, first: int) -> "LinearWeight":
        """Not for FP4."""
        return LinearWeight(
            self.values[first:], None if self.scales is None else self.scales[first // self.block_size :]
        )

    def split_rows(self, parts: int) -> "LinearWeight":
        """A stack of equal runs of rows. Not for FP4."""
        scales = None if self.scales is None else self.scales.unflatten(0, (parts, -1))
        return LinearWeight(self.values.unflatten(0, (parts, -1)), scales)

    def dequantize(self) -> Tensor:
        """One matrix in float32."""
        if self.scales is None:
            return self.values.float()
        if self.row_max_exponents is not None:
            fours = self.values.view(torch.int16).unflatten(2, (-1, 2)).permute(1, 0, 3, 2).flatten(1)
            exponents = self.row_max_exponents[:, None] - self.scales.T.flatten().view(torch.uint8).view(
                self.out_features, -1
            )
            return dequantize_fp4(unpack_nibbles(fours.view(torch.uint8)), exponents)
        # In a float16, the same bits mean 2^-8 times as much. A CPU does this several times faster than a cast.
        small = (self.values.view(torch.int8).to(torch.int16) << 7).bitwise_and_(~0x4000).view(torch.float16)
        blocks = small.float().view(len(self.scales), self.block_size, -1, self.block_size)
        return blocks.mul_(self.scales[:, None, :, None] * 2.0**8).view(self.values.shape)

    def matmul(self, x: Tensor) -> Tensor:
        """x [T, in] by one matrix, in float32. It is expanded a slab at a time, small enough for a CPU's cache."""
        step, x, products = _CPU_SLAB_ROWS if x.is_cpu else self.out_features, x.float(), []
        for start in range(0, self.out_features, step):
            record_progress()  # a long product on a CPU must not look like a hang
            rows = slice(start, start + step)
            if self.scales is None:
                slab = LinearWeight(self.values[rows])
            elif self.row_max_exponents is not None:
                slab = LinearWeight(self.values[:, rows], self.scales[:, rows], self.row_max_exponents[rows])
            else:
                slab = LinearWeight(
                    self.values[rows], self.scales[start // self.block_size : rows.stop // self.block_size]
                )
            products.append(x @ slab.dequantize()[:, : x.shape[1]].T)
        return torch.cat(products, 1)


def repack_fp4_weight(packed: Tensor, exponents: Tensor) -> LinearWeight:
    """From a checkpoint's uint8 [out, in / 2] and [out, in / 32]. `stacked` finds out whether it is wide."""
    if missing := -exponents.shape[1] % (FP4_TILE_SIZE // FP4_GROUP_SIZE):
        packed, exponents = pad(packed, (0, missing * FP4_GROUP_SIZE // 2)), pad(exponents, (0, missing))
    used = (
        (packed & 0x77).view(len(packed), -1, FP4_GROUP_SIZE // 2).any(2).bool()
    )  # a group of zeros may have any scale
    peaks = (exponents * used).amax(1)
    depths = (peaks[:, None] - exponents) * used
    fours = packed.view(torch.int16).view(len(packed), -1, 2, 16).permute(1, 0, 3, 2).contiguous()
    return LinearWeight(fours.flatten(2).view(torch.uint8), depths.view(torch.int32).T.contiguous(), peaks)


def merge_fp8_blocks(matrix: LinearWeight) -> LinearWeight:
    """FP8 blocks merged to 128 x 128, which tensor cores can sum without stopping, if no row changes by over 2^-16.

    Scales are powers of two, so only weights under 2^-14 of their block's largest lose bits. It changes the
    values in place.
    """
    (rows, columns), merged = matrix.values.shape, 128 // (matrix.block_size or 128)
    if matrix.scales is None or merged == 1 or rows % 128 or columns % 128:
        return matrix
    scales = matrix.scales.view(rows // 128, merged, -1, merged).amax((1, 3))
    step, block = max(_MERGE_SLAB_VALUES // columns // 128, 1) * 128, matrix.block_size

    def slabs(old_scales: Tensor) -> Iterator[tuple[Tensor, Tensor, LinearWeight]]:
        for start in range(0, rows, step):
            values, blocks = matrix.values[start : start + step], scales[start // 128 : (start + step) // 128]
            exact = LinearWeight(values, old_scales[start // block : (start + step) // block]).dequantize()
            rescaled = (exact.view(len(blocks), 128, -1, 128) / blocks[:, None, :, None]).view_as(exact)
            yield values, exact, LinearWeight(rescaled.to(values.dtype), blocks)

    if not scales.is_meta:
        changes = [
            (new.dequantize() - old).norm(dim=1) - 2.0**-16 * old.norm(dim=1) for _, old, new in slabs(matrix.scales)
        ]
        if float(torch.cat(changes).max()) > 0:
            return matrix
        for values, _, new in slabs(matrix.scales):
            values.copy_(new.values)
    return LinearWeight(matrix.values, scales)


def stack_weights(matrices: Iterable[LinearWeight], count: int) -> LinearWeight:
    """Filled in place, so that loading needs no second copy."""
    stacks: list[Tensor] = []
    for index, matrix in enumerate(matrices):
        stacks = stacks or [part.new_empty(count, *part.shape) for part in matrix.tensors]
        for stack, part in zip(stacks, matrix.tensors, strict=True):
            stack[index] = part
    return mark_wide_scales(LinearWeight.from_tensors(stacks))


def mark_wide_scales(stack: LinearWeight, members: slice | list[int] = _ALL) -> LinearWeight:
    if stack.scales is None or not stack.is_fp4 or stack.scales.is_meta:
        return stack
    return stack._replace(has_wide_scales=int(stack.scales[members].view(torch.uint8).max()) > FP4_MAX_SCALE_SHIFT)


class CpuFp16Weight(NamedTuple):
    """Weights held in float16 for a float32 product on a CPU, which halves the bytes that a decode step reads."""

    packed: Any  # FBGEMM's own layout
    scale: float
    out_features: int


def pack_cpu_fp16_weight(weight: Tensor) -> CpuFp16Weight | None:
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
    return CpuFp16Weight(torch.ops.quantized.linear_prepack_fp16(scaled, None), scale, len(weight))
