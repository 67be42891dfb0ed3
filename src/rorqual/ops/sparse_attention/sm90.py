"""Sparse attention for 64 heads of 512 channels at a time.

Each multiprocessor runs one program, whose four groups of warps pass blocks of 64 keys along: one fetches them, one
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

from rorqual.batch.batch import Batch
from rorqual.batch.host_metadata import KeyTablePlan
from rorqual.ops.common.barriers import allocate_mbarriers, arrive, sync_warps, wait_full
from rorqual.ops.common.gluon_compat import reinterpret, tma_async_load
from rorqual.ops.common.launch import SPLIT_SMS, launch, next_power_of_2, pdl_wait
from rorqual.ops.sparse_attention.key_spans import LOG2_E, Keys, live_keys
from rorqual.ops.sparse_attention.reference import SparseAttentionParams
from rorqual.ops.sparse_attention.sm90_key_blocks import (
    ROWS,
    Blocks,
    Items,
    copy_blocks,
    fill_table,
    item_span,
    token_and_head,
    unpack_blocks,
)
from rorqual.ops.sparse_attention.sm90_records import SHRINK
from rorqual.sizes import cdiv

_FEWEST_TABLED = 1024  # tokens
_ROWS_PER_TOKEN = 64  # with more, filling the table takes longer than it saves
_SWIZZLED = gl.constexpr(gl.NVMMASharedLayout(128, 16))
_LOGITS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 64, 16]))
_SUMS = gl.constexpr(gl.NVMMADistributedLayout([3, 0], [4, 1], [16, 128, 16]))


class _Work(NamedTuple):
    queries: gl.tensor
    turn: gl.tensor
    sinks: gl.tensor
    out: gl.tensor
    statistics: gl.tensor  # written if `partial`
    eps: gl.constexpr  # 0: the queries have no norm
    partial: gl.constexpr


class _Buffers(NamedTuple):
    queries: gl.shared_memory_descriptor
    weights: gl.shared_memory_descriptor
    decays: gl.shared_memory_descriptor  # by head: the factor for the sums so far
    inverses: gl.shared_memory_descriptor  # and for the final sums, were this block the last
    loaded: gl.shared_memory_descriptor  # barriers
    weighed: gl.shared_memory_descriptor


@gluon.jit
def _load_turn(work: _Work, token: gl.tensor) -> gl.tensor:
    return gl.load(work.turn + token * 64 + gl.arange(0, 64, gl.SliceLayout(0, ROWS)))


@gluon.jit
def _rotated(x: gl.tensor, turn: gl.tensor, sign: gl.constexpr) -> gl.tensor:
    factors = turn[None, :].broadcast_to(64, 64)
    cos, sin = gl.split(gl.reshape(factors, (64, 32, 2)))
    even, odd = gl.split(gl.reshape(x.to(gl.float32), (64, 32, 2)))
    turned = gl.join(even * cos - odd * (sin * sign), even * (sin * sign) + odd * cos)
    return gl.convert_layout(gl.reshape(turned, (64, 64)), ROWS, assert_trivial=True).to(gl.bfloat16)


@gluon.jit
def _load_queries(tiled: tma.tensor_descriptor, items: Items, buffers: _Buffers, item: gl.tensor) -> None:
    if item < items.end:
        token, head = token_and_head(items, item)
        sync_warps()
        mbarrier.expect(buffers.loaded.index(0), 64 * 512 * 2)
        target = reinterpret(buffers.queries, gl.bfloat16, [1, 64, 512], tiled.layout)
        tma_async_load(tiled, [token, head, 0], buffers.loaded.index(0), target)


@gluon.jit
def _afresh(queries: gl.shared_memory_descriptor, counter: gl.tensor) -> gl.shared_memory_descriptor:
    """The same memory. If two products shared its address, the compiler would keep 32 descriptors in registers."""
    return reinterpret(queries, gl.bfloat16, [1, 64, 512], _SWIZZLED).index(counter >> 30)


@gluon.jit
def _logit_factor(queries: gl.shared_memory_descriptor, eps: gl.constexpr) -> gl.tensor:
    """The queries' norm has no weight, so it can scale the logits instead. Tensor cores find the squares soonest."""
    factor = gl.full((64,), 512**-0.5 * LOG2_E * 2.0**SHRINK, gl.float32, gl.SliceLayout(1, _LOGITS))
    if eps > 0:
        products = warpgroup_mma(
            queries, queries.permute((1, 0)), gl.zeros((64, 64), gl.float32, _LOGITS), use_acc=False
        )
        own = gl.arange(0, 64, factor.type.layout)[:, None] == gl.arange(0, 64, gl.SliceLayout(0, _LOGITS))[None, :]
        factor *= gl.rsqrt(gl.sum(gl.where(own, products, 0.0), 1) / 512 + eps)
    return factor


