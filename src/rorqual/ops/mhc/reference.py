"""The parameters of mHC, and the reference implementations of its operations.

The residual holds `hc_mult` copies of each token's hidden state. Around each sublayer, a projection of the residual
gives every token three kinds of gates, which lie in this order in a [num_tokens, num_gates] float32 tensor:

    pre    hc_mult weights, which collapse the copies into the sublayer's input.
    post   hc_mult weights, with which the sublayer's output is added to each copy.
    comb   A doubly stochastic [hc_mult, hc_mult] matrix that mixes the copies. Its row is the source copy.

A residual is [num_tokens, hc_mult, hidden_size] in the model's dtype. Only its channels must be contiguous, so the
first residual can be an expanded view of the embeddings.
"""

from dataclasses import replace
from math import isqrt
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rorqual.ops.common.dispatch import operation
from rorqual.ops.common.formats import Fp8Activations, LinearInput
from rorqual.ops.linear import LinearWeight
from rorqual.ops.norm import RMSNorm, apply_rms_norm, inverse_rms
from rorqual.sizes import cdiv

FP8_GROUP_SIZE = 128  # The kernels store one FP8 scale for this many channels.

_NUM_BFLOAT16_PIECES = 3  # Each piece holds 8 of a float32's 24 significant bits.


class HyperConnection(NamedTuple):
    """The parameters that compute one sublayer's gates.

    `num_gates` is hc_mult * (hc_mult + 2), or only hc_mult for the head, which has no post or comb gates.
    """

    projection: LinearWeight  # [num_pieces * num_gates, hc_mult * hidden_size]. The pieces sum to the float32 weight.
    base: Tensor  # [num_gates] float32, the bias of each gate's logit
    scale: Tensor  # [3] float32 (or [1] for the head), the factor of the logits of each kind of gate
    hc_mult: int
    eps: float
    sinkhorn_iters: int


class ExpertOutputs(NamedTuple):
    """An MoE's output before its experts are added up. Both outputs have the model's dtype."""

    routed: Tensor  # [num_tokens * top_k, hidden_size]
    shared: Tensor | None  # [num_tokens, hidden_size]
    topk_indices: Tensor  # [num_tokens, top_k] int32. Where it is -1, the row of `routed` is arbitrary and is left out.


def build_hyper_connection(
    weight: Tensor, base: Tensor, scale: Tensor, dtype: torch.dtype, eps: float, sinkhorn_iters: int
) -> HyperConnection:
    """Prepares a float32 [num_gates, hc_mult * hidden_size] weight for a residual of `dtype`.

    The weight is split into pieces of `dtype`. With three bfloat16 pieces, the tensor cores multiply a bfloat16
    residual by the weight with float32 precision. A float32 model needs only one piece.
    """
    num_pieces = 1 if dtype == torch.float32 else _NUM_BFLOAT16_PIECES
    pieces = []
    remainder = weight
    for _ in range(num_pieces):
        pieces.append(remainder.to(dtype))
        remainder = remainder - pieces[-1]

    num_gates = len(base)
    is_head = len(scale) == 1
    return HyperConnection(
        projection=LinearWeight(torch.cat(pieces)),
        base=base,
        scale=scale,
        hc_mult=num_gates if is_head else isqrt(num_gates),
        eps=eps,
        sinkhorn_iters=sinkhorn_iters,
    )


@operation
def hc_pre(
    residual: Tensor,
    output: Tensor | ExpertOutputs | None,
    gates: Tensor | None,
    hc: HyperConnection,
    norm: RMSNorm,
    reads_with_own_gates: bool,
    fp8_group_size: int,
) -> tuple[Tensor, LinearInput, Tensor]:
    """Does everything between two sublayers: adds the output of one to the residual, and computes the next one's input.

    Args:
        residual: The residual that the previous sublayer read.
        output: That sublayer's [num_tokens, hidden_size] output, or None if the residual already includes it.
        gates: That sublayer's gates, whose rows may be strided. They may be None if they are not used.
        hc: The next sublayer's hyper-connection.
        norm: Its input norm.
        reads_with_own_gates: Whether the pre gates come from `hc`, as in V4, or from `gates`, as in V4.1.
        fp8_group_size: Unless it is 0, the input is also quantized to FP8. If it is over 128, each token has a single
            scale, which is repeated for each group of 128 channels.

    Returns:
        The new residual, the next sublayer's [num_tokens, hidden_size] input, and its gates.
    """
    if output is not None:
        assert gates is not None
        residual = _add_output(residual, output, gates)

    new_gates = _compute_gates(residual, hc, norm.eps)
    pre_gates = new_gates if reads_with_own_gates else gates
    assert pre_gates is not None
    x = _collapse(residual, pre_gates, norm)
    fp8 = _quantize(x, fp8_group_size) if fp8_group_size else None
    return residual, LinearInput(x, fp8), new_gates


