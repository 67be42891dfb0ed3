"""Scores FP4 keys that one token has to itself, as in decoding. They go from memory to the tensor cores in registers.

Each of a key's four threads takes one group, and so needs one table. The queries' channels are reordered to match.
"""

from torch import Tensor
from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import fence_async_shared, warpgroup_mma, warpgroup_mma_wait

from rorqual.ops.common.arithmetic import exponent_to_scale, lookup_fp4_half
from rorqual.ops.common.barriers import sync_warps
from rorqual.ops.common.launch import SPLIT_SMS, launch, pdl_wait
from rorqual.ops.kv_records.kernels import RegionView, as_pointer, locate_records
from rorqual.sizes import cdiv

_KEYS = gl.constexpr(4 * 64)  # that a program loads at once
_CODES = gl.constexpr(
    gl.DistributedLinearLayout(
        [[0, 1], [0, 2], [0, 4], [0, 8], [8, 0]],
        [[0, 16], [0, 32], [1, 0], [2, 0], [4, 0]],
        [[16, 0], [32, 0]],
        [],
        [64, 64],
    )
)
# The e4m3 bytes of FP4's eight magnitudes times a scale.
_MAGNITUDES = gl.constexpr("""{
    .reg .b32 scale, a, b, c, d; .reg .b16 w, x, y, z;
    cvt.rn.f16x2.f32 scale, $2, $2;
    mov.b32 a, 0x38000000; mov.b32 b, 0x3E003C00; mov.b32 c, 0x42004000; mov.b32 d, 0x46004400;
    mul.f16x2 a, a, scale; mul.f16x2 b, b, scale; mul.f16x2 c, c, scale; mul.f16x2 d, d, scale;
    cvt.rn.satfinite.e4m3x2.f16x2 w, a; cvt.rn.satfinite.e4m3x2.f16x2 x, b;
    cvt.rn.satfinite.e4m3x2.f16x2 y, c; cvt.rn.satfinite.e4m3x2.f16x2 z, d;
    mov.b32 $0, {w, x}; mov.b32 $1, {y, z};
}""")


@gluon.jit
def _share_queries(queries: gl.tensor, heads: gl.constexpr) -> gl.shared_memory_descriptor:
    """Channel (group, word, half, i) goes to (half, word, group, i)."""
    layout: gl.constexpr = gl.BlockedLayout([1, 4], [1, 32], [4, 1], [1, 0])
    head, place = gl.arange(0, heads, gl.SliceLayout(1, layout)), gl.arange(0, 128, gl.SliceLayout(0, layout))
    channel = place // 4 % 4 * 32 + place // 16 % 4 * 8 + place // 64 * 4 + place % 4
    channel = gl.max_contiguous(gl.multiple_of(channel, 4), 4)
    values = gl.load(queries + head[:, None] * 128 + channel[None, :])
    return gl.allocate_shared_memory(gl.float8e4nv, [heads, 128], gl.NVMMASharedLayout(128, 8), values)


@gluon.jit
def _score(codes: gl.tensor, exponents: gl.tensor, query: gl.shared_memory_descriptor, weight: gl.tensor) -> gl.tensor:
    """As `fp4_in_fp8`, but each group rounds only its table."""
    layout: gl.constexpr = weight.type.layout.parent
    largest = gl.maximum(exponents & 255, exponents >> 8 & 255)
    largest = gl.maximum(gl.maximum(largest, exponents >> 16 & 255), exponents >> 24 & 255)
    own = exponents[:, None] >> gl.arange(0, 64, gl.SliceLayout(0, _CODES))[None, :] // 16 * 8 & 255
    scale = exponent_to_scale(gl.maximum(own - largest[:, None] + (127 + 6), 0))
    low, high = gl.inline_asm_elementwise(_MAGNITUDES, "=r,=r,f", [scale], (gl.int32, gl.int32), True, 1)
    products = gl.zeros((64, weight.shape[0]), gl.float32, layout)
    for half in gl.static_range(2):
        key = gl.permute(gl.reshape(lookup_fp4_half(codes, low, high, half), (64, 4, 4, 4)), (0, 2, 1, 3))
        key = gl.convert_layout(gl.reshape(key, (64, 64)), gl.DotOperandLayout(0, layout, 4), assert_trivial=True)
        products = warpgroup_mma(
            key, query.slice(64 * half, 64, dim=1).permute((1, 0)), products, use_acc=half > 0, is_async=True
        )
    total = gl.sum(gl.maximum(warpgroup_mma_wait(0, deps=[products]), 0.0) * weight[None, :], 1)
    return gl.convert_layout(total, largest.type.layout, assert_trivial=True) * (exponent_to_scale(largest) * 2.0**-6)


@gluon.jit(do_not_specialize=["first_token"])
def _score_decode_sm90_kernel(
    scores: gl.tensor,
    stride: int,
    queries: gl.tensor,
    weights: gl.tensor,
    keys: RegionView,
    rows: gl.tensor,
    counts: gl.tensor,
    first_token: int,
    pool: gl.tensor | None,
    pool_blocks: gl.constexpr,
    pool_size: gl.constexpr,
    heads: gl.constexpr,
    picks: gl.constexpr,
) -> None:
    pdl_wait()
    token = first_token + gl.program_id(0).to(gl.int64)
    visible, row = gl.load(counts + token), gl.load(rows + token)
    if visible <= picks or gl.program_id(1) * _KEYS >= visible:
        return
    products: gl.constexpr = gl.NVMMADistributedLayout([3, 0], [4, 1], [16, heads, 32])
    weight = gl.load(weights + token * heads + gl.arange(0, heads, gl.SliceLayout(0, products)))
    query = _share_queries(queries + token * heads * 128, heads)
    fence_async_shared()
    sync_warps()
    scores += gl.program_id(0).to(gl.int64) * stride
    lane, byte = gl.arange(0, 64, gl.SliceLayout(1, _CODES)), gl.arange(0, 64, gl.SliceLayout(0, _CODES))
    for start in range(gl.program_id(1) * _KEYS, visible, gl.num_programs(1) * _KEYS):
        entries: gl.tuple = ()  # each read waits for the one before, so all tiles take each in turn
        places: gl.tuple = ()
        loaded: gl.tuple = ()
        for tile in gl.static_range(_KEYS // 64):
            entry = gl.minimum(start + 64 * tile + lane, visible - 1)
            if pool is not None:
                entry = gl.load(pool + token * pool_blocks + entry // pool_size) * pool_size + entry % pool_size
            entries += (entry,)
        for tile in gl.static_range(_KEYS // 64):
            places += (locate_records(keys, row, entries[tile], True),)
        for tile in gl.static_range(_KEYS // 64):
            loaded += (
                (gl.load(places[tile][0][:, None] + byte[None, :]), gl.load(as_pointer(places[tile][1], gl.int32))),
            )
        for tile in gl.static_range(_KEYS // 64):
            entry = start + 64 * tile + lane
            gl.store(scores + entry, _score(loaded[tile][0], loaded[tile][1], query, weight), entry < visible)


def score_decode(scores: Tensor, *arguments: object) -> None:
    grid = len(scores), min(cdiv(scores.shape[1], _KEYS.value), cdiv(8 * SPLIT_SMS, len(scores)))
    launch(_score_decode_sm90_kernel, grid, scores, *arguments, maxnreg=128)
