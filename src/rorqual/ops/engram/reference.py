"""Adds the values that Engram looked up to the residual."""

import torch
from torch import Tensor

from rorqual.ops.common.dispatch import operation
from rorqual.ops.norm import inverse_rms


@operation
def engram_gate(streams: Tensor, memory: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Engram. `memory` [T, n + 1, D] is a key for each stream, then a value, which each takes as it matches."""
    keys, value = memory[:, :-1], memory[:, -1:]
    match = (streams * weight * keys).sum(2, keepdim=True) * inverse_rms(streams, eps) * inverse_rms(keys, eps)
    match *= streams.shape[2] ** -0.5
    return (streams + torch.sigmoid(match.abs().clamp_min(1e-6).sqrt().copysign(match)) * value).to(streams.dtype)
