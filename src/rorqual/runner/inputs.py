"""Turns a step's chunks into arrays. Padding uses the spare row, whose length stays -1."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from rorqual.batch.batch import BatchDescriptor
from rorqual.batch.host_metadata import HostMetadata, compute_tiling
from rorqual.ops.sampling import NO_TOKEN
from rorqual.parallel.rank import assign_cp_ranks
from rorqual.runner.resolved_config import ResolvedConfig
from rorqual.scheduler.output import ScheduledChunk

TOKEN_ON_DEVICE = -2  # stands for a token that only the device knows

ArrayT = TypeVar("ArrayT")  # an int32 array, on the host or on the device


class ForwardInputs(NamedTuple, Generic[ArrayT]):
    """What the forward pass takes, by token. All but the first three are as in `Batch`."""

    token_ids: ArrayT  # or UPCOMING, or NO_TOKEN for padding
    next_input_offsets: ArrayT  # where an UPCOMING token is, in the table of them
    length_increments: ArrayT  # 1 if it lengthens its sequence whatever is accepted
    seq_indices: ArrayT
    tokens_before: ArrayT
    tokens_after: ArrayT
    window_start: ArrayT
    needed_from: ArrayT
    is_replayed: ArrayT
    next_token_ids: ArrayT
    unsharded_indices: ArrayT
    tile_indices: ArrayT
    tile_starts: ArrayT


class SamplingInputs(NamedTuple, Generic[ArrayT]):
    """What sampling takes. A chunk that samples draws at its last token, and a decode at each of its drafts too."""

    logits_indices: ArrayT  # by draw: its token's index in the batch
    seq_indices: ArrayT
    draft_depths: ArrayT
    chunk_seq_indices: ArrayT  # by chunk that samples
    sample_starts: ArrayT  # its first draw; then the end of the last


def prepare_forward_inputs(
    chunks: Sequence[ScheduledChunk], spare_row: int, width: int, tiles: int = 0
) -> ForwardInputs[np.ndarray]:
    """A row has `width` upcoming tokens. Empty tiles make up the number of `tiles`."""
    columns = [
        (
            c.seq_idx,
            c.num_tokens,
            c.end,
            c.needed_from,
            *c.bounded_replay_range,
            c.next_prompt_token_id,
            c.token_ids is None,
        )
        for c in chunks
    ]
    table, chunk_sizes = np.array(columns, np.int32), np.array([chunk.num_tokens for chunk in chunks])
    before, tile_of, tile_starts = compute_tiling(chunk_sizes)
    rows, sizes, ends, needed, floors, replay_ends, next_ids, decodes = table.repeat(chunk_sizes, 0).T
    token_ids = np.full(len(rows), TOKEN_ON_DEVICE, np.int32)
    token_ids[decodes == 0] = [token for chunk in chunks for token in chunk.token_ids or ()]
    token_ids[rows == spare_row] = NO_TOKEN
    slots, advances = rows * width + decodes * before, (rows != spare_row) & (decodes * before == 0)
    replayed = (ends - sizes + before < replay_ends) & (decodes == 0)
    tile_starts = np.append(tile_starts, [len(rows)] * (tiles + 1 - len(tile_starts)))
    places = rows, before, sizes - 1 - before, floors, needed
    return ForwardInputs(
        token_ids, slots, advances, *places, replayed, next_ids, np.arange(len(rows)), tile_of, tile_starts
    )


def prepare_sampling_inputs(
    chunks: Sequence[ScheduledChunk], spare_row: int, count: int = 0, draws: int = 0
) -> SamplingInputs[np.ndarray]:
    """Padding makes up `count` chunks and so many `draws`."""
    ends = accumulate(chunk.num_tokens for chunk in chunks)
    table = [
        (chunk.seq_idx, end - chunk.num_samples, chunk.num_samples)
        for chunk, end in zip(chunks, ends, strict=True)
        if chunk.needs_sampling
    ]
    table += [(spare_row, 0, 1)] * (count - len(table))
    chunk_rows, first_tokens, counts = np.array(table, np.int32).reshape(-1, 3).T
    starts = np.append(0, counts.cumsum())
    depths = np.arange(starts[-1]) - starts[:-1].repeat(counts)
    tokens, rows = first_tokens.repeat(counts) + depths, chunk_rows.repeat(counts)
    if (missing := draws - len(depths)) > 0:
        tokens, rows, depths = (np.append(a, [b] * missing) for a, b in ((tokens, 0), (rows, spare_row), (depths, 0)))
    return SamplingInputs(tokens, rows, depths, chunk_rows, starts)


def is_decode_only(chunks: Sequence[ScheduledChunk]) -> bool:
    return all(chunk.token_ids is None for chunk in chunks)


def build_exact_descriptor(chunks: Sequence[ScheduledChunk], settings: ResolvedConfig) -> BatchDescriptor:
    """For a step that runs these chunks and no others. It depends on the plan alone, so all ranks agree on it."""
    rows, ends, sizes, needed = np.array(
        [(chunk.seq_idx, chunk.end, chunk.num_tokens, chunk.needed_from) for chunk in chunks]
    ).T
    decodes, ranks = sum(chunk.token_ids is None for chunk in chunks), settings.parallel_rank.cp.num_ranks
    owners = assign_cp_ranks(sizes, ranks, settings.cp_strategy) if ranks > 1 and decodes < len(chunks) else None
    spans, gathers = HostMetadata(rows, ends, sizes, needed, decodes, owners), False
    if settings.indexer_plan and decodes < len(chunks):
        gathers = settings.indexer_plan.should_gather_keys(sizes[decodes:] / ranks, ends[decodes:])
    return BatchDescriptor(int(ends.max()), int(sizes.max()), decodes == len(chunks), spans, gathers)
