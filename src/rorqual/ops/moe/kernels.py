"""The Triton kernels and launchers of the MoE operations.

The host never learns which experts were chosen, so every grid is sized for the worst possible routing.
"""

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
from rorqual.ops.moe.reference import ExpertAssignments, Router
from rorqual.sizes import cdiv

_MIN_SM90_ASSIGNMENTS = 32  # Hopper's own kernel takes over when an expert has about this many assignments.


@triton.jit
def _sqrt_softplus(logits: tl.tensor) -> tl.tensor:
    """Computes the router's scores. As in torch, softplus is the identity above 20."""
    softplus = tl.where(logits > 20, logits, log1p(tl.exp(tl.minimum(logits, 20.0))))
    return tl.sqrt_rn(softplus)


@triton.jit
def _route_kernel(
    logits_ptr: tl.tensor,  # [num_tokens, NUM_EXPERTS] float32
    bias_ptr: tl.tensor | None,  # [NUM_EXPERTS] float32
    hash_table_ptr: tl.tensor | None,  # [vocab_size, TOP_K] int32
    forced_ptr: tl.tensor | None,  # [num_tokens, TOP_K] int32
    routed_scaling_factor: float,
    token_ids_ptr: tl.tensor,  # [num_tokens] int32
    positions_ptr: tl.tensor,  # [num_tokens] int32
    topk_indices_ptr: tl.tensor,  # [num_tokens, TOP_K] int32
    topk_weights_ptr: tl.tensor,  # [num_tokens, TOP_K] float32
    FIRST_LOCAL_EXPERT: tl.constexpr,
    NUM_LOCAL_EXPERTS: tl.constexpr,
    NUM_EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
    BLOCK_TOP_K: tl.constexpr,
) -> None:
    """Each program chooses the experts of one token, and computes their weights. The grid is (num_tokens,)."""
    pdl_wait()
    token = tl.program_id(0).to(tl.int64)
    topk_columns = tl.arange(0, BLOCK_TOP_K)
    logits_ptr += token * NUM_EXPERTS

    if hash_table_ptr is None:
        experts = tl.arange(0, BLOCK_EXPERTS)
        logit_ptrs = logits_ptr + experts
        scores = _sqrt_softplus(tl.load(logit_ptrs, mask=experts < NUM_EXPERTS, other=0.0))
        scores += tl.load(bias_ptr + experts, mask=experts < NUM_EXPERTS, other=0.0)
        scores = tl.where(scores > -1e30, scores, -1e30)  # This replaces NaN, so that only valid experts are chosen.
        scores = tl.where(experts < NUM_EXPERTS, scores, -float("inf"))
        topk_indices = tl.zeros((BLOCK_TOP_K,), tl.int32)
        for i in tl.static_range(TOP_K):
            best = tl.argmax(scores, 0, tie_break_left=True)
            topk_indices = tl.where(topk_columns == i, best, topk_indices)
            scores = tl.where(experts == best, -float("inf"), scores)
    else:
        token_id = tl.load(token_ids_ptr + token)
        hash_ptrs = hash_table_ptr + token_id * TOP_K + topk_columns
        topk_indices = tl.load(hash_ptrs, mask=topk_columns < TOP_K, other=0)

    assignment_ids = token * TOP_K + topk_columns
    if forced_ptr is not None:
        # Deriving zeros from the real choice keeps the compiler from removing it, since a benchmark must time it.
        zeros = tl.minimum(topk_indices, 0)
        forced_ptrs = forced_ptr + assignment_ids
        topk_indices = zeros + tl.load(forced_ptrs, mask=topk_columns < TOP_K, other=0)

    topk_scores = tl.where(topk_columns < TOP_K, _sqrt_softplus(tl.load(logits_ptr + topk_indices)), 0.0)
    topk_weights_ptrs = topk_weights_ptr + assignment_ids
    topk_weights = topk_scores / tl.maximum(tl.sum(topk_scores), 1e-30) * routed_scaling_factor
    tl.store(topk_weights_ptrs, topk_weights, mask=topk_columns < TOP_K)

    local_indices = topk_indices - FIRST_LOCAL_EXPERT
    is_real_token = tl.load(positions_ptr + token) >= 0
    is_computed_here = is_real_token & (local_indices >= 0) & (local_indices < NUM_LOCAL_EXPERTS)
    tl.store(
        topk_indices_ptr + assignment_ids, tl.where(is_computed_here, local_indices, -1), mask=topk_columns < TOP_K
    )


