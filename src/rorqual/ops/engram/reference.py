"""The reference implementations of Engram's operations."""

import torch
from torch import Tensor

from rorqual.ops.common.dispatch import operation
from rorqual.ops.common.formats import dequantize_fp8
from rorqual.ops.norm import inverse_rms


@operation
def wait_for_host(awaited: Tensor, published: Tensor, part_idx: int) -> None:
    """Holds up the stream until a part of a `HostSignal` is ready, or for at most `HOST_WAIT_TIMEOUT_S`.

    A CPU has nobody to wait for, because the thread that runs the step is also the one that publishes.
    """


@operation
def unpack_embeddings(out: Tensor, values: Tensor, exponents: Tensor | None) -> Tensor:
    """Converts the rows that the host has gathered to the model's dtype. On a GPU, they may be in pinned memory.

    Args:
        out: [num_tokens, width] in the model's dtype, which is filled and returned.
        values: [num_tokens, width] float8_e4m3fn, or any float dtype without `exponents`. Rows need not be adjacent.
        exponents: [num_tokens, num_groups] uint8, the biased exponent of each group's scale. Likewise for its rows.
    """
    return out.copy_(values if exponents is None else dequantize_fp8(values, exponents))


@operation
def engram_gate(residual: Tensor, keys_and_value: Tensor, weight: Tensor, eps: float) -> Tensor:
    """Adds a token's Engram value to each copy of its residual, gated by how well that copy matches its own key.

    Args:
        residual: [num_tokens, hc_mult, hidden_size] in the model's dtype.
        keys_and_value: [num_tokens, hc_mult + 1, hidden_size] float, with a key for each copy and then the one value.
        weight: [hc_mult, hidden_size] float32, the product of the residual's and the keys' norm weights.
        eps: The epsilon of both RMS norms.

    Returns:
        The new residual, with the same shape and dtype.
    """
    keys = keys_and_value[:, :-1]
    value = keys_and_value[:, -1:]

    scores = (residual * weight * keys).sum(2, keepdim=True) * inverse_rms(residual, eps) * inverse_rms(keys, eps)
    scores *= residual.shape[2] ** -0.5
    signed_sqrt = scores.abs().clamp_min(1e-6).sqrt().copysign(scores)
    return (residual + torch.sigmoid(signed_sqrt) * value).to(residual.dtype)
