"""The step function: prepare, forward, verify, commit, draft.

It never waits for the GPU, so a CUDA graph can wrap it. Plain decoding is the case of zero drafts.
"""

from collections.abc import Generator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from rorqual.batch.batch import Batch, BatchDescriptor
from rorqual.device.host_signal import HostSignal
from rorqual.device.side_streams import SideStreamTask
from rorqual.kv_cache.cache import KVCache
from rorqual.models.drafters.context import DraftContext
from rorqual.models.interface import Drafter, Model, run_to_end
from rorqual.ops.sampling import accept_tokens, sample
from rorqual.ops.step_tokens import advance_sequences, store_drafts
from rorqual.parallel.group import Group
from rorqual.runner.inputs import ForwardInputs, SamplingInputs
from rorqual.runner.states import SequenceStates


class StepOutputs(NamedTuple):
    """The tensors that one step leaves on the device."""

    # [num_tokens, ...] in the model's dtype. It may be None after a decode's CUDA graphs.
    hidden_states: Tensor | None
    # [num_samples, vocab_size] float32
    logits: Tensor
    # [num_samples] int32. A sample that does not count is negative: NO_TOKEN, REJECTED or NOT_FINITE.
    token_ids: Tensor


class Predictions(NamedTuple):
    """The rows of the model's output from which a step samples, and their logits."""

    hidden_states: Tensor  # [num_samples, ...] in the model's dtype
    logits: Tensor  # [num_samples, vocab_size] float32


class Samples(NamedTuple):
    """A step's `Predictions`, with the tokens that it has sampled from them and committed."""

    hidden_states: Tensor
    logits: Tensor
    token_ids: Tensor  # [num_samples] int32, as in `StepOutputs`
    last_indices: Tensor  # [num_sampling_chunks] int32. The index of each sequence's last committed sample.


@dataclass(frozen=True)
class Step:
    """The step function, bound to the model and to the device state that it advances."""

    model: Model
    drafter: Drafter | None
    kv_cache: KVCache
    seq_states: SequenceStates
    cp_group: Group

    def forward(self, inputs: ForwardInputs[Tensor], descriptor: BatchDescriptor, engram_rows: Tensor | None) -> Tensor:
        """Runs the model, advances the sequences' lengths, and returns the hidden states of every token.

        `engram_rows` is [num_tokens, bytes_per_token] uint8, or None for a model without Engram.
        """
        return run_to_end(self.iter_forward(inputs, descriptor, engram_rows))

    def iter_forward(
        self, inputs: ForwardInputs[Tensor], descriptor: BatchDescriptor, engram_rows: Tensor | None
    ) -> Generator[None, None, Tensor]:
        """Does what `forward` does, but pauses between layers. Steps of other sequences may run during a pause."""
        batch = self._start_batch(inputs, descriptor, engram_rows, engram_signal=None)
        model_output = yield from self.model.iter_forward(batch.cp_shard(self.cp_group), self._aux_hidden_layers)
        if self.drafter:
            self.drafter.observe(model_output, batch)
        return model_output.hidden_states

    def forward_decodes(
        self,
        inputs: ForwardInputs[Tensor],
        descriptor: BatchDescriptor,
        engram_rows: Tensor | None,
        engram_signal: HostSignal | None = None,
    ) -> Predictions:
        """Does what `forward` and `predict` do, for a step that samples at every token.

        The drafter observes while the LM head runs, which hides most of its time. With an `engram_signal`, the host
        writes the `engram_rows` after the launch.
        """
        batch = self._start_batch(inputs, descriptor, engram_rows, engram_signal)
        model_output = run_to_end(self.model.iter_forward(batch, self._aux_hidden_layers))
        hidden_states = model_output.hidden_states
        drafter = self.drafter
        if drafter is None:
            return Predictions(hidden_states, self.model.compute_logits(hidden_states))

        # Under tensor parallelism, embedding the next tokens sums across ranks, which a side stream must not.
        task = SideStreamTask(
            lambda: drafter.observe(model_output, batch), len(hidden_states), inline=drafter.needs_next_token
        )
        logits = self.model.compute_logits(hidden_states)
        task.join()
        return Predictions(hidden_states, logits)

    def sample_and_draft(self, hidden_states: Tensor, inputs: SamplingInputs[Tensor], num_drafts: int) -> StepOutputs:
        """Samples from the result of `forward`, verifies the drafts, commits the accepted tokens, and drafts again."""
        if not len(inputs.seq_indices):
            return StepOutputs(hidden_states=hidden_states, logits=hidden_states[:0], token_ids=inputs.seq_indices)

        samples = self.sample(self.predict(hidden_states, inputs), inputs)
        if self.runs_drafter(num_drafts):
            last_hidden_states = samples.hidden_states.index_select(0, samples.last_indices)
            self.draft(last_hidden_states, inputs.chunk_seq_indices, num_drafts)
        return StepOutputs(hidden_states=hidden_states, logits=samples.logits, token_ids=samples.token_ids)

    def predict(self, hidden_states: Tensor, inputs: SamplingInputs[Tensor]) -> Predictions:
        """Runs the LM head on the rows of `forward`'s result that are sampled."""
        sample_hidden_states = hidden_states.index_select(0, inputs.logits_indices)
        return Predictions(sample_hidden_states, self.model.compute_logits(sample_hidden_states))

    def sample(self, predictions: Predictions, inputs: SamplingInputs[Tensor]) -> Samples:
        """Samples, verifies the drafts and commits the accepted tokens. The sequences are left without drafts."""
        sampler = self.seq_states.sampler
        if len(inputs.seq_indices) == len(inputs.chunk_seq_indices):
            # The step verifies no draft, so it needs none of rejection sampling's kernels.
            sampler = sampler._replace(draft_logits=None)
        token_ids = sample(predictions.logits, inputs.seq_indices, inputs.draft_depths, sampler)
        return Samples(
            hidden_states=predictions.hidden_states,
            logits=predictions.logits,
            token_ids=token_ids,
            last_indices=accept_tokens(token_ids, inputs.chunk_seq_indices, inputs.sample_starts, sampler),
        )

    def runs_drafter(self, num_drafts: int) -> bool:
        """Returns whether `draft` must follow `sample` in a step that proposes this many drafts."""
        return self.drafter is not None and (num_drafts > 0 or self.drafter.needs_next_token)

    def draft(self, hidden_states: Tensor, seq_indices: Tensor, num_drafts: int) -> None:
        """Proposes drafts, and stores them after the last sampled token as each sequence's next input.

        `seq_indices` is [num_seqs] int32, and `hidden_states` has the row from which each sequence last sampled.
        """
        assert self.drafter is not None
        sampler = self.seq_states.sampler
        context = DraftContext(seq_indices=seq_indices, num_drafts=num_drafts, sampler=sampler, kv_cache=self.kv_cache)
        draft_ids = self.drafter.propose(hidden_states, context)
        if num_drafts:
            store_drafts(draft_ids, seq_indices, sampler)

    @property
    def _aux_hidden_layers(self) -> Sequence[int]:
        return self.drafter.aux_hidden_layers if self.drafter else ()

    def _start_batch(
        self,
        inputs: ForwardInputs[Tensor],
        descriptor: BatchDescriptor,
        engram_rows: Tensor | None,
        engram_signal: HostSignal | None,
    ) -> Batch:
        """Returns the model's batch, and advances the sequences' lengths past it."""
        token_ids, positions = advance_sequences(
            inputs.token_ids,
            inputs.seq_indices,
            inputs.tokens_before,
            inputs.length_increments,
            self.seq_states.sampler,
        )
        return Batch(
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
