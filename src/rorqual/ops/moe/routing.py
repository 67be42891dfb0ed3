"""The Triton kernels and launchers that choose each token's experts, and group the assignments by expert."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from rorqual.batch.batch import Batch
from rorqual.ops.common.arithmetic import log1p
from rorqual.ops.common.launch import launch, next_power_of_2, pdl_wait
from rorqual.ops.moe.reference import ExpertAssignments, Router, Routing

# Up to this many tokens, one program routes them all and then groups their assignments, which saves a launch.
_MAX_TOKENS_GROUPED_BY_ROUTER = 4
# A token's scores are held in chunks of this many experts, so that 384 need no padding.
_CHUNK_EXPERTS = tl.constexpr(128)
_CHOSEN = tl.constexpr(-(2**31))  # This key is below that of any score.


class _AssignmentPtrs(NamedTuple):
    """The tensors of `ExpertAssignments`, as a kernel's output."""

    sorted_ids_ptr: tl.tensor  # [num_assignments] int32
    expert_offsets_ptr: tl.tensor  # [num_local_experts + 1] int32
    work_counter_ptr: tl.tensor  # [1] int32


@triton.jit
def _sqrt_softplus(logits: tl.tensor) -> tl.tensor:
    """Computes the router's scores. As in torch, softplus is the identity above 20."""
    softplus = tl.where(logits > 20, logits, log1p(tl.exp(tl.minimum(logits, 20.0))))
    return tl.sqrt_rn(softplus)


@triton.jit
def _to_ordered_keys(scores: tl.tensor) -> tl.tensor:
    """Maps float32 scores to int32 keys in the same order. A warp finds the largest integer in one instruction."""
    scores = tl.where(scores > -1e30, scores, -1e30)  # This replaces NaN, so that only valid experts are chosen.
    bits = scores.to(tl.int32, bitcast=True)
    return bits ^ ((bits >> 31) & 0x7FFFFFFF)


@triton.jit
def _choose_experts(
    logit_ptrs: tl.tensor, biases: tl.tuple, NUM_EXPERTS: tl.constexpr, TOP_K: tl.constexpr, BLOCK_TOP_K: tl.constexpr
) -> tl.tensor:
    """Returns each token's [BLOCK_TOKENS, BLOCK_TOP_K] best experts, best first. A tie goes to the lower expert.

    `logit_ptrs` is [BLOCK_TOKENS, 1], and points at the tokens' rows. `biases` has a tensor for each chunk of experts.
    """
    NUM_CHUNKS: tl.constexpr = len(biases)
    lanes = tl.arange(0, _CHUNK_EXPERTS)[None, :]
    keys: tl.tuple = ()
    for chunk in tl.static_range(NUM_CHUNKS):
        experts = lanes + chunk * _CHUNK_EXPERTS
        logits = tl.load(logit_ptrs + experts, mask=experts < NUM_EXPERTS, other=0.0)
        chunk_keys = _to_ordered_keys(_sqrt_softplus(logits) + biases[chunk])
        keys += (tl.where(experts < NUM_EXPERTS, chunk_keys, _CHOSEN),)

    topk_indices = tl.zeros((logit_ptrs.shape[0], BLOCK_TOP_K), tl.int32)
    for k in range(TOP_K):
        max_keys = keys[0]
        for chunk in tl.static_range(1, NUM_CHUNKS):
            max_keys = tl.maximum(max_keys, keys[chunk])
        best_key = tl.max(max_keys, 1, keep_dims=True)

        candidates = tl.full(max_keys.shape, NUM_EXPERTS, tl.int32)
        for chunk in tl.static_range(NUM_CHUNKS - 1, -1, -1):
            candidates = tl.where(keys[chunk] == best_key, lanes + chunk * _CHUNK_EXPERTS, candidates)
        best = tl.min(candidates, 1, keep_dims=True)
        topk_indices = tl.where(tl.arange(0, BLOCK_TOP_K)[None, :] == k, best, topk_indices)

        next_keys: tl.tuple = ()
        for chunk in tl.static_range(NUM_CHUNKS):
            next_keys += (tl.where(lanes + chunk * _CHUNK_EXPERTS == best, _CHOSEN, keys[chunk]),)
        keys = next_keys
    return topk_indices


