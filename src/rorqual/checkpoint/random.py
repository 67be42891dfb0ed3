"""Generates random tensors in the released formats, for `--load-format dummy`."""

import math
import zlib

import torch
from torch import Tensor

from rorqual.checkpoint.manifest import E8M0, E8M0_BIAS, FP4, FP8, RANDOM_FP8_STD, TensorSpec

_E4M3_MAX = torch.finfo(torch.float8_e4m3fn).max


def random_tensor(name: str, spec: TensorSpec, seed: int, device: torch.device) -> Tensor:
    """Generates an unsharded tensor on `device`.

    Each tensor has its own generator, seeded by `seed` and `name`, so it does not depend on which others are generated.
    """
    if spec.dtype == E8M0:
        exponent = E8M0_BIAS + round(math.log2(spec.mean))
        return torch.full(spec.shape, exponent, dtype=torch.uint8, device=device).view(torch.float8_e8m0fnu)

    generator = torch.Generator(device).manual_seed(zlib.crc32(f"{seed} {name}".encode()))
    if spec.dtype == FP4:
        return torch.empty(spec.shape, dtype=torch.int8, device=device).random_(-128, 128, generator=generator)

    if spec.index_bound:
        # A row's indices are evenly spaced from a random start, which makes them distinct.
        num_rows, num_columns = spec.shape
        starts = torch.randint(spec.index_bound, (num_rows, 1), generator=generator, device=device)
        offsets = torch.arange(num_columns, device=device) * (spec.index_bound // num_columns)
        return (starts + offsets) % spec.index_bound

    values = torch.empty(spec.shape, dtype=torch.float32 if spec.dtype == "F32" else torch.bfloat16, device=device)
    if spec.dtype == FP8:
        values.normal_(0, RANDOM_FP8_STD, generator=generator)
        return values.clamp_(-_E4M3_MAX, _E4M3_MAX).to(torch.float8_e4m3fn)
    return values.normal_(spec.mean, spec.std, generator=generator)
