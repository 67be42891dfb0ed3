"""Turns a step's chunks into the int32 arrays that the step function takes.

Padding belongs to the sequence index `padding_idx`, whose length stays -1.
"""

from collections.abc import Iterable, Sequence
from itertools import accumulate, islice
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
from torch import Tensor

from rorqual.batch.batch import BatchDescriptor
from rorqual.batch.host_metadata import HostMetadata, compute_tiling
from rorqual.ops.sampling import NO_TOKEN
from rorqual.ops.step_tokens import TOKEN_ON_DEVICE
from rorqual.parallel.rank import assign_cp_ranks
from rorqual.runner.resolved_config import ResolvedConfig
from rorqual.scheduler.output import ScheduledChunk

# A NumPy array on the host, or the int32 tensor that it becomes on the device.
ArrayT = TypeVar("ArrayT")


class ForwardInputs(NamedTuple, Generic[ArrayT]):
    """The inputs of the forward pass. Each is [num_tokens] int32, unless its comment gives another shape."""

    # A prompt's token, TOKEN_ON_DEVICE for a decode, or NO_TOKEN for padding.
    token_ids: ArrayT
    # What a chunk adds to its sequence's length for certain, at its last token. Drafts may be rejected, so a decode
    # adds 1. It is 0 for other tokens and for padding.
    length_increments: ArrayT

    # `Batch` describes these fields, which it takes unchanged.
    seq_indices: ArrayT
    tokens_before: ArrayT
    tokens_after: ArrayT
    window_start: ArrayT
    needed_from: ArrayT
    is_replayed: ArrayT
    next_token_ids: ArrayT
    unsharded_indices: ArrayT
    tile_indices: ArrayT
    tile_starts: ArrayT  # [num_tiles + 1] int32


class SamplingInputs(NamedTuple, Generic[ArrayT]):
    """The inputs of sampling.

    A prefill that ends its prompt takes one sample, at its last token. A decode takes one at its token, and one at each
    of its drafts.
    """

    # [num_samples] int32. The index in the batch of the token whose logits are sampled.
    logits_indices: ArrayT
    # [num_samples] int32
    seq_indices: ArrayT
    # [num_samples] int32. The number of drafts that must be accepted for the sample to count.
    draft_depths: ArrayT
    # [num_sampling_chunks] int32
    chunk_seq_indices: ArrayT
    # [num_sampling_chunks + 1] int32. Chunk i has the samples from `sample_starts[i]` to `sample_starts[i + 1]`.
    sample_starts: ArrayT


InputArrays = ForwardInputs[np.ndarray] | SamplingInputs[np.ndarray]


def prepare_forward_inputs(
    chunks: Sequence[ScheduledChunk], padding_idx: int, min_num_tiles: int = 0
) -> ForwardInputs[np.ndarray]:
    """Lays the chunks' tokens end to end, and appends empty tiles until there are `min_num_tiles`."""
    # One table holds every per-chunk value, so that a single `repeat` expands them all to tokens.
    table_rows = [
        (
            chunk.seq_idx,
            chunk.num_tokens,
            chunk.end,
            chunk.needed_from,
            *chunk.bounded_replay_range,
            chunk.next_prompt_token_id,
            chunk.token_ids is None,
        )
        for chunk in chunks
    ]
    chunk_lens = np.array([chunk.num_tokens for chunk in chunks])
    columns = np.array(table_rows, np.int32).repeat(chunk_lens, 0).T
    seq_indices, query_lens, seq_lens, needed_from, replay_starts, replay_ends, next_token_ids, decode_flags = columns
    num_tokens = len(seq_indices)
    is_prefill = decode_flags == 0
    is_padding = seq_indices == padding_idx

    token_ids = np.full(num_tokens, TOKEN_ON_DEVICE, np.int32)
    token_ids[is_prefill] = [token_id for chunk in chunks for token_id in chunk.token_ids or ()]
    token_ids[is_padding] = NO_TOKEN

    tokens_before, tile_indices, tile_starts = compute_tiling(chunk_lens)
    num_empty_tiles = min_num_tiles + 1 - len(tile_starts)
    tokens_after = query_lens - 1 - tokens_before
    prefill_positions = seq_lens - query_lens + tokens_before

    return ForwardInputs(
        token_ids=token_ids,
        length_increments=np.where(is_prefill, query_lens, 1) * (~is_padding & (tokens_after == 0)),
        seq_indices=seq_indices,
        tokens_before=tokens_before,
        tokens_after=tokens_after,
        window_start=replay_starts,
        needed_from=needed_from,
        is_replayed=is_prefill & (prefill_positions < replay_ends),
        next_token_ids=next_token_ids,
        unsharded_indices=np.arange(num_tokens),
        tile_indices=tile_indices,
        tile_starts=np.append(tile_starts, [num_tokens] * num_empty_tiles),
    )


