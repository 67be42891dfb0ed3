"""Hopper's kernel for the indexer's scores on the paged path: decodes, drafts and prefills, in any mix.

A program is one warpgroup, and takes a share of the work as `sm90_shares` describes. A group has up to eight tokens.
Those of its tokens that belong to one sequence are a "run", and use the same block of keys once it is converted.
"""

from typing import NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from rorqual.batch.batch import Batch
from rorqual.device.target import current_target
from rorqual.ops.common.barriers import sync_warps
from rorqual.ops.common.launch import cached_constexpr, launch, pdl_wait
from rorqual.ops.common.warps import shuffle, shuffle_xor
from rorqual.ops.indexer.reference import IndexerParams
from rorqual.ops.indexer.scoring import count_scored_keys
from rorqual.ops.indexer.sm90_keys import (
    BLOCK_KEYS,
    KeyCache,
    KeyRange,
    build_tables,
    convert_block,
    find_block,
    load_block,
    prefetch_block,
    thread_indices,
)
from rorqual.ops.indexer.sm90_operands import (
    HEAD_DIM,
    RELU_GAIN,
    SHARED_LAYOUT,
    TILE_KEYS,
    acc_layout,
    add_across_pair,
    lane_indices,
    load_queries,
    sum_tile,
)
from rorqual.ops.indexer.sm90_shares import Share, find_own_blocks, find_share, finish_group
from rorqual.ops.kv_records.kernels import build_region_view
from rorqual.ops.topk import CandidateBlocks, Scores
from rorqual.ops.topk.rows import FAN_IN, ScoresView, build_candidate_shape, build_scores_view
from rorqual.sizes import cdiv

# The queries of this many tokens take 64 KiB with 64 heads, which leaves room for three programs on an SM.
_MAX_GROUP_LEN = 8
# So few tokens cannot fill the GPU, so it is quicker to score them side by side than to share their keys.
_MAX_UNGROUPED_ROWS = 16
# Launching a program that finds no work takes time too, so a small batch has fewer programs.
_MAX_PROGRAMS_PER_SM_AND_GROUP = 2
# A block's page is looked up this many blocks before it is loaded, and it is prefetched to L2 one block after that.
_LOOKAHEAD = gl.constexpr(2)
_TOKENS_PER_COPY = gl.constexpr(4)  # The queries of this many tokens are in registers on their way to shared memory.

_THREAD_LAYOUT = gl.constexpr(gl.BlockedLayout([1], [32], [4], [0]))


class _Inputs(NamedTuple):
    """The kernel's inputs. Row `i` of the scores is for token `first_token + i`."""

    q_ptr: gl.tensor  # [num_tokens, NUM_HEADS, 128] float8_e4m3fn
    head_weights_ptr: gl.tensor  # [num_tokens, NUM_HEADS] float32
    cache: KeyCache
    seq_indices_ptr: gl.tensor  # [num_tokens] int32
    positions_ptr: gl.tensor  # [num_tokens] int32
    NUM_HEADS: gl.constexpr
    TOP_K: gl.constexpr
    MAX_GROUP_LEN: gl.constexpr


class _Rows(NamedTuple):
    first_token: gl.tensor
    num_rows: gl.tensor
    group_len: gl.tensor


class _Run(NamedTuple):
    """Consecutive rows of one sequence, and the blocks of their keys that a program scores."""

    first_row: gl.tensor
    num_rows: gl.tensor
    seq_idx: gl.tensor
    max_keys: gl.tensor
    first_block: gl.tensor
    end_block: gl.tensor


@gluon.jit
def _count_keys(inputs: _Inputs, rows: _Rows, row: gl.tensor, mask: gl.tensor) -> gl.tensor:
    position = gl.load(inputs.positions_ptr + rows.first_token + row, mask=mask & (row < rows.num_rows), other=-1)
    return count_scored_keys(position, inputs.cache.COMPRESS_RATIO, inputs.cache.candidate_shape, inputs.TOP_K)


@gluon.jit
def _load_seq_indices(inputs: _Inputs, rows: _Rows, row: gl.tensor) -> gl.tensor:
    return gl.load(inputs.seq_indices_ptr + rows.first_token + row, mask=row < rows.num_rows, other=-1)


