"""The kernels of `ops.sampling`. A pass over the vocabulary is split into parts, which each keep their best."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from rorqual.ops.common.arithmetic import log1p
from rorqual.ops.common.launch import cached_constexpr, empty_indices_like, launch, next_power_of_2, pdl_wait
from rorqual.ops.sampling import reference as sampling
from rorqual.sizes import cdiv

_STOPS, _GENERATED = tl.constexpr(sampling.STOP_TOKEN), tl.constexpr(sampling.GENERATED)
_LOWEST, _MIN_TEMPERATURE = tl.constexpr(sampling.MIN_SCALED_LOGIT), tl.constexpr(sampling.MIN_TEMPERATURE)
_NO_TOKEN, _REJECTED = tl.constexpr(sampling.NO_TOKEN), tl.constexpr(sampling.REJECTED)
_LEAST_RESIDUAL, _TARGET_NOISE = tl.constexpr(sampling.MIN_RECOVERY_FRACTION), tl.constexpr(sampling.TARGET_NOISE)
_DRAFT_NOISE, _JUDGE_NOISE = tl.constexpr(sampling.DRAFT_NOISE), tl.constexpr(sampling.ACCEPTANCE_NOISE)
_NOT_FINITE = tl.constexpr(sampling.NOT_FINITE)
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
def _finite(values: tl.tensor) -> tl.tensor:
    return tl.where(values == values, tl.minimum(tl.maximum(values, -_HUGE), _HUGE), -float("inf"))


@triton.jit
def _adjust(
    values: tl.tensor, history: tl.tensor, bias: tl.tensor, reals: tl.tensor, may_not_stop: tl.tensor
) -> tl.tensor:
    repetition, presence, frequency = tl.load(reals + 3), tl.load(reals + 4), tl.load(reals + 5)
    times = history // _GENERATED
    values += bias
    repeated = tl.where(values > 0, values / repetition, values * repetition)
    values = tl.where((history | _STOPS) != _STOPS, repeated, values) - frequency * times - presence * (times > 0)
    return tl.where(may_not_stop & ((history & _STOPS) != 0), -float("inf"), _finite(values))


class _Parts(NamedTuple):
    """[draws, count]: the best value of each part, and its token."""

    best: tl.tensor
    tokens: tl.tensor
    count: tl.constexpr
    count_block: tl.constexpr
    size: tl.constexpr
    vocab: tl.constexpr


@triton.jit
def _part_tokens(parts: _Parts) -> tl.tensor:
    return tl.program_id(1) * parts.size + tl.arange(0, parts.size)


@triton.jit
def _keep_best(parts: _Parts, values: tl.tensor) -> None:
    _keep_best_of(parts, values, _part_tokens(parts))


@triton.jit
def _keep_best_of(parts: _Parts, values: tl.tensor, labels: tl.tensor) -> None:
    """Stores the largest of this part's values, and the lowest label that has it."""
    token, place = _part_tokens(parts), tl.program_id(0) * parts.count + tl.program_id(1)
    values = tl.where((values == values) & (token < parts.vocab), values, -float("inf"))
    best = tl.max(values)
    tl.store(parts.best + place, best)
    tl.store(parts.tokens + place, tl.min(tl.where(values == best, labels, parts.vocab - 1)))


@triton.jit
def _load_best(parts: _Parts) -> tuple[tl.tensor, tl.tensor]:
    place = tl.program_id(0) * parts.count + tl.minimum(tl.arange(0, parts.count_block), parts.count - 1)
    return tl.load(parts.best + place), tl.load(parts.tokens + place)


@triton.jit
def _final_argmax_kernel(parts: _Parts, out: tl.tensor) -> None:
    pdl_wait()
    best, tokens = _load_best(parts)
    tl.store(out + tl.program_id(0), tl.min(tl.where(best == tl.max(best), tokens, parts.vocab - 1)))


def _new_parts(logits: Tensor) -> _Parts:
    size = next_power_of_2(logits.shape[1], maximum=2048)
    best = logits.new_empty(len(logits), cdiv(logits.shape[1], size))
    constants = best.shape[1], next_power_of_2(best.shape[1]), size, logits.shape[1]
    return _Parts(best, torch.empty_like(best, dtype=torch.int32), *map(cached_constexpr, constants))


