"""The kernels of `ops.residency`. The host never learns what was missing."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rorqual.ops.common.launch import launch, next_power_of_2, pdl_wait
from rorqual.ops.expert_moves.reference import MAX_STEP_WEIGHT, USAGE_DECAY_ASSIGNMENTS, USAGE_UNIT, ExpertResidency

_MEMORY, _HEAVIEST_STEP, _USE = (
    tl.constexpr(USAGE_DECAY_ASSIGNMENTS),
    tl.constexpr(MAX_STEP_WEIGHT),
    tl.constexpr(USAGE_UNIT),
)
_NOBODY = tl.constexpr(1 << 62)
# Enough bytes in flight to fill PCIe, from few enough programs to leave the GPU to the experts that are there.
_MOVERS, _MOVED_WORDS, _MOVER_WARPS = 8, 8192, 8


@triton.jit(do_not_specialize=["staging", "all_staged"])
def _plan_expert_moves_kernel(
    starts: tl.tensor,
    out_homes: tl.tensor,
    out_uses: tl.tensor,
    members: tl.tensor,
    moves: tl.tensor,
    counts: tl.tensor,
    staging: int,
    all_staged: int,
    count: tl.constexpr,
    stride: tl.constexpr,
    block: tl.constexpr,
) -> None:
    pdl_wait()
    expert = tl.arange(0, block)
    live, total = expert < count, tl.load(starts + count).to(tl.int64)
    assigned = tl.load(starts + expert + 1, live, 0) - tl.load(starts + expert, live, 0)
    homes, uses = tl.load(out_homes + expert, live, -1), tl.load(out_uses + expert, live, 0)
    weight = tl.minimum(total, _HEAVIEST_STEP * count)
    uses += assigned * weight * _USE // tl.maximum(total, 1) - uses * weight // (_MEMORY * count)
    missing, places = (assigned > 0) & (homes < 0), -1 - homes
    slots, moved = tl.where(homes >= 0, homes, staging + places), missing & (all_staged == 0)
    # Ties go to the lowest expert.
    comers = tl.where(moved, uses * block + (block - 1 - expert), 0)
    idle = tl.where((assigned == 0) & (homes >= 0), uses * block + expert, _NOBODY)
    best, worst = tl.max(comers), tl.min(idle)
    while best // block > worst // block + _USE:
        comer, leaver = comers == best, idle == worst
        slot, place = tl.sum(tl.where(leaver, homes, 0)), tl.sum(tl.where(comer, homes, 0))
        homes, slots = tl.where(comer, slot, tl.where(leaver, place, homes)), tl.where(comer, slot, slots)
        comers, idle = tl.where(comer, 0, comers), tl.where(leaver, _NOBODY, idle)
        best, worst = tl.max(comers), tl.min(idle)
    tl.debug_barrier()  # another thread may hold a copy of what this one overwrites
    tl.store(out_homes + expert, homes, live)
    tl.store(out_uses + expert, uses, live)
    tl.store(members + expert, slots, live)
    tl.store(members + stride + expert, tl.where(missing, -1, slots), live)
    tl.store(members + 2 * stride + expert, tl.where(missing, slots, -1), live)
    number, fetched = tl.cumsum(moved.to(tl.int32), 0), tl.sum(moved.to(tl.int32))
    tl.store(moves, fetched)
    tl.store(moves + 2 * number, places, moved)
    tl.store(moves + 2 * number + 1, slots, moved)
    # The next layer may be placed at the same time.
    tl.atomic_add(counts, tl.sum(((assigned > 0) & ~missing).to(tl.int64)), sem="relaxed")
    tl.atomic_add(counts + 1, tl.sum(missing.to(tl.int64)), sem="relaxed")
    tl.atomic_add(counts + 2, fetched.to(tl.int64), sem="relaxed")


def plan_expert_moves(starts: Tensor, residency: ExpertResidency, all_staged: bool) -> None:
    count = len(residency.locations)
    shape = count, residency.slot_maps.stride(0), next_power_of_2(count)
    launch(_plan_expert_moves_kernel, (1,), starts, *residency, int(all_staged), *shape, num_warps=4)


@triton.jit(do_not_specialize=["staging"])
def _move_experts_kernel(
    slots: tl.tensor, host: tl.tensor, moves: tl.tensor, staging: int, words: tl.constexpr, block: tl.constexpr
) -> None:
    pdl_wait()
    pieces: tl.constexpr = (words + block - 1) // block
    for item in range(tl.program_id(0), tl.load(moves) * pieces, tl.num_programs(0)):
        move, word = moves + 2 * (1 + item // pieces), item % pieces * block + tl.arange(0, block)
        slot = tl.load(move + 1)
        far, near = host + tl.load(move).to(tl.int64) * words + word, slots + slot.to(tl.int64) * words + word
        comer = tl.load(far, word < words)
        if slot < staging:
            tl.store(far, tl.load(near, word < words), word < words)
        tl.store(near, comer, word < words)


def move_experts(slots: Tensor, host: Tensor, residency: ExpertResidency) -> None:
    slots, host = slots.view(torch.int32), host.view(torch.int32)
    arguments = slots, host, residency.moves, residency.first_staging_slot, slots.shape[1], _MOVED_WORDS
    launch(_move_experts_kernel, (_MOVERS,), *arguments, num_warps=_MOVER_WARPS, pdl=False)
