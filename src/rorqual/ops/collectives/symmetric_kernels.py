"""An all-reduce in one Triton kernel, which writes to the other ranks' GPUs through symmetric memory.

Program `i` of each rank works only with program `i` of the others. It writes its terms to their buffers, and then the
sum's epoch to their flags. Once its own flags show that epoch from every rank, it adds the terms in rank order. Remote
memory is only written, and never with atomics, which PCIe lacks.

The epoch counts a group's sums. It lives on the device, so a CUDA graph advances it too. Sums alternate between two
halves of the buffer. A rank that starts sum `e + 2` has seen every rank's flag for `e + 1`, so they have all finished
sum `e`, and its half can be overwritten. All sums of a group must therefore be ordered on each rank, as by one stream.

A wait fails at its deadline, or when the host aborts it. That sum and all later ones then give NaN on this rank, and
send nothing more. `SymmetricBuffers.check_health` reports the failure.
"""

from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor
from triton.language.extra.cuda import globaltimer

from rorqual.ops.collectives.kernels import sum_in_rank_order
from rorqual.ops.collectives.sums import MAX_ONE_SHOT_BYTES, SLICE_ALIGNMENT
from rorqual.ops.common.launch import launch, next_power_of_2, pdl_wait
from rorqual.parallel import symmetric_memory
from rorqual.parallel.symmetric_memory import SymmetricBuffers
from rorqual.sizes import cdiv, round_up

_NUM_WARPS = 8
_NUM_THREADS = tl.constexpr(32 * _NUM_WARPS)
_BYTES_PER_BLOCK = 32 * _NUM_WARPS * 32  # A thread moves two vectors of 16 bytes at a time.

_MAX_PROGRAMS = tl.constexpr(symmetric_memory.MAX_PROGRAMS)
_MAX_RANKS = tl.constexpr(symmetric_memory.MAX_RANKS)
_FLAG_BYTES = tl.constexpr(symmetric_memory.FLAG_BYTES)
_HALF_BYTES = tl.constexpr(symmetric_memory.HALF_BYTES)
_STATUS_TIMED_OUT = tl.constexpr(symmetric_memory.STATUS_TIMED_OUT)

# Reading the status in the host's memory is slow, so a wait does so only once it has lasted this long.
_SHORT_WAIT_NS = tl.constexpr(1_000_000)


class _Peers(NamedTuple):
    """What a program needs to exchange flags with the other ranks."""

    sent_flag_ptrs: tl.tensor  # [_NUM_THREADS] pointers to this rank's flag in each rank's buffer, repeated.
    received_flag_ptrs: tl.tensor  # [_NUM_THREADS] pointers to each rank's flag in this rank's buffer, repeated.
    failed_epoch_ptr: tl.tensor
    status_ptr: tl.tensor
    timeout_ns: tl.tensor


@triton.jit
def _load_acquire(ptrs: tl.tensor) -> tl.tensor:
    """Loads int64 values. Later loads see all that preceded the release of those values, on any GPU."""
    return tl.inline_asm_elementwise(
        "ld.acquire.sys.global.b64 $0, [$1];", "=l,l", [ptrs], dtype=tl.int64, is_pure=False, pack=1
    )


@triton.jit
def _store_release(ptrs: tl.tensor, value: tl.tensor, mask: tl.tensor) -> None:
    """Stores an int64 value, which no GPU sees before the stores that precede it."""
    tl.inline_asm_elementwise(
        "{ .reg .pred p; setp.ne.b32 p, $3, 0; @p st.release.sys.global.b64 [$1], $2; mov.b32 $0, 0; }",
        "=r,l,l,r",
        [ptrs, value, mask.to(tl.int32)],
        dtype=tl.int32,
        is_pure=False,
        pack=1,
    )


