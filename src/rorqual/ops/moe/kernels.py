"""The kernels of `ops.experts`. The host never learns which experts were chosen."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rorqual.batch.batch import Batch
from rorqual.ops.common.arithmetic import log1p, rounded
from rorqual.ops.common.formats import Fp8
from rorqual.ops.common.launch import await_inputs, hopper, launch, on_hopper, power_of_two
from rorqual.ops.linear import Matrix
from rorqual.ops.linear.kernels import store_fp8
from rorqual.ops.linear.matmul_loops import Inputs, Stack, inputs_of, new_fp8, product_tiles, stack_of, weight_product
from rorqual.ops.moe.reference import Groups, Router
from rorqual.sizes import blocks

_FEWEST_ON_HOPPER = 32  # assignments to an expert


@triton.jit
def _affinity(logits: tl.tensor) -> tl.tensor:
    return tl.sqrt_rn(tl.where(logits > 20, logits, log1p(tl.exp(tl.minimum(logits, 20.0)))))


@triton.jit
def _route(
    logits: tl.tensor,
    bias: tl.tensor | None,
    table: tl.tensor | None,
    forced: tl.tensor | None,
    scale: float,
    token_ids: tl.tensor,
    positions: tl.tensor,
    out_experts: tl.tensor,
    out_weights: tl.tensor,
    first_held: tl.constexpr,
    held: tl.constexpr,
    count: tl.constexpr,
    choices: tl.constexpr,
    expert_block: tl.constexpr,
    choice_block: tl.constexpr,
) -> None:
    await_inputs()
    token, choice = tl.program_id(0).to(tl.int64), tl.arange(0, choice_block)
    logits += token * count
    if table is None:
        expert = tl.arange(0, expert_block)
        scores = _affinity(tl.load(logits + expert, expert < count, 0.0)) + tl.load(bias + expert, expert < count, 0.0)
        scores = tl.where(expert < count, tl.where(scores > -1e30, scores, -1e30), -float("inf"))  # NaN picks too
        chosen = tl.zeros((choice_block,), tl.int32)
        for index in tl.static_range(choices):
            best = tl.argmax(scores, 0, tie_break_left=True)
            chosen, scores = tl.where(choice == index, best, chosen), tl.where(expert == best, -float("inf"), scores)
    else:
        chosen = tl.load(table + tl.load(token_ids + token) * choices + choice, choice < choices, 0)
    place = token * choices + choice
    if forced is not None:  # written so that the compiler keeps the real choice, whose time a benchmark must count
        chosen = tl.minimum(chosen, 0) + tl.load(forced + place, choice < choices, 0)
    weights = tl.where(choice < choices, _affinity(tl.load(logits + chosen)), 0.0)
    tl.store(out_weights + place, weights / tl.maximum(tl.sum(weights), 1e-30) * scale, choice < choices)
    chosen -= first_held
    here = (tl.load(positions + token) >= 0) & (chosen >= 0) & (chosen < held)
    tl.store(out_experts + place, tl.where(here, chosen, -1), choice < choices)


def route(logits: Tensor, router: Router, batch: Batch) -> tuple[Tensor, Tensor]:
    (tokens, count), choices = logits.shape, router.choices
    experts, weights = logits.new_empty(tokens, choices, dtype=torch.int32), logits.new_empty(tokens, choices)
    inputs = logits, router.bias, router.table, router.forced, router.scale, batch.token_ids, batch.positions
    shape = router.held.start, len(router.held), count, choices, power_of_two(count), power_of_two(choices)
    launch(_route, (tokens,), *inputs, experts, weights, *shape, num_warps=1)
    return experts, weights


@triton.jit(do_not_specialize=["size"])
def _group_by_expert(experts: tl.tensor, size: int, order: tl.tensor, starts: tl.tensor, block: tl.constexpr) -> None:
    """Each program finds its own expert's assignments, so the order needs no atomics and always repeats."""
    await_inputs()
    own, lane = tl.program_id(0), tl.arange(0, block)
    earlier = tl.zeros((block,), tl.int32)
    for start in range(0, size, block):
        expert = tl.load(experts + start + lane, start + lane < size, -1)
        earlier += (expert >= 0) & (expert < own)
    place = tl.sum(earlier)
    tl.store(starts + own, place)
    for start in range(0, size, block):
        mine = (tl.load(experts + start + lane, start + lane < size, -1) == own).to(tl.int32)
        tl.store(order + place + tl.cumsum(mine, 0) - 1, start + lane, mine != 0)
        place += tl.sum(mine)


