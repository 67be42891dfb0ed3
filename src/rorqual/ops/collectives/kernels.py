"""The Triton kernel for the local part of a sum across ranks. `reference` documents its launcher."""

import triton
import triton.language as tl
from torch import Tensor

from rorqual.ops.common.launch import launch, pdl_wait
from rorqual.sizes import cdiv

_BLOCK_SIZE = 1024


@triton.jit
def sum_in_rank_order(ptrs: tl.tensor, rank_stride: tl.tensor, mask: tl.tensor, NUM_RANKS: tl.constexpr) -> tl.tensor:
    """Returns the float32 sum of the ranks' terms, where `ptrs` points at the first rank's.

    The loads bypass L1, because other GPUs may have written the terms during this kernel.
    """
    total = tl.load(ptrs, mask=mask, cache_modifier=".cg").to(tl.float32)
    for _ in tl.static_range(1, NUM_RANKS):
        ptrs += rank_stride
        total += tl.load(ptrs, mask=mask, cache_modifier=".cg").to(tl.float32)
    return total


@triton.jit
def _sum_ranks_kernel(
    terms_ptr: tl.tensor,  # [NUM_RANKS, numel] in the model's dtype
    out_ptr: tl.tensor,  # [numel] in the model's dtype
    numel: int,
    NUM_RANKS: tl.constexpr,
    BLOCK_SIZE: tl.constexpr,
) -> None:
    """Each program computes BLOCK_SIZE sums. The grid is (blocks,)."""
    pdl_wait()
    offsets = tl.program_id(0).to(tl.int64) * BLOCK_SIZE + tl.arange(0, BLOCK_SIZE)
    total = sum_in_rank_order(terms_ptr + offsets, numel, offsets < numel, NUM_RANKS)
    tl.store(out_ptr + offsets, total, mask=offsets < numel)


def sum_ranks(terms: Tensor) -> Tensor:
    assert terms.is_contiguous()
    num_ranks, numel = terms.shape
    out = terms.new_empty(numel)
    launch(
        _sum_ranks_kernel, (cdiv(numel, _BLOCK_SIZE),), terms, out, numel, NUM_RANKS=num_ranks, BLOCK_SIZE=_BLOCK_SIZE
    )
    return out
