"""The sizes and the layouts that Hopper's attention kernels share."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

BLOCK_H = gl.constexpr(64)  # The number of heads whose logits a warpgroup matmul (WGMMA) computes at once.
BLOCK_N = gl.constexpr(64)  # The number of keys in a block.
HEAD_DIM = gl.constexpr(512)
ROPE_DIM = gl.constexpr(64)
NOPE_DIM = gl.constexpr(HEAD_DIM.value - ROPE_DIM.value)
# The output is accumulated in slices of this many channels. A slice is also one group of an FP8 output.
SLICE_DIM = gl.constexpr(128)
NUM_SLICES = gl.constexpr(HEAD_DIM.value // SLICE_DIM.value)
ROW_BYTES = gl.constexpr(2 * HEAD_DIM.value)  # The size of one key or one query head in bfloat16.

# The swizzled layout in which WGMMA reads bfloat16 operands from shared memory.
OPERAND_LAYOUT = gl.constexpr(gl.NVMMASharedLayout(swizzle_byte_width=128, element_bitwidth=16))
# The layout of a vector in shared memory.
VECTOR_LAYOUT = gl.constexpr(gl.SwizzledSharedLayout(vec=1, per_phase=1, max_phase=1, order=[0]))


@gluon.constexpr_function
def result_layout(num_columns: int, num_warps: int) -> gl.NVMMADistributedLayout:
    """Returns the register layout of WGMMA's result, with 16 rows for each warp."""
    return gl.NVMMADistributedLayout(version=[3, 0], warps_per_cta=[num_warps, 1], instr_shape=[16, num_columns, 16])


@gluon.constexpr_function
def row_layout(num_warps: int, element_bytes: int = 2) -> gl.BlockedLayout:
    """Returns a layout for coalesced access. A thread holds 16 consecutive bytes, and eight threads share a row."""
    return gl.BlockedLayout([1, 16 // element_bytes], [4, 8], [num_warps, 1], order=[1, 0])


# These are for one warpgroup. The layout of the logits fixes the order in which a block's probabilities are summed.
LOGITS_LAYOUT = gl.constexpr(result_layout(BLOCK_N.value, 4))
ROW_LAYOUT = gl.constexpr(row_layout(4))