@triton.jit
def _tally(
    row: tl.tuple, bound: tl.tensor, by_mass: tl.constexpr, vocab: tl.constexpr, block: tl.constexpr
) -> tl.tuple:
    """The number or mass of the scaled values from `bound` up, the lowest of them, and the highest of the others."""
    logits, peak, divisor = row
    weight = tl.zeros((block,), tl.float32)
    above, below = tl.zeros((block,), tl.float32), tl.full((block,), -float("inf"), tl.float32)
    for start in range(0, vocab, block):
        token = start + tl.arange(0, block)
        values = (tl.load(logits + token, token < vocab, -float("inf")).to(tl.float32) - peak) / divisor
        weight += tl.where(values >= bound, tl.exp(values) if by_mass else 1.0, 0.0)
        above = tl.where(values >= bound, tl.minimum(above, values), above)
        below = tl.where(values < bound, tl.maximum(below, values), below)
    return tl.sum(weight), tl.min(above), tl.max(below)


@triton.jit
def _cutoff(
    row: tl.tuple, low: tl.tensor, target: tl.tensor, by_mass: tl.constexpr, vocab: tl.constexpr, block: tl.constexpr
) -> tl.tensor:
    """The highest value from which the tally reaches `target`. Each probe snaps to a real value, so few are needed."""
    high = tl.zeros((), tl.float32)
    while low < high:
        middle = (low + high) / 2
        weight, above, below = _tally(row, tl.where(middle > low, middle, high), by_mass, vocab, block)
        low, high = tl.where(weight >= target, above, low), tl.where(weight >= target, high, below)
    return low


