"""The Triton kernels and launchers of the MoE operations.

The host never learns which experts were chosen, so every grid is sized for the worst possible routing.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rorqual.device.target import current_target
from rorqual.ops.common.arithmetic import exponent_to_scale, quantize_fp8, round_to_dtype
from rorqual.ops.common.formats import Fp8Activations
from rorqual.ops.common.launch import import_sm90_kernels, launch, next_power_of_2, pdl_wait
from rorqual.ops.linear import LinearWeight
from rorqual.ops.linear.kernels import store_fp8
from rorqual.ops.linear.matmul_loops import (
    ACTIVATION_GROUP_SIZE,
    ActivationArgs,
    WeightArgs,
    allocate_fp8_activations,
    build_activation_args,
    build_weight_args,
    choose_matmul_tiles,
    matmul_tile,
)
from rorqual.ops.moe.fp4_loop import choose_fp4_tiles, fp4_matmul_tile
from rorqual.ops.moe.reference import ExpertAssignments
from rorqual.ops.moe.routing import group_by_expert, route
from rorqual.sizes import cdiv, round_up

__all__ = ["group_by_expert", "moe_combine", "moe_matmul", "quantize_rows", "route", "swiglu"]


@triton.jit
def _find_tile(
    expert_offsets_ptr: tl.tensor,
    slot_map_ptr: tl.tensor | None,
    tile_idx: tl.tensor,
    NUM_EXPERTS: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """Finds a tile, which is up to BLOCK_M assignments of one expert. Tiles are numbered in order of expert.

    Returns the expert's index in the stacked weights, the tile's offset in `sorted_ids`, and its number of assignments.
    All three are 0 beyond the last tile. BLOCK_M must be under 256.
    """
    experts = tl.arange(0, BLOCK_EXPERTS)
    offset_ptrs = expert_offsets_ptr + experts
    starts = tl.load(offset_ptrs, mask=experts < NUM_EXPERTS, other=0)
    ends = tl.load(offset_ptrs + 1, mask=experts < NUM_EXPERTS, other=0)
    slots = experts
    if slot_map_ptr is not None:
        slots = tl.load(slot_map_ptr + experts, mask=experts < NUM_EXPERTS, other=0)
        ends = tl.where(slots >= 0, ends, starts)  # A skipped expert has no tiles.

    num_tiles = tl.cdiv(ends - starts, BLOCK_M)
    first_tile = tl.cumsum(num_tiles, 0) - num_tiles
    owns_tile = (first_tile <= tile_idx) & (tile_idx < first_tile + num_tiles)
    tile_starts = starts + (tile_idx - first_tile) * BLOCK_M

    # The three results share an int64, so that one reduction selects them all.
    candidates = (tile_starts.to(tl.int64) << 32) | (slots << 8) | tl.minimum(ends - tile_starts, BLOCK_M)
    packed = tl.max(tl.where(owns_tile, candidates, 0))
    slot = packed.to(tl.int32) >> 8
    tile_start = (packed >> 32).to(tl.int32)
    tile_size = packed.to(tl.int32) & 0xFF
    return slot, tile_start, tile_size


@triton.jit
def _moe_matmul_kernel(
    x: ActivationArgs,  # [num_assignments / ASSIGNMENTS_PER_ROW, in_features] float or FP8
    weights: WeightArgs,  # [num_slots, out_features, in_features] float, FP8 or FP4
    sorted_ids_ptr: tl.tensor,  # [num_assignments] int32
    expert_offsets_ptr: tl.tensor,  # [NUM_EXPERTS + 1] int32
    slot_map_ptr: tl.tensor | None,  # [NUM_EXPERTS] int32
    out_ptr: tl.tensor,  # [num_assignments, out_features] in the model's dtype
    ASSIGNMENTS_PER_ROW: tl.constexpr,
    NUM_EXPERTS: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
    BLOCK_N: tl.constexpr,
    BLOCK_M: tl.constexpr,
    NUM_STAGES: tl.constexpr,
) -> None:
    """Each program computes BLOCK_N features for one tile of assignments. The grid is (feature tiles, max_tiles)."""
    pdl_wait()
    slot, tile_start, tile_size = _find_tile(
        expert_offsets_ptr, slot_map_ptr, tl.program_id(1), NUM_EXPERTS, BLOCK_EXPERTS, BLOCK_M
    )
    if tile_size == 0:
        return

    tile_rows = tl.arange(0, BLOCK_M)
    first_row = tl.program_id(0) * BLOCK_N
    assignment_ptrs = sorted_ids_ptr + tile_start + tile_rows
    assignment_ids = tl.load(assignment_ptrs, mask=tile_rows < tile_size, other=0)
    NUM_K_STEPS: tl.constexpr = (weights.in_features + 127) // 128
    x_rows = assignment_ids // ASSIGNMENTS_PER_ROW
    x_mask = tile_rows < tile_size
    if weights.values_ptr.dtype.element_ty == tl.uint8:
        acc = fp4_matmul_tile(x, x_rows, x_mask, weights, slot, first_row, BLOCK_N, NUM_STAGES)
    else:
        acc = matmul_tile(x, x_rows, x_mask, weights, slot, first_row, 0, NUM_K_STEPS, BLOCK_N, NUM_STAGES)

    features = first_row + tl.arange(0, BLOCK_N)[:, None]
    out_ptrs = out_ptr + (assignment_ids[None, :].to(tl.int64) * weights.out_features + features)
    tl.store(out_ptrs, acc, mask=(tile_rows[None, :] < tile_size) & (features < weights.out_features))


def moe_matmul(
    x: Tensor | Fp8Activations, weights: LinearWeight, assignments: ExpertAssignments, out: Tensor | None = None
) -> Tensor:
    num_assignments = len(assignments.sorted_ids)
    num_experts = len(assignments.expert_offsets) - 1
    num_rows, in_features = x.shape
    assignments_per_row = num_assignments // num_rows
    if out is None:
        out = assignments.sorted_ids.new_empty(num_assignments, weights.out_features, dtype=x.dtype)
    x_args = build_activation_args(x)
    weight_args = build_weight_args(weights, in_features)

    # Kernels and tiles are chosen for evenly routed tokens, whose number is rounded up to a power of two.
    top_k = num_assignments // assignments.num_tokens
    expected_assignments = cdiv(next_power_of_2(assignments.num_tokens) * top_k, assignments.ep_size)
    expected_per_expert = next_power_of_2(cdiv(expected_assignments, num_experts))

    if weights.is_fp4:
        assert isinstance(x, Fp8Activations) and len(x.scales) == 1, "FP4 experts need one scale for each row"
    if _supports_sm90(x, weights):
        sm90 = import_sm90_kernels("moe")
        sm90.moe_matmul(x_args, weight_args, assignments, out, expected_per_expert)
        return out

    if weights.is_fp4:
        tiles = choose_fp4_tiles(expected_per_expert, num_matrices=min(expected_assignments, num_experts))
    else:
        tiles = choose_matmul_tiles(x, expected_per_expert)
    max_tiles = min(num_assignments, num_assignments // tiles.block_m + num_experts)
    launch(
        _moe_matmul_kernel,
        (cdiv(weights.out_features, tiles.block_n), max_tiles),
        x_args,
        weight_args,
        assignments.sorted_ids,
        assignments.expert_offsets,
        assignments.slot_map,
        out,
        ASSIGNMENTS_PER_ROW=assignments_per_row,
        NUM_EXPERTS=num_experts,
        BLOCK_EXPERTS=next_power_of_2(num_experts),
        BLOCK_N=tiles.block_n,
        BLOCK_M=tiles.block_m,
        NUM_STAGES=tiles.num_stages,
        num_warps=tiles.num_warps,
        # If the first projection started early, beside the shared expert, its programs would all land on a few SMs.
        pdl=assignments_per_row == 1,
    )
    return out


def _supports_sm90(x: Tensor | Fp8Activations, weights: LinearWeight) -> bool:
    """Returns whether Hopper's own kernel can run this matmul. That must not depend on the batch."""
    return (
        current_target().is_hopper
        and weights.is_fp4
        and not weights.has_wide_scales
        and weights.out_features % 64 == 0
        and weights.out_features >= 128
        and x.shape[1] % 128 == 0
        and x.dtype == torch.bfloat16
    )


