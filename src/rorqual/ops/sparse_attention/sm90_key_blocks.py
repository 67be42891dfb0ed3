"""The producer warpgroup of Hopper's sparse attention, which fills shared memory with blocks of bfloat16 keys.

The producer has two forms, which give the same bits:

* `dequantize_key_blocks` reads records from the cache and dequantizes them on the way. Decodes use it.
* `copy_key_blocks` only copies rows from the key table. The tokens of a prefill read the same records many times, so
  `fill_key_table` first dequantizes each of those records once. `KeyTablePlan` describes the table's layout.

`sm90` describes the whole pipeline.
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
from rorqual.ops.sparse_attention.key_spans import (
    KeySources,
    KeySpan,
    find_key_span,
    load_entry_indices,
    locate_window_keys,
)
from rorqual.ops.sparse_attention.sm90_records import (
    BLOCK_N,
    HEAD_DIM,
    NUM_SEGMENTS,
    RECORD_LAYOUT,
    SEGMENT_DIM,
    dequantize_segment,
    load_records,
)
from rorqual.sizes import cdiv

BLOCK_H = gl.constexpr(64)  # The number of heads in a work item, which is the number of rows of a WGMMA.
ROW_BYTES = gl.constexpr(2 * HEAD_DIM.value)  # The size of one key or one query head in bfloat16.

# A layout for coalesced access to rows of bfloat16. A thread holds 16 consecutive bytes, and eight threads share a row.
ROW_LAYOUT = gl.constexpr(
    gl.BlockedLayout(size_per_thread=[1, 8], threads_per_warp=[4, 8], warps_per_cta=[4, 1], order=[1, 0])
)

# Thread 0 of the program prefetches the $2 bytes at address $1 into the L2 cache.
_PREFETCH_L2_ASM = gl.constexpr("""{
    .reg .pred first; .reg .b32 thread;
    mov.u32 thread, %tid.x; setp.eq.u32 first, thread, 0;
    @first cp.async.bulk.prefetch.L2.global [$1], $2;
}""")


class WorkItems(NamedTuple):
    """The range of work items of one launch. An item is one split of one token's keys, for one block of heads.

    The range includes `start` and excludes `end`. Items are numbered by token, then by head block, and then by split.
    Programs take them round-robin.
    """

    start: int
    end: int
    num_splits: int
    num_heads: gl.constexpr


class KeyBuffers(NamedTuple):
    """The two buffers of keys in shared memory, each with two mbarriers.

    A warpgroup's `iteration` counts the blocks that it has handled over all its items, and `iteration & 1` is the index
    of the buffer that it uses next.
    """

    keys: gl.shared_memory_descriptor  # [2, BLOCK_N, HEAD_DIM] bfloat16
    full: gl.shared_memory_descriptor  # The producer arrives here when it has filled a buffer.
    empty: gl.shared_memory_descriptor  # Both output warpgroups arrive here when they have finished with a buffer.


@gluon.jit
def get_token_and_head(items: WorkItems, item: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """Returns a work item's token and its first head."""
    NUM_HEAD_BLOCKS: gl.constexpr = (items.num_heads + BLOCK_H - 1) // BLOCK_H
    head_block_idx = item // items.num_splits  # This counts the head blocks of all tokens.
    return head_block_idx // NUM_HEAD_BLOCKS, head_block_idx % NUM_HEAD_BLOCKS * BLOCK_H


@gluon.jit
def find_item_span(sources: KeySources, items: WorkItems, item: gl.tensor) -> KeySpan:
    """Returns the keys of a work item."""
    token, _ = get_token_and_head(items, item)
    span: KeySpan = find_key_span(sources, token, item % items.num_splits, items.num_splits, BLOCK_N)
    return span


@gluon.jit
def _fill_key_buffer(buffers: KeyBuffers, iteration: gl.tensor, words: gl.tuple, region: RegionView) -> None:
    """Waits for the iteration's buffer to be free, dequantizes the loaded records into it, and marks it as full."""
    wait_empty(buffers.empty, iteration)
    for segment in gl.static_range(NUM_SEGMENTS):
        segment_smem = buffers.keys.index(iteration & 1).slice(SEGMENT_DIM * segment, SEGMENT_DIM, dim=1)
        segment_smem.store(dequantize_segment(words, segment, region))
    arrive(buffers.full, iteration)


