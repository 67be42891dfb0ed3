"""The launcher of sparse attention, and its portable Triton kernels. `reference` documents the launcher's arguments.

The kernel is FlashAttention with heads in place of query tokens: all heads of a token share its keys, so they form the
rows of one matmul.

As in FlashDecoding, a token's keys are divided into splits, whose partial results are merged. Here the splits depend
only on the token's number of keys, and are always merged in order, so that the result does not depend on the batch. A
small batch gives the splits to several programs, and merges them in a second kernel. In a large batch, one program
computes and merges them all.

A head's channels are kept in two tensors, since they are stored and rotated differently. The last `rope_dim` channels
have RoPE, and the first `nope_dim` channels do not.
"""

import math
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from rorqual.batch.batch import Batch
from rorqual.device.target import current_target
from rorqual.ops.common.arithmetic import apply_rope, dot, load_and_apply_rope, load_cos_sin, round_to_dtype
from rorqual.ops.common.formats import Fp8Activations
from rorqual.ops.common.launch import IS_INTERPRETED, import_sm90_kernels, launch, next_power_of_2, pdl_wait
from rorqual.ops.kv_records.kernels import load_channels
from rorqual.ops.linear.activations import quantize_activations
from rorqual.ops.sparse_attention.key_spans import (
    INITIAL_MAX_LOGIT,
    LOG2_E,
    KeySources,
    KeySpan,
    build_key_sources,
    count_valid_keys,
    find_key_span,
    locate_entries,
    locate_window_keys,
)
from rorqual.ops.sparse_attention.reference import SparseAttentionParams
from rorqual.sizes import cdiv

# The blocks fit in the 99 KiB of shared memory that the smallest supported GPUs have.
_BLOCK_H = 16
# The number of keys in a block and the most splits that a token has, by the bytes of the dtype. Both decide the bits.
_BLOCK_N = {2: 32, 4: 16}
_MAX_SPLITS = {2: 16, 4: 4}
_MERGED_CHANNELS = 512  # A program of the merge takes about this many, which gives each thread one vector per split.


class _Queries(NamedTuple):
    """One token's block of query heads, with RoPE applied."""

    nope: tl.tensor  # [BLOCK_H, BLOCK_NOPE] in the model's dtype
    rope: tl.tensor  # [BLOCK_H, ROPE_DIM] in the model's dtype
    logit_scale: tl.tensor  # [BLOCK_H, 1] float32. It includes the softmax scale, the queries' norm and LOG2_E.


class _SoftmaxState(NamedTuple):
    """The running state of an online softmax. Both sums are relative to `max_logit`."""

    max_logit: tl.tensor  # [BLOCK_H] float32
    exp_sum: tl.tensor  # [BLOCK_H] float32
    acc_nope: tl.tensor  # [BLOCK_H, BLOCK_NOPE] float32
    acc_rope: tl.tensor  # [BLOCK_H, ROPE_DIM] float32


@triton.jit
def _start_softmax(BLOCK_H: tl.constexpr, BLOCK_NOPE: tl.constexpr, ROPE_DIM: tl.constexpr) -> _SoftmaxState:
    """Returns the state of no keys."""
    return _SoftmaxState(
        max_logit=tl.full((BLOCK_H,), INITIAL_MAX_LOGIT, tl.float32),
        exp_sum=tl.zeros((BLOCK_H,), tl.float32),
        acc_nope=tl.zeros((BLOCK_H, BLOCK_NOPE), tl.float32),
        acc_rope=tl.zeros((BLOCK_H, ROPE_DIM), tl.float32),
    )


@triton.jit
def _hide_origin(keys: tl.tensor) -> tl.tensor:
    """Returns 16-bit keys unchanged, but hides from the compiler that they come from bytes.

    It would otherwise stage the bytes in shared memory, or read the keys from there one at a time without `ldmatrix`.
    """
    if not IS_INTERPRETED and keys.dtype.primitive_bitwidth == 16:
        keys = tl.inline_asm_elementwise("mov.b32 $0, $1;", "=r,r", [keys], dtype=keys.dtype, is_pure=False, pack=2)
    return keys


