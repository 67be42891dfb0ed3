"""Which of a layer's experts are in device memory, and their moves to and from the host's.

Every expert has one home: a slot on the device, or a place on the host. One that a step needs from the host takes
over the slot of the least used idle expert, if it is used more, and the two change homes. Otherwise it visits a
staging slot, of which there is one for each place.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from rorqual.ops.common.dispatch import operation

USAGE_DECAY_ASSIGNMENTS = 48  # uses fade by 1/e over this many assignments for each expert: 2,048 of V4-Flash's tokens
MAX_STEP_WEIGHT = USAGE_DECAY_ASSIGNMENTS // 8  # so that one long prompt cannot erase what the other requests use
USAGE_UNIT = 1 << 16  # in fixed point, so that kernel and twin agree exactly


class ExpertResidency(NamedTuple):
    locations: Tensor  # int32 [experts]: a slot, or -1 less a place
    usage: Tensor  # int64 [experts]
    slot_maps: Tensor  # int32 [3, at least experts]: this step's slots of all; of those that are there; of the others
    moves: Tensor  # int32 [1 + places, 2]: their number, then the place and the slot of each
    counters: Tensor  # int64: hits, misses, and experts that were moved
    first_staging_slot: int  # the first of its staging slots, which come after all that are homes


@operation
def plan_expert_moves(starts: Tensor, residency: ExpertResidency, all_staged: bool) -> None:
    """Counts a step's assignments, and lists its moves. There are none if the whole host block is staged anyway."""
    homes, uses, members, moves, counts, staging = residency
    assigned, total, count = starts.diff().long(), int(starts[-1]), len(homes)
    weight = min(total, MAX_STEP_WEIGHT * count)
    uses += assigned * weight * USAGE_UNIT // max(total, 1) - uses * weight // (USAGE_DECAY_ASSIGNMENTS * count)
    missing, places = (assigned > 0) & (homes < 0), -1 - homes
    slots, moved = homes.where(homes >= 0, staging + places), missing & (not all_staged)
    [comers], [idle] = moved.nonzero().T, ((assigned == 0) & (homes >= 0)).nonzero().T
    comers, idle = comers[uses[comers].argsort(descending=True, stable=True)], idle[uses[idle].argsort(stable=True)]
    for comer, leaver in zip(comers.tolist(), idle.tolist(), strict=False):
        if uses[comer] > uses[leaver] + USAGE_UNIT:  # a near tie is not worth writing the leaver back
            homes[[comer, leaver]] = homes[[leaver, comer]]
            slots[comer] = homes[comer]
    members[:, :count] = torch.stack((slots, slots.where(~missing, -1), slots.where(missing, -1)))
    moves[0, 0], moves[1 : 1 + len(comers)] = len(comers), torch.stack((places, slots), 1)[moved]
    counts[:3] += torch.stack((((assigned > 0) & ~missing).sum(), missing.sum(), moved.sum()))


@operation
def move_experts(slots: Tensor, host: Tensor, residency: ExpertResidency) -> None:
    """Both are uint8 [experts, bytes]."""
    for place, slot in residency.moves[1 : 1 + int(residency.moves[0, 0])].tolist():
        comer = host[place].clone()
        if slot < residency.first_staging_slot:
            host[place] = slots[slot]
        slots[slot] = comer
