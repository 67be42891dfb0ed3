"""Triton kernels for the compressor. `reference` explains the computation and documents the arguments of `compress`."""

import triton
import triton.language as tl
from torch import Tensor

from rorqual.batch.batch import Batch
from rorqual.ops.common.arithmetic import hadamard_signs, round_to_dtype
from rorqual.ops.common.launch import launch, pdl_wait
from rorqual.ops.compressor.reference import CompressorParams, PoolingParams
from rorqual.ops.kv_records.kernels import (
    RegionView,
    apply_rope_to_vector,
    as_pointer,
    build_region_view,
    locate_records,
    store_record,
)
from rorqual.ops.norm.kernels import apply_rms_norm
from rorqual.sizes import cdiv

# A pooling program loads at most this many values for one entry, which is its pooled tokens times its channels.
_MAX_POOL_BLOCK_ELEMENTS = 4096
# With more tokens than this, each pooling program takes several tokens, up to the limit below.
_POOL_TARGET_PROGRAMS = 256
_MAX_TOKENS_PER_POOL_PROGRAM = 16


@triton.jit(do_not_specialize=["num_tokens", "tokens_per_program"])
def _gated_pool_kernel(
    projected_ptr: tl.tensor,  # [num_tokens, projected_stride] float32
    projected_stride: int,
    compressor_state: RegionView,
    position_bias_ptr: tl.tensor,  # [COMPRESS_RATIO, NUM_HALVES, HEAD_DIM] float32
    seq_indices_ptr: tl.tensor,  # [num_tokens] int32
    positions_ptr: tl.tensor,  # [num_tokens] int32
    tokens_before_ptr: tl.tensor,  # [num_tokens] int32
    out_ptr: tl.tensor,  # [num_tokens, HEAD_DIM] float32
    num_tokens: int,
    tokens_per_program: int,
    FIRST_COLUMN: tl.constexpr,
    COMPRESS_RATIO: tl.constexpr,
    NUM_HALVES: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    BLOCK_D: tl.constexpr,
) -> None:
    """Each program pools BLOCK_D channels of every group of COMPRESS_RATIO tokens that ends among its tokens.

    Most tokens complete no group and their rows are left unwritten, so a program takes several consecutive tokens. The
    grid is (cdiv(num_tokens, tokens_per_program), HEAD_DIM // BLOCK_D).
    """
    # An entry's sources are the tokens that it pools, oldest first.
    NUM_SOURCES: tl.constexpr = NUM_HALVES * COMPRESS_RATIO
    source_indices = tl.arange(0, NUM_SOURCES)
    channels = tl.program_id(1) * BLOCK_D + tl.arange(0, BLOCK_D)[None, :]
    distances = NUM_SOURCES - 1 - source_indices  # How far each source is before the group's last token.
    pdl_wait()

    first_token = tl.program_id(0) * tokens_per_program
    end_token = tl.minimum((tl.program_id(0) + 1) * tokens_per_program, num_tokens)
    for token in range(first_token, end_token):
        position = tl.load(positions_ptr + token)
        if (position >= 0) & (position % COMPRESS_RATIO == COMPRESS_RATIO - 1):
            # Sources in this chunk come from the projections, and earlier ones from the compressor state.
            exists = distances <= position
            in_state = distances > tl.load(tokens_before_ptr + token)
            seq_idx = tl.load(seq_indices_ptr + token)
            source_positions = position - distances
            record_ptrs, _ = locate_records(compressor_state, seq_idx, source_positions, mask=exists & in_state)
            state_ptrs = as_pointer(record_ptrs, tl.float32)
            chunk_ptrs = projected_ptr + (token - distances).to(tl.int64) * projected_stride
            source_ptrs = tl.where(in_state, state_ptrs, chunk_ptrs)

            # The values and the gates are [NUM_SOURCES, BLOCK_D]. Each source contributes one half of its projection.
            half_indices = source_indices // COMPRESS_RATIO
            value_ptrs = (source_ptrs + FIRST_COLUMN + half_indices * HEAD_DIM)[:, None] + channels
            values = tl.load(value_ptrs, mask=exists[:, None], other=0.0)
            gates = tl.load(value_ptrs + NUM_HALVES * HEAD_DIM, mask=exists[:, None], other=-float("inf"))
            bias_rows = source_indices % COMPRESS_RATIO * NUM_HALVES + half_indices
            gates += tl.load(position_bias_ptr + (bias_rows * HEAD_DIM)[:, None] + channels)

            weights = tl.exp(gates - tl.max(gates, 0, keep_dims=True))
            pooled = tl.sum(weights * values, 0, keep_dims=True) / tl.sum(weights, 0, keep_dims=True)
            tl.store(out_ptr + tl.cast(token, tl.int64) * HEAD_DIM + channels, pooled)


