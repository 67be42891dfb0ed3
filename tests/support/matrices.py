"""Random weight matrices whose scales vary, which those of the random checkpoints do not."""

import torch

from rorqual.ops.linear import LinearWeight
from tests.support.driving import DEVICE


def random_fp8_weight(out_features, in_features, block_size):
    """Returns an FP8 matrix whose blocks have scales from 2^-3 to 1."""
    scales = torch.randint(-3, 1, (out_features // block_size, in_features // block_size), device=DEVICE)
    values = (torch.randn(out_features, in_features, device=DEVICE) * 80).clamp(-448, 448)
    return LinearWeight(values.to(torch.float8_e4m3fn), scales.float().exp2())
