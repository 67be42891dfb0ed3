"""The reference implementation of the local part of a sum across ranks."""

import torch
from torch import Tensor

from rorqual.ops.common.dispatch import operation


@operation
def sum_ranks(terms: Tensor) -> Tensor:
    """Adds the ranks' terms in rank order in float32, and rounds the sum once.

    Args:
        terms: [num_ranks, numel] in the model's dtype.

    Returns:
        [numel] in the same dtype.
    """
    total = terms[0].to(torch.float32, copy=True)
    for term in terms[1:]:
        total += term
    return total.to(terms.dtype)
