"""The Triton kernels and launchers of the MoE operations.

The host never learns which experts were chosen, so every grid is sized for the worst possible routing.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rorqual.device.target import current_target
from rorqual.ops.common.formats import Fp8Activations
from rorqual.ops.common.launch import import_sm90_kernels, launch, next_power_of_2, pdl_wait
from rorqual.ops.linear import LinearWeight
from rorqual.ops.linear.matmul_loops import (
    ActivationArgs,
    WeightArgs,
    build_activation_args,
    build_weight_args,
    choose_matmul_tiles,
    matmul_tile,
)
from rorqual.ops.moe.activations import quantize_rows, sorted_swiglu, swiglu
from rorqual.ops.moe.fp4_loop import choose_fp4_tiles, fp4_matmul_tile
from rorqual.ops.moe.reference import ExpertAssignments
from rorqual.ops.moe.routing import group_by_expert, route
from rorqual.sizes import cdiv

__all__ = ["group_by_expert", "moe_combine", "moe_down", "moe_matmul", "quantize_rows", "route", "swiglu"]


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
    x: ActivationArgs,  # [num_tokens, in_features] float or FP8, or a row for each sorted id if IS_DOWN
    weights: WeightArgs,  # [num_slots, out_features, in_features] float, FP8 or FP4
    sorted_ids_ptr: tl.tensor,  # [num_assignments] int32
    expert_offsets_ptr: tl.tensor,  # [NUM_EXPERTS + 1] int32
    slot_map_ptr: tl.tensor | None,  # [NUM_EXPERTS] int32
    out_ptr: tl.tensor,  # [num_assignments, out_features] in the model's dtype
    IS_DOWN: tl.constexpr,
    TOP_K: tl.constexpr,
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
    x_rows = tile_start + tile_rows if IS_DOWN else assignment_ids // TOP_K
    x_mask = tile_rows < tile_size
    if weights.values_ptr.dtype.element_ty == tl.uint8:
        acc = fp4_matmul_tile(x, x_rows, x_mask, weights, slot, first_row, BLOCK_N, NUM_STAGES)
    else:
        acc = matmul_tile(x, x_rows, x_mask, weights, slot, first_row, 0, NUM_K_STEPS, BLOCK_N, NUM_STAGES)

    features = first_row + tl.arange(0, BLOCK_N)[:, None]
    out_ptrs = out_ptr + (assignment_ids[None, :].to(tl.int64) * weights.out_features + features)
    tl.store(out_ptrs, acc, mask=(tile_rows[None, :] < tile_size) & (features < weights.out_features))


def moe_matmul(x: Tensor | Fp8Activations, weights: LinearWeight, assignments: ExpertAssignments) -> Tensor:
    return _multiply(x, weights, assignments, out=None, is_down=False)


def moe_down(
    gate_up: Tensor,
    weights: LinearWeight,
    assignments: ExpertAssignments,
    topk_weights: Tensor,
    limit: float,
    fp8_group_size: int,
    out: Tensor | None = None,
) -> Tensor:
    hidden = sorted_swiglu(gate_up, limit, topk_weights, fp8_group_size, assignments)
    return _multiply(hidden, weights, assignments, out, is_down=True)


def _multiply(
    x: Tensor | Fp8Activations, weights: LinearWeight, assignments: ExpertAssignments, out: Tensor | None, is_down: bool
) -> Tensor:
    """Runs either projection. `x` has a row for each token, or comes from `sorted_swiglu` if `is_down`."""
    num_assignments = assignments.sorted_ids.shape[0]
    num_experts = assignments.expert_offsets.shape[0] - 1
    if out is None:
        out = assignments.sorted_ids.new_empty(num_assignments, weights.out_features, dtype=x.dtype)
    if weights.is_fp4:
        assert isinstance(x, Fp8Activations) and x.scales.shape[0] == 1, "FP4 experts need one scale for each row"

    # Tiles are chosen for evenly routed tokens, whose number is rounded up to a power of two.
    expected_assignments = cdiv(next_power_of_2(assignments.num_tokens) * assignments.top_k, assignments.ep_size)
    if _supports_sm90(x, weights):
        import_sm90_kernels("moe").moe_matmul(x, weights, assignments, out, expected_assignments, is_down)
        return out

    expected_per_expert = next_power_of_2(cdiv(expected_assignments, num_experts))
    if weights.is_fp4:
        tiles = choose_fp4_tiles(expected_per_expert, min(expected_assignments, num_experts), x.shape[1])
    else:
        tiles = choose_matmul_tiles(x, expected_per_expert)
    max_tiles = min(num_assignments, num_assignments // tiles.block_m + num_experts)
    launch(
        _moe_matmul_kernel,
        (cdiv(weights.out_features, tiles.block_n), max_tiles),
        build_activation_args(x),
        build_weight_args(weights, x.shape[1]),
        assignments.sorted_ids,
        assignments.expert_offsets,
        assignments.slot_map,
        out,
        IS_DOWN=is_down,
        TOP_K=assignments.top_k,
        NUM_EXPERTS=num_experts,
        BLOCK_EXPERTS=next_power_of_2(num_experts),
        BLOCK_N=tiles.block_n,
        BLOCK_M=tiles.block_m,
        NUM_STAGES=tiles.num_stages,
        num_warps=tiles.num_warps,
        # If the first projection started early, beside the shared expert, its programs would all land on a few SMs.
        pdl=is_down,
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
