"""The kernels of `ops.experts`. The host never learns which experts were chosen."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rorqual.batch.batch import Batch
from rorqual.device.target import current_target
from rorqual.ops.common.arithmetic import log1p, round_to_dtype
from rorqual.ops.common.formats import Fp8Activations
from rorqual.ops.common.launch import import_sm90_kernels, launch, next_power_of_2, pdl_wait
from rorqual.ops.linear import LinearWeight
from rorqual.ops.linear.kernels import store_fp8
from rorqual.ops.linear.matmul_loops import (
    ActivationArgs,
    WeightArgs,
    allocate_fp8_activations,
    choose_matmul_tiles,
    make_activation_args,
    make_weight_args,
    matmul_tile,
)
from rorqual.ops.moe.reference import ExpertAssignments, Router
from rorqual.sizes import cdiv

_MIN_SM90_ASSIGNMENTS = 32  # assignments to an expert


@triton.jit
def _sqrt_softplus(logits: tl.tensor) -> tl.tensor:
    return tl.sqrt_rn(tl.where(logits > 20, logits, log1p(tl.exp(tl.minimum(logits, 20.0)))))


@triton.jit
def _route_kernel(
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
    pdl_wait()
    token, choice = tl.program_id(0).to(tl.int64), tl.arange(0, choice_block)
    logits += token * count
    if table is None:
        expert = tl.arange(0, expert_block)
        scores = _sqrt_softplus(tl.load(logits + expert, expert < count, 0.0)) + tl.load(
            bias + expert, expert < count, 0.0
        )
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
    weights = tl.where(choice < choices, _sqrt_softplus(tl.load(logits + chosen)), 0.0)
    tl.store(out_weights + place, weights / tl.maximum(tl.sum(weights), 1e-30) * scale, choice < choices)
    chosen -= first_held
    here = (tl.load(positions + token) >= 0) & (chosen >= 0) & (chosen < held)
    tl.store(out_experts + place, tl.where(here, chosen, -1), choice < choices)


def route(logits: Tensor, router: Router, batch: Batch) -> tuple[Tensor, Tensor]:
    (tokens, count), choices = logits.shape, router.top_k
    experts, weights = logits.new_empty(tokens, choices, dtype=torch.int32), logits.new_empty(tokens, choices)
    inputs = (
        logits,
        router.bias,
        router.hash_table,
        router.forced,
        router.routed_scaling_factor,
        batch.token_ids,
        batch.positions,
    )
    shape = (
        router.local_experts.start,
        len(router.local_experts),
        count,
        choices,
        next_power_of_2(count),
        next_power_of_2(choices),
    )
    launch(_route_kernel, (tokens,), *inputs, experts, weights, *shape, num_warps=1)
    return experts, weights


@triton.jit(do_not_specialize=["size"])
def _group_by_expert_kernel(
    experts: tl.tensor, size: int, order: tl.tensor, starts: tl.tensor, block: tl.constexpr
) -> None:
    """Each program finds its own expert's assignments, so the order needs no atomics and always repeats."""
    pdl_wait()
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


def group_by_expert(experts: Tensor, count: int) -> ExpertAssignments:
    order, starts = experts.new_empty(experts.numel()), experts.new_empty(count + 1)
    block, warps = (512, 2) if next_power_of_2(len(experts)) <= 256 else (4096, 8)
    launch(_group_by_expert_kernel, (count + 1,), experts, experts.numel(), order, starts, block, num_warps=warps)
    return ExpertAssignments(order, starts, len(experts))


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
def _list_tiles_kernel(
    starts: tl.tensor,
    members: tl.tensor | None,
    out: tl.tensor,
    count: tl.constexpr,
    expert_block: tl.constexpr,
    size: tl.constexpr,
) -> None:
    pdl_wait()
    found = _find_tile(starts, members, tl.program_id(0), count, expert_block, size)
    for field in tl.static_range(3):
        tl.store(out + 3 * tl.program_id(0) + field, found[field])


