"""The layout of an FP4 `LinearWeight`, and the conversions to and from it.

values: [num_tiles, out_features, 64] uint8, for tiles of 128 input channels. In a row of a tile, the 32-bit
    word w holds channels 4w to 4w + 3 and then 64 + 4w to 64 + 4w + 3, so that a kernel unpacks it without a
    shuffle.
scales: [num_tiles, out_features] int32. Byte g is the "shift" of the tile's group g: the group's scale is the
    row's largest scale divided by 2^shift.
row_max_exponents: [out_features] uint8, the e8m0 exponent of each row's largest scale.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from rorqual.ops.common.formats import FP4_GROUP_SIZE, dequantize_fp4, unpack_nibbles

# The input channels of an FP4 matrix are stored in tiles of this size, and zeros pad the last tile.
FP4_TILE_SIZE = 128
# Kernels convert an FP4 value to e4m3 as value * 2^(6 - shift), which is a normal number up to this shift.
FP4_MAX_SCALE_SHIFT = 11


def repack_fp4_tensors(packed: Tensor, exponents: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Converts a checkpoint's FP4 matrix to `values`, `scales` and `row_max_exponents`."""
    out_features = len(packed)
    group_bytes = FP4_GROUP_SIZE // 2
    num_padding_groups = -exponents.shape[1] % (FP4_TILE_SIZE // FP4_GROUP_SIZE)
    if num_padding_groups:
        packed = pad(packed, (0, num_padding_groups * group_bytes))
        exponents = pad(exponents, (0, num_padding_groups))

    # A group of zeros may have any scale, so its scale is ignored. The mask drops the sign bits of both codes.
    is_nonzero = (packed & 0x77).view(out_features, -1, group_bytes).any(2).bool()
    row_max_exponents = (exponents * is_nonzero).amax(1)
    shifts = (row_max_exponents[:, None] - exponents) * is_nonzero

    halves = packed.view(torch.int16).view(out_features, -1, 2, 16)  # Each int16 holds four codes.
    words = halves.permute(1, 0, 3, 2).contiguous()  # [num_tiles, out_features, 16, 2]
    return words.flatten(2).view(torch.uint8), shifts.view(torch.int32).T.contiguous(), row_max_exponents


def dequantize_fp4_tensors(values: Tensor, scales: Tensor, row_max_exponents: Tensor) -> Tensor:
    """Returns a single matrix as [out_features, in_features] float32, with its padding."""
    # Each int16 holds four codes, and the two of a word belong to the two halves of the tile.
    words = values.view(torch.int16).unflatten(2, (-1, 2))  # [num_tiles, out_features, 16, 2]
    packed = words.permute(1, 0, 3, 2).flatten(1).view(torch.uint8)  # [out_features, in_features / 2]
    shifts = scales.T.flatten().view(torch.uint8).view(len(row_max_exponents), -1)
    return dequantize_fp4(unpack_nibbles(packed), row_max_exponents[:, None] - shifts)
