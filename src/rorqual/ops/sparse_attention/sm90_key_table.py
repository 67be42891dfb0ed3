"""The key table, which holds a step's keys in bfloat16 for `sm90_one_stage`.

The tokens of a prefill read the same records many times, so `fill_key_table` first dequantizes each of those records
once. The attention kernel then only copies rows.

The table is laid out on the device, so that it also works in a CUDA graph. Every token of the unsharded batch owns the
same number of rows. A chunk uses the table if its keys fit in its tokens' rows, which excludes decodes and short chunks
of long sequences. Its compressed entry `i` is in row `base_row - 1 - i`, and its sliding-window keys are in rows
`base_row` and up, oldest first. One number therefore locates both kinds.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from rorqual.batch.batch import Batch
from rorqual.device.target import current_target
from rorqual.ops.common.launch import launch, next_power_of_2, pdl_wait
from rorqual.ops.kv_records.kernels import RegionView, locate_records
from rorqual.ops.sparse_attention.key_spans import (
    KeySources,
    KeySpan,
    build_key_sources,
    find_key_span,
    load_entry_indices,
    locate_window_keys,
)
from rorqual.ops.sparse_attention.reference import SparseAttentionParams
from rorqual.ops.sparse_attention.sm90_layouts import BLOCK_N, HEAD_DIM, ROW_BYTES, ROW_LAYOUT
from rorqual.ops.sparse_attention.sm90_records import (
    NUM_SEGMENTS,
    SEGMENT_DIM,
    dequantize_segment,
    load_records,
    record_layout,
)
from rorqual.sizes import cdiv

# A smaller batch, after its size is rounded up to a power of two, saves less than the launch that fills the table.
_MIN_TOKENS = 256
# With more rows than this for each token that attends, filling the table takes longer than it saves.
_MAX_ROWS_PER_TOKEN = 64
_TOKENS_PER_PROGRAM = gl.constexpr(16)
_PROGRAMS_PER_SM = 4


class KeyTable(NamedTuple):
    """The key table, bundled as one kernel argument."""

    rows_ptr: gl.tensor  # [num_rows, HEAD_DIM] bfloat16
    base_rows_ptr: gl.tensor  # [num_unsharded_tokens] int32. It is -1 if the token's chunk does not use the table.


@gluon.jit
def _count_window_rows(sources: KeySources, span: KeySpan) -> gl.tensor:
    """Returns the number of window rows that the key table has for a token's sequence, up to and including its own.

    The rows start with the oldest key in the window of the chunk's first token.
    """
    return gl.minimum(span.newest_position + 1, span.num_older_in_chunk + sources.sliding_window)


@gluon.jit
def find_table_rows(sources: KeySources, span: KeySpan, base_row: gl.tensor, block: gl.tensor) -> gl.tensor:
    """Returns the rows of the key table that hold a block of a token's keys, as [BLOCK_N] int32."""
    key_offsets = gl.arange(0, BLOCK_N, gl.SliceLayout(1, ROW_LAYOUT))
    # Window keys are at and above the base row, and compressed entries are below it.
    oldest_window_row = base_row + _count_window_rows(sources, span) - span.num_window_keys
    rows = oldest_window_row + gl.minimum(block * BLOCK_N + key_offsets, span.num_window_keys - 1)
    if sources.compress_ratio and block >= span.num_window_blocks:
        entry_block = block - span.num_window_blocks
        rows = base_row - 1 - load_entry_indices(sources, span, entry_block * BLOCK_N + key_offsets)
    return rows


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


@gluon.jit
def _count_entry_rows(sources: KeySources, span: KeySpan) -> gl.tensor:
    """Returns the number of entries that a token can see, whether or not it selects them."""
    return (span.newest_position + 1) // sources.compress_ratio if sources.compress_ratio else span.num_entries


@gluon.jit
def _fill_block(sources: KeySources, span: KeySpan, base_row_ptr: gl.tensor, block: gl.tensor) -> None:
    """Dequantizes one block of a chunk's rows, given the span of its last token. The window's blocks come first."""
    key_offsets = gl.arange(0, BLOCK_N, record_layout(4, 4))
    num_window_rows = _count_window_rows(sources, span)
    num_window_blocks = gl.cdiv(num_window_rows, BLOCK_N)
    if block < num_window_blocks:
        # This is the last token's span, with its window extended to cover the windows of the whole chunk.
        chunk_span = KeySpan(
            token=span.token,
            seq_idx=span.seq_idx,
            newest_position=span.newest_position,
            newest_record_idx=span.newest_record_idx,
            num_older_in_chunk=span.num_older_in_chunk,
            num_window_keys=num_window_rows,
            num_entries=0,
            num_window_blocks=0,
            num_blocks=0,
        )
        rows = block * BLOCK_N + key_offsets
        data_ptrs, scales_ptrs = locate_window_keys(sources, chunk_span, rows)
        words = load_records(data_ptrs, scales_ptrs, sources.window_region)
        _store_table_rows(base_row_ptr + rows * HEAD_DIM, rows < num_window_rows, words, sources.window_region)
    elif sources.compress_ratio:
        entry_indices = (block - num_window_blocks) * BLOCK_N + key_offsets
        num_entries = _count_entry_rows(sources, span)
        valid_indices = gl.minimum(entry_indices, num_entries - 1)
        data_ptrs, scales_ptrs = locate_records(sources.entry_region, span.seq_idx, valid_indices, mask=True)
        entry_words = load_records(data_ptrs, scales_ptrs, sources.entry_region)
        row_ptrs = base_row_ptr - (entry_indices + 1).to(gl.int64) * HEAD_DIM
        _store_table_rows(row_ptrs, entry_indices < num_entries, entry_words, sources.entry_region)


