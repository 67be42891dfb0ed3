"""Triton device functions that find the keys of one token, for both the portable kernel and Hopper's.

A token's keys are processed in blocks of BLOCK_N: first the blocks of its sliding window, oldest key first, and then
the blocks of its compressed entries. The last block of each kind may be partly filled. Its unused rows read a valid
record again and are masked in the softmax, because unwritten cache bytes may decode to NaN.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from rorqual.batch.batch import Batch
from rorqual.ops.common.launch import cached_constexpr
from rorqual.ops.kv_records.kernels import RegionView, build_region_view, locate_records
from rorqual.ops.sparse_attention.reference import SparseAttentionParams

# Logits are multiplied by this, so that the softmax can use exp2.
LOG2_E = tl.constexpr(1.4426950408889634)
# The running maximum starts at a finite value, so that a token without keys gives no NaN.
INITIAL_MAX_LOGIT = tl.constexpr(-1e30)


class TokenArrays(NamedTuple):
    """Pointers to the fields of `Batch` that determine a token's keys. All are [num_tokens] int32."""

    unsharded_indices_ptr: tl.tensor
    seq_indices_ptr: tl.tensor
    positions_ptr: tl.tensor
    tokens_before_ptr: tl.tensor
    tokens_after_ptr: tl.tensor
    window_start_ptr: tl.tensor


class KeySources(NamedTuple):
    """Everything that a kernel needs to find the keys of any token, bundled as one kernel argument."""

    new_records_ptr: tl.tensor  # [num_unsharded_tokens, new_records_stride] uint8
    new_records_stride: int
    topk_indices_ptr: tl.tensor  # [num_tokens, top_k] int32. It is a placeholder if `top_k` is 0.
    window_region: RegionView
    entry_region: RegionView  # It is a placeholder if `compress_ratio` is 0.
    tokens: TokenArrays
    is_causal: tl.constexpr
    sliding_window: tl.constexpr
    compress_ratio: tl.constexpr
    top_k: tl.constexpr  # If it is 0, a token attends to every entry that it can see.


class KeySpan(NamedTuple):
    """One token's keys. Every field is an integer scalar."""

    token: tl.tensor
    seq_idx: tl.tensor
    newest_position: tl.tensor  # The position of the newest key. In causal attention it is the token's own.
    newest_record_idx: tl.tensor  # The newest key's row in the new records.
    num_older_in_chunk: tl.tensor  # This many keys before the newest are also new records. The others are in the ring.
    num_window_keys: tl.tensor
    num_entries: tl.tensor
    num_window_blocks: tl.tensor
    num_blocks: tl.tensor


def build_key_sources(
    new_records: Tensor, topk_indices: Tensor | None, layer: SparseAttentionParams, batch: Batch
) -> KeySources:
    """Bundles the arguments of `sparse_attention` that determine the keys."""
    return KeySources(
        new_records_ptr=new_records,
        new_records_stride=new_records.stride(0),
        topk_indices_ptr=batch.seq_indices if topk_indices is None else topk_indices,
        window_region=build_region_view(layer.window_region, batch),
        entry_region=build_region_view(layer.entry_region or layer.window_region, batch),
        tokens=TokenArrays(
            unsharded_indices_ptr=batch.unsharded_indices,
            seq_indices_ptr=batch.seq_indices,
            positions_ptr=batch.positions,
            tokens_before_ptr=batch.tokens_before,
            tokens_after_ptr=batch.tokens_after,
            window_start_ptr=batch.window_start,
        ),
        is_causal=cached_constexpr(layer.is_causal),
        sliding_window=cached_constexpr(layer.sliding_window),
        compress_ratio=cached_constexpr(layer.compress_ratio),
        top_k=cached_constexpr(0 if topk_indices is None else topk_indices.shape[1]),
    )


