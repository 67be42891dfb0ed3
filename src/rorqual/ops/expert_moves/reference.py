"""The reference implementations that decide which of a layer's experts are resident on the device, and move them.

Each expert is stored in exactly one location: a device slot or a host slot. When a step needs an expert that is on the
host, that expert is admitted if its usage is higher than that of the least used idle resident, and the two swap
locations. Any other missing expert is copied to a staging slot for this step, and is not cached. There is one staging
slot for each host slot.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from rorqual.ops.common.dispatch import operation

# An expert's usage is a decaying count of its assignments. It is in fixed point, so that the kernel and the reference
# implementation agree exactly, and this is the value of one assignment.
USAGE_UNIT = 1 << 16
# Usage decays by 1/e while the layer sees this many assignments for each expert. For V4-Flash that is 2,048 tokens.
USAGE_DECAY_ASSIGNMENTS = 48
# A step counts as at most this many assignments for each expert, so that one long prompt cannot erase the usage of the
# other requests.
MAX_STEP_WEIGHT = USAGE_DECAY_ASSIGNMENTS // 8


class ExpertResidency(NamedTuple):
    """One layer's state in the expert cache. The tensors are on the device, and the operations update them in place."""

    locations: Tensor  # [num_experts] int32. It is the expert's device slot, or `-1 - host_slot` if it is on the host.
    usage: Tensor  # [num_experts] int64
    # [3, at least num_experts] int32, the device slot of each expert in this step. Row 0 has all experts. Row 1 has -1
    # for the missing experts, and row 2 has -1 for all the others.
    slot_maps: Tensor
    # [1 + num_host_slots, 2] int32. Element [0, 0] is the number of moves, and each later row is the host slot and the
    # device slot of one move.
    moves: Tensor
    counters: Tensor  # [at least 3] int64, the running totals of hits, misses and moves
    first_staging_slot: int  # The staging slots come after the slots of all resident experts.


@operation
def plan_expert_moves(expert_offsets: Tensor, residency: ExpertResidency, all_staged: bool) -> None:
    """Updates usage with a step's assignments, admits and evicts experts, and lists the step's moves and slot maps.

    `expert_offsets` is [num_experts + 1] int32, from `group_by_expert`. With `all_staged`, the caller copies all of the
    host's experts to the staging slots, so there are no moves and no expert is admitted.
    """
    locations = residency.locations
    usage = residency.usage
    num_experts = len(locations)
    num_assigned = expert_offsets.diff().long()
    total_assigned = int(expert_offsets[-1])

    step_weight = min(total_assigned, MAX_STEP_WEIGHT * num_experts)
    gain = num_assigned * step_weight * USAGE_UNIT // max(total_assigned, 1)
    decay = usage * step_weight // (USAGE_DECAY_ASSIGNMENTS * num_experts)
    usage += gain - decay

    is_missing = (num_assigned > 0) & (locations < 0)
    is_idle = (num_assigned == 0) & (locations >= 0)
    is_moved = is_missing & (not all_staged)
    host_slots = -1 - locations
    device_slots = locations.where(locations >= 0, residency.first_staging_slot + host_slots)

    # The most used missing experts are paired with the least used idle ones.
    candidates = is_moved.nonzero().flatten()
    candidates = candidates[usage[candidates].argsort(descending=True, stable=True)]
    victims = is_idle.nonzero().flatten()
    victims = victims[usage[victims].argsort(stable=True)]
    for admitted, evicted in zip(candidates.tolist(), victims.tolist(), strict=False):
        if usage[admitted] > usage[evicted] + USAGE_UNIT:  # A near tie is not worth writing the evicted expert back.
            locations[[admitted, evicted]] = locations[[evicted, admitted]]
            device_slots[admitted] = locations[admitted]

    present_slots = device_slots.where(~is_missing, -1)
    missing_slots = device_slots.where(is_missing, -1)
    residency.slot_maps[:, :num_experts] = torch.stack((device_slots, present_slots, missing_slots))

    num_moves = len(candidates)
    residency.moves[0, 0] = num_moves
    residency.moves[1 : 1 + num_moves] = torch.stack((host_slots, device_slots), 1)[is_moved]

    is_hit = (num_assigned > 0) & ~is_missing
    residency.counters[:3] += torch.stack((is_hit.sum(), is_missing.sum(), is_moved.sum()))


@operation
def move_experts(device_experts: Tensor, host_experts: Tensor, residency: ExpertResidency) -> None:
    """Performs the moves that `plan_expert_moves` listed. A move to a resident's slot writes that expert back first.

    `device_experts` is [num_device_slots, expert_bytes] uint8, and `host_experts` is [num_host_slots, expert_bytes].
    """
    num_moves = int(residency.moves[0, 0])
    for host_slot, device_slot in residency.moves[1 : 1 + num_moves].tolist():
        incoming = host_experts[host_slot].clone()
        if device_slot < residency.first_staging_slot:
            host_experts[host_slot] = device_experts[device_slot]
        device_experts[device_slot] = incoming
