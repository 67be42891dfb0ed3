"""The kernels of `ops.streams`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rorqual.ops.kernels.arithmetic import rounded
from rorqual.ops.kernels.launch import blocks, launch, power_of_two
from rorqual.ops.kernels.norm import normalized
from rorqual.ops.streams import Mixer


@triton.jit
def _logits(
    projected: tl.tensor, gate: tl.tensor, scale: tl.tensor, base: tl.tensor, gates: tl.constexpr, pieces: tl.constexpr
) -> tl.tensor:
    total = tl.load(projected + gate)
    for piece in tl.static_range(1, pieces):
        total += tl.load(projected + piece * gates + gate)
    return total * scale + tl.load(base + gate)


@triton.jit
def _gate_streams(
    streams: tl.tensor,
    projected: tl.tensor,
    base: tl.tensor,
    scale: tl.tensor,
    eps: float,
    weight: tl.tensor,
    norm_eps: float,
    out: tl.tensor,
    out_gates: tl.tensor,
    count: tl.constexpr,
    width: tl.constexpr,
    block: tl.constexpr,
    gates: tl.constexpr,
    pieces: tl.constexpr,
    iterations: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    stream, channel = tl.arange(0, count), tl.arange(0, block)
    source = streams + (token * count + stream[:, None]) * width + channel[None, :]
    values = tl.load(source, channel[None, :] < width, 0.0).to(tl.float32)
    inverse = tl.rsqrt(tl.sum(tl.sum(values * values, 0)) / (count * width) + norm_eps)
    projected += token * pieces * gates
    read = tl.sigmoid(_logits(projected, stream[:, None], inverse * tl.load(scale), base, gates, pieces)) + eps
    mixed = rounded(tl.sum(read * values, 0), out.dtype.element_ty)
    tl.store(out + token * width + channel, normalized(mixed, weight, norm_eps, width), channel < width)
    if gates > count:
        out_gates += token * (gates - count)
        write = _logits(projected, count + stream, inverse * tl.load(scale + 1), base, gates, pieces)
        tl.store(out_gates + stream, 2 * tl.sigmoid(write))
        cell = count * stream[:, None] + stream[None, :]
        mix = _logits(projected, 2 * count + cell, inverse * tl.load(scale + 2), base, gates, pieces)
        mix = tl.exp(mix - tl.max(mix, 1, keep_dims=True))
        mix = mix / tl.sum(mix, 1, keep_dims=True) + eps
        mix /= tl.sum(mix, 0, keep_dims=True) + eps
        for _ in range(iterations - 1):
            mix /= tl.sum(mix, 1, keep_dims=True) + eps
            mix /= tl.sum(mix, 0, keep_dims=True) + eps
        tl.store(out_gates + count + cell, mix)


def gate_streams(streams: Tensor, projected: Tensor, mixer: Mixer) -> tuple[Tensor, Tensor]:
    (tokens, count, width), gates = streams.shape, len(mixer.base)
    out, out_gates = streams.new_empty(tokens, width), streams.new_empty(tokens, gates - count, dtype=torch.float32)
    block = power_of_two(width)
    launch(
        _gate_streams,
        (tokens,),
        *(streams, projected, mixer.base, mixer.scale, mixer.eps, *mixer.norm, out, out_gates),
        *(count, width, block, gates, projected.shape[1] // gates, mixer.iterations),
        num_warps=power_of_two(block // 512 or 1, highest=16),
    )
    return out, out_gates


@triton.jit
def _write_streams(
    streams: tl.tensor,
    y: tl.tensor,
    gates: tl.tensor,
    out: tl.tensor,
    count: tl.constexpr,
    width: tl.constexpr,
    block: tl.constexpr,
) -> None:
    token = tl.program_id(0).to(tl.int64)
    stream, channel = tl.arange(0, count)[:, None], tl.program_id(1) * block + tl.arange(0, block)[None, :]
    gates += token * count * (count + 1)
    total = tl.load(gates + stream) * tl.load(y + token * width + channel, channel < width).to(tl.float32)
    for source in tl.static_range(count):
        values = tl.load(streams + (token * count + source) * width + channel, channel < width).to(tl.float32)
        total += tl.load(gates + (source + 1) * count + stream) * values
    tl.store(out + (token * count + stream) * width + channel, total, channel < width)


def write_streams(streams: Tensor, y: Tensor, gates: Tensor) -> Tensor:
    tokens, count, width = streams.shape
    out, block = torch.empty_like(streams), power_of_two(width, highest=1024)
    launch(_write_streams, (tokens, blocks(width, block)), streams, y, gates, out, count, width, block)
    return out
