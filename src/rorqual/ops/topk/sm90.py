"""Hopper's Gluon kernel for top-k selection. `kernels` explains the pyramid of maxima, and `sm90_search` the search.

One program takes a row, and its time is that of its instructions on one SM. It therefore searches as few values as it
can. At the top of the pyramid, it finds a threshold that a few more than k values reach. At each level below, it only
compares the values with that threshold, and lists those that reach it. The exact search runs once, on the last list.

A list holds at most 2 * k indices. If more values of a level reach the threshold, a search of that level raises it.
"""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from rorqual.ops.common.barriers import sync_warps
from rorqual.ops.common.launch import launch, next_power_of_2, pdl_wait
from rorqual.ops.common.warps import (
    allocate_addressable_shared,
    append_shared,
    count_bits,
    load_shared,
    load_shared_vector,
    shuffle_xor,
)
from rorqual.ops.topk.reference import CandidateBlocks, Scores
from rorqual.ops.topk.rows import (
    FAN_IN,
    CandidateShape,
    ScoresView,
    build_candidate_shape,
    build_scores_view,
    count_candidates,
    locate_level,
    to_entry_indices,
)
from rorqual.ops.topk.sm90_search import (
    LOWEST_KEY,
    SEARCH_SHARED_BYTES,
    find_highest,
    find_reaching,
    find_threshold,
    first_bits,
    get_bit,
    rank_bits,
    thread_indices,
    thread_layout,
)

# A thread takes this many indices of a list. Their blocks have 32 values, which is as many as a bitmask has bits.
_INDICES_PER_THREAD = gl.constexpr(4)
_VECTOR_LEN = gl.constexpr(4)  # One instruction loads this many floats.


@gluon.jit
def _load_vector(level_ptr: gl.tensor, level_len: gl.tensor, starts: gl.tensor) -> gl.tuple:
    """Loads four consecutive floats in each thread. Those beyond the end of the level are arbitrary."""
    layout: gl.constexpr = gl.BlockedLayout([1, 1, _VECTOR_LEN], [1, 32, 1], [gl.num_warps(), 1, 1], [2, 1, 0])
    offsets = gl.arange(0, _VECTOR_LEN, gl.SliceLayout(0, gl.SliceLayout(1, layout)))[None, :][:, None, :]
    ptrs = level_ptr + gl.minimum(starts, (level_len - 1) & -_VECTOR_LEN).to(gl.uint32)
    ptrs = gl.convert_layout(ptrs, gl.SliceLayout(2, layout))[:, :, None]
    values = gl.load(gl.multiple_of(ptrs + offsets, [16, 16, 16]))

    even, odd = gl.split(gl.reshape(values, (gl.num_warps(), 32, 2, 2)))
    first, third = gl.split(even)
    second, fourth = gl.split(odd)
    unconverted = (first, second, third, fourth)
    converted: gl.tuple = ()
    for i in gl.static_range(_VECTOR_LEN):
        converted += (gl.convert_layout(unconverted[i], thread_layout(gl.num_warps()), assert_trivial=True),)
    return converted


@gluon.jit
def _load_runs(level_ptr: gl.tensor, level_len: gl.tensor, starts: gl.tuple, RUN_LEN: gl.constexpr) -> gl.tuple:
    """Loads a run of RUN_LEN consecutive values from each of a thread's `starts`."""
    values: gl.tuple = ()
    for run in gl.static_range(len(starts)):
        for offset in gl.static_range(0, RUN_LEN, _VECTOR_LEN):
            values += _load_vector(level_ptr, level_len, starts[run] + offset)
    return values


@gluon.jit
def _find_present(level_len: gl.tensor, starts: gl.tuple, RUN_LEN: gl.constexpr) -> gl.tensor:
    """Returns the bitmask of those values of a thread's runs that are within the level."""
    present = gl.zeros_like(starts[0]).to(gl.uint32)
    for run in gl.static_range(len(starts)):
        present |= first_bits(gl.minimum(level_len - starts[run], RUN_LEN)) << (run * RUN_LEN)
    return present


@gluon.jit
def _expand_runs(starts: gl.tuple, RUN_LEN: gl.constexpr) -> gl.tuple:
    """Returns the indices of the values of a thread's runs."""
    indices: gl.tuple = ()
    for run in gl.static_range(len(starts)):
        for offset in gl.static_range(RUN_LEN):
            indices += (starts[run] + offset,)
    return indices


