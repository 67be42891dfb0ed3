"""Manifold-constrained hyper-connections (mHC): the residual is n streams, mixed into and out of each sublayer."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rorqual.device.side_streams import SideStreamTask
from rorqual.ops.common.dispatch import operation
from rorqual.ops.linear import LinearWeight, linear
from rorqual.ops.norm import RMSNorm, apply_rms_norm, inverse_rms


class HyperConnection(NamedTuple):
    """Makes n gates that read the streams; then, unless it only reads, n that write and n * n that mix them."""

    projection: LinearWeight  # [pieces * gates, n * D]; see `in_pieces`
    base: Tensor  # float32 [gates]
    scale: Tensor  # float32, one for each kind of gate
    eps: float
    sinkhorn_iters: int


def split_fp32_weight(weight: Tensor, dtype: torch.dtype) -> LinearWeight:
    """Three bfloat16 pieces sum to a float32 weight, so tensor cores give the float32 product of bfloat16 streams."""
    pieces = []
    for _ in range(1 if dtype == torch.float32 else 3):
        pieces.append(weight.to(dtype))
        weight = weight - pieces[-1]
    return LinearWeight(torch.cat(pieces))


def hc_pre(
    streams: Tensor, mixer: HyperConnection, norm: RMSNorm, earlier: Tensor | None = None
) -> tuple[Tensor, SideStreamTask[Tensor]]:
    """[T, n, D] -> a sublayer's normalised input [T, D], and the mixer's float32 gates, which only its end needs.

    Given an `earlier` sublayer's gates, it reads with those, as V4.1 does.
    """
    projected = _project(streams, mixer) if earlier is None else None
    x, inverses = hc_collapse(streams, projected, mixer, norm, earlier)

    def gates() -> Tensor:
        own = _project(streams, mixer) if projected is None else projected
        return hc_gates(own, inverses, mixer, streams.shape[1])

    return x, SideStreamTask(gates, len(streams))


def hc_head(streams: Tensor, by: HyperConnection | Tensor, norm: RMSNorm) -> Tensor:
    """Reads them, with a mixer or with earlier gates, where nothing will be written back."""
    if isinstance(by, Tensor):
        return hc_collapse(streams, None, None, norm, by)[0]
    return hc_collapse(streams, _project(streams, by), by, norm, None)[0]


def _project(streams: Tensor, mixer: HyperConnection) -> Tensor:
    return linear(streams.flatten(1), mixer.projection, torch.float32)


@operation
def hc_collapse(
    streams: Tensor, projected: Tensor | None, mixer: HyperConnection | None, norm: RMSNorm, earlier: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Also returns the inverse RMS of each token's streams, [T, 1]."""
    count, inverses = streams.shape[1], inverse_rms(streams.flatten(1), norm.eps)
    if earlier is None:
        assert projected is not None and mixer is not None
        earlier = _compute_pre_gates(_compute_logits(projected, inverses, mixer), mixer, count)
    return apply_rms_norm((earlier[:, :count, None] * streams).sum(1).to(streams.dtype), norm), inverses


def _compute_logits(projected: Tensor, inverses: Tensor, mixer: HyperConnection) -> Tensor:
    return projected.view(len(projected), -1, len(mixer.base)).sum(1) * inverses


def _compute_pre_gates(logits: Tensor, mixer: HyperConnection, count: int) -> Tensor:
    return torch.sigmoid(logits[:, :count] * mixer.scale[0] + mixer.base[:count]) + mixer.eps


@operation
def hc_gates(projected: Tensor, inverses: Tensor, mixer: HyperConnection, count: int) -> Tensor:
    logits, eps = _compute_logits(projected, inverses, mixer), mixer.eps
    read = _compute_pre_gates(logits, mixer, count)
    if len(mixer.base) == count:
        return read
    write = 2 * torch.sigmoid(logits[:, count : 2 * count] * mixer.scale[1] + mixer.base[count : 2 * count])
    mix = (logits[:, 2 * count :] * mixer.scale[2] + mixer.base[2 * count :]).view(-1, count, count).softmax(2) + eps
    cells = mix.cpu().numpy()  # on so few values, NumPy is several times faster
    for axis in [1, 2] * (mixer.sinkhorn_iters - 1) + [1]:  # Sinkhorn
        cells /= np.add.reduce(cells, axis, keepdims=True) + eps
    return torch.cat((read, write, torch.from_numpy(cells).to(mix.device).flatten(1)), 1)


@operation
def hc_post(streams: Tensor, y: Tensor, gates: Tensor) -> Tensor:
    """Adds a sublayer's output [T, D] to the mixed streams. The mix's row is the source stream."""
    count = streams.shape[1]
    mixed = gates[:, 2 * count :].view(-1, count, count).transpose(1, 2) @ streams.float()
    return (gates[:, count : 2 * count, None] * y[:, None] + mixed).to(streams.dtype)
