"""The kernel of `ops.sampling`. One program draws one token, without sorting."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rorqual.ops import sampling
from rorqual.ops.kernels.arithmetic import log1p
from rorqual.ops.kernels.launch import launch, power_of_two

_STOPS, _GENERATED = tl.constexpr(sampling.STOPS), tl.constexpr(sampling.GENERATED)
_LOWEST, _MIN_TEMPERATURE = tl.constexpr(sampling.LOWEST), tl.constexpr(sampling.MIN_TEMPERATURE)
_HUGE = tl.constexpr(torch.finfo(torch.float32).max)


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@triton.jit
def _adjust(
    values: tl.tensor, history: tl.tensor, bias: tl.tensor, reals: tl.tensor, may_not_stop: tl.tensor
) -> tl.tensor:
    repetition, presence, frequency = tl.load(reals + 3), tl.load(reals + 4), tl.load(reals + 5)
    times = history // _GENERATED
    values += bias
    repeated = tl.where(values > 0, values / repetition, values * repetition)
    values = tl.where((history | _STOPS) != _STOPS, repeated, values) - frequency * times - presence * (times > 0)
    values = tl.where(values == values, tl.minimum(tl.maximum(values, -_HUGE), _HUGE), -float("inf"))
    return tl.where(may_not_stop & ((history & _STOPS) != 0), -float("inf"), values)


@triton.jit
def _first_best(values: tl.tensor, tokens: tl.tensor, vocab: tl.constexpr) -> tl.tensor:
    return tl.min(tl.where(values == tl.max(values), tokens, vocab - 1))


@triton.jit
def _tally(
    scaled: tl.tensor, bound: tl.tensor, by_mass: tl.constexpr, vocab: tl.constexpr, block: tl.constexpr
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """The number or mass of the values from `bound` up, the lowest of them, and the highest of the others."""
    weight = tl.zeros((block,), tl.float32)
    above, below = tl.zeros((block,), tl.float32), tl.full((block,), -float("inf"), tl.float32)
    for start in range(0, vocab, block):
        token = start + tl.arange(0, block)
        values = tl.load(scaled + token, token < vocab, -float("inf"))
        weight += tl.where(values >= bound, tl.exp(values) if by_mass else 1.0, 0.0)
        above = tl.where(values >= bound, tl.minimum(above, values), above)
        below = tl.where(values < bound, tl.maximum(below, values), below)
    return tl.sum(weight), tl.min(above), tl.max(below)


@triton.jit
def _cutoff(
    scaled: tl.tensor,
    low: tl.tensor,
    target: tl.tensor,
    by_mass: tl.constexpr,
    vocab: tl.constexpr,
    block: tl.constexpr,
) -> tl.tensor:
    """The highest value from which the tally reaches `target`. Each probe snaps to a real value, so few are needed."""
    high = tl.zeros((), tl.float32)
    while low < high:
        middle = (low + high) / 2
        weight, above, below = _tally(scaled, tl.where(middle > low, middle, high), by_mass, vocab, block)
        low, high = tl.where(weight >= target, above, low), tl.where(weight >= target, high, below)
    return low


@triton.jit
def _sample(
    logits: tl.tensor,
    rows: tl.tensor,
    lengths: tl.tensor,
    reals: tl.tensor,
    integers: tl.tensor,
    history: tl.tensor,
    bias: tl.tensor,
    scaled: tl.tensor,
    out: tl.tensor,
    vocab: tl.constexpr,
    block: tl.constexpr,
) -> None:
    index, lane = tl.program_id(0).to(tl.int64), tl.arange(0, block)
    row = tl.load(rows + index).to(tl.int64)
    logits, scaled = logits + index * vocab, scaled + index * vocab
    reals, integers, history, bias = reals + 6 * row, integers + 4 * row, history + row * vocab, bias + row * vocab
    position, temperature, adjusted = tl.load(lengths + row), tl.load(reals), tl.load(integers + 3) != 0

    best, best_tokens = tl.full((block,), -float("inf"), tl.float32), tl.zeros((block,), tl.int32)
    for start in range(0, vocab, block):
        token = start + lane
        values = tl.load(logits + token, token < vocab, -float("inf"))
        if adjusted:
            seen, added = tl.load(history + token, token < vocab, 0), tl.load(bias + token, token < vocab, 0.0)
            values = _adjust(values, seen, added, reals, position < tl.load(integers + 2))
            values = tl.where(token < vocab, values, -float("inf"))
        if temperature > 0:
            tl.store(scaled + token, values, token < vocab)
        best, best_tokens = tl.where(values > best, values, best), tl.where(values > best, token, best_tokens)

    if temperature > 0:
        peak, divisor = tl.max(best), tl.maximum(temperature, _MIN_TEMPERATURE)
        for start in range(0, vocab, block):
            values = tl.load(scaled + start + lane, start + lane < vocab)
            tl.debug_barrier()
            tl.store(scaled + start + lane, (values - peak) / divisor, start + lane < vocab)
        tl.debug_barrier()
        floor, top_k, top_p = tl.maximum(tl.load(reals + 2), _LOWEST), tl.load(integers + 1), tl.load(reals + 1)
        if top_k > 0:
            floor = _cutoff(scaled, floor, top_k.to(tl.float32), False, vocab, block)
        if top_p < 1:
            floor = _cutoff(scaled, floor, top_p * _tally(scaled, floor, True, vocab, block)[0], True, vocab, block)

        seed = tl.load(integers)
        inner = _mix(_mix(seed.to(tl.uint32) + 0x9E3779B9) ^ position.to(tl.uint32))
        outer = _mix(_mix((seed >> 32).to(tl.uint32) + 0x7F4A7C15) + inner)
        best = tl.full((block,), -float("inf"), tl.float32)
        for start in range(0, vocab, block):
            token = start + lane
            values = tl.load(scaled + token, token < vocab, -float("inf"))
            bits = _mix(_mix(token.to(tl.uint32) ^ inner) + outer)
            uniform = tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)
            values = tl.where(values >= floor, values - tl.log(-log1p(-uniform)), -float("inf"))
            best, best_tokens = tl.where(values > best, values, best), tl.where(values > best, token, best_tokens)

    drawn = _first_best(best, best_tokens, vocab)
    tl.store(out + index, drawn)
    if adjusted:
        tl.atomic_add(history + drawn, _GENERATED)  # one thread's, where a load and a store would be every thread's


def sample(logits: Tensor, rows: Tensor, lengths: Tensor, state: sampling.SamplerState) -> Tensor:
    out, block = rows.new_empty(len(logits)), power_of_two(logits.shape[1], highest=8192)
    arguments = logits, rows, lengths, *state, torch.empty_like(logits), out, logits.shape[1], block
    launch(_sample, (len(logits),), *arguments, num_warps=power_of_two(block // 512 or 1))
    return out
