"""DeepSeek V4's cached vectors. A latent is both key and value: a window row, or a compressed entry.

A packed latent is its unrotated channels in e4m3, then the rotated ones in bfloat16, then a scale for every 64 of the
former. A packed indexer key is e2m1 codes, then a scale for every 32. Unpacked, both are plain floats.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

from rorqual.ops.dispatch import operation
from rorqual.ops.formats import FP8_CACHE_GROUP, decode_fp8, encode_fp8
from rorqual.ops.norm import Norm, normalized
from rorqual.ops.region import Region, round_up
from rorqual.ops.rope import rotate_tail


def encode_latents(latents: Tensor, rotary: int, region: Region) -> Tensor:
    if not region.scale_bytes:
        return latents.contiguous().view(torch.uint8)
    values, exponents = encode_fp8(latents[:, :-rotary], FP8_CACHE_GROUP)
    tail = latents[:, -rotary:].bfloat16().contiguous()
    scales = pad(exponents, (0, region.scale_bytes - exponents.shape[1]))
    return torch.cat((values.view(torch.uint8), tail.view(torch.uint8), scales), 1)


def decode_latents(records: Tensor, rotary: int, region: Region, dtype: torch.dtype) -> Tensor:
    """Returns float32."""
    if not region.scale_bytes:
        return records[:, : region.data_bytes].view(dtype).float()
    still = region.data_bytes - 2 * rotary
    exponents = records[:, region.data_bytes : region.data_bytes + still // FP8_CACHE_GROUP]
    tail = records[:, still : region.data_bytes].view(torch.bfloat16)
    return torch.cat((decode_fp8(records[:, :still], exponents), tail.float()), 1)


def record_stride(region: Region) -> int:
    return round_up(region.data_bytes + region.scale_bytes, 16)


@operation
def window_records(x: Tensor, norm: Norm, turn: Tensor, window: Region) -> Tensor:
    """Normalises, rotates and packs x [T, width] into uint8 [T, record stride]."""
    records = encode_latents(rotate_tail(normalized(x, norm), turn), 2 * turn.shape[1], window)
    return pad(records, (0, record_stride(window) - records.shape[1]))


def hadamard(x: Tensor) -> Tensor:
    """Sylvester's orthonormal transform of the last axis. It spreads outliers before FP4 rounding."""
    signs = torch.ones(1, 1, device=x.device)
    while len(signs) < x.shape[-1]:
        signs = torch.cat((torch.cat((signs, signs), 1), torch.cat((signs, -signs), 1)))
    return (x.float() @ signs).mul_(x.shape[-1] ** -0.5).to(x.dtype)
