"""Manifold-constrained hyper-connections (mHC): the residual is n streams, mixed into and out of each sublayer."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rorqual.device.side_streams import Branch
from rorqual.ops.common.dispatch import operation
from rorqual.ops.linear import Matrix, linear
from rorqual.ops.norm import Norm, inverse_rms, normalized


class Mixer(NamedTuple):
    """Makes n gates that read the streams; then, unless it only reads, n that write and n * n that mix them."""

    projection: Matrix  # [pieces * gates, n * D]; see `in_pieces`
    base: Tensor  # float32 [gates]
    scale: Tensor  # float32, one for each kind of gate
    eps: float
    iterations: int


def in_pieces(weight: Tensor, dtype: torch.dtype) -> Matrix:
    """Three bfloat16 pieces sum to a float32 weight, so tensor cores give the float32 product of bfloat16 streams."""
    pieces = []
    for _ in range(1 if dtype == torch.float32 else 3):
        pieces.append(weight.to(dtype))
        weight = weight - pieces[-1]
    return Matrix(torch.cat(pieces))


def read_streams(
    streams: Tensor, mixer: Mixer, norm: Norm, earlier: Tensor | None = None
) -> tuple[Tensor, Branch[Tensor]]:
    """[T, n, D] -> a sublayer's normalised input [T, D], and the mixer's float32 gates, which only its end needs.

    Given an `earlier` sublayer's gates, it reads with those, as V4.1 does.
    """
    projected = _projected(streams, mixer) if earlier is None else None
    x, inverses = mix_streams(streams, projected, mixer, norm, earlier)

    def gates() -> Tensor:
        own = _projected(streams, mixer) if projected is None else projected
        return stream_gates(own, inverses, mixer, streams.shape[1])

    return x, Branch(gates, len(streams))


def fold_streams(streams: Tensor, by: Mixer | Tensor, norm: Norm) -> Tensor:
    """Reads them, with a mixer or with earlier gates, where nothing will be written back."""
    if isinstance(by, Tensor):
        return mix_streams(streams, None, None, norm, by)[0]
    return mix_streams(streams, _projected(streams, by), by, norm, None)[0]


def _projected(streams: Tensor, mixer: Mixer) -> Tensor:
    return linear(streams.flatten(1), mixer.projection, torch.float32)


@operation
def mix_streams(
    streams: Tensor, projected: Tensor | None, mixer: Mixer | None, norm: Norm, earlier: Tensor | None
) -> tuple[Tensor, Tensor]:
    """Also returns the inverse RMS of each token's streams, [T, 1]."""
    count, inverses = streams.shape[1], inverse_rms(streams.flatten(1), norm.eps)
    if earlier is None:
        assert projected is not None and mixer is not None
        earlier = _read_gates(_logits(projected, inverses, mixer), mixer, count)
    return normalized((earlier[:, :count, None] * streams).sum(1).to(streams.dtype), norm), inverses


def _logits(projected: Tensor, inverses: Tensor, mixer: Mixer) -> Tensor:
    return projected.view(len(projected), -1, len(mixer.base)).sum(1) * inverses


def _read_gates(logits: Tensor, mixer: Mixer, count: int) -> Tensor:
    return torch.sigmoid(logits[:, :count] * mixer.scale[0] + mixer.base[:count]) + mixer.eps


@operation
def stream_gates(projected: Tensor, inverses: Tensor, mixer: Mixer, count: int) -> Tensor:
    logits, eps = _logits(projected, inverses, mixer), mixer.eps
    read = _read_gates(logits, mixer, count)
    if len(mixer.base) == count:
        return read
    write = 2 * torch.sigmoid(logits[:, count : 2 * count] * mixer.scale[1] + mixer.base[count : 2 * count])
    mix = (logits[:, 2 * count :] * mixer.scale[2] + mixer.base[2 * count :]).view(-1, count, count).softmax(2) + eps
    cells = mix.cpu().numpy()  # on so few values, NumPy is several times faster
    for axis in [1, 2] * (mixer.iterations - 1) + [1]:  # Sinkhorn
        cells /= np.add.reduce(cells, axis, keepdims=True) + eps
    return torch.cat((read, write, torch.from_numpy(cells).to(mix.device).flatten(1)), 1)


@operation
def write_streams(streams: Tensor, y: Tensor, gates: Tensor) -> Tensor:
    """Adds a sublayer's output [T, D] to the mixed streams. The mix's row is the source stream."""
    count = streams.shape[1]
    mixed = gates[:, 2 * count :].view(-1, count, count).transpose(1, 2) @ streams.float()
    return (gates[:, count : 2 * count, None] * y[:, None] + mixed).to(streams.dtype)