@gluon.jit
def _weigh(
    tiled: tma.tensor_descriptor, keys: Keys, items: Items, work: _Work, blocks: Blocks, buffers: _Buffers
) -> None:
    by_head: gl.constexpr = gl.SliceLayout(1, _LOGITS)
    lane, step = gl.arange(0, 64, gl.SliceLayout(0, _LOGITS)), 0
    _load_queries(tiled, items, buffers, items.first + gl.program_id(0))
    for item in range(items.first + gl.program_id(0), items.end, gl.num_programs(0)):
        span, head = item_span(keys, items, item), token_and_head(items, item)[1] + gl.arange(0, 64, by_head)
        sink = gl.load(work.sinks + head, head < items.heads, 0.0) * LOG2_E
        turn, tail = _load_turn(work, span.token), buffers.queries.slice(448, 64, dim=1)
        wait_full(buffers.loaded, (item - items.first) // gl.num_programs(0))
        tail.store(_rotated(tail.load(ROWS), turn, 1))
        fence_async_shared()
        sync_warps()
        factor = _logit_factor(_afresh(buffers.queries, item), work.eps)
        if span.first == span.last:
            _load_queries(tiled, items, buffers, item + gl.num_programs(0))
        peak, total = gl.full((64,), -1e30, gl.float32, by_head), gl.zeros((64,), gl.float32, by_head)
        for block in range(span.first, span.last):
            wait_full(blocks.filled, step)
            fence_async_shared()
            logits, transposed = gl.zeros((64, 64), gl.float32, _LOGITS), blocks.keys.index(step & 1).permute((1, 0))
            logits = warpgroup_mma(buffers.queries, transposed, logits, use_acc=False)
            if block == span.last - 1:
                _load_queries(tiled, items, buffers, item + gl.num_programs(0))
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
            arrive(buffers.weighed, step)
            step += 1
        if work.partial:
            statistics = work.statistics + 2 * ((span.token * items.heads + head) * items.splits + item % items.splits)
            gl.store(statistics, peak, head < items.heads)
            gl.store(statistics + 1, total, head < items.heads)


@gluon.jit
def _store_sums(sums: gl.tensor, items: Items, work: _Work, item: gl.tensor, first: gl.constexpr) -> None:
    """Channels `first` to `first + 128`."""
    token, head = token_and_head(items, item)
    layout: gl.constexpr = _SUMS if work.partial else ROWS
    head += gl.arange(0, 64, gl.SliceLayout(1, layout))[:, None]
    out = work.out + ((token.to(gl.int64) * items.heads + head) * items.splits + item % items.splits) * 512 + first
    if work.partial:
        gl.store(out + gl.arange(0, 128, gl.SliceLayout(0, layout))[None, :], sums, head < items.heads)
    else:
        halves = gl.split(gl.permute(gl.reshape(sums.to(gl.bfloat16), (64, 2, 64)), (0, 2, 1)))
        for half in gl.static_range(2):
            values = gl.convert_layout(halves[half], ROWS)
            if first + 64 * half == 448:
                values = _rotated(values, _load_turn(work, token), -1)
            channel = 64 * half + gl.arange(0, 64, gl.SliceLayout(0, layout))[None, :]
            gl.store(out + channel, values, head < items.heads)


@gluon.jit
def _sum(keys: Keys, items: Items, work: _Work, blocks: Blocks, buffers: _Buffers, first: gl.constexpr) -> None:
    by_head: gl.constexpr = gl.SliceLayout(1, _SUMS)
    step = 0
    for item in range(items.first + gl.program_id(0), items.end, gl.num_programs(0)):
        span, inverse = item_span(keys, items, item), gl.full((64,), 2.0**SHRINK, gl.float32, by_head)
        low, high = gl.zeros((64, 128), gl.float32, _SUMS), gl.zeros((64, 128), gl.float32, _SUMS)
        for _ in range(span.first, span.last):
            wait_full(buffers.weighed, step)
            weights, values = buffers.weights.index(step & 1), blocks.keys.index(step & 1)
            decay = buffers.decays.index(step & 1).load(by_head)[:, None]
            if not work.partial:
                inverse = buffers.inverses.index(step & 1).load(by_head)
            pending = warpgroup_mma(weights, values.slice(first, 128, dim=1), low * decay, is_async=True)
            later = warpgroup_mma(weights, values.slice(first + 128, 128, dim=1), high * decay, is_async=True)
            low, high = warpgroup_mma_wait(0, deps=[pending, later])
            arrive(blocks.used, step)
            step += 1
        _store_sums(low * inverse[:, None], items, work, item, first)
        _store_sums(high * inverse[:, None], items, work, item, first + 128)


@gluon.jit
def _fetch(
    keys: Keys, items: Items, work: _Work, blocks: Blocks, table: gl.tensor | None, middles: gl.tensor | None
) -> None:
    if table is None:
        unpack_blocks(keys, items, blocks)
    else:
        copy_blocks(keys, items, blocks, table, middles, work.queries)


@gluon.jit
def _divide(
    tiled: tma.tensor_descriptor,
    keys: Keys,
    items: Items,
    work: _Work,
    table: gl.tensor | None,
    middles: gl.tensor | None,
) -> None:
    flat: gl.constexpr = gl.SwizzledSharedLayout(1, 1, 1, [0])
    filled = allocate_mbarriers(2, 1 if table is None else 128)
    blocks = Blocks(gl.allocate_shared_memory(gl.bfloat16, [2, 64, 512], _SWIZZLED), filled, allocate_mbarriers(2, 2))
    buffers = _Buffers(
        gl.allocate_shared_memory(gl.bfloat16, [64, 512], _SWIZZLED),
        gl.allocate_shared_memory(gl.bfloat16, [2, 64, 64], _SWIZZLED),
        gl.allocate_shared_memory(gl.float32, [2, 64], flat),
        gl.allocate_shared_memory(gl.float32, [2, 64], flat),
        *(allocate_mbarriers(1, 1), allocate_mbarriers(2, 1)),
    )
    fence_async_shared()
    pdl_wait()
    gl.warp_specialize(
        [
            (_fetch, (keys, items, work, blocks, table, middles)),
            (_weigh, (tiled, keys, items, work, blocks, buffers)),
            (_sum, (keys, items, work, blocks, buffers, 0)),
            (_sum, (keys, items, work, blocks, buffers, 256)),
        ],
        [4, 4, 4],
        [72 if table is None else 112, 160, 160],  # registers; the first group gets the rest of 512
    )


@gluon.jit(do_not_specialize=["first", "end", "splits"])
def _sparse_attention_sm90_kernel(
    tiled: tma.tensor_descriptor,
    keys: Keys,
    queries: gl.tensor,
    turn: gl.tensor,
    sinks: gl.tensor,
    out: gl.tensor,
    statistics: gl.tensor,
    table: gl.tensor | None,
    middles: gl.tensor | None,
    first: int,
    end: int,
    splits: int,
    heads: gl.constexpr,
    eps: gl.constexpr,
    partial: gl.constexpr,
) -> None:
    # Assigning these tuples to names would turn their constants into tensors.
    _divide(
        tiled,
        keys,
        Items(first, end, splits if partial else 1, heads),
        _Work(queries, turn, sinks, out, statistics, eps, partial),
        table,
        middles,
    )


def _table_plan(layer: SparseAttentionParams, batch: Batch) -> KeyTablePlan | None:
    """If the prompts' keys fit the workspace and are worth unpacking. Rounding up lets a rehearsal reach both cases."""
    spans, whole, tokens = (
        batch.descriptor.host_metadata,
        batch.unsharded.descriptor.host_metadata,
        len(batch.seq_indices),
    )
    if spans is None or whole is None or not layer.is_causal or next_power_of_2(tokens) < _FEWEST_TABLED:
        return None
    plan = spans.plan_key_table(
        whole.query_lens, layer.compress_ratio, layer.sliding_window, tokens, batch.seq_indices.device
    )
    if plan is None or plan.num_rows > _ROWS_PER_TOKEN * (tokens - plan.first_prefill_token):
        return None
    return plan if max(plan.num_rows, 2 * next_power_of_2(tokens)) * 512 * 2 <= batch.workspace.nbytes else None


def attend(
    queries: Tensor,
    keys: Keys,
    turn: Tensor,
    layer: SparseAttentionParams,
    batch: Batch,
    out: Tensor,
    statistics: Tensor | None,
) -> None:
    (tokens, heads, _), splits = queries.shape, 1 if statistics is None else statistics.shape[2]
    tiled = TensorDescriptor.from_tensor(queries, [1, 64, 512], gl.NVMMASharedLayout(128, 16, rank=3))
    tensors = tiled, keys, queries, turn, layer.sinks, out, out if statistics is None else statistics

    def run(first: int, end: int, table: Tensor | None = None, middles: Tensor | None = None) -> None:
        if first < end:
            first, end = (token * cdiv(heads, 64) * splits for token in (first, end))
            arguments = *tensors, table, middles, first, end, splits, heads, layer.q_norm_eps or 0, splits > 1
            launch(_sparse_attention_sm90_kernel, (min(end - first, SPLIT_SMS),), *arguments, maxnreg=128)

    if (plan := _table_plan(layer, batch)) is None:
        return run(0, tokens)
    table = batch.workspace.view(queries.dtype)
    fill_table(table, keys, plan)
    run(0, plan.first_prefill_token)
    run(plan.first_prefill_token, tokens, table, plan.base_rows)
