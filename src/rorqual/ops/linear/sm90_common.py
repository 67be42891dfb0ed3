"""What Hopper's matmul kernels share: the order of their tiles, layouts, and the step that adds a term."""

from functools import cache
from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

# The programs that run together cover a band of at most this many output features, whose weights then stay in L2.
_MAX_BAND_FEATURES = 2048

PLAIN_SMEM_LAYOUT = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


# A kernel takes these sizes without being specialized for them, so that all matrices share its few variants.
UNSPECIALIZED_SIZES = ("num_tokens", "num_groups", "num_k_steps", "band_tiles")


class MatmulShape(NamedTuple):
    """The sizes of a batch and of a stack of matrices, and the tiles that cover their product."""

    num_tokens: gl.tensor
    num_groups: gl.tensor
    out_features: gl.tensor
    num_k_steps: gl.tensor
    num_m_tiles: gl.tensor  # The tiles across the tokens,
    num_n_tiles: gl.tensor  # and across one matrix's output features.
    band_tiles: gl.tensor  # This many tiles side by side make a band. It divides `num_n_tiles`.


@cache
def choose_band_tiles(num_n_tiles: int, block_n: int) -> int:
    return max(size for size in range(1, _MAX_BAND_FEATURES // block_n + 1) if num_n_tiles % size == 0)


@cache
def swizzled_layout(itemsize: int, rank: int = 2) -> gl.NVMMASharedLayout:
    """Returns the shared-memory layout that TMA writes and the tensor cores read, whose rows have 128 bytes."""
    return gl.NVMMASharedLayout(128, 8 * itemsize, rank)


@gluon.constexpr_function
def acc_layout(num_columns: int, dtype: gl.dtype) -> gl.NVMMADistributedLayout:
    """Returns the register layout of a warpgroup's [64, num_columns] sums of products in `dtype`."""
    return gl.NVMMADistributedLayout([3, 0], [4, 1], [16, num_columns, 256 // dtype.primitive_bitwidth])


@gluon.jit
def allocate_blocks(desc: tma.tensor_descriptor, num_blocks: gl.constexpr) -> gl.shared_memory_descriptor:
    """Allocates shared memory for some blocks of a TMA descriptor."""
    SHAPE: gl.constexpr = [num_blocks] + desc.block_type.shape  # noqa: RUF005, since Gluon cannot unpack a list.
    return gl.allocate_shared_memory(desc.dtype, SHAPE, desc.layout)


@gluon.jit
def _divide(dividend: gl.tensor, divisor: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """Returns the quotient and the remainder of two numbers that are not negative, which takes fewer instructions."""
    quotient = (dividend.to(gl.uint32) // divisor.to(gl.uint32)).to(gl.int32)
    return quotient, dividend - quotient * divisor


@gluon.jit
def count_own_tiles(shape: MatmulShape) -> gl.tensor:
    """Returns this program's number of tiles. The programs take the tiles round-robin."""
    num_tiles = shape.num_m_tiles * shape.num_groups * shape.num_n_tiles
    return gl.cdiv(num_tiles - gl.program_id(0), gl.num_programs(0))


@gluon.jit
def locate_in_stack(shape: MatmulShape, index: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """Returns the indices of one of this program's tiles: across the features of all groups, and across the tokens.

    Consecutive tiles cross a band, and then move on to the next tokens.
    """
    band_row, band_column = _divide(gl.program_id(0) + index * gl.num_programs(0), shape.band_tiles)
    band, m_tile = _divide(band_row, shape.num_m_tiles)
    return band * shape.band_tiles + band_column, m_tile


@gluon.jit
def locate_tile(
    shape: MatmulShape, index: gl.tensor, BLOCK_N: gl.constexpr, BLOCK_M: gl.constexpr
) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """Returns the group of one of this program's tiles, its first feature within the group, and its first token."""
    stack_tile, m_tile = locate_in_stack(shape, index)
    group, n_tile = _divide(stack_tile, shape.num_n_tiles)
    return group, n_tile * BLOCK_N, m_tile * BLOCK_M


@gluon.jit
def add_term(acc: gl.tensor, term: gl.tensor, scales: gl.tensor) -> gl.tensor:
    """Returns `acc + term * scales`.

    The assembly keeps the compiler from delaying this past the next matmul, which would keep two terms in registers.
    """
    return gl.inline_asm_elementwise(
        "fma.rn.f32 $0, $1, $2, $3;", "=f,f,f,f", [term, scales, acc], dtype=gl.float32, is_pure=False, pack=1
    )


@gluon.jit
def interleave_channels(tile: gl.tensor) -> gl.tensor:
    """Reorders each 16 channels, so that a thread with four consecutive ones holds a fragment of `mma.sync`.

    No value moves. One instruction sums those 16 channels, and their order within it does not change its result.
    """
    pairs = gl.reshape(tile, (tile.numel // 16, 4, 2, 2))
    return gl.reshape(gl.permute(pairs, (0, 2, 1, 3)), tile.shape)