@triton.jit
def _attend_to_block(
    state: _SoftmaxState,
    q: _Queries,
    data_ptrs: tl.tensor,
    scales_ptrs: tl.tensor,
    key_mask: tl.tensor,
    NOPE_DIM: tl.constexpr,
    FORMAT: tl.constexpr,
) -> _SoftmaxState:
    """Loads a block of keys and adds it to the online softmax. The pointers and the mask are [BLOCK_N]."""
    dtype: tl.constexpr = q.nope.dtype
    BLOCK_NOPE: tl.constexpr = q.nope.shape[1]
    ROPE_DIM: tl.constexpr = q.rope.shape[1]
    k_nope = _hide_origin(load_channels(data_ptrs, scales_ptrs, 0, NOPE_DIM, BLOCK_NOPE, FORMAT, dtype))
    k_rope = _hide_origin(load_channels(data_ptrs, scales_ptrs, NOPE_DIM, ROPE_DIM, ROPE_DIM, FORMAT, dtype))

    logits = dot(q.rope, k_rope.T, dot(q.nope, k_nope.T)) * q.logit_scale
    logits = tl.where(key_mask[None, :], logits, -float("inf"))
    max_logit = tl.maximum(state.max_logit, tl.max(logits, 1))
    rescale = tl.exp2(state.max_logit - max_logit)
    probs = tl.exp2(logits - max_logit[:, None])

    # The keys are also the values.
    acc_nope = dot(probs.to(dtype), k_nope, state.acc_nope * rescale[:, None])
    acc_rope = dot(probs.to(dtype), k_rope, state.acc_rope * rescale[:, None])
    exp_sum = state.exp_sum * rescale + tl.sum(probs, 1)
    return _SoftmaxState(max_logit=max_logit, exp_sum=exp_sum, acc_nope=acc_nope, acc_rope=acc_rope)


