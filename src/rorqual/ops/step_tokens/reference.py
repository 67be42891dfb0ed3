"""Reads a batch's tokens and positions from the sequences' state on the device, and stores new drafts there.

Padding is token 0 at position -1. Tokens beyond a sequence's maximum length become padding, so a sequence that has
finished before the host knows it needs no page for its next step.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from rorqual.ops.common.dispatch import operation
from rorqual.ops.sampling import NO_TOKEN, SamplerState

# Stands for a decode's token, which the previous step sampled or drafted and the host may not have seen yet.
TOKEN_ON_DEVICE = -2


class DraftChunks(NamedTuple):
    """The fields of a drafter's `Batch`. Each is [num_tokens] int32, but for the [num_seqs + 1] `tile_starts`."""

    token_ids: Tensor
    positions: Tensor
    seq_indices: Tensor
    tokens_before: Tensor
    tokens_after: Tensor
    zeros: Tensor
    unsharded_indices: Tensor
    tile_indices: Tensor
    tile_starts: Tensor


@operation
def advance_sequences(
    token_ids: Tensor, seq_indices: Tensor, tokens_before: Tensor, length_increments: Tensor, state: SamplerState
) -> tuple[Tensor, Tensor]:
    """Returns a step's token ids and positions, and lengthens its sequences. All tensors are [num_tokens] int32.

    Args:
        token_ids: A prompt's token, TOKEN_ON_DEVICE for a decode, or NO_TOKEN for padding.
        length_increments: What each chunk adds to its sequence's length, at the chunk's last token, and 0 elsewhere.
    """
    positions = state.lengths[seq_indices] + tokens_before
    is_on_device = token_ids == TOKEN_ON_DEVICE
    device_ids = state.next_input_ids[seq_indices, tokens_before.where(is_on_device, 0)]
    device_ids = device_ids.where(positions < state.max_lengths[seq_indices], NO_TOKEN)
    token_ids = device_ids.where(is_on_device, token_ids)

    state.lengths.index_add_(0, seq_indices, length_increments)
    return token_ids.clamp_min(0), positions.where(token_ids >= 0, -1)


@operation
def build_draft_chunks(
    seq_indices: Tensor, query_len: int, filler_id: int, position_offset: int, state: SamplerState
) -> DraftChunks:
    """Lays out a chunk of `query_len` tokens, in one tile, for each of the [num_seqs] int32 `seq_indices`.

    A chunk holds the sequence's last sampled token and then `filler_id`. It starts `position_offset` positions after
    the sampled token. The chunk of a sequence that had finished before this step is padding.
    """
    num_seqs = len(seq_indices)
    token_indices = torch.arange(num_seqs * query_len, dtype=torch.int32, device=seq_indices.device)
    tile_indices = token_indices // query_len
    tokens_before = token_indices % query_len
    token_seq_indices = seq_indices[tile_indices]

    lengths = state.lengths[token_seq_indices]
    is_running = (lengths >= 0) & (lengths <= state.max_lengths[token_seq_indices])
    sampled_ids = state.next_input_ids[token_seq_indices, 0].clamp_min(0)
    return DraftChunks(
        token_ids=sampled_ids.where(tokens_before == 0, filler_id),
        positions=(lengths + position_offset + tokens_before).where(is_running, -1),
        seq_indices=token_seq_indices,
        tokens_before=tokens_before,
        tokens_after=query_len - 1 - tokens_before,
        zeros=torch.zeros_like(token_indices),
        unsharded_indices=token_indices,
        tile_indices=tile_indices,
        tile_starts=torch.arange(num_seqs + 1, dtype=torch.int32, device=seq_indices.device) * query_len,
    )


@operation
def store_drafts(draft_ids: Tensor, seq_indices: Tensor, state: SamplerState) -> None:
    """Stores [num_seqs, num_drafts] int32 drafts after the last sampled tokens, as far as the sequences can grow."""
    num_drafts = draft_ids.shape[1]
    positions = state.lengths[seq_indices, None] + 1 + torch.arange(num_drafts, device=draft_ids.device)
    is_within_limit = positions < state.max_lengths[seq_indices, None]
    state.next_input_ids[seq_indices, 1 : 1 + num_drafts] = draft_ids.where(is_within_limit, NO_TOKEN)
