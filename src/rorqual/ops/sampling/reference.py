"""Draws tokens from logits, judges drafts, and commits what is accepted.

The order is vLLM's: mask, bias, penalties, temperature, min-p, top-k, top-p. The draw is a Gumbel maximum whose noise
is a hash of (seed, position, token), so it depends on neither the batch, nor preemption, nor the device.

A draft is judged by rejection sampling: with the target's distribution p and the drafter's q, it stays with probability
p / q, and is otherwise replaced by a draw from max(p - q, 0). So every draw is distributed as p. Where the draft was
chosen outright, that is the same as drawing from p and comparing.

Which token that gives depends on the drafts. So a `repeatable` row always draws from p and compares, and its drafter
uses the target's noise, which makes the two agree nearly as often.
"""

import math
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rorqual.heartbeat import record_progress
from rorqual.ops.common.dispatch import operation

# The parts of an entry of `SamplerState.history`.
IN_PROMPT, STOP_TOKEN, GENERATED = 1, 2, 4
NO_TOKEN, REJECTED = -1, -2
NOT_FINITE = -3  # Takes the place of a token whose logits hold a NaN or an infinity.
MIN_SCALED_LOGIT = -64.0  # a scaled logit this far under the largest cannot win: the noise spans less
MIN_TEMPERATURE = 1e-30
MIN_RECOVERY_FRACTION = 1e-9  # of p, for when rounding leaves nothing of p - q
TARGET_NOISE, DRAFT_NOISE, ACCEPTANCE_NOISE = 0, 0x3C6EF372, 0x5BE0CD19  # keys of independent streams


class SamplerState(NamedTuple):
    """By row. `history` and `bias` hold nothing for a row that is not `adjusted`."""

    lengths: Tensor  # int32 [rows]: the position of the next token to be drawn
    next_input_ids: Tensor  # int32 [rows, 1 + drafts]: the token sampled last, then its drafts, then NO_TOKEN
    float_params: (
        Tensor  # float32 [rows, 6]: temperature, top_p, log(min_p), repetition, presence and frequency penalty
    )
    int_params: Tensor  # int64 [rows, 5]: seed, top_k, first position that may stop, adjusted, repeatable
    token_history: Tensor  # int32 [rows, vocabulary]: IN_PROMPT + STOPS + GENERATED * times
    logit_bias: Tensor  # float32 [rows, vocabulary]
    draft_logits: (
        Tensor | None
    )  # float16 [rows, drafts, vocabulary]: log q plus a constant. None if drafts are not sampled
    bitmask_ranges: Tensor  # int32 [rows, 2]: a row's first mask, and how many of its draws have one
    bitmasks: Tensor  # int32 [draws, vocabulary / 32]: a bit for each token that may be drawn


@operation
def sample(logits: Tensor, rows: Tensor, depths: Tensor, state: SamplerState) -> Tensor:
    """float32 [n, vocabulary] -> int32 [n], each in the vocabulary or NOT_FINITE.

    A draw assumes that `depth` drafts were accepted. It equals the next draft if that is accepted too.
    """
    tokens = []
    tables = state.lengths, state.next_input_ids, state.float_params, state.int_params, state.bitmask_ranges
    for values, row, depth, length, upcoming, reals, integers, (first_mask, masks) in zip(
        logits, rows.tolist(), depths.tolist(), *(table[rows].tolist() for table in tables), strict=True
    ):
        record_progress()
        if not math.isfinite(values.abs().max()):  # The maximum is NaN if any value is.
            tokens.append(NOT_FINITE)
            continue
        (temperature, top_p, log_min_p, *penalties), (seed, top_k, may_stop, adjusted, repeatable) = reals, integers
        position, draft = length + depth, [*upcoming, NO_TOKEN][depth + 1]
        if adjusted:
            history = state.token_history[row].clone()
            for token in upcoming[1 : depth + 1]:
                history[token] += GENERATED * (token >= 0)
            values = _apply_penalties(values + state.logit_bias[row], history, penalties, position < may_stop)
        if depth < masks:
            bits = np.unpackbits(state.bitmasks[first_mask + depth].cpu().numpy().view(np.uint8), bitorder="little")
            values = values.where(torch.from_numpy(bits[: len(values)] > 0).to(values.device), -torch.inf)
        if temperature:
            scaled = (values - values.max()) / max(temperature, MIN_TEMPERATURE)
            values = scaled.where(
                scaled >= _find_cutoff(scaled, max(log_min_p, MIN_SCALED_LOGIT), top_k, top_p), -torch.inf
            )
            if state.draft_logits is not None and draft >= 0 and not repeatable:
                values = _rejection_sample(values, state.draft_logits[row, depth].float(), draft, seed, position)
            values = values + _gumbel(seed, TARGET_NOISE, position, len(values)).to(values.device)
        tokens.append(_argmax(values))
    return torch.tensor(tokens, dtype=torch.int32, device=logits.device)


