"""Hopper's sparse attention: a persistent, warp-specialized Gluon kernel for heads of 512 channels.

Each SM runs one program, which loops over work items. An item is 64 heads of one token against one split of its keys.
The program has four warpgroups of 128 threads, which pass blocks of 64 keys along a pipeline:

1. The producer writes a block of bfloat16 keys to shared memory. Its code is in `sm90_key_blocks`.
2. The softmax warpgroup multiplies the queries with the keys, updates the online softmax, and writes the unnormalized
   probabilities to shared memory.
3. Two output warpgroups multiply the probabilities with the keys, which are also the values. The float32 accumulator
   of [64, 512] is too large for one warpgroup's registers, so each of them has half of the channels.

The keys and the probabilities are double-buffered, and mbarriers pass the buffers between the warpgroups:

    mbarrier             who arrives                              who waits
    key_buffers.full     the producer                             the softmax warpgroup
    buffers.probs_full   the softmax warpgroup                    both output warpgroups
    key_buffers.empty    both output warpgroups                   the producer
    buffers.q_full       the TMA copy of an item's queries        the softmax warpgroup

The probabilities need no "empty" barrier. Their buffer is written again only after the matching key buffer has been
refilled, and the producer waits for the output warpgroups before it does that.

Shared memory holds the queries (64 KiB), two blocks of keys (128 KiB) and two blocks of probabilities (16 KiB). Its
bandwidth is what limits the kernel's speed.
"""

from typing import NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from rorqual.batch.batch import Batch
from rorqual.batch.host_metadata import KeyTablePlan
from rorqual.ops.common.barriers import allocate_mbarriers, arrive, sync_warps, wait_full
from rorqual.ops.common.gluon_compat import reinterpret, tma_async_load
from rorqual.ops.common.launch import SPLIT_SMS, launch, next_power_of_2, pdl_wait
from rorqual.ops.sparse_attention.key_spans import INITIAL_MAX_LOGIT, LOG2_E, KeySources, count_valid_keys
from rorqual.ops.sparse_attention.reference import SparseAttentionParams
from rorqual.ops.sparse_attention.sm90_key_blocks import (
    BLOCK_H,
    ROW_BYTES,
    ROW_LAYOUT,
    KeyBuffers,
    WorkItems,
    copy_key_blocks,
    dequantize_key_blocks,
    fill_key_table,
    find_item_span,
    get_token_and_head,
)
from rorqual.ops.sparse_attention.sm90_records import BLOCK_N, HEAD_DIM, KEY_EXPONENT_SHIFT
from rorqual.sizes import cdiv

# A smaller batch, after its size is rounded up to a power of two, does not use the key table.
_MIN_KEY_TABLE_TOKENS = 1024
# With more rows than this for each prefill token, filling the key table takes longer than it saves.
_MAX_KEY_TABLE_ROWS_PER_TOKEN = 64

_ROPE_DIM = gl.constexpr(64)
_NOPE_DIM = gl.constexpr(HEAD_DIM.value - _ROPE_DIM.value)
_ACC_DIM = gl.constexpr(128)  # The number of channels of one accumulator. An output warpgroup has two of them.
_WARPGROUP_THREADS = gl.constexpr(128)
# The dequantized keys are too small by this factor.
_KEY_CORRECTION = gl.constexpr(2.0**KEY_EXPONENT_SHIFT.value)

# The swizzled layout in which a warpgroup matmul (WGMMA) reads bfloat16 operands from shared memory.
_OPERAND_LAYOUT = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16))
# The register layouts of WGMMA's results, for [BLOCK_H, BLOCK_N] logits and a [BLOCK_H, _ACC_DIM] accumulator.
_LOGITS_LAYOUT = gl.constexpr(gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, 64, 16]))
_ACC_LAYOUT = gl.constexpr(gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, 128, 16]))


class _KernelArgs(NamedTuple):
    """The kernel's arguments that the warpgroups share. The kernel's signature gives their shapes."""

    q_ptr: gl.tensor
    cos_sin_ptr: gl.tensor
    sinks_ptr: gl.tensor
    out_ptr: gl.tensor
    split_stats_ptr: gl.tensor
    q_norm_eps: gl.constexpr
    has_splits: gl.constexpr


