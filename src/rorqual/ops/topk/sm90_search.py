"""The search with which Hopper's top-k kernel finds the highest of the values that a program holds in registers.

It is a radix search. A pass counts the values of a range in a histogram in shared memory, and narrows the range to the
bin that holds the k-th highest value. Two passes usually suffice, and five always do.

The code is written from the view of one thread. A tensor is [num_warps, 32], with one element in each thread, and a
thread's values are a tuple of such tensors. A set of those values is a bitmask, in which bit `i` stands for value `i`.
The values are in order: all those of one thread come before those of the next.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from rorqual.ops.common.barriers import sync_warps
from rorqual.ops.common.warps import (
    count_bits,
    cumsum_lanes,
    increment_shared,
    load_shared,
    load_shared_vector,
    store_shared,
)

# The search compares "keys", which are uint32 values in the order of the floats. An absent value has key 0.
LOWEST_KEY = gl.constexpr(0x007FFFFF)  # This is the key of minus infinity, and of NaN.

_BIN_BITS = gl.constexpr(8)
_NUM_BINS = gl.constexpr(1 << _BIN_BITS.value)
_BINS_PER_LANE = gl.constexpr(_NUM_BINS.value // 32)
# The first pass covers only the eight octaves below the highest value, since the k-th highest is nearly always there.
_FIRST_SPAN = gl.constexpr((8 << 23) - 1)

# These are the offsets of the search's arrays in its shared memory. The passes use three histograms in turn, so that
# one can be cleared while slower warps still read the one before. Each has one more bin, for the keys out of range.
_HISTOGRAM_BYTES = gl.constexpr(4 * _NUM_BINS.value + 16)
_WARP_MAXIMA = gl.constexpr(3 * _HISTOGRAM_BYTES.value)
_WARP_COUNTS = gl.constexpr(_WARP_MAXIMA.value + 4 * 32)
SEARCH_SHARED_BYTES = gl.constexpr(_WARP_COUNTS.value + 4 * 32)


@gluon.constexpr_function
def thread_layout(num_warps: int) -> gl.BlockedLayout:
    return gl.BlockedLayout([1, 1], [1, 32], [num_warps, 1], [1, 0])


@gluon.jit
def _lane_indices() -> gl.tensor:
    """Returns [32] int32. Every warp has a copy, so a reduction over such a tensor needs no barrier."""
    return gl.arange(0, 32, gl.SliceLayout(0, thread_layout(gl.num_warps())))


@gluon.jit
def _warp_indices() -> gl.tensor:
    return gl.arange(0, gl.num_warps(), gl.SliceLayout(1, thread_layout(gl.num_warps())))


@gluon.jit
def thread_indices() -> gl.tensor:
    return _warp_indices()[:, None] * 32 + _lane_indices()[None, :]


@gluon.jit
def first_bits(count: gl.tensor) -> gl.tensor:
    """Returns a bitmask of the first `count` values. The count may be negative, or above 32."""
    ASM: gl.constexpr = "bmsk.clamp.b32 $0, 0, $1;"
    return gl.inline_asm_elementwise(ASM, "=r,r", [gl.maximum(count, 0)], dtype=gl.uint32, is_pure=True, pack=1)


@gluon.jit
def get_bit(bitmask: gl.tensor, BIT: gl.constexpr) -> gl.tensor:
    """Clears all other bits. As assembly, a series of these becomes one instruction for every seven predicates."""
    ASM: gl.constexpr = "and.b32 $0, $1, $2;"
    return gl.inline_asm_elementwise(ASM, "=r,r,r", [bitmask, 1 << BIT], dtype=gl.uint32, is_pure=True, pack=1)


@gluon.jit
def _share_among_warps(address: gl.tensor, warp_values: gl.tensor) -> gl.tensor:
    """Gives every warp the [num_warps] int32 values of all warps, as [32] with zeros at the end."""
    store_shared(address + 4 * _warp_indices(), warp_values)
    sync_warps()
    lanes = _lane_indices()
    return gl.where(lanes < gl.num_warps(), load_shared(address + 4 * (lanes % gl.num_warps())), 0)


@gluon.jit
def rank_bits(bitmask: gl.tensor, shared: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """Returns the number of set bits in all earlier threads, and in all threads. A barrier must separate two calls."""
    counts = count_bits(bitmask)
    in_earlier_lanes = cumsum_lanes(counts) - counts
    warp_counts = _share_among_warps(shared + _WARP_COUNTS, gl.sum(counts, 1))
    is_earlier_warp = _lane_indices()[None, :] < _warp_indices()[:, None]
    in_earlier_warps = gl.sum(gl.where(is_earlier_warp, warp_counts[None, :], 0), 1)
    return in_earlier_warps[:, None] + in_earlier_lanes, gl.sum(warp_counts, 0)


@gluon.jit
def _to_key(value: gl.tensor) -> gl.tensor:
    # The maximum replaces NaN, and the addition turns -0.0 into 0.0.
    bits = (gl.maximum(value, -float("inf")) + 0.0).to(gl.int32, bitcast=True)
    return (bits ^ ((bits >> 31) | -0x80000000)).to(gl.uint32, bitcast=True)


@gluon.jit
def find_reaching(values: gl.tuple, threshold: gl.tensor) -> gl.tensor:
    """Returns a bitmask of the float32 values that reach a key. It also includes every NaN."""
    key = threshold.to(gl.int32, bitcast=True)
    negated_threshold = 0.0 - (key ^ ((~key >> 31) | -0x80000000)).to(gl.float32, bitcast=True)
    # Each step shifts the sign of a difference into the bitmask. That takes half the instructions of a comparison.
    below = gl.zeros_like(thread_indices()).to(gl.uint32)
    for i in gl.static_range(len(values) - 1, -1, -1):
        below = gl.inline_asm_elementwise(
            "{ .reg .f32 d; add.f32 d, $1, $2; shf.l.wrap.b32 $0, d, $3, 1; }",
            "=r,f,f,r",
            [values[i], negated_threshold, below],
            dtype=gl.uint32,
            is_pure=True,
            pack=1,
        )
    return ~below


@gluon.jit
def _clear_histogram(address: gl.tensor) -> None:
    bins = gl.arange(0, _NUM_BINS, gl.BlockedLayout([1], [32], [gl.num_warps()], [0]))
    store_shared(address + 4 * bins, 0)


@gluon.jit
def _find_bin(histogram: gl.tensor, num_needed: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """Finds the last bin that has fewer than `num_needed` keys before it. Returns it, and how many are missing.

    Every warp does this by itself, which saves a barrier.
    """
    first_bins = gl.arange(0, 32, gl.BlockedLayout([1], [32], [gl.num_warps()], [0])) * _BINS_PER_LANE
    counts: gl.tuple = ()
    for offset in gl.static_range(0, _BINS_PER_LANE, 4):
        counts += load_shared_vector(histogram + 4 * (first_bins + offset))
    lane_counts = counts[0]
    for i in gl.static_range(1, _BINS_PER_LANE):
        lane_counts += counts[i]
    before_lane = cumsum_lanes(lane_counts) - lane_counts

    # The wanted bin has the lowest rank: its number of missing keys times _NUM_BINS, less its index and 1. As an
    # unsigned number, that is huge if no key is missing.
    ranks = (num_needed - before_lane) * _NUM_BINS - first_bins - 1
    lowest_ranks = ranks.to(gl.uint32)
    for i in gl.static_range(1, _BINS_PER_LANE):
        ranks = gl.inline_asm_elementwise(
            "mad.lo.s32 $0, $1, $2, $3;", "=r,r,r,r", [counts[i - 1], -_NUM_BINS, ranks], gl.int32, is_pure=True, pack=1
        )
        lowest_ranks = gl.minimum(lowest_ranks, (ranks - i).to(gl.uint32))
    rank = gl.min(lowest_ranks, 0)
    return _NUM_BINS - 1 - rank % _NUM_BINS, (rank // _NUM_BINS).to(gl.int32) + 1


@gluon.jit
def _search(
    keys: gl.tuple, lowest: gl.tensor, shared: gl.tensor, TOP_K: gl.constexpr, MAX_FOUND: gl.constexpr
) -> tuple[gl.tensor, gl.tensor]:
    """Finds a threshold that TOP_K to MAX_FOUND keys reach. At least TOP_K keys must reach `lowest`.

    Returns:
        The threshold, and -1. If ties make that impossible, the threshold is the TOP_K-th highest key, and the second
        result is the number of keys equal to it that are among the TOP_K highest.
    """
    highest_keys = keys[0]
    for i in gl.static_range(1, len(keys)):
        highest_keys = gl.maximum(highest_keys, keys[i])
    _clear_histogram(shared)
    warp_maxima = _share_among_warps(shared + _WARP_MAXIMA, gl.max(highest_keys, 1))
    highest = gl.max(warp_maxima.to(gl.uint32), 0)

    # The bins count down from `high`, and have 2^shift keys each. Of the keys up to `high`, the first `num_needed` are
    # among the TOP_K highest. A key above `high` wraps around, and then counts as lower than any other.
    high = highest
    span = gl.minimum(highest - lowest, _FIRST_SPAN) | (_NUM_BINS - 1)
    top_bit = gl.inline_asm_elementwise("bfind.u32 $0, $1;", "=r,r", [span], dtype=gl.uint32, is_pure=True, pack=1)
    shift = top_bit + 1 - _BIN_BITS
    num_needed = TOP_K
    surplus = 0
    histogram = shared
    is_done = False
    while not is_done:
        for i in gl.static_range(len(keys)):
            increment_shared(histogram + 4 * gl.minimum((high - keys[i]) >> shift, _NUM_BINS))
        next_histogram = gl.where(histogram == shared + 2 * _HISTOGRAM_BYTES, shared, histogram + _HISTOGRAM_BYTES)
        _clear_histogram(next_histogram)
        sync_warps()

        bin, num_missing = _find_bin(histogram, num_needed)
        surplus = load_shared(histogram + 4 * bin) - num_missing
        histogram = next_histogram
        if surplus >= 0:
            num_needed = num_missing
            high -= bin << shift
            is_done = (surplus <= MAX_FOUND - TOP_K) | (shift == 0)
            shift = gl.where(is_done, shift, gl.maximum(shift, _BIN_BITS) - _BIN_BITS)
        else:
            # The first pass has not reached far enough down, so the next one covers all keys.
            shift = gl.to_tensor(32 - _BIN_BITS).to(gl.uint32)

    bin_span = (gl.to_tensor(1).to(gl.uint32) << shift) - 1
    return high - gl.minimum(bin_span, high - lowest), gl.where(surplus > MAX_FOUND - TOP_K, num_needed, -1)


@gluon.jit
def _find_keys_reaching(keys: gl.tuple, threshold: gl.tensor) -> gl.tensor:
    """Returns a bitmask of the keys that reach a positive threshold. Each step shifts the carry of a sum into it."""
    ASM: gl.constexpr = "{ .reg .b32 sum; add.cc.u32 sum, $1, $2; addc.u32 $0, $3, $3; }"
    found = gl.zeros_like(keys[0])
    for i in gl.static_range(len(keys) - 1, -1, -1):
        arguments = [keys[i], 0 - threshold, found]
        found = gl.inline_asm_elementwise(ASM, "=r,r,r,r", arguments, dtype=gl.uint32, is_pure=True, pack=1)
    return found


@gluon.jit
def find_threshold(values: gl.tuple, shared: gl.tensor, TOP_K: gl.constexpr, MAX_FOUND: gl.constexpr) -> gl.tensor:
    """Returns a key that at least TOP_K of the values reach, and at most MAX_FOUND unless they tie."""
    keys: gl.tuple = ()
    for i in gl.static_range(len(values)):
        keys += (_to_key(values[i]),)
    threshold, _ = _search(keys, gl.to_tensor(LOWEST_KEY).to(gl.uint32), shared, TOP_K, MAX_FOUND)
    return threshold


@gluon.jit
def find_highest(
    values: gl.tuple,
    present: gl.tensor,
    lowest: gl.tensor,
    shared: gl.tensor,
    TOP_K: gl.constexpr,
    MAX_FOUND: gl.constexpr,
) -> tuple[gl.tensor, gl.tensor]:
    """Finds the TOP_K to MAX_FOUND highest of the `present` values. Among equal values, the earliest wins.

    At least TOP_K of them must reach the key `lowest`. Returns their bitmask, and a key that they all reach.
    """
    keys: gl.tuple = ()
    for i in gl.static_range(len(values)):
        keys += (gl.where(get_bit(present, i) != 0, _to_key(values[i]), 0),)
    threshold, num_ties = _search(keys, lowest, shared, TOP_K, MAX_FOUND)
    found = _find_keys_reaching(keys, threshold)

    if num_ties >= 0:
        tied = found & ~_find_keys_reaching(keys, threshold + 1)
        num_earlier_ties, _ = rank_bits(tied, shared)
        # Each step clears the lowest set bit of a tie that is allowed, so that the others remain.
        for step in range(len(keys)):
            tied = gl.where(num_earlier_ties + step < num_ties, tied & (tied - 1), tied)
        found ^= tied
        sync_warps()
    return found, threshold
