"""The kernels of `ops.streams`."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rorqual.ops.common.arithmetic import round_to_dtype
from rorqual.ops.common.launch import launch, next_power_of_2, pdl_wait
from rorqual.ops.mhc.reference import HyperConnection
from rorqual.ops.norm import RMSNorm
from rorqual.sizes import cdiv


@triton.jit
def _sum_pieces(projected: tl.tensor, gates: tl.constexpr, pieces: tl.constexpr) -> tl.tensor:
    total = tl.load(projected)
    for piece in tl.static_range(1, pieces):
        total += tl.load(projected + piece * gates)
    return total


@triton.jit
def _compute_logits(
    projected: tl.tensor, gate: tl.tensor, scale: tl.tensor, base: tl.tensor, gates: tl.constexpr, pieces: tl.constexpr
) -> tl.tensor:
    return _sum_pieces(projected + gate, gates, pieces) * scale + tl.load(base + gate)


@triton.jit
def _hc_collapse_kernel(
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
    pdl_wait()
    for stream in tl.static_range(count):
        values += (tl.load(streams + (token * count + stream) * width + channel, channel < width, 0.0),)
    reads: tl.tuple = ()  # loaded before the first reduction, which they would otherwise wait for
    for stream in tl.static_range(count):
        squares += values[stream].to(tl.float32) * values[stream].to(tl.float32)
        if earlier is None:
            total = _sum_pieces(projected + token * pieces * gates + stream, gates, pieces) * tl.load(scale)
            reads += ((total, tl.load(base + stream)),)
        else:
            reads += (tl.load(earlier + token * count * (count + 2) + stream),)
    inverse, mixed = tl.rsqrt(tl.sum(squares) / (count * width) + norm_eps), 0.0
    for stream in tl.static_range(count):
        read = tl.sigmoid(reads[stream][0] * inverse + reads[stream][1]) + eps if earlier is None else reads[stream]
        mixed += read * values[stream].to(tl.float32)
    mixed = round_to_dtype(mixed, out.dtype.element_ty)
    mixed *= tl.rsqrt(tl.sum(mixed * mixed) / width + norm_eps)
    tl.store(out + token * width + channel, mixed * weight, channel < width)
    tl.store(inverses + token, inverse)


def hc_collapse(
    streams: Tensor, projected: Tensor | None, mixer: HyperConnection | None, norm: RMSNorm, earlier: Tensor | None
) -> tuple[Tensor, Tensor]:
    (tokens, count, width), block = streams.shape, next_power_of_2(streams.shape[2])
    out, inverses = streams.new_empty(tokens, width), streams.new_empty(tokens, 1, dtype=torch.float32)
    own = (None, None, None, None, 0, 0) if projected is None or mixer is None else _mixer_arguments(projected, mixer)
    warps = next_power_of_2(block // 512 or 1, maximum=16)
    launch(
        _hc_collapse_kernel,
        (tokens,),
        streams,
        *own,
        earlier,
        *norm,
        out,
        inverses,
        count,
        width,
        block,
        num_warps=warps,
    )
    return out, inverses


def _mixer_arguments(projected: Tensor, mixer: HyperConnection) -> tuple[object, ...]:
    return projected, mixer.base, mixer.scale, mixer.eps, len(mixer.base), projected.shape[1] // len(mixer.base)


@triton.jit
def _hc_gates_kernel(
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
    pdl_wait()
    token, stream = tl.program_id(0).to(tl.int64), tl.arange(0, count)
    projected, out_gates, inverse = (
        projected + token * pieces * gates,
        out_gates + token * gates,
        tl.load(inverses + token),
    )
    read = _compute_logits(projected, stream, inverse * tl.load(scale), base, gates, pieces)
    tl.store(out_gates + stream, tl.sigmoid(read) + eps)
    if gates > count:
        write = _compute_logits(projected, count + stream, inverse * tl.load(scale + 1), base, gates, pieces)
        tl.store(out_gates + count + stream, 2 * tl.sigmoid(write))
        cell = count * stream[:, None] + stream[None, :]
        mix = _compute_logits(projected, 2 * count + cell, inverse * tl.load(scale + 2), base, gates, pieces)
        mix = tl.exp(mix - tl.max(mix, 1, keep_dims=True))
        mix = mix / tl.sum(mix, 1, keep_dims=True) + eps
        mix /= tl.sum(mix, 0, keep_dims=True) + eps
        for _ in range(iterations - 1):
            mix /= tl.sum(mix, 1, keep_dims=True) + eps
            mix /= tl.sum(mix, 0, keep_dims=True) + eps
        tl.store(out_gates + 2 * count + cell, mix)


def hc_gates(projected: Tensor, inverses: Tensor, mixer: HyperConnection, count: int) -> Tensor:
    out, own = projected.new_empty(len(projected), len(mixer.base)), _mixer_arguments(projected, mixer)
    launch(_hc_gates_kernel, (len(out),), *own, inverses, out, count, mixer.sinkhorn_iters, num_warps=1)
    return out


@triton.jit
def _hc_post_kernel(
    streams: tl.tensor,
    y: tl.tensor,
    gates: tl.tensor,
    out: tl.tensor,
    count: tl.constexpr,
    width: tl.constexpr,
    block: tl.constexpr,
) -> None:
    pdl_wait()
    token = tl.program_id(0).to(tl.int64)
    stream, channel = tl.arange(0, count)[:, None], tl.program_id(1) * block + tl.arange(0, block)[None, :]
    gates += token * count * (count + 2) + count
    total = tl.load(gates + stream) * tl.load(y + token * width + channel, channel < width).to(tl.float32)
    for source in tl.static_range(count):
        values = tl.load(streams + (token * count + source) * width + channel, channel < width).to(tl.float32)
        total += tl.load(gates + (source + 1) * count + stream) * values
    tl.store(out + (token * count + stream) * width + channel, total, channel < width)


def hc_post(streams: Tensor, y: Tensor, gates: Tensor) -> Tensor:
    tokens, count, width = streams.shape
    out, block = (
        torch.empty_like(streams),
        next_power_of_2(width, maximum=1024 if next_power_of_2(tokens) > 32 else 256),
    )
    launch(_hc_post_kernel, (tokens, cdiv(width, block)), streams, y, gates, out, count, width, block)
    return out
