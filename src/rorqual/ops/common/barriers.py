"""Hands buffers from one group of warps to another. Buffers are used in turn, and a step counts their uses."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier

from rorqual.ops.common.gluon_compat import barrier


@gluon.jit
def allocate_mbarriers(buffers: gl.constexpr, arrivals: gl.constexpr) -> gl.shared_memory_descriptor:
    barriers = gl.allocate_shared_memory(gl.int64, [buffers, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(buffers):
        mbarrier.init(barriers.index(index), arrivals)
    return barriers


@gluon.jit
def wait_full(barriers: gl.shared_memory_descriptor, step: gl.tensor) -> None:
    mbarrier.wait(barriers.index(step % barriers.shape[0]), step // barriers.shape[0] & 1)


@gluon.jit
def wait_empty(barriers: gl.shared_memory_descriptor, step: gl.tensor) -> None:
    """For the buffer's use before this one, if there was one."""
    mbarrier.wait(barriers.index(step % barriers.shape[0]), step // barriers.shape[0] & 1 ^ 1)


@gluon.jit
def arrive(barriers: gl.shared_memory_descriptor, step: gl.tensor) -> None:
    """One arrival for the whole group."""
    sync_warps()
    mbarrier.arrive(barriers.index(step % barriers.shape[0]))


@gluon.jit
def sync_warps() -> None:
    barrier()
