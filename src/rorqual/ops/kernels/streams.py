"""The kernels of `ops.streams`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rorqual.ops.kernels.arithmetic import rounded
from rorqual.ops.kernels.launch import await_inputs, blocks, launch, power_of_two
from rorqual.ops.kernels.norm import normalized
from rorqual.ops.norm import Norm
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
    projected: tl.tensor | None,
    base: tl.tensor,
    scale: tl.tensor,
    eps: float | None,
    earlier: tl.tensor | None,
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
    await_inputs()
    token = tl.program_id(0).to(tl.int64)
    stream, channel = tl.arange(0, count), tl.arange(0, block)
    source = streams + (token * count + stream[:, None]) * width + channel[None, :]
    values = tl.load(source, channel[None, :] < width, 0.0).to(tl.float32)
    out_gates += token * gates
    if projected is not None:
        inverse = tl.rsqrt(tl.sum(tl.sum(values * values, 0)) / (count * width) + norm_eps)
        projected += token * pieces * gates
        read = tl.sigmoid(_logits(projected, stream[:, None], inverse * tl.load(scale), base, gates, pieces)) + eps
        tl.store(out_gates + stream[:, None], read)
    if earlier is not None:
        read = tl.load(earlier + token * count * (count + 2) + stream[:, None])
    mixed = rounded(tl.sum(read * values, 0), out.dtype.element_ty)
    tl.store(out + token * width + channel, normalized(mixed, weight, norm_eps, width), channel < width)
    if gates > count:
        write = _logits(projected, count + stream, inverse * tl.load(scale + 1), base, gates, pieces)
        tl.store(out_gates + count + stream, 2 * tl.sigmoid(write))
        cell = count * stream[:, None] + stream[None, :]
        mix = _logits(projected, 2 * count + cell, inverse * tl.load(scale + 2), base, gates, pieces)
        mix = tl.exp(mix - tl.max(mix, 1, keep_dims=True))
        mix = mix / tl.sum(mix, 1, keep_dims=True) + eps
        mix /= tl.sum(mix, 0, keep_dims=True) + eps
        for _ in range(iterations - 1):
            mix /= tl.sum(mix, 1, keep_dims=True) + eps
            mix /= tl.sum(mix, 0, keep_dims=True) + eps
        tl.store(out_gates + 2 * count + cell, mix)


def gate_streams(
    streams: Tensor, projected: Tensor | None, mixer: Mixer | None, norm: Norm, earlier: Tensor | None
) -> tuple[Tensor, Tensor]:
    (tokens, count, width), gates = streams.shape, 0 if mixer is None else len(mixer.base)
    out, out_gates = streams.new_empty(tokens, width), streams.new_empty(tokens, gates, dtype=torch.float32)
    base, scale, eps, iterations = (None, None, None, 0) if mixer is None else mixer[1:]
    block = power_of_two(width)
    launch(
        _gate_streams,
        (tokens,),
        *(streams, projected, base, scale, eps, earlier, *norm, out, out_gates),
        *(count, width, block, gates, 0 if projected is None else projected.shape[1] // gates, iterations),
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
    await_inputs()
    token = tl.program_id(0).to(tl.int64)
    stream, channel = tl.arange(0, count)[:, None], tl.program_id(1) * block + tl.arange(0, block)[None, :]
    gates += token * count * (count + 2) + count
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