def route(logits: Tensor, router: Router, batch: Batch) -> tuple[Tensor, Tensor]:
    num_tokens, num_experts = logits.shape
    topk_indices = logits.new_empty(num_tokens, router.top_k, dtype=torch.int32)
    topk_weights = logits.new_empty(num_tokens, router.top_k)
    launch(
        _route_kernel,
        (num_tokens,),
        logits,
        router.bias,
        router.hash_table,
        router.forced,
        router.routed_scaling_factor,
        batch.token_ids,
        batch.positions,
        topk_indices,
        topk_weights,
        FIRST_LOCAL_EXPERT=router.local_experts.start,
        NUM_LOCAL_EXPERTS=len(router.local_experts),
        NUM_EXPERTS=num_experts,
        TOP_K=router.top_k,
        BLOCK_EXPERTS=next_power_of_2(num_experts),
        BLOCK_TOP_K=next_power_of_2(router.top_k),
        num_warps=1,
    )
    return topk_indices, topk_weights


@triton.jit(do_not_specialize=["num_assignments"])
def _group_by_expert_kernel(
    topk_indices_ptr: tl.tensor,  # [num_assignments] int32
    num_assignments: int,
    sorted_ids_ptr: tl.tensor,  # [num_assignments] int32
    expert_offsets_ptr: tl.tensor,  # [num_experts + 1] int32
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """Each program scans all assignments for those of one expert. The grid is (num_experts + 1,).

    This needs no atomics, so the order is deterministic. The last program only writes the total.
    """
    pdl_wait()
    own_expert = tl.program_id(0)
    block_offsets = tl.arange(0, BLOCK_SIZE)

    # The first pass counts the assignments to lower experts, which gives this expert's offset.
    lower_counts = tl.zeros((BLOCK_SIZE,), tl.int32)
    for start in range(0, num_assignments, BLOCK_SIZE):
        expert_ptrs = topk_indices_ptr + start + block_offsets
        experts = tl.load(expert_ptrs, mask=start + block_offsets < num_assignments, other=-1)
        lower_counts += (experts >= 0) & (experts < own_expert)
    offset = tl.sum(lower_counts)
    tl.store(expert_offsets_ptr + own_expert, offset)

    for start in range(0, num_assignments, BLOCK_SIZE):
        expert_ptrs = topk_indices_ptr + start + block_offsets
        experts = tl.load(expert_ptrs, mask=start + block_offsets < num_assignments, other=-1)
        matches = (experts == own_expert).to(tl.int32)
        out_ptrs = sorted_ids_ptr + offset + tl.cumsum(matches, 0) - 1
        tl.store(out_ptrs, start + block_offsets, mask=matches != 0)
        offset += tl.sum(matches)


def group_by_expert(topk_indices: Tensor, num_experts: int) -> ExpertAssignments:
    num_tokens = len(topk_indices)
    num_assignments = topk_indices.numel()
    sorted_ids = topk_indices.new_empty(num_assignments)
    expert_offsets = topk_indices.new_empty(num_experts + 1)
    is_small = next_power_of_2(num_tokens) <= 256
    launch(
        _group_by_expert_kernel,
        (num_experts + 1,),
        topk_indices,
        num_assignments,
        sorted_ids,
        expert_offsets,
        BLOCK_SIZE=512 if is_small else 4096,
        num_warps=2 if is_small else 8,
    )
    return ExpertAssignments(sorted_ids=sorted_ids, expert_offsets=expert_offsets, num_tokens=num_tokens)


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
def _list_tiles_kernel(
    expert_offsets_ptr: tl.tensor,  # [NUM_EXPERTS + 1] int32
    slot_map_ptr: tl.tensor | None,  # [NUM_EXPERTS] int32
    tiles_ptr: tl.tensor,  # [max_tiles, 3] int32
    NUM_EXPERTS: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
    BLOCK_M: tl.constexpr,
) -> None:
    """Each program stores the three results of `_find_tile` for one tile. The grid is (max_tiles,)."""
    pdl_wait()
    tile = _find_tile(expert_offsets_ptr, slot_map_ptr, tl.program_id(0), NUM_EXPERTS, BLOCK_EXPERTS, BLOCK_M)
    for field in tl.static_range(3):
        tl.store(tiles_ptr + 3 * tl.program_id(0) + field, tile[field])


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

    if expected_per_expert >= _MIN_SM90_ASSIGNMENTS and _supports_sm90(x, weights):
        sm90 = import_sm90_kernels("moe")
        tile_list = _list_tiles(assignments, sm90.MAX_TILE_SIZE)
        sm90.moe_matmul(x_args, weight_args, assignments.sorted_ids, tile_list, out, assignments_per_row)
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
    """Returns whether Hopper's own kernel can run this matmul."""
    return (
        current_target().is_hopper
        and weights.is_fp4
        and not weights.has_wide_scales
        and weights.out_features % 128 == 0
        and x.shape[1] % 128 == 0
        and x.dtype == torch.bfloat16
    )


def _list_tiles(assignments: ExpertAssignments, max_tile_size: int) -> Tensor:
    """Returns the [max_tiles, 3] int32 results of `_find_tile`. The last tile is always empty, and marks the end."""
    num_experts = len(assignments.expert_offsets) - 1
    max_tiles = len(assignments.sorted_ids) // max_tile_size + num_experts + 1
    tile_list = assignments.sorted_ids.new_empty(max_tiles, 3)
    launch(
        _list_tiles_kernel,
        (max_tiles,),
        assignments.expert_offsets,
        assignments.slot_map,
        tile_list,
        NUM_EXPERTS=num_experts,
        BLOCK_EXPERTS=next_power_of_2(num_experts),
        BLOCK_M=max_tile_size,
        num_warps=1,
    )
    return tile_list


@triton.jit
def _swiglu_kernel(
    gate_up_ptr: tl.tensor,  # [num_rows, 2 * WIDTH] in the model's dtype
    topk_weights_ptr: tl.tensor | None,  # [num_rows] float32
    out: ActivationArgs,  # [num_rows, WIDTH] float or FP8
    LIMIT: tl.constexpr,
    WIDTH: tl.constexpr,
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

    if out.values_ptr.dtype.element_ty == tl.float8e4nv:
        store_fp8(round_to_dtype(hidden, gate_up_ptr.dtype.element_ty), out, row, first_group, WIDTH)
    else:
        tl.store(out.values_ptr + row * WIDTH + channels, hidden, mask=channels < WIDTH)


def swiglu(
    gate_up: Tensor, limit: float = 0.0, topk_weights: Tensor | None = None, fp8_group_size: int = 0
) -> Tensor | Fp8Activations:
    num_rows = len(gate_up)
    width = gate_up.shape[1] // 2
    out = allocate_fp8_activations(gate_up, width) if fp8_group_size else gate_up.new_empty(num_rows, width)
    num_groups = cdiv(width, ACTIVATION_GROUP_SIZE)
    block_groups = next_power_of_2(num_groups, maximum=16)
    launch(
        _swiglu_kernel,
        (num_rows, cdiv(num_groups, block_groups)),
        gate_up,
        topk_weights,
        build_activation_args(out),
        LIMIT=limit,
        WIDTH=width,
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
