"""The key table, which holds a step's keys in bfloat16 for `sm90_one_stage`.

The tokens of a prefill read the same records many times, so `fill_key_table` first dequantizes each of those records
once. The attention kernel then only copies rows. `KeyTablePlan` describes the table's layout.
"""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from rorqual.batch.batch import Batch
from rorqual.batch.host_metadata import KeyTablePlan
from rorqual.ops.common.launch import launch, next_power_of_2, pdl_wait
from rorqual.ops.kv_records.kernels import RegionView, locate_records
from rorqual.ops.sparse_attention.key_spans import (
    KeySources,
    KeySpan,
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

# A smaller batch, after its size is rounded up to a power of two, does not use the key table.
_MIN_KEY_TABLE_TOKENS = 1024
# With more rows than this for each prefill token, filling the key table takes longer than it saves.
_MAX_KEY_TABLE_ROWS_PER_TOKEN = 64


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
    span = find_key_span(sources, last_token, BLOCK_N)
    base_row_ptr = key_table_ptr + gl.load(base_rows_ptr + span.token).to(gl.int64) * HEAD_DIM
    block = gl.program_id(0)
    key_offsets = gl.arange(0, BLOCK_N, record_layout(4, 4))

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
                num_blocks=0,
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


def plan_key_table(layer: SparseAttentionParams, batch: Batch) -> KeyTablePlan | None:
    """Returns the layout of the key table, or None if the table would not save time or would not fit in the workspace.

    The conditions round the batch size up to a power of two, as the warm-up does. The warm-up therefore compiles the
    kernel with a table for every batch size that may use one.
    """
    metadata = batch.descriptor.host_metadata
    unsharded_metadata = batch.unsharded.descriptor.host_metadata
    if metadata is None or unsharded_metadata is None or not layer.is_causal:
        return None
    num_tokens = len(batch.seq_indices)
    padded_tokens = next_power_of_2(num_tokens)
    if padded_tokens < _MIN_KEY_TABLE_TOKENS:
        return None

    plan = metadata.plan_key_table(
        unsharded_query_lens=unsharded_metadata.query_lens,
        compress_ratio=layer.compress_ratio,
        sliding_window=layer.sliding_window,
        num_tokens=num_tokens,
        device=batch.seq_indices.device,
    )
    if plan is None or plan.num_rows > _MAX_KEY_TABLE_ROWS_PER_TOKEN * (num_tokens - plan.first_prefill_token):
        return None
    required_bytes = max(plan.num_rows, 2 * padded_tokens) * ROW_BYTES.value
    return plan if required_bytes <= batch.workspace.nbytes else None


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
