"""Gluon device functions that load quantized keys and dequantize them to bfloat16 in registers.

A record is loaded as 32-bit words by four or eight threads, and is dequantized in eight segments of 64 channels. The
layout of the records' addresses, which comes from `record_layout`, decides which threads those are.

No floating-point conversion instruction is used. If the bits of an FP8 (e4m3) value are shifted into the fields of a
bfloat16, the result is 2^-120 times that value, because the exponent biases differ. For FP4 (e2m1) it is 2^-126 times
the value. One bfloat16 multiplication then both undoes this and applies the group's scale.

The factor of that multiplication could overflow, so it is divided by 2^KEY_EXPONENT_SHIFT. Every key comes out too
small by that power of two, and the attention kernel makes up for it in its logits and in its output.
"""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from rorqual.ops.kv_records.kernels import FP8_BF16_ROPE, NVFP4, RegionView, as_pointer
from rorqual.ops.sparse_attention.sm90_layouts import HEAD_DIM

SEGMENT_DIM = gl.constexpr(64)
NUM_SEGMENTS = gl.constexpr(HEAD_DIM.value // SEGMENT_DIM.value)
KEY_EXPONENT_SHIFT = gl.constexpr(32)

# The last segment holds the RoPE channels.
_ROPE_SEGMENT = gl.constexpr(NUM_SEGMENTS.value - 1)

# The number of words in one segment, by the format of its values.
_FP4_WORDS = gl.constexpr(8)
_FP8_WORDS = gl.constexpr(16)
_BF16_WORDS = gl.constexpr(32)

# A biased exponent times this is a word that holds that power of two as a bfloat16, in both halves.
_EXPONENT_TO_BF16X2 = gl.constexpr(0x0080_0080)


def _build_fp8_pair_asm(pair: int) -> str:
    """Returns PTX that converts two bytes of the word in $4, multiplies them by $5, and writes two of $0 to $3."""
    # Each byte is sign-extended to 16 bits. The shift and the mask then leave its sign in bit 15, and its other seven
    # bits in bits 10 to 4.
    return (
        f"prmt.b32 bits, $4, 0, {0x9180 + 0x2222 * pair}; "
        "shl.b32 bits, bits, 4; "
        "and.b32 bits, bits, 0x87F087F0; "
        "mul.rn.bf16x2 bits, bits, $5; "
        f"mov.b32 {{${2 * pair}, ${2 * pair + 1}}}, bits;"
    )


def _build_fp4_pair_asm(pair: int) -> str:
    """Returns PTX that converts one byte of `even` and of `odd`, multiplies them by $9, and writes two of $0 to $7."""
    # The integer multiplication copies a code to bits 15 to 12 and to bits 9 to 6. The mask keeps the sign of the first
    # copy, and the exponent and mantissa of the second.
    return (
        f"prmt.b32 bits, even, odd, {0x8480 + 0x101 * pair}; "
        "mul.lo.u32 bits, bits, 0x1040; "
        "and.b32 bits, bits, 0x81C081C0; "
        "mul.rn.bf16x2 bits, bits, $9; "
        f"mov.b32 {{${2 * pair}, ${2 * pair + 1}}}, bits;"
    )


# This puts the codes of the even channels of the word in $8 into the bytes of `even`, and the others into `odd`.
_SPLIT_NIBBLES_ASM = "and.b32 even, $8, 0x0F0F0F0F; shr.b32 odd, $8, 4; and.b32 odd, odd, 0x0F0F0F0F;"
_FP4_PAIRS_ASM = " ".join(_build_fp4_pair_asm(pair) for pair in range(4))
_FP8_PAIRS_ASM = " ".join(_build_fp8_pair_asm(pair) for pair in range(2))

# Each of these takes a word of values and a word of two equal bfloat16 factors, and gives one bfloat16 for each value.
_DEQUANTIZE_FP4_ASM = gl.constexpr(f"{{ .reg .b32 bits, even, odd; {_SPLIT_NIBBLES_ASM} {_FP4_PAIRS_ASM} }}")
_DEQUANTIZE_FP8_ASM = gl.constexpr(f"{{ .reg .b32 bits; {_FP8_PAIRS_ASM} }}")
_SCALE_BF16_ASM = gl.constexpr("{ .reg .b32 bits; mul.rn.bf16x2 bits, $2, $3; mov.b32 {$0, $1}, bits; }")


@gluon.constexpr_function
def record_layout(threads_per_record: int, num_warps: int) -> gl.SliceLayout:
    """Returns the layout of a vector with one element per record. All of a record's threads hold its element."""
    threads_per_warp = [32 // threads_per_record, threads_per_record]
    return gl.SliceLayout(1, gl.BlockedLayout([1, 1], threads_per_warp, [num_warps, 1], order=[1, 0]))


@gluon.constexpr_function
def _word_layout(records: gl.SliceLayout, words_per_thread: int) -> gl.BlockedLayout:
    """Returns the layout of [num_records, num_words] in which each of a record's threads holds consecutive words."""
    parent = records.parent
    return gl.BlockedLayout([1, words_per_thread], parent.threads_per_warp, parent.warps_per_cta, order=[1, 0])


@gluon.constexpr_function
def _split_among_threads(records: gl.SliceLayout, num_words: int) -> int:
    """Returns how many of a record's `num_words` words each of its threads holds."""
    words_per_thread: int = num_words // records.parent.threads_per_warp[1]
    return words_per_thread


@gluon.constexpr_function
def _count_segment_words(format: int, segment: int) -> int:
    """Returns the number of words in a segment of a record."""
    if format == NVFP4:
        return int(_FP4_WORDS.value)
    is_bf16 = format == FP8_BF16_ROPE and segment == _ROPE_SEGMENT
    return int(_BF16_WORDS.value if is_bf16 else _FP8_WORDS.value)


@gluon.jit
def _load_words(byte_ptrs: gl.tensor, NUM_WORDS: gl.constexpr, WORDS_PER_THREAD: gl.constexpr) -> gl.tensor:
    """Loads [num_records, NUM_WORDS] int32 from [num_records] pointers, with vector loads of up to 16 bytes."""
    layout: gl.constexpr = _word_layout(byte_ptrs.type.layout, WORDS_PER_THREAD)
    word_ptrs = gl.multiple_of(as_pointer(byte_ptrs, gl.int32), min(4 * WORDS_PER_THREAD, 16))
    word_ptrs = gl.convert_layout(word_ptrs, gl.SliceLayout(1, layout), assert_trivial=True)
    return gl.load(word_ptrs[:, None] + gl.arange(0, NUM_WORDS, gl.SliceLayout(0, layout))[None, :])


@gluon.jit
def _load_values(data_ptrs: gl.tensor, SEGMENT: gl.constexpr, region: RegionView) -> gl.tensor:
    """Loads the values of one segment of each record, as [num_records, num_words] int32."""
    NUM_WORDS: gl.constexpr = _count_segment_words(region.format, SEGMENT)
    segment_ptrs = data_ptrs + 4 * _count_segment_words(region.format, 0) * SEGMENT
    return _load_words(segment_ptrs, NUM_WORDS, _split_among_threads(data_ptrs.type.layout, NUM_WORDS))


@gluon.jit
def _spread_scales(word: gl.tensor, FIRST_BYTE: gl.constexpr, packed: gl.tensor, region: RegionView) -> gl.tensor:
    """Returns the scale byte for each of a segment's words, in the shape of `packed`.

    `word` is [num_records] int32, and holds the segment's scales from FIRST_BYTE on.
    """
    layout: gl.constexpr = packed.type.layout
    NUM_WORDS: gl.constexpr = packed.shape[1]
    WORDS_PER_GROUP: gl.constexpr = NUM_WORDS * NUM_SEGMENTS // region.scale_bytes
    word = gl.convert_layout(word, gl.SliceLayout(1, layout), assert_trivial=True)
    byte_indices = FIRST_BYTE + gl.arange(0, NUM_WORDS, gl.SliceLayout(0, layout)) // WORDS_PER_GROUP
    return (word[:, None] >> (8 * byte_indices[None, :])) & 0xFF


@gluon.jit
def _interleave4(x0: gl.tensor, x1: gl.tensor, x2: gl.tensor, x3: gl.tensor) -> gl.tensor:
    """Stacks four tensors along two new trailing axes, so that flattening those axes gives x0, x1, x2, x3."""
    return gl.join(gl.join(x0, x2), gl.join(x1, x3))


@gluon.jit
def _dequantize(packed: gl.tensor, scale_word: gl.tensor, SEGMENT: gl.constexpr, region: RegionView) -> gl.tensor:
    """Dequantizes the words of one segment into [num_records, SEGMENT_DIM] bfloat16.

    `scale_word` is [num_records] int32, and is the aligned word that holds the segment's scales. The values come out
    2^KEY_EXPONENT_SHIFT times too small. In each branch, `x[i]` holds value `i` of every word.
    """
    NUM_WORDS: gl.constexpr = packed.shape[1]
    FIRST_SCALE_BYTE: gl.constexpr = SEGMENT * (region.scale_bytes // NUM_SEGMENTS) % 4
    if NUM_WORDS == _FP4_WORDS:
        # The scales are FP8 values, and are converted to float32 by shifting their bits too.
        scale_bytes = _spread_scales(scale_word, FIRST_SCALE_BYTE, packed, region)
        scales = (scale_bytes << 20).to(gl.float32, bitcast=True) * 2.0**120
        bf16_factors = (scales * 2.0 ** (126 - KEY_EXPONENT_SHIFT)).to(gl.int32, bitcast=True) >> 16
        factors = bf16_factors * 0x0001_0001  # This copies each factor into both halves of its word.
        x = gl.inline_asm_elementwise(
            _DEQUANTIZE_FP4_ASM, "=h," * 8 + "r,r", [packed, factors], dtype=(gl.bfloat16,) * 8, is_pure=True, pack=1
        )
        values = gl.join(_interleave4(x[0], x[2], x[4], x[6]), _interleave4(x[1], x[3], x[5], x[7]))
    elif NUM_WORDS == _BF16_WORDS:
        # These channels are bfloat16 already, but must be scaled down like the others.
        factors = gl.full_like(packed, (127 - KEY_EXPONENT_SHIFT) * _EXPONENT_TO_BF16X2)
        x = gl.inline_asm_elementwise(
            _SCALE_BF16_ASM, "=h,=h,r,r", [packed, factors], dtype=(gl.bfloat16,) * 2, is_pure=True, pack=1
        )
        values = gl.join(x[0], x[1])
    else:
        # The scales are biased exponents.
        exponents = _spread_scales(scale_word, FIRST_SCALE_BYTE, packed, region) + (120 - KEY_EXPONENT_SHIFT)
        factors = exponents * _EXPONENT_TO_BF16X2
        x = gl.inline_asm_elementwise(
            _DEQUANTIZE_FP8_ASM, "=h," * 4 + "r,r", [packed, factors], dtype=(gl.bfloat16,) * 4, is_pure=True, pack=1
        )
        values = _interleave4(x[0], x[1], x[2], x[3])
    return gl.reshape(values, (packed.shape[0], SEGMENT_DIM))


@gluon.jit
def load_records(data_ptrs: gl.tensor, scales_ptrs: gl.tensor, region: RegionView) -> gl.tuple:
    """Issues the loads of whole records, from [num_records] pointers. Nothing waits for them until they are used.

    The result is a tuple of [num_records, num_words] int32 tensors: first the scales, and then each segment. All of a
    record's threads get all of its scales.
    """
    NUM_SCALE_WORDS: gl.constexpr = region.scale_bytes // 4
    words: gl.tuple = (_load_words(scales_ptrs, NUM_SCALE_WORDS, NUM_SCALE_WORDS),)
    for segment in gl.static_range(NUM_SEGMENTS):
        words += (_load_values(data_ptrs, segment, region),)
    return words


@gluon.jit
def dequantize_segment(words: gl.tuple, SEGMENT: gl.constexpr, region: RegionView) -> gl.tensor:
    """Dequantizes one segment of the result of `load_records` into [num_records, SEGMENT_DIM] bfloat16."""
    # One word holds all of the segment's scales. A tensor cannot be indexed, so a masked sum selects that word. This
    # compiles to a choice among the thread's own registers.
    scale_words = words[0]
    NUM_SCALE_WORDS: gl.constexpr = scale_words.shape[1]
    word_indices = gl.arange(0, NUM_SCALE_WORDS, gl.SliceLayout(0, scale_words.type.layout))
    is_selected = word_indices[None, :] == SEGMENT * NUM_SCALE_WORDS // NUM_SEGMENTS
    scale_word = gl.sum(gl.where(is_selected, scale_words, 0), 1)
    return _dequantize(words[1 + SEGMENT], scale_word, SEGMENT, region)
