"""Samples tokens from logits, verifies drafts, and commits the accepted tokens.

Logits are processed in vLLM's order: bitmask, bias, penalties, temperature, min-p, top-k and top-p. Sampling takes the
maximum after adding Gumbel noise. That noise is a hash of (seed, position, token), so it does not depend on the batch,
on preemption or on the device.

Drafts are verified by rejection sampling. With the target model's distribution p and the drafter's q, a draft is
accepted with probability p / q, and is otherwise replaced by a sample from max(p - q, 0). Every token is therefore
distributed as p. For a draft that was chosen greedily, this is the same as sampling from p and comparing.

The token that rejection sampling gives depends on the drafts. A sequence that is `is_draft_invariant` therefore always
samples from p and compares, so its tokens are the same however many drafts a step verifies. Its drafter uses the
target's noise, so nearly as many drafts are accepted.
"""

import math
from itertools import pairwise

import numpy as np
import torch
from torch import Tensor

from rorqual.heartbeat import record_progress
from rorqual.ops.common.dispatch import operation
from rorqual.ops.sampling.state import (
    ACCEPTANCE_NOISE,
    DRAFT_NOISE,
    GENERATED,
    MAX_DRAFT_LOGIT,
    MIN_RECOVERY_FRACTION,
    MIN_SCALED_LOGIT,
    MIN_TEMPERATURE,
    NO_TOKEN,
    NOT_FINITE,
    REJECTED,
    STOP_TOKEN,
    TARGET_NOISE,
    FloatParams,
    IntParams,
    MarkovHead,
    SamplerState,
)


@operation
def sample(logits: Tensor, seq_indices: Tensor, draft_depths: Tensor, state: SamplerState) -> Tensor:
    """Samples a token from each row of logits.

    A sample at depth d assumes that its sequence's first d drafts are accepted. It equals the next draft exactly when
    that draft is accepted too.

    Args:
        logits: [num_samples, vocab_size] float32
        seq_indices: [num_samples] int32
        draft_depths: [num_samples] int32

    Returns:
        [num_samples] int32. Each is a token id, or NOT_FINITE.
    """
    lengths = state.lengths[seq_indices].tolist()
    next_input_ids = state.next_input_ids[seq_indices].tolist()
    float_rows = state.float_params[seq_indices].tolist()
    int_rows = state.int_params[seq_indices].tolist()
    bitmask_ranges = state.bitmask_ranges[seq_indices].tolist()

    token_ids = []
    for i, (row, seq_idx, depth) in enumerate(zip(logits, seq_indices.tolist(), draft_depths.tolist(), strict=True)):
        record_progress()
        # The maximum is NaN if any value is.
        if not math.isfinite(row.abs().max()):
            token_ids.append(NOT_FINITE)
            continue
        float_params = FloatParams._make(float_rows[i])
        int_params = IntParams._make(int_rows[i])
        position = lengths[i] + depth
        draft_ids = next_input_ids[i][1:]

        if int_params.needs_penalties:
            history = state.token_history[seq_idx].clone()
            for draft_id in draft_ids[:depth]:
                if draft_id >= 0:
                    history[draft_id] += GENERATED
            forbid_stop = position < int_params.first_stop_position
            row = _apply_penalties(row + state.logit_bias[seq_idx], history, float_params, forbid_stop)

        first_bitmask_idx, num_bitmasks = bitmask_ranges[i]
        if depth < num_bitmasks:
            row = _apply_bitmask(row, state.bitmasks[first_bitmask_idx + depth])

        if float_params.temperature:
            scaled = _scale_logits(row, float_params.temperature)
            min_p_cutoff = max(float_params.log_min_p, MIN_SCALED_LOGIT)
            cutoff = _find_cutoff(scaled, min_p_cutoff, int_params.top_k, float_params.top_p)
            row = scaled.where(scaled >= cutoff, -torch.inf)

            draft_id = draft_ids[depth] if depth < len(draft_ids) else NO_TOKEN
            if state.draft_logits is not None and draft_id >= 0 and not int_params.is_draft_invariant:
                draft_logits = _scale_logits(state.draft_logits[seq_idx, depth].float(), float_params.temperature)
                row = _rejection_sample(row, draft_logits, draft_id, int_params.seed, position)
            row = row + _gumbel_noise(int_params.seed, TARGET_NOISE, position, len(row)).to(row.device)
        token_ids.append(_argmax(row))
    return torch.tensor(token_ids, dtype=torch.int32, device=logits.device)


