"""The Triton kernel of Engram's gate."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rorqual.ops.common.launch import await_inputs, launch, power_of_two


@triton.jit
def _add_memory(
    streams: tl.tensor,
    memory: tl.tensor,
    weight: tl.tensor,
    eps: float,
    out: tl.tensor,
    width: tl.constexpr,
    block: tl.constexpr,
) -> None:
    await_inputs()
    token, stream, count = tl.program_id(0).to(tl.int64), tl.program_id(1), tl.num_programs(1)
    channel = tl.arange(0, block)
    place, inside = (token * count + stream) * width + channel, channel < width
    memory += token * (count + 1) * width + channel
    own, key = (
        tl.load(streams + place, inside, 0.0).to(tl.float32),
        tl.load(memory + stream * width, inside, 0.0).to(tl.float32),
    )
    match = tl.sum(own * tl.load(weight + stream * width + channel, inside, 0.0) * key) * width**-0.5
    match *= tl.rsqrt(tl.sum(own * own) / width + eps) * tl.rsqrt(tl.sum(key * key) / width + eps)
    size = tl.sqrt_rn(tl.maximum(tl.abs(match), 1e-6))
    gate = 1 / (1 + tl.exp(tl.where(match < 0, size, -size)))
    tl.store(out + place, own + gate * tl.load(memory + count * width, inside).to(tl.float32), inside)


def add_memory(streams: Tensor, memory: Tensor, weight: Tensor, eps: float) -> Tensor:
    (tokens, count, width), out = streams.shape, torch.empty_like(streams)
    launch(_add_memory, (tokens, count), streams, memory, weight, eps, out, width, power_of_two(width), num_warps=8)
    return out
