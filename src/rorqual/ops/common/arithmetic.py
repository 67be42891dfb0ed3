"""Device functions that several kernels share. Values are float32 throughout, rounded where the twins round."""

import triton
import triton.language as tl

_FP4_LOOKUP_ASM = """{{
    .reg .b32 sizes, signs;
    and.b32 sizes, $1, 0x77777777; shr.b32 sizes, sizes, {shift}; prmt.b32 sizes, $2, $6, sizes;
    shl.b32 signs, $1, 4; prmt.b32 signs, signs, $1, {order};
    lop3.b32 $0, sizes, signs, 0x80808080, 0xF8;
}}"""
_FP4_LOOKUP_FIRST_HALF_ASM = tl.constexpr(_FP4_LOOKUP_ASM.format(shift=0, order=0x5140))
_FP4_LOOKUP_SECOND_HALF_ASM = tl.constexpr(_FP4_LOOKUP_ASM.format(shift=16, order=0x7362))


@triton.jit
def round_to_dtype(x: tl.tensor, dtype: tl.constexpr) -> tl.tensor:
    return x.to(dtype).to(tl.float32)


@triton.jit
def dot(a: tl.tensor, b: tl.tensor, accumulator: tl.tensor | None = None) -> tl.tensor:
    """Float32 operands would otherwise be cut to TF32."""
    return tl.dot(a, b, accumulator, input_precision="ieee")


@triton.jit
def log1p(x: tl.tensor) -> tl.tensor:
    near = 1 + x
    return tl.where(near == 1, x, tl.log(near) * (x / tl.where(near == 1, 1.0, near - 1)))


@triton.jit
def exponent_to_scale(exponent: tl.tensor) -> tl.tensor:
    return (exponent.to(tl.int32) << 23).to(tl.float32, bitcast=True)


@triton.jit
def _scale_groups(groups: tl.tensor, largest: tl.constexpr, floor: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    bound = tl.maximum(tl.max(tl.abs(groups), -1, keep_dims=True), floor) * (1 / largest)
    exponents = (bound.to(tl.int32, bitcast=True) + 0x7FFFFF) >> 23
    return groups * exponent_to_scale(254 - exponents), exponents


@triton.jit
def quantize_fp8(groups: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The last axis is one group. Returns e4m3 values, and int32 exponents with that axis kept."""
    values, exponents = _scale_groups(groups, 448.0, 1e-4)
    return values.to(tl.float8e4nv), exponents


@triton.jit
def _to_fp4_codes(values: tl.tensor) -> tl.tensor:
    size = tl.abs(values)
    codes = (values < 0).to(tl.int32) * 8 + (size > 0.25) + (size >= 0.75) + (size > 1.25) + (size >= 1.75)
    return codes + (size > 2.5) + (size >= 3.5) + (size > 5.0)


@triton.jit
def quantize_fp4(groups: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Likewise, with int32 codes."""
    values, exponents = _scale_groups(groups, 6.0, 6 * 2.0**-126)
    return _to_fp4_codes(values), exponents


@triton.jit
def round_to_fp4(groups: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Likewise, with the codes' values. Adding a number whose last bit is the spacing makes the adder round."""
    values, exponents = _scale_groups(groups, 6.0, 6 * 2.0**-126)
    binade = (values.to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)
    offset = tl.maximum(binade, 1.0) * (1.5 * 2**22)
    return values + offset - offset, exponents


@triton.jit
def quantize_nvfp4(groups: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Likewise, with the bytes of e4m3 scales. The divisions must be exact, since ties are common."""
    largest = tl.minimum(tl.maximum(tl.max(tl.abs(groups), -1, keep_dims=True), 6 * 2.0**-9), 6 * 448.0)
    scales = tl.div_rn(largest, 6.0).to(tl.float8e4nv)
    return _to_fp4_codes(tl.div_rn(groups, scales.to(tl.float32))), scales.to(tl.uint8, bitcast=True)


@triton.jit
def fp4_bits_to_float(codes: tl.tensor) -> tl.tensor:
    """2^-14 times the values: what their bits mean in a float16."""
    return (((codes & 7) << 9) | ((codes & 8) << 12)).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)


@triton.jit
def unpack_fp4_half(codes: tl.tensor, half: tl.constexpr) -> tl.tensor:
    """uint8 [n, bytes] -> int32 [n, bytes]: the first or the last four nibbles of every four bytes."""
    rows: tl.constexpr = codes.shape[0]
    pairs = tl.split(tl.permute(tl.reshape(codes.to(tl.int32), (rows, codes.shape[1] // 4, 2, 2)), (0, 1, 3, 2)))[half]
    return tl.reshape(tl.join(pairs & 15, pairs >> 4), codes.shape)


@triton.jit
def lookup_fp4_half(codes: tl.tensor, low: tl.tensor, high: tl.tensor, half: tl.constexpr) -> tl.tensor:
    """The same nibbles as e4m3 values. A thread must hold whole words.

    The bytes of the int32 tables are the results for magnitudes 0 to 3, and 4 to 7.
    """
    assembly: tl.constexpr = _FP4_LOOKUP_SECOND_HALF_ASM if half else _FP4_LOOKUP_FIRST_HALF_ASM
    return tl.inline_asm_elementwise(assembly, "=r" + ",r" * 9, [codes, low, high], tl.float8e4nv, True, pack=4)


@triton.jit
def rescale_fp4_to_fp8(values: tl.tensor, exponents: tl.tensor, largest: tl.tensor) -> tl.tensor:
    """e4m3 values in units of 2^-6 of the scale `largest`; see `indexer.FP4_IN_FP8`."""
    return (values * exponent_to_scale(tl.maximum(exponents - largest + (127 + 6), 0))).to(tl.float8e4nv)


@triton.jit
def load_cos_sin(turn: tl.tensor, width: tl.constexpr, rotary: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """One token's cosines and sines, each [1, width / 2]. All but the tail stay still."""
    pair = tl.arange(0, width // 2)[None, :] - (width - rotary) // 2
    return tl.load(turn + 2 * pair, pair >= 0, 1.0), tl.load(turn + 2 * pair + 1, pair >= 0, 0.0)


@triton.jit
def apply_rope(x: tl.tensor, turn: tl.tuple, sign: tl.constexpr = 1) -> tl.tensor:
    """x is [rows, width]."""
    cos, sin = turn[0], turn[1] * sign
    even, odd = tl.split(tl.reshape(x, (x.shape[0], x.shape[1] // 2, 2)))
    return tl.reshape(tl.join(even * cos - odd * sin, even * sin + odd * cos), x.shape)


@triton.jit
def load_and_apply_rope(x: tl.tensor, turn: tl.tensor, rotary: tl.constexpr, sign: tl.constexpr = 1) -> tl.tensor:
    return apply_rope(x, load_cos_sin(turn, x.shape[1], rotary), sign)


@triton.jit
def hadamard_signs(width: tl.constexpr) -> tl.tensor:
    """Entry (a, b) is -1 where a AND b has an odd number of bits. For widths up to 256."""
    bits = tl.arange(0, width)[:, None] & tl.arange(0, width)[None, :]
    bits ^= bits >> 4
    return 1.0 - 2.0 * ((0x6996 >> (bits & 15)) & 1).to(tl.float32)
