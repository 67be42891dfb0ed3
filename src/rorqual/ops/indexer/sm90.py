"""Hopper's Gluon kernel for the indexer's scores in a decode, where each token has its own FP4 keys.

A key is used only once, so it never goes through shared memory. It is loaded into registers, converted to FP8 there,
and passed to the tensor cores as the left operand of a warpgroup matmul (WGMMA). The right operand is the token's
queries, which stay in shared memory.

A key has 128 channels, in four groups of 32 with a scale each. Four threads share a key, and each loads one group. A
thread therefore has a single scale, and converts its FP4 codes by lookup in a single table of eight FP8 values.

The tensor cores expect a different assignment of channels to threads. A dot product does not depend on the order of
its channels, so the keys stay where they are and the queries' channels are permuted to match.
"""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from rorqual.batch.batch import Batch
from rorqual.ops.common.arithmetic import exponent_to_scale, lookup_fp4_half
from rorqual.ops.common.barriers import sync_warps
from rorqual.ops.common.launch import SPLIT_SMS, launch, pdl_wait
from rorqual.ops.indexer.reference import FP4_IN_FP8_SHIFT, CandidateBlocks, IndexerParams
from rorqual.ops.indexer.scoring import FP8_SCALE_RATIO
from rorqual.ops.kv_records.kernels import RegionView, as_pointer, build_region_view, locate_records
from rorqual.sizes import cdiv

_HEAD_DIM = gl.constexpr(128)
_KEY_BYTES = gl.constexpr(64)  # A byte holds two FP4 codes.
_GROUP_BYTES = gl.constexpr(16)

_TILE_KEYS = gl.constexpr(64)  # The number of rows of one WGMMA.
_NUM_TILES = gl.constexpr(4)  # A program loads this many tiles of keys at once, to hide the latency of memory.
_BLOCK_N = gl.constexpr(_NUM_TILES.value * _TILE_KEYS.value)
_TARGET_PROGRAMS = 8 * SPLIT_SMS

# The biased float32 exponent of the factor by which a key's largest group is multiplied.
_MAX_FACTOR_EXPONENT = gl.constexpr(127 + FP4_IN_FP8_SHIFT)

# The layout of a tile of keys, [_TILE_KEYS, _KEY_BYTES]. Each basis is the step [key, byte] for one bit of an index.
# The keys are divided among threads and warps as WGMMA divides the rows of its left operand.
_KEY_LAYOUT = gl.constexpr(
    gl.DistributedLinearLayout(
        reg_bases=[[0, 1], [0, 2], [0, 4], [0, 8], [8, 0]],  # A thread holds 16 consecutive bytes of two keys.
        lane_bases=[[0, 16], [0, 32], [1, 0], [2, 0], [4, 0]],  # Four adjacent threads share a key.
        warp_bases=[[16, 0], [32, 0]],  # Each of the four warps has 16 keys.
        block_bases=[],
        shape=[64, 64],
    )
)

# Builds a lookup table from the float32 factor in $2. The bytes of $0 and $1 receive the FP8 values of the factor times
# each of FP4's eight magnitudes. The constants are those magnitudes as pairs of float16: (0, 0.5), (1, 1.5), (2, 3) and
# (4, 6).
_BUILD_TABLE_ASM = gl.constexpr("""{
    .reg .b32 scale, a, b, c, d; .reg .b16 w, x, y, z;
    cvt.rn.f16x2.f32 scale, $2, $2;
    mov.b32 a, 0x38000000; mov.b32 b, 0x3E003C00; mov.b32 c, 0x42004000; mov.b32 d, 0x46004400;
    mul.f16x2 a, a, scale; mul.f16x2 b, b, scale; mul.f16x2 c, c, scale; mul.f16x2 d, d, scale;
    cvt.rn.satfinite.e4m3x2.f16x2 w, a; cvt.rn.satfinite.e4m3x2.f16x2 x, b;
    cvt.rn.satfinite.e4m3x2.f16x2 y, c; cvt.rn.satfinite.e4m3x2.f16x2 z, d;
    mov.b32 $0, {w, x}; mov.b32 $1, {y, z};
}""")


