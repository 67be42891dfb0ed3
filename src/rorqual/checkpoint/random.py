"""Random tensors in the released formats, made on the device."""

import math
import zlib

import torch
from torch import Tensor

from rorqual.checkpoint.manifest import E8M0, FP4, FP8, RANDOM_FP8_STD, TensorSpec


def random_tensor(name: str, spec: TensorSpec, seed: int, device: torch.device) -> Tensor:
    """Depends on the name and the seed, not on which other tensors are made."""
    if spec.dtype == E8M0:
        exponent = 127 + round(math.log2(spec.mean))
        return torch.full(spec.shape, exponent, dtype=torch.uint8, device=device).view(torch.float8_e8m0fnu)
    generator = torch.Generator(device).manual_seed(zlib.crc32(f"{seed} {name}".encode()))
    if spec.dtype == FP4:
        return torch.empty(spec.shape, dtype=torch.int8, device=device).random_(-128, 128, generator=generator)
    if spec.index_bound:  # each row holds distinct indices
        rows, columns = spec.shape
        first = torch.randint(spec.index_bound, (rows, 1), generator=generator, device=device)
        return (first + torch.arange(columns, device=device) * (spec.index_bound // columns)) % spec.index_bound
    values = torch.empty(spec.shape, dtype=torch.float32 if spec.dtype == "F32" else torch.bfloat16, device=device)
    if spec.dtype == FP8:
        return values.normal_(0, RANDOM_FP8_STD, generator=generator).clamp_(-448, 448).to(torch.float8_e4m3fn)
    return values.normal_(spec.mean, spec.std, generator=generator)