@operation
def sample_drafts(logits: Tensor, seq_indices: Tensor, depth: int, state: SamplerState) -> Tensor:
    """Samples each sequence's draft number `depth`, and stores its distribution in `state.draft_logits`.

    Only the temperature applies. Without `state.draft_logits`, the choice is greedy.

    Args:
        logits: [num_seqs, vocab_size] float32
        seq_indices: [num_seqs] int32

    Returns:
        [num_seqs] int32
    """
    return _sample_drafts(logits, seq_indices, depth, state)


@operation
def sample_markov_drafts(
    base_logits: Tensor, seq_indices: Tensor, first_ids: Tensor, markov: MarkovHead, state: SamplerState
) -> Tensor:
    """Samples all drafts in turn, as `sample_drafts` does, after adding to each one's logits the Markov head's term.

    Args:
        base_logits: [num_seqs, num_drafts, vocab_size] float32
        seq_indices: [num_seqs] int32
        first_ids: [num_seqs] int32, with any stride. The token before each sequence's first draft.

    Returns:
        [num_seqs, num_drafts] int32
    """
    projection = markov.projection.float()
    token_ids_by_depth = [first_ids]
    for depth, logits in enumerate(base_logits.unbind(1)):
        embeddings = markov.embeddings.index_select(0, token_ids_by_depth[-1]).float()
        token_ids_by_depth.append(_sample_drafts(logits + embeddings @ projection.T, seq_indices, depth, state))
    return torch.stack(token_ids_by_depth[1:], dim=1)


@operation
def accept_tokens(token_ids: Tensor, seq_indices: Tensor, sample_starts: Tensor, state: SamplerState) -> Tensor:
    """Commits each sequence's samples, up to and including the first that differs from its draft.

    In `token_ids`, each later sample becomes REJECTED, or NO_TOKEN if no draft preceded it. A sequence that sampled
    NOT_FINITE continues from token 0, so that its next step is harmless until the host ends it. The sequences are left
    without drafts.

    Args:
        token_ids: [num_samples] int32, from `sample`.
        seq_indices: [num_seqs] int32
        sample_starts: [num_seqs + 1] int32. Sequence i has the samples from `sample_starts[i]` up to the next start.

    Returns:
        [num_seqs] int32. The index in `token_ids` of each sequence's last committed sample.
    """
    all_sampled_ids = token_ids.tolist()
    all_draft_ids = state.next_input_ids[seq_indices, 1:].tolist()
    int_rows = state.int_params[seq_indices].tolist()
    sample_ranges = pairwise(sample_starts.tolist())

    last_indices = []
    for seq_idx, draft_ids, int_row, (start, end) in zip(
        seq_indices.tolist(), all_draft_ids, int_rows, sample_ranges, strict=True
    ):
        sampled_ids = all_sampled_ids[start:end]
        num_accepted = 0
        while num_accepted < len(sampled_ids) - 1 and sampled_ids[num_accepted] == draft_ids[num_accepted]:
            num_accepted += 1
        for depth in range(num_accepted + 1, len(sampled_ids)):
            all_sampled_ids[start + depth] = REJECTED if draft_ids[depth - 1] >= 0 else NO_TOKEN

        if IntParams._make(int_row).needs_penalties:
            for token_id in sampled_ids[: num_accepted + 1]:
                state.token_history[seq_idx, max(token_id, 0)] += GENERATED
        state.next_input_ids[seq_idx] = NO_TOKEN
        state.next_input_ids[seq_idx, 0] = max(sampled_ids[num_accepted], 0)
        # The forward pass has already counted the token that preceded the drafts.
        state.lengths[seq_idx] += num_accepted
        last_indices.append(start + num_accepted)

    token_ids.copy_(token_ids.new_tensor(all_sampled_ids))
    return token_ids.new_tensor(last_indices)


def _sample_drafts(logits: Tensor, seq_indices: Tensor, depth: int, state: SamplerState) -> Tensor:
    token_ids = []
    for row, seq_idx in zip(logits, seq_indices.tolist(), strict=True):
        record_progress()
        row = row.nan_to_num(-torch.inf)
        temperature = FloatParams._make(state.float_params[seq_idx].tolist()).temperature
        if state.draft_logits is not None and temperature:
            state.draft_logits[seq_idx, depth] = row.clamp(-MAX_DRAFT_LOGIT, MAX_DRAFT_LOGIT)

            int_params = IntParams._make(state.int_params[seq_idx].tolist())
            key = TARGET_NOISE if int_params.is_draft_invariant else DRAFT_NOISE + depth
            position = int(state.lengths[seq_idx]) + 1 + depth
            noise = _gumbel_noise(int_params.seed, key, position, len(row))
            # The draft comes from the stored float16 logits, so that verification sees its exact distribution. Scaling
            # the noise instead of the logits needs no maximum.
            row = state.draft_logits[seq_idx, depth].float() + temperature * noise.to(row.device)
        token_ids.append(_argmax(row))
    return torch.tensor(token_ids, dtype=torch.int32, device=logits.device)


