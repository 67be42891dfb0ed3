"""Triton kernels for the compressor. `reference` explains the computation and documents the arguments of `compress`.

In a decode, one launch pools, caches the entries of both compressors and saves the compressor state. Only long groups
are pooled by a kernel of their own, and only long chunks save the state with another.

The layer's shape alone chooses the code that computes an entry, so its bytes do not depend on the batch.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from rorqual.batch.batch import Batch
from rorqual.ops.common.arithmetic import apply_rope, hadamard_signs, load_cos_sin, round_to_dtype
from rorqual.ops.common.launch import cached_constexpr, launch, next_power_of_2, pdl_wait
from rorqual.ops.compressor.reference import CompressorParams, PoolingParams
from rorqual.ops.kv_records.kernels import (
    RegionView,
    as_pointer,
    build_region_view,
    locate_records,
    store_record,
    write_ring,
)
from rorqual.sizes import cdiv

# A program pools at most this many values of one entry, which is its pooled tokens times its channels.
_MAX_POOL_BLOCK_ELEMENTS = 4096
# With more tokens than this, each program of `_gated_pool_kernel` takes several tokens, up to the limit below.
_POOL_TARGET_PROGRAMS = 256
_MAX_TOKENS_PER_POOL_PROGRAM = 16
_TRITON_DTYPES = {torch.float32: tl.float32, torch.float16: tl.float16, torch.bfloat16: tl.bfloat16}


class _Sources(NamedTuple):
    """The projections that a layer's compressors pool. An entry's sources are the tokens that it pools."""

    projected_ptr: tl.tensor  # [num_tokens, projected_stride] float32
    projected_stride: int
    compressor_state: RegionView
    tokens_before_ptr: tl.tensor  # [num_tokens] int32
    NUM_SOURCES: tl.constexpr


class _Compressor(NamedTuple):
    """A `CompressorParams` as a kernel argument."""

    entry_region: RegionView
    norm_weight_ptr: tl.tensor  # [HEAD_DIM] float32
    norm_eps: float
    # The next tensor is [COMPRESS_RATIO, num_halves, HEAD_DIM] float32 if the kernel pools. Otherwise it holds the
    # pooled vectors, as [num_tokens, pooled_stride].
    bias_or_pooled_ptr: tl.tensor
    pooled_stride: int
    FIRST_COLUMN: tl.constexpr
    HEAD_DIM: tl.constexpr
    USE_HADAMARD: tl.constexpr


@triton.jit
def _completes_group(position: tl.tensor, COMPRESS_RATIO: tl.constexpr) -> tl.tensor:
    return (position >= 0) & (position % COMPRESS_RATIO == COMPRESS_RATIO - 1)


@triton.jit
def _locate_sources(
    sources: _Sources, token: tl.tensor, position: tl.tensor, seq_idx: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Returns float32 pointers to the projections that the entry which ends at a token pools, and which of them exist.

    Both are [NUM_SOURCES], oldest first. Sources in this chunk come from `projected`, and earlier ones from the state.
    """
    distances = sources.NUM_SOURCES - 1 - tl.arange(0, sources.NUM_SOURCES)
    exists = distances <= position
    in_state = distances > tl.load(sources.tokens_before_ptr + token)
    record_ptrs, _ = locate_records(sources.compressor_state, seq_idx, position - distances, mask=exists & in_state)
    chunk_ptrs = sources.projected_ptr + (token - distances).to(tl.int64) * sources.projected_stride
    return tl.where(in_state, as_pointer(record_ptrs, tl.float32), chunk_ptrs), exists