@gluon.jit
def _load_queries_to_shared(q_ptr: gl.tensor, NUM_HEADS: gl.constexpr) -> gl.shared_memory_descriptor:
    """Copies one token's queries, [NUM_HEADS, 128] float8_e4m3fn, to shared memory with their channels permuted.

    A key has 4 groups, a group has 4 words of 32 bits, a word has 2 halves, and a half has 4 channels. Channel
    (group, word, half, i) goes to column (half, word, group, i), which is the order in which `_score_tile` passes the
    keys' channels to the tensor cores.
    """
    layout: gl.constexpr = gl.BlockedLayout([1, 4], [1, 32], [4, 1], [1, 0])
    heads = gl.arange(0, NUM_HEADS, gl.SliceLayout(1, layout))
    columns = gl.arange(0, _HEAD_DIM, gl.SliceLayout(0, layout))

    group_offsets = columns // 4 % 4 * 32
    word_offsets = columns // 16 % 4 * 8
    channels = group_offsets + word_offsets + columns // 64 * 4 + columns % 4
    channels = gl.max_contiguous(gl.multiple_of(channels, 4), 4)  # This lets a thread load four channels at once.

    q = gl.load(q_ptr + heads[:, None] * _HEAD_DIM + channels[None, :])
    shared_layout: gl.constexpr = gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=8)
    return gl.allocate_shared_memory(gl.float8e4nv, [NUM_HEADS, _HEAD_DIM], shared_layout, q)


@gluon.jit
def _score_tile(
    codes: gl.tensor, exponents: gl.tensor, q_smem: gl.shared_memory_descriptor, head_weights: gl.tensor
) -> gl.tensor:
    """Scores one tile of keys for one token.

    The keys get the same FP8 values as `rescale_fp4_to_fp8` would give them. Here only a table of eight values is
    rounded for each group, and the channels are looked up in it.

    Args:
        codes: [_TILE_KEYS, _KEY_BYTES] uint8, in `_KEY_LAYOUT`.
        exponents: [_TILE_KEYS] int32. The four bytes are the exponents of a key's four group scales.
        q_smem: The result of `_load_queries_to_shared`.
        head_weights: [num_heads] float32, in a slice of the accumulator's layout.

    Returns:
        [_TILE_KEYS] float32.
    """
    acc_layout: gl.constexpr = head_weights.type.layout.parent
    NUM_HEADS: gl.constexpr = head_weights.shape[0]
    max_exponents = gl.maximum(exponents & 0xFF, (exponents >> 8) & 0xFF)
    max_exponents = gl.maximum(gl.maximum(max_exponents, (exponents >> 16) & 0xFF), (exponents >> 24) & 0xFF)

    # The tables have the shape of `codes`, but a thread builds just one table for all its bytes of a key.
    key_exponents = exponents[:, None]
    groups = gl.arange(0, _KEY_BYTES, gl.SliceLayout(0, _KEY_LAYOUT))[None, :] // _GROUP_BYTES
    group_exponents = (key_exponents >> (groups * 8)) & 0xFF
    factors = exponent_to_scale(gl.maximum(group_exponents - max_exponents[:, None] + _MAX_FACTOR_EXPONENT, 0))
    table_low, table_high = gl.inline_asm_elementwise(
        _BUILD_TABLE_ASM, "=r,=r,f", [factors], dtype=(gl.int32, gl.int32), is_pure=True, pack=1
    )

    # Each matmul takes 64 channels: the first or the last four of every word.
    acc = gl.zeros((_TILE_KEYS, NUM_HEADS), gl.float32, acc_layout)
    for half in gl.static_range(2):
        keys = lookup_fp4_half(codes, table_low, table_high, half)
        # Swapping the group and word axes gives the layout of a WGMMA operand, without moving any data.
        keys = gl.permute(gl.reshape(keys, (_TILE_KEYS, 4, 4, 4)), (0, 2, 1, 3))
        keys = gl.reshape(keys, (_TILE_KEYS, 64))
        keys = gl.convert_layout(keys, gl.DotOperandLayout(0, acc_layout, 4), assert_trivial=True)
        q_transposed = q_smem.slice(64 * half, 64, dim=1).permute((1, 0))
        acc = warpgroup_mma(keys, q_transposed, acc, use_acc=half > 0, is_async=True)
    acc = warpgroup_mma_wait(0, deps=[acc])

    scores = gl.sum(gl.maximum(acc, 0.0) * head_weights[None, :], 1)
    scores = gl.convert_layout(scores, max_exponents.type.layout, assert_trivial=True)
    return scores * (exponent_to_scale(max_exponents) * FP8_SCALE_RATIO)