def _argmax(logits: Tensor) -> int:
    # NumPy's argmax is several times faster than torch's.
    return int(logits.cpu().numpy().argmax())


def _scale_logits(logits: Tensor, temperature: float) -> Tensor:
    return (logits - logits.max()) / max(temperature, MIN_TEMPERATURE)


def _apply_penalties(logits: Tensor, history: Tensor, params: FloatParams, forbid_stop: bool) -> Tensor:
    """Applies the three penalties and `min_tokens` to [vocab_size] logits, given their row of `token_history`."""
    output_counts = history // GENERATED
    is_repeat = (history & ~STOP_TOKEN) != 0
    penalized = torch.where(logits > 0, logits / params.repetition_penalty, logits * params.repetition_penalty)
    logits = torch.where(is_repeat, penalized, logits)
    logits = logits - params.frequency_penalty * output_counts - params.presence_penalty * (output_counts > 0)
    logits = logits.nan_to_num(-torch.inf)
    return logits.where((history & STOP_TOKEN) == 0, -torch.inf) if forbid_stop else logits


def _apply_bitmask(logits: Tensor, bitmask: Tensor) -> Tensor:
    bits = np.unpackbits(bitmask.cpu().numpy().view(np.uint8), bitorder="little")
    is_allowed = torch.from_numpy(bits[: len(logits)] > 0).to(logits.device)
    return logits.where(is_allowed, -torch.inf)


def _rejection_sample(target_logits: Tensor, draft_logits: Tensor, draft_id: int, seed: int, position: int) -> Tensor:
    """Verifies one draft, and returns the logits to sample from. All three tensors are [vocab_size] float32.

    If the draft is accepted, the result allows only its token. Otherwise it holds the logits of max(p - q, 0).
    """
    q_over_p = (draft_logits.log_softmax(0) - target_logits.log_softmax(0)).exp()
    if _uniform_noise(seed, ACCEPTANCE_NOISE, position, 1).item() * q_over_p[draft_id] < 1:
        is_draft = torch.arange(len(target_logits), device=target_logits.device) == draft_id
        return target_logits.where(is_draft, -torch.inf)
    return target_logits + (1 - q_over_p).clamp_min(MIN_RECOVERY_FRACTION).log()


def _find_cutoff(scaled_logits: Tensor, cutoff: float, top_k: int, top_p: float) -> float:
    """Raises `cutoff` to the lowest scaled logit that top-k and top-p keep. Tokens that tie with it are kept too."""
    if not top_k and top_p == 1:
        return cutoff
    values = scaled_logits.cpu().numpy()
    descending = np.sort(values[values >= cutoff])[::-1]
    if 0 < top_k < len(descending):
        cutoff = float(descending[top_k - 1])
        descending = descending[descending >= cutoff]
    if top_p < 1 and len(descending):
        cumulative_mass = np.exp(descending.astype(np.float64)).cumsum()
        cutoff = float(descending[np.searchsorted(cumulative_mass, top_p * cumulative_mass[-1])])
    return cutoff


def _mix_bits(x: np.ndarray) -> np.ndarray:
    """Applies MurmurHash3's 32-bit finalizer."""
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    x = (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
    return np.asarray(x ^ (x >> 16))


def _uniform_noise(seed: int, key: int, position: int, num_tokens: int) -> Tensor:
    """Returns [num_tokens] float32, strictly between 0 and 1. Entry i is a hash of (seed, key, position, i)."""
    words = [[seed & 0xFFFFFFFF], [seed >> 32], [position & 0xFFFFFFFF]]
    seed_low, seed_high, position_word = np.array(words, dtype=np.uint32)
    inner_hash = _mix_bits(_mix_bits(seed_low + np.uint32(0x9E3779B9)) ^ position_word) ^ np.uint32(key)
    outer_hash = _mix_bits(_mix_bits(seed_high + np.uint32(0x7F4A7C15)) + inner_hash)
    bits = _mix_bits(_mix_bits(np.arange(num_tokens, dtype=np.uint32) ^ inner_hash) + outer_hash)
    return torch.from_numpy(bits.astype(np.float32)).add_(0.5).mul_(2.0**-32).clamp_max_(1 - 2.0**-24)


def _gumbel_noise(seed: int, key: int, position: int, num_tokens: int) -> Tensor:
    # In this form small uniforms give the largest noise. Floats are dense near 0, so the tail is resolved to 2^-33.
    return -torch.log(-torch.log1p(-_uniform_noise(seed, key, position, num_tokens)))