@triton.jit
def _store_fp8_row(x: tl.tensor, out: ActivationArgs, row: tl.tensor, WIDTH: tl.constexpr) -> None:
    """Quantizes one whole row of float32 values, padded with zeros to any shape, and stores it and its one scale."""
    channels = tl.arange(0, x.numel)
    values, exponent = quantize_fp8(tl.reshape(x, (x.numel,)))
    tl.store(out.values_ptr + row * WIDTH + channels, values, mask=channels < WIDTH)
    tl.store(out.scales_ptr + row + tl.arange(0, 1), exponent_to_scale(exponent))


def _allocate_fp8_rows(like: Tensor, width: int) -> Fp8Activations:
    """Allocates [len(like), width] FP8 values with one scale for each row, for floats of the dtype of `like`."""
    return Fp8Activations(
        values=like.new_empty(len(like), width, dtype=torch.float8_e4m3fn),
        scales=like.new_empty(1, round_up(len(like), 16), dtype=torch.float32)[:, : len(like)],
        group_size=width,
        dtype=like.dtype,
    )


@triton.jit
def _quantize_rows_kernel(
    x_ptr: tl.tensor,  # [num_rows, WIDTH] float
    out: ActivationArgs,  # [num_rows, WIDTH] FP8
    WIDTH: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """Each program quantizes one row. The grid is (num_rows,)."""
    pdl_wait()
    row = tl.program_id(0).to(tl.int64)
    channels = tl.arange(0, BLOCK_SIZE)
    x = tl.load(x_ptr + row * WIDTH + channels, mask=channels < WIDTH, other=0.0)
    _store_fp8_row(x.to(tl.float32), out, row, WIDTH)


def quantize_rows(x: Tensor) -> Fp8Activations:
    assert x.is_contiguous()
    num_rows, width = x.shape
    out = _allocate_fp8_rows(x, width)
    block_size = next_power_of_2(width)
    launch(_quantize_rows_kernel, (num_rows,), x, build_activation_args(out), WIDTH=width, BLOCK_SIZE=block_size)
    return out


@triton.jit
def _swiglu_kernel(
    gate_up_ptr: tl.tensor,  # [num_rows, 2 * WIDTH] in the model's dtype
    topk_weights_ptr: tl.tensor | None,  # [num_rows] float32
    out: ActivationArgs,  # [num_rows, WIDTH] float or FP8
    LIMIT: tl.constexpr,
    WIDTH: tl.constexpr,
    HAS_ROW_SCALES: tl.constexpr,
    BLOCK_GROUPS: tl.constexpr,
) -> None:
    """Each program computes BLOCK_GROUPS groups of 128 channels of one row. The grid is (num_rows, group blocks)."""
    pdl_wait()
    row = tl.program_id(0).to(tl.int64)
    first_group = tl.program_id(1) * BLOCK_GROUPS
    channels = (first_group + tl.arange(0, BLOCK_GROUPS)[:, None]) * 128 + tl.arange(0, 128)[None, :]
    gate_ptrs = gate_up_ptr + 2 * row * WIDTH + channels
    gate = tl.load(gate_ptrs, mask=channels < WIDTH, other=0.0).to(tl.float32)
    up_ptrs = gate_up_ptr + (2 * row + 1) * WIDTH + channels
    up = tl.load(up_ptrs, mask=channels < WIDTH, other=0.0).to(tl.float32)

    if LIMIT > 0:
        gate = tl.minimum(gate, LIMIT)
        up = tl.minimum(tl.maximum(up, -LIMIT), LIMIT)
    hidden = gate * tl.sigmoid(gate) * up
    if topk_weights_ptr is not None:
        hidden *= tl.load(topk_weights_ptr + row)

    if HAS_ROW_SCALES:
        _store_fp8_row(round_to_dtype(hidden, gate_up_ptr.dtype.element_ty), out, row, WIDTH)
    elif out.values_ptr.dtype.element_ty == tl.float8e4nv:
        store_fp8(round_to_dtype(hidden, gate_up_ptr.dtype.element_ty), out, row, first_group, WIDTH)
    else:
        tl.store(out.values_ptr + row * WIDTH + channels, hidden, mask=channels < WIDTH)


def swiglu(
    gate_up: Tensor, limit: float = 0.0, topk_weights: Tensor | None = None, fp8_group_size: int = 0
) -> Tensor | Fp8Activations:
    num_rows = len(gate_up)
    width = gate_up.shape[1] // 2
    num_groups = cdiv(width, ACTIVATION_GROUP_SIZE)
    block_groups = next_power_of_2(num_groups, maximum=16)
    has_row_scales = fp8_group_size == width and num_groups > 1
    out: Tensor | Fp8Activations
    if has_row_scales:
        out = _allocate_fp8_rows(gate_up, width)
        block_groups = next_power_of_2(num_groups)
    elif fp8_group_size:
        out = allocate_fp8_activations(gate_up, width)
    else:
        out = gate_up.new_empty(num_rows, width)
    launch(
        _swiglu_kernel,
        (num_rows, cdiv(num_groups, block_groups)),
        gate_up,
        topk_weights,
        build_activation_args(out),
        LIMIT=limit,
        WIDTH=width,
        HAS_ROW_SCALES=has_row_scales,
        BLOCK_GROUPS=block_groups,
    )
    return out


@triton.jit
def _moe_combine_kernel(
    routed_ptr: tl.tensor,  # [num_tokens * TOP_K, HIDDEN_SIZE] in the model's dtype
    shared_ptr: tl.tensor,  # [num_tokens, HIDDEN_SIZE] in the model's dtype
    topk_indices_ptr: tl.tensor,  # [num_tokens, TOP_K] int32
    out_ptr: tl.tensor,  # [num_tokens, HIDDEN_SIZE] in the model's dtype
    TOP_K: tl.constexpr,
    HIDDEN_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """Each program sums BLOCK_SIZE channels of one token's expert outputs. The grid is (num_tokens, channel blocks)."""
    pdl_wait()
    token = tl.program_id(0).to(tl.int64)
    channels = tl.program_id(1) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)

    total = tl.zeros((BLOCK_SIZE,), tl.float32)
    for k in tl.static_range(TOP_K):
        assignment = token * TOP_K + k
        routed_ptrs = routed_ptr + assignment * HIDDEN_SIZE + channels
        routed = tl.load(routed_ptrs, mask=channels < HIDDEN_SIZE).to(tl.float32)
        total += tl.where(tl.load(topk_indices_ptr + assignment) >= 0, routed, 0.0)
    total += tl.load(shared_ptr + token * HIDDEN_SIZE + channels, mask=channels < HIDDEN_SIZE).to(tl.float32)
    tl.store(out_ptr + token * HIDDEN_SIZE + channels, total, mask=channels < HIDDEN_SIZE)


def moe_combine(routed: Tensor, shared: Tensor, topk_indices: Tensor) -> Tensor:
    num_tokens, hidden_size = shared.shape
    out = torch.empty_like(shared)
    block_size = next_power_of_2(hidden_size, maximum=1024)
    launch(
        _moe_combine_kernel,
        (num_tokens, cdiv(hidden_size, block_size)),
        routed,
        shared,
        topk_indices,
        out,
        TOP_K=topk_indices.shape[1],
        HIDDEN_SIZE=hidden_size,
        BLOCK_SIZE=block_size,
    )
    return out
