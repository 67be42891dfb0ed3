"""Hopper's sparse attention for few tokens: two Gluon kernels that spread each token over many SMs.

FlashDecoding would split a token's keys and add the partial results, which changes the order of the sums. Here each
stage is split along an axis that it does not sum over, so the result has the bits of `sm90_one_stage`:

1. `_attention_probs_sm90_kernel` divides the blocks of keys among its programs, and writes their probabilities.
2. `_attention_output_sm90_kernel` divides the heads and the output's channels. Each program adds all blocks in order.

The second kernel starts while the first one runs, and dequantizes its channels of the keys in the meantime.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    async_copy,
    fence_async_shared,
    warpgroup_mma,
    warpgroup_mma_wait,
)

from rorqual.device.target import current_target
from rorqual.ops.common.barriers import allocate_mbarriers, arrive, sync_warps, wait_empty, wait_full
from rorqual.ops.common.gluon_compat import async_load, reinterpret
from rorqual.ops.common.launch import launch, next_power_of_2, pdl_launch_next, pdl_wait
from rorqual.ops.kv_records.kernels import RegionView, locate_records
from rorqual.ops.linear.matmul_loops import ActivationArgs
from rorqual.ops.sparse_attention.key_spans import (
    KeySources,
    KeySpan,
    count_valid_keys,
    find_key_span,
    load_entry_indices,
    locate_entries,
    locate_window_keys,
)
from rorqual.ops.sparse_attention.sm90_layouts import (
    BLOCK_H,
    BLOCK_N,
    HEAD_DIM,
    LOGITS_LAYOUT,
    NUM_SLICES,
    OPERAND_LAYOUT,
    ROW_LAYOUT,
    SLICE_DIM,
    VECTOR_LAYOUT,
    result_layout,
    row_layout,
)
from rorqual.ops.sparse_attention.sm90_output import HeadArgs, load_cos_sin, store_slice
from rorqual.ops.sparse_attention.sm90_records import (
    NUM_SEGMENTS,
    SEGMENT_DIM,
    dequantize_segment,
    dequantize_slice,
    load_records,
    load_slice,
    record_layout,
)
from rorqual.ops.sparse_attention.sm90_softmax import (
    SoftmaxState,
    add_block,
    compute_logits,
    compute_normalizer,
    compute_probs,
    prepare_queries,
    start_softmax,
)
from rorqual.sizes import cdiv

# The second stage holds a token's whole window in shared memory.
MAX_WINDOW = 4 * BLOCK_N.value
# More programs of the first stage for one token would mostly find no keys, and take SMs from the second stage.
_MAX_SPLITS = 32
_NUM_WARPS = gl.constexpr(8)
# The layouts of [num_blocks, num_heads] and of [num_heads] in the second stage. A thread holds all blocks of one head.
_RESCALES_LAYOUT = gl.constexpr(gl.BlockedLayout([1, 1], [1, 32], [1, _NUM_WARPS.value], order=[1, 0]))
_STATS_LAYOUT = gl.constexpr(gl.SliceLayout(0, _RESCALES_LAYOUT.value))


class BlockProbs(NamedTuple):
    """The results of the first stage, bundled as one kernel argument. A row is BLOCK_H heads of one token."""

    probs_ptr: gl.tensor  # [num_rows, max_blocks, BLOCK_H, BLOCK_N] bfloat16
    stats_ptr: gl.tensor  # [num_rows, max_blocks, 2, BLOCK_H] float32. The largest logits, and the probabilities' sums.


class _KeyBuffers(NamedTuple):
    """The two buffers of keys in shared memory, each with two mbarriers.

    `iteration` counts a program's blocks, and `iteration & 1` is the index of a block's buffer.
    """

    keys: gl.shared_memory_descriptor  # [2, BLOCK_N, HEAD_DIM] bfloat16
    full: gl.shared_memory_descriptor  # The producer arrives here when it has filled a buffer.
    empty: gl.shared_memory_descriptor  # The last readers of a buffer arrive here when they have finished with it.


@gluon.jit
def _fill_key_buffer(buffers: _KeyBuffers, iteration: gl.tensor, words: gl.tuple, region: RegionView) -> None:
    """Waits for the iteration's buffer to be free, dequantizes the loaded records into it, and marks it as full."""
    wait_empty(buffers.empty, iteration)
    for segment in gl.static_range(NUM_SEGMENTS):
        segment_smem = buffers.keys.index(iteration & 1).slice(SEGMENT_DIM * segment, SEGMENT_DIM, dim=1)
        segment_smem.store(dequantize_segment(words, segment, region))
    arrive(buffers.full, iteration)


