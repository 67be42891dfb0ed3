"""Gluon device functions for RoPE, and for the epilogue of Hopper's attention kernels.

They take any layout in which a thread holds pairs of adjacent channels, and their results do not depend on it.
"""

from typing import NamedTuple

from triton.experimental import gluon
from triton.experimental.gluon import language as gl

from rorqual.ops.common.arithmetic import exponent_to_scale, quantize_fp8
from rorqual.ops.linear.matmul_loops import ActivationArgs
from rorqual.ops.sparse_attention.sm90_layouts import HEAD_DIM, NUM_SLICES, ROPE_DIM, SLICE_DIM, row_layout


class HeadArgs(NamedTuple):
    """The arguments of `sparse_attention` that apply to the heads, bundled as one kernel argument."""

    cos_sin_ptr: gl.tensor  # [num_tokens, ROPE_DIM // 2, 2] float32
    sinks_ptr: gl.tensor  # [num_heads] float32
    num_heads: gl.constexpr
    q_norm_eps: gl.constexpr  # It is 0 if the queries are not normalized.


@gluon.jit
def load_cos_sin(args: HeadArgs, token: gl.tensor, layout: gl.constexpr) -> gl.tensor:
    """Loads a token's interleaved cosines and sines as [ROPE_DIM] float32, for rows that have `layout`."""
    return gl.load(args.cos_sin_ptr + token * ROPE_DIM + gl.arange(0, ROPE_DIM, gl.SliceLayout(0, layout)))


@gluon.jit
def apply_rope(x: gl.tensor, cos_sin: gl.tensor, SIGN: gl.constexpr) -> gl.tensor:
    """Rotates [num_heads, ROPE_DIM] bfloat16. SIGN is 1 for RoPE, and -1 for its inverse."""
    NUM_HEADS: gl.constexpr = x.shape[0]
    cos_sin = gl.convert_layout(cos_sin, gl.SliceLayout(0, x.type.layout), assert_trivial=True)
    cos_sin = cos_sin[None, :].broadcast_to(NUM_HEADS, ROPE_DIM)
    cos, sin = gl.split(gl.reshape(cos_sin, (NUM_HEADS, ROPE_DIM // 2, 2)))
    even, odd = gl.split(gl.reshape(x.to(gl.float32), (NUM_HEADS, ROPE_DIM // 2, 2)))
    rotated = gl.join(gl.fma(even, cos, odd * (sin * -SIGN)), gl.fma(odd, cos, even * (sin * SIGN)))
    rotated = gl.reshape(rotated, (NUM_HEADS, ROPE_DIM))
    return gl.convert_layout(rotated, x.type.layout, assert_trivial=True).to(gl.bfloat16)


@gluon.jit
def _split_halves(values: gl.tensor) -> tuple[gl.tensor, gl.tensor]:
    """Splits [num_heads, SLICE_DIM] into its first and its last ROPE_DIM channels."""
    low, high = gl.split(gl.permute(gl.reshape(values, (values.shape[0], 2, ROPE_DIM)), (0, 2, 1)))
    return low, high


@gluon.jit
def _store_rows(values: gl.tensor, out_ptr: gl.tensor, first_head: gl.tensor, NUM_HEADS: gl.constexpr) -> None:
    """Stores rows of 128 bytes, one for each head from `first_head` on. `out_ptr` points into the token's head 0."""
    layout: gl.constexpr = row_layout(gl.num_warps(), values.dtype.primitive_bitwidth // 8)
    heads = first_head + gl.arange(0, values.shape[0], gl.SliceLayout(1, layout))[:, None]
    channels = gl.arange(0, values.shape[1], gl.SliceLayout(0, layout))[None, :]
    gl.store(out_ptr + heads * HEAD_DIM + channels, gl.convert_layout(values, layout), mask=heads < NUM_HEADS)


@gluon.jit
def store_slice(
    values: gl.tensor,
    cos_sin: gl.tensor | None,
    out: ActivationArgs,
    token: gl.tensor,
    first_head: gl.tensor,
    slice_idx: gl.tensor,
    NUM_HEADS: gl.constexpr,
) -> None:
    """Stores [num_heads, SLICE_DIM] bfloat16 as one slice of a token's output, and quantizes it if the output is FP8.

    `cos_sin` is given for the last slice, whose RoPE channels are rotated back.
    """
    out_ptr = out.values_ptr + token.to(gl.int64) * (NUM_HEADS * HEAD_DIM) + slice_idx * SLICE_DIM
    low, high = _split_halves(values)
    if cos_sin is not None:
        high = apply_rope(high, cos_sin, SIGN=-1)

    if out_ptr.dtype.element_ty == gl.bfloat16:
        _store_rows(low, out_ptr, first_head, NUM_HEADS)
        _store_rows(high, out_ptr + ROPE_DIM, first_head, NUM_HEADS)
    else:
        rotated = gl.reshape(gl.permute(gl.join(low, high), (0, 2, 1)), values.shape)
        rotated = gl.convert_layout(rotated, values.type.layout, assert_trivial=True)
        quantized, exponents = quantize_fp8(rotated.to(gl.float32))
        _store_rows(quantized, out_ptr, first_head, NUM_HEADS)

        # With its axis of size 1, a thread would hold each scale many times, and would store every copy.
        scales = exponent_to_scale(gl.max(exponents, 1))
        heads = first_head + gl.arange(0, values.shape[0], scales.type.layout)
        groups = (heads * NUM_SLICES + slice_idx).to(gl.int64)
        scale_ptrs = out.scales_ptr + groups * out.scale_stride + token
        gl.store(scale_ptrs, scales, mask=heads < NUM_HEADS)