@triton.jit
def _attend_to_split(
    q: _Queries,
    sources: KeySources,
    span: KeySpan,
    first_block: tl.tensor,
    end_block: tl.tensor,
    NOPE_DIM: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> _SoftmaxState:
    """Returns the state of the keys in a range of blocks."""
    key_offsets = tl.arange(0, BLOCK_N)
    state: _SoftmaxState = _start_softmax(q.nope.shape[0], q.nope.shape[1], q.rope.shape[1])
    for block in range(first_block, tl.minimum(end_block, span.num_window_blocks)):
        data_ptrs, scales_ptrs = locate_window_keys(sources, span, block * BLOCK_N + key_offsets)
        key_mask = key_offsets < count_valid_keys(span, block, BLOCK_N)
        state = _attend_to_block(state, q, data_ptrs, scales_ptrs, key_mask, NOPE_DIM, sources.window_region.format)
    if sources.compress_ratio:
        for block in range(tl.maximum(first_block, span.num_window_blocks), end_block):
            key_indices = (block - span.num_window_blocks) * BLOCK_N + key_offsets
            data_ptrs, scales_ptrs = locate_entries(sources, span, key_indices)
            key_mask = key_offsets < count_valid_keys(span, block, BLOCK_N)
            state = _attend_to_block(state, q, data_ptrs, scales_ptrs, key_mask, NOPE_DIM, sources.entry_region.format)
    return state


@triton.jit
def _scale_and_add(total: tl.tensor, total_scale: tl.tensor, part: tl.tensor, part_scale: tl.tensor) -> tl.tensor:
    """Computes `total * total_scale + part * part_scale`, with roundings that the compiler cannot change."""
    return tl.fma(total, tl.broadcast_to(total_scale, total.shape), part * part_scale)


@triton.jit
def _merge(total: _SoftmaxState, split: _SoftmaxState) -> _SoftmaxState:
    """Adds a split to the state of the splits before it."""
    max_logit = tl.maximum(total.max_logit, split.max_logit)
    total_scale = tl.exp2(total.max_logit - max_logit)
    split_scale = tl.exp2(split.max_logit - max_logit)
    return _SoftmaxState(
        max_logit=max_logit,
        exp_sum=_scale_and_add(total.exp_sum, total_scale, split.exp_sum, split_scale),
        acc_nope=_scale_and_add(total.acc_nope, total_scale[:, None], split.acc_nope, split_scale[:, None]),
        acc_rope=_scale_and_add(total.acc_rope, total_scale[:, None], split.acc_rope, split_scale[:, None]),
    )


@triton.jit
def _store_heads(
    head_ptrs: tl.tensor, head_mask: tl.tensor, nope: tl.tensor, rope: tl.tensor, NOPE_DIM: tl.constexpr
) -> None:
    """Stores the two sections of some heads. The pointers and the mask are [num_heads]."""
    nope_channels = tl.arange(0, nope.shape[1])[None, :]
    rope_channels = NOPE_DIM + tl.arange(0, rope.shape[1])[None, :]
    tl.store(head_ptrs[:, None] + nope_channels, nope, mask=head_mask[:, None] & (nope_channels < NOPE_DIM))
    tl.store(head_ptrs[:, None] + rope_channels, rope, mask=head_mask[:, None])


@triton.jit
def _store_output(
    head_ptrs: tl.tensor,
    head_mask: tl.tensor,
    state: _SoftmaxState,
    sinks: tl.tensor,
    cos_sin: tl.tuple,
    NOPE_DIM: tl.constexpr,
) -> None:
    """Normalizes the state of all keys, applies inverse RoPE, and stores the result."""
    sink_logits = tl.fma(sinks, tl.full(sinks.shape, LOG2_E, tl.float32), -state.max_logit)
    normalizer = (1 / (state.exp_sum + tl.exp2(sink_logits)))[:, None]
    rope = round_to_dtype(state.acc_rope * normalizer, head_ptrs.dtype.element_ty)
    _store_heads(head_ptrs, head_mask, state.acc_nope * normalizer, apply_rope(rope, cos_sin, sign=-1), NOPE_DIM)


@triton.jit
def _sparse_attention_kernel(
    q_ptr: tl.tensor,  # [num_tokens, NUM_HEADS, HEAD_DIM] in the model's dtype
    q_stride: int,
    sources: KeySources,
    cos_sin_ptr: tl.tensor,  # [num_tokens, ROPE_DIM // 2, 2] float32
    sinks_ptr: tl.tensor,  # [NUM_HEADS] float32
    q_norm_eps: float | None,
    out_ptr: tl.tensor,  # [num_tokens, NUM_HEADS, HEAD_DIM] in the model's dtype
    split_out_ptr: tl.tensor,  # [num_tokens, NUM_HEADS, MAX_SPLITS, HEAD_DIM] float32
    split_stats_ptr: tl.tensor,  # [num_tokens, NUM_HEADS, MAX_SPLITS, 2] float32
    NUM_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    ROPE_DIM: tl.constexpr,
    BLOCK_NOPE: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_N: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
) -> None:
    """Each program computes BLOCK_H heads of one token against some of its splits.

    The grid is (num_tokens * number of head blocks, num_programs). A single program merges its splits, and stores the
    output. Several programs take the splits round-robin, and store the state of each. One compiled kernel does both,
    so that the sums within a split have one order.
    """
    pdl_wait()
    dtype: tl.constexpr = q_ptr.dtype.element_ty
    NOPE_DIM: tl.constexpr = HEAD_DIM - ROPE_DIM
    NUM_HEAD_BLOCKS: tl.constexpr = (NUM_HEADS + BLOCK_H - 1) // BLOCK_H
    token = (tl.program_id(0) // NUM_HEAD_BLOCKS).to(tl.int64)
    heads = tl.program_id(0) % NUM_HEAD_BLOCKS * BLOCK_H + tl.arange(0, BLOCK_H)
    nope_channels = tl.arange(0, BLOCK_NOPE)[None, :]
    rope_channels = NOPE_DIM + tl.arange(0, ROPE_DIM)[None, :]
    span = find_key_span(sources, token, BLOCK_N)
    cos_sin_ptr += token * ROPE_DIM

    head_ptrs = q_ptr + (token * q_stride + heads[:, None] * HEAD_DIM)
    head_mask = heads < NUM_HEADS
    q_nope = tl.load(head_ptrs + nope_channels, mask=head_mask[:, None] & (nope_channels < NOPE_DIM), other=0.0)
    q_rope = tl.load(head_ptrs + rope_channels, mask=head_mask[:, None], other=0.0).to(tl.float32)

    # The queries' norm has no weight, so it can scale the logits instead of the queries.
    logit_scale = tl.full((BLOCK_H, 1), HEAD_DIM**-0.5 * LOG2_E, tl.float32)
    if q_norm_eps is not None:
        q_nope_fp32 = q_nope.to(tl.float32)
        sum_of_squares = tl.sum(q_nope_fp32 * q_nope_fp32, 1) + tl.sum(q_rope * q_rope, 1)
        logit_scale *= tl.rsqrt(sum_of_squares / HEAD_DIM + q_norm_eps)[:, None]
    q = _Queries(q_nope, load_and_apply_rope(q_rope, cos_sin_ptr, ROPE_DIM).to(dtype), logit_scale)

    out_rows = token * NUM_HEADS + heads
    is_alone = tl.num_programs(1) == 1
    blocks_per_split = tl.maximum(tl.cdiv(span.num_blocks, MAX_SPLITS), 1)
    total = _start_softmax(BLOCK_H, BLOCK_NOPE, ROPE_DIM)
    for split in range(tl.program_id(1), tl.cdiv(span.num_blocks, blocks_per_split), tl.num_programs(1)):
        first_block = split * blocks_per_split
        end_block = tl.minimum(first_block + blocks_per_split, span.num_blocks)
        state = _attend_to_split(q, sources, span, first_block, end_block, NOPE_DIM, BLOCK_N)
        if is_alone:
            total = _merge(total, state)
        else:
            split_rows = out_rows * MAX_SPLITS + split
            tl.store(split_stats_ptr + 2 * split_rows, state.max_logit, mask=head_mask)
            tl.store(split_stats_ptr + 2 * split_rows + 1, state.exp_sum, mask=head_mask)
            _store_heads(split_out_ptr + split_rows * HEAD_DIM, head_mask, state.acc_nope, state.acc_rope, NOPE_DIM)

    if is_alone:
        sinks = tl.load(sinks_ptr + heads, mask=head_mask, other=0.0)
        cos_sin = load_cos_sin(cos_sin_ptr, ROPE_DIM, ROPE_DIM)
        _store_output(out_ptr + out_rows * HEAD_DIM, head_mask, total, sinks, cos_sin, NOPE_DIM)


@triton.jit
def _merge_splits_kernel(
    split_out_ptr: tl.tensor,  # [num_tokens, NUM_HEADS, MAX_SPLITS, HEAD_DIM] float32
    split_stats_ptr: tl.tensor,  # [num_tokens, NUM_HEADS, MAX_SPLITS, 2] float32
    sources: KeySources,
    cos_sin_ptr: tl.tensor,  # [num_tokens, ROPE_DIM // 2, 2] float32
    sinks_ptr: tl.tensor,  # [NUM_HEADS] float32
    out_ptr: tl.tensor,  # [num_tokens, NUM_HEADS, HEAD_DIM] in the model's dtype
    NUM_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    ROPE_DIM: tl.constexpr,
    BLOCK_NOPE: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_N: tl.constexpr,
    MAX_SPLITS: tl.constexpr,
) -> None:
    """Each program merges the splits of BLOCK_H heads of one token, and stores their output.

    The grid is (num_tokens, NUM_HEADS / BLOCK_H).
    """
    NOPE_DIM: tl.constexpr = HEAD_DIM - ROPE_DIM
    token = tl.program_id(0).to(tl.int64)
    heads = tl.program_id(1) * BLOCK_H + tl.arange(0, BLOCK_H)
    out_rows = token * NUM_HEADS + heads
    nope_channels = tl.arange(0, BLOCK_NOPE)[None, :]
    rope_channels = NOPE_DIM + tl.arange(0, ROPE_DIM)[None, :]

    # The previous kernel has waited for the kernels before it, so only its own results cannot be read yet.
    num_blocks = find_key_span(sources, token, BLOCK_N).num_blocks
    num_splits = tl.cdiv(num_blocks, tl.maximum(tl.cdiv(num_blocks, MAX_SPLITS), 1))
    sinks = tl.load(sinks_ptr + heads)
    cos_sin = load_cos_sin(cos_sin_ptr + token * ROPE_DIM, ROPE_DIM, ROPE_DIM)
    pdl_wait()

    # All loads are issued first. The next kernel is already loading its weights, so each wait for memory is long.
    splits: tl.tuple = ()
    for split in tl.static_range(MAX_SPLITS):
        stats_ptrs = split_stats_ptr + 2 * (out_rows * MAX_SPLITS + split)
        head_ptrs = split_out_ptr + (out_rows[:, None] * MAX_SPLITS + split) * HEAD_DIM
        exists = split < num_splits
        max_logit = tl.load(stats_ptrs, mask=exists)
        exp_sum = tl.load(stats_ptrs + 1, mask=exists)
        acc_nope = tl.load(head_ptrs + nope_channels, mask=exists & (nope_channels < NOPE_DIM), other=0.0)
        acc_rope = tl.load(head_ptrs + rope_channels, mask=exists)
        splits += ((max_logit, exp_sum, acc_nope, acc_rope),)
    tl.debug_barrier()  # Without a barrier, the compiler delays some of the loads until their values are needed.

    total = _start_softmax(BLOCK_H, BLOCK_NOPE, ROPE_DIM)
    for split in tl.static_range(MAX_SPLITS):
        if split < num_splits:
            total = _merge(total, _SoftmaxState(*splits[split]))
    _store_output(out_ptr + out_rows * HEAD_DIM, heads < NUM_HEADS, total, sinks, cos_sin, NOPE_DIM)


def _launch_portable_attention(q: Tensor, sources: KeySources, cos_sin: Tensor, layer: SparseAttentionParams) -> Tensor:
    """Computes the unquantized output. A small batch gets enough programs for each token to fill the GPU."""
    num_tokens, num_heads, head_dim = q.shape
    rope_dim = 2 * cos_sin.shape[1]
    block_n = _BLOCK_N[q.itemsize]
    max_splits = _MAX_SPLITS[q.itemsize]
    if layer.entry_region is None or sources.top_k.value:
        max_splits = min(max_splits, cdiv(layer.sliding_window, block_n) + cdiv(sources.top_k.value, block_n))
    num_head_blocks = cdiv(num_heads, _BLOCK_H)
    num_programs = min(max(current_target().num_sms // (next_power_of_2(num_tokens) * num_head_blocks), 1), max_splits)
    sizes: dict[str, Any] = {
        "NUM_HEADS": num_heads,
        "HEAD_DIM": head_dim,
        "ROPE_DIM": rope_dim,
        "BLOCK_NOPE": next_power_of_2(head_dim - rope_dim, minimum=16),
        "BLOCK_N": block_n,
        "MAX_SPLITS": max_splits,
    }

    out = q.new_empty(num_tokens, num_heads * head_dim)
    split_out = split_stats = layer.sinks  # A single program uses neither, so any float32 tensor will do.
    if num_programs > 1:
        split_out = q.new_empty(num_tokens, num_heads, max_splits, head_dim, dtype=torch.float32)
        split_stats = q.new_empty(num_tokens, num_heads, max_splits, 2, dtype=torch.float32)
    launch(
        _sparse_attention_kernel,
        (num_tokens * num_head_blocks, num_programs),
        q,
        q.stride(0),
        sources,
        cos_sin,
        layer.sinks,
        layer.q_norm_eps,
        out,
        split_out,
        split_stats,
        **sizes,
        BLOCK_H=_BLOCK_H,
        num_warps=8,
        num_stages=1,
    )
    if num_programs > 1:
        heads_per_program = math.gcd(num_heads, max(_MERGED_CHANNELS // next_power_of_2(head_dim), 1))
        launch(
            _merge_splits_kernel,
            (num_tokens, num_heads // heads_per_program),
            split_out,
            split_stats,
            sources,
            cos_sin,
            layer.sinks,
            out,
            **sizes,
            BLOCK_H=heads_per_program,
        )
    return out


def sparse_attention(
    q: Tensor,
    new_records: Tensor,
    topk_indices: Tensor | None,
    cos_sin: Tensor,
    layer: SparseAttentionParams,
    batch: Batch,
) -> Tensor | Fp8Activations:
    sources = build_key_sources(new_records, topk_indices, layer, batch)
    # Hopper's kernels are written for the sizes and the quantized cache of the released models.
    has_released_sizes = q.shape[2] == 512 and 2 * cos_sin.shape[1] == 64 and q.dtype == torch.bfloat16
    if current_target().is_hopper and has_released_sizes and layer.window_region.scale_bytes > 0:
        sm90 = import_sm90_kernels("sparse_attention")
        sm90_out: Tensor | Fp8Activations = sm90.launch_attention(q, sources, cos_sin, layer, batch)
        return sm90_out

    out = _launch_portable_attention(q, sources, cos_sin, layer)
    return quantize_activations(out, layer.output_fp8_group_size) if layer.output_fp8_group_size else out
