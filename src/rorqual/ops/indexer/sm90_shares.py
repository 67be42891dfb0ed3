"""Divides the work of Hopper's paged scoring kernel equally among its programs, which are all resident at once.

The rows of scores are cut into groups of a few tokens. Only the device knows the contexts' lengths, so each program
estimates the cost of every group, and takes its share of the total. A share may begin and end inside a group. It then
has the same fraction of the keys of each of the group's sequences, so a poor estimate can only unbalance the work.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

_NUM_THREADS = gl.constexpr(128)


class Share(NamedTuple):
    """The work that a program has left."""

    group: gl.tensor  # The work starts in this group.
    skipped: gl.tensor  # This much of that group's cost belongs to earlier programs.
    cost: gl.tensor  # It is at most 0 if no work is left.


@gluon.jit
def _add(a: gl.tensor, b: gl.tensor) -> gl.tensor:
    return a + b


@gluon.jit
def find_share(
    estimate_costs: gl.constexpr, inputs: gl.tuple, rows: gl.tuple, num_groups: gl.tensor, unit: gl.tensor
) -> Share:
    """Returns this program's share. The first program always has one.

    Args:
        estimate_costs: A device function of `inputs`, `rows` and a tensor of groups. A cost must be positive up to the
            last group, and 0 after it.
        inputs: The kernel's inputs.
        rows: Describes the rows of the scores.
        num_groups: The number of groups.
        unit: Every share but the last is a multiple of this cost.
    """
    offsets = gl.arange(0, _NUM_THREADS, gl.BlockedLayout([1], [32], [4], [0]))
    costs = estimate_costs(inputs, rows, offsets)
    total_costs = costs
    for start in range(_NUM_THREADS, num_groups, _NUM_THREADS):
        total_costs += estimate_costs(inputs, rows, start + offsets)
    total_cost = gl.sum(total_costs, 0)

    max_cost = gl.cdiv(total_cost, gl.num_programs(0) * unit) * unit
    skipped = gl.program_id(0) * max_cost
    cost = gl.minimum(max_cost, total_cost - skipped)

    group = 0
    is_found = (num_groups == 1) | (cost <= 0)
    while not is_found:
        is_skipped = gl.associative_scan(costs, 0, _add) <= skipped
        num_skipped = gl.sum(is_skipped.to(gl.int32), 0)
        skipped -= gl.sum(gl.where(is_skipped, costs, 0), 0)
        group += num_skipped
        is_found = num_skipped < _NUM_THREADS
        if not is_found:
            costs = estimate_costs(inputs, rows, group + offsets)
    return Share(group, skipped, cost)


@gluon.jit
def find_own_blocks(share: Share, group_cost: gl.tensor, num_blocks: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """Returns the start and the end of a share's part of the blocks of keys of one sequence of its first group.

    The next program's start is computed exactly as this program's end is, so no block is left out or repeated.
    """
    blocks_per_cost = num_blocks.to(gl.float32) / group_cost
    end_cost = share.skipped + share.cost
    start = gl.fma(share.skipped.to(gl.float32), blocks_per_cost, 0.5).to(gl.int32)
    end = gl.fma(end_cost.to(gl.float32), blocks_per_cost, 0.5).to(gl.int32)
    return start, gl.where(end_cost < group_cost, end, num_blocks)


@gluon.jit
def finish_group(share: Share, group_cost: gl.tensor) -> Share:
    """Returns what is left of a share after its first group."""
    return Share(share.group + 1, 0 * share.skipped, share.cost - (group_cost - share.skipped))
