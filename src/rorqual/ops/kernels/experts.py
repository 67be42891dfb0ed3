"""The kernels of `ops.experts`. The host never learns which experts were chosen."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rorqual.ops.batch import Batch
from rorqual.ops.experts import Groups, Router
from rorqual.ops.kernels.arithmetic import encode_fp8, log1p, rounded, scale_of
from rorqual.ops.kernels.launch import blocks, launch, power_of_two
from rorqual.ops.kernels.products import product_tiles, weight_product
from rorqual.ops.matrix import Matrix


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
def _expert_matmul(
    x: tl.tensor,
    values: tl.tensor,
    scales: tl.tensor | None,
    order: tl.tensor,
    starts: tl.tensor,
    out: tl.tensor,
    per_input: tl.constexpr,
    count: tl.constexpr,
    rows: tl.constexpr,
    columns: tl.constexpr,
    block: tl.constexpr,
    expert_block: tl.constexpr,
    row_block: tl.constexpr,
    input_block: tl.constexpr,
) -> None:
    """The grid's second axis counts blocks of assignments, expert after expert, and is sized for the worst routing."""
    experts, tile = tl.arange(0, expert_block), tl.program_id(1)
    begins, ends = tl.load(starts + experts, experts < count, 0), tl.load(starts + experts + 1, experts < count, 0)
    tiles = tl.cdiv(ends - begins, input_block)
    passed = tl.cumsum(tiles, 0) <= tile
    expert = tl.sum(passed.to(tl.int32))
    if expert >= count:
        return
    end = tl.load(starts + expert + 1)
    place = tl.load(starts + expert) + (tile - tl.sum(tl.where(passed, tiles, 0))) * input_block
    place += tl.arange(0, input_block)
    assignment = tl.load(order + place, place < end, 0)
    inputs, first_row = x + (assignment // per_input).to(tl.int64) * columns, tl.program_id(0) * row_block
    total = weight_product(
        inputs,
        place < end,
        values,
        scales,
        expert,
        first_row,
        0,
        (columns + 127) // 128,
        rows,
        columns,
        block,
        row_block,
    )
    row = first_row + tl.arange(0, row_block)[:, None]
    tl.store(out + assignment[None, :].to(tl.int64) * rows + row, total, (place[None, :] < end) & (row < rows))


def expert_linear(x: Tensor, weights: Matrix, groups: Groups) -> Tensor:
    assignments, count, rows = len(groups.order), len(weights.values), weights.rows
    bucket = blocks(power_of_two(groups.tokens) * (assignments // groups.tokens), groups.ranks)
    typical = power_of_two(blocks(bucket, count))
    row_block, input_block, warps, stages = product_tiles(weights, typical, min(bucket, count), x.itemsize)
    out = x.new_empty(assignments, rows)
    launch(
        _expert_matmul,
        (blocks(rows, row_block), min(assignments, assignments // input_block + count)),
        *(x, *weights, groups.order, groups.starts, out, assignments // len(x), count, rows, x.shape[1]),
        *(weights.block, power_of_two(count), row_block, input_block),
        num_warps=warps,
        num_stages=stages,
    )
    return out


@triton.jit
def _swiglu(
    gate_up: tl.tensor,
    weights: tl.tensor | None,
    out: tl.tensor,
    limit: tl.constexpr,
    to_fp8: tl.constexpr,
    width: tl.constexpr,
    group: tl.constexpr,
    groups: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64)
    channel = (tl.program_id(1) * groups + tl.arange(0, groups)[:, None]) * group + tl.arange(0, group)[None, :]
    gate = tl.load(gate_up + 2 * row * width + channel, channel < width, 0.0).to(tl.float32)
    up = tl.load(gate_up + (2 * row + 1) * width + channel, channel < width, 0.0).to(tl.float32)
    if limit > 0:
        gate, up = tl.minimum(gate, limit), tl.minimum(tl.maximum(up, -limit), limit)
    hidden = gate * tl.sigmoid(gate) * up
    if weights is not None:
        hidden *= tl.load(weights + row)
    if to_fp8:
        values, exponents = encode_fp8(rounded(hidden, out.dtype.element_ty))
        hidden = values.to(tl.float32) * scale_of(exponents)
    tl.store(out + row * width + channel, hidden, channel < width)


def swiglu(gate_up: Tensor, limit: float = 0.0, weights: Tensor | None = None, fp8_group: int = 0) -> Tensor:
    rows, width = len(gate_up), gate_up.shape[1] // 2
    out, group = gate_up.new_empty(rows, width), fp8_group or 128
    groups = power_of_two(blocks(width, group), highest=2048 // group)
    arguments = gate_up, weights, out, limit, bool(fp8_group), width, group, groups
    launch(_swiglu, (rows, blocks(width, group * groups)), *arguments)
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
