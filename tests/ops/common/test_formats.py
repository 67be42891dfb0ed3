"""The rounding rules of the FP8 and FP4 formats, and the repacking of FP4 weights."""

import torch

from rorqual.ops.common.formats import FP4_GROUP_SIZE, dequantize_fp4, dequantize_fp8, quantize_fp4, quantize_fp8
from rorqual.ops.linear import repack_fp4_weight

FP4_VALUES = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0, -0.5, -1, -1.5, -2, -3, -4, -6])  # The index is the code.


def test_fp4_rounds_ties_to_the_even_code():
    # Repeating the values fills one group, and the leading 6 makes that group's scale equal to `scale`.
    values = torch.tensor([6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5, 0.26, 0.74, 5.01, -2.5, -3.5, 0, 0, 0]).repeat(2)
    expected = torch.tensor([6, 0, 1, 1, 2, 2, 4, 4, 0.5, 0.5, 6, -2, -4, 0, 0, 0]).repeat(2)
    scale = 2**-9
    codes, exponents = quantize_fp4(values * scale)
    assert torch.equal(dequantize_fp4(codes, exponents), expected * scale)


def test_fp8_scales_round_up_to_a_power_of_two():
    x = torch.tensor([448.0, 449.0, 224.0, 0.0])[:, None].expand(4, 64)
    values, exponents = quantize_fp8(x, group_size=64)
    # A group of zeros counts as having a magnitude of 1e-4, which gives the exponent 105.
    assert exponents.flatten().tolist() == [127, 128, 126, 105]
    assert dequantize_fp8(values, exponents)[:, 0].tolist() == [448, 448, 224, 0]


def test_repacking_an_fp4_weight_keeps_the_checkpoints_values():
    generator = torch.Generator().manual_seed(0)
    packed = torch.randint(256, (3, 128), generator=generator, dtype=torch.uint8)
    exponents = torch.randint(110, 135, (3, 8), generator=generator, dtype=torch.uint8)

    even_channels = FP4_VALUES[packed.long() % 16]
    odd_channels = FP4_VALUES[packed.long() // 16]
    values = torch.stack((even_channels, odd_channels), 2).flatten(1)
    scales = 2.0 ** (exponents.float() - 127)
    expected = values * scales.repeat_interleave(FP4_GROUP_SIZE, 1)
    assert torch.equal(repack_fp4_weight(packed, exponents).dequantize(), expected)
