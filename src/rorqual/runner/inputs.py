"""Turns a step's chunks into arrays. Padding uses the spare row, whose length stays -1."""

from collections.abc import Sequence
from itertools import accumulate
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from rorqual.batch.batch import Outline
from rorqual.batch.host_metadata import Spans, offsets
from rorqual.ops.sampling import NO_TOKEN
from rorqual.parallel.rank import deal
from rorqual.runner.resolved_config import Settings
from rorqual.scheduler.output import Chunk

UPCOMING = -2  # stands for a token that only the device knows

A = TypeVar("A")  # an int32 array, on the host or on the device


class Feed(NamedTuple, Generic[A]):
    """What the forward pass takes, by token. All but the first three are as in `Batch`."""

    token_ids: A  # or UPCOMING, or NO_TOKEN for padding
    slots: A  # where an UPCOMING token is, in the table of them
    advances: A  # 1 if it lengthens its sequence whatever is accepted
    rows: A
    before: A
    after: A
    floors: A
    needed: A
    replayed: A
    next_ids: A
    origins: A
    tile_of: A
    tile_starts: A


class Draws(NamedTuple, Generic[A]):
    """What sampling takes. A chunk that samples draws at its last token, and a decode at each of its drafts too."""

    tokens: A  # by draw: its token's index in the batch
    rows: A
    depths: A
    chunk_rows: A  # by chunk that samples
    starts: A  # its first draw; then the end of the last


def pack_feed(chunks: Sequence[Chunk], spare_row: int, width: int, tiles: int = 0) -> Feed[np.ndarray]:
    """A row has `width` upcoming tokens. Empty tiles make up the number of `tiles`."""
    columns = [(c.row, c.size, c.end, c.needed_from, *c.replay, c.next_token, c.tokens is None) for c in chunks]
    table, chunk_sizes = np.array(columns, np.int32), np.array([chunk.size for chunk in chunks])
    before, tile_of, tile_starts = offsets(chunk_sizes)
    rows, sizes, ends, needed, floors, replay_ends, next_ids, decodes = table.repeat(chunk_sizes, 0).T
    token_ids = np.full(len(rows), UPCOMING, np.int32)
    token_ids[decodes == 0] = [token for chunk in chunks for token in chunk.tokens or ()]
    token_ids[rows == spare_row] = NO_TOKEN
    slots, advances = rows * width + decodes * before, (rows != spare_row) & (decodes * before == 0)
    replayed = (ends - sizes + before < replay_ends) & (decodes == 0)
    tile_starts = np.append(tile_starts, [len(rows)] * (tiles + 1 - len(tile_starts)))
    places = rows, before, sizes - 1 - before, floors, needed
    return Feed(token_ids, slots, advances, *places, replayed, next_ids, np.arange(len(rows)), tile_of, tile_starts)


def pack_draws(chunks: Sequence[Chunk], spare_row: int, count: int = 0, draws: int = 0) -> Draws[np.ndarray]:
    """Padding makes up `count` chunks and so many `draws`."""
    ends = accumulate(chunk.size for chunk in chunks)
    table = [
        (chunk.row, end - chunk.draws, chunk.draws) for chunk, end in zip(chunks, ends, strict=True) if chunk.samples
    ]
    table += [(spare_row, 0, 1)] * (count - len(table))
    chunk_rows, first_tokens, counts = np.array(table, np.int32).reshape(-1, 3).T
    starts = np.append(0, counts.cumsum())
    depths = np.arange(starts[-1]) - starts[:-1].repeat(counts)
    tokens, rows = first_tokens.repeat(counts) + depths, chunk_rows.repeat(counts)
    if (missing := draws - len(depths)) > 0:
        tokens, rows, depths = (np.append(a, [b] * missing) for a, b in ((tokens, 0), (rows, spare_row), (depths, 0)))
    return Draws(tokens, rows, depths, chunk_rows, starts)


def is_decode(chunks: Sequence[Chunk]) -> bool:
    return all(chunk.tokens is None for chunk in chunks)


def exact_outline(chunks: Sequence[Chunk], settings: Settings) -> Outline:
    """For a step that runs these chunks and no others. It depends on the plan alone, so all ranks agree on it."""
    rows, ends, sizes, needed = np.array([(chunk.row, chunk.end, chunk.size, chunk.needed_from) for chunk in chunks]).T
    decodes, ranks = sum(chunk.tokens is None for chunk in chunks), settings.place.context.of
    owners = deal(sizes, ranks, settings.cp_strategy) if ranks > 1 and decodes < len(chunks) else None
    spans, gathers = Spans(rows, ends, sizes, needed, decodes, owners), False
    if settings.indexer and decodes < len(chunks):
        gathers = settings.indexer.gathers(sizes[decodes:] / ranks, ends[decodes:])
    return Outline(int(ends.max()), int(sizes.max()), decodes == len(chunks), spans, gathers)
