"""Unpacks 64 records of 512 channels to bfloat16, in chunks of 64 channels. Four threads share a record.

Moved into a bfloat16, an e4m3's bits mean 2^-120 times as much, and an e2m1's 2^-126. One multiplication undoes that
and applies the scale. So that its factor stays finite, every value comes out 2^SHRINK times too small.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from rorqual.ops.kv_records.kernels import FP8_BF16_ROPE, NVFP4, RegionView, as_pointer

SHRINK = gl.constexpr(32)


def _from_fp8(pair: int) -> str:
    """Two bytes, each extended by its sign, then shifted into place."""
    spread = f"prmt.b32 bits, $4, 0, {0x9180 + 0x2222 * pair}; shl.b32 bits, bits, 4; and.b32 bits, bits, 0x87F087F0;"
    return f"{spread} mul.rn.bf16x2 bits, bits, $5; mov.b32 {{${2 * pair}, ${2 * pair + 1}}}, bits;"


def _from_fp4(pair: int) -> str:
    """The product copies a nibble to bits 15-12 and 9-6. The mask keeps the sign of one and the rest of the other."""
    spread = f"prmt.b32 bits, even, odd, {0x8480 + 0x101 * pair}; mul.lo.u32 bits, bits, 0x1040;"
    scaled = "and.b32 bits, bits, 0x81C081C0; mul.rn.bf16x2 bits, bits, $9;"
    return f"{spread} {scaled} mov.b32 {{${2 * pair}, ${2 * pair + 1}}}, bits;"


_NIBBLES = "and.b32 even, $8, 0x0F0F0F0F; shr.b32 odd, $8, 4; and.b32 odd, odd, 0x0F0F0F0F;"
_FROM_FP8 = gl.constexpr(f"{{ .reg .b32 bits; {' '.join(map(_from_fp8, range(2)))} }}")
_FROM_BF16 = gl.constexpr("{ .reg .b32 bits; mul.rn.bf16x2 bits, $2, $3; mov.b32 {$0, $1}, bits; }")
_FROM_FP4 = gl.constexpr(f"{{ .reg .b32 bits, even, odd; {_NIBBLES} {' '.join(map(_from_fp4, range(4)))} }}")


@gluon.constexpr_function
def _layout(run: int) -> gl.BlockedLayout:
    return gl.BlockedLayout([1, run], [8, 4], [4, 1], [1, 0])


BY_RECORD = gl.constexpr(gl.SliceLayout(1, gl.BlockedLayout([1, 1], [8, 4], [4, 1], [1, 0])))


@gluon.jit
def _load_words(pointers: gl.tensor, count: gl.constexpr, run: gl.constexpr) -> gl.tensor:
    """int32 [64, count], of which a thread holds `run` neighbours."""
    aligned = gl.multiple_of(as_pointer(pointers, gl.int32), min(4 * run, 16))
    aligned = gl.convert_layout(aligned, gl.SliceLayout(1, _layout(run)), assert_trivial=True)
    return gl.load(aligned[:, None] + gl.arange(0, count, gl.SliceLayout(0, _layout(run)))[None, :])


@gluon.jit
def _load_chunk(data: gl.tensor, chunk: gl.constexpr, view: RegionView) -> gl.tensor:
    """The words of 64 channels."""
    size: gl.constexpr = 8 if view.format == NVFP4 else 16
    count: gl.constexpr = 32 if view.format == FP8_BF16_ROPE and chunk == 7 else size
    return _load_words(data + 4 * size * chunk, count, count // 4)


@gluon.jit
def load_records(data: gl.tensor, scales: gl.tensor, view: RegionView) -> gl.tuple:
    """The words of their scales, then those of each chunk. Nothing here waits for them."""
    words: gl.tuple = (_load_words(scales, view.scale_bytes // 4, view.scale_bytes // 4),)
    for chunk in gl.static_range(8):
        words += (_load_chunk(data, chunk, view),)
    return words


@gluon.jit
def _scale_bytes(scales: gl.tensor, chunk: gl.constexpr, size: gl.constexpr) -> gl.tensor:
    """For each of a chunk's `size` words."""
    groups: gl.constexpr = scales.shape[1] // 2  # in a chunk
    index = gl.arange(0, scales.shape[1], gl.SliceLayout(0, scales.type.layout))
    word = gl.sum(gl.where(index[None, :] == chunk * groups // 4, scales, 0), 1)  # a choice among registers
    word = gl.convert_layout(word, gl.SliceLayout(1, _layout(size // 4)), assert_trivial=True)
    group = chunk * groups % 4 + gl.arange(0, size, gl.SliceLayout(0, _layout(size // 4))) // (size // groups)
    return word[:, None] >> 8 * group[None, :] & 255


@gluon.jit
def _interleave(a: gl.tensor, b: gl.tensor, c: gl.tensor, d: gl.tensor) -> gl.tensor:
    return gl.join(gl.join(a, c), gl.join(b, d))


@gluon.jit
def unpacked(words: gl.tuple, chunk: gl.constexpr, view: RegionView) -> gl.tensor:
    scales, packed = words[0], words[1 + chunk]
    if view.format == NVFP4:
        scale = (_scale_bytes(scales, chunk, 8) << 20).to(gl.float32, bitcast=True) * 2.0**120
        factor = ((scale * 2.0 ** (126 - SHRINK)).to(gl.int32, bitcast=True) >> 16) * 0x10001
        x = gl.inline_asm_elementwise(_FROM_FP4, "=h," * 8 + "r,r", [packed, factor], (gl.bfloat16,) * 8, True, 1)
        values = gl.join(_interleave(x[0], x[2], x[4], x[6]), _interleave(x[1], x[3], x[5], x[7]))
    elif view.format == FP8_BF16_ROPE and chunk == 7:
        factor = gl.full_like(packed, (127 - SHRINK) * 0x800080)
        x = gl.inline_asm_elementwise(_FROM_BF16, "=h,=h,r,r", [packed, factor], (gl.bfloat16,) * 2, True, 1)
        values = gl.join(x[0], x[1])
    else:
        factor = (_scale_bytes(scales, chunk, 16) + (120 - SHRINK)) * 0x800080
        x = gl.inline_asm_elementwise(_FROM_FP8, "=h," * 4 + "r,r", [packed, factor], (gl.bfloat16,) * 4, True, 1)
        values = _interleave(x[0], x[1], x[2], x[3])
    return gl.reshape(values, (64, 64))
