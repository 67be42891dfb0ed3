"""The Triton kernel and launcher of Engram's gate."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from rorqual.ops.common.launch import launch, next_power_of_2, pdl_wait


@triton.jit
def _engram_gate_kernel(
    residual_ptr: tl.tensor,  # [num_tokens, hc_mult, HIDDEN_SIZE] in the model's dtype
    keys_and_value_ptr: tl.tensor,  # [num_tokens, hc_mult + 1, HIDDEN_SIZE] in the model's dtype
    weight_ptr: tl.tensor,  # [hc_mult, HIDDEN_SIZE] float32
    eps: float,
    out_ptr: tl.tensor,  # [num_tokens, hc_mult, HIDDEN_SIZE] in the model's dtype
    HIDDEN_SIZE: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """Each program updates one copy of one token's residual. The grid is (num_tokens, hc_mult)."""
    pdl_wait()
    token = tl.program_id(0).to(tl.int64)
    copy_idx = tl.program_id(1)
    hc_mult = tl.num_programs(1)
    channels = tl.arange(0, BLOCK_SIZE)
    offsets = (token * hc_mult + copy_idx) * HIDDEN_SIZE + channels
    mask = channels < HIDDEN_SIZE
    token_ptrs = keys_and_value_ptr + (token * (hc_mult + 1) * HIDDEN_SIZE + channels)

    x = tl.load(residual_ptr + offsets, mask=mask, other=0.0).to(tl.float32)
    key = tl.load(token_ptrs + copy_idx * HIDDEN_SIZE, mask=mask, other=0.0).to(tl.float32)
    weight = tl.load(weight_ptr + copy_idx * HIDDEN_SIZE + channels, mask=mask, other=0.0)
    score = tl.sum(x * weight * key) * HIDDEN_SIZE**-0.5
    score *= tl.rsqrt(tl.sum(x * x) / HIDDEN_SIZE + eps) * tl.rsqrt(tl.sum(key * key) / HIDDEN_SIZE + eps)

    # The gate is the sigmoid of the score's signed square root.
    root = tl.sqrt_rn(tl.maximum(tl.abs(score), 1e-6))
    gate = 1 / (1 + tl.exp(tl.where(score < 0, root, -root)))
    out_ptrs = out_ptr + offsets
    value = tl.load(token_ptrs + hc_mult * HIDDEN_SIZE, mask=mask).to(tl.float32)
    tl.store(out_ptrs, x + gate * value, mask=mask)


def engram_gate(residual: Tensor, keys_and_value: Tensor, weight: Tensor, eps: float) -> Tensor:
    num_tokens, hc_mult, hidden_size = residual.shape
    out = torch.empty_like(residual)
    launch(
        _engram_gate_kernel,
        (num_tokens, hc_mult),
        residual,
        keys_and_value,
        weight,
        eps,
        out,
        HIDDEN_SIZE=hidden_size,
        BLOCK_SIZE=next_power_of_2(hidden_size),
        num_warps=8,
    )
    return out