@gluon.jit
def _count_blocks(num_keys: gl.tensor) -> gl.tensor:
    return ((num_keys + BLOCK_KEYS - 1).to(gl.uint32) // BLOCK_KEYS).to(gl.int32)


@gluon.jit
def _estimate_costs(inputs: _Inputs, rows: _Rows, groups: gl.tensor) -> gl.tensor:
    """Returns the costs of some groups, in units of one block for one token."""
    first_rows = groups * rows.group_len
    costs = 0 * groups
    previous_seq_indices = costs - 1
    for offset in gl.static_range(inputs.MAX_GROUP_LEN):
        num_blocks = _count_blocks(_count_keys(inputs, rows, first_rows + offset, offset < rows.group_len))
        if inputs.MAX_GROUP_LEN > 1:
            # Converting a block costs about as much as scoring it, and a run's first token pays for that.
            seq_indices = _load_seq_indices(inputs, rows, first_rows + offset)
            num_blocks = gl.where(seq_indices != previous_seq_indices, 2 * num_blocks, num_blocks)
            previous_seq_indices = seq_indices
        costs += num_blocks
    # Even skipping a group takes time.
    return gl.where(first_rows < rows.num_rows, gl.maximum(costs, 1), 0)


@gluon.jit
def _get_key_range(rows: _Rows, run: _Run) -> KeyRange:
    last_key = gl.minimum(run.max_keys, run.end_block * BLOCK_KEYS) - 1
    return KeyRange(run.seq_idx, (rows.first_token + run.first_row).to(gl.int64), last_key)


@gluon.jit
def _score_block(
    tiles: gl.tuple,
    key_scales: gl.tensor,
    q_smem: gl.shared_memory_descriptor,
    head_weights: gl.tensor,
    block: gl.tensor,
    num_keys: gl.tensor,
    row_ptrs: gl.tuple,
    OVERLAP_TILES: gl.constexpr,
) -> None:
    """Scores the results of `convert_block` for one token, and stores the scores and their maxima."""
    zeros = gl.zeros((TILE_KEYS, head_weights.shape[0]), gl.float32, acc_layout(head_weights.shape[0]))
    q = q_smem.permute((1, 0))
    first_acc = warpgroup_mma(tiles[0], q, zeros, use_acc=False, is_async=True)
    if OVERLAP_TILES:
        second_acc = warpgroup_mma(tiles[1], q, zeros, use_acc=False, is_async=True)
    sums = sum_tile(warpgroup_mma_wait(1 if OVERLAP_TILES else 0, deps=[first_acc]), head_weights, 1)
    first_sums = add_across_pair(sums[0], sums[1], 1)
    if not OVERLAP_TILES:
        second_acc = warpgroup_mma(tiles[1], q, zeros, use_acc=False, is_async=True)
    sums = sum_tile(warpgroup_mma_wait(0, deps=[second_acc]), head_weights, 1)
    second_sums = add_across_pair(sums[0], sums[1], 1)
    scores = add_across_pair(first_sums, second_sums, 2) * key_scales

    scores_ptr, maxima_ptr = row_ptrs
    columns = block * BLOCK_KEYS + thread_indices()
    is_valid = columns < num_keys
    gl.store(scores_ptr + columns, scores, mask=is_valid)
    maxima = gl.where(is_valid, scores, -float("inf"))
    for step in gl.static_range(3):
        maxima = gl.maximum(maxima, shuffle_xor(maxima, 1 << step))
    maximum_ptrs = maxima_ptr + columns.to(gl.uint32) // FAN_IN
    gl.store(maximum_ptrs, maxima, mask=is_valid & (thread_indices() % FAN_IN == 0))


@gluon.constexpr_function
def _head_weights_layout(num_heads: int) -> gl.SharedLinearLayout:
    """A thread's heads come in pairs that are eight apart. Storing two pairs together halves its reads."""
    return gl.SharedLinearLayout([[1], [8], [2], [4], *[[1 << bit] for bit in range(4, num_heads.bit_length() - 1)]])


@gluon.jit
def _copy_queries(
    inputs: _Inputs,
    first_token: gl.tensor,
    num_tokens: gl.tensor,
    q_smem: gl.shared_memory_descriptor,
    weights_smem: gl.shared_memory_descriptor,
) -> None:
    """Copies the queries and head weights of a run to shared memory."""
    H: gl.constexpr = inputs.NUM_HEADS
    for start in range(0, num_tokens, _TOKENS_PER_COPY):
        loaded: gl.tuple = ()
        for offset in gl.static_range(_TOKENS_PER_COPY):
            token = first_token + gl.minimum(start + offset, num_tokens - 1)
            head_weights = gl.load(inputs.head_weights_ptr + token * H + gl.arange(0, H, _THREAD_LAYOUT))
            loaded += ((load_queries(inputs.q_ptr + token * H * HEAD_DIM, 0, H, 1), head_weights),)
        for offset in gl.static_range(_TOKENS_PER_COPY):
            q_smem.index(start + offset).store(loaded[offset][0])
            weights_smem.index(start + offset).store(loaded[offset][1] * (1 / RELU_GAIN))


@gluon.jit
def _score_run(scores: ScoresView, inputs: _Inputs, rows: _Rows, run: _Run, tables: gl.tuple) -> None:
    H: gl.constexpr = inputs.NUM_HEADS
    WEIGHTS_LAYOUT: gl.constexpr = gl.SliceLayout(0, acc_layout(H))
    q_smem = gl.allocate_shared_memory(gl.float8e4nv, [inputs.MAX_GROUP_LEN, H, HEAD_DIM], SHARED_LAYOUT)
    keys = _get_key_range(rows, run)
    if inputs.MAX_GROUP_LEN == 1:
        q = load_queries(inputs.q_ptr + keys.token * H * HEAD_DIM, 0, H, 1)
        head_weights = gl.load(inputs.head_weights_ptr + keys.token * H + gl.arange(0, H, WEIGHTS_LAYOUT))

    first_found = find_block(inputs.cache, keys, run.first_block)
    found: gl.tuple = ()
    for ahead in gl.static_range(_LOOKAHEAD):
        found += (find_block(inputs.cache, keys, run.first_block + 1 + ahead),)
    loaded = load_block(inputs.cache, first_found)
    for ahead in gl.static_range(_LOOKAHEAD - 1):
        prefetch_block(inputs.cache, found[ahead])

    sync_warps()  # The other warps may still be multiplying the last run's queries.
    if inputs.MAX_GROUP_LEN == 1:
        q_smem.index(0).store(q)
        head_weights *= 1 / RELU_GAIN
    else:
        weights_smem = gl.allocate_shared_memory(gl.float32, [inputs.MAX_GROUP_LEN, H], _head_weights_layout(H))
        _copy_queries(inputs, keys.token, run.num_rows, q_smem, weights_smem)
        keys_by_lane = _count_keys(inputs, rows, run.first_row + thread_indices() % inputs.MAX_GROUP_LEN, True)
    # WGMMA reads shared memory asynchronously, so every warp's stores must be fenced and finished first.
    fence_async_shared()
    sync_warps()

    first_row = run.first_row.to(gl.int64)
    first_ptrs = (
        scores.values_ptr + first_row * scores.values_stride,
        scores.maxima_ptr + first_row * scores.maxima_stride,
    )
    for block in range(run.first_block, run.end_block):
        prefetch_block(inputs.cache, found[_LOOKAHEAD - 1])
        last_found = find_block(inputs.cache, keys, block + 1 + _LOOKAHEAD)
        tiles, key_scales = convert_block(loaded, tables, H)
        loaded = load_block(inputs.cache, found[0])
        found = found[1:] + (last_found,)  # noqa: RUF005 (Triton cannot unpack into a tuple.)

        if inputs.MAX_GROUP_LEN == 1:
            _score_block(tiles, key_scales, q_smem.index(0), head_weights, block, run.max_keys, first_ptrs, False)
        else:
            row_ptrs = first_ptrs
            for row in range(run.num_rows):
                row_weights = weights_smem.index(row).load(WEIGHTS_LAYOUT)
                num_keys = shuffle(keys_by_lane, row)
                _score_block(tiles, key_scales, q_smem.index(row), row_weights, block, num_keys, row_ptrs, True)
                row_ptrs = (row_ptrs[0] + scores.values_stride, row_ptrs[1] + scores.maxima_stride)


@gluon.jit
def _find_single_run(
    inputs: _Inputs, rows: _Rows, row: gl.tensor, first_block: gl.tensor, max_blocks: gl.tensor
) -> _Run:
    """Returns a run of one token, with those of the given blocks that it has."""
    num_keys = _count_keys(inputs, rows, row, True)
    return _Run(
        first_row=row,
        num_rows=gl.to_tensor(1),
        seq_idx=_load_seq_indices(inputs, rows, row),
        max_keys=num_keys,
        first_block=first_block,
        end_block=gl.minimum(first_block + max_blocks, _count_blocks(num_keys)),
    )


@gluon.jit
def _score_group(scores: ScoresView, inputs: _Inputs, rows: _Rows, share: Share, tables: gl.tuple) -> gl.tensor:
    """Scores the same fraction of the blocks of each run of a group, and returns the group's cost."""
    cost = _estimate_costs(inputs, rows, share.group)
    lanes = lane_indices()
    first_row = share.group * rows.group_len
    num_keys = _count_keys(inputs, rows, first_row + lanes, lanes < rows.group_len)
    seq_indices = _load_seq_indices(inputs, rows, first_row + lanes)

    while gl.max(num_keys, 0) > 0:
        start = gl.min(gl.where(num_keys > 0, lanes, 32), 0)
        seq_idx = gl.max(gl.where(lanes == start, seq_indices, -1), 0)
        run_num_keys = gl.where(seq_indices == seq_idx, num_keys, 0)
        num_keys -= run_num_keys
        max_keys = gl.max(run_num_keys, 0)

        first_block, end_block = find_own_blocks(share, cost, _count_blocks(max_keys))
        run = _Run(
            first_row=first_row + start,
            num_rows=gl.max(gl.where(run_num_keys > 0, lanes + 1, 0), 0) - start,
            seq_idx=seq_idx,
            max_keys=max_keys,
            first_block=first_block,
            end_block=end_block,
        )
        if run.first_block < run.end_block:
            _score_run(scores, inputs, rows, run, tables)
    return cost


@gluon.jit
def _prefetch_run(inputs: _Inputs, rows: _Rows, run: _Run) -> None:
    """Brings the first blocks of a run into L2, and the page table's entries for them into L1."""
    if run.first_block < run.end_block:
        keys = _get_key_range(rows, run)
        found: gl.tuple = ()
        for ahead in gl.static_range(1 + _LOOKAHEAD):
            found += (find_block(inputs.cache, keys, run.first_block + ahead),)
        for ahead in gl.static_range(1 + _LOOKAHEAD):
            prefetch_block(inputs.cache, found[ahead])


@gluon.jit(do_not_specialize=["first_token", "num_rows", "group_len"])
def _score_paged_sm90_kernel(
    scores: ScoresView, inputs: _Inputs, first_token: int, num_rows: int, group_len: int
) -> None:
    """Each program scores its share of the groups. The grid has one axis."""
    rows = _Rows(first_token, num_rows, group_len if inputs.MAX_GROUP_LEN > 1 else gl.to_tensor(1))
    # In a batch of whole chunks that are equally long, a share is a whole number of blocks.
    block_cost = rows.group_len + 1 if inputs.MAX_GROUP_LEN > 1 else rows.group_len
    share = find_share(_estimate_costs, inputs, rows, gl.cdiv(num_rows, rows.group_len), block_cost)
    # A program without work leaves its SM to other kernels at once.
    EXIT_ASM: gl.constexpr = "{ .reg .pred p; setp.le.s32 p, $1, 0; @p exit; }"
    gl.inline_asm_elementwise(EXIT_ASM, "=r,r", [share.cost], dtype=gl.int32, is_pure=False, pack=1)

    # The prefetch takes a group to be one run, since a wrong guess does no harm. An earlier layer has written the
    # candidate blocks, so they too may be read before the wait.
    first_row = share.group * rows.group_len
    first_run = _find_single_run(inputs, rows, first_row, share.skipped // block_cost, share.cost // block_cost)
    _prefetch_run(inputs, rows, first_run)
    tables = build_tables()
    pdl_wait()

    while share.cost > 0:
        if inputs.MAX_GROUP_LEN == 1:
            run = _find_single_run(inputs, rows, share.group, share.skipped, share.cost)
            if run.first_block < run.end_block:
                _score_run(scores, inputs, rows, run, tables)
            cost = gl.maximum(_count_blocks(run.max_keys), 1)
        else:
            cost = _score_group(scores, inputs, rows, share, tables)
        share = finish_group(share, cost)


def score_paged(
    scores: Scores,
    q: Tensor,
    head_weights: Tensor,
    candidates: CandidateBlocks | None,
    indexer: IndexerParams,
    batch: Batch,
    first_token: int,
) -> None:
    """Launches the kernel. The arguments are those of `reference.score_paged`."""
    num_rows, row_len = scores.shape
    # When drafts are verified, all chunks are equally long, so each group is one chunk.
    group_len = min(batch.descriptor.max_query_len, _MAX_GROUP_LEN)
    if candidates is not None or num_rows <= _MAX_UNGROUPED_ROWS:
        group_len = 1
    programs_per_sm, max_registers = (4, 128) if group_len == 1 else (3, 168)
    num_sms = current_target().num_sms
    programs_per_group = min(cdiv(row_len, BLOCK_KEYS.value), _MAX_PROGRAMS_PER_SM_AND_GROUP * num_sms)

    cache = KeyCache(
        region=build_region_view(indexer.key_region, batch),
        candidate_blocks_ptr=None if candidates is None else candidates.block_indices,
        candidate_shape=build_candidate_shape(candidates),
        COMPRESS_RATIO=cached_constexpr(indexer.compress_ratio),
    )
    inputs = _Inputs(
        q_ptr=q,
        head_weights_ptr=head_weights,
        cache=cache,
        seq_indices_ptr=batch.seq_indices,
        positions_ptr=batch.positions,
        NUM_HEADS=cached_constexpr(q.shape[1]),
        TOP_K=cached_constexpr(indexer.top_k),
        MAX_GROUP_LEN=cached_constexpr(1 if group_len == 1 else _MAX_GROUP_LEN),
    )
    launch(
        _score_paged_sm90_kernel,
        (min(programs_per_sm * num_sms, cdiv(num_rows, group_len) * programs_per_group),),
        build_scores_view(scores),
        inputs,
        first_token,
        num_rows,
        group_len,
        maxnreg=max_registers,
    )