@triton.jit
def _moe_matmul_kernel(
    x: ActivationArgs,
    weights: WeightArgs,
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
    pdl_wait()
    expert, first, size = _find_tile(starts, members, tl.program_id(1), count, expert_block, input_block)
    if size == 0:
        return
    lane, first_row = tl.arange(0, input_block), tl.program_id(0) * row_block
    assignment = tl.load(order + first + lane, lane < size, 0)
    steps: tl.constexpr = (weights.columns + 127) // 128
    total = matmul_tile(
        x, assignment // per_input, lane < size, weights, expert, first_row, 0, steps, row_block, stages
    )
    row = first_row + tl.arange(0, row_block)[:, None]
    out += assignment[None, :].to(tl.int64) * weights.rows + row
    tl.store(out, total, (lane[None, :] < size) & (row < weights.rows))


def moe_matmul(
    x: Tensor | Fp8Activations, weights: LinearWeight, groups: ExpertAssignments, out: Tensor | None = None
) -> Tensor:
    assignments, count, rows, columns = (
        len(groups.sorted_ids),
        len(groups.expert_offsets) - 1,
        weights.out_features,
        x.shape[1],
    )
    bucket = cdiv(next_power_of_2(groups.num_tokens) * (assignments // groups.num_tokens), groups.ep_size)
    typical = next_power_of_2(cdiv(bucket, count))
    out = groups.sorted_ids.new_empty(assignments, rows, dtype=x.dtype) if out is None else out
    inputs, stack, per_input = make_activation_args(x), make_weight_args(weights, columns), assignments // x.shape[0]
    whole_blocks = weights.is_fp4 and not weights.has_wide_scales and rows % 128 == 0 and columns % 128 == 0
    if current_target().is_hopper and whole_blocks and x.dtype == torch.bfloat16 and typical >= _MIN_SM90_ASSIGNMENTS:
        kernels = import_sm90_kernels("moe")
        listed = groups.sorted_ids.new_empty(assignments // kernels.TILE + count + 1, 3)  # the last is always empty
        sizes = count, next_power_of_2(count), kernels.TILE
        launch(_list_tiles_kernel, (len(listed),), groups.expert_offsets, groups.slot_map, listed, *sizes, num_warps=1)
        kernels.multiply(inputs, stack, groups.sorted_ids, listed, out, per_input)
        return out
    tiles = choose_matmul_tiles(x, weights, typical, min(bucket, count))
    grid = cdiv(rows, tiles.rows), min(assignments, assignments // tiles.inputs + count)
    shape = per_input, count, next_power_of_2(count), tiles.rows, tiles.inputs, tiles.stages
    arguments = inputs, stack, groups.sorted_ids, groups.expert_offsets, groups.slot_map, out, *shape
    # Started early, beside the shared expert, the first product's programs would crowd onto a few multiprocessors.
    launch(_moe_matmul_kernel, grid, *arguments, num_warps=tiles.warps, pdl=per_input == 1)
    return out


@triton.jit
def _swiglu_kernel(
    gate_up: tl.tensor,
    weights: tl.tensor | None,
    out: ActivationArgs,
    limit: tl.constexpr,
    width: tl.constexpr,
    groups: tl.constexpr,
) -> None:
    pdl_wait()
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
        store_fp8(round_to_dtype(hidden, gate_up.dtype.element_ty), out, row, first, width)
    else:
        tl.store(out.data + row * width + channel, hidden, channel < width)


def swiglu(
    gate_up: Tensor, limit: float = 0.0, weights: Tensor | None = None, fp8_group_size: int = 0
) -> Tensor | Fp8Activations:
    rows, width = len(gate_up), gate_up.shape[1] // 2
    out = allocate_fp8_activations(gate_up, width) if fp8_group_size else gate_up.new_empty(rows, width)
    groups = next_power_of_2(cdiv(width, 128), maximum=16)
    launch(
        _swiglu_kernel,
        (rows, cdiv(width, 128 * groups)),
        gate_up,
        weights,
        make_activation_args(out),
        limit,
        width,
        groups,
    )
    return out


@triton.jit
def _moe_combine_kernel(
    routed: tl.tensor,
    shared: tl.tensor,
    experts: tl.tensor,
    out: tl.tensor,
    choices: tl.constexpr,
    width: tl.constexpr,
    block: tl.constexpr,
) -> None:
    pdl_wait()
    token, channel = tl.program_id(0).to(tl.int64), tl.program_id(1) * block + tl.arange(0, block)
    total = tl.zeros((block,), tl.float32)
    for choice in tl.static_range(choices):
        assignment = token * choices + choice
        values = tl.load(routed + assignment * width + channel, channel < width).to(tl.float32)
        total += tl.where(tl.load(experts + assignment) >= 0, values, 0.0)
    total += tl.load(shared + token * width + channel, channel < width).to(tl.float32)
    tl.store(out + token * width + channel, total, channel < width)


def moe_combine(routed: Tensor, shared: Tensor, experts: Tensor) -> Tensor:
    (tokens, width), out = shared.shape, torch.empty_like(shared)
    block = next_power_of_2(width, maximum=1024)
    launch(
        _moe_combine_kernel, (tokens, cdiv(width, block)), routed, shared, experts, out, experts.shape[1], width, block
    )
    return out