@gluon.jit
def _producer_warps(
    sources: KeySources, span: KeySpan, first_block: gl.tensor, end_block: gl.tensor, buffers: _KeyBuffers
) -> None:
    """Produces a range of a token's blocks from the cache and from the step's new records.

    A compressed entry takes three dependent loads: its top-k index, its page and its record. The loop over entries is
    software-pipelined, so that a block waits for one load and not for three. While it loads the records of one block,
    it also loads the pages of the next block, and the top-k indices of the block after that.
    """
    key_offsets = gl.arange(0, BLOCK_N, record_layout(gl.num_warps(), gl.num_warps()))  # All threads share the block.
    iteration = 0
    first_entry_block = gl.maximum(first_block - span.num_window_blocks, 0)
    end_entry_block = end_block - span.num_window_blocks
    if sources.compress_ratio:
        # This load starts the pipeline, and overlaps with the window blocks.
        entry_indices = load_entry_indices(sources, span, first_entry_block * BLOCK_N + key_offsets)

    for block in range(first_block, gl.minimum(end_block, span.num_window_blocks)):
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
def _softmax_warpgroup(
    q_ptr: gl.tensor,
    args: HeadArgs,
    span: KeySpan,
    first_block: gl.tensor,
    end_block: gl.tensor,
    first_head: gl.tensor,
    q_smem: gl.shared_memory_descriptor,
    key_buffers: _KeyBuffers,
    out: BlockProbs,
) -> None:
    """Loads the queries, and stores the probabilities of each block of keys. `out` points to the program's row."""
    head_offsets = gl.arange(0, BLOCK_H, gl.SliceLayout(1, ROW_LAYOUT))[:, None]
    channels = gl.arange(0, HEAD_DIM, gl.SliceLayout(0, ROW_LAYOUT))[None, :]
    heads = first_head + head_offsets
    async_load(q_smem, q_ptr + heads * HEAD_DIM + channels, mask=heads < args.num_heads)
    async_copy.commit_group()
    cos_sin = load_cos_sin(args, span.token, ROW_LAYOUT)
    async_copy.wait_group(0)
    sync_warps()
    logit_scale = prepare_queries(q_smem, cos_sin, span.token, args.q_norm_eps)

    probs_offsets = head_offsets * BLOCK_N + gl.arange(0, BLOCK_N, gl.SliceLayout(0, ROW_LAYOUT))[None, :]
    stats_offsets = gl.arange(0, BLOCK_H, gl.SliceLayout(1, LOGITS_LAYOUT))
    for block in range(first_block, end_block):
        iteration = block - first_block
        wait_full(key_buffers.full, iteration)
        logits = compute_logits(q_smem, key_buffers.keys.index(iteration & 1))
        arrive(key_buffers.empty, iteration)

        probs, block_max, block_sum = compute_probs(logits, logit_scale, count_valid_keys(span, block, BLOCK_N))
        gl.store(out.probs_ptr + block * (BLOCK_H * BLOCK_N) + probs_offsets, gl.convert_layout(probs, ROW_LAYOUT))
        stats_ptrs = out.stats_ptr + block * (2 * BLOCK_H) + stats_offsets
        gl.store(stats_ptrs, block_max)
        gl.store(stats_ptrs + BLOCK_H, block_sum)


@gluon.jit
def _select_row(block_probs: BlockProbs, row: gl.tensor, max_blocks: gl.tensor) -> BlockProbs:
    """Advances the pointers to a row."""
    first_block = row.to(gl.int64) * max_blocks
    return BlockProbs(
        block_probs.probs_ptr + first_block * (BLOCK_H * BLOCK_N), block_probs.stats_ptr + first_block * (2 * BLOCK_H)
    )