@triton.jit
def _process_logits_kernel(
    logits: tl.tensor,
    rows: tl.tensor,
    depths: tl.tensor,
    lengths: tl.tensor,
    upcoming: tl.tensor,
    reals: tl.tensor,
    integers: tl.tensor,
    history: tl.tensor,
    bias: tl.tensor,
    masked: tl.tensor,
    masks: tl.tensor,
    adjusted: tl.tensor,
    parts: _Parts,
    drafts: tl.constexpr,
) -> None:
    """Applies bias, penalties and the mask. What it keeps is a greedy draw.

    A logit that is not finite is kept as NOT_FINITE with the value +inf, which no other has, so it wins the draw.
    """
    pdl_wait()
    index, token = tl.program_id(0).to(tl.int64), _part_tokens(parts)
    row, depth, inside = tl.load(rows + index).to(tl.int64), tl.load(depths + index), token < parts.vocab
    values = tl.load(logits + index * parts.vocab + token, inside, 0.0)
    finite = tl.abs(values) <= _HUGE
    mask_count = tl.load(masked + 2 * row + 1)
    if tl.load(integers + 5 * row + 3) != 0:
        seen, added = (
            tl.load(history + row * parts.vocab + token, inside, 0),
            tl.load(bias + row * parts.vocab + token, inside),
        )
        for earlier in range(depth):
            seen += tl.where(token == tl.load(upcoming + row * (1 + drafts) + 1 + earlier), _GENERATED, 0)
        values = _adjust(
            values, seen, added, reals + 6 * row, tl.load(lengths + row) + depth < tl.load(integers + 5 * row + 2)
        )
    if depth < mask_count:
        mask = masks + (tl.load(masked + 2 * row) + depth).to(tl.int64) * ((parts.vocab + 31) // 32)
        values = tl.where((tl.load(mask + token // 32, inside, 0) >> (token % 32)) & 1 != 0, values, -float("inf"))
    tl.store(adjusted + index * parts.vocab + token, values, inside)
    _keep_best_of(parts, tl.where(finite, values, float("inf")), tl.where(finite, token, _NOT_FINITE))


@triton.jit
def _cutoff_and_verify_kernel(
    adjusted: tl.tensor,
    rows: tl.tensor,
    depths: tl.tensor,
    lengths: tl.tensor,
    upcoming: tl.tensor,
    reals: tl.tensor,
    integers: tl.tensor,
    guesses: tl.tensor | None,
    terms: tl.tensor,
    verdicts: tl.tensor,
    parts: _Parts,
    drafts: tl.constexpr,
    block: tl.constexpr,
) -> None:
    """Finds a draw's terms: its peak, floor and shift. The verdict is an accepted draft, REJECTED, or NO_TOKEN."""
    pdl_wait()
    vocab: tl.constexpr = parts.vocab
    index = tl.program_id(0).to(tl.int64)
    row, depth = tl.load(rows + index).to(tl.int64), tl.load(depths + index)
    adjusted, reals, integers = adjusted + index * vocab, reals + 6 * row, integers + 5 * row
    if tl.load(reals) > 0:
        peak, divisor = tl.max(_load_best(parts)[0]), tl.maximum(tl.load(reals), _MIN_TEMPERATURE)
        scaled, floor = (adjusted, peak, divisor), tl.maximum(tl.load(reals + 2), _LOWEST)
        top_k, top_p = tl.load(integers + 1), tl.load(reals + 1)
        if (top_k > 0) & (peak <= _HUGE):
            floor = _cutoff(scaled, floor, top_k.to(tl.float32), False, vocab, block)
        if (top_p < 1) & (peak <= _HUGE):
            floor = _cutoff(scaled, floor, top_p * _tally(scaled, floor, True, vocab, block)[0], True, vocab, block)
        verdict, shift = tl.full((), _NO_TOKEN, tl.int32), tl.zeros((), tl.float32)
        if guesses is not None:
            guesses += (row * drafts + depth) * vocab
            judges = (depth < drafts) & (tl.load(integers + 4) == 0)
            draft = tl.load(upcoming + row * (1 + drafts) + 1 + depth, judges, _NO_TOKEN)
            if draft >= 0:  # then log(q / p) is guess - scaled + shift
                target_mass = _tally(scaled, floor, True, vocab, block)[0]
                shift = tl.log(target_mass / _tally((guesses, 0.0, 1.0), _LOWEST, True, vocab, block)[0])
                own = (tl.load(adjusted + draft) - peak) / divisor
                ratio = tl.exp(tl.load(guesses + draft).to(tl.float32) - own + shift)
                chance = _uniform(
                    tl.load(integers), _JUDGE_NOISE, tl.load(lengths + row) + depth, tl.zeros((), tl.int32)
                )
                verdict = tl.where((own >= floor) & (chance * ratio < 1), draft, _REJECTED)
        tl.store(terms + 3 * index, peak)
        tl.store(terms + 3 * index + 1, floor)
        tl.store(terms + 3 * index + 2, shift)
        tl.store(verdicts + index, verdict)


@triton.jit
def _gumbel_sample_kernel(
    adjusted: tl.tensor,
    rows: tl.tensor,
    depths: tl.tensor,
    lengths: tl.tensor,
    reals: tl.tensor,
    integers: tl.tensor,
    guesses: tl.tensor | None,
    terms: tl.tensor,
    verdicts: tl.tensor,
    parts: _Parts,
    drafts: tl.constexpr,
) -> None:
    pdl_wait()
    index, token = tl.program_id(0).to(tl.int64), _part_tokens(parts)
    row, depth, inside = tl.load(rows + index).to(tl.int64), tl.load(depths + index), token < parts.vocab
    temperature, terms = tl.load(reals + 6 * row), terms + 3 * index
    peak = tl.load(terms, temperature > 0, float("inf"))
    if peak <= _HUGE:  # Otherwise the draw is greedy or NOT_FINITE, and what the survey kept stands.
        values = tl.load(adjusted + index * parts.vocab + token, inside)
        values = (values - peak) / tl.maximum(temperature, _MIN_TEMPERATURE)
        kept = values >= tl.load(terms + 1)
        if guesses is not None:
            verdict = tl.load(verdicts + index)
            kept = tl.where(verdict >= 0, token == verdict, kept)
            if verdict == _REJECTED:
                guess = tl.load(guesses + (row * drafts + depth) * parts.vocab + token, inside).to(tl.float32)
                values += tl.log(tl.maximum(1 - tl.exp(guess - values + tl.load(terms + 2)), _LEAST_RESIDUAL))
        noise = _gumbel(tl.load(integers + 5 * row), _TARGET_NOISE, tl.load(lengths + row) + depth, token)
        _keep_best(parts, tl.where(kept, values + noise, -float("inf")))


def sample(logits: Tensor, rows: Tensor, depths: Tensor, state: sampling.SamplerState) -> Tensor:
    parts, drafts, block = (
        _new_parts(logits),
        state.next_input_ids.shape[1] - 1,
        next_power_of_2(logits.shape[1], maximum=8192),
    )
    adjusted, out, count = torch.empty_like(logits), rows.new_empty(len(logits)), len(logits)
    place, settings = (rows, depths, state.lengths), (state.float_params, state.int_params)
    found = state.draft_logits, logits.new_empty(count, 3), rows.new_empty(count), parts, drafts
    launch(
        _process_logits_kernel,
        parts.best.shape,
        logits,
        *place,
        state.next_input_ids,
        *settings,
        state.token_history,
        state.logit_bias,
        state.bitmask_ranges,
        state.bitmasks,
        adjusted,
        parts,
        drafts,
    )
    launch(
        _cutoff_and_verify_kernel,
        (count,),
        adjusted,
        *place,
        state.next_input_ids,
        *settings,
        *found,
        block,
        num_warps=next_power_of_2(block // 512 or 1),
    )
    launch(_gumbel_sample_kernel, parts.best.shape, adjusted, *place, *settings, *found)
    launch(_final_argmax_kernel, (count,), parts, out, num_warps=1)
    return out


@triton.jit
def _load_drafters(logits: tl.tensor, parts: _Parts) -> tl.tensor:
    token = _part_tokens(parts)
    return _finite(tl.load(logits + tl.program_id(0).to(tl.int64) * parts.vocab + token, token < parts.vocab))


@triton.jit
def _draft_argmax_kernel(logits: tl.tensor, parts: _Parts) -> None:
    pdl_wait()
    _keep_best(parts, _load_drafters(logits, parts))


@triton.jit(do_not_specialize=["depth"])
def _draft_gumbel_sample_kernel(
    logits: tl.tensor,
    rows: tl.tensor,
    depth: int,
    lengths: tl.tensor,
    reals: tl.tensor,
    integers: tl.tensor,
    guesses: tl.tensor,
    surveyed: _Parts,
    parts: _Parts,
    drafts: tl.constexpr,
) -> None:
    pdl_wait()
    row, token, values = (
        tl.load(rows + tl.program_id(0)).to(tl.int64),
        _part_tokens(parts),
        _load_drafters(logits, parts),
    )
    temperature = tl.load(reals + 6 * row)
    if temperature > 0:
        values = (values - tl.max(_load_best(surveyed)[0])) / tl.maximum(temperature, _MIN_TEMPERATURE)
        guess = tl.where(values > _LOWEST, values, _LOWEST).to(tl.float16)
        tl.store(guesses + (row * drafts + depth) * parts.vocab + token, guess, token < parts.vocab)
        key = tl.where(tl.load(integers + 5 * row + 4) != 0, _TARGET_NOISE, _DRAFT_NOISE)
        values = guess.to(tl.float32) + _gumbel(
            tl.load(integers + 5 * row), key, tl.load(lengths + row) + 1 + depth, token
        )
    _keep_best(parts, values)


def sample_drafts(logits: Tensor, rows: Tensor, depth: int, state: sampling.SamplerState) -> Tensor:
    out, parts = empty_indices_like(rows), _new_parts(logits)
    launch(_draft_argmax_kernel, parts.best.shape, logits, parts)
    if state.draft_logits is not None:
        surveyed, parts, tables = (
            parts,
            _new_parts(logits),
            (state.lengths, state.float_params, state.int_params, state.draft_logits),
        )
        launch(
            _draft_gumbel_sample_kernel,
            parts.best.shape,
            logits,
            rows,
            depth,
            *tables,
            surveyed,
            parts,
            state.draft_logits.shape[1],
        )
    launch(_final_argmax_kernel, (len(logits),), parts, out, num_warps=1)
    return out


@triton.jit
def _accept_tokens_kernel(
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
    pdl_wait()
    index, depth = tl.program_id(0), tl.arange(0, block)
    row, start = tl.load(rows + index).to(tl.int64), tl.load(starts + index)
    count, upcoming = tl.load(starts + index + 1) - start, upcoming + row * width
    own = tl.load(drawn + start + depth, depth < count, 0)
    accepted = tl.min(tl.where(own != tl.load(upcoming + depth + 1, depth + 1 < count, _NO_TOKEN), depth, block))
    dropped = (depth > accepted) & (depth < count)
    marks = tl.where(tl.load(upcoming + depth, dropped, 0) >= 0, _REJECTED, _NO_TOKEN)
    tl.debug_barrier()
    tl.store(drawn + start + depth, marks, dropped)
    own = tl.maximum(own, 0)
    tl.store(upcoming, tl.sum(tl.where(depth == accepted, own, 0)))
    tl.store(last + index, start + accepted)
    # An atomic is one thread's, where a load and a store would be every thread's.
    tl.atomic_add(lengths + row, accepted)
    if tl.load(integers + 5 * row + 3) != 0:
        tl.atomic_add(history + row * vocab + own, _GENERATED, depth <= accepted)


def accept_tokens(drawn: Tensor, rows: Tensor, starts: Tensor, state: sampling.SamplerState) -> Tensor:
    last, width = empty_indices_like(rows), state.next_input_ids.shape[1]
    tables, shape = (
        (state.lengths, state.next_input_ids, state.int_params, state.token_history),
        (width, state.token_history.shape[1]),
    )
    launch(
        _accept_tokens_kernel,
        (len(rows),),
        drawn,
        rows,
        starts,
        *tables,
        last,
        *shape,
        next_power_of_2(width, 32),
        num_warps=1,
    )
    return last
