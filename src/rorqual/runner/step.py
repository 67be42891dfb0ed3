"""The step function: prepare, forward, verify, commit, draft. It never waits for a GPU, so a CUDA graph can wrap it.

Plain decoding is the case of no drafts.
"""

from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from rorqual.batch.batch import Batch, BatchDescriptor
from rorqual.kv_cache.cache import KVCache
from rorqual.models.interface import Drafter, Model
from rorqual.ops.sampling import NO_TOKEN, accept_tokens, sample, sample_drafts
from rorqual.parallel.group import Group
from rorqual.runner.inputs import TOKEN_ON_DEVICE, ForwardInputs, SamplingInputs
from rorqual.runner.states import SequenceStates


class StepOutputs(NamedTuple):
    hidden_states: Tensor | None  # by token; a decode's graphs do not keep them
    logits: Tensor  # by draw
    token_ids: Tensor  # by draw; negative unless accepted


@dataclass(frozen=True)
class Step:
    model: Model
    drafter: Drafter | None
    kv_cache: KVCache
    seq_states: SequenceStates
    cp_group: Group

    def __call__(
        self,
        feed: ForwardInputs[Tensor],
        draws: SamplingInputs[Tensor],
        outline: BatchDescriptor,
        fetched: Tensor | None,
    ) -> StepOutputs:
        return self.sample_and_draft(self.forward(feed, outline, fetched), draws)

    def forward(self, feed: ForwardInputs[Tensor], outline: BatchDescriptor, fetched: Tensor | None) -> Tensor:
        """Returns the states."""
        lengths, upcoming = self.seq_states.sampler.lengths, self.seq_states.sampler.next_input_ids
        token_ids = (
            upcoming.flatten()
            .index_select(0, feed.next_input_offsets)
            .where(feed.token_ids == TOKEN_ON_DEVICE, feed.token_ids)
        )
        positions = (lengths.index_select(0, feed.seq_indices) + feed.tokens_before).masked_fill_(token_ids < 0, -1)
        shared = {name: getattr(feed, name) for name in ForwardInputs._fields[3:]}
        batch = self._build_batch(outline, fetched, token_ids=token_ids.clamp_min_(0), positions=positions, **shared)
        hidden = self.model.forward(
            batch.cp_shard(self.cp_group), self.drafter.aux_hidden_layers if self.drafter else ()
        )
        if self.drafter:
            self.drafter.observe(hidden, batch)
        lengths.index_add_(0, feed.seq_indices, feed.length_increments)
        return hidden.hidden_states

    def sample_and_draft(self, states: Tensor, draws: SamplingInputs[Tensor]) -> StepOutputs:
        if not len(draws.seq_indices):
            return StepOutputs(states, states[:0], draws.seq_indices)
        drawing = states.index_select(0, draws.logits_indices)
        logits = self.model.compute_logits(drawing)
        tokens = sample(logits, draws.seq_indices, draws.draft_depths, self.seq_states.sampler)
        last = accept_tokens(tokens, draws.chunk_seq_indices, draws.sample_starts, self.seq_states.sampler)
        if self.drafter:
            self.draft(drawing.index_select(0, last), draws.chunk_seq_indices)
        return StepOutputs(states, logits, tokens)

    def draft(self, states: Tensor, rows: Tensor) -> None:
        """Sets the tokens that these rows feed next. Beyond a row's limit they are padding.

        So a row that has finished, unknown to the host, needs no page for its next step.
        """
        assert self.drafter is not None
        sampler, counting = self.seq_states.sampler, self.seq_states.arange
        lengths, limits = sampler.lengths.index_select(0, rows), self.seq_states.max_lengths.index_select(0, rows)
        sampled, zeros = sampler.next_input_ids[:, 0].index_select(0, rows).clamp_min_(0), torch.zeros_like(rows)
        batch = self._build_batch(
            BatchDescriptor(self.kv_cache.max_model_len, 1, is_decode=True),
            None,
            token_ids=sampled,
            positions=lengths.where(lengths <= limits, -1),
            seq_indices=rows,
            unsharded_indices=counting[: len(rows)],
            tile_indices=counting[: len(rows)],
            tile_starts=counting[: len(rows) + 1],
            **dict.fromkeys(
                ("tokens_before", "tokens_after", "window_start", "needed_from", "is_replayed", "next_token_ids"), zeros
            ),
        )
        drafts = self.drafter.propose(states, batch, lambda logits, depth: sample_drafts(logits, rows, depth, sampler))
        within = counting[: 1 + self.seq_states.num_speculative_tokens] < (limits - lengths)[:, None]
        sampler.next_input_ids[rows] = torch.cat((sampled[:, None], drafts), 1).where(within, NO_TOKEN)

    def _build_batch(self, outline: BatchDescriptor, fetched: Tensor | None, **by_token: Any) -> Batch:
        pages, table, workspace = self.kv_cache.pages, self.kv_cache.page_table, self.kv_cache.workspace
        return Batch(
            **by_token, engram_rows=fetched, descriptor=outline, pages=pages, page_table=table, workspace=workspace
        )
