"""Fills shared memory with the blocks of keys that `hopper.sparse_attention` works through, in one of two ways.

A decode unpacks its records on the way. A prompt's tokens read the same ones over and over, so those are unpacked once,
into a table, and then only copied. Both ways give the same bits.
"""

from typing import NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import async_copy

from rorqual.batch.host_metadata import KeyTablePlan
from rorqual.ops.common.barriers import arrive, wait_empty
from rorqual.ops.common.gluon_compat import async_load
from rorqual.ops.common.launch import launch, pdl_wait
from rorqual.ops.kv_records.kernels import RegionView, locate_records
from rorqual.ops.sparse_attention.key_spans import Keys, Span, locate_window, picked_entries, span_of
from rorqual.ops.sparse_attention.sm90_records import BY_RECORD, load_records, unpacked
from rorqual.sizes import cdiv

ROWS = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
_PREFETCH = gl.constexpr("""{
    .reg .pred first; .reg .b32 thread;
    mov.u32 thread, %tid.x; setp.eq.u32 first, thread, 0;
    @first cp.async.bulk.prefetch.L2.global [$1], $2;
}""")


class Items(NamedTuple):
    """An item is one split of one token's keys, for one block of 64 heads. Programs take them in turn."""

    first: int
    end: int
    splits: int
    heads: gl.constexpr


class Blocks(NamedTuple):
    keys: gl.shared_memory_descriptor  # [2, 64, 512]
    filled: gl.shared_memory_descriptor  # barriers
    used: gl.shared_memory_descriptor


