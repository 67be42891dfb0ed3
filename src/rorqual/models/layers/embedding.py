"""The token embedding and the LM head. Tensor parallelism shards both along the vocabulary."""

import torch
from torch import Tensor

from rorqual.ops.collectives import all_reduce
from rorqual.ops.linear import CpuFp16Weight, LinearWeight, linear
from rorqual.parallel.group import Group


class VocabParallelEmbedding:
    """An embedding table of which each tensor-parallel rank holds a contiguous range of rows."""

    def __init__(self, weight: Tensor, tp_group: Group) -> None:
        self.weight = weight  # [vocab_size / tp_size, hidden_size]
        self.tp_group = tp_group

    def __call__(self, token_ids: Tensor) -> Tensor:
        """Maps [num_tokens] int32 ids to [num_tokens, hidden_size] embeddings, on every rank."""
        if self.tp_group.backend is None:
            return self.weight.index_select(0, token_ids)

        # A rank contributes zeros for the tokens outside its range.
        local_vocab_size = len(self.weight)
        local_ids = token_ids - self.tp_group.rank * local_vocab_size
        clamped_ids = local_ids.clamp(0, local_vocab_size - 1)
        embeddings = self.weight.index_select(0, clamped_ids)
        is_outside_range = clamped_ids != local_ids
        embeddings.masked_fill_(is_outside_range[:, None], 0)
        return all_reduce(embeddings, self.tp_group)


class ParallelLMHead:
    """An LM head of which each tensor-parallel rank holds a contiguous range of rows."""

    def __init__(self, weight: LinearWeight | CpuFp16Weight, tp_group: Group) -> None:
        self.weight = weight  # [vocab_size / tp_size, hidden_size]
        self.tp_group = tp_group

    def __call__(self, x: Tensor) -> Tensor:
        """Maps normalized [num_tokens, hidden_size] states to [num_tokens, vocab_size] float32 logits on every rank."""
        logits = linear(x, self.weight, torch.float32)
        logits = self.tp_group.all_gather(logits[None])  # [tp_size, num_tokens, vocab_size / tp_size]
        return logits.transpose(0, 1).flatten(1).contiguous()