@gluon.jit(do_not_specialize=["max_blocks"])
def _attention_probs_sm90_kernel(
    q_ptr: gl.tensor,  # [num_tokens, num_heads, HEAD_DIM] bfloat16
    q_stride: int,
    sources: KeySources,
    args: HeadArgs,
    out: BlockProbs,
    max_blocks: int,
) -> None:
    """Each program computes the probabilities of BLOCK_H heads of one token, for one split of its blocks of keys.

    The grid is (num_splits, number of head blocks, num_tokens). Eight warps dequantize keys, and four run the softmax.
    """
    token = gl.program_id(2)
    span = find_key_span(sources, token, BLOCK_N)
    first_block = gl.program_id(0) * span.num_blocks // gl.num_programs(0)
    end_block = (gl.program_id(0) + 1) * span.num_blocks // gl.num_programs(0)
    q_smem = gl.allocate_shared_memory(gl.bfloat16, [BLOCK_H, HEAD_DIM], OPERAND_LAYOUT)
    key_buffers = _KeyBuffers(
        keys=gl.allocate_shared_memory(gl.bfloat16, [2, BLOCK_N, HEAD_DIM], OPERAND_LAYOUT),
        full=allocate_mbarriers(2, 1),
        empty=allocate_mbarriers(2, 1),
    )
    q_ptr += token.to(gl.int64) * q_stride
    first_head = gl.program_id(1) * BLOCK_H
    out = _select_row(out, token * gl.num_programs(1) + gl.program_id(1), max_blocks)
    pdl_wait()

    if first_block < end_block:
        gl.warp_specialize(
            [
                (_producer_warps, (sources, span, first_block, end_block, key_buffers)),
                (_softmax_warpgroup, (q_ptr, args, span, first_block, end_block, first_head, q_smem, key_buffers, out)),
            ],
            worker_num_warps=[4],
            worker_num_regs=[168],
        )


class _Chunk(NamedTuple):
    """The shared memory for some consecutive blocks in the second stage."""

    keys: gl.shared_memory_descriptor  # [num_blocks, BLOCK_N, SLICE_DIM] bfloat16
    probs: gl.shared_memory_descriptor  # [num_blocks, num_heads, BLOCK_N] bfloat16
    rescales: gl.shared_memory_descriptor  # [num_blocks, num_heads] float32. The factors that `add_block` returns.


@gluon.jit
def _allocate_chunk(NUM_BLOCKS: gl.constexpr, NUM_HEADS: gl.constexpr) -> _Chunk:
    return _Chunk(
        keys=gl.allocate_shared_memory(gl.bfloat16, [NUM_BLOCKS, BLOCK_N, SLICE_DIM], OPERAND_LAYOUT),
        probs=gl.allocate_shared_memory(gl.bfloat16, [NUM_BLOCKS, NUM_HEADS, BLOCK_N], OPERAND_LAYOUT),
        rescales=gl.allocate_shared_memory(gl.float32, [NUM_BLOCKS, NUM_HEADS], VECTOR_LAYOUT),
    )


@gluon.jit
def _fill_keys(chunk: _Chunk, words: gl.tuple, slice_idx: gl.tensor, region: RegionView) -> None:
    """Dequantizes the result of `load_slice` into the chunk's keys.

    In shared memory, a block holds the first segment of all its keys and then the second. One store covers the chunk.
    """
    NUM_BLOCKS: gl.constexpr = chunk.keys.shape[0]
    NUM_ROWS: gl.constexpr = 2 * NUM_BLOCKS * BLOCK_N
    low, high = dequantize_slice(words, slice_idx, region)
    segments = gl.reshape(gl.join(low, gl.convert_layout(high, low.type.layout)), (NUM_BLOCKS, BLOCK_N, SEGMENT_DIM, 2))
    rows = gl.reshape(gl.permute(segments, (0, 3, 1, 2)), (NUM_ROWS, SEGMENT_DIM))
    reinterpret(chunk.keys, gl.bfloat16, [NUM_ROWS, SEGMENT_DIM], OPERAND_LAYOUT).store(rows)


@gluon.jit
def _start_probs_load(chunk: _Chunk, source: BlockProbs, first_block: gl.tensor, end_block: gl.tensor) -> None:
    """Starts to copy probabilities into a chunk. `source` points to the program's first head."""
    NUM_BLOCKS: gl.constexpr = chunk.probs.shape[0]
    NUM_HEADS: gl.constexpr = chunk.probs.shape[1]
    layout: gl.constexpr = row_layout(_NUM_WARPS)
    rows = gl.arange(0, NUM_BLOCKS * NUM_HEADS, gl.SliceLayout(1, layout))[:, None]
    blocks = first_block + rows // NUM_HEADS
    keys = gl.arange(0, BLOCK_N, gl.SliceLayout(0, layout))[None, :]
    probs_ptrs = source.probs_ptr + (blocks * BLOCK_H + rows % NUM_HEADS) * BLOCK_N + keys
    probs_smem = reinterpret(chunk.probs, gl.bfloat16, [NUM_BLOCKS * NUM_HEADS, BLOCK_N], OPERAND_LAYOUT)
    async_load(probs_smem, probs_ptrs, mask=blocks < end_block)
    async_copy.commit_group()


