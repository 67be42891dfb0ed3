"""What Hopper's matmul kernels share: the order of their tiles, layouts, and the step that adds a term."""

from functools import cache
from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import tma

# The programs that run together cover a band of at most this many output features, whose weights then stay in L2.
_MAX_BAND_FEATURES = 2048

PLAIN_SMEM_LAYOUT = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))


class MatmulShape(NamedTuple):
    """The sizes of a stack of matrices, and the tiles that cover its product with a batch."""

    num_groups: int
    out_features: int
    num_k_steps: int
    band_tiles: int  # This many tiles side by side make a band. It divides a matrix's number of feature tiles.
    block_n: gl.constexpr  # The output features of a tile.
    block_m: gl.constexpr  # The tokens of a tile.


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
def count_own_tiles(shape: MatmulShape, num_tokens: gl.tensor) -> gl.tensor:
    """Returns this program's number of tiles. The programs take the tiles round-robin."""
    num_n_tiles = (shape.out_features + shape.block_n - 1) // shape.block_n
    num_tiles = gl.cdiv(num_tokens, shape.block_m) * (shape.num_groups * num_n_tiles)
    return gl.cdiv(num_tiles - gl.program_id(0), gl.num_programs(0))


@gluon.jit
def locate_tile(shape: MatmulShape, num_tokens: gl.tensor, index: gl.tensor) -> tuple[gl.tensor, gl.tensor, gl.tensor]:
    """Returns the group of one of this program's tiles, its first feature within the group, and its first token.

    Consecutive tiles cross a band, and then move on to the next tokens.
    """
    num_n_tiles = (shape.out_features + shape.block_n - 1) // shape.block_n
    num_m_tiles = gl.cdiv(num_tokens, shape.block_m)
    tile = gl.program_id(0) + index * gl.num_programs(0)
    band_row = tile // shape.band_tiles
    n_tile = band_row // num_m_tiles * shape.band_tiles + tile % shape.band_tiles  # This counts through all groups.
    return n_tile // num_n_tiles, n_tile % num_n_tiles * shape.block_n, band_row % num_m_tiles * shape.block_m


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