def prepare_sampling_inputs(
    chunks: Sequence[ScheduledChunk], padding_idx: int, min_num_chunks: int = 0, min_num_samples: int = 0
) -> SamplingInputs[np.ndarray]:
    """Lists the samples of the chunks that need sampling, padded to `min_num_chunks` and `min_num_samples`."""
    chunk_ends = accumulate(chunk.num_tokens for chunk in chunks)
    table_rows = [
        (chunk.seq_idx, end - chunk.num_samples, chunk.num_samples)
        for chunk, end in zip(chunks, chunk_ends, strict=True)
        if chunk.needs_sampling
    ]
    # A padding chunk takes one sample, at the batch's first token.
    table_rows += [(padding_idx, 0, 1)] * (min_num_chunks - len(table_rows))
    chunk_seq_indices, first_logits_indices, samples_per_chunk = np.array(table_rows, np.int32).reshape(-1, 3).T

    sample_starts = np.append(0, samples_per_chunk.cumsum())
    draft_depths = np.arange(sample_starts[-1]) - sample_starts[:-1].repeat(samples_per_chunk)
    logits_indices = first_logits_indices.repeat(samples_per_chunk) + draft_depths
    seq_indices = chunk_seq_indices.repeat(samples_per_chunk)

    num_padding_samples = min_num_samples - len(draft_depths)
    if num_padding_samples > 0:
        logits_indices = np.append(logits_indices, [0] * num_padding_samples)
        seq_indices = np.append(seq_indices, [padding_idx] * num_padding_samples)
        draft_depths = np.append(draft_depths, [0] * num_padding_samples)

    return SamplingInputs(
        logits_indices=logits_indices,
        seq_indices=seq_indices,
        draft_depths=draft_depths,
        chunk_seq_indices=chunk_seq_indices,
        sample_starts=sample_starts,
    )


def flatten_inputs(inputs: Sequence[InputArrays]) -> list[np.ndarray]:
    """Lists the arrays of all the `inputs`, so that one copy can take them to the device."""
    return [array for arrays in inputs for array in arrays]


def unflatten_inputs(tensors: Iterable[Tensor], like: Sequence[Any]) -> list[Any]:
    """Groups tensors that are in the order of `flatten_inputs(like)` into named tuples of the same types as `like`."""
    remaining = iter(tensors)
    return [arrays._make(islice(remaining, len(arrays))) for arrays in like]


def is_decode_only(chunks: Sequence[ScheduledChunk]) -> bool:
    return all(chunk.token_ids is None for chunk in chunks)


def count_next_drafts(chunks: Sequence[ScheduledChunk]) -> int:
    """Returns the number of drafts that a step proposes for each sequence that samples."""
    return max(chunk.num_next_drafts for chunk in chunks)


def build_exact_descriptor(chunks: Sequence[ScheduledChunk], resolved_config: ResolvedConfig) -> BatchDescriptor:
    """Describes a batch of exactly these chunks, whereas a CUDA graph's descriptor must cover many batches.

    The result depends only on the scheduler's output, so all ranks agree on it.
    """
    table_rows = [(chunk.seq_idx, chunk.end, chunk.num_tokens, chunk.needed_from) for chunk in chunks]
    seq_indices, seq_lens, query_lens, needed_from = np.array(table_rows).T
    num_decodes = sum(chunk.token_ids is None for chunk in chunks)
    has_prefill = num_decodes < len(chunks)

    cp_size = resolved_config.parallel_rank.cp.num_ranks
    cp_ranks = None
    if has_prefill and cp_size > 1:
        cp_ranks = assign_cp_ranks(query_lens, cp_size, resolved_config.cp_strategy)

    use_gathered_indexer = False
    if has_prefill and resolved_config.indexer_plan:
        queries_per_rank = query_lens[num_decodes:] / cp_size
        use_gathered_indexer = resolved_config.indexer_plan.should_gather_keys(queries_per_rank, seq_lens[num_decodes:])

    host_metadata = HostMetadata(
        seq_indices=seq_indices,
        seq_lens=seq_lens,
        query_lens=query_lens,
        needed_from=needed_from,
        num_decodes=num_decodes,
        cp_ranks=cp_ranks,
    )
    return BatchDescriptor(
        max_seq_len=int(seq_lens.max()),
        max_query_len=int(query_lens.max()),
        is_decode=not has_prefill,
        host_metadata=host_metadata,
        use_gathered_indexer=use_gathered_indexer,
    )