def _gated_pool(projected: Tensor, pooling: PoolingParams, batch: Batch) -> Tensor:
    """Returns [num_tokens, head_dim] float32, in which only the rows of tokens that complete a group are written."""
    num_tokens = len(projected)
    compress_ratio, num_halves, head_dim = pooling.position_bias.shape
    block_d = min(head_dim, _MAX_POOL_BLOCK_ELEMENTS // (num_halves * compress_ratio))
    tokens_per_program = min(cdiv(num_tokens, _POOL_TARGET_PROGRAMS), compress_ratio, _MAX_TOKENS_PER_POOL_PROGRAM)

    pooled = projected.new_empty(num_tokens, head_dim)
    launch(
        _gated_pool_kernel,
        (cdiv(num_tokens, tokens_per_program), head_dim // block_d),
        projected,
        projected.stride(0),
        build_region_view(pooling.compressor_state, batch),
        pooling.position_bias,
        batch.seq_indices,
        batch.positions,
        batch.tokens_before,
        pooled,
        num_tokens,
        tokens_per_program,
        FIRST_COLUMN=pooling.first_column,
        COMPRESS_RATIO=compress_ratio,
        NUM_HALVES=num_halves,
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
def _compress_kernel(
    pooled_ptr: tl.tensor,  # [num_tokens, pooled_stride] float32
    pooled_stride: int,
    entry_region: RegionView,
    norm_weight_ptr: tl.tensor,  # [HEAD_DIM] float32
    norm_eps: float,
    cos_sin_ptr: tl.tensor,  # [num_tokens, ROPE_DIM // 2, 2] float32
    seq_indices_ptr: tl.tensor,  # [num_tokens] int32
    positions_ptr: tl.tensor,  # [num_tokens] int32
    out_ptr: tl.tensor,  # [num_tokens, HEAD_DIM] in the model's dtype
    COMPRESS_RATIO: tl.constexpr,
    HEAD_DIM: tl.constexpr,
    ROPE_DIM: tl.constexpr,
    USE_HADAMARD: tl.constexpr,
) -> None:
    """Each program normalizes one token's pooled vector, applies RoPE, and caches it as a compressed entry.

    The grid is (num_tokens,). The program of a token that completes no group only sets its row of the output to zero.
    """
    pdl_wait()
    dtype: tl.constexpr = out_ptr.dtype.element_ty
    token = tl.program_id(0).to(tl.int64)
    channels = tl.arange(0, HEAD_DIM)
    position = tl.load(positions_ptr + token)
    seq_idx = tl.load(seq_indices_ptr + token)
    if position < 0 or position % COMPRESS_RATIO != COMPRESS_RATIO - 1:
        tl.store(out_ptr + token * HEAD_DIM + channels, tl.zeros((HEAD_DIM,), tl.float32))
        return

    data_ptr, scales_ptr = locate_records(entry_region, seq_idx, position // COMPRESS_RATIO, mask=True)
    pooled = round_to_dtype(tl.load(pooled_ptr + token * pooled_stride + channels), dtype)
    entry = round_to_dtype(apply_rms_norm(pooled, norm_weight_ptr, norm_eps, HEAD_DIM), dtype)
    tl.store(out_ptr + token * HEAD_DIM + channels, entry)

    entry = apply_rope_to_vector(entry, cos_sin_ptr + token * ROPE_DIM, ROPE_DIM, dtype)
    if USE_HADAMARD:
        entry = round_to_dtype(_hadamard_transform(entry) * HEAD_DIM**-0.5, dtype)
    store_record(entry, data_ptr, scales_ptr, ROPE_DIM, entry_region.format, dtype)


def compress(projected: Tensor, compressor: CompressorParams, cos_sin: Tensor, batch: Batch) -> Tensor:
    num_tokens = len(projected)
    head_dim = len(compressor.norm.weight)
    out = projected.new_empty(num_tokens, head_dim, dtype=compressor.dtype)
    pooled = projected if compressor.pooling is None else _gated_pool(projected, compressor.pooling, batch)
    launch(
        _compress_kernel,
        (num_tokens,),
        pooled,
        pooled.stride(0),
        build_region_view(compressor.entry_region, batch),
        compressor.norm.weight,
        compressor.norm.eps,
        cos_sin,
        batch.seq_indices,
        batch.positions,
        out,
        COMPRESS_RATIO=compressor.compress_ratio,
        HEAD_DIM=head_dim,
        ROPE_DIM=2 * cos_sin.shape[1],
        USE_HADAMARD=compressor.use_hadamard,
        num_warps=1,
    )
    return out
