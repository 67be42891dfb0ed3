"""Manifold-constrained hyper-connections (mHC): the residual is n streams, mixed into and out of each sublayer."""

from typing import NamedTuple

import torch
from torch import Tensor

from rorqual.ops.dispatch import operation
from rorqual.ops.linear import linear
from rorqual.ops.matrix import Matrix
from rorqual.ops.norm import Norm, inverse_rms, normalized


class Mixer(NamedTuple):
    """Makes n gates that read the streams; then, unless it only reads, n that write and n * n that mix them."""

    projection: Matrix  # [pieces * gates, n * D]; see `in_pieces`
    base: Tensor  # float32 [gates]
    scale: Tensor  # float32, one for each kind of gate
    eps: float
    iterations: int
    norm: Norm


def in_pieces(weight: Tensor, dtype: torch.dtype) -> Matrix:
    """Three bfloat16 pieces sum to a float32 weight, so tensor cores give the float32 product of bfloat16 streams."""
    pieces = []
    for _ in range(1 if dtype == torch.float32 else 3):
        pieces.append(weight.to(dtype))
        weight = weight - pieces[-1]
    return Matrix(torch.cat(pieces))


def read_streams(streams: Tensor, mixer: Mixer) -> tuple[Tensor, Tensor]:
    """[T, n, D] -> a sublayer's normalised input [T, D], and the float32 gates for `write_streams`."""
    return gate_streams(streams, linear(streams.flatten(1), mixer.projection, torch.float32), mixer)


@operation
def gate_streams(streams: Tensor, projected: Tensor, mixer: Mixer) -> tuple[Tensor, Tensor]:
    count, eps = streams.shape[1], mixer.eps
    logits = projected.unflatten(1, (-1, len(mixer.base))).sum(1) * inverse_rms(streams.flatten(1), mixer.norm.eps)
    read = torch.sigmoid(logits[:, :count] * mixer.scale[0] + mixer.base[:count]) + eps
    x = normalized((read[..., None] * streams).sum(1).to(streams.dtype), mixer.norm)
    if len(mixer.base) == count:
        return x, logits[:, :0]
    write = 2 * torch.sigmoid(logits[:, count : 2 * count] * mixer.scale[1] + mixer.base[count : 2 * count])
    mix = (logits[:, 2 * count :] * mixer.scale[2] + mixer.base[2 * count :]).view(-1, count, count).softmax(2) + eps
    mix /= mix.sum(1, keepdim=True) + eps
    for _ in range(mixer.iterations - 1):  # Sinkhorn
        mix /= mix.sum(2, keepdim=True) + eps
        mix /= mix.sum(1, keepdim=True) + eps
    return x, torch.cat((write, mix.flatten(1)), 1)


@operation
def write_streams(streams: Tensor, y: Tensor, gates: Tensor) -> Tensor:
    """Adds a sublayer's output [T, D] to the mixed streams. The mix's row is the source stream."""
    count = streams.shape[1]
    mixed = gates[:, count:].view(-1, count, count).transpose(1, 2) @ streams.float()
    return (gates[:, :count, None] * y[:, None] + mixed).to(streams.dtype)
