"""DeepSeek's number formats: e4m3 (FP8) and e2m1 (FP4) values, with one power-of-two scale (E8M0) for each group."""

import torch
from torch import Tensor

FP8_BLOCK = 128  # channels that share a scale in an FP8 matmul
FP8_CACHE_GROUP = 64  # and in a cached latent
FP4_GROUP = 32


def decode_scales(exponents: Tensor) -> Tensor:
    return exponents.view(torch.float8_e8m0fnu).float()


def _scaled_groups(x: Tensor, group: int, largest: float, floor: float) -> tuple[Tensor, Tensor]:
    """Divides each group by the smallest power of two that brings it within `largest`."""
    groups = x.float().unflatten(-1, (-1, group))
    bound = groups.abs().amax(-1).clamp_min(floor) * (1 / largest)
    exponents = ((bound.view(torch.int32) + 0x7FFFFF) >> 23).to(torch.uint8)
    return (groups / decode_scales(exponents)[..., None]).clamp(-largest, largest).flatten(-2), exponents


def _rescale(values: Tensor, exponents: Tensor) -> Tensor:
    groups: Tensor = values.unflatten(-1, (exponents.shape[-1], -1))
    return (groups * decode_scales(exponents)[..., None]).flatten(-2)


def encode_fp8(x: Tensor, group: int) -> tuple[Tensor, Tensor]:
    """Returns e4m3 values and uint8 scales."""
    values, exponents = _scaled_groups(x, group, 448.0, 1e-4)
    return values.to(torch.float8_e4m3fn), exponents


def decode_fp8(values: Tensor, exponents: Tensor) -> Tensor:
    return _rescale(values.view(torch.float8_e4m3fn).float(), exponents)


def encode_fp4(x: Tensor) -> tuple[Tensor, Tensor]:
    """Returns one uint8 code per value, and uint8 scales."""
    values, exponents = _scaled_groups(x, FP4_GROUP, 6.0, 6 * 2.0**-126)
    size = values.abs()
    codes = (values < 0).to(torch.uint8) * 8
    for below, midpoint in enumerate((0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)):
        codes += size >= midpoint if below % 2 else size > midpoint  # a tie goes to the even code
    return codes, exponents


def decode_fp4(codes: Tensor, exponents: Tensor) -> Tensor:
    # In a float16, the same sign, exponent and mantissa bits mean 2^-14 times as much.
    bits = codes.to(torch.int16)
    return _rescale((((bits & 7) << 9) | ((bits & 8) << 12)).view(torch.float16).float() * 2.0**14, exponents)


def pack_nibbles(codes: Tensor) -> Tensor:
    """The even channel takes the low half of a byte."""
    return codes[..., 0::2] | (codes[..., 1::2] << 4)


def unpack_nibbles(packed: Tensor) -> Tensor:
    return torch.stack((packed & 15, packed >> 4), -1).flatten(-2)