@operation
def hc_post(residual: Tensor, output: Tensor | ExpertOutputs, gates: Tensor) -> Tensor:
    """Mixes the residual's copies by the comb gates, and adds a sublayer's output to each by the post gates.

    The result has the same bits as the residual that `hc_pre` returns.
    """
    return _add_output(residual, output, gates)


@operation
def hc_collapse(residual: Tensor, gates: Tensor, norm: RMSNorm) -> Tensor:
    """Sums the residual's copies by the pre gates, and returns the normalized [num_tokens, hidden_size] sum."""
    return _collapse(residual, gates, norm)


@operation
def hc_mean(residual: Tensor, out: Tensor) -> Tensor:
    """Writes the mean of the residual's copies to [num_tokens, hidden_size] `out`, whose rows may be strided."""
    return out.copy_(residual.mean(1))


def _compute_gates(residual: Tensor, hc: HyperConnection, norm_eps: float) -> Tensor:
    hc_mult = hc.hc_mult
    flat_residual = residual.flatten(1).float()
    products_by_piece = hc.projection.matmul(flat_residual).view(len(residual), -1, len(hc.base))
    logits = products_by_piece.sum(1) * inverse_rms(flat_residual, norm_eps)

    pre = torch.sigmoid(logits[:, :hc_mult] * hc.scale[0] + hc.base[:hc_mult]) + hc.eps
    if len(hc.base) == hc_mult:
        return pre

    post_gates = slice(hc_mult, 2 * hc_mult)
    post = 2 * torch.sigmoid(logits[:, post_gates] * hc.scale[1] + hc.base[post_gates])

    comb_gates = slice(2 * hc_mult, None)
    comb_logits = logits[:, comb_gates] * hc.scale[2] + hc.base[comb_gates]
    comb = _sinkhorn(comb_logits.view(-1, hc_mult, hc_mult), hc.sinkhorn_iters, hc.eps)
    return torch.cat((pre, post, comb.flatten(1)), 1)


def _add_output(residual: Tensor, output: Tensor | ExpertOutputs, gates: Tensor) -> Tensor:
    hc_mult = residual.shape[1]
    values = _sum_experts(output) if isinstance(output, ExpertOutputs) else output
    post = gates[:, hc_mult : 2 * hc_mult, None]
    comb = gates[:, 2 * hc_mult :].view(-1, hc_mult, hc_mult)
    mixed = comb.transpose(1, 2) @ residual.float()
    return (post * values[:, None] + mixed).to(residual.dtype)


def _sum_experts(outputs: ExpertOutputs) -> Tensor:
    """Adds each token's experts in float32, and rounds the [num_tokens, hidden_size] sum once."""
    routed = outputs.routed.view(*outputs.topk_indices.shape, -1).float()
    total = routed.where(outputs.topk_indices[..., None] >= 0, 0).sum(1)
    if outputs.shared is not None:
        total += outputs.shared
    return total.to(outputs.routed.dtype)


def _collapse(residual: Tensor, gates: Tensor, norm: RMSNorm) -> Tensor:
    pre = gates[:, : residual.shape[1], None]
    collapsed = (pre * residual).sum(1).to(residual.dtype)
    return apply_rms_norm(collapsed, norm)


def _quantize(x: Tensor, group_size: int) -> Fp8Activations:
    if group_size <= FP8_GROUP_SIZE:
        return Fp8Activations.quantize(x, group_size)
    hidden_size = x.shape[1]
    x_fp8 = Fp8Activations.quantize(x, hidden_size)
    return replace(x_fp8, scales=x_fp8.scales.repeat(cdiv(hidden_size, FP8_GROUP_SIZE), 1), group_size=FP8_GROUP_SIZE)


def _sinkhorn(logits: Tensor, num_iters: int, eps: float) -> Tensor:
    """Makes [num_tokens, hc_mult, hc_mult] float32 logits doubly stochastic, by normalizing rows and columns."""
    # The softmax is the first normalization of the rows. On so few values, NumPy is several times faster than torch.
    comb = (logits.softmax(2) + eps).cpu().numpy()
    comb /= np.add.reduce(comb, axis=1, keepdims=True) + eps
    for _ in range(num_iters - 1):
        comb /= np.add.reduce(comb, axis=2, keepdims=True) + eps
        comb /= np.add.reduce(comb, axis=1, keepdims=True) + eps
    return torch.from_numpy(comb).to(logits.device)
