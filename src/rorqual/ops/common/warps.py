"""Gluon device functions for the PTX instructions that exchange values between threads, which Gluon does not have.

Each takes tensors with one 32-bit element in each thread. An address is an int32 byte address in shared memory. The
compiler does not see these accesses to shared memory, so the caller places the barriers.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl


@gluon.jit
def shuffle(x: gl.tensor, lane: gl.tensor) -> gl.tensor:
    """Returns the value that `x` has in another lane of the warp."""
    ASM: gl.constexpr = "shfl.sync.idx.b32 $0, $1, $2, 31, -1;"
    return gl.inline_asm_elementwise(ASM, "=r,r,r", [x, lane], dtype=x.dtype, is_pure=False, pack=1)


@gluon.jit
def shuffle_xor(x: gl.tensor, LANE_MASK: gl.constexpr) -> gl.tensor:
    """Returns the value that `x` has in the lane whose index differs in the bits of LANE_MASK."""
    ASM: gl.constexpr = "shfl.sync.bfly.b32 $0, $1, $2, 31, -1;"
    return gl.inline_asm_elementwise(ASM, "=r,r,r", [x, LANE_MASK], dtype=x.dtype, is_pure=False, pack=1)


@gluon.jit
def cumsum_lanes(x: gl.tensor) -> gl.tensor:
    """Returns the sum of the int32 `x` over each lane and the lanes before it."""
    ASM: gl.constexpr = "{ .reg .pred p; .reg .b32 t; shfl.sync.up.b32 t|p, $0, $2, 0, -1; @p add.s32 $0, $0, t; }"
    for step in gl.static_range(5):
        x = gl.inline_asm_elementwise(ASM, "=r,0,r", [x, 1 << step], dtype=gl.int32, is_pure=False, pack=1)
    return x


@gluon.jit
def count_bits(x: gl.tensor) -> gl.tensor:
    return gl.inline_asm_elementwise("popc.b32 $0, $1;", "=r,r", [x], dtype=gl.int32, is_pure=True, pack=1)


@gluon.constexpr_function
def _declare_shared_asm(num_bytes: int) -> str:
    return f"{{ .shared .align 16 .b8 addressable[{num_bytes}]; mov.u32 $0, addressable; }}"


@gluon.jit
def allocate_addressable_shared(NUM_BYTES: gl.constexpr) -> gl.tensor:
    """Allocates up to 48 KiB of shared memory and returns its address, which Gluon's own allocations do not reveal."""
    return gl.inline_asm_elementwise(_declare_shared_asm(NUM_BYTES), "=r", [], dtype=gl.int32, is_pure=False, pack=1)


@gluon.jit
def load_shared(address: gl.tensor) -> gl.tensor:
    ASM: gl.constexpr = "ld.shared.b32 $0, [$1];"
    return gl.inline_asm_elementwise(ASM, "=r,r", [address], dtype=gl.int32, is_pure=False, pack=1)


@gluon.jit
def load_shared_vector(address: gl.tensor) -> gl.tuple:
    """Loads four consecutive int32 values from an address that is a multiple of 16."""
    ASM: gl.constexpr = "ld.shared.v4.b32 {$0, $1, $2, $3}, [$4];"
    return gl.inline_asm_elementwise(
        ASM, "=r,=r,=r,=r,r", [address], dtype=(gl.int32, gl.int32, gl.int32, gl.int32), is_pure=False, pack=1
    )


@gluon.jit
def store_shared(address: gl.tensor, value: gl.tensor) -> None:
    ASM: gl.constexpr = "st.shared.b32 [$1], $2;"
    gl.inline_asm_elementwise(ASM, "=r,r,r", [address, value], dtype=gl.int32, is_pure=False, pack=1)


@gluon.jit
def append_shared(address: gl.tensor, value: gl.tensor, condition: gl.tensor) -> gl.tensor:
    """Stores a value where the integer `condition` is not 0, and returns the address of the next value."""
    ASM: gl.constexpr = "{ .reg .pred p; setp.ne.b32 p, $3, 0; @p st.shared.b32 [$1], $2; @p add.s32 $0, $0, 4; }"
    return gl.inline_asm_elementwise(
        ASM, "=r,0,r,r", [address, value, condition], dtype=gl.int32, is_pure=False, pack=1
    )


@gluon.jit
def increment_shared(address: gl.tensor) -> None:
    """Adds 1 atomically. The hardware combines the lanes that have the same address."""
    ASM: gl.constexpr = "red.shared.add.u32 [$1], 1;"
    gl.inline_asm_elementwise(ASM, "=r,r", [address], dtype=gl.int32, is_pure=False, pack=1)
