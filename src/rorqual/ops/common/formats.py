"""DeepSeek's number formats: e4m3 (FP8) and e2m1 (FP4) values, with a scale for each group of channels."""

from dataclasses import dataclass

import torch
from torch import Tensor

FP4_GROUP_SIZE = 32
NVFP4_GROUP_SIZE = 16


def exponents_to_scales(exponents: Tensor) -> Tensor:
    return exponents.view(torch.float8_e8m0fnu).float()


def _scale_groups(x: Tensor, group: int, largest: float, floor: float) -> tuple[Tensor, Tensor]:
    """Divides each group by the smallest power of two that brings it within `largest`."""
    groups = x.float().unflatten(-1, (-1, group))
    bound = groups.abs().amax(-1).clamp_min(floor) * (1 / largest)
    exponents = ((bound.view(torch.int32) + 0x7FFFFF) >> 23).to(torch.uint8)
    return (groups / exponents_to_scales(exponents)[..., None]).clamp(-largest, largest).flatten(-2), exponents


def _apply_scales(values: Tensor, scales: Tensor) -> Tensor:
    groups: Tensor = values.unflatten(-1, (scales.shape[-1], -1))
    return (groups * scales[..., None]).flatten(-2)


def quantize_fp8(x: Tensor, group: int) -> tuple[Tensor, Tensor]:
    """Returns e4m3 values and uint8 scales."""
    values, exponents = _scale_groups(x, group, 448.0, 1e-4)
    return values.to(torch.float8_e4m3fn), exponents


def dequantize_fp8(values: Tensor, exponents: Tensor) -> Tensor:
    return _apply_scales(values.view(torch.float8_e4m3fn).float(), exponents_to_scales(exponents))


@dataclass(frozen=True)
class Fp8Activations:
    """Activations as a product with packed weights takes them.

    Kernels always make groups of 128. Scales are powers of two, so a value rounds as it would in a smaller group,
    unless it is under 2^-14 of the largest. That is less than the tensor cores' sums resolve.
    """

    values: Tensor  # e4m3 [T, width]
    scales: Tensor  # float32 [groups, T]
    group_size: int
    dtype: torch.dtype  # that they had, and that the product will have

    @classmethod
    def quantize(cls, x: Tensor, group: int) -> "Fp8Activations":
        values, exponents = quantize_fp8(x, group)
        return cls(values, exponents_to_scales(exponents).T, group, x.dtype)

    @property
    def is_cpu(self) -> bool:
        return self.values.is_cpu

    @property
    def shape(self) -> torch.Size:
        return self.values.shape

    def float(self) -> Tensor:
        return self.values.float() * self.scales.T.repeat_interleave(self.group_size, 1)[:, : self.shape[1]]


def _to_fp4_codes(values: Tensor) -> Tensor:
    size = values.abs()
    codes = (values < 0).to(torch.uint8) * 8
    for below, midpoint in enumerate((0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5.0)):
        codes += size >= midpoint if below % 2 else size > midpoint  # a tie goes to the even code
    return codes


def _from_fp4_codes(codes: Tensor) -> Tensor:
    # In a float16, the same sign, exponent and mantissa bits mean 2^-14 times as much.
    bits = codes.to(torch.int16)
    return (((bits & 7) << 9) | ((bits & 8) << 12)).view(torch.float16).float() * 2.0**14


def quantize_fp4(x: Tensor) -> tuple[Tensor, Tensor]:
    """Returns one uint8 code per value, and uint8 scales."""
    values, exponents = _scale_groups(x, FP4_GROUP_SIZE, 6.0, 6 * 2.0**-126)
    return _to_fp4_codes(values), exponents


def dequantize_fp4(codes: Tensor, exponents: Tensor) -> Tensor:
    return _apply_scales(_from_fp4_codes(codes), exponents_to_scales(exponents))


def quantize_nvfp4(x: Tensor) -> tuple[Tensor, Tensor]:
    """Likewise, but the scales are the bytes of e4m3 values."""
    groups = x.float().unflatten(-1, (-1, NVFP4_GROUP_SIZE))
    largest = groups.abs().amax(-1).clamp(6 * 2.0**-9, 6 * 448.0)
    scales = (largest / torch.full_like(largest, 6)).to(torch.float8_e4m3fn)  # a GPU multiplies by a scalar's inverse
    return _to_fp4_codes(groups / scales.float()[..., None]).flatten(-2), scales.view(torch.uint8)


def dequantize_nvfp4(codes: Tensor, scales: Tensor) -> Tensor:
    return _apply_scales(_from_fp4_codes(codes), scales.view(torch.float8_e4m3fn).float())


def pack_nibbles(codes: Tensor) -> Tensor:
    """The even channel takes the low half of a byte."""
    return codes[..., 0::2] | (codes[..., 1::2] << 4)


def unpack_nibbles(packed: Tensor) -> Tensor:
    return torch.stack((packed & 15, packed >> 4), -1).flatten(-2)
