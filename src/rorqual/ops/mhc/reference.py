"""The mHC functions that models call, and the reference implementations of the operations behind them.

The residual holds `hc_mult` copies of each token's hidden state. Around each sublayer, a projection of the residual
gives every token three kinds of gates, which lie in this order in a [num_tokens, num_gates] float32 tensor:

    pre    hc_mult weights, which collapse the copies into the sublayer's input.
    post   hc_mult weights, with which the sublayer's output is added to each copy.
    comb   A doubly stochastic [hc_mult, hc_mult] matrix that mixes the copies. Its row is the source copy.
"""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from rorqual.device.side_streams import SideStreamTask
from rorqual.ops.common.dispatch import operation
from rorqual.ops.linear import LinearWeight, linear
from rorqual.ops.norm import RMSNorm, apply_rms_norm, inverse_rms

_NUM_BFLOAT16_PIECES = 3  # Each piece holds 8 of a float32's 24 significant bits.


class HyperConnection(NamedTuple):
    """The parameters that compute one sublayer's gates.

    `num_gates` is hc_mult * (hc_mult + 2), or only hc_mult for the head, which has no post or comb gates.
    """

    projection: LinearWeight  # [num_pieces * num_gates, hc_mult * hidden_size], from `split_fp32_weight`
    base: Tensor  # [num_gates] float32, the bias of each gate's logit
    scale: Tensor  # [3] float32 (or [1] for the head), the factor of the logits of each kind of gate
    eps: float
    sinkhorn_iters: int


def split_fp32_weight(weight: Tensor, dtype: torch.dtype) -> LinearWeight:
    """Splits a float32 [num_gates, in_features] weight into pieces of `dtype` that sum to it, and concatenates them.

    With three bfloat16 pieces, the tensor cores multiply a bfloat16 residual by the weight with float32 precision.
    A float32 model needs only one piece.
    """
    num_pieces = 1 if dtype == torch.float32 else _NUM_BFLOAT16_PIECES
    pieces = []
    remainder = weight
    for _ in range(num_pieces):
        pieces.append(remainder.to(dtype))
        remainder = remainder - pieces[-1]
    return LinearWeight(torch.cat(pieces))


def hc_pre(
    residual: Tensor, hc: HyperConnection, norm: RMSNorm, previous_gates: Tensor | None = None
) -> tuple[Tensor, SideStreamTask[Tensor]]:
    """Collapses the residual into a sublayer's normalized input, and starts computing the sublayer's gates.

    Args:
        residual: [num_tokens, hc_mult, hidden_size] in the model's dtype.
        hc: The sublayer's hyper-connection.
        norm: The sublayer's input norm.
        previous_gates: [num_tokens, num_gates] float32. V4.1 collapses with the previous sublayer's pre gates instead
            of this sublayer's own.

    Returns:
        The [num_tokens, hidden_size] input, and a task that yields the [num_tokens, num_gates] float32 gates. Only
        `hc_post` needs the gates, so they are computed on a side stream while the sublayer runs.
    """
    projected = _project(residual, hc) if previous_gates is None else None
    x, inv_rms = hc_collapse(residual, projected, hc, norm, previous_gates)

    def compute_gates() -> Tensor:
        own_projected = _project(residual, hc) if projected is None else projected
        return hc_gates(own_projected, inv_rms, hc, residual.shape[1])

    return x, SideStreamTask(compute_gates, len(residual))


def hc_head(residual: Tensor, hc_or_gates: HyperConnection | Tensor, norm: RMSNorm) -> Tensor:
    """Collapses a [num_tokens, hc_mult, hidden_size] residual for the last time, and normalizes the result.

    The pre gates come from the head's own hyper-connection, or from the last sublayer's [num_tokens, num_gates] gates.
    """
    if isinstance(hc_or_gates, Tensor):
        x, _ = hc_collapse(residual, projected=None, hc=None, norm=norm, previous_gates=hc_or_gates)
    else:
        x, _ = hc_collapse(residual, _project(residual, hc_or_gates), hc_or_gates, norm, previous_gates=None)
    return x


