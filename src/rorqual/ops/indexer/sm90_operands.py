"""The operands of the warpgroup matmuls (WGMMA) that Hopper's two scoring kernels share.

The left operand is a tile of 64 keys in registers, and the right one is the queries' heads in shared memory.

A key has 128 channels, in four groups of 32 with a scale each. Four threads, a "quad", share a key, and each holds one
group. The tensor cores expect another assignment of channels to threads, so the keys stay where they are and the
queries' channels are permuted to match. The order decides which products the tensor cores round together, which is why
both kernels use the same one.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from rorqual.ops.common.warps import shuffle_xor
from rorqual.ops.indexer.scoring import locate_columns, sum_within_threads

HEAD_DIM = gl.constexpr(128)
TILE_KEYS = gl.constexpr(64)
# `sum_tile` returns this many times the scores.
RELU_GAIN = gl.constexpr(2.0)

# The layout of [32 quads, 4 threads], with one element in each thread of a warpgroup.
QUAD_LAYOUT = gl.constexpr(gl.BlockedLayout([1, 1], [8, 4], [4, 1], [1, 0]))
SHARED_LAYOUT = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=8))


@gluon.constexpr_function
def acc_layout(num_columns: int) -> gl.NVMMADistributedLayout:
    return gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[4, 1], instr_shape=[16, num_columns, 32])


@gluon.jit
def lane_indices() -> gl.tensor:
    """Returns [32] int32. Every warp has a copy, so a reduction over such a tensor needs no barrier."""
    return gl.arange(0, 32, gl.SliceLayout(0, gl.BlockedLayout([1, 1], [1, 32], [gl.num_warps(), 1], [1, 0])))


@gluon.jit
def quad_indices() -> gl.tensor:
    return gl.arange(0, 32, gl.SliceLayout(1, QUAD_LAYOUT))[:, None]


@gluon.jit
def indices_in_quad() -> gl.tensor:
    return gl.arange(0, 4, gl.SliceLayout(0, QUAD_LAYOUT))[None, :]


@gluon.jit
def permute_channels(x: gl.tensor) -> gl.tensor:
    """Moves channel (group, piece, i) of 128 to column (piece, group, i). A piece is four channels."""
    NUM_ROWS: gl.constexpr = x.shape[0]
    return gl.reshape(gl.permute(gl.reshape(x, (NUM_ROWS, 4, 8, 4)), (0, 2, 1, 3)), (NUM_ROWS, HEAD_DIM))


@gluon.jit
def load_queries(q_ptr: gl.tensor, last_token: gl.tensor, NUM_HEADS: gl.constexpr, BLOCK_T: gl.constexpr) -> gl.tensor:
    """Loads the heads of BLOCK_T tokens as [BLOCK_T * NUM_HEADS, 128], in the order of `locate_columns`.

    The pointer is that of the first token, and `last_token` counts from it. Tokens beyond `last_token` repeat it.
    """
    # A thread loads the same eight channels of all four groups, which are 32 consecutive bytes once permuted.
    layout: gl.constexpr = gl.BlockedLayout([1, 4, 8], [8, 1, 4], [4, 1, 1], [2, 1, 0])
    columns = gl.arange(0, BLOCK_T * NUM_HEADS, gl.SliceLayout(1, gl.SliceLayout(2, layout)))[:, None]
    groups = gl.arange(0, 4, gl.SliceLayout(0, gl.SliceLayout(2, layout)))[None, :]
    channels = gl.arange(0, 32, gl.SliceLayout(0, gl.SliceLayout(1, layout)))[None, :][:, None, :]

    tokens, heads = locate_columns(columns, BLOCK_T)
    group_offsets = (gl.minimum(tokens, last_token) * NUM_HEADS + heads) * HEAD_DIM + groups * 32
    return permute_channels(gl.load(q_ptr + group_offsets[:, :, None] + channels))


@gluon.jit
def sum_tile(acc: gl.tensor, head_weights: gl.tensor, BLOCK_T: gl.constexpr) -> tuple[gl.tensor, gl.tensor]:
    """Applies ReLU and `sum_within_threads` to a matmul's result. Returns the sums of each thread's two keys."""
    # This is twice the ReLU. Unlike a maximum, an addition runs at the full rate.
    sums = sum_within_threads(acc + gl.abs(acc), head_weights, BLOCK_T)
    # A row of the tile is (warp, the thread's first or second key, quad).
    first, second = gl.split(gl.reshape(gl.permute(gl.reshape(sums, (4, 2, 8, 4)), (0, 2, 3, 1)), (32, 4, 2)))
    return (
        gl.convert_layout(first, QUAD_LAYOUT, assert_trivial=True),
        gl.convert_layout(second, QUAD_LAYOUT, assert_trivial=True),
    )


@gluon.jit
def add_across_pair(first: gl.tensor, second: gl.tensor, LANE_MASK: gl.constexpr) -> gl.tensor:
    """Sums two values over a pair of threads of a quad, with one shuffle. The lower thread gets the sum of `first`."""
    is_upper = (indices_in_quad() & LANE_MASK) != 0
    return gl.where(is_upper, second, first) + shuffle_xor(gl.where(is_upper, first, second), LANE_MASK)
