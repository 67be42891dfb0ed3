"""Hopper's pass over four bfloat16 copies, which adds a sublayer's output to them and projects the result.

A program owns a "slice" of 128 channels of every copy, and computes that slice's term of the projections. The weights
are the tensor cores' left operand, with four rows for each gate: its three pieces, and a spare one.

The kernels in `sm90_decode.py` and `sm90_prefill.py` give a token the same bits. For each copy and piece, the tensor
cores sum the slice's channels in order, which `mma.sync` and `wgmma` do alike in bfloat16. The copies are then added
pairwise, and the pieces last.
"""

import torch
from torch import Tensor

from rorqual.ops.common.launch import cached_constexpr
from rorqual.ops.mhc import sm90_decode, sm90_prefill
from rorqual.ops.mhc.arithmetic import build_output_args, build_residual_args
from rorqual.ops.mhc.reference import ExpertOutputs, HyperConnection
from rorqual.ops.mhc.sm90_common import NUM_COLUMNS, SLICE_SIZE, UpdateResults

_MAX_DECODE_TOKENS = 16  # The decode kernel reads the weights again for every four tokens.


def can_add(output: Tensor | ExpertOutputs) -> bool:
    """Tells whether `update_and_project` has room for all parts of an output."""
    return not isinstance(output, ExpertOutputs) or output.topk_indices.shape[1] <= sm90_prefill.MAX_TOP_K


def update_and_project(
    residual: Tensor, output: Tensor | ExpertOutputs | None, gates: Tensor | None, hc: HyperConnection, collapses: bool
) -> tuple[Tensor, Tensor, Tensor | None]:
    """Returns the new residual and its projections, and with `collapses` also its sum by the pre gates in `gates`.

    That sum is a residual of one copy, so the next kernel reads only a quarter as much.
    """
    num_tokens, _, hidden_size = residual.shape
    new_residual = residual if output is None else residual.new_empty(residual.shape)
    terms = residual.new_empty(num_tokens, hidden_size // SLICE_SIZE.value, NUM_COLUMNS.value, dtype=torch.float32)
    collapsed = residual.new_empty(num_tokens, 1, hidden_size) if collapses else None
    out = UpdateResults(
        residual_ptr=new_residual,
        terms_ptr=terms,
        collapsed_ptr=new_residual if collapsed is None else collapsed,
        collapses=cached_constexpr(collapses),
    )

    kernel = sm90_decode if num_tokens <= _MAX_DECODE_TOKENS else sm90_prefill
    output_args = None if output is None else build_output_args(output)
    kernel.update_and_project(build_residual_args(residual), output_args, gates, hc, out)
    return new_residual, terms, collapsed
