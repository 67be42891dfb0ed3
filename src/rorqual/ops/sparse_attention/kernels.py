"""The launcher of sparse attention, and its portable Triton kernels. `reference` documents the launcher's arguments.

The kernel is FlashAttention with heads in place of query tokens: all heads of a token share its keys, so they form the
rows of one matmul. As in FlashDecoding, a small batch splits each token's keys among several programs, and a second
kernel merges their partial results.

A head's channels are kept in two tensors, since they are stored and rotated differently. The last `rope_dim` channels
have RoPE, and the first `nope_dim` channels do not.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from rorqual.batch.batch import Batch
from rorqual.device.target import current_target
from rorqual.ops.common.arithmetic import apply_rope, dot, load_and_apply_rope, load_cos_sin, round_to_dtype
from rorqual.ops.common.launch import SPLIT_SMS, import_sm90_kernels, launch, next_power_of_2, pdl_wait
from rorqual.ops.kv_records.kernels import load_channels, locate_records
from rorqual.ops.sparse_attention.key_spans import (
    INITIAL_MAX_LOGIT,
    LOG2_E,
    KeySources,
    build_key_sources,
    count_valid_keys,
    find_key_span,
    load_entry_indices,
    locate_window_keys,
)
from rorqual.ops.sparse_attention.reference import SparseAttentionParams
from rorqual.sizes import cdiv

_MAX_SPLITS = 16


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
    k_nope = load_channels(data_ptrs, scales_ptrs, 0, NOPE_DIM, BLOCK_NOPE, FORMAT, dtype)
    k_rope = load_channels(data_ptrs, scales_ptrs, NOPE_DIM, ROPE_DIM, ROPE_DIM, FORMAT, dtype)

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
def _sparse_attention_kernel(
    q_ptr: tl.tensor,  # [num_tokens, NUM_HEADS, HEAD_DIM] in the model's dtype
    q_stride: int,
    sources: KeySources,
    cos_sin_ptr: tl.tensor,  # [num_tokens, ROPE_DIM // 2, 2] float32
    sinks_ptr: tl.tensor,  # [NUM_HEADS] float32
    q_norm_eps: float | None,
    out_ptr: tl.tensor,  # [num_tokens, NUM_HEADS, num_splits, HEAD_DIM] float32, or the model's dtype with one split
    split_stats_ptr: tl.tensor | None,  # [num_tokens, NUM_HEADS, num_splits, 2] float32, or None with one split
    NUM_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    ROPE_DIM: tl.constexpr,
    BLOCK_NOPE: tl.constexpr,
    BLOCK_H: tl.constexpr,
    BLOCK_N: tl.constexpr,
) -> None:
    """Each program computes BLOCK_H heads of one token against one split of its keys.

    The grid is (num_tokens * number of head blocks, num_splits). With one split, a program stores the final result.
    With more, it stores unnormalized sums, along with its maximum logit and its sum of exponentials.
    """
    pdl_wait()
    dtype: tl.constexpr = q_ptr.dtype.element_ty
    NOPE_DIM: tl.constexpr = HEAD_DIM - ROPE_DIM
    NUM_HEAD_BLOCKS: tl.constexpr = (NUM_HEADS + BLOCK_H - 1) // BLOCK_H
    token = (tl.program_id(0) // NUM_HEAD_BLOCKS).to(tl.int64)
    heads = tl.program_id(0) % NUM_HEAD_BLOCKS * BLOCK_H + tl.arange(0, BLOCK_H)[:, None]
    nope_channels = tl.arange(0, BLOCK_NOPE)[None, :]
    rope_channels = NOPE_DIM + tl.arange(0, ROPE_DIM)[None, :]
    split = tl.program_id(1)
    num_splits = tl.num_programs(1)
    span = find_key_span(sources, token, split, num_splits, BLOCK_N)
    key_offsets = tl.arange(0, BLOCK_N)
    cos_sin_ptr += token * ROPE_DIM

    head_ptrs = q_ptr + (token * q_stride + heads * HEAD_DIM)
    q_nope_ptrs = head_ptrs + nope_channels
    head_mask = heads < NUM_HEADS
    nope_mask = head_mask & (nope_channels < NOPE_DIM)
    q_nope = tl.load(q_nope_ptrs, mask=nope_mask, other=0.0)
    q_rope = tl.load(head_ptrs + rope_channels, mask=head_mask, other=0.0).to(tl.float32)

    # The queries' norm has no weight, so it can scale the logits instead of the queries.
    logit_scale = tl.full((BLOCK_H, 1), HEAD_DIM**-0.5 * LOG2_E, tl.float32)
    if q_norm_eps is not None:
        q_nope_fp32 = q_nope.to(tl.float32)
        sum_of_squares = tl.sum(q_nope_fp32 * q_nope_fp32, 1) + tl.sum(q_rope * q_rope, 1)
        logit_scale *= tl.rsqrt(sum_of_squares / HEAD_DIM + q_norm_eps)[:, None]
    q = _Queries(q_nope, load_and_apply_rope(q_rope, cos_sin_ptr, ROPE_DIM).to(dtype), logit_scale)

    state = _SoftmaxState(
        max_logit=tl.full((BLOCK_H,), INITIAL_MAX_LOGIT, tl.float32),
        exp_sum=tl.zeros((BLOCK_H,), tl.float32),
        acc_nope=tl.zeros((BLOCK_H, BLOCK_NOPE), tl.float32),
        acc_rope=tl.zeros((BLOCK_H, ROPE_DIM), tl.float32),
    )
    for block in range(span.first_block, tl.minimum(span.end_block, span.num_window_blocks)):
        data_ptrs, scales_ptrs = locate_window_keys(sources, span, block * BLOCK_N + key_offsets)
        key_mask = key_offsets < count_valid_keys(span, block, BLOCK_N)
        state = _attend_to_block(state, q, data_ptrs, scales_ptrs, key_mask, NOPE_DIM, sources.window_region.format)
    if sources.compress_ratio:
        for block in range(tl.maximum(span.first_block, span.num_window_blocks), span.end_block):
            entry_indices = load_entry_indices(sources, span, (block - span.num_window_blocks) * BLOCK_N + key_offsets)
            data_ptrs, scales_ptrs = locate_records(
                sources.entry_region, span.seq_idx, entry_indices, mask=entry_indices >= 0
            )
            key_mask = key_offsets < count_valid_keys(span, block, BLOCK_N)
            state = _attend_to_block(state, q, data_ptrs, scales_ptrs, key_mask, NOPE_DIM, sources.entry_region.format)

    out_nope = state.acc_nope
    out_rope = state.acc_rope
    out_rows = (token * NUM_HEADS + heads) * num_splits + split
    if split_stats_ptr is None:
        sinks = tl.load(sinks_ptr + heads, mask=head_mask, other=0.0) * LOG2_E
        normalizer = 1 / (state.exp_sum[:, None] + tl.exp2(sinks - state.max_logit[:, None]))
        out_nope *= normalizer
        out_rope = round_to_dtype(out_rope * normalizer, dtype)
        out_rope = load_and_apply_rope(out_rope, cos_sin_ptr, ROPE_DIM, sign=-1)  # This is the inverse rotation.
    else:
        tl.store(split_stats_ptr + 2 * out_rows, state.max_logit[:, None], mask=head_mask)
        tl.store(split_stats_ptr + 2 * out_rows + 1, state.exp_sum[:, None], mask=head_mask)
    tl.store(out_ptr + out_rows * HEAD_DIM + nope_channels, out_nope, mask=nope_mask)
    tl.store(out_ptr + out_rows * HEAD_DIM + rope_channels, out_rope, mask=head_mask)


@triton.jit(do_not_specialize=["num_splits"])
def _merge_splits_kernel(
    split_out_ptr: tl.tensor,  # [num_tokens, NUM_HEADS, num_splits, HEAD_DIM] float32
    split_stats_ptr: tl.tensor,  # [num_tokens, NUM_HEADS, num_splits, 2] float32
    num_splits: int,
    cos_sin_ptr: tl.tensor,  # [num_tokens, ROPE_DIM // 2, 2] float32
    sinks_ptr: tl.tensor,  # [NUM_HEADS] float32
    out_ptr: tl.tensor,  # [num_tokens, NUM_HEADS, HEAD_DIM] in the model's dtype
    NUM_HEADS: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    ROPE_DIM: tl.constexpr,
    BLOCK_SPLITS: tl.constexpr,
) -> None:
    """Each program merges the splits of one head of one token, adds the sink, and applies inverse RoPE.

    The grid is (num_tokens * NUM_HEADS,).
    """
    pdl_wait()
    out_row = tl.program_id(0)
    splits = tl.arange(0, BLOCK_SPLITS)[:, None]
    channels = tl.arange(0, HEAD_DIM)[None, :]
    split_rows = out_row * num_splits + splits

    # All loads are issued first. The next kernel is already loading its weights, so each wait for memory is long.
    stats_ptrs = split_stats_ptr + 2 * split_rows
    split_mask = splits < num_splits
    max_logits = tl.load(stats_ptrs, mask=split_mask, other=INITIAL_MAX_LOGIT)
    exp_sums = tl.load(stats_ptrs + 1, mask=split_mask, other=0.0)
    split_out = tl.load(split_out_ptr + split_rows * HEAD_DIM + channels, mask=split_mask, other=0.0)
    sink = tl.load(sinks_ptr + out_row % NUM_HEADS)
    cos_sin = load_cos_sin(cos_sin_ptr + out_row // NUM_HEADS * ROPE_DIM, HEAD_DIM, ROPE_DIM)

    max_logit = tl.max(max_logits)
    rescale = tl.exp2(max_logits - max_logit)
    denominator = tl.sum(exp_sums * rescale) + tl.exp2(sink * LOG2_E - max_logit)
    out = tl.sum(split_out * rescale, 0, keep_dims=True) / denominator
    out = round_to_dtype(out, out_ptr.dtype.element_ty)
    out = apply_rope(out, cos_sin, sign=-1)  # This is the inverse rotation.
    tl.store(out_ptr + out_row * HEAD_DIM + channels, out)


class AttentionTiles(NamedTuple):
    """The block sizes and the number of splits of one attention launch."""

    block_h: int  # The number of heads per program.
    block_n: int  # The number of keys per iteration.
    num_splits: int  # The number of programs among which a token's keys are divided.


def choose_attention_tiles(num_tokens: int, num_heads: int, float_bytes: int, use_sm90: bool) -> AttentionTiles:
    """Chooses the block sizes, and enough splits for a small batch to fill the GPU."""
    padded_tokens = next_power_of_2(num_tokens)
    if float_bytes == 4:
        # Float32 gets small blocks, and up to four splits while the grid has at most 64 programs per block of heads.
        num_splits = next_power_of_2(max(64 // padded_tokens, 1), maximum=4)
        return AttentionTiles(block_h=16, block_n=16, num_splits=num_splits)

    # The portable kernel's blocks fit in the 99 KiB of shared memory that the smallest supported GPUs have.
    block_h = 64 if use_sm90 else 16
    block_n = 64 if use_sm90 else 32
    programs_per_split = padded_tokens * cdiv(num_heads, block_h)
    num_splits = min(max(SPLIT_SMS // programs_per_split, 1), _MAX_SPLITS)
    return AttentionTiles(block_h, block_n, num_splits)


def sparse_attention(
    q: Tensor,
    new_records: Tensor,
    topk_indices: Tensor | None,
    cos_sin: Tensor,
    layer: SparseAttentionParams,
    batch: Batch,
) -> Tensor:
    num_tokens, num_heads, head_dim = q.shape
    rope_dim = 2 * cos_sin.shape[1]
    # Hopper's kernel is written for the sizes and the quantized cache of the released models.
    has_released_sizes = head_dim == 512 and rope_dim == 64 and q.dtype == torch.bfloat16
    use_sm90 = current_target().is_hopper and has_released_sizes and layer.window_region.scale_bytes > 0
    block_h, block_n, num_splits = choose_attention_tiles(num_tokens, num_heads, q.itemsize, use_sm90)

    out = q.new_empty(q.shape)
    sources = build_key_sources(new_records, topk_indices, layer, batch)
    split_out = out
    split_stats = None
    if num_splits > 1:
        split_out = out.new_empty(num_tokens, num_heads, num_splits, head_dim, dtype=torch.float32)
        split_stats = out.new_empty(num_tokens, num_heads, num_splits, 2, dtype=torch.float32)

    if use_sm90:
        sm90 = import_sm90_kernels("sparse_attention")
        sm90.launch_attention(q, sources, cos_sin, layer, batch, split_out, split_stats)
    else:
        launch(
            _sparse_attention_kernel,
            (num_tokens * cdiv(num_heads, block_h), num_splits),
            q,
            q.stride(0),
            sources,
            cos_sin,
            layer.sinks,
            layer.q_norm_eps,
            split_out,
            split_stats,
            NUM_HEADS=num_heads,
            HEAD_DIM=head_dim,
            ROPE_DIM=rope_dim,
            BLOCK_NOPE=next_power_of_2(head_dim - rope_dim, minimum=16),
            BLOCK_H=block_h,
            BLOCK_N=block_n,
            num_warps=8,
            num_stages=1,
        )

    if num_splits > 1:
        launch(
            _merge_splits_kernel,
            (num_tokens * num_heads,),
            split_out,
            split_stats,
            num_splits,
            cos_sin,
            layer.sinks,
            out,
            NUM_HEADS=num_heads,
            HEAD_DIM=head_dim,
            ROPE_DIM=rope_dim,
            BLOCK_SPLITS=_MAX_SPLITS,
        )
    return out
