"""The Triton device functions that the indexer's scoring kernels share."""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from rorqual.ops.common.arithmetic import (
    dot,
    exponent_to_scale,
    fp4_bits_to_float,
    rescale_fp4_to_fp8,
)
from rorqual.ops.common.launch import (
    cached_constexpr,
    next_power_of_2,
)
from rorqual.ops.kv_records.kernels import RegionView, as_pointer, locate_records


class ScoreTile(NamedTuple):
    heads: tl.constexpr
    width: tl.constexpr
    picks: tl.constexpr
    head_block: tl.constexpr
    queries: tl.constexpr  # in one product
    keys: tl.constexpr


@triton.jit
def load_keys(
    keys: RegionView, row: tl.tensor, entry: tl.tensor, width: tl.constexpr, dtype: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """[n, width] and their scales [n, 1]."""
    data, scales = locate_records(keys, row, entry, entry >= 0)
    if keys.scale_bytes:
        group = tl.arange(0, width // 32)[None, :, None]
        pairs = tl.load(data[:, None, None] + group * 16 + tl.arange(0, 16)[None, None, :]).to(tl.int32)
        exponents = tl.load(scales[:, None, None] + group).to(tl.int32)
        largest = tl.max(exponents, 1)
        values = rescale_fp4_to_fp8(
            fp4_bits_to_float(tl.interleave(pairs, pairs >> 4)) * 2.0**14, exponents, largest[:, None, :]
        )
        return tl.reshape(values, (entry.shape[0], width)), exponent_to_scale(largest) * 2.0**-6
    else:
        values = tl.load(as_pointer(data, dtype)[:, None] + tl.arange(0, width)[None, :])
        return values, tl.full((entry.shape[0], 1), 1.0, tl.float32)


@triton.jit
def load_queries(
    queries: tl.tensor, weights: tl.tensor, last: tl.tensor, shape: ScoreTile
) -> tuple[tl.tensor, tl.tensor]:
    """The heads of a few tokens, and their weights. Tokens after the `last` repeat it.

    In the product, four threads share each eight columns. So tokens alternate within those, and a thread sums its own.
    """
    run: tl.constexpr = 8 // shape.queries
    lane = tl.arange(0, shape.queries * shape.head_block)
    head = lane // 8 * run + lane % run
    pair = tl.minimum(lane % 8 // run, last) * shape.heads + tl.minimum(head, shape.heads - 1)
    query = tl.load(queries + pair[:, None] * shape.width + tl.arange(0, shape.width)[None, :])
    return query, tl.where(head < shape.heads, tl.load(weights + pair), 0.0)


@triton.jit
def score_keys(key: tl.tensor, query: tl.tensor, weight: tl.tensor, shape: ScoreTile) -> tl.tensor:
    """[keys, queries]. Both of a prompt's paths sum with this, in tiles of one shape, so they give the same bits."""
    by_head = tl.maximum(dot(key, query.T), 0.0) * weight[None, :]
    by_head = tl.reshape(by_head, (shape.keys, weight.shape[0] // 8, shape.queries, 8 // shape.queries))
    return tl.sum(tl.sum(by_head, 1), 2)


def choose_score_tile(queries: Tensor, picks: int, singly: bool) -> ScoreTile:
    (_, heads, width), floats = queries.shape, queries.itemsize == 4
    head_block = next_power_of_2(heads, 16)
    tokens = 1 if singly or floats else min(max(128 // head_block, 1), 4)
    return ScoreTile(*map(cached_constexpr, (heads, width, picks, head_block, tokens, 32 if floats else 64)))