@triton.jit
def _pool(
    source_ptrs: tl.tensor,
    exists: tl.tensor,
    position_bias_ptr: tl.tensor,
    channels: tl.tensor,
    COMPRESS_RATIO: tl.constexpr,
    HEAD_DIM: tl.constexpr,
) -> tl.tensor:
    """Pools some channels of one entry. `source_ptrs` point at the compressor's first value in each projection."""
    NUM_HALVES: tl.constexpr = exists.shape[0] // COMPRESS_RATIO
    source_indices = tl.arange(0, exists.shape[0])

    # The values and the gates are [NUM_SOURCES, num_channels]. Each source contributes one half of its projection.
    half_indices = source_indices // COMPRESS_RATIO
    value_ptrs = (source_ptrs + half_indices * HEAD_DIM)[:, None] + channels[None, :]
    values = tl.load(value_ptrs, mask=exists[:, None], other=0.0)
    gates = tl.load(value_ptrs + NUM_HALVES * HEAD_DIM, mask=exists[:, None], other=-float("inf"))
    bias_rows = source_indices % COMPRESS_RATIO * NUM_HALVES + half_indices
    gates += tl.load(position_bias_ptr + (bias_rows * HEAD_DIM)[:, None] + channels[None, :])

    weights = tl.exp(gates - tl.max(gates, 0, keep_dims=True))
    return tl.sum(weights * values, 0) / tl.sum(weights, 0)