@gluon.jit(do_not_specialize=["first_token"])
def _score_decode_sm90_kernel(
    scores_ptr: gl.tensor,  # [num_rows, scores_stride] float32
    scores_stride: int,
    q_ptr: gl.tensor,  # [num_tokens, NUM_HEADS, 128] float8_e4m3fn
    head_weights_ptr: gl.tensor,  # [num_tokens, NUM_HEADS] float32
    key_region: RegionView,
    seq_indices_ptr: gl.tensor,  # [num_tokens] int32
    num_keys_ptr: gl.tensor,  # [num_tokens] int32
    first_token: int,
    candidate_blocks_ptr: gl.tensor | None,  # [num_tokens, NUM_CANDIDATE_BLOCKS] int32
    NUM_CANDIDATE_BLOCKS: gl.constexpr,
    CANDIDATE_BLOCK_SIZE: gl.constexpr,
    NUM_HEADS: gl.constexpr,
    TOP_K: gl.constexpr,
) -> None:
    """Each program scores one split of one token's keys, and is a single warpgroup of four warps.

    The grid is (num_rows, num_splits), and the programs of one token stride over its blocks of keys.
    """
    pdl_wait()
    token = first_token + gl.program_id(0).to(gl.int64)
    num_keys = gl.load(num_keys_ptr + token)
    seq_idx = gl.load(seq_indices_ptr + token)
    if num_keys <= TOP_K or gl.program_id(1) * _BLOCK_N >= num_keys:
        return

    acc_layout: gl.constexpr = gl.NVMMADistributedLayout(
        version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, NUM_HEADS, 32]
    )
    head_weights_ptr += token * NUM_HEADS
    head_weights = gl.load(head_weights_ptr + gl.arange(0, NUM_HEADS, gl.SliceLayout(0, acc_layout)))
    q_smem = _load_queries_to_shared(q_ptr + token * NUM_HEADS * _HEAD_DIM, NUM_HEADS)
    # WGMMA reads shared memory asynchronously, so every warp's stores must be fenced and finished first.
    fence_async_shared()
    sync_warps()

    scores_ptr += gl.program_id(0).to(gl.int64) * scores_stride
    key_offsets = gl.arange(0, _TILE_KEYS, gl.SliceLayout(1, _KEY_LAYOUT))
    byte_offsets = gl.arange(0, _KEY_BYTES, gl.SliceLayout(0, _KEY_LAYOUT))
    for start in range(gl.program_id(1) * _BLOCK_N, num_keys, gl.num_programs(1) * _BLOCK_N):
        # A key takes up to three dependent loads: its candidate block, its page and its record. Each stage below runs
        # for all tiles before the next stage starts, so that the tiles' loads overlap. A tuple has an item per tile.
        entry_indices: gl.tuple = ()
        for tile in gl.static_range(_NUM_TILES):
            # Columns beyond the last key read that key again.
            indices = gl.minimum(start + _TILE_KEYS * tile + key_offsets, num_keys - 1)
            if candidate_blocks_ptr is not None:
                blocks = gl.load(candidate_blocks_ptr + token * NUM_CANDIDATE_BLOCKS + indices // CANDIDATE_BLOCK_SIZE)
                indices = blocks * CANDIDATE_BLOCK_SIZE + indices % CANDIDATE_BLOCK_SIZE
            entry_indices += (indices,)

        record_ptrs: gl.tuple = ()
        for tile in gl.static_range(_NUM_TILES):
            record_ptrs += (locate_records(key_region, seq_idx, entry_indices[tile], mask=True),)

        codes: gl.tuple = ()
        exponents: gl.tuple = ()
        for tile in gl.static_range(_NUM_TILES):
            data_ptrs, scales_ptrs = record_ptrs[tile]
            codes += (gl.load(data_ptrs[:, None] + byte_offsets[None, :]),)
            exponents += (gl.load(as_pointer(scales_ptrs, gl.int32)),)

        for tile in gl.static_range(_NUM_TILES):
            columns = start + _TILE_KEYS * tile + key_offsets
            score_ptrs = scores_ptr + columns
            scores = _score_tile(codes[tile], exponents[tile], q_smem, head_weights)
            gl.store(score_ptrs, scores, mask=columns < num_keys)


def score_decode(
    scores: Tensor,
    q: Tensor,
    head_weights: Tensor,
    num_keys: Tensor,
    candidates: CandidateBlocks | None,
    indexer: IndexerParams,
    batch: Batch,
    first_token: int,
) -> None:
    """Launches Hopper's kernel. The arguments are those of `reference.score_paged`."""
    num_rows, row_len = scores.shape
    num_splits = min(cdiv(row_len, _BLOCK_N.value), cdiv(_TARGET_PROGRAMS, num_rows))
    launch(
        _score_decode_sm90_kernel,
        (num_rows, num_splits),
        scores,
        scores.stride(0),
        q,
        head_weights,
        build_region_view(indexer.key_region, batch),
        batch.seq_indices,
        num_keys,
        first_token,
        candidate_blocks_ptr=None if candidates is None else candidates.block_indices,
        NUM_CANDIDATE_BLOCKS=0 if candidates is None else candidates.block_indices.shape[1],
        CANDIDATE_BLOCK_SIZE=0 if candidates is None else candidates.block_size,
        NUM_HEADS=q.shape[1],
        TOP_K=indexer.top_k,
        maxnreg=128,
    )
