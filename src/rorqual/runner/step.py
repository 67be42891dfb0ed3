"""The step function: prepare, forward, sample, commit. It never waits for a GPU, so a CUDA graph can wrap it."""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from rorqual.cache.arena import Arena
from rorqual.models.interface import Model
from rorqual.ops.batch import Batch
from rorqual.ops.sampling import sample
from rorqual.runner.inputs import LAST_SAMPLED, Packed
from rorqual.runner.rows import Rows


class Outputs(NamedTuple):
    states: Tensor | None  # by token; a graph does not keep them
    logits: Tensor  # by chunk that samples
    tokens: Tensor


@dataclass(frozen=True)
class Step:
    model: Model
    arena: Arena
    rows: Rows

    def __call__(self, packed: Packed, buffer: Tensor, fetched: Tensor | None, max_length: int) -> Outputs:
        """`buffer` is the device's copy of the packed array."""
        inputs = packed.views(buffer)
        lengths, last_tokens = self.rows.lengths, self.rows.last_tokens
        given = inputs.token_ids
        batch = Batch(
            token_ids=torch.where(given == LAST_SAMPLED, last_tokens.index_select(0, inputs.rows), given),
            positions=lengths.index_select(0, inputs.rows) + inputs.before,
            rows=inputs.rows,
            before=inputs.before,
            after=inputs.after,
            floors=inputs.floors,
            replayed=inputs.replayed,
            fetched=fetched,
            tile_starts=inputs.tile_starts,
            host_tile_starts=packed.tile_starts,
            spans=packed.spans,
            max_length=max_length,
            pages=self.arena.pages,
            page_table=self.arena.page_table,
            workspace=self.arena.workspace,
        )
        states = self.model.forward(batch)
        lengths.index_add_(0, inputs.chunk_rows, inputs.chunk_sizes)
        if not len(inputs.sampled_rows):
            return Outputs(states, states[:0], inputs.sampled_rows)
        logits = self.model.logits(states.index_select(0, inputs.sampled_tokens))
        tokens = sample(logits, inputs.sampled_rows, lengths, self.rows.sampler)
        last_tokens[inputs.sampled_rows] = tokens
        return Outputs(states, logits, tokens)
