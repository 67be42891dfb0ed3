"""Draws one token for each row of logits.

The order is vLLM's: bias, penalties, temperature, min-p, top-k, top-p. The draw is a Gumbel maximum whose noise is a
hash of (seed, position, token), so it depends on neither the batch, nor preemption, nor the device.
"""

import math
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rorqual.ops.dispatch import operation

# The parts of an entry of `SamplerState.history`.
IN_PROMPT, STOPS, GENERATED = 1, 2, 4
LOWEST = -64.0  # a scaled logit this far under the largest cannot win: the noise spans less
MIN_TEMPERATURE = 1e-30


class SamplerState(NamedTuple):
    """By row. `history` and `bias` hold nothing for a row that is not `adjusted`."""

    reals: Tensor  # float32 [rows, 6]: temperature, top_p, log(min_p), repetition, presence and frequency penalty
    integers: Tensor  # int64 [rows, 4]: seed, top_k, first position that may stop, adjusted
    history: Tensor  # int32 [rows, vocabulary]: IN_PROMPT + STOPS + GENERATED * times
    bias: Tensor  # float32 [rows, vocabulary]


@operation
def sample(logits: Tensor, rows: Tensor, lengths: Tensor, state: SamplerState) -> Tensor:
    """float32 [n, vocabulary] -> int32 [n], always in the vocabulary. A row's length is its new token's position."""
    tokens = []
    settings = (table.tolist() for table in (rows, lengths[rows], state.reals[rows], state.integers[rows]))
    for values, row, position, reals, (seed, top_k, may_stop, adjusted) in zip(logits, *settings, strict=True):
        temperature, top_p, log_min_p, repetition, presence, frequency = reals
        if adjusted:
            history = state.history[row]
            times = history // GENERATED
            values = values + state.bias[row]
            repeated = torch.where(values > 0, values / repetition, values * repetition)
            values = torch.where(history & ~STOPS != 0, repeated, values) - frequency * times - presence * (times > 0)
            values = values.nan_to_num(-torch.inf)
            if position < may_stop:
                values = values.where(history & STOPS == 0, -torch.inf)
        if temperature:
            scaled = (values - values.max()) / max(temperature, MIN_TEMPERATURE)
            kept = scaled >= _cutoff(scaled, max(log_min_p, LOWEST), top_k, top_p)
            values = (scaled + _gumbel(seed, position, len(values)).to(values.device)).where(kept, -torch.inf)
        tokens.append(int(values.cpu().numpy().argmax()))  # several times faster than torch's
        if adjusted:
            state.history[row, tokens[-1]] += GENERATED
    return torch.tensor(tokens, dtype=torch.int32, device=logits.device)


def _cutoff(scaled: Tensor, floor: float, top_k: int, top_p: float) -> float:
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


def _gumbel(seed: int, position: int, count: int) -> Tensor:
    low, high, place = np.array([[seed & 0xFFFFFFFF], [seed >> 32], [position & 0xFFFFFFFF]], dtype=np.uint32)
    inner = _mix(_mix(low + np.uint32(0x9E3779B9)) ^ place)
    outer = _mix(_mix(high + np.uint32(0x7F4A7C15)) + inner)
    bits = _mix(_mix(np.arange(count, dtype=np.uint32) ^ inner) + outer)
    # Small draws win, and floats are dense near 0, so the tail of the noise is resolved down to 2^-33.
    uniform = torch.from_numpy(bits.astype(np.float32)).add_(0.5).mul_(2.0**-32).clamp_max_(1 - 2.0**-24)
    return -torch.log(-torch.log1p(-uniform))


def log_floor(min_p: float) -> float:
    return math.log(min_p) if min_p else LOWEST
