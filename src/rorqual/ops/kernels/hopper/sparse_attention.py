"""Sparse attention straight from packed records, for 64 heads of 512 channels at a time.

Each multiprocessor runs one program, whose four groups of warps pass blocks of 64 keys along: one unpacks them, one
scores them and takes the softmax, and two each sum half of the channels. Shared memory holds the queries and two
blocks, and its bandwidth is the limit.
"""

from typing import NamedTuple

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import (
    fence_async_shared,
    mbarrier,
    tma,
    warpgroup_mma,
    warpgroup_mma_wait,
)
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor

from rorqual.ops.kernels.hopper.barriers import new_barriers, signal, synchronize, wait_free, wait_full
from rorqual.ops.kernels.hopper.records import BY_RECORD, SHRINK, load_records, store_records
from rorqual.ops.kernels.key_spans import LOG2_E, Keys, Span, live_keys, locate_window, picked_entries, span_of
from rorqual.ops.kernels.launch import MULTIPROCESSORS, await_inputs, blocks, launch
from rorqual.ops.kernels.pages import View, locate
from rorqual.ops.sparse_attention import SparseAttention

_PREFETCH = gl.constexpr(True)
_SWIZZLED = gl.constexpr(gl.NVMMASharedLayout(128, 16))
_ROWS = gl.constexpr(gl.BlockedLayout([1, 8], [4, 8], [4, 1], [1, 0]))
_PAIRS = gl.constexpr(gl.BlockedLayout([1, 1], [16, 2], [4, 1], [0, 1]))
_LOGITS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16]))
_SUMS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 16]))


class _Work(NamedTuple):
    """An item is one split of one token's keys, for one block of heads."""

    queries: gl.tensor
    turn: gl.tensor
    sinks: gl.tensor
    out: gl.tensor
    statistics: gl.tensor  # written if `partial`
    items: int
    splits: int
    heads: gl.constexpr
    eps: gl.constexpr  # 0: the queries have no norm
    partial: gl.constexpr


class _Buffers(NamedTuple):
    queries: gl.shared_memory_descriptor
    keys: gl.shared_memory_descriptor
    weights: gl.shared_memory_descriptor
    decays: gl.shared_memory_descriptor  # by head: the factor for the sums so far
    inverses: gl.shared_memory_descriptor  # and for the final sums, were this block the last
    loaded: gl.shared_memory_descriptor  # barriers from here on
    unpacked: gl.shared_memory_descriptor
    weighed: gl.shared_memory_descriptor
    summed: gl.shared_memory_descriptor