@triton.jit
def _sum_in_order(values: tl.tensor, NUM_COLUMNS: tl.constexpr) -> tl.tensor:
    """Adds the first columns of float32 `values` from left to right, so that their layout cannot affect the bits."""
    columns = tl.arange(0, values.shape[1])[None, :]
    total = tl.zeros((values.shape[0], 1), tl.float32)
    for column in tl.static_range(NUM_COLUMNS):
        total += tl.sum(tl.where(columns == column, values, 0.0), 1, keep_dims=True)
    return total


@triton.jit
def _group_few_assignments(
    experts: tl.tensor,
    assignment_ids: tl.tensor,
    out: _AssignmentPtrs,
    NUM_EXPERTS: tl.constexpr,
    BLOCK_EXPERTS: tl.constexpr,
) -> None:
    """Groups all of a step's assignments by comparing them in pairs. Both arguments are vectors in ascending id."""
    is_listed = experts >= 0
    experts = tl.where(is_listed, experts, NUM_EXPERTS)

    keys = experts * experts.shape[0] + tl.arange(0, experts.shape[0])
    ranks = tl.sum((keys[None, :] < keys[:, None]).to(tl.int32), 1)
    tl.store(out.sorted_ids_ptr + ranks, assignment_ids, mask=is_listed)

    all_experts = tl.arange(0, BLOCK_EXPERTS)
    ends = tl.sum((experts[:, None] <= all_experts[None, :]).to(tl.int32), 0)
    tl.store(out.expert_offsets_ptr + 1 + all_experts, ends, mask=all_experts < NUM_EXPERTS)
    tl.store(out.expert_offsets_ptr, 0)
    tl.store(out.work_counter_ptr, 0)


@triton.jit(do_not_specialize=["num_tokens"])
def _route_kernel(
    logits_ptr: tl.tensor,  # [num_tokens, NUM_EXPERTS] float32
    bias_ptr: tl.tensor | None,  # [NUM_EXPERTS] float32
    hash_table_ptr: tl.tensor | None,  # [vocab_size, TOP_K] int32
    forced_ptr: tl.tensor | None,  # [num_tokens, TOP_K] int32
    routed_scaling_factor: float,
    token_ids_ptr: tl.tensor,  # [num_tokens] int32
    positions_ptr: tl.tensor,  # [num_tokens] int32
    num_tokens: int,
    topk_indices_ptr: tl.tensor,  # [num_tokens, TOP_K] int32
    topk_weights_ptr: tl.tensor,  # [num_tokens, TOP_K] float32
    assignments: _AssignmentPtrs | None,  # A launch of one program can also group the assignments.
    FIRST_LOCAL_EXPERT: tl.constexpr,
    NUM_LOCAL_EXPERTS: tl.constexpr,
    NUM_EXPERTS: tl.constexpr,
    TOP_K: tl.constexpr,
    BLOCK_TOKENS: tl.constexpr,
    BLOCK_LOCAL_EXPERTS: tl.constexpr,
    BLOCK_TOP_K: tl.constexpr,
) -> None:
    """Each program chooses and weighs the experts of BLOCK_TOKENS tokens. The grid is (token blocks,)."""
    biases: tl.tuple = ()
    if bias_ptr is not None:
        for first_expert in tl.static_range(0, NUM_EXPERTS, _CHUNK_EXPERTS):
            experts = tl.arange(0, _CHUNK_EXPERTS)[None, :] + first_expert
            biases += (tl.load(bias_ptr + experts, mask=experts < NUM_EXPERTS, other=0.0),)

    tokens = tl.program_id(0).to(tl.int64) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)[:, None]
    topk_columns = tl.arange(0, BLOCK_TOP_K)[None, :]
    mask = (tokens < num_tokens) & (topk_columns < TOP_K)
    tokens = tl.minimum(tokens, num_tokens - 1)  # Rows past the end repeat the last token, and store nothing.
    assignment_ids = tokens * TOP_K + topk_columns
    logit_ptrs = logits_ptr + tokens * NUM_EXPERTS
    is_real_token = tl.load(positions_ptr + tokens) >= 0
    if forced_ptr is not None:
        forced_indices = tl.load(forced_ptr + assignment_ids, mask=mask, other=0)

    pdl_wait()
    if hash_table_ptr is None:
        topk_indices = _choose_experts(logit_ptrs, biases, NUM_EXPERTS, TOP_K, BLOCK_TOP_K)
    else:
        token_ids = tl.load(token_ids_ptr + tokens)
        topk_indices = tl.load(hash_table_ptr + token_ids * TOP_K + topk_columns, mask=mask, other=0)
    if forced_ptr is not None:
        # Deriving zeros from the real choice keeps the compiler from removing it, since a benchmark must time it.
        topk_indices = tl.minimum(topk_indices, 0) + forced_indices

    topk_scores = _sqrt_softplus(tl.load(logit_ptrs + topk_indices))
    topk_weights = topk_scores / tl.maximum(_sum_in_order(topk_scores, TOP_K), 1e-30) * routed_scaling_factor
    tl.store(topk_weights_ptr + assignment_ids, topk_weights, mask=mask)

    local_indices = topk_indices - FIRST_LOCAL_EXPERT
    is_computed_here = mask & is_real_token & (local_indices >= 0) & (local_indices < NUM_LOCAL_EXPERTS)
    local_indices = tl.where(is_computed_here, local_indices, -1)
    tl.store(topk_indices_ptr + assignment_ids, local_indices, mask=mask)

    if assignments is not None:
        SIZE: tl.constexpr = BLOCK_TOKENS * BLOCK_TOP_K
        flat_experts = tl.reshape(local_indices, (SIZE,))
        flat_ids = tl.reshape(assignment_ids, (SIZE,))
        _group_few_assignments(flat_experts, flat_ids, assignments, NUM_LOCAL_EXPERTS, BLOCK_LOCAL_EXPERTS)