@gluon.jit
def token_and_head(items: Items, item: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    head_blocks: gl.constexpr = (items.heads + 63) // 64
    return item // items.splits // head_blocks, item // items.splits % head_blocks * 64


@gluon.jit
def item_span(keys: Keys, items: Items, item: gl.tensor) -> Span:
    span: Span = span_of(keys, token_and_head(items, item)[0], item % items.splits, items.splits, 64)
    return span


@gluon.jit
def _publish(blocks: Blocks, step: gl.tensor, words: gl.tuple, view: RegionView) -> None:
    wait_empty(blocks.used, step)
    for chunk in gl.static_range(8):
        blocks.keys.index(step & 1).slice(64 * chunk, 64, dim=1).store(unpacked(words, chunk, view))
    arrive(blocks.filled, step)


@gluon.jit
def unpack_blocks(keys: Keys, items: Items, blocks: Blocks) -> None:
    """Picks are read two blocks ahead and their pages one, so that a block waits for one read and not three."""
    lane, step = gl.arange(0, 64, BY_RECORD), 0
    for item in range(items.first + gl.program_id(0), items.end, gl.num_programs(0)):
        span = item_span(keys, items, item)
        first, last = gl.maximum(span.first - span.window_blocks, 0), span.last - span.window_blocks
        if keys.ratio:
            entry = picked_entries(keys, span, first * 64 + lane)
        for block in range(span.first, gl.minimum(span.last, span.window_blocks)):
            _publish(
                blocks, step, load_records(*locate_window(keys, span, block * 64 + lane), keys.window), keys.window
            )
            step += 1
        if keys.ratio:
            data, scales = locate_records(keys.entries, span.row, entry, entry >= 0)
            entry = picked_entries(keys, span, (first + 1) * 64 + lane)
            for block in range(first, last):
                words = load_records(data, scales, keys.entries)
                data, scales = locate_records(keys.entries, span.row, entry, entry >= 0)
                entry = picked_entries(keys, span, (block + 2) * 64 + lane)
                _publish(blocks, step, words, keys.entries)
                step += 1


@gluon.jit
def _prefetch_queries(queries: gl.tensor, items: Items, item: gl.tensor) -> None:
    """Into L2, since shared memory has no room for them until the item before has ended."""
    token, head = token_and_head(items, item)
    source, size = queries + (token.to(gl.int64) * items.heads + head) * 512, gl.minimum(items.heads - head, 64) * 1024
    gl.inline_asm_elementwise(_PREFETCH, "=r,l,r", [source, size], gl.int32, False, 1)


@gluon.jit
def copy_blocks(
    keys: Keys, items: Items, blocks: Blocks, table: gl.tensor, middles: gl.tensor, queries: gl.tensor
) -> None:
    lane, channel = gl.arange(0, 64, gl.SliceLayout(1, ROWS)), gl.arange(0, 512, gl.SliceLayout(0, ROWS))
    step = 0
    for item in range(items.first + gl.program_id(0), items.end, gl.num_programs(0)):
        _prefetch_queries(queries, items, item)
        span = item_span(keys, items, item)
        middle = gl.load(middles + span.token)
        oldest = middle + _rows_until(keys, span) - span.in_window
        for block in range(span.first, span.last):
            row = oldest + gl.minimum(block * 64 + lane, span.in_window - 1)
            if keys.ratio and block >= span.window_blocks:
                row = middle - 1 - picked_entries(keys, span, (block - span.window_blocks) * 64 + lane)
            sources = (table + row.to(gl.int64) * 512)[:, None] + channel[None, :]
            wait_empty(blocks.used, step)
            async_load(blocks.keys.index(step & 1), sources)
            async_copy.mbarrier_arrive(blocks.filled.index(step & 1), increment_count=False)
            step += 1


@gluon.jit
def _rows_until(keys: Keys, span: Span) -> gl.tensor:
    """How many window rows the table has for its prompt, up to its own."""
    return gl.minimum(span.position + 1, span.in_chunk + keys.window_size)


@gluon.jit
def _store_rows(rows: gl.tensor, live: gl.tensor, words: gl.tuple, view: RegionView) -> None:
    rows, live = gl.convert_layout(rows, gl.SliceLayout(1, ROWS)), gl.convert_layout(live, gl.SliceLayout(1, ROWS))
    targets = gl.multiple_of(rows, 16)[:, None] + gl.arange(0, 64, gl.SliceLayout(0, ROWS))[None, :]
    for chunk in gl.static_range(8):
        gl.store(targets + 64 * chunk, gl.convert_layout(unpacked(words, chunk, view), ROWS), live[:, None])


@gluon.jit(do_not_specialize=["window_blocks"])
def _fill_key_table_sm90_kernel(
    keys: Keys, table: gl.tensor, middles: gl.tensor, lasts: gl.tensor, window_blocks: int
) -> None:
    pdl_wait()
    span = span_of(keys, gl.load(lasts + gl.program_id(1)), 0, 1, 64)
    table += gl.load(middles + span.token).to(gl.int64) * 512
    block, lane = gl.program_id(0), gl.arange(0, 64, BY_RECORD)
    if block < window_blocks:
        row, count = block * 64 + lane, _rows_until(keys, span)
        if block * 64 < count:
            reach = Span(span.token, span.row, span.position, span.newest, span.in_chunk, count, 0, 0, 0, 0)
            _store_rows(
                table + row * 512, row < count, load_records(*locate_window(keys, reach, row), keys.window), keys.window
            )
    elif keys.ratio:
        entry, count = (block - window_blocks) * 64 + lane, (span.position + 1) // keys.ratio
        if (block - window_blocks) * 64 < count:
            words = load_records(
                *locate_records(keys.entries, span.row, gl.minimum(entry, count - 1), True), keys.entries
            )
            _store_rows(table - (entry + 1).to(gl.int64) * 512, entry < count, words, keys.entries)


def fill_table(table: Tensor, keys: Keys, plan: KeyTablePlan) -> None:
    window_blocks = cdiv(plan.max_window_rows, 64)
    grid = window_blocks + cdiv(plan.max_entries, 64), len(plan.last_token_indices)
    launch(_fill_key_table_sm90_kernel, grid, keys, table, plan.base_rows, plan.last_token_indices, window_blocks)
