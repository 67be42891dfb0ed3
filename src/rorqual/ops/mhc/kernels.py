"""The kernels of `ops.streams`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rorqual.ops.common.arithmetic import rounded
from rorqual.ops.common.launch import await_inputs, launch, power_of_two
from rorqual.ops.mhc.reference import Mixer
from rorqual.ops.norm import Norm
from rorqual.sizes import blocks


@triton.jit
def _summed(projected: tl.tensor, gates: tl.constexpr, pieces: tl.constexpr) -> tl.tensor:
    total = tl.load(projected)
    for piece in tl.static_range(1, pieces):
        total += tl.load(projected + piece * gates)
    return total


@triton.jit
def _logits(
    projected: tl.tensor, gate: tl.tensor, scale: tl.tensor, base: tl.tensor, gates: tl.constexpr, pieces: tl.constexpr
) -> tl.tensor:
    return _summed(projected + gate, gates, pieces) * scale + tl.load(base + gate)


@triton.jit
def _mix_streams(
    streams: tl.tensor,
    projected: tl.tensor | None,
    base: tl.tensor | None,
    scale: tl.tensor | None,
    eps: float | None,
    gates: tl.constexpr,
    pieces: tl.constexpr,
    earlier: tl.tensor | None,
    weight: tl.tensor,
    norm_eps: float,
    out: tl.tensor,
    inverses: tl.tensor,
    count: tl.constexpr,
    width: tl.constexpr,
    block: tl.constexpr,
) -> None:
    token, channel = tl.program_id(0).to(tl.int64), tl.arange(0, block)
    weight, squares = tl.load(weight + channel, channel < width, 0.0), 0.0
    values: tl.tuple = ()
    await_inputs()
    for stream in tl.static_range(count):
        values += (tl.load(streams + (token * count + stream) * width + channel, channel < width, 0.0),)
    reads: tl.tuple = ()  # loaded before the first reduction, which they would otherwise wait for
    for stream in tl.static_range(count):
        squares += values[stream].to(tl.float32) * values[stream].to(tl.float32)
        if earlier is None:
            total = _summed(projected + token * pieces * gates + stream, gates, pieces) * tl.load(scale)
            reads += ((total, tl.load(base + stream)),)
        else:
            reads += (tl.load(earlier + token * count * (count + 2) + stream),)
    inverse, mixed = tl.rsqrt(tl.sum(squares) / (count * width) + norm_eps), 0.0
    for stream in tl.static_range(count):
        read = tl.sigmoid(reads[stream][0] * inverse + reads[stream][1]) + eps if earlier is None else reads[stream]
        mixed += read * values[stream].to(tl.float32)
    mixed = rounded(mixed, out.dtype.element_ty)
    mixed *= tl.rsqrt(tl.sum(mixed * mixed) / width + norm_eps)
    tl.store(out + token * width + channel, mixed * weight, channel < width)
    tl.store(inverses + token, inverse)


def mix_streams(
    streams: Tensor, projected: Tensor | None, mixer: Mixer | None, norm: Norm, earlier: Tensor | None
) -> tuple[Tensor, Tensor]:
    (tokens, count, width), block = streams.shape, power_of_two(streams.shape[2])
    out, inverses = streams.new_empty(tokens, width), streams.new_empty(tokens, 1, dtype=torch.float32)
    own = (None, None, None, None, 0, 0) if projected is None or mixer is None else _mixer_arguments(projected, mixer)
    warps = power_of_two(block // 512 or 1, highest=16)
    launch(_mix_streams, (tokens,), streams, *own, earlier, *norm, out, inverses, count, width, block, num_warps=warps)
    return out, inverses


def _mixer_arguments(projected: Tensor, mixer: Mixer) -> tuple[object, ...]:
    return projected, mixer.base, mixer.scale, mixer.eps, len(mixer.base), projected.shape[1] // len(mixer.base)


@triton.jit
def _stream_gates(
    projected: tl.tensor,
    base: tl.tensor,
    scale: tl.tensor,
    eps: float,
    gates: tl.constexpr,
    pieces: tl.constexpr,
    inverses: tl.tensor,
    out_gates: tl.tensor,
    count: tl.constexpr,
    iterations: tl.constexpr,
) -> None:
    await_inputs()
    token, stream = tl.program_id(0).to(tl.int64), tl.arange(0, count)
    projected, out_gates, inverse = (
        projected + token * pieces * gates,
        out_gates + token * gates,
        tl.load(inverses + token),
    )
    read = _logits(projected, stream, inverse * tl.load(scale), base, gates, pieces)
    tl.store(out_gates + stream, tl.sigmoid(read) + eps)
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


def stream_gates(projected: Tensor, inverses: Tensor, mixer: Mixer, count: int) -> Tensor:
    out, own = projected.new_empty(len(projected), len(mixer.base)), _mixer_arguments(projected, mixer)
    launch(_stream_gates, (len(out),), *own, inverses, out, count, mixer.iterations, num_warps=1)
    return out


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
    out, block = torch.empty_like(streams), power_of_two(width, highest=1024 if power_of_two(tokens) > 32 else 256)
    launch(_write_streams, (tokens, blocks(width, block)), streams, y, gates, out, count, width, block)
    return out