@gluon.jit
def dequantize_key_blocks(sources: KeySources, items: WorkItems, buffers: KeyBuffers) -> None:
    """Produces the key blocks of all of a program's items from the cache and from the step's new records.

    A compressed entry takes three dependent loads: its top-k index, its page and its record. The loop over entries is
    software-pipelined, so that a block waits for one load and not for three. While it loads the records of one block,
    it also loads the pages of the next block, and the top-k indices of the block after that.
    """
    key_offsets = gl.arange(0, BLOCK_N, RECORD_LAYOUT)
    iteration = 0
    for item in range(items.start + gl.program_id(0), items.end, gl.num_programs(0)):
        span = find_item_span(sources, items, item)
        first_entry_block = gl.maximum(span.first_block - span.num_window_blocks, 0)
        end_entry_block = span.end_block - span.num_window_blocks
        if sources.compress_ratio:
            # This load starts the pipeline, and overlaps with the window blocks.
            entry_indices = load_entry_indices(sources, span, first_entry_block * BLOCK_N + key_offsets)

        for block in range(span.first_block, gl.minimum(span.end_block, span.num_window_blocks)):
            window_data_ptrs, window_scales_ptrs = locate_window_keys(sources, span, block * BLOCK_N + key_offsets)
            window_words = load_records(window_data_ptrs, window_scales_ptrs, sources.window_region)
            _fill_key_buffer(buffers, iteration, window_words, sources.window_region)
            iteration += 1

        if sources.compress_ratio:
            data_ptrs, scales_ptrs = locate_records(
                sources.entry_region, span.seq_idx, entry_indices, mask=entry_indices >= 0
            )
            entry_indices = load_entry_indices(sources, span, (first_entry_block + 1) * BLOCK_N + key_offsets)
            for block in range(first_entry_block, end_entry_block):
                # Here the pointers are those of this block, and `entry_indices` are those of the next block.
                entry_words = load_records(data_ptrs, scales_ptrs, sources.entry_region)
                data_ptrs, scales_ptrs = locate_records(
                    sources.entry_region, span.seq_idx, entry_indices, mask=entry_indices >= 0
                )
                entry_indices = load_entry_indices(sources, span, (block + 2) * BLOCK_N + key_offsets)
                _fill_key_buffer(buffers, iteration, entry_words, sources.entry_region)
                iteration += 1


@gluon.jit
def _count_window_rows(sources: KeySources, span: KeySpan) -> gl.tensor:
    """Returns the number of window rows that the key table has for a token's sequence, up to and including its own.

    The rows start with the oldest key in the window of the chunk's first token.
    """
    return gl.minimum(span.newest_position + 1, span.num_older_in_chunk + sources.sliding_window)


@gluon.jit
def _prefetch_queries(q_ptr: gl.tensor, items: WorkItems, item: gl.tensor) -> None:
    """Prefetches an item's queries into L2. Shared memory has no room for them until the previous item has ended."""
    token, first_head = get_token_and_head(items, item)
    first_head_ptr = q_ptr + (token.to(gl.int64) * items.num_heads + first_head) * HEAD_DIM
    num_bytes = gl.minimum(items.num_heads - first_head, BLOCK_H) * ROW_BYTES
    gl.inline_asm_elementwise(
        _PREFETCH_L2_ASM, "=r,l,r", [first_head_ptr, num_bytes], dtype=gl.int32, is_pure=False, pack=1
    )


@gluon.jit
def copy_key_blocks(
    sources: KeySources,
    items: WorkItems,
    buffers: KeyBuffers,
    key_table_ptr: gl.tensor,
    base_rows_ptr: gl.tensor,
    q_ptr: gl.tensor,
) -> None:
    """Produces the key blocks of all of a program's items by asynchronous copies from the key table."""
    key_offsets = gl.arange(0, BLOCK_N, gl.SliceLayout(1, ROW_LAYOUT))
    channels = gl.arange(0, HEAD_DIM, gl.SliceLayout(0, ROW_LAYOUT))
    iteration = 0
    for item in range(items.start + gl.program_id(0), items.end, gl.num_programs(0)):
        _prefetch_queries(q_ptr, items, item)
        span = find_item_span(sources, items, item)
        base_row = gl.load(base_rows_ptr + span.token)
        oldest_window_row = base_row + _count_window_rows(sources, span) - span.num_window_keys

        for block in range(span.first_block, span.end_block):
            # Window keys are at and above the base row, and compressed entries are below it.
            rows = oldest_window_row + gl.minimum(block * BLOCK_N + key_offsets, span.num_window_keys - 1)
            if sources.compress_ratio and block >= span.num_window_blocks:
                first_entry_row = base_row - 1
                entry_block = block - span.num_window_blocks
                rows = first_entry_row - load_entry_indices(sources, span, entry_block * BLOCK_N + key_offsets)
            key_ptrs = (key_table_ptr + rows.to(gl.int64) * HEAD_DIM)[:, None] + channels[None, :]

            # The producer does not wait for the copies. Each of its threads arrives when its own copies have finished.
            wait_empty(buffers.empty, iteration)
            async_load(buffers.keys.index(iteration & 1), key_ptrs)
            async_copy.mbarrier_arrive(buffers.full.index(iteration & 1), increment_count=False)
            iteration += 1