@gluon.jit
def _write_list(indices: gl.tuple, bitmask: gl.tensor, num_before: gl.tensor, shared: gl.tensor) -> None:
    """Replaces the list in shared memory by the indices in `bitmask`. `num_before` is from `rank_bits`."""
    # An append must wait for the one before it, so a thread interleaves the appends of several runs.
    RUN_LEN: gl.constexpr = max(len(indices) // 4, 2)
    addresses: gl.tuple = ()
    for start in gl.static_range(0, len(indices), RUN_LEN):
        num_in_earlier_runs = count_bits(bitmask & ((1 << start) - 1)) if start else 0
        addresses += (shared + SEARCH_SHARED_BYTES + 4 * (num_before + num_in_earlier_runs),)
    for offset in gl.static_range(RUN_LEN):
        next_addresses: gl.tuple = ()
        for run in gl.static_range(len(addresses)):
            is_listed = get_bit(bitmask, run * RUN_LEN + offset)
            next_addresses += (append_shared(addresses[run], indices[run * RUN_LEN + offset], is_listed),)
        addresses = next_addresses
    sync_warps()


@gluon.jit
def _read_list(shared: gl.tensor) -> gl.tuple:
    """Returns each thread's indices. Those beyond the end of the list are arbitrary."""
    return load_shared_vector(shared + SEARCH_SHARED_BYTES + 4 * _INDICES_PER_THREAD * thread_indices())


@gluon.jit
def _search_short_level(
    level_ptr: gl.tensor,
    level_len: gl.tensor,
    shared: gl.tensor,
    max_found: gl.tensor,
    TOP_K: gl.constexpr,
    RUN_LEN: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor]:
    """Lists the TOP_K to `max_found` highest values of a whole level. Returns the list's length and its threshold."""
    starts = (thread_indices() * RUN_LEN,)
    values = _load_runs(level_ptr, level_len, starts, RUN_LEN)
    present = _find_present(level_len, starts, RUN_LEN)
    lowest = gl.to_tensor(LOWEST_KEY).to(gl.uint32)
    found, threshold = find_highest(values, present, lowest, shared, TOP_K, max_found)
    num_before, list_len = rank_bits(found, shared)
    _write_list(_expand_runs(starts, RUN_LEN), found, num_before, shared)
    return list_len, threshold


@gluon.jit
def _locate_block(listed_block: gl.tensor, slot: gl.tensor, list_len: gl.tensor, level_len: gl.tensor) -> gl.tensor:
    """Returns the index of a block's first value. A `list_len` of 0 stands for a list of all blocks."""
    return FAN_IN * gl.where(slot < list_len, listed_block, gl.where(list_len == 0, slot, level_len))


@gluon.jit
def _load_blocks_transposed(
    level_ptr: gl.tensor, level_len: gl.tensor, list_len: gl.tensor, shared: gl.tensor
) -> tuple[gl.tuple, gl.tuple]:
    """Loads the listed blocks so that neighboring lanes read the same cache line. L1 serves one line in each cycle.

    A thread's four blocks are eight vectors. Among every eight lanes, vector `i` of lane `j` is what lane `i` would
    have as its vector `j`. Returns the values, and the index of each vector's first value.
    """
    threads = thread_indices()
    first_slots = (threads & -8) * _INDICES_PER_THREAD + (threads & 7) // 2
    starts: gl.tuple = ()
    for vector in gl.static_range(8):
        slots = first_slots + vector * _INDICES_PER_THREAD
        listed_blocks = load_shared(shared + SEARCH_SHARED_BYTES + 4 * slots)
        starts += (_locate_block(listed_blocks, slots, list_len, level_len) + (threads & 1) * _VECTOR_LEN,)
    values: gl.tuple = ()
    for vector in gl.static_range(8):
        values += _load_vector(level_ptr, level_len, starts[vector])
    return values, starts


@gluon.jit
def _transpose_nibbles(bitmask: gl.tensor) -> gl.tensor:
    """Moves the bits of the values that `_load_blocks_transposed` loaded to the threads whose blocks they are."""
    LOWER_HALVES: gl.constexpr = (0x0F0F0F0F, 0x00FF00FF, 0x0000FFFF)
    for step in gl.static_range(3):
        is_upper = (thread_indices() & (1 << step)) != 0
        other = shuffle_xor(bitmask, 1 << step)
        kept = gl.where(is_upper, ~LOWER_HALVES[step], LOWER_HALVES[step]).to(gl.uint32)
        bitmask = (bitmask & kept) | (gl.where(is_upper, other >> (4 << step), other << (4 << step)) & ~kept)
    return bitmask


@gluon.jit
def _estimate_threshold(
    values: gl.tuple, starts: gl.tuple, level_len: gl.tensor, shared: gl.tensor, TOP_K: gl.constexpr
) -> gl.tensor:
    """Returns a key that at least TOP_K values of a whole level reach, by a search of the maxima of its vectors."""
    maxima: gl.tuple = ()
    for i in gl.static_range(0, len(values), _VECTOR_LEN):
        maximum = gl.maximum(gl.maximum(values[i], values[i + 1]), gl.maximum(values[i + 2], values[i + 3]))
        maxima += (gl.where(starts[i // _VECTOR_LEN] + _VECTOR_LEN <= level_len, maximum, -float("inf")),)
    return find_threshold(maxima, shared, TOP_K, TOP_K + TOP_K // 4)


@gluon.jit
def _filter_level(
    level_ptr: gl.tensor,
    level_len: gl.tensor,
    list_len: gl.tensor,
    threshold: gl.tensor,
    shared: gl.tensor,
    TOP_K: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor]:
    """Lists the values of the listed blocks that reach a threshold. Returns the new list's length and its threshold.

    At the top level, `list_len` is 0, all blocks are loaded, and the threshold is estimated first.
    """
    MAX_LIST_LEN: gl.constexpr = _INDICES_PER_THREAD * 32 * gl.num_warps()
    transposed_values, vector_starts = _load_blocks_transposed(level_ptr, level_len, list_len, shared)
    listed_blocks = _read_list(shared)
    starts: gl.tuple = ()
    for i in gl.static_range(_INDICES_PER_THREAD):
        starts += (_locate_block(listed_blocks[i], _INDICES_PER_THREAD * thread_indices() + i, list_len, level_len),)
    present = _find_present(level_len, starts, FAN_IN)
    if list_len == 0:
        threshold = _estimate_threshold(transposed_values, vector_starts, level_len, shared, TOP_K)

    found = _transpose_nibbles(find_reaching(transposed_values, threshold)) & present
    num_before, list_len = rank_bits(found, shared)
    if list_len > MAX_LIST_LEN:
        values = _load_runs(level_ptr, level_len, starts, FAN_IN)
        found, threshold = find_highest(values, present, threshold, shared, TOP_K, MAX_LIST_LEN)
        num_before, list_len = rank_bits(found, shared)
    _write_list(_expand_runs(starts, FAN_IN), found, num_before, shared)
    return list_len, threshold


@gluon.jit
def _search_list(
    scores_ptr: gl.tensor, list_len: gl.tensor, threshold: gl.tensor, shared: gl.tensor, TOP_K: gl.constexpr
) -> None:
    """Shortens a list of scores to its TOP_K highest."""
    indices = _read_list(shared)
    present = first_bits(list_len - _INDICES_PER_THREAD * thread_indices())
    values: gl.tuple = ()
    for i in gl.static_range(_INDICES_PER_THREAD):
        values += (gl.load(scores_ptr + indices[i], mask=get_bit(present, i) != 0),)
    found, _ = find_highest(values, present, threshold, shared, TOP_K, TOP_K)
    num_before, _ = rank_bits(found, shared)
    _write_list(indices, found, num_before, shared)


@gluon.jit
def _store_maxima(level_ptr: gl.tensor, level_len: gl.tensor, maxima_ptr: gl.tensor) -> None:
    """Builds the next level of the pyramid."""
    BLOCK_N: gl.constexpr = _INDICES_PER_THREAD * 32 * gl.num_warps()
    layout: gl.constexpr = gl.BlockedLayout([1, FAN_IN], [32, 1], [gl.num_warps(), 1], [1, 0])
    offsets = gl.arange(0, FAN_IN, gl.SliceLayout(0, layout))[None, :]
    for start in range(0, gl.cdiv(level_len, FAN_IN), BLOCK_N):
        blocks = start + gl.arange(0, BLOCK_N, gl.SliceLayout(1, layout))
        num_remaining = (level_len - blocks * FAN_IN)[:, None]
        values = gl.load(level_ptr + blocks[:, None] * FAN_IN + offsets, mask=num_remaining > 0)
        maxima = gl.max(gl.where(offsets < num_remaining, values, -float("inf")), 1)
        gl.store(maxima_ptr + blocks, maxima, mask=blocks * FAN_IN < level_len)
    sync_warps()


@gluon.jit
def _list_highest(
    scores_ptr: gl.tensor, maxima_ptr: gl.tensor, num_scores: gl.tensor, shared: gl.tensor, TOP_K: gl.constexpr
) -> None:
    """Leaves the indices of a row's TOP_K highest scores in the list."""
    NUM_THREADS: gl.constexpr = 32 * gl.num_warps()
    level_ptr = scores_ptr
    level_len = num_scores
    level = 0
    while level_len > NUM_THREADS * _INDICES_PER_THREAD * FAN_IN:
        level += 1
        upper_level_ptr, upper_level_len = locate_level(scores_ptr, maxima_ptr, num_scores, level)
        if level > 1:
            _store_maxima(level_ptr, level_len, upper_level_ptr)
        level_ptr = upper_level_ptr
        level_len = upper_level_len

    list_len = 0
    threshold = gl.to_tensor(LOWEST_KEY).to(gl.uint32)
    max_found = gl.where(level == 0, TOP_K, TOP_K + TOP_K // 4)
    if level_len <= NUM_THREADS * 8:
        list_len, threshold = _search_short_level(level_ptr, level_len, shared, max_found, TOP_K, RUN_LEN=8)
        level -= 1
    elif level_len <= NUM_THREADS * 16:
        list_len, threshold = _search_short_level(level_ptr, level_len, shared, max_found, TOP_K, RUN_LEN=16)
        level -= 1
    while level >= 0:
        level_ptr, level_len = locate_level(scores_ptr, maxima_ptr, num_scores, level)
        list_len, threshold = _filter_level(level_ptr, level_len, list_len, threshold, shared, TOP_K)
        level -= 1
    if list_len > TOP_K:
        _search_list(scores_ptr, list_len, threshold, shared, TOP_K)


@gluon.jit(do_not_specialize_on_alignment=["num_scores_ptr", "topk_indices_ptr", "candidate_blocks_ptr"])
def _topk_sm90_kernel(
    scores: ScoresView,
    num_scores_ptr: gl.tensor,  # [num_tokens] int32
    topk_indices_ptr: gl.tensor,  # [num_tokens, TOP_K] int32
    candidate_blocks_ptr: gl.tensor | None,  # [num_tokens, MAX_BLOCKS] int32
    candidate_shape: CandidateShape,
    TOP_K: gl.constexpr,
    BLOCK_K: gl.constexpr,
    HAS_SHORT_ROWS: gl.constexpr,
) -> None:
    """Each program selects from one row. The grid is (num_tokens,). BLOCK_K is TOP_K rounded up to a power of two."""
    shared = allocate_addressable_shared(SEARCH_SHARED_BYTES + 4 * 2 * BLOCK_K)
    token = gl.program_id(0).to(gl.int64)
    scores_ptr = scores.values_ptr + token * scores.values_stride
    maxima_ptr = scores.maxima_ptr + token * scores.maxima_stride
    slots = gl.arange(0, BLOCK_K, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
    pdl_wait()

    num_scores = count_candidates(gl.load(num_scores_ptr + token), candidate_shape)
    selected = gl.where(slots < num_scores, slots, -1)  # If there are so few candidates, they are all of the entries.
    if num_scores > TOP_K:
        NUM_THREADS: gl.constexpr = 32 * gl.num_warps()
        if not HAS_SHORT_ROWS:
            _list_highest(scores_ptr, maxima_ptr, num_scores, shared, TOP_K)
        elif num_scores <= NUM_THREADS * 8:
            _search_short_level(scores_ptr, num_scores, shared, TOP_K, TOP_K, RUN_LEN=8)
        elif num_scores <= NUM_THREADS * 16:
            _search_short_level(scores_ptr, num_scores, shared, TOP_K, TOP_K, RUN_LEN=16)
        else:
            _search_short_level(scores_ptr, num_scores, shared, TOP_K, TOP_K, RUN_LEN=32)
        columns = load_shared(shared + SEARCH_SHARED_BYTES + 4 * gl.minimum(slots, TOP_K - 1))
        selected = to_entry_indices(columns, candidate_blocks_ptr, token, candidate_shape)
    gl.store(topk_indices_ptr + token * TOP_K + slots, selected, mask=slots < TOP_K)


def topk(
    scores: Scores, num_scores: Tensor, topk_indices: Tensor, candidates: CandidateBlocks | None, is_small_batch: bool
) -> None:
    """Launches Hopper's kernel. The first arguments are those of `reference.topk`."""
    num_tokens, top_k = topk_indices.shape
    block_k = next_power_of_2(top_k, minimum=128)
    # A list has 2 * block_k indices. Short rows need no list, and so a large batch of them takes half the warps.
    num_warps = 2 * block_k // (32 * _INDICES_PER_THREAD.value)
    has_short_rows = not is_small_batch and scores.shape[1] <= 8 * block_k
    launch(
        _topk_sm90_kernel,
        (num_tokens,),
        build_scores_view(scores),
        num_scores,
        topk_indices,
        None if candidates is None else candidates.block_indices,
        build_candidate_shape(candidates),
        TOP_K=top_k,
        BLOCK_K=block_k,
        HAS_SHORT_ROWS=has_short_rows,
        num_warps=num_warps // 2 if has_short_rows else num_warps,
        maxnreg=64,
    )
