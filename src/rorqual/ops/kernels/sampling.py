"""The kernels of `ops.sampling`. One program draws one token, without sorting."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rorqual.ops import sampling
from rorqual.ops.kernels.arithmetic import log1p
from rorqual.ops.kernels.launch import await_inputs, launch, new_indices, power_of_two

_STOPS, _GENERATED = tl.constexpr(sampling.STOPS), tl.constexpr(sampling.GENERATED)
_LOWEST, _MIN_TEMPERATURE = tl.constexpr(sampling.LOWEST), tl.constexpr(sampling.MIN_TEMPERATURE)
_NO_TOKEN, _REJECTED = tl.constexpr(sampling.NO_TOKEN), tl.constexpr(sampling.REJECTED)
_LEAST_RESIDUAL, _TARGET_NOISE = tl.constexpr(sampling.LEAST_RESIDUAL), tl.constexpr(sampling.TARGET_NOISE)
_DRAFT_NOISE, _JUDGE_NOISE = tl.constexpr(sampling.DRAFT_NOISE), tl.constexpr(sampling.JUDGE_NOISE)
_HUGE = tl.constexpr(torch.finfo(torch.float32).max)


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = (x ^ (x >> 16)) * 0x85EBCA6B
    x = (x ^ (x >> 13)) * 0xC2B2AE35
    return x ^ (x >> 16)


@triton.jit
def _uniform(seed: tl.tensor, key: tl.tensor, position: tl.tensor, token: tl.tensor) -> tl.tensor:
    inner = _mix(_mix(seed.to(tl.uint32) + 0x9E3779B9) ^ position.to(tl.uint32)) ^ tl.cast(key, tl.uint32)
    outer = _mix(_mix((seed >> 32).to(tl.uint32) + 0x7F4A7C15) + inner)
    bits = _mix(_mix(token.to(tl.uint32) ^ inner) + outer)
    return tl.minimum((bits.to(tl.float32) + 0.5) * 2.0**-32, 1 - 2.0**-24)


@triton.jit
def _gumbel(seed: tl.tensor, key: tl.tensor, position: tl.tensor, token: tl.tensor) -> tl.tensor:
    return -tl.log(-log1p(-_uniform(seed, key, position, token)))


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
        values = tl.load(scaled + token, token < vocab, -float("inf")).to(tl.float32)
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
    depths: tl.tensor,
    lengths: tl.tensor,
    upcoming: tl.tensor,
    reals: tl.tensor,
    integers: tl.tensor,
    history: tl.tensor,
    bias: tl.tensor,
    guesses: tl.tensor | None,
    scaled: tl.tensor,
    out: tl.tensor,
    drafts: tl.constexpr,
    vocab: tl.constexpr,
    block: tl.constexpr,
) -> None:
    await_inputs()
    index, lane = tl.program_id(0).to(tl.int64), tl.arange(0, block)
    row, depth = tl.load(rows + index).to(tl.int64), tl.load(depths + index)
    logits, scaled, upcoming = logits + index * vocab, scaled + index * vocab, upcoming + row * (1 + drafts)
    reals, integers, history, bias = reals + 6 * row, integers + 5 * row, history + row * vocab, bias + row * vocab
    position, temperature, adjusted = tl.load(lengths + row) + depth, tl.load(reals), tl.load(integers + 3) != 0

    best, best_tokens = tl.full((block,), -float("inf"), tl.float32), tl.zeros((block,), tl.int32)
    for start in range(0, vocab, block):
        token = start + lane
        values = tl.load(logits + token, token < vocab, -float("inf"))
        if adjusted:
            seen, added = tl.load(history + token, token < vocab, 0), tl.load(bias + token, token < vocab, 0.0)
            for earlier in range(depth):
                seen += tl.where(token == tl.load(upcoming + 1 + earlier), _GENERATED, 0)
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

        seed, end = tl.load(integers), tl.full((), vocab, tl.int32)
        best = tl.full((block,), -float("inf"), tl.float32)
        if guesses is not None:
            guesses += (row * drafts + depth) * vocab
            judges = (depth < drafts) & (tl.load(integers + 4) == 0)
            draft, shift = tl.load(upcoming + 1 + depth, judges, _NO_TOKEN), tl.zeros((), tl.float32)
            if draft >= 0:  # then log(q / p) is guess - scaled + shift
                target_mass = _tally(scaled, floor, True, vocab, block)[0]
                shift = tl.log(target_mass / _tally(guesses, _LOWEST, True, vocab, block)[0])
                own = tl.load(scaled + draft)
                ratio = tl.exp(tl.load(guesses + draft).to(tl.float32) - own + shift)
                if (own >= floor) & (_uniform(seed, _JUDGE_NOISE, position, tl.zeros((), tl.int32)) * ratio < 1):
                    best_tokens, end = tl.zeros((block,), tl.int32) + draft, tl.zeros((), tl.int32)
        for start in range(0, end, block):
            token = start + lane
            values = tl.load(scaled + token, token < vocab, -float("inf"))
            kept = values >= floor
            if guesses is not None:  # noqa: SIM102 (one is decided when compiling)
                if draft >= 0:
                    ratios = tl.exp(tl.load(guesses + token, token < vocab, 0.0).to(tl.float32) - values + shift)
                    values += tl.log(tl.maximum(1 - ratios, _LEAST_RESIDUAL))
            values = tl.where(kept, values + _gumbel(seed, _TARGET_NOISE, position, token), -float("inf"))
            best, best_tokens = tl.where(values > best, values, best), tl.where(values > best, token, best_tokens)
    tl.store(out + index, _first_best(best, best_tokens, vocab))


def _launch_by_row(kernel: object, logits: Tensor, *arguments: object) -> None:
    block = power_of_two(logits.shape[1], highest=8192)
    shape = logits.shape[1], block
    launch(kernel, (len(logits),), logits, *arguments, *shape, num_warps=power_of_two(block // 512 or 1))


def sample(logits: Tensor, rows: Tensor, depths: Tensor, state: sampling.SamplerState) -> Tensor:
    out = rows.new_empty(len(logits))
    _launch_by_row(_sample, logits, rows, depths, *state, torch.empty_like(logits), out, state.upcoming.shape[1] - 1)
    return out


@triton.jit
def _load_finite(logits: tl.tensor, token: tl.tensor, vocab: tl.constexpr) -> tl.tensor:
    values = tl.load(logits + token, token < vocab, float("nan"))
    return tl.where(values == values, tl.minimum(tl.maximum(values, -_HUGE), _HUGE), -float("inf"))


@triton.jit(do_not_specialize=["depth"])
def _sample_drafts(
    logits: tl.tensor,
    rows: tl.tensor,
    depth: int,
    lengths: tl.tensor,
    reals: tl.tensor,
    integers: tl.tensor,
    guesses: tl.tensor | None,
    out: tl.tensor,
    drafts: tl.constexpr,
    vocab: tl.constexpr,
    block: tl.constexpr,
) -> None:
    await_inputs()
    index, lane = tl.program_id(0).to(tl.int64), tl.arange(0, block)
    logits += index * vocab
    best, best_tokens = tl.full((block,), -float("inf"), tl.float32), tl.zeros((block,), tl.int32)
    for start in range(0, vocab, block):
        values = _load_finite(logits, start + lane, vocab)
        best, best_tokens = tl.where(values > best, values, best), tl.where(values > best, start + lane, best_tokens)
    if guesses is not None:
        row = tl.load(rows + index).to(tl.int64)
        temperature = tl.load(reals + 6 * row)
        if temperature > 0:
            peak, divisor = tl.max(best), tl.maximum(temperature, _MIN_TEMPERATURE)
            seed, position = tl.load(integers + 5 * row), tl.load(lengths + row) + 1 + depth
            key = tl.where(tl.load(integers + 5 * row + 4) != 0, _TARGET_NOISE, _DRAFT_NOISE)
            best = tl.full((block,), -float("inf"), tl.float32)
            for start in range(0, vocab, block):
                token = start + lane
                values = (_load_finite(logits, token, vocab) - peak) / divisor
                guess = tl.where(values > _LOWEST, values, _LOWEST).to(tl.float16)
                tl.store(guesses + (row * drafts + depth) * vocab + token, guess, token < vocab)
                values = guess.to(tl.float32) + _gumbel(seed, key, position, token)
                better = (token < vocab) & (values > best)
                best, best_tokens = tl.where(better, values, best), tl.where(better, token, best_tokens)
    tl.store(out + index, _first_best(best, best_tokens, vocab))


def sample_drafts(logits: Tensor, rows: Tensor, depth: int, state: sampling.SamplerState) -> Tensor:
    out, tables = new_indices(rows), (state.lengths, state.reals, state.integers, state.guesses)
    _launch_by_row(_sample_drafts, logits, rows, depth, *tables, out, state.upcoming.shape[1] - 1)
    return out


@triton.jit
def _commit(
    drawn: tl.tensor,
    rows: tl.tensor,
    starts: tl.tensor,
    lengths: tl.tensor,
    upcoming: tl.tensor,
    integers: tl.tensor,
    history: tl.tensor,
    last: tl.tensor,
    width: tl.constexpr,
    vocab: tl.constexpr,
    block: tl.constexpr,
) -> None:
    await_inputs()
    index, depth = tl.program_id(0), tl.arange(0, block)
    row, start = tl.load(rows + index).to(tl.int64), tl.load(starts + index)
    count, upcoming = tl.load(starts + index + 1) - start, upcoming + row * width
    own = tl.load(drawn + start + depth, depth < count, 0)
    accepted = tl.min(tl.where(own != tl.load(upcoming + depth + 1, depth + 1 < count, _NO_TOKEN), depth, block))
    dropped = (depth > accepted) & (depth < count)
    marks = tl.where(tl.load(upcoming + depth, dropped, 0) >= 0, _REJECTED, _NO_TOKEN)
    tl.debug_barrier()
    tl.store(drawn + start + depth, marks, dropped)
    tl.store(upcoming, tl.sum(tl.where(depth == accepted, own, 0)))
    tl.store(last + index, start + accepted)
    # An atomic is one thread's, where a load and a store would be every thread's.
    tl.atomic_add(lengths + row, accepted)
    if tl.load(integers + 5 * row + 3) != 0:
        tl.atomic_add(history + row * vocab + own, _GENERATED, depth <= accepted)


def commit(drawn: Tensor, rows: Tensor, starts: Tensor, state: sampling.SamplerState) -> Tensor:
    last, width = new_indices(rows), state.upcoming.shape[1]
    tables, shape = (state.lengths, state.upcoming, state.integers, state.history), (width, state.history.shape[1])
    launch(_commit, (len(rows),), drawn, rows, starts, *tables, last, *shape, power_of_two(width, 32), num_warps=1)
    return last