@triton.jit(do_not_specialize=["num_tokens", "tokens_per_program"])
def _gated_pool_kernel(
    sources: _Sources,
    position_bias_ptr: tl.tensor,  # [COMPRESS_RATIO, num_halves, HEAD_DIM] float32
    seq_indices_ptr: tl.tensor,  # [num_tokens] int32
    positions_ptr: tl.tensor,  # [num_tokens] int32
    out_ptr: tl.tensor,  # [num_tokens, HEAD_DIM] float32
    num_tokens: int,
    tokens_per_program: int,
    FIRST_COLUMN: tl.constexpr,
    COMPRESS_RATIO: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """Each program pools BLOCK_D channels of every group of COMPRESS_RATIO tokens that ends among its tokens.

    Most tokens complete no group and their rows are left unwritten, so a program takes several consecutive tokens. The
    grid is (cdiv(num_tokens, tokens_per_program), HEAD_DIM // BLOCK_D).
    """
    channels = tl.program_id(1) * BLOCK_D + tl.arange(0, BLOCK_D)
    pdl_wait()

    first_token = tl.program_id(0) * tokens_per_program
    end_token = tl.minimum((tl.program_id(0) + 1) * tokens_per_program, num_tokens)
    for token in range(first_token, end_token):
        position = tl.load(positions_ptr + token)
        if _completes_group(position, COMPRESS_RATIO):
            source_ptrs, exists = _locate_sources(sources, token, position, tl.load(seq_indices_ptr + token))
            pooled = _pool(source_ptrs + FIRST_COLUMN, exists, position_bias_ptr, channels, COMPRESS_RATIO, HEAD_DIM)
            tl.store(out_ptr + tl.cast(token, tl.int64) * HEAD_DIM + channels, pooled)


def _gated_pool(sources: _Sources, pooling: PoolingParams, batch: Batch) -> Tensor:
    """Returns [num_tokens, head_dim] float32, in which only the rows of tokens that complete a group are written."""
    num_tokens = len(batch.positions)
    compress_ratio, num_halves, head_dim = pooling.position_bias.shape
    block_d = min(head_dim, _MAX_POOL_BLOCK_ELEMENTS // (num_halves * compress_ratio))
    tokens_per_program = min(cdiv(num_tokens, _POOL_TARGET_PROGRAMS), compress_ratio, _MAX_TOKENS_PER_POOL_PROGRAM)

    pooled = pooling.position_bias.new_empty(num_tokens, head_dim)
    launch(
        _gated_pool_kernel,
        (cdiv(num_tokens, tokens_per_program), head_dim // block_d),
        sources,
        pooling.position_bias,
        batch.seq_indices,
        batch.positions,
        pooled,
        num_tokens,
        tokens_per_program,
        FIRST_COLUMN=pooling.first_column,
        COMPRESS_RATIO=compress_ratio,
        HEAD_DIM=head_dim,
        BLOCK_D=block_d,
    )
    return pooled


@triton.jit
def _hadamard_transform(x: tl.tensor) -> tl.tensor:
    """Applies the Hadamard transform to one vector, [head_dim] float32, without the factor of `head_dim ** -0.5`.

    With the vector viewed as a matrix of 8 columns, this is a small transform of each row and then of each column.
    """
    NUM_ROWS: tl.constexpr = x.shape[0] // 8
    after_rows = tl.sum(tl.reshape(x, (NUM_ROWS, 1, 8)) * hadamard_signs(8)[None, :, :], 2)
    after_columns = tl.sum(hadamard_signs(NUM_ROWS)[:, :, None] * after_rows[None, :, :], 1)
    return tl.reshape(after_columns, x.shape)


@triton.jit
def _write_entry(
    compressor: _Compressor,
    located_sources: tl.tuple | None,
    token: tl.tensor,
    position: tl.tensor,
    seq_idx: tl.tensor,
    cos_sin_ptr: tl.tensor,
    out_ptr: tl.tensor | None,
    COMPRESS_RATIO: tl.constexpr,
    ROPE_DIM: tl.constexpr,
    DTYPE: tl.constexpr,
) -> None:
    """Pools the group that a token completes unless that is done, normalizes it, applies RoPE and caches the entry."""
    HEAD_DIM: tl.constexpr = compressor.HEAD_DIM
    channels = tl.arange(0, HEAD_DIM)
    # These loads come first, so that they overlap those of the sources.
    data_ptr, scales_ptr = locate_records(compressor.entry_region, seq_idx, position // COMPRESS_RATIO, mask=True)
    norm_weight = tl.load(compressor.norm_weight_ptr + channels)
    cos_sin = load_cos_sin(cos_sin_ptr + token * ROPE_DIM, HEAD_DIM, ROPE_DIM)

    if located_sources is None:
        pooled = tl.load(compressor.bias_or_pooled_ptr + token * compressor.pooled_stride + channels)
    else:
        source_ptrs, exists = located_sources
        source_ptrs += compressor.FIRST_COLUMN
        pooled = _pool(source_ptrs, exists, compressor.bias_or_pooled_ptr, channels, COMPRESS_RATIO, HEAD_DIM)
    pooled = round_to_dtype(pooled, DTYPE)
    inverse_rms = tl.rsqrt(tl.sum(pooled * pooled) / HEAD_DIM + compressor.norm_eps)
    entry = round_to_dtype(pooled * inverse_rms * norm_weight, DTYPE)
    if out_ptr is not None:
        tl.store(out_ptr + token * HEAD_DIM + channels, entry)

    entry = tl.reshape(round_to_dtype(apply_rope(entry[None, :], cos_sin), DTYPE), (HEAD_DIM,))
    if compressor.USE_HADAMARD:
        entry = round_to_dtype(_hadamard_transform(entry) * HEAD_DIM**-0.5, DTYPE)
    store_record(entry, data_ptr, scales_ptr, ROPE_DIM, compressor.entry_region.format, DTYPE)


@triton.jit
def _compress_kernel(
    compressors: tl.tuple,
    sources: _Sources | None,
    cos_sin_ptr: tl.tensor,  # [num_tokens, ROPE_DIM // 2, 2] float32
    seq_indices_ptr: tl.tensor,  # [num_tokens] int32
    positions_ptr: tl.tensor,  # [num_tokens] int32
    tokens_after_ptr: tl.tensor,  # [num_tokens] int32
    out_ptr: tl.tensor | None,  # [num_tokens, head_dim] in DTYPE
    COMPRESS_RATIO: tl.constexpr,
    ROPE_DIM: tl.constexpr,
    DTYPE: tl.constexpr,
    POOLS: tl.constexpr,
    BLOCK_STATE: tl.constexpr,
) -> None:
    """Each program runs one compressor for one token, or saves the token's projection in the compressor state.

    The grid is (num_tokens, len(compressors)), with one more column if the state is to be saved.
    """
    token = tl.program_id(0).to(tl.int64)
    position = tl.load(positions_ptr + token)
    seq_idx = tl.load(seq_indices_ptr + token)
    located_sources = None
    if POOLS:
        located_sources = _locate_sources(sources, token, position, seq_idx)
    if sources is not None:
        is_saved = (position >= 0) & (tl.load(tokens_after_ptr + token) < sources.compressor_state.ring_len)
        state_ptr, _ = locate_records(sources.compressor_state, seq_idx, position, mask=is_saved)
    pdl_wait()

    for i in tl.static_range(len(compressors)):
        if tl.program_id(1) == i:
            if _completes_group(position, COMPRESS_RATIO):
                _write_entry(
                    compressors[i],
                    located_sources,
                    token,
                    position,
                    seq_idx,
                    cos_sin_ptr,
                    out_ptr if i == 0 else None,
                    COMPRESS_RATIO,
                    ROPE_DIM,
                    DTYPE,
                )
            elif out_ptr is not None and i == 0:
                tl.store(out_ptr + token * compressors[0].HEAD_DIM + tl.arange(0, compressors[0].HEAD_DIM), 0.0)

    if sources is not None:  # noqa: SIM102 (The first condition is resolved at compile time.)
        if (tl.program_id(1) == len(compressors)) & is_saved:
            columns = tl.arange(0, BLOCK_STATE)
            in_record = columns < sources.compressor_state.data_bytes // 4
            projection = tl.load(sources.projected_ptr + token * sources.projected_stride + columns, mask=in_record)
            tl.store(as_pointer(state_ptr, tl.float32) + columns, projection, mask=in_record)


def _build_compressor_arg(compressor: CompressorParams, bias_or_pooled: Tensor, batch: Batch) -> _Compressor:
    return _Compressor(
        entry_region=build_region_view(compressor.entry_region, batch),
        norm_weight_ptr=compressor.norm.weight,
        norm_eps=compressor.norm.eps,
        bias_or_pooled_ptr=bias_or_pooled,
        pooled_stride=bias_or_pooled.stride(0),
        FIRST_COLUMN=cached_constexpr(compressor.pooling.first_column if compressor.pooling else 0),
        HEAD_DIM=cached_constexpr(compressor.norm.weight.shape[0]),
        USE_HADAMARD=cached_constexpr(compressor.use_hadamard),
    )


def compress(
    projected: Tensor, compressors: Sequence[CompressorParams], cos_sin: Tensor, batch: Batch, out: Tensor | None = None
) -> None:
    first = compressors[0]
    poolings = [compressor.pooling for compressor in compressors if compressor.pooling is not None]
    sources = None
    inputs = [projected] * len(compressors)
    pools = saves_state = False
    if poolings:
        state = poolings[0].compressor_state
        compress_ratio, num_halves, _ = poolings[0].position_bias.shape
        num_sources = num_halves * compress_ratio
        sources = _Sources(
            projected_ptr=projected,
            projected_stride=projected.stride(0),
            compressor_state=build_region_view(state, batch),
            tokens_before_ptr=batch.tokens_before,
            NUM_SOURCES=cached_constexpr(num_sources),
        )
        pools = all(pooling.position_bias.numel() <= _MAX_POOL_BLOCK_ELEMENTS for pooling in poolings)
        inputs = [pooling.position_bias if pools else _gated_pool(sources, pooling, batch) for pooling in poolings]
        # While other programs pool, a chunk may be saved only if it overwrites none of its first token's sources.
        saves_state = not pools or batch.descriptor.max_query_len + num_sources - 1 <= state.ring_len

    launch(
        _compress_kernel,
        (projected.shape[0], len(compressors) + saves_state),
        tuple(_build_compressor_arg(*pair, batch) for pair in zip(compressors, inputs, strict=True)),
        sources,
        cos_sin,
        batch.seq_indices,
        batch.positions,
        batch.tokens_after,
        out,
        COMPRESS_RATIO=first.compress_ratio,
        ROPE_DIM=2 * cos_sin.shape[1],
        DTYPE=_TRITON_DTYPES[first.dtype],
        POOLS=pools,
        BLOCK_STATE=next_power_of_2(state.data_bytes // 4) if poolings else 0,
        num_warps=4 if pools else 1,
    )
    if poolings and not saves_state:
        write_ring(projected.view(torch.uint8), state, batch)