def group_by_expert(experts: Tensor, count: int) -> Groups:
    order, starts = experts.new_empty(experts.numel()), experts.new_empty(count + 1)
    block, warps = (512, 2) if power_of_two(len(experts)) <= 256 else (4096, 8)
    launch(_group_by_expert, (count + 1,), experts, experts.numel(), order, starts, block, num_warps=warps)
    return Groups(order, starts, len(experts))


@triton.jit
def _find_tile(
    starts: tl.tensor,
    members: tl.tensor | None,
    tile: tl.tensor,
    count: tl.constexpr,
    expert_block: tl.constexpr,
    size: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """A tile is up to `size` assignments of one expert. Returns its member, the first of them, and how many, or 0."""
    experts = tl.arange(0, expert_block)
    begins, ends = tl.load(starts + experts, experts < count, 0), tl.load(starts + experts + 1, experts < count, 0)
    if members is not None:
        experts = tl.load(members + experts, experts < count, 0)
        ends = tl.where(experts >= 0, ends, begins)
    tiles = tl.cdiv(ends - begins, size)
    before = tl.cumsum(tiles, 0) - tiles
    own, begins = (before <= tile) & (tile < before + tiles), begins + (tile - before) * size
    place = (begins.to(tl.int64) << 32) | (experts << 8) | tl.minimum(ends - begins, size)
    place = tl.max(tl.where(own, place, 0))  # one reduction for all three
    return place.to(tl.int32) >> 8, (place >> 32).to(tl.int32), place.to(tl.int32) & 0xFF


@triton.jit
def _list_tiles(
    starts: tl.tensor,
    members: tl.tensor | None,
    out: tl.tensor,
    count: tl.constexpr,
    expert_block: tl.constexpr,
    size: tl.constexpr,
) -> None:
    await_inputs()
    found = _find_tile(starts, members, tl.program_id(0), count, expert_block, size)
    for field in tl.static_range(3):
        tl.store(out + 3 * tl.program_id(0) + field, found[field])


@triton.jit
def _expert_matmul(
    x: Inputs,
    weights: Stack,
    order: tl.tensor,
    starts: tl.tensor,
    members: tl.tensor | None,
    out: tl.tensor,
    per_input: tl.constexpr,
    count: tl.constexpr,
    expert_block: tl.constexpr,
    row_block: tl.constexpr,
    input_block: tl.constexpr,
    stages: tl.constexpr,
) -> None:
    """The grid's second axis counts tiles, and is sized for the worst routing."""
    await_inputs()
    expert, first, size = _find_tile(starts, members, tl.program_id(1), count, expert_block, input_block)
    if size == 0:
        return
    lane, first_row = tl.arange(0, input_block), tl.program_id(0) * row_block
    assignment = tl.load(order + first + lane, lane < size, 0)
    steps: tl.constexpr = (weights.columns + 127) // 128
    total = weight_product(
        x, assignment // per_input, lane < size, weights, expert, first_row, 0, steps, row_block, stages
    )
    row = first_row + tl.arange(0, row_block)[:, None]
    out += assignment[None, :].to(tl.int64) * weights.rows + row
    tl.store(out, total, (lane[None, :] < size) & (row < weights.rows))


def expert_linear(x: Tensor | Fp8, weights: Matrix, groups: Groups, out: Tensor | None = None) -> Tensor:
    assignments, count, rows, columns = len(groups.order), len(groups.starts) - 1, weights.rows, x.shape[1]
    bucket = blocks(power_of_two(groups.tokens) * (assignments // groups.tokens), groups.ranks)
    typical = power_of_two(blocks(bucket, count))
    out = groups.order.new_empty(assignments, rows, dtype=x.dtype) if out is None else out
    inputs, stack, per_input = inputs_of(x), stack_of(weights, columns), assignments // x.shape[0]
    whole_blocks = weights.is_fp4 and not weights.wide and rows % 128 == 0 and columns % 128 == 0
    if on_hopper() and whole_blocks and x.dtype == torch.bfloat16 and typical >= _FEWEST_ON_HOPPER:
        kernels = hopper("moe")
        listed = groups.order.new_empty(assignments // kernels.TILE + count + 1, 3)  # the last is always empty
        sizes = count, power_of_two(count), kernels.TILE
        launch(_list_tiles, (len(listed),), groups.starts, groups.members, listed, *sizes, num_warps=1)
        kernels.multiply(inputs, stack, groups.order, listed, out, per_input)
        return out
    tiles = product_tiles(x, weights, typical, min(bucket, count))
    grid = blocks(rows, tiles.rows), min(assignments, assignments // tiles.inputs + count)
    shape = per_input, count, power_of_two(count), tiles.rows, tiles.inputs, tiles.stages
    arguments = inputs, stack, groups.order, groups.starts, groups.members, out, *shape
    # Started early, beside the shared expert, the first product's programs would crowd onto a few multiprocessors.
    launch(_expert_matmul, grid, *arguments, num_warps=tiles.warps, early=per_input == 1)
    return out


@triton.jit
def _swiglu(
    gate_up: tl.tensor,
    weights: tl.tensor | None,
    out: Inputs,
    limit: tl.constexpr,
    width: tl.constexpr,
    groups: tl.constexpr,
) -> None:
    await_inputs()
    row, first = tl.program_id(0).to(tl.int64), tl.program_id(1) * groups
    channel = (first + tl.arange(0, groups)[:, None]) * 128 + tl.arange(0, 128)[None, :]
    gate = tl.load(gate_up + 2 * row * width + channel, channel < width, 0.0).to(tl.float32)
    up = tl.load(gate_up + (2 * row + 1) * width + channel, channel < width, 0.0).to(tl.float32)
    if limit > 0:
        gate, up = tl.minimum(gate, limit), tl.minimum(tl.maximum(up, -limit), limit)
    hidden = gate * tl.sigmoid(gate) * up
    if weights is not None:
        hidden *= tl.load(weights + row)
    if out.data.dtype.element_ty == tl.float8e4nv:
        store_fp8(rounded(hidden, gate_up.dtype.element_ty), out, row, first, width)
    else:
        tl.store(out.data + row * width + channel, hidden, channel < width)


def swiglu(gate_up: Tensor, limit: float = 0.0, weights: Tensor | None = None, fp8_group: int = 0) -> Tensor | Fp8:
    rows, width = len(gate_up), gate_up.shape[1] // 2
    out = new_fp8(gate_up, width) if fp8_group else gate_up.new_empty(rows, width)
    groups = power_of_two(blocks(width, 128), highest=16)
    launch(_swiglu, (rows, blocks(width, 128 * groups)), gate_up, weights, inputs_of(out), limit, width, groups)
    return out


@triton.jit
def _sum_experts(
    routed: tl.tensor,
    shared: tl.tensor,
    experts: tl.tensor,
    out: tl.tensor,
    choices: tl.constexpr,
    width: tl.constexpr,
    block: tl.constexpr,
) -> None:
    await_inputs()
    token, channel = tl.program_id(0).to(tl.int64), tl.program_id(1) * block + tl.arange(0, block)
    total = tl.zeros((block,), tl.float32)
    for choice in tl.static_range(choices):
        assignment = token * choices + choice
        values = tl.load(routed + assignment * width + channel, channel < width).to(tl.float32)
        total += tl.where(tl.load(experts + assignment) >= 0, values, 0.0)
    total += tl.load(shared + token * width + channel, channel < width).to(tl.float32)
    tl.store(out + token * width + channel, total, channel < width)


def sum_experts(routed: Tensor, shared: Tensor, experts: Tensor) -> Tensor:
    (tokens, width), out = shared.shape, torch.empty_like(shared)
    block = power_of_two(width, highest=1024)
    launch(_sum_experts, (tokens, blocks(width, block)), routed, shared, experts, out, experts.shape[1], width, block)
    return out