@gluon.jit
def _place_chunk(sources: KeySources, token: gl.tensor, rows_per_token: gl.tensor) -> gl.tuple:
    """Places the chunk of a token, or of each of a vector of tokens.

    Returns the span of the chunk's last token, its base row or -1, and the block that the token must fill or -1.
    """
    num_later_tokens = gl.load(sources.tokens.tokens_after_ptr + token)
    span = find_key_span(sources, token + num_later_tokens, BLOCK_N)
    num_window_rows = _count_window_rows(sources, span)
    num_entries = _count_entry_rows(sources, span)
    num_blocks = gl.cdiv(num_window_rows, BLOCK_N) + gl.cdiv(num_entries, BLOCK_N)

    # The tokens before the window's start are padding. So is the last token if the count is not positive.
    window_start = gl.load(sources.tokens.window_start_ptr + span.token)
    num_tokens = gl.minimum(span.num_older_in_chunk + 1, span.newest_position + 1 - window_start)
    fits = (
        (num_tokens > 0) & (num_window_rows + num_entries <= rows_per_token * num_tokens) & (num_blocks <= num_tokens)
    )
    base_row = (span.token - span.num_older_in_chunk) * rows_per_token + num_entries
    return span, gl.where(fits, base_row, -1), gl.where(fits & (num_later_tokens < num_blocks), num_later_tokens, -1)


@gluon.jit(do_not_specialize=["num_tokens", "rows_per_token"])
def _fill_key_table_sm90_kernel(sources: KeySources, table: KeyTable, num_tokens: int, rows_per_token: int) -> None:
    """Programs take the unsharded tokens round-robin, up to _TOKENS_PER_PROGRAM each.

    Every token gets its base row. The last tokens of a chunk also fill one of its blocks each.
    """
    pdl_wait()
    turns = gl.arange(0, _TOKENS_PER_PROGRAM, gl.BlockedLayout([1], [32], [4], order=[0]))
    tokens = gl.program_id(0) + turns * gl.num_programs(0)
    _, base_rows, blocks = _place_chunk(sources, gl.minimum(tokens, num_tokens - 1), rows_per_token)
    gl.store(table.base_rows_ptr + tokens, base_rows, mask=tokens < num_tokens)

    has_block_bits = gl.sum(gl.where((tokens < num_tokens) & (blocks >= 0), 1 << turns, 0), 0)
    for turn in range(_TOKENS_PER_PROGRAM):
        if (has_block_bits >> turn) & 1:
            span, base_row, block = _place_chunk(sources, gl.program_id(0) + turn * gl.num_programs(0), rows_per_token)
            _fill_block(sources, span, table.rows_ptr + base_row.to(gl.int64) * HEAD_DIM, block)


def fill_key_table(new_records: Tensor, layer: SparseAttentionParams, batch: Batch) -> KeyTable | None:
    """Fills a table in the workspace with the keys of the chunks that gain from it, or returns None if none could."""
    num_tokens = batch.positions.shape[0]
    if batch.descriptor.is_decode or not layer.is_causal or next_power_of_2(num_tokens) < _MIN_TOKENS:
        return None
    # The warm-up rounds sizes up in the same way, so it compiles the kernel for every size that may use a table.
    num_workspace_rows = batch.workspace.nbytes // ROW_BYTES.value
    if num_workspace_rows < 2 * next_power_of_2(num_tokens):
        return None

    num_unsharded_tokens = batch.unsharded.positions.shape[0]
    # The table ignores the top-k. Leaving it out gives a sharded step the variant that the warm-up has compiled.
    sources = build_key_sources(new_records, None, layer, batch.unsharded)
    table = KeyTable(batch.workspace.view(torch.bfloat16), batch.positions.new_empty(num_unsharded_tokens))
    rows_per_token = min(_MAX_ROWS_PER_TOKEN * num_tokens, num_workspace_rows) // num_unsharded_tokens
    num_programs = max(
        cdiv(num_unsharded_tokens, _TOKENS_PER_PROGRAM.value),
        min(num_unsharded_tokens, _PROGRAMS_PER_SM * current_target().num_sms),
    )
    launch(_fill_key_table_sm90_kernel, (num_programs,), sources, table, num_unsharded_tokens, rows_per_token)
    return table