@gluon.jit
def _token_and_head(work: _Work, item: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    head_blocks: gl.constexpr = (work.heads + 63) // 64
    return item // work.splits // head_blocks, item // work.splits % head_blocks * 64


@gluon.jit
def _span(keys: Keys, work: _Work, item: gl.tensor) -> Span:
    return span_of(keys, _token_and_head(work, item)[0], item % work.splits, work.splits, 64)


@gluon.jit
def _load_turn(work: _Work, token: gl.tensor) -> gl.tensor:
    return gl.load(work.turn + token * 64 + gl.arange(0, 64, gl.SliceLayout(0, _ROWS)))


@gluon.jit
def _rotated(x: gl.tensor, turn: gl.tensor, sign: gl.constexpr) -> gl.tensor:
    factors = turn[None, :].broadcast_to(64, 64)
    cos, sin = gl.split(gl.reshape(factors, (64, 32, 2)))
    even, odd = gl.split(gl.reshape(x.to(gl.float32), (64, 32, 2)))
    turned = gl.join(even * cos - odd * (sin * sign), even * (sin * sign) + odd * cos)
    return gl.convert_layout(gl.reshape(turned, (64, 64)), _ROWS, assert_trivial=True).to(gl.bfloat16)


@gluon.jit
def _publish(
    buffers: _Buffers, step: gl.tensor, words: gl.tuple, data: gl.tensor, scales: gl.tensor, view: View
) -> gl.tuple:
    """The reader fences, since a fence here would wait for the loads."""
    wait_free(buffers.summed, step)
    words = store_records(buffers.keys.index(step & 1), words, data, scales, view)
    signal(buffers.unpacked, step)
    return words


@gluon.jit
def _unpack(keys: Keys, work: _Work, buffers: _Buffers) -> None:
    """Records are read a block ahead, and picks two."""
    lane, step = gl.arange(0, 64, BY_RECORD), 0
    for item in range(gl.program_id(0), work.items, gl.num_programs(0)):
        span = _span(keys, work, item)
        first, last = gl.maximum(span.first - span.window_blocks, 0), span.last - span.window_blocks
        if keys.ratio:
            entry = picked_entries(keys, span, first * 64 + lane)
        if span.first < gl.minimum(span.last, span.window_blocks):
            recent = load_records(*locate_window(keys, span, span.first * 64 + lane), keys.window)
            for block in range(span.first, gl.minimum(span.last, span.window_blocks)):
                recent = _publish(
                    buffers, step, recent, *locate_window(keys, span, (block + 1) * 64 + lane), keys.window
                )
                step += 1
        if keys.ratio and first < last:
            data, scales = locate(keys.entries, span.row, entry, entry >= 0)
            entry = picked_entries(keys, span, (first + 1) * 64 + lane)
            words = load_records(data, scales, keys.entries)
            for block in range(first, last):
                data, scales = locate(keys.entries, span.row, entry, entry >= 0)
                entry = picked_entries(keys, span, (block + 2) * 64 + lane)
                words = _publish(buffers, step, words, data, scales, keys.entries)
                step += 1


@gluon.jit
def _prefetch_queries(work: _Work, item: gl.tensor) -> None:
    """Into L2, since shared memory has no room for them yet."""
    token, head = _token_and_head(work, gl.minimum(item, work.items - 1))
    head = gl.minimum(head + gl.arange(0, 128, gl.BlockedLayout([1], [32], [4], [0])) // 2, work.heads - 1)
    halves = (
        work.queries + (token.to(gl.int64) * work.heads + head) * 512 + gl.arange(0, 128, head.type.layout) % 2 * 256
    )
    for line in gl.static_range(4):
        gl.inline_asm_elementwise("prefetch.global.L2 [$1];", "=r,l", [halves + 64 * line], gl.int32, False, 1)


@gluon.jit
def _load_queries(queries: tma.tensor_descriptor, work: _Work, buffers: _Buffers, item: gl.tensor) -> None:
    if item < work.items:
        token, head = _token_and_head(work, item)
        loaded = buffers.loaded.index(0)
        synchronize()
        mbarrier.expect(loaded, 64 * 512 * 2)
        target = buffers.queries._reinterpret(gl.bfloat16, [1, 64, 512], queries.layout)
        tma.async_copy_global_to_shared(queries, [token, head, 0], loaded, target)


@gluon.jit
def _inverse_rms(queries: gl.shared_memory_descriptor, eps: gl.constexpr) -> gl.tensor:
    """A real loop, since an unrolled one would spill."""
    layout: gl.constexpr = gl.BlockedLayout([1, 8], [16, 2], [4, 1], [0, 1])
    chunks, squares = queries._reinterpret(gl.bfloat16, [8, 64, 64], _SWIZZLED), gl.zeros((64, 2), gl.float32, _PAIRS)
    for chunk in range(8):
        for half in gl.static_range(2):
            values = chunks.index(chunk).slice(32 * half, 32, dim=1).load(layout).to(gl.float32)
            sums = gl.sum(gl.sum(gl.reshape(values * values, (64, 2, 2, 8)), 3), 1)
            squares += gl.convert_layout(sums, _PAIRS, assert_trivial=True)
    return gl.rsqrt(gl.sum(squares, 1) / 512 + eps)


@gluon.jit
def _weigh(queries: tma.tensor_descriptor, keys: Keys, work: _Work, buffers: _Buffers) -> None:
    by_head: gl.constexpr = gl.SliceLayout(1, _LOGITS)
    lane, step, loads = gl.arange(0, 64, gl.SliceLayout(0, _LOGITS)), 0, 0
    _load_queries(queries, work, buffers, gl.program_id(0))
    for item in range(gl.program_id(0), work.items, gl.num_programs(0)):
        span, head = _span(keys, work, item), _token_and_head(work, item)[1] + gl.arange(0, 64, by_head)
        sink = gl.load(work.sinks + head, head < work.heads, 0.0) * LOG2_E
        turn, tail = _load_turn(work, span.token), buffers.queries.slice(448, 64, dim=1)
        wait_full(buffers.loaded, loads)
        loads += 1
        if _PREFETCH:
            _prefetch_queries(work, item + gl.num_programs(0))
        tail.store(_rotated(tail.load(_ROWS), turn, 1))
        fence_async_shared()
        synchronize()
        if span.first == span.last:
            _load_queries(queries, work, buffers, item + gl.num_programs(0))
        peak, total = gl.full((64,), -1e30, gl.float32, by_head), gl.zeros((64,), gl.float32, by_head)
        factor = gl.full((64,), 512**-0.5 * LOG2_E * 2.0**SHRINK, gl.float32, by_head)
        for block in range(span.first, span.last):
            wait_full(buffers.unpacked, step)
            fence_async_shared()
            logits, transposed = gl.zeros((64, 64), gl.float32, _LOGITS), buffers.keys.index(step & 1).permute((1, 0))
            pending = warpgroup_mma(buffers.queries, transposed, logits, use_acc=False, is_async=True)
            if work.eps > 0 and block == span.first:  # the norm has no weight, so it can scale the logits instead
                factor *= gl.convert_layout(_inverse_rms(buffers.queries, work.eps), by_head)
            logits = warpgroup_mma_wait(0, deps=[pending])
            if block == span.last - 1:
                _load_queries(queries, work, buffers, item + gl.num_programs(0))
            if live_keys(span, block, 64) < 64:
                logits = gl.where(lane[None, :] < live_keys(span, block, 64), logits, -float("inf"))
            higher = gl.maximum(peak, gl.max(logits, 1) * factor)
            decay, weights = gl.exp2(peak - higher), gl.exp2(logits * factor[:, None] - higher[:, None])
            peak, total = higher, total * decay + gl.sum(weights, 1)
            buffers.weights.index(step & 1).store(weights.to(gl.bfloat16))
            buffers.decays.index(step & 1).store(decay)
            if not work.partial:
                buffers.inverses.index(step & 1).store(2.0**SHRINK / (total + gl.exp2(sink - peak)))
            fence_async_shared()
            signal(buffers.weighed, step)
            step += 1
        if work.partial:
            statistics = work.statistics + 2 * ((span.token * work.heads + head) * work.splits + item % work.splits)
            gl.store(statistics, peak, head < work.heads)
            gl.store(statistics + 1, total, head < work.heads)


@gluon.jit
def _store_sums(sums: gl.tensor, work: _Work, item: gl.tensor, first: gl.constexpr) -> None:
    """Channels `first` to `first + 128`."""
    token, head = _token_and_head(work, item)
    layout: gl.constexpr = _SUMS if work.partial else _ROWS
    head += gl.arange(0, 64, gl.SliceLayout(1, layout))[:, None]
    out = work.out + ((token.to(gl.int64) * work.heads + head) * work.splits + item % work.splits) * 512 + first
    if work.partial:
        gl.store(out + gl.arange(0, 128, gl.SliceLayout(0, layout))[None, :], sums, head < work.heads)
    else:
        halves = gl.split(gl.permute(gl.reshape(sums.to(gl.bfloat16), (64, 2, 64)), (0, 2, 1)))
        for half in gl.static_range(2):
            values = gl.convert_layout(halves[half], _ROWS)
            if first + 64 * half == 448:
                values = _rotated(values, _load_turn(work, token), -1)
            channel = 64 * half + gl.arange(0, 64, gl.SliceLayout(0, layout))[None, :]
            gl.store(out + channel, values, head < work.heads)


@gluon.jit
def _sum(keys: Keys, work: _Work, buffers: _Buffers, first: gl.constexpr) -> None:
    by_head: gl.constexpr = gl.SliceLayout(1, _SUMS)
    step = 0
    for item in range(gl.program_id(0), work.items, gl.num_programs(0)):
        span, inverse = _span(keys, work, item), gl.full((64,), 2.0**SHRINK, gl.float32, by_head)
        low, high = gl.zeros((64, 128), gl.float32, _SUMS), gl.zeros((64, 128), gl.float32, _SUMS)
        for _ in range(span.first, span.last):
            wait_full(buffers.weighed, step)
            weights, values = buffers.weights.index(step & 1), buffers.keys.index(step & 1)
            decay = buffers.decays.index(step & 1).load(by_head)[:, None]
            if not work.partial:
                inverse = buffers.inverses.index(step & 1).load(by_head)
            pending = warpgroup_mma(weights, values.slice(first, 128, dim=1), low * decay, is_async=True)
            later = warpgroup_mma(weights, values.slice(first + 128, 128, dim=1), high * decay, is_async=True)
            low, high = warpgroup_mma_wait(0, deps=[pending, later])
            signal(buffers.summed, step)
            step += 1
        _store_sums(low * inverse[:, None], work, item, first)
        _store_sums(high * inverse[:, None], work, item, first + 128)


@gluon.jit
def _divide(queries: tma.tensor_descriptor, keys: Keys, work: _Work) -> None:
    flat: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    buffers = _Buffers(
        gl.allocate_shared_memory(gl.bfloat16, [64, 512], _SWIZZLED),
        gl.allocate_shared_memory(gl.bfloat16, [2, 64, 512], _SWIZZLED),
        gl.allocate_shared_memory(gl.bfloat16, [2, 64, 64], _SWIZZLED),
        gl.allocate_shared_memory(gl.float32, [2, 64], flat),
        gl.allocate_shared_memory(gl.float32, [2, 64], flat),
        *(new_barriers(1, 1), new_barriers(2, 1), new_barriers(2, 1), new_barriers(2, 2)),
    )
    fence_async_shared()
    await_inputs()
    gl.warp_specialize(
        [
            (_unpack, (keys, work, buffers)),
            (_weigh, (queries, keys, work, buffers)),
            (_sum, (keys, work, buffers, 0)),
            (_sum, (keys, work, buffers, 256)),
        ],
        [4, 4, 4],
        [72, 160, 160],  # registers; the first group gets the other 120
    )


@gluon.jit(do_not_specialize=["items", "splits"])
def _attend_on_hopper(
    tiled: tma.tensor_descriptor,
    keys: Keys,
    queries: gl.tensor,
    turn: gl.tensor,
    sinks: gl.tensor,
    out: gl.tensor,
    statistics: gl.tensor,
    items: int,
    splits: int,
    heads: gl.constexpr,
    eps: gl.constexpr,
    partial: gl.constexpr,
) -> None:
    _divide(
        tiled, keys, _Work(queries, turn, sinks, out, statistics, items, splits if partial else 1, heads, eps, partial)
    )


def attend(
    queries: Tensor, keys: Keys, turn: Tensor, layer: SparseAttention, out: Tensor, statistics: Tensor | None
) -> None:
    (tokens, heads, _), splits = queries.shape, 1 if statistics is None else statistics.shape[2]
    items = tokens * blocks(heads, 64) * splits
    tiled = TensorDescriptor.from_tensor(queries, [1, 64, 512], gl.NVMMASharedLayout(128, 16, rank=3))
    arguments = tiled, keys, queries, turn, layer.sinks, out, out if statistics is None else statistics, items, splits
    constants = heads, layer.eps or 0, splits > 1
    launch(_attend_on_hopper, (min(items, MULTIPROCESSORS),), *arguments, *constants, maxnreg=128)