def _project(residual: Tensor, hc: HyperConnection) -> Tensor:
    """Returns the [num_tokens, num_pieces * num_gates] float32 projection of the unnormalized residual."""
    return linear(residual.flatten(1), hc.projection, torch.float32)


@operation
def hc_collapse(
    residual: Tensor,
    projected: Tensor | None,
    hc: HyperConnection | None,
    norm: RMSNorm,
    previous_gates: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Sums the residual's copies, weighted by the pre gates, and normalizes the sum.

    The pre gates are those of `previous_gates` if it is given, and otherwise come from `projected` and `hc`. Returns
    the [num_tokens, hidden_size] result, and the [num_tokens, 1] float32 inverse RMS of each token's whole residual.
    """
    hc_mult = residual.shape[1]
    inv_rms = inverse_rms(residual.flatten(1), norm.eps)
    if previous_gates is None:
        assert projected is not None
        assert hc is not None
        pre = _compute_pre_gates(_compute_logits(projected, inv_rms, hc), hc, hc_mult)
    else:
        pre = previous_gates[:, :hc_mult]

    collapsed = (pre[:, :, None] * residual).sum(1).to(residual.dtype)
    return apply_rms_norm(collapsed, norm), inv_rms


def _compute_logits(projected: Tensor, inv_rms: Tensor, hc: HyperConnection) -> Tensor:
    """Adds up the projection's pieces and applies the RMS normalization, giving [num_tokens, num_gates] float32."""
    return projected.view(len(projected), -1, len(hc.base)).sum(1) * inv_rms


def _compute_pre_gates(logits: Tensor, hc: HyperConnection, hc_mult: int) -> Tensor:
    return torch.sigmoid(logits[:, :hc_mult] * hc.scale[0] + hc.base[:hc_mult]) + hc.eps


@operation
def hc_gates(projected: Tensor, inv_rms: Tensor, hc: HyperConnection, hc_mult: int) -> Tensor:
    """Computes all [num_tokens, num_gates] float32 gates from the results of `_project` and `hc_collapse`."""
    logits = _compute_logits(projected, inv_rms, hc)
    pre = _compute_pre_gates(logits, hc, hc_mult)
    if len(hc.base) == hc_mult:
        return pre

    post_gates = slice(hc_mult, 2 * hc_mult)
    post = 2 * torch.sigmoid(logits[:, post_gates] * hc.scale[1] + hc.base[post_gates])

    comb_gates = slice(2 * hc_mult, None)
    comb_logits = logits[:, comb_gates] * hc.scale[2] + hc.base[comb_gates]
    comb = _sinkhorn(comb_logits.view(-1, hc_mult, hc_mult), hc.sinkhorn_iters, hc.eps)
    return torch.cat((pre, post, comb.flatten(1)), 1)


def _sinkhorn(logits: Tensor, num_iters: int, eps: float) -> Tensor:
    """Makes [num_tokens, hc_mult, hc_mult] float32 logits doubly stochastic, by normalizing rows and columns."""
    # The softmax is the first normalization of the rows. On so few values, NumPy is several times faster than torch.
    comb = (logits.softmax(2) + eps).cpu().numpy()
    comb /= np.add.reduce(comb, axis=1, keepdims=True) + eps
    for _ in range(num_iters - 1):
        comb /= np.add.reduce(comb, axis=2, keepdims=True) + eps
        comb /= np.add.reduce(comb, axis=1, keepdims=True) + eps
    return torch.from_numpy(comb).to(logits.device)


@operation
def hc_post(residual: Tensor, sublayer_out: Tensor, gates: Tensor) -> Tensor:
    """Mixes the residual's copies by the comb gates, and adds a sublayer's output to each by the post gates.

    `residual` and the result are [num_tokens, hc_mult, hidden_size], and `sublayer_out` is [num_tokens, hidden_size],
    in the model's dtype. `gates` is [num_tokens, num_gates] float32.
    """
    hc_mult = residual.shape[1]
    post = gates[:, hc_mult : 2 * hc_mult, None]
    comb = gates[:, 2 * hc_mult :].view(-1, hc_mult, hc_mult)
    mixed = comb.transpose(1, 2) @ residual.float()
    return (post * sublayer_out[:, None] + mixed).to(residual.dtype)