@gluon.jit
def _store_table_rows(row_ptrs: gl.tensor, row_mask: gl.tensor, words: gl.tuple, region: RegionView) -> None:
    """Dequantizes the result of `load_records` into rows of the key table. The pointers and the mask are [BLOCK_N]."""
    row_ptrs = gl.convert_layout(row_ptrs, gl.SliceLayout(1, ROW_LAYOUT))
    row_mask = gl.convert_layout(row_mask, gl.SliceLayout(1, ROW_LAYOUT))
    out_ptrs = gl.multiple_of(row_ptrs, 16)[:, None] + gl.arange(0, SEGMENT_DIM, gl.SliceLayout(0, ROW_LAYOUT))[None, :]
    for segment in gl.static_range(NUM_SEGMENTS):
        segment_ptrs = out_ptrs + SEGMENT_DIM * segment
        values = gl.convert_layout(dequantize_segment(words, segment, region), ROW_LAYOUT)
        gl.store(segment_ptrs, values, mask=row_mask[:, None])


@gluon.jit(do_not_specialize=["num_window_blocks"])
def _fill_key_table_sm90_kernel(
    sources: KeySources,
    key_table_ptr: gl.tensor,  # [num_rows, HEAD_DIM] bfloat16
    base_rows_ptr: gl.tensor,  # [num_tokens] int32
    last_token_indices_ptr: gl.tensor,  # [num_prefills] int32
    num_window_blocks: int,
) -> None:
    """Each program dequantizes one block of one prefill's keys into the key table.

    The grid is (num_window_blocks + number of entry blocks, num_prefills), sized for the longest prefill.
    """
    pdl_wait()
    last_token = gl.load(last_token_indices_ptr + gl.program_id(1))
    span = find_key_span(sources, last_token, split=0, num_splits=1, BLOCK_N=BLOCK_N)
    base_row_ptr = key_table_ptr + gl.load(base_rows_ptr + span.token).to(gl.int64) * HEAD_DIM
    block = gl.program_id(0)
    key_offsets = gl.arange(0, BLOCK_N, RECORD_LAYOUT)

    if block < num_window_blocks:
        rows = block * BLOCK_N + key_offsets
        num_rows = _count_window_rows(sources, span)
        if block * BLOCK_N < num_rows:
            # This is the last token's span, with its window extended to cover the windows of the whole chunk.
            chunk_span = KeySpan(
                token=span.token,
                seq_idx=span.seq_idx,
                newest_position=span.newest_position,
                newest_record_idx=span.newest_record_idx,
                num_older_in_chunk=span.num_older_in_chunk,
                num_window_keys=num_rows,
                num_entries=0,
                num_window_blocks=0,
                first_block=0,
                end_block=0,
            )
            row_ptrs = base_row_ptr + rows * HEAD_DIM
            row_mask = rows < num_rows
            data_ptrs, scales_ptrs = locate_window_keys(sources, chunk_span, rows)
            words = load_records(data_ptrs, scales_ptrs, sources.window_region)
            _store_table_rows(row_ptrs, row_mask, words, sources.window_region)
    elif sources.compress_ratio:
        first_entry = (block - num_window_blocks) * BLOCK_N
        entry_indices = first_entry + key_offsets
        num_entries = (span.newest_position + 1) // sources.compress_ratio
        if first_entry < num_entries:
            valid_indices = gl.minimum(entry_indices, num_entries - 1)
            data_ptrs, scales_ptrs = locate_records(sources.entry_region, span.seq_idx, valid_indices, mask=True)
            words = load_records(data_ptrs, scales_ptrs, sources.entry_region)
            row_ptrs = base_row_ptr - (entry_indices + 1).to(gl.int64) * HEAD_DIM
            _store_table_rows(row_ptrs, entry_indices < num_entries, words, sources.entry_region)


def fill_key_table(key_table: Tensor, sources: KeySources, plan: KeyTablePlan) -> None:
    """Dequantizes every key that the prefills can see into `key_table`, a flat bfloat16 tensor."""
    num_window_blocks = cdiv(plan.max_window_rows, BLOCK_N.value)
    num_entry_blocks = cdiv(plan.max_entries, BLOCK_N.value)
    launch(
        _fill_key_table_sm90_kernel,
        (num_window_blocks + num_entry_blocks, len(plan.last_token_indices)),
        sources,
        key_table,
        plan.base_rows,
        plan.last_token_indices,
        num_window_blocks,
    )
