"""Turns a step's chunks into arrays. Padding uses the spare row, whose length stays -1."""

from collections.abc import Sequence
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from rorqual.ops.batch import Outline, Spans, offsets
from rorqual.ops.sampling import NO_TOKEN
from rorqual.scheduler.plan import Chunk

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
    table = np.array(columns, np.int32)
    before, tile_of, tile_starts = offsets(table[:, 1])
    rows, sizes, ends, needed, floors, replay_ends, next_ids, decodes = table.repeat(table[:, 1], 0).T
    token_ids = np.full(len(rows), UPCOMING, np.int32)
    token_ids[decodes == 0] = [token for chunk in chunks for token in chunk.tokens or ()]
    token_ids[rows == spare_row] = NO_TOKEN
    slots, advances = rows * width + decodes * before, (rows != spare_row) & (decodes * before == 0)
    replayed = (ends - sizes + before < replay_ends) & (decodes == 0)
    tile_starts = np.append(tile_starts, [len(rows)] * (tiles + 1 - len(tile_starts)))
    places = rows, before, sizes - 1 - before, floors, needed
    return Feed(token_ids, slots, advances, *places, replayed, next_ids, tile_of, tile_starts)


def pack_draws(chunks: Sequence[Chunk], spare_row: int, count: int = 0, draws: int = 0) -> Draws[np.ndarray]:
    """Padding makes up `count` chunks and so many `draws`."""
    table = np.array([(chunk.row, chunk.size, 1 + chunk.drafts, chunk.samples) for chunk in chunks])
    table[:, 1] = table[:, 1].cumsum() - table[:, 2]  # the token of its first draw
    table = table[table[:, 3] != 0]
    if count > len(table):
        table = np.vstack((table, [(spare_row, 0, 1, 1)] * (count - len(table))))
    starts = np.append(0, table[:, 2].cumsum())
    rows, firsts = table[:, :2].repeat(table[:, 2], 0).T
    depths = np.arange(starts[-1]) - starts[:-1].repeat(table[:, 2])
    tokens = firsts + depths
    if (missing := draws - len(depths)) > 0:
        tokens, rows, depths = (np.append(a, [b] * missing) for a, b in ((tokens, 0), (rows, spare_row), (depths, 0)))
    return Draws(tokens, rows, depths, table[:, 0], starts)


def is_decode(chunks: Sequence[Chunk]) -> bool:
    return all(chunk.tokens is None for chunk in chunks)


def exact_outline(chunks: Sequence[Chunk]) -> Outline:
    """For a step that runs these chunks and no others."""
    ends, sizes, needed = np.array([(chunk.end, chunk.size, chunk.needed_from) for chunk in chunks]).T
    return Outline(int(ends.max()), int(sizes.max()), is_decode(chunks), Spans((ends - sizes).clip(0), sizes, needed))
