"""The Triton kernels and launchers of mHC. `reference.py` describes the pre, post and comb gates."""

from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from rorqual.ops.common.arithmetic import round_to_dtype
from rorqual.ops.common.launch import launch, next_power_of_2, pdl_wait
from rorqual.ops.mhc.reference import HyperConnection
from rorqual.ops.norm import RMSNorm
from rorqual.ops.norm.kernels import choose_norm_warps
from rorqual.sizes import cdiv

# These replace the results of `_build_gate_args` when a kernel is given the previous sublayer's gates.
_NO_GATE_ARGS: dict[str, Any] = {
    "projected_ptr": None,
    "base_ptr": None,
    "scale_ptr": None,
    "hc_eps": None,
    "NUM_GATES": 0,
    "NUM_PIECES": 0,
}


@triton.jit
def _sum_pieces(projected_ptrs: tl.tensor, NUM_GATES: tl.constexpr, NUM_PIECES: tl.constexpr) -> tl.tensor:
    """Adds up the projections by the pieces of a split float32 weight, given pointers into the first piece."""
    total = tl.load(projected_ptrs)
    for piece in tl.static_range(1, NUM_PIECES):
        total += tl.load(projected_ptrs + piece * NUM_GATES)
    return total


@triton.jit
def _compute_logits(
    projected_ptr: tl.tensor,
    gate_indices: tl.tensor,
    scale: tl.tensor,
    base_ptr: tl.tensor,
    NUM_GATES: tl.constexpr,
    NUM_PIECES: tl.constexpr,
) -> tl.tensor:
    """Returns one token's float32 logits for the gates at `gate_indices`."""
    return _sum_pieces(projected_ptr + gate_indices, NUM_GATES, NUM_PIECES) * scale + tl.load(base_ptr + gate_indices)


