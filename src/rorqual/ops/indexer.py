"""Scores the compressed entries that each query can see, and picks the best."""

from bisect import bisect_right
from typing import NamedTuple

import torch
from torch import Tensor

from rorqual.ops.batch import TILE_TOKENS, Batch
from rorqual.ops.dispatch import operation
from rorqual.ops.formats import decode_fp4, decode_scales, encode_fp4, unpack_nibbles
from rorqual.ops.latents import hadamard
from rorqual.ops.pages import read_records
from rorqual.ops.region import Region, round_up
from rorqual.ops.rope import rotate_tail

# e4m3 holds 2^6 times any e2m1 value, and holds it exactly for scales down to 2^-14 of the largest. So a vector of
# FP4 groups fits one FP8 vector with one scale, and scoring can use FP8 tensor cores.
FP4_IN_FP8 = 6
_WORKSPACE_FLOATS = 2**27
_KEYS_AT_ONCE = 4096


class Indexer(NamedTuple):
    keys: Region
    ratio: int  # tokens per key
    picks: int


def workspace_floats(max_tokens: int, max_length: int, ratio: int) -> int:
    """Enough for one tile at the longest context. More only saves launches."""
    width = _score_width(max_length, ratio)
    return max(min(max_tokens * width, _WORKSPACE_FLOATS), min(max_tokens, TILE_TOKENS) * width)


def _score_width(max_length: int, ratio: int) -> int:
    return round_up(max_length // ratio + 1, 16)


def pick_entries(queries: Tensor, weights: Tensor, turn: Tensor, indexer: Indexer, batch: Batch) -> Tensor:
    """Queries [T, heads, width] and float32 head weights [T, heads] -> int32 [T, picks], ascending, then -1."""
    queries, weights = prepare_queries(queries, weights, turn, bool(indexer.keys.scale_bytes))
    picks = torch.empty(len(queries), indexer.picks, dtype=torch.int32, device=queries.device)
    width, starts = _score_width(batch.max_length, indexer.ratio), batch.host_tile_starts
    first = 0
    while first < batch.tile_count:  # as many tiles at a time as the workspace holds
        stop = bisect_right(starts, starts[first] + len(batch.workspace) // width) - 1
        assert stop > first
        tokens = slice(starts[first], starts[stop])
        scores = batch.workspace[: (tokens.stop - tokens.start) * width].view(-1, width)
        score_entries(scores, queries, weights, indexer, batch, range(first, stop))
        top_entries(scores, batch.positions[tokens], indexer.ratio, picks[tokens])
        first = stop
    return picks


@operation
def prepare_queries(queries: Tensor, weights: Tensor, turn: Tensor, packed: bool) -> tuple[Tensor, Tensor]:
    """Rotates the queries. For packed keys it also rounds them to FP4, held in e4m3 with the scale in the weight."""
    dtype, (_, heads, width) = queries.dtype, queries.shape
    weights = (weights.to(dtype).float() * (heads * width) ** -0.5).to(dtype).float()
    queries = rotate_tail(queries, turn)
    if not packed:
        return queries, weights
    codes, exponents = encode_fp4(hadamard(queries))
    largest = decode_scales(exponents.amax(-1))
    values = decode_fp4(codes, exponents) / largest[..., None] * 2.0**FP4_IN_FP8
    return values.to(torch.float8_e4m3fn), weights * (largest * 2.0**-FP4_IN_FP8)


@operation
def score_entries(
    scores: Tensor, queries: Tensor, weights: Tensor, indexer: Indexer, batch: Batch, tiles: range
) -> None:
    """Fills one row of `scores` for each token of `tiles`, but only what `top_entries` will read."""
    region, offset = indexer.keys, batch.host_tile_starts[tiles.start]
    for tile in batch.tiles[tiles.start : tiles.stop]:
        visible = tile.end // indexer.ratio
        if visible <= indexer.picks:
            continue
        rows = scores[tile.tokens.start - offset : tile.tokens.stop - offset]
        for start in range(0, visible, _KEYS_AT_ONCE):
            stop = min(start + _KEYS_AT_ONCE, visible)
            records = read_records(batch, region, tile.row, torch.arange(start, stop, device=scores.device))
            if region.scale_bytes:
                keys = decode_fp4(unpack_nibbles(records[:, : region.data_bytes]), records[:, region.data_bytes :])
            else:
                keys = records.view(queries.dtype).float()
            by_head = (queries[tile.tokens].float() @ keys.T).relu_()
            rows[:, start:stop] = by_head.mul_(weights[tile.tokens, :, None]).sum(1)


@operation
def top_entries(scores: Tensor, positions: Tensor, ratio: int, picks: Tensor) -> None:
    """Fills `picks`. Among equal scores the earliest entry wins."""
    count = picks.shape[1]
    visible = (positions[:, None] + 1) // ratio
    entries = torch.arange(max(int(visible.max()), count), device=scores.device)
    chosen = entries[:count].repeat(len(scores), 1)
    crowded = visible[:, 0] > count
    if crowded.any():
        seen = scores[crowded, : len(entries)].where(entries < visible[crowded], -torch.inf)
        chosen[crowded] = seen.argsort(dim=1, descending=True, stable=True)[:, :count].sort(1).values
    picks.copy_(chosen.where(chosen < visible, -1))