@operation
def sample_drafts(logits: Tensor, rows: Tensor, depth: int, state: SamplerState) -> Tensor:
    """Each row's draft at `depth`, at its temperature alone. The distribution is kept in `guesses`."""
    tokens = []
    for values, row in zip(logits, rows.tolist(), strict=True):
        record_progress()
        values, temperature = values.nan_to_num(-torch.inf), float(state.float_params[row, 0])
        if state.draft_logits is not None and temperature:
            scaled = (values - values.max()) / max(temperature, MIN_TEMPERATURE)
            state.draft_logits[row, depth] = scaled.nan_to_num(MIN_SCALED_LOGIT).clamp_min(MIN_SCALED_LOGIT)
            seed, *_, repeatable = state.int_params[row].tolist()
            position = int(state.lengths[row]) + 1 + depth
            noise = _gumbel(seed, TARGET_NOISE if repeatable else DRAFT_NOISE, position, len(values))
            values = state.draft_logits[row, depth].float() + noise.to(values.device)
        tokens.append(_argmax(values))
    return torch.tensor(tokens, dtype=torch.int32, device=logits.device)


@operation
def accept_tokens(drawn: Tensor, rows: Tensor, starts: Tensor, state: SamplerState) -> Tensor:
    """Each row's draws, `starts[i]` up to the next, count as far as the first that differs from its draft.

    In `drawn`, later ones become REJECTED, or NO_TOKEN if no draft led there. Returns the index of each row's last.
    A row that draws NOT_FINITE goes on from token 0, so that its next step is harmless until the host ends it.
    """
    last, draws = [], drawn.tolist()
    by_row = (
        rows.tolist(),
        state.next_input_ids[rows].tolist(),
        state.int_params[rows, 3].tolist(),
        pairwise(starts.tolist()),
    )
    for row, (_, *drafts), adjusted, (start, stop) in zip(*by_row, strict=True):
        own = draws[start:stop]
        accepted = next((depth for depth, token in enumerate(own[:-1]) if token != drafts[depth]), len(own) - 1)
        for depth in range(accepted + 1, len(own)):
            draws[start + depth] = REJECTED if drafts[depth - 1] >= 0 else NO_TOKEN
        for token in own[: accepted + 1] if adjusted else ():
            state.token_history[row, max(token, 0)] += GENERATED
        state.next_input_ids[row, 0] = max(own[accepted], 0)
        state.lengths[row] += accepted
        last.append(start + accepted)
    drawn.copy_(drawn.new_tensor(draws))
    return drawn.new_tensor(last)


def _argmax(values: Tensor) -> int:
    return int(values.cpu().numpy().argmax())  # several times faster than torch's


def _apply_penalties(values: Tensor, history: Tensor, penalties: list[float], may_not_stop: bool) -> Tensor:
    (repetition, presence, frequency), times = penalties, history // GENERATED
    repeated = torch.where(values > 0, values / repetition, values * repetition)
    values = torch.where(history & ~STOP_TOKEN != 0, repeated, values) - frequency * times - presence * (times > 0)
    values = values.nan_to_num(-torch.inf)
    return values.where(history & STOP_TOKEN == 0, -torch.inf) if may_not_stop else values


def _rejection_sample(target: Tensor, guess: Tensor, draft: int, seed: int, position: int) -> Tensor:
    """The log-weights to draw from: the draft's alone, or what q leaves of p."""
    ratio = (guess.log_softmax(0) - target.log_softmax(0)).exp()  # q / p
    if _uniform(seed, ACCEPTANCE_NOISE, position, 1).item() * ratio[draft] < 1:
        return target.where(torch.arange(len(target), device=target.device) == draft, -torch.inf)
    return target + (1 - ratio).clamp_min(MIN_RECOVERY_FRACTION).log()


def _find_cutoff(scaled: Tensor, floor: float, top_k: int, top_p: float) -> float:
    """The lowest value that stays. Tokens that tie with it stay too."""
    if not top_k and top_p == 1:
        return floor
    values = scaled.cpu().numpy()
    ranked = np.sort(values[values >= floor])[::-1]
    if 0 < top_k < len(ranked):
        floor = float(ranked[top_k - 1])
        ranked = ranked[ranked >= floor]
    if top_p < 1 and len(ranked):
        mass = np.exp(ranked.astype(np.float64)).cumsum()
        floor = float(ranked[np.searchsorted(mass, top_p * mass[-1])])
    return floor


def _mix(x: np.ndarray) -> np.ndarray:
    """MurmurHash3's finaliser."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return np.asarray(x ^ (x >> 16))


def _uniform(seed: int, key: int, position: int, count: int) -> Tensor:
    low, high, place = np.array([[seed & 0xFFFFFFFF], [seed >> 32], [position & 0xFFFFFFFF]], dtype=np.uint32)
    inner = _mix(_mix(low + np.uint32(0x9E3779B9)) ^ place) ^ np.uint32(key)
    outer = _mix(_mix(high + np.uint32(0x7F4A7C15)) + inner)
    bits = _mix(_mix(np.arange(count, dtype=np.uint32) ^ inner) + outer)
    return torch.from_numpy(bits.astype(np.float32)).add_(0.5).mul_(2.0**-32).clamp_max_(1 - 2.0**-24)


def _gumbel(seed: int, key: int, position: int, count: int) -> Tensor:
    # Small draws win, and floats are dense near 0, so the tail of the noise is resolved down to 2^-33.
    return -torch.log(-torch.log1p(-_uniform(seed, key, position, count)))


def min_p_to_cutoff(min_p: float) -> float:
    return math.log(min_p) if min_p else MIN_SCALED_LOGIT