class _SoftmaxBuffers(NamedTuple):
    """The shared memory of the softmax warpgroup. A leading axis of 2 is indexed by `iteration & 1`."""

    # [BLOCK_H, HEAD_DIM] bfloat16
    q: gl.shared_memory_descriptor
    # [2, BLOCK_H, BLOCK_N] bfloat16. The exponentials of a block's logits, relative to the running maximum.
    probs: gl.shared_memory_descriptor
    # [2, BLOCK_H] float32. The factor that brings the accumulator to the new running maximum.
    rescale: gl.shared_memory_descriptor
    # [2, BLOCK_H] float32. The factor that would turn the accumulator into the output if this block were the last.
    normalizer: gl.shared_memory_descriptor
    # One mbarrier for `q`.
    q_full: gl.shared_memory_descriptor
    # Two mbarriers, each for one buffer of `probs`, `rescale` and `normalizer`.
    probs_full: gl.shared_memory_descriptor


@gluon.jit
def _load_cos_sin(args: _KernelArgs, token: gl.tensor) -> gl.tensor:
    """Loads a token's interleaved cosines and sines, as [_ROPE_DIM] float32."""
    return gl.load(args.cos_sin_ptr + token * _ROPE_DIM + gl.arange(0, _ROPE_DIM, gl.SliceLayout(0, ROW_LAYOUT)))


