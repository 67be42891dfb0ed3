"""The step function: prepare, forward, verify, commit, draft.

It never waits for the GPU, so a CUDA graph can wrap it. Plain decoding is the case of zero drafts.
"""

from collections.abc import Generator
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

from rorqual.batch.batch import Batch, BatchDescriptor
from rorqual.device.host_signal import HostSignal
from rorqual.kv_cache.cache import KVCache
from rorqual.models.interface import Drafter, Model, run_to_end
from rorqual.ops.sampling import NO_TOKEN, accept_tokens, sample, sample_drafts
from rorqual.parallel.group import Group
from rorqual.runner.inputs import TOKEN_ON_DEVICE, ForwardInputs, SamplingInputs
from rorqual.runner.states import SequenceStates


class StepOutputs(NamedTuple):
    """The tensors that one step leaves on the device."""

    # [num_tokens, ...] in the model's dtype. It is None after a decode's CUDA graphs, which do not keep it.
    hidden_states: Tensor | None
    # [num_samples, vocab_size] float32
    logits: Tensor
    # [num_samples] int32. A sample that does not count is negative: NO_TOKEN, REJECTED or NOT_FINITE.
    token_ids: Tensor


@dataclass(frozen=True)
class Step:
    """The step function, bound to the model and to the device state that it advances."""

    model: Model
    drafter: Drafter | None
    kv_cache: KVCache
    seq_states: SequenceStates
    cp_group: Group

    def forward(
        self,
        inputs: ForwardInputs[Tensor],
        descriptor: BatchDescriptor,
        engram_rows: Tensor | None,
        engram_signal: HostSignal | None = None,
    ) -> Tensor:
        """Runs the model, advances the sequences' lengths, and returns the hidden states of every token.

        `engram_rows` is [num_tokens, bytes_per_token] uint8, or None for a model without Engram. With an
        `engram_signal`, the host writes them after the launch.
        """
        return run_to_end(self.iter_forward(inputs, descriptor, engram_rows, engram_signal))

    def iter_forward(
        self,
        inputs: ForwardInputs[Tensor],
        descriptor: BatchDescriptor,
        engram_rows: Tensor | None,
        engram_signal: HostSignal | None = None,
    ) -> Generator[None, None, Tensor]:
        """Does what `forward` does, but pauses between layers. Steps of other sequences may run during a pause."""
        sampler = self.seq_states.sampler
        device_token_ids = sampler.next_input_ids.flatten().index_select(0, inputs.next_input_offsets)
        token_ids = device_token_ids.where(inputs.token_ids == TOKEN_ON_DEVICE, inputs.token_ids)
        positions = sampler.lengths.index_select(0, inputs.seq_indices) + inputs.tokens_before
        # Padding and absent drafts become token 0 at position -1.
        positions.masked_fill_(token_ids < 0, -1)
        token_ids.clamp_min_(0)

        batch = Batch(
            token_ids=token_ids,
            positions=positions,
            seq_indices=inputs.seq_indices,
            tokens_before=inputs.tokens_before,
            tokens_after=inputs.tokens_after,
            window_start=inputs.window_start,
            needed_from=inputs.needed_from,
            is_replayed=inputs.is_replayed,
            next_token_ids=inputs.next_token_ids,
            unsharded_indices=inputs.unsharded_indices,
            tile_indices=inputs.tile_indices,
            tile_starts=inputs.tile_starts,
            engram_rows=engram_rows,
            engram_signal=engram_signal,
            descriptor=descriptor,
            pages=self.kv_cache.pages,
            page_table=self.kv_cache.page_table,
            workspace=self.kv_cache.workspace,
        )
        aux_hidden_layers = self.drafter.aux_hidden_layers if self.drafter else ()
        model_output = yield from self.model.iter_forward(batch.cp_shard(self.cp_group), aux_hidden_layers)
        if self.drafter:
            self.drafter.observe(model_output, batch)

        sampler.lengths.index_add_(0, inputs.seq_indices, inputs.length_increments)
        return model_output.hidden_states

    def sample_and_draft(self, hidden_states: Tensor, inputs: SamplingInputs[Tensor]) -> StepOutputs:
        """Samples from the result of `forward`, verifies the drafts, commits the accepted tokens, and drafts again."""
        if not len(inputs.seq_indices):
            return StepOutputs(hidden_states=hidden_states, logits=hidden_states[:0], token_ids=inputs.seq_indices)

        sampler = self.seq_states.sampler
        sample_hidden_states = hidden_states.index_select(0, inputs.logits_indices)
        logits = self.model.compute_logits(sample_hidden_states)
        token_ids = sample(logits, inputs.seq_indices, inputs.draft_depths, sampler)
        last_accepted_indices = accept_tokens(token_ids, inputs.chunk_seq_indices, inputs.sample_starts, sampler)
        if self.drafter:
            self.draft(sample_hidden_states.index_select(0, last_accepted_indices), inputs.chunk_seq_indices)
        return StepOutputs(hidden_states=hidden_states, logits=logits, token_ids=token_ids)

    def draft(self, hidden_states: Tensor, seq_indices: Tensor) -> None:
        """Proposes drafts, and stores them after the last sampled token as each sequence's next input.

        `seq_indices` is [num_seqs] int32, and `hidden_states` has the row from which each sequence last sampled.
        Tokens beyond a sequence's maximum length become padding. A sequence that has finished before the host knows it
        therefore needs no page for its next step.
        """
        assert self.drafter is not None
        sampler = self.seq_states.sampler
        arange = self.seq_states.arange
        num_seqs = len(seq_indices)
        lengths = sampler.lengths.index_select(0, seq_indices)
        max_lengths = self.seq_states.max_lengths.index_select(0, seq_indices)
        sampled_ids = sampler.next_input_ids[:, 0].index_select(0, seq_indices).clamp_min_(0)
        zeros = torch.zeros_like(seq_indices)

        # The drafter's batch has a chunk of one token for each sequence.
        batch = Batch(
            token_ids=sampled_ids,
            positions=lengths.where(lengths <= max_lengths, -1),
            seq_indices=seq_indices,
            tokens_before=zeros,
            tokens_after=zeros,
            window_start=zeros,
            needed_from=zeros,
            is_replayed=zeros,
            next_token_ids=zeros,
            unsharded_indices=arange[:num_seqs],
            tile_indices=arange[:num_seqs],
            tile_starts=arange[: num_seqs + 1],
            engram_rows=None,
            descriptor=BatchDescriptor(max_seq_len=self.kv_cache.max_model_len, max_query_len=1, is_decode=True),
            pages=self.kv_cache.pages,
            page_table=self.kv_cache.page_table,
            workspace=self.kv_cache.workspace,
        )
        draft_ids = self.drafter.propose(
            hidden_states, batch, lambda logits, depth: sample_drafts(logits, seq_indices, depth, sampler)
        )

        depths = arange[: 1 + self.seq_states.num_speculative_tokens]
        is_within_limit = depths < (max_lengths - lengths)[:, None]
        next_input_ids = torch.cat((sampled_ids[:, None], draft_ids), 1)
        sampler.next_input_ids[seq_indices] = next_input_ids.where(is_within_limit, NO_TOKEN)