@gluon.jit
def _load_stats(chunk: _Chunk, source: BlockProbs, first_block: gl.tensor, end_block: gl.tensor) -> gl.tuple:
    """Issues the loads of each block's largest logits and sums, which are [num_heads] float32."""
    NUM_BLOCKS: gl.constexpr = chunk.probs.shape[0]
    heads = gl.arange(0, chunk.probs.shape[1], _STATS_LAYOUT)
    stats: gl.tuple = ()
    for offset in gl.static_range(NUM_BLOCKS):
        max_ptrs = source.stats_ptr + (first_block + offset) * (2 * BLOCK_H) + heads
        is_valid = first_block + offset < end_block
        stats += ((gl.load(max_ptrs, mask=is_valid), gl.load(max_ptrs + BLOCK_H, mask=is_valid)),)
    return stats


@gluon.jit
def _fill_rescales(chunk: _Chunk, state: SoftmaxState, stats: gl.tuple, num_blocks: gl.tensor) -> SoftmaxState:
    """Runs the softmax over the first `num_blocks` blocks of a chunk, stores their factors, and returns its state."""
    NUM_BLOCKS: gl.constexpr = chunk.probs.shape[0]
    NUM_HEADS: gl.constexpr = chunk.probs.shape[1]
    blocks = gl.arange(0, NUM_BLOCKS, gl.SliceLayout(1, _RESCALES_LAYOUT))[:, None]
    rescales = gl.zeros((NUM_BLOCKS, NUM_HEADS), gl.float32, _RESCALES_LAYOUT)
    for block in gl.static_range(NUM_BLOCKS):
        next_state, rescale = add_block(state, stats[block][0], stats[block][1])
        rescales = gl.where(blocks == block, rescale[None, :], rescales)
        if block < num_blocks:
            state = next_state
    flat_smem = reinterpret(chunk.rescales, gl.float32, [NUM_BLOCKS * NUM_HEADS], VECTOR_LAYOUT)
    flat_smem.store(gl.reshape(rescales, (NUM_BLOCKS * NUM_HEADS,)))
    return state


@gluon.jit
def _wait_for_chunks() -> None:
    """Waits until all copies and stores to shared memory are visible to WGMMA."""
    async_copy.wait_group(0)
    fence_async_shared()
    sync_warps()


@gluon.jit
def _add_chunk(acc: gl.tensor, chunk: _Chunk, num_blocks: gl.tensor) -> gl.tensor:
    """Adds up to `num_blocks` blocks of a chunk to the [SLICE_DIM, num_heads] accumulator.

    The product is transposed, because WGMMA needs 64 rows but takes any multiple of eight columns.
    """
    per_head: gl.constexpr = gl.SliceLayout(0, acc.type.layout)
    NUM_BLOCKS: gl.constexpr = chunk.probs.shape[0]
    rescale = chunk.rescales.index(0).load(per_head)
    for block in range(gl.minimum(num_blocks, NUM_BLOCKS)):
        values = chunk.keys.index(block).permute((1, 0))
        probs = chunk.probs.index(block).permute((1, 0))
        pending = warpgroup_mma(values, probs, acc * rescale[None, :], is_async=True)
        rescale = chunk.rescales.index(gl.minimum(block + 1, NUM_BLOCKS - 1)).load(per_head)
        acc = warpgroup_mma_wait(0, deps=[pending])
    return acc


@gluon.jit
def _load_entry_slice(
    sources: KeySources,
    span: KeySpan,
    first_block: gl.tensor,
    slice_idx: gl.tensor,
    IS_LAST: gl.constexpr,
    NUM_BLOCKS: gl.constexpr,
) -> gl.tuple:
    """Issues the loads of a slice of NUM_BLOCKS blocks of entries, which are counted from the token's first entry."""
    key_indices = first_block * BLOCK_N + gl.arange(0, NUM_BLOCKS * BLOCK_N, record_layout(4, _NUM_WARPS))
    data_ptrs, scales_ptrs = locate_entries(sources, span, key_indices)
    words: gl.tuple = load_slice(data_ptrs, scales_ptrs, slice_idx, IS_LAST, sources.entry_region)
    return words