@gluon.jit
def _apply_rope(x: gl.tensor, cos_sin: gl.tensor, SIGN: gl.constexpr) -> gl.tensor:
    """Rotates [BLOCK_H, _ROPE_DIM] bfloat16 in ROW_LAYOUT. SIGN is 1 for RoPE, and -1 for its inverse."""
    cos_sin = cos_sin[None, :].broadcast_to(BLOCK_H, _ROPE_DIM)
    cos, sin = gl.split(gl.reshape(cos_sin, (BLOCK_H, _ROPE_DIM // 2, 2)))
    even, odd = gl.split(gl.reshape(x.to(gl.float32), (BLOCK_H, _ROPE_DIM // 2, 2)))
    rotated = gl.join(even * cos - odd * (sin * SIGN), even * (sin * SIGN) + odd * cos)
    rotated = gl.reshape(rotated, (BLOCK_H, _ROPE_DIM))
    return gl.convert_layout(rotated, ROW_LAYOUT, assert_trivial=True).to(gl.bfloat16)


@gluon.jit
def _start_query_load(
    q_desc: tma.tensor_descriptor, items: WorkItems, buffers: _SoftmaxBuffers, item: gl.tensor
) -> None:
    """Starts the TMA copy of an item's queries to shared memory, unless the program has run out of items."""
    if item < items.end:
        token, first_head = get_token_and_head(items, item)
        sync_warps()  # All four warps must have finished with the previous queries.
        mbarrier.expect(buffers.q_full.index(0), BLOCK_H * ROW_BYTES)
        q_smem = reinterpret(buffers.q, gl.bfloat16, [1, BLOCK_H, HEAD_DIM], q_desc.layout)
        tma_async_load(q_desc, [token, first_head, 0], buffers.q_full.index(0), q_smem)


@gluon.jit
def _make_opaque_alias(q_smem: gl.shared_memory_descriptor, item: gl.tensor) -> gl.shared_memory_descriptor:
    """Returns the same shared memory, at an address that the compiler cannot prove to be the same.

    If two matmuls visibly shared the address, the compiler would keep their 32 WGMMA descriptors in registers.
    """
    single_buffer = reinterpret(q_smem, gl.bfloat16, [1, BLOCK_H, HEAD_DIM], _OPERAND_LAYOUT)
    always_zero = item >> 30
    return single_buffer.index(always_zero)


@gluon.jit
def _compute_logit_scale(q_smem: gl.shared_memory_descriptor, Q_NORM_EPS: gl.constexpr) -> gl.tensor:
    """Returns the factor for each head's logits, as [BLOCK_H] float32.

    The queries' norm has no weight, so it can scale the logits instead of the queries. The fastest way to get the sums
    of squares is to compute `q @ q.T` on the tensor cores, and to take its diagonal.
    """
    per_head: gl.constexpr = gl.SliceLayout(1, _LOGITS_LAYOUT)
    logit_scale = gl.full((BLOCK_H,), HEAD_DIM**-0.5 * LOG2_E * _KEY_CORRECTION, gl.float32, per_head)
    if Q_NORM_EPS > 0:
        q_transposed = q_smem.permute((1, 0))
        gram = gl.zeros((BLOCK_H, BLOCK_H), gl.float32, _LOGITS_LAYOUT)
        gram = warpgroup_mma(q_smem, q_transposed, gram, use_acc=False)
        rows = gl.arange(0, BLOCK_H, per_head)[:, None]
        columns = gl.arange(0, BLOCK_H, gl.SliceLayout(0, _LOGITS_LAYOUT))[None, :]
        sum_of_squares = gl.sum(gl.where(rows == columns, gram, 0.0), 1)
        logit_scale *= gl.rsqrt(sum_of_squares / HEAD_DIM + Q_NORM_EPS)
    return logit_scale


@gluon.jit
def _softmax_warpgroup(
    q_desc: tma.tensor_descriptor,
    sources: KeySources,
    items: WorkItems,
    args: _KernelArgs,
    key_buffers: KeyBuffers,
    buffers: _SoftmaxBuffers,
) -> None:
    """Loads each item's queries, and converts each block of keys into probabilities for the output warpgroups."""
    per_head: gl.constexpr = gl.SliceLayout(1, _LOGITS_LAYOUT)
    key_offsets = gl.arange(0, BLOCK_N, gl.SliceLayout(0, _LOGITS_LAYOUT))
    iteration = 0
    _start_query_load(q_desc, items, buffers, items.start + gl.program_id(0))

    for item in range(items.start + gl.program_id(0), items.end, gl.num_programs(0)):
        span = find_item_span(sources, items, item)
        _, first_head = get_token_and_head(items, item)
        heads = first_head + gl.arange(0, BLOCK_H, per_head)
        sink_ptrs = args.sinks_ptr + heads
        sinks = gl.load(sink_ptrs, mask=heads < items.num_heads, other=0.0) * LOG2_E
        cos_sin = _load_cos_sin(args, span.token)

        # Apply RoPE to the queries in shared memory. The fence makes the stores visible to WGMMA's asynchronous reads.
        q_rope_smem = buffers.q.slice(_NOPE_DIM, _ROPE_DIM, dim=1)
        num_items_done = (item - items.start) // gl.num_programs(0)
        wait_full(buffers.q_full, num_items_done)
        q_rope_smem.store(_apply_rope(q_rope_smem.load(ROW_LAYOUT), cos_sin, SIGN=1))
        fence_async_shared()
        sync_warps()
        logit_scale = _compute_logit_scale(_make_opaque_alias(buffers.q, item), args.q_norm_eps)

        # The next item's queries start to load as soon as these are no longer needed. For an item without keys, that
        # is here. For any other item, it is after the last block's matmul.
        if span.first_block == span.end_block:
            _start_query_load(q_desc, items, buffers, item + gl.num_programs(0))

        max_logit = gl.full((BLOCK_H,), INITIAL_MAX_LOGIT, gl.float32, per_head)
        exp_sum = gl.zeros((BLOCK_H,), gl.float32, per_head)
        for block in range(span.first_block, span.end_block):
            wait_full(key_buffers.full, iteration)
            fence_async_shared()
            logits = gl.zeros((BLOCK_H, BLOCK_N), gl.float32, _LOGITS_LAYOUT)
            keys_transposed = key_buffers.keys.index(iteration & 1).permute((1, 0))
            logits = warpgroup_mma(buffers.q, keys_transposed, logits, use_acc=False)
            if block == span.end_block - 1:
                _start_query_load(q_desc, items, buffers, item + gl.num_programs(0))

            num_valid_keys = count_valid_keys(span, block, BLOCK_N)
            if num_valid_keys < BLOCK_N:
                logits = gl.where(key_offsets[None, :] < num_valid_keys, logits, -float("inf"))
            new_max_logit = gl.maximum(max_logit, gl.max(logits, 1) * logit_scale)
            rescale = gl.exp2(max_logit - new_max_logit)
            probs = gl.exp2(logits * logit_scale[:, None] - new_max_logit[:, None])
            max_logit = new_max_logit
            exp_sum = exp_sum * rescale + gl.sum(probs, 1)

            buffers.probs.index(iteration & 1).store(probs.to(gl.bfloat16))
            buffers.rescale.index(iteration & 1).store(rescale)
            if not args.has_splits:
                buffers.normalizer.index(iteration & 1).store(_KEY_CORRECTION / (exp_sum + gl.exp2(sinks - max_logit)))
            fence_async_shared()
            arrive(buffers.probs_full, iteration)
            iteration += 1

        if args.has_splits:
            out_rows = (span.token * items.num_heads + heads) * items.num_splits + item % items.num_splits
            stats_ptrs = args.split_stats_ptr + 2 * out_rows
            gl.store(stats_ptrs, max_logit, mask=heads < items.num_heads)
            gl.store(stats_ptrs + 1, exp_sum, mask=heads < items.num_heads)


@gluon.jit
def _store_output(
    out: gl.tensor, items: WorkItems, args: _KernelArgs, item: gl.tensor, FIRST_CHANNEL: gl.constexpr
) -> None:
    """Stores [BLOCK_H, _ACC_DIM] float32 as the channels of an item's output that start at FIRST_CHANNEL.

    The result of a split is stored as it is. A final result is rounded to bfloat16, and its RoPE channels are rotated
    back.
    """
    layout: gl.constexpr = _ACC_LAYOUT if args.has_splits else ROW_LAYOUT
    token, first_head = get_token_and_head(items, item)
    heads = first_head + gl.arange(0, BLOCK_H, gl.SliceLayout(1, layout))[:, None]
    out_rows = (token.to(gl.int64) * items.num_heads + heads) * items.num_splits + item % items.num_splits
    row_ptrs = args.out_ptr + out_rows * HEAD_DIM + FIRST_CHANNEL

    if args.has_splits:
        out_ptrs = row_ptrs + gl.arange(0, _ACC_DIM, gl.SliceLayout(0, layout))[None, :]
        gl.store(out_ptrs, out, mask=heads < items.num_heads)
    else:
        # The channels are stored in two halves, so that the RoPE channels are a tensor of their own.
        HALF_DIM: gl.constexpr = _ACC_DIM // 2
        halves = gl.split(gl.permute(gl.reshape(out.to(gl.bfloat16), (BLOCK_H, 2, HALF_DIM)), (0, 2, 1)))
        for half in gl.static_range(2):
            values = gl.convert_layout(halves[half], ROW_LAYOUT)
            if FIRST_CHANNEL + HALF_DIM * half == _NOPE_DIM:
                values = _apply_rope(values, _load_cos_sin(args, token), SIGN=-1)
            channels = HALF_DIM * half + gl.arange(0, HALF_DIM, gl.SliceLayout(0, layout))[None, :]
            out_ptrs = row_ptrs + channels
            gl.store(out_ptrs, values, mask=heads < items.num_heads)


@gluon.jit
def _output_warpgroup(
    sources: KeySources,
    items: WorkItems,
    args: _KernelArgs,
    key_buffers: KeyBuffers,
    buffers: _SoftmaxBuffers,
    FIRST_CHANNEL: gl.constexpr,
) -> None:
    """Accumulates probabilities times values for the 256 channels from FIRST_CHANNEL, and stores each item's output."""
    per_head: gl.constexpr = gl.SliceLayout(1, _ACC_LAYOUT)
    iteration = 0
    for item in range(items.start + gl.program_id(0), items.end, gl.num_programs(0)):
        span = find_item_span(sources, items, item)
        # With splits, `_merge_splits_kernel` normalizes the output, and only the keys' scaling is corrected here.
        normalizer = gl.full((BLOCK_H,), _KEY_CORRECTION, gl.float32, per_head)
        acc_low = gl.zeros((BLOCK_H, _ACC_DIM), gl.float32, _ACC_LAYOUT)
        acc_high = gl.zeros((BLOCK_H, _ACC_DIM), gl.float32, _ACC_LAYOUT)

        for _ in range(span.first_block, span.end_block):
            wait_full(buffers.probs_full, iteration)
            probs_smem = buffers.probs.index(iteration & 1)
            values_smem = key_buffers.keys.index(iteration & 1)
            rescale = buffers.rescale.index(iteration & 1).load(per_head)[:, None]
            if not args.has_splits:
                normalizer = buffers.normalizer.index(iteration & 1).load(per_head)

            # The second accumulator is rescaled while the first one's matmul runs.
            values_low = values_smem.slice(FIRST_CHANNEL, _ACC_DIM, dim=1)
            pending_low = warpgroup_mma(probs_smem, values_low, acc_low * rescale, is_async=True)
            values_high = values_smem.slice(FIRST_CHANNEL + _ACC_DIM, _ACC_DIM, dim=1)
            pending_high = warpgroup_mma(probs_smem, values_high, acc_high * rescale, is_async=True)
            acc_low, acc_high = warpgroup_mma_wait(0, deps=[pending_low, pending_high])
            arrive(key_buffers.empty, iteration)
            iteration += 1

        _store_output(acc_low * normalizer[:, None], items, args, item, FIRST_CHANNEL)
        _store_output(acc_high * normalizer[:, None], items, args, item, FIRST_CHANNEL + _ACC_DIM)


@gluon.jit
def _producer_warpgroup(
    sources: KeySources,
    items: WorkItems,
    args: _KernelArgs,
    key_buffers: KeyBuffers,
    key_table_ptr: gl.tensor | None,
    base_rows_ptr: gl.tensor | None,
) -> None:
    """Fills the key buffers, from the key table if there is one, and otherwise from the cache."""
    if key_table_ptr is None:
        dequantize_key_blocks(sources, items, key_buffers)
    else:
        copy_key_blocks(sources, items, key_buffers, key_table_ptr, base_rows_ptr, args.q_ptr)


@gluon.jit
def _run_warpgroups(
    q_desc: tma.tensor_descriptor,
    sources: KeySources,
    items: WorkItems,
    args: _KernelArgs,
    key_table_ptr: gl.tensor | None,
    base_rows_ptr: gl.tensor | None,
) -> None:
    """Allocates the shared memory and its mbarriers, and starts the four warpgroups."""
    # A producer that dequantizes arrives once for its whole warpgroup. One that copies arrives once for each thread.
    PRODUCER_ARRIVALS: gl.constexpr = 1 if key_table_ptr is None else _WARPGROUP_THREADS
    key_buffers = KeyBuffers(
        full=allocate_mbarriers(2, PRODUCER_ARRIVALS),
        keys=gl.allocate_shared_memory(gl.bfloat16, [2, BLOCK_N, HEAD_DIM], _OPERAND_LAYOUT),
        empty=allocate_mbarriers(2, 2),
    )
    unswizzled: gl.constexpr = gl.SwizzledSharedLayout(vec=1, per_phase=1, max_phase=1, order=[0])
    buffers = _SoftmaxBuffers(
        q=gl.allocate_shared_memory(gl.bfloat16, [BLOCK_H, HEAD_DIM], _OPERAND_LAYOUT),
        probs=gl.allocate_shared_memory(gl.bfloat16, [2, BLOCK_H, BLOCK_N], _OPERAND_LAYOUT),
        rescale=gl.allocate_shared_memory(gl.float32, [2, BLOCK_H], unswizzled),
        normalizer=gl.allocate_shared_memory(gl.float32, [2, BLOCK_H], unswizzled),
        q_full=allocate_mbarriers(1, 1),
        probs_full=allocate_mbarriers(2, 1),
    )
    fence_async_shared()  # The mbarriers must be initialized before TMA uses one.
    pdl_wait()

    # The producer runs on the kernel's own four warps, and the two lists describe the other three warpgroups. The four
    # have 512 registers per thread between them, and the producer gets the rest. It needs fewer if it only copies.
    SOFTMAX_REGISTERS: gl.constexpr = 72 if key_table_ptr is None else 112
    OUTPUT_REGISTERS: gl.constexpr = 160
    gl.warp_specialize(
        [
            (_producer_warpgroup, (sources, items, args, key_buffers, key_table_ptr, base_rows_ptr)),
            (_softmax_warpgroup, (q_desc, sources, items, args, key_buffers, buffers)),
            (_output_warpgroup, (sources, items, args, key_buffers, buffers, 0)),
            (_output_warpgroup, (sources, items, args, key_buffers, buffers, HEAD_DIM // 2)),
        ],
        worker_num_warps=[4, 4, 4],
        worker_num_regs=[SOFTMAX_REGISTERS, OUTPUT_REGISTERS, OUTPUT_REGISTERS],
    )


@gluon.jit(do_not_specialize=["start_item", "end_item", "num_splits"])
def _sparse_attention_sm90_kernel(
    q_desc: tma.tensor_descriptor,  # The TMA descriptor of the queries.
    sources: KeySources,
    q_ptr: gl.tensor,  # [num_tokens, NUM_HEADS, HEAD_DIM] bfloat16
    cos_sin_ptr: gl.tensor,  # [num_tokens, _ROPE_DIM // 2, 2] float32
    sinks_ptr: gl.tensor,  # [NUM_HEADS] float32
    out_ptr: gl.tensor,  # [num_tokens, NUM_HEADS, num_splits, HEAD_DIM] float32, or bfloat16 with one split
    split_stats_ptr: gl.tensor,  # [num_tokens, NUM_HEADS, num_splits, 2] float32, or a placeholder with one split
    key_table_ptr: gl.tensor | None,  # [num_rows, HEAD_DIM] bfloat16
    base_rows_ptr: gl.tensor | None,  # [num_tokens] int32
    start_item: int,
    end_item: int,
    num_splits: int,
    NUM_HEADS: gl.constexpr,
    Q_NORM_EPS: gl.constexpr,  # It is 0 if the queries are not normalized.
    HAS_SPLITS: gl.constexpr,
) -> None:
    """Programs take the work items in [start_item, end_item) round-robin. The grid has at most one program per SM."""
    # The tuples are built inside the call, because assigning them to names would turn their constexprs into tensors.
    _run_warpgroups(
        q_desc,
        sources,
        WorkItems(start=start_item, end=end_item, num_splits=num_splits if HAS_SPLITS else 1, num_heads=NUM_HEADS),
        _KernelArgs(
            q_ptr=q_ptr,
            cos_sin_ptr=cos_sin_ptr,
            sinks_ptr=sinks_ptr,
            out_ptr=out_ptr,
            split_stats_ptr=split_stats_ptr,
            q_norm_eps=Q_NORM_EPS,
            has_splits=HAS_SPLITS,
        ),
        key_table_ptr,
        base_rows_ptr,
    )


def _plan_key_table(layer: SparseAttentionParams, batch: Batch) -> KeyTablePlan | None:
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


def launch_attention(
    q: Tensor,
    sources: KeySources,
    cos_sin: Tensor,
    layer: SparseAttentionParams,
    batch: Batch,
    out: Tensor,
    split_stats: Tensor | None,
) -> None:
    """Launches Hopper's kernel in place of `_sparse_attention_kernel`, with the same tensors and results.

    If the prefills use the key table, there is one launch for the decodes and another for the prefills.
    """
    num_tokens, num_heads, _ = q.shape
    num_splits = 1 if split_stats is None else split_stats.shape[2]
    items_per_token = cdiv(num_heads, BLOCK_H.value) * num_splits
    q_layout = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16, rank=3)
    q_desc = TensorDescriptor.from_tensor(q, [1, BLOCK_H.value, HEAD_DIM.value], q_layout)

    def launch_tokens(start: int, end: int, key_table: Tensor | None = None, base_rows: Tensor | None = None) -> None:
        if start >= end:
            return
        start_item = start * items_per_token
        end_item = end * items_per_token
        launch(
            _sparse_attention_sm90_kernel,
            (min(end_item - start_item, SPLIT_SMS),),
            q_desc,
            sources,
            q,
            cos_sin,
            layer.sinks,
            out,
            out if split_stats is None else split_stats,
            key_table,
            base_rows,
            start_item,
            end_item,
            num_splits,
            NUM_HEADS=num_heads,
            Q_NORM_EPS=layer.q_norm_eps or 0,
            HAS_SPLITS=num_splits > 1,
            maxnreg=128,  # The program's 512 threads then take all of an SM's registers.
        )

    plan = _plan_key_table(layer, batch)
    if plan is None:
        launch_tokens(0, num_tokens)
        return

    key_table = batch.workspace.view(q.dtype)
    fill_key_table(key_table, sources, plan)
    launch_tokens(0, plan.first_prefill_token)
    launch_tokens(plan.first_prefill_token, num_tokens, key_table, plan.base_rows)