def route(logits: Tensor, router: Router, batch: Batch) -> Routing:
    num_tokens, num_experts = logits.shape
    num_local_experts = len(router.local_experts)
    topk_indices = logits.new_empty(num_tokens, router.top_k, dtype=torch.int32)
    topk_weights = logits.new_empty(num_tokens, router.top_k)

    is_grouped = num_tokens <= _MAX_TOKENS_GROUPED_BY_ROUTER
    assignments = _allocate_assignments(topk_indices, num_local_experts) if is_grouped else None
    block_tokens = _MAX_TOKENS_GROUPED_BY_ROUTER if is_grouped and num_tokens > 1 else 1
    launch(
        _route_kernel,
        (1 if is_grouped else num_tokens,),
        logits,
        router.bias,
        router.hash_table,
        router.forced,
        router.routed_scaling_factor,
        batch.token_ids,
        batch.positions,
        num_tokens,
        topk_indices,
        topk_weights,
        assignments and _build_assignment_ptrs(assignments),
        FIRST_LOCAL_EXPERT=router.local_experts.start,
        NUM_LOCAL_EXPERTS=num_local_experts,
        NUM_EXPERTS=num_experts,
        TOP_K=router.top_k,
        BLOCK_TOKENS=block_tokens,
        BLOCK_LOCAL_EXPERTS=next_power_of_2(num_local_experts),
        BLOCK_TOP_K=next_power_of_2(router.top_k),
        num_warps=4 if is_grouped else 1,
    )
    assignments = assignments or group_by_expert(topk_indices, num_local_experts)
    return Routing(topk_indices, topk_weights, assignments._replace(ep_size=num_experts // num_local_experts))


@triton.jit
def _load_quad(topk_indices_ptr: tl.tensor, first_ids: tl.tensor, is_whole: tl.tensor, end: tl.tensor) -> tl.tensor:
    """Loads the [len(first_ids), 4] experts of four assignments from each of `first_ids`, and -1 from `end` on."""
    assignment_ids = first_ids[:, None] + tl.arange(0, 4)[None, :]
    if is_whole:  # Without a mask, each four are one load.
        experts = tl.load(topk_indices_ptr + assignment_ids)
    else:
        experts = tl.load(topk_indices_ptr + assignment_ids, mask=assignment_ids < end, other=-1)
    return experts


@triton.jit(do_not_specialize=["num_assignments"])
def _group_by_expert_kernel(
    topk_indices_ptr: tl.tensor,  # [num_assignments] int32
    num_assignments: int,
    out: _AssignmentPtrs,
    NUM_THREADS: tl.constexpr,
    RUN_LENGTH: tl.constexpr,
) -> None:
    """Each program scans all assignments for those of one expert. The grid is (num_experts,).

    This needs no atomics, so the order is deterministic. Each thread takes a run of consecutive assignments at a time.
    """
    pdl_wait()
    own_expert = tl.program_id(0)
    BLOCK_SIZE: tl.constexpr = NUM_THREADS * RUN_LENGTH
    threads = tl.arange(0, NUM_THREADS)

    # The first pass counts the assignments to lower experts, which gives this expert's offset.
    lower_counts = tl.zeros((NUM_THREADS, 4), tl.int32)
    for start in range(0, num_assignments, BLOCK_SIZE):
        is_whole = start + BLOCK_SIZE <= num_assignments
        for quad in tl.static_range(RUN_LENGTH // 4):
            first_ids = start + 4 * (threads + quad * NUM_THREADS)
            experts = _load_quad(topk_indices_ptr, first_ids, is_whole, num_assignments)
            lower_counts += (experts >= 0) & (experts < own_expert)
    offset = tl.sum(lower_counts)

    for start in range(0, num_assignments, BLOCK_SIZE):
        is_whole = start + BLOCK_SIZE <= num_assignments
        run_starts = start + threads * RUN_LENGTH
        matches = tl.zeros((NUM_THREADS,), tl.int32)  # Bit i stands for the run's assignment i.
        counts = tl.zeros((NUM_THREADS,), tl.int32)
        for quad in tl.static_range(RUN_LENGTH // 4):
            is_match = _load_quad(topk_indices_ptr, run_starts + 4 * quad, is_whole, num_assignments) == own_expert
            matches += tl.sum(tl.where(is_match, 1 << (tl.arange(0, 4)[None, :] + 4 * quad), 0), 1)
            counts += tl.sum(is_match.to(tl.int32), 1)
        out_ptrs = out.sorted_ids_ptr + offset + tl.cumsum(counts, 0) - counts
        offset += tl.sum(counts)
        for i in tl.static_range(RUN_LENGTH):
            bit = (matches >> i) & 1
            tl.store(out_ptrs, run_starts + i, mask=bit != 0)
            out_ptrs += bit

    tl.store(out.expert_offsets_ptr + own_expert + 1, offset)
    if own_expert == 0:
        tl.store(out.expert_offsets_ptr, 0)
        tl.store(out.work_counter_ptr, 0)


def group_by_expert(topk_indices: Tensor, num_experts: int) -> ExpertAssignments:
    assignments = _allocate_assignments(topk_indices, num_experts)
    is_small = next_power_of_2(len(topk_indices)) <= 256
    launch(
        _group_by_expert_kernel,
        (num_experts,),
        topk_indices,
        topk_indices.numel(),
        _build_assignment_ptrs(assignments),
        NUM_THREADS=128 if is_small else 256,
        RUN_LENGTH=8 if is_small else 16,
        num_warps=4 if is_small else 8,
    )
    return assignments


def _allocate_assignments(topk_indices: Tensor, num_experts: int) -> ExpertAssignments:
    return ExpertAssignments(
        sorted_ids=topk_indices.new_empty(topk_indices.numel()),
        expert_offsets=topk_indices.new_empty(num_experts + 1),
        work_counter=topk_indices.new_empty(1),
        num_tokens=len(topk_indices),
    )


def _build_assignment_ptrs(assignments: ExpertAssignments) -> _AssignmentPtrs:
    return _AssignmentPtrs(assignments.sorted_ids, assignments.expert_offsets, assignments.work_counter)