@triton.jit
def _locate_half(addresses: tl.tensor, epoch: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    """Returns pointers to the halves that a sum uses, in the buffers at `addresses`."""
    half_addresses = addresses + _FLAG_BYTES + (epoch & 1) * _HALF_BYTES
    return tl.multiple_of(half_addresses.to(tl.pointer_type(dtype)), 16)


@triton.jit
def _exchange_flags(peers: _Peers, epoch: tl.tensor, phase: tl.constexpr, NUM_RANKS: tl.constexpr) -> tl.tensor:
    """Publishes this program's stores to all ranks, and waits for theirs. Returns whether they have arrived."""
    PHASE_OFFSET: tl.constexpr = phase * _MAX_PROGRAMS * _MAX_RANKS
    tl.debug_barrier()  # The release must follow the stores of all threads.
    _store_release(peers.sent_flag_ptrs + PHASE_OFFSET, epoch, tl.arange(0, _NUM_THREADS) < NUM_RANKS)

    # Every thread polls a flag. The maximum over all threads makes them leave the loop together.
    ARRIVED: tl.constexpr = 0
    WAITING: tl.constexpr = 1
    FAILED: tl.constexpr = 2
    start_ns = globaltimer()
    state = tl.full((), WAITING, tl.int32)
    while state == WAITING:
        waited_ns = globaltimer() - start_ns
        # A faster rank may have written the next epoch already.
        is_missing = _load_acquire(peers.received_flag_ptrs + PHASE_OFFSET) < epoch
        status = tl.load(peers.status_ptr, mask=waited_ns > _SHORT_WAIT_NS, other=0, volatile=True)
        gives_up = (status != 0) | (waited_ns > peers.timeout_ns)
        state = tl.max(tl.where(is_missing, tl.where(gives_up, FAILED, WAITING), ARRIVED))

    if state == FAILED:
        tl.store(peers.failed_epoch_ptr, epoch)
        tl.store(peers.status_ptr, _STATUS_TIMED_OUT, mask=tl.load(peers.status_ptr, volatile=True) == 0)
    return state == ARRIVED


@triton.jit(do_not_specialize=["rank", "timeout_ms"])
def _all_reduce_kernel(
    x_ptr: tl.tensor,  # [numel] in the model's dtype
    numel: int,
    slice_numel: int,
    addresses_ptr: tl.tensor,  # [NUM_RANKS] int64
    epochs_ptr: tl.tensor,  # [_MAX_PROGRAMS] int64
    failed_epoch_ptr: tl.tensor,  # [1] int64
    status_ptr: tl.tensor,  # [1] int32
    rank: int,
    timeout_ms: int,
    NUM_RANKS: tl.constexpr,
    IS_ONE_SHOT: tl.constexpr,
    BLOCK_RANKS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """Each program takes the same blocks of every slice, round-robin. The grid is (programs,), equal on all ranks.

    With IS_ONE_SHOT, `x` is one slice, and every rank sums it. Otherwise each rank sums one slice and shares the sum.
    A half of the buffer holds [NUM_RANKS, slice_numel] terms, and then in the second case as many sums.
    """
    dtype: tl.constexpr = x_ptr.dtype.element_ty
    first_start = tl.program_id(0) * BLOCK_SIZE
    stride = tl.num_programs(0) * BLOCK_SIZE
    block = tl.arange(0, BLOCK_SIZE)[None, :]
    # Each rank starts with its neighbor, so that the ranks do not all write to one GPU at once.
    ranks = (rank + 1 + tl.arange(0, BLOCK_RANKS)) % NUM_RANKS
    is_rank = tl.arange(0, BLOCK_RANKS)[:, None] < NUM_RANKS

    # The addresses never change, so they can be read before the previous kernel has ended.
    addresses = tl.load(addresses_ptr + ranks)
    own_address = tl.load(addresses_ptr + rank)
    flag_ranks = tl.arange(0, _NUM_THREADS) % NUM_RANKS
    first_flag = tl.program_id(0) * _MAX_RANKS
    peers = _Peers(
        sent_flag_ptrs=tl.load(addresses_ptr + flag_ranks).to(tl.pointer_type(tl.int64)) + first_flag + rank,
        received_flag_ptrs=own_address.to(tl.pointer_type(tl.int64)) + first_flag + flag_ranks,
        failed_epoch_ptr=failed_epoch_ptr,
        status_ptr=status_ptr,
        timeout_ns=tl.cast(timeout_ms, tl.int64) * 1_000_000,
    )
    pdl_wait()

    # A failure within this sum does not count here, since only some of the threads might see it.
    epoch = tl.load(epochs_ptr + tl.program_id(0)) + 1
    failed_epoch = tl.load(failed_epoch_ptr)
    if (failed_epoch > 0) & (failed_epoch < epoch):
        for start in range(first_start, numel, stride):
            tl.store(x_ptr + start + block, float("nan"), mask=start + block < numel)
        return

    own_ptr = _locate_half(own_address, epoch, dtype)
    sent_ptrs = _locate_half(addresses, epoch, dtype)[:, None] + rank * slice_numel
    slice_starts = ranks[:, None] * slice_numel
    sums_start = NUM_RANKS * slice_numel

    for start in range(first_start, slice_numel, stride):
        offsets = start + block
        x_offsets = offsets if IS_ONE_SHOT else slice_starts + offsets
        terms = tl.load(x_ptr + x_offsets, mask=(offsets < slice_numel) & (x_offsets < numel), other=0.0)
        tl.store(sent_ptrs + offsets, terms, mask=is_rank & (offsets < slice_numel))

    has_terms = _exchange_flags(peers, epoch, 0, NUM_RANKS)
    for start in range(first_start, slice_numel, stride):
        offsets = start + block
        sums = sum_in_rank_order(own_ptr + offsets, slice_numel, offsets < slice_numel, NUM_RANKS)
        sums = tl.where(has_terms, sums, float("nan")).to(dtype)
        if IS_ONE_SHOT:
            tl.store(x_ptr + offsets, sums, mask=offsets < numel)
        else:
            tl.store(sent_ptrs + sums_start + offsets, sums, mask=is_rank & (offsets < slice_numel))

    if not IS_ONE_SHOT:
        has_sums = _exchange_flags(peers, epoch, 1, NUM_RANKS)
        for start in range(first_start, slice_numel, stride):
            x_offsets = slice_starts + start + block
            in_bounds = is_rank & (start + block < slice_numel) & (x_offsets < numel)
            sums = tl.load(own_ptr + sums_start + x_offsets, mask=in_bounds, cache_modifier=".cg")
            tl.store(x_ptr + x_offsets, tl.where(has_sums, sums, float("nan")), mask=in_bounds)

    # Each program has a copy of the epoch, so none reads what another writes. Unused copies must advance too.
    copies = tl.program_id(0) + tl.arange(0, _MAX_PROGRAMS) * tl.num_programs(0)
    tl.store(epochs_ptr + copies, epoch, mask=copies < _MAX_PROGRAMS)


def all_reduce_in_place(x: Tensor, buffers: SymmetricBuffers) -> None:
    """Replaces `x` by the sum of all ranks' `x`. Its size must be a multiple of `SLICE_ALIGNMENT` elements."""
    assert x.is_contiguous()
    assert x.nbytes <= symmetric_memory.MAX_SUM_BYTES
    num_ranks = buffers.num_ranks
    numel = x.numel()
    # Between two ranks, slices would save no traffic.
    is_one_shot = num_ranks == 2 or x.nbytes * num_ranks <= MAX_ONE_SHOT_BYTES
    slice_numel = numel if is_one_shot else round_up(cdiv(numel, num_ranks), SLICE_ALIGNMENT)
    block_size = _BYTES_PER_BLOCK // x.itemsize
    launch(
        _all_reduce_kernel,
        (min(cdiv(slice_numel, block_size), symmetric_memory.MAX_PROGRAMS),),
        x,
        numel,
        slice_numel,
        buffers.addresses,
        buffers.epochs,
        buffers.failed_epoch,
        buffers.status,
        buffers.rank,
        buffers.timeout_ms,
        NUM_RANKS=num_ranks,
        IS_ONE_SHOT=is_one_shot,
        BLOCK_RANKS=next_power_of_2(num_ranks),
        BLOCK_SIZE=block_size,
        num_warps=_NUM_WARPS,
    )