@triton.jit
def count_keys(
    tokens: TokenArrays,
    token: tl.tensor,
    is_causal: int,
    sliding_window: int,
    compress_ratio: int,
    top_k: int,
    BLOCK_N: tl.constexpr,
) -> KeySpan:
    """Counts a token's keys and their blocks. A padding token has no keys.

    The four settings are those of `KeySources`, and may be constexprs or runtime values.
    """
    newest_position = tl.load(tokens.positions_ptr + token)
    seq_idx = tl.load(tokens.seq_indices_ptr + token)
    newest_record_idx = tl.load(tokens.unsharded_indices_ptr + token)
    num_older_in_chunk = tl.load(tokens.tokens_before_ptr + token)
    window_start = tl.load(tokens.window_start_ptr + token)
    if is_causal == 0:
        # The token attends to the keys of its chunk's last token.
        num_later_tokens = tl.where(newest_position >= 0, tl.load(tokens.tokens_after_ptr + token), 0)
        newest_record_idx += num_later_tokens
        newest_position += num_later_tokens
        num_older_in_chunk += num_later_tokens

    num_window_keys = tl.minimum(tl.maximum(newest_position + 1 - window_start, 0), sliding_window)
    # The zero is a tensor, like the span's other fields.
    num_entries = (newest_position + 1) // compress_ratio if compress_ratio > 0 else newest_position * 0
    if top_k > 0:
        num_entries = tl.minimum(num_entries, top_k)

    num_window_blocks = (num_window_keys + BLOCK_N - 1) // BLOCK_N
    return KeySpan(
        token=token,
        seq_idx=seq_idx,
        newest_position=newest_position,
        newest_record_idx=newest_record_idx,
        num_older_in_chunk=num_older_in_chunk,
        num_window_keys=num_window_keys,
        num_entries=num_entries,
        num_window_blocks=num_window_blocks,
        num_blocks=num_window_blocks + (num_entries + BLOCK_N - 1) // BLOCK_N,
    )


@triton.jit
def find_key_span(sources: KeySources, token: tl.tensor, BLOCK_N: tl.constexpr) -> KeySpan:
    """Calls `count_keys` with the layer's settings."""
    span: KeySpan = count_keys(
        sources.tokens, token, sources.is_causal, sources.sliding_window, sources.compress_ratio, sources.top_k, BLOCK_N
    )
    return span


@triton.jit
def count_valid_keys(span: KeySpan, block: tl.tensor, BLOCK_N: tl.constexpr) -> tl.tensor:
    """Returns the number of valid keys in a block. For a full block, the result may be greater than BLOCK_N."""
    is_window_block = block < span.num_window_blocks
    keys_end = tl.where(is_window_block, span.num_window_keys, span.num_entries + span.num_window_blocks * BLOCK_N)
    return keys_end - block * BLOCK_N


@triton.jit
def locate_window_keys(sources: KeySources, span: KeySpan, key_indices: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Returns uint8 pointers to the data and the scales of window keys, which are in the ring or in the new records.

    `key_indices` is [BLOCK_N] int32, and counts from the window's oldest key. An index past the end gives the newest.
    """
    distances = tl.maximum(span.num_window_keys - 1 - key_indices, 0)  # How far each key is before the newest.
    in_ring = distances > span.num_older_in_chunk
    ring_data_ptrs, ring_scales_ptrs = locate_records(
        sources.window_region, span.seq_idx, span.newest_position - distances, mask=in_ring
    )
    new_record_indices = (span.newest_record_idx - distances).to(tl.int64)
    new_record_ptrs = sources.new_records_ptr + new_record_indices * sources.new_records_stride

    data_ptrs = tl.where(in_ring, ring_data_ptrs, new_record_ptrs)
    scales_ptrs = tl.where(in_ring, ring_scales_ptrs, new_record_ptrs + sources.window_region.data_bytes)
    return data_ptrs, scales_ptrs


@triton.jit
def load_entry_indices(sources: KeySources, span: KeySpan, key_indices: tl.tensor) -> tl.tensor:
    """Returns the indices in the sequence, [BLOCK_N] int32, of the compressed entries that a token attends to.

    `key_indices` is [BLOCK_N] int32, and counts from the token's first entry. Indices beyond its entries give the last
    one. If the token has no entries, the result is negative.
    """
    entry_indices = tl.minimum(key_indices, span.num_entries - 1)
    if sources.top_k:
        topk_ptrs = sources.topk_indices_ptr + span.token.to(tl.int64) * sources.top_k + entry_indices
        entry_indices = tl.load(topk_ptrs, mask=entry_indices >= 0, other=-1)
    return entry_indices


@triton.jit
def locate_entries(sources: KeySources, span: KeySpan, key_indices: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Returns uint8 pointers to the data and the scales of the entries that `load_entry_indices` finds.

    If the token has no entries, they point to a record that can be loaded, but holds arbitrary bytes.
    """
    entry_indices = load_entry_indices(sources, span, key_indices)
    data_ptrs, scales_ptrs = locate_records(sources.entry_region, span.seq_idx, entry_indices, mask=entry_indices >= 0)
    return data_ptrs, scales_ptrs