@gluon.jit
def _compute_slice(
    sources: KeySources,
    args: HeadArgs,
    block_probs: BlockProbs,
    max_blocks: gl.tensor,
    out: ActivationArgs,
    window: _Chunk,
    entries: _Chunk,
    IS_LAST: gl.constexpr,
) -> None:
    """Runs a program of the second stage. IS_LAST tells whether its slice has the RoPE channels."""
    NUM_HEADS: gl.constexpr = window.probs.shape[1]
    WINDOW_BLOCKS: gl.constexpr = window.probs.shape[0]
    CHUNK_BLOCKS: gl.constexpr = entries.probs.shape[0]
    HAS_MORE_CHUNKS: gl.constexpr = sources.top_k == 0 or sources.top_k > CHUNK_BLOCKS * BLOCK_N
    acc_layout: gl.constexpr = result_layout(NUM_HEADS, _NUM_WARPS)
    slice_idx = gl.program_id(0)
    first_head = gl.program_id(1) * NUM_HEADS
    token = gl.program_id(2)

    # The first stage has waited for the kernels before it, so everything except its own results can be read already.
    span = find_key_span(sources, token, BLOCK_N)
    window_keys = gl.arange(0, WINDOW_BLOCKS * BLOCK_N, record_layout(4, _NUM_WARPS))
    data_ptrs, scales_ptrs = locate_window_keys(sources, span, window_keys)
    if sources.compress_ratio:
        entry_words = _load_entry_slice(sources, span, 0, slice_idx, IS_LAST, CHUNK_BLOCKS)
    window_words = load_slice(data_ptrs, scales_ptrs, slice_idx, IS_LAST, sources.window_region)
    heads = first_head + gl.arange(0, NUM_HEADS, _STATS_LAYOUT)
    sinks = gl.load(args.sinks_ptr + heads, mask=heads < args.num_heads, other=0.0)
    cos_sin = load_cos_sin(args, token, row_layout(_NUM_WARPS)) if IS_LAST else None
    sync_warps()  # Without a barrier, the compiler delays some of the loads until their values are needed.
    if sources.compress_ratio:
        _fill_keys(entries, entry_words, slice_idx, sources.entry_region)
        if HAS_MORE_CHUNKS:
            entry_words = _load_entry_slice(sources, span, CHUNK_BLOCKS, slice_idx, IS_LAST, CHUNK_BLOCKS)
    _fill_keys(window, window_words, slice_idx, sources.window_region)

    NUM_HEAD_BLOCKS: gl.constexpr = (args.num_heads + BLOCK_H - 1) // BLOCK_H
    row = _select_row(block_probs, token * NUM_HEAD_BLOCKS + first_head // BLOCK_H, max_blocks)
    head_offset = gl.multiple_of(first_head % BLOCK_H, NUM_HEADS)
    source = BlockProbs(row.probs_ptr + head_offset * BLOCK_N, row.stats_ptr + head_offset)
    # The next kernel is a matmul, which starts by loading its weights. That would have slowed the loads of the keys.
    pdl_launch_next()
    pdl_wait()

    window_stats = _load_stats(window, source, 0, span.num_window_blocks)
    _start_probs_load(window, source, 0, span.num_window_blocks)
    if sources.compress_ratio:
        entry_stats = _load_stats(entries, source, span.num_window_blocks, span.num_blocks)
        _start_probs_load(entries, source, span.num_window_blocks, span.num_blocks)
    state = _fill_rescales(window, start_softmax(NUM_HEADS, _STATS_LAYOUT), window_stats, span.num_window_blocks)
    num_entry_blocks = span.num_blocks - span.num_window_blocks
    if sources.compress_ratio:
        state = _fill_rescales(entries, state, entry_stats, num_entry_blocks)
    _wait_for_chunks()

    acc = _add_chunk(gl.zeros((SLICE_DIM, NUM_HEADS), gl.float32, acc_layout), window, span.num_window_blocks)
    if sources.compress_ratio:
        acc = _add_chunk(acc, entries, num_entry_blocks)
        if HAS_MORE_CHUNKS:
            for first_block in range(CHUNK_BLOCKS, num_entry_blocks, CHUNK_BLOCKS):
                sync_warps()  # Both warpgroups must have finished with the previous chunk.
                stats = _load_stats(entries, source, span.num_window_blocks + first_block, span.num_blocks)
                _start_probs_load(entries, source, span.num_window_blocks + first_block, span.num_blocks)
                _fill_keys(entries, entry_words, slice_idx, sources.entry_region)
                state = _fill_rescales(entries, state, stats, num_entry_blocks - first_block)
                _wait_for_chunks()
                if first_block + CHUNK_BLOCKS < num_entry_blocks:
                    next_block = first_block + CHUNK_BLOCKS
                    entry_words = _load_entry_slice(sources, span, next_block, slice_idx, IS_LAST, CHUNK_BLOCKS)
                acc = _add_chunk(acc, entries, num_entry_blocks - first_block)

    normalizer = gl.convert_layout(compute_normalizer(state, sinks), gl.SliceLayout(0, acc_layout))
    values = (acc * normalizer[None, :]).to(gl.bfloat16)
    values = gl.convert_layout(gl.permute(values, (1, 0)), row_layout(_NUM_WARPS))
    store_slice(values, cos_sin, out, token, first_head, slice_idx, args.num_heads)


@gluon.jit(do_not_specialize=["max_blocks"])
def _attention_output_sm90_kernel(
    sources: KeySources,
    args: HeadArgs,
    block_probs: BlockProbs,
    max_blocks: int,
    out: ActivationArgs,  # [num_tokens, num_heads * HEAD_DIM] bfloat16 or FP8
    PROGRAM_HEADS: gl.constexpr,
    WINDOW_BLOCKS: gl.constexpr,
    CHUNK_BLOCKS: gl.constexpr,
) -> None:
    """Each program computes one slice of PROGRAM_HEADS heads of one token, CHUNK_BLOCKS blocks of entries at a time.

    The grid is (NUM_SLICES, ceil(num_heads / PROGRAM_HEADS), num_tokens).
    """
    window = _allocate_chunk(WINDOW_BLOCKS, PROGRAM_HEADS)
    entries = _allocate_chunk(CHUNK_BLOCKS, PROGRAM_HEADS) if sources.compress_ratio else window
    if gl.program_id(0) == NUM_SLICES - 1:
        _compute_slice(sources, args, block_probs, max_blocks, out, window, entries, IS_LAST=True)
    else:
        _compute_slice(sources, args, block_probs, max_blocks, out, window, entries, IS_LAST=False)


def launch_two_stages(q: Tensor, sources: KeySources, args: HeadArgs, out: ActivationArgs, max_entries: int) -> None:
    """Computes the attention of all tokens of `q`, none of which has more than `max_entries` entries."""
    num_tokens, num_heads, _ = q.shape
    num_sms = current_target().num_sms
    num_head_blocks = cdiv(num_heads, BLOCK_H.value)
    num_rows = num_tokens * num_head_blocks
    window_blocks = cdiv(sources.sliding_window.value, BLOCK_N.value)
    max_blocks = window_blocks + cdiv(max_entries, BLOCK_N.value)
    block_probs = BlockProbs(
        probs_ptr=q.new_empty(num_rows, max_blocks, BLOCK_H.value, BLOCK_N.value),
        stats_ptr=q.new_empty(num_rows, max_blocks, 2, BLOCK_H.value, dtype=torch.float32),
    )

    num_splits = min(max(num_sms // num_rows, 1), max_blocks, _MAX_SPLITS)
    launch(
        _attention_probs_sm90_kernel,
        (num_splits, num_head_blocks, num_tokens),
        q,
        q.stride(0),
        sources,
        args,
        block_probs,
        max_blocks,
        num_warps=_NUM_WARPS.value,
        maxnreg=168,
    )

    # A program takes as few heads as let all programs run at once.
    padded_heads = next_power_of_2(num_tokens) * next_power_of_2(num_heads)
    program_heads = next_power_of_2(cdiv(NUM_SLICES.value * padded_heads, num_sms), minimum=16, maximum=BLOCK_H.value)
    is_small = program_heads < BLOCK_H.value and window_blocks <= 2
    launch(
        _attention_output_sm90_kernel,
        (NUM_SLICES.value, cdiv(num_heads, program_heads), num_tokens),
        sources,
        args,
        block_probs,
        max_blocks,
        out,
        PROGRAM_HEADS=program_heads,
        WINDOW_BLOCKS=next_power_of_2(window_blocks),
        CHUNK_BLOCKS=8 if is_small else 4,
        num_warps=_NUM_WARPS.value,
    )