@triton.jit
def _hc_collapse_kernel(
    residual_ptr: tl.tensor,  # [num_tokens, HC_MULT, HIDDEN_SIZE] in the model's dtype
    projected_ptr: tl.tensor | None,  # [num_tokens, NUM_PIECES, NUM_GATES] float32
    base_ptr: tl.tensor | None,  # [NUM_GATES] float32
    scale_ptr: tl.tensor | None,  # [1 or 3] float32
    hc_eps: float | None,
    NUM_GATES: tl.constexpr,
    NUM_PIECES: tl.constexpr,
    previous_gates_ptr: tl.tensor | None,  # [num_tokens, HC_MULT * (HC_MULT + 2)] float32
    norm_weight_ptr: tl.tensor,  # [HIDDEN_SIZE] float32
    norm_eps: float,
    out_ptr: tl.tensor,  # [num_tokens, HIDDEN_SIZE] in the model's dtype
    inv_rms_ptr: tl.tensor,  # [num_tokens, 1] float32
    HC_MULT: tl.constexpr,
    HIDDEN_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """Each program collapses and normalizes one token's residual. The grid is (num_tokens,).

    If `previous_gates_ptr` is given, the six arguments before it are unused.
    """
    token = tl.program_id(0).to(tl.int64)
    channels = tl.arange(0, BLOCK_SIZE)
    norm_weight_ptrs = norm_weight_ptr + channels
    norm_weight = tl.load(norm_weight_ptrs, mask=channels < HIDDEN_SIZE, other=0.0)

    pdl_wait()
    copies: tl.tuple = ()
    for i in tl.static_range(HC_MULT):
        copy_ptrs = residual_ptr + (token * HC_MULT + i) * HIDDEN_SIZE + channels
        copies += (tl.load(copy_ptrs, mask=channels < HIDDEN_SIZE, other=0.0),)

    # The gates' inputs are loaded before the first reduction, which these loads would otherwise wait for.
    squares = 0.0
    logits: tl.tuple = ()
    bases: tl.tuple = ()
    previous_pre: tl.tuple = ()
    for i in tl.static_range(HC_MULT):
        squares += copies[i].to(tl.float32) * copies[i].to(tl.float32)
        if previous_gates_ptr is None:
            projection = _sum_pieces(projected_ptr + token * NUM_PIECES * NUM_GATES + i, NUM_GATES, NUM_PIECES)
            logits += (projection * tl.load(scale_ptr),)
            bases += (tl.load(base_ptr + i),)
        else:
            previous_pre += (tl.load(previous_gates_ptr + token * HC_MULT * (HC_MULT + 2) + i),)
    inv_rms = tl.rsqrt(tl.sum(squares) / (HC_MULT * HIDDEN_SIZE) + norm_eps)

    collapsed = 0.0
    for i in tl.static_range(HC_MULT):
        pre = tl.sigmoid(logits[i] * inv_rms + bases[i]) + hc_eps if previous_gates_ptr is None else previous_pre[i]
        collapsed += pre * copies[i].to(tl.float32)

    collapsed = round_to_dtype(collapsed, out_ptr.dtype.element_ty)
    collapsed *= tl.rsqrt(tl.sum(collapsed * collapsed) / HIDDEN_SIZE + norm_eps)
    tl.store(out_ptr + token * HIDDEN_SIZE + channels, collapsed * norm_weight, mask=channels < HIDDEN_SIZE)
    tl.store(inv_rms_ptr + token, inv_rms)


def hc_collapse(
    residual: Tensor,
    projected: Tensor | None,
    hc: HyperConnection | None,
    norm: RMSNorm,
    previous_gates: Tensor | None,
) -> tuple[Tensor, Tensor]:
    num_tokens, hc_mult, hidden_size = residual.shape
    out = residual.new_empty(num_tokens, hidden_size)
    inv_rms = residual.new_empty(num_tokens, 1, dtype=torch.float32)
    block_size = next_power_of_2(hidden_size)
    gate_args = _NO_GATE_ARGS if projected is None or hc is None else _build_gate_args(projected, hc)
    launch(
        _hc_collapse_kernel,
        (num_tokens,),
        residual,
        **gate_args,
        previous_gates_ptr=previous_gates,
        norm_weight_ptr=norm.weight,
        norm_eps=norm.eps,
        out_ptr=out,
        inv_rms_ptr=inv_rms,
        HC_MULT=hc_mult,
        HIDDEN_SIZE=hidden_size,
        BLOCK_SIZE=block_size,
        num_warps=choose_norm_warps(block_size),
    )
    return out, inv_rms


def _build_gate_args(projected: Tensor, hc: HyperConnection) -> dict[str, Any]:
    """Returns the keyword arguments from which a kernel computes gate logits."""
    num_gates = len(hc.base)
    return {
        "projected_ptr": projected,
        "base_ptr": hc.base,
        "scale_ptr": hc.scale,
        "hc_eps": hc.eps,
        "NUM_GATES": num_gates,
        "NUM_PIECES": projected.shape[1] // num_gates,
    }


@triton.jit
def _hc_gates_kernel(
    projected_ptr: tl.tensor,  # [num_tokens, NUM_PIECES, NUM_GATES] float32
    base_ptr: tl.tensor,  # [NUM_GATES] float32
    scale_ptr: tl.tensor,  # [1 or 3] float32
    hc_eps: float,
    NUM_GATES: tl.constexpr,
    NUM_PIECES: tl.constexpr,
    inv_rms_ptr: tl.tensor,  # [num_tokens, 1] float32
    out_ptr: tl.tensor,  # [num_tokens, NUM_GATES] float32
    HC_MULT: tl.constexpr,
    SINKHORN_ITERS: tl.constexpr,
) -> None:
    """Each program computes all gates of one token. The grid is (num_tokens,)."""
    pdl_wait()
    token = tl.program_id(0).to(tl.int64)
    copy_indices = tl.arange(0, HC_MULT)
    projected_ptr += token * NUM_PIECES * NUM_GATES
    out_ptr += token * NUM_GATES
    inv_rms = tl.load(inv_rms_ptr + token)

    pre_scale = inv_rms * tl.load(scale_ptr)
    pre_logits = _compute_logits(projected_ptr, copy_indices, pre_scale, base_ptr, NUM_GATES, NUM_PIECES)
    tl.store(out_ptr + copy_indices, tl.sigmoid(pre_logits) + hc_eps)

    if NUM_GATES > HC_MULT:
        post_indices = HC_MULT + copy_indices
        post_scale = inv_rms * tl.load(scale_ptr + 1)
        post_logits = _compute_logits(projected_ptr, post_indices, post_scale, base_ptr, NUM_GATES, NUM_PIECES)
        tl.store(out_ptr + HC_MULT + copy_indices, 2 * tl.sigmoid(post_logits))

        cells = HC_MULT * copy_indices[:, None] + copy_indices[None, :]
        comb_indices = 2 * HC_MULT + cells
        comb_scale = inv_rms * tl.load(scale_ptr + 2)
        comb_logits = _compute_logits(projected_ptr, comb_indices, comb_scale, base_ptr, NUM_GATES, NUM_PIECES)

        # Sinkhorn's iterations normalize rows and columns in turn, starting with a softmax over each row.
        comb = tl.exp(comb_logits - tl.max(comb_logits, 1, keep_dims=True))
        comb = comb / tl.sum(comb, 1, keep_dims=True) + hc_eps
        comb /= tl.sum(comb, 0, keep_dims=True) + hc_eps
        for _ in range(SINKHORN_ITERS - 1):
            comb /= tl.sum(comb, 1, keep_dims=True) + hc_eps
            comb /= tl.sum(comb, 0, keep_dims=True) + hc_eps
        tl.store(out_ptr + 2 * HC_MULT + cells, comb)


def hc_gates(projected: Tensor, inv_rms: Tensor, hc: HyperConnection, hc_mult: int) -> Tensor:
    num_tokens = len(projected)
    out = projected.new_empty(num_tokens, len(hc.base))
    launch(
        _hc_gates_kernel,
        (num_tokens,),
        **_build_gate_args(projected, hc),
        inv_rms_ptr=inv_rms,
        out_ptr=out,
        HC_MULT=hc_mult,
        SINKHORN_ITERS=hc.sinkhorn_iters,
        num_warps=1,
    )
    return out


@triton.jit
def _hc_post_kernel(
    residual_ptr: tl.tensor,  # [num_tokens, HC_MULT, HIDDEN_SIZE] in the model's dtype
    sublayer_out_ptr: tl.tensor,  # [num_tokens, HIDDEN_SIZE] in the model's dtype
    gates_ptr: tl.tensor,  # [num_tokens, HC_MULT * (HC_MULT + 2)] float32
    out_ptr: tl.tensor,  # [num_tokens, HC_MULT, HIDDEN_SIZE] in the model's dtype
    HC_MULT: tl.constexpr,
    HIDDEN_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """Each program computes BLOCK_SIZE channels of all copies of one token.

    The grid is (num_tokens, channel blocks).
    """
    pdl_wait()
    token = tl.program_id(0).to(tl.int64)
    copy_indices = tl.arange(0, HC_MULT)[:, None]
    channels = tl.program_id(1) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)[None, :]

    # This skips the token's pre gates. Its post gates come next, followed by one row of comb for each source copy.
    gates_ptr += token * HC_MULT * (HC_MULT + 2) + HC_MULT
    post = tl.load(gates_ptr + copy_indices)
    sublayer_out_ptrs = sublayer_out_ptr + token * HIDDEN_SIZE + channels
    sublayer_out = tl.load(sublayer_out_ptrs, mask=channels < HIDDEN_SIZE)
    total = post * sublayer_out.to(tl.float32)
    for source in tl.static_range(HC_MULT):
        source_ptrs = residual_ptr + (token * HC_MULT + source) * HIDDEN_SIZE + channels
        source_values = tl.load(source_ptrs, mask=channels < HIDDEN_SIZE).to(tl.float32)
        comb_row = tl.load(gates_ptr + (source + 1) * HC_MULT + copy_indices)
        total += comb_row * source_values
    tl.store(out_ptr + (token * HC_MULT + copy_indices) * HIDDEN_SIZE + channels, total, mask=channels < HIDDEN_SIZE)


def hc_post(residual: Tensor, sublayer_out: Tensor, gates: Tensor) -> Tensor:
    num_tokens, hc_mult, hidden_size = residual.shape
    out = torch.empty_like(residual)
    max_block_size = 1024 if next_power_of_2(num_tokens) > 32 else 256  # Few tokens need more programs to fill the GPU.
    block_size = next_power_of_2(hidden_size, maximum=max_block_size)
    launch(
        _hc_post_kernel,
        (num_tokens, cdiv(hidden_size, block_size)),
        residual,
        sublayer_out,
        gates,
        out,
        HC_MULT=hc_mult,
        HIDDEN_SIZE=hidden_size,
        BLOCK_SIZE=block_size,
    )
    return out
