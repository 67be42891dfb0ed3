"""The Triton kernel of Engram's gate."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rorqual.ops.common.launch import launch, next_power_of_2, pdl_wait


@triton.jit
def _engram_gate_kernel(
    streams: tl.tensor,
    memory: tl.tensor,
    weight: tl.tensor,
    eps: float,
    out: tl.tensor,
    width: tl.constexpr,
    block: tl.constexpr,
) -> None:
    pdl_wait()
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


def engram_gate(streams: Tensor, memory: Tensor, weight: Tensor, eps: float) -> Tensor:
    (tokens, count, width), out = streams.shape, torch.empty_like(streams)
    launch(
        _engram_gate_kernel,
        (tokens, count),
        streams,
        memory,
        weight,
        eps,
        out,
        width,
        next_power_of_2(width),
        num_warps=8,
    )
    return out
