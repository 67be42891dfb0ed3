"""Captures the step function in CUDA graphs, and replays them.

A step replays up to three graphs: the forward pass, sampling, and the drafter. Grammar bitmasks arrive between the
first two. The drafter's graph is chosen by the numbers of sequences and of drafts, and the others by the step's mode:

- "full": every chunk is a decode, and the numbers of sequences and of drafts to verify choose both graphs.
- "piecewise": the step is small and "mixed", which means that it holds a prefill. Its number of tokens chooses the
  first graph, and its samples choose the second. Unlike in vLLM, attention is in the graph.
- "eager": the step has too many tokens for a graph.
"""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

import torch
from msgspec.structs import replace
from torch import Tensor

from rorqual.batch.batch import BatchDescriptor
from rorqual.batch.host_metadata import TILE_TOKENS
from rorqual.device.transfer import upload_packed
from rorqual.runner.capture_sizes import CaptureSizes
from rorqual.runner.engram_feed import EngramFeed
from rorqual.runner.graph_capture import CapturedGraphs, Stage, graph_capture
from rorqual.runner.inputs import (
    ForwardInputs,
    InputArrays,
    SamplingInputs,
    count_next_drafts,
    is_decode_only,
    prepare_forward_inputs,
    prepare_sampling_inputs,
)
from rorqual.runner.step import Predictions, Samples, Step, StepOutputs
from rorqual.scheduler.output import ScheduledChunk

# Sets the grammar bitmasks between a step's forward pass and its sampling. If some bitmasks are late, it returns the
# step's chunks again, with `needs_sampling` cleared for those sequences. Otherwise it returns None.
ApplyBitmasks = Callable[[], list[ScheduledChunk] | None]


class _DecodeShape(NamedTuple):
    """The size of a graph that decodes or samples."""

    num_seqs: int
    query_len: int  # The tokens of each sequence: one, and its drafts.


class ReplayedForward(NamedTuple):
    """A step whose forward graph has been launched."""

    hidden_states: Tensor  # [num_padded_tokens, ...] in the model's dtype
    sampling_stage: Stage | None  # Its inputs are loaded. It is None if no chunk samples.


class CudaGraphManager:
    """Captures the graphs of every capture size, and pads each step to the smallest graphs that hold it.

    The graphs share their memory, so a step's outputs are valid only until the next replay.
    """

    def __init__(self, step: Step, capture_sizes: CaptureSizes, engram_feed: EngramFeed | None = None) -> None:
        self.step = step
        self.engram_feed = engram_feed  # If there is one, decodes read their Engram rows from it.
        self.capture_sizes = capture_sizes
        self.device = step.seq_states.device
        self.padding_idx = step.seq_states.padding_idx

        max_num_samples = capture_sizes.decode[-1] * (1 + step.seq_states.num_speculative_tokens)
        max_num_tokens = max(max_num_samples, capture_sizes.mixed[-1])
        self.engram_rows: Tensor | None = None  # [max_num_tokens, bytes_per_token] uint8, if the model has Engram.
        if step.model.host_embedding:
            bytes_per_token = step.model.host_embedding.bytes_per_token
            self.engram_rows = torch.zeros(max_num_tokens, bytes_per_token, dtype=torch.uint8, device=self.device)
        # [max_mixed_tokens, ...] in the model's dtype. Each mixed forward graph writes it, for any sampling graph.
        self.hidden_states: Tensor | None = None
        # A decode's results need no such buffer, since the sampling graph of the same size always runs next.
        self._predictions: Predictions | None = None

        self._query_lens = {num_seqs: capture_sizes.list_query_lens(num_seqs) for num_seqs in capture_sizes.decode}
        self.decode_graphs: dict[_DecodeShape, CapturedGraphs] = {}
        self.forward_graphs: dict[int, CapturedGraphs] = {}
        self.sampling_graphs: dict[_DecodeShape, CapturedGraphs] = {}
        self._capture_model_graphs()

        # The keys are the numbers of sequences and of drafts.
        self.draft_stages: dict[tuple[int, int], Stage] = {}
        if step.drafter:
            self._capture_draft_graphs()

    def select_mode(self, chunks: list[ScheduledChunk]) -> str:
        """Returns "full", "piecewise" or "eager"."""
        if is_decode_only(chunks):
            return "full"
        num_tokens = sum(chunk.num_tokens for chunk in chunks)
        return "piecewise" if num_tokens <= self.capture_sizes.mixed[-1] else "eager"

    def pad_drafts(self, chunks: list[ScheduledChunk]) -> list[ScheduledChunk]:
        """Gives each chunk of a "full" step as many tokens as its graph has. Absent drafts become padding."""
        num_drafts = self._select_shape(chunks).query_len - 1
        if all(chunk.max_num_drafts == num_drafts for chunk in chunks):
            return chunks
        return [replace(chunk, max_num_drafts=num_drafts) for chunk in chunks]

    def count_padded_tokens(self, chunks: list[ScheduledChunk]) -> int:
        """Returns the number of tokens that the step's forward pass runs, padding included."""
        if is_decode_only(chunks):
            shape = self._select_shape(chunks)
            return shape.num_seqs * shape.query_len
        num_tokens = sum(chunk.num_tokens for chunk in chunks)
        if num_tokens > self.capture_sizes.mixed[-1]:
            return num_tokens
        return _round_up_to_capture_size(self.capture_sizes.mixed, num_tokens)

    def replay(
        self,
        chunks: list[ScheduledChunk],
        fetch_engram_rows: Callable[[], Tensor | None] | None = None,
        apply_bitmasks: ApplyBitmasks | None = None,
        eager: bool = False,
    ) -> StepOutputs:
        """Runs a full or piecewise step. With `eager`, the captured functions run in place of their graphs."""
        forward = self.replay_forward(chunks, fetch_engram_rows, eager)
        return self.replay_sampling(chunks, forward, apply_bitmasks, eager)

    def replay_forward(
        self,
        chunks: list[ScheduledChunk],
        fetch_engram_rows: Callable[[], Tensor | None] | None = None,
        eager: bool = False,
    ) -> ReplayedForward:
        """Runs the first half of `replay`. Decodes that read their Engram rows from the feed need not fetch them."""
        forward_stage, *sampling_stages = self._load_inputs(chunks)
        # The Engram rows come last, since fetching them may wait for the previous step.
        engram_rows = fetch_engram_rows() if fetch_engram_rows else None
        if engram_rows is not None:
            assert self.engram_rows is not None
            self.engram_rows[: len(engram_rows)].copy_(engram_rows, non_blocking=True)

        predictions = forward_stage.run(eager)
        hidden_states = predictions.hidden_states if is_decode_only(chunks) else self.hidden_states
        assert hidden_states is not None
        return ReplayedForward(hidden_states, sampling_stages[0] if sampling_stages else None)

    def replay_sampling(
        self,
        chunks: list[ScheduledChunk],
        forward: ReplayedForward,
        apply_bitmasks: ApplyBitmasks | None = None,
        eager: bool = False,
    ) -> StepOutputs:
        """Runs the second half of `replay`: it samples from the latest `replay_forward`, and drafts."""
        hidden_states, sampling_stage = forward
        num_drafts = count_next_drafts(chunks)

        updated_chunks = apply_bitmasks() if apply_bitmasks and sampling_stage else None
        if updated_chunks or not sampling_stage:
            # A bitmask is seldom late, so a step in which some decodes sample nothing has no graph.
            arrays = prepare_sampling_inputs(updated_chunks or chunks, self.padding_idx)
            inputs: SamplingInputs[Tensor] = SamplingInputs._make(upload_packed(arrays, self.device))
            return self.step.sample_and_draft(hidden_states, inputs, num_drafts)

        samples: Samples = sampling_stage.run(eager)
        # A plain decode's sampling graph has already done what the drafter must do when it proposes nothing.
        is_plain_decode = is_decode_only(chunks) and chunks[0].max_num_drafts == 0
        if num_drafts or (self.step.runs_drafter(num_drafts) and not is_plain_decode):
            self._load_draft_inputs(chunks, samples, num_drafts).run(eager)
        num_samples = sum(chunk.num_samples for chunk in chunks)
        return StepOutputs(
            hidden_states=None if is_decode_only(chunks) else hidden_states,
            logits=samples.logits[:num_samples],
            token_ids=samples.token_ids[:num_samples],
        )

    def _load_inputs(self, chunks: list[ScheduledChunk]) -> list[Stage]:
        """Copies a step's inputs into the static buffers. Returns its forward stage and any sampling stage."""
        if is_decode_only(chunks):
            shape = self._select_shape(chunks)
            self.decode_graphs[shape].load(self._pad_decode_inputs(chunks, shape))
            stages = self.decode_graphs[shape].stages
        else:
            num_tokens = self.count_padded_tokens(chunks)
            self.forward_graphs[num_tokens].load(self._pad_forward_inputs(chunks, num_tokens))
            stages = self.forward_graphs[num_tokens].stages
            if any(chunk.needs_sampling for chunk in chunks):
                shape = self._select_shape(chunks)
                self.sampling_graphs[shape].load(self._pad_sampling_inputs(chunks, shape))
                stages = stages + self.sampling_graphs[shape].stages
        return stages

    def _capture_model_graphs(self) -> None:
        """Captures on inputs that are all padding. The largest size comes first, and the others fit in its memory."""
        sizes = self.capture_sizes
        shapes = [
            _DecodeShape(num_seqs, query_len)
            for num_seqs in reversed(sizes.decode)
            for query_len in reversed(self._query_lens[num_seqs])
        ]
        # No more sequences can sample in a piecewise step than it has tokens.
        max_sampling_size = _round_up_to_capture_size(sizes.decode, min(sizes.mixed[-1], sizes.decode[-1]))

        with graph_capture() as capture:
            capture_graphs = partial(CapturedGraphs, capture=capture, device=self.device)
            for shape in shapes:
                forward = partial(self._decode_forward, shape.query_len)
                inputs = self._pad_decode_inputs([], shape)
                self.decode_graphs[shape] = capture_graphs([forward, self._decode_sample], inputs)
                self._predictions = None
            for size in reversed(sizes.mixed):
                self.forward_graphs[size] = capture_graphs([self._mixed_forward], self._pad_forward_inputs([], size))
            for shape in shapes:
                if shape.num_seqs <= max_sampling_size:
                    inputs = self._pad_sampling_inputs([], shape)
                    self.sampling_graphs[shape] = capture_graphs([self._mixed_sample], inputs)

    def _capture_draft_graphs(self) -> None:
        """The drafter's graphs have a memory pool of their own, so that they overwrite none of the step's outputs."""
        sizes = self.capture_sizes
        assert self.hidden_states is not None
        max_num_seqs = sizes.decode[-1]
        self._draft_hidden_states = self.hidden_states.new_zeros(max_num_seqs, *self.hidden_states.shape[1:])
        self._draft_seq_indices = torch.full((max_num_seqs,), self.padding_idx, dtype=torch.int32, device=self.device)

        draft_lengths = [num_drafts for num_drafts in sizes.draft_lengths if self.step.runs_drafter(num_drafts)]
        with graph_capture() as capture:
            for num_seqs in reversed(sizes.decode):
                inputs = (self._draft_hidden_states[:num_seqs], self._draft_seq_indices[:num_seqs])
                for num_drafts in reversed(draft_lengths):
                    work = partial(self.step.draft, *inputs, num_drafts)
                    self.draft_stages[num_seqs, num_drafts] = Stage(work, capture(work))

    def _select_shape(self, chunks: list[ScheduledChunk]) -> _DecodeShape:
        """Returns the smallest shape that holds the samples of these chunks."""
        num_seqs = _round_up_to_capture_size(self.capture_sizes.decode, sum(chunk.needs_sampling for chunk in chunks))
        query_len = 1 + max(chunk.max_num_drafts for chunk in chunks)
        return _DecodeShape(num_seqs, _round_up_to_capture_size(self._query_lens[num_seqs], query_len))

    def _load_draft_inputs(self, chunks: list[ScheduledChunk], samples: Samples, num_drafts: int) -> Stage:
        """Copies the sequences that have just sampled into the drafter's buffers, and returns the drafter's stage."""
        shape = self._select_shape(chunks)
        graphs = self.decode_graphs[shape] if is_decode_only(chunks) else self.sampling_graphs[shape]
        sampling_inputs: SamplingInputs[Tensor] = graphs.static_inputs[0]
        self._draft_seq_indices[: shape.num_seqs] = sampling_inputs.chunk_seq_indices
        hidden_states = self._draft_hidden_states[: shape.num_seqs]
        torch.index_select(samples.hidden_states, 0, samples.last_indices, out=hidden_states)
        return self.draft_stages[shape.num_seqs, num_drafts]

    def _pad_decode_inputs(self, chunks: list[ScheduledChunk], shape: _DecodeShape) -> list[InputArrays]:
        padding = ScheduledChunk(self.padding_idx, end=shape.query_len, max_num_drafts=shape.query_len - 1)
        chunks = chunks + [padding] * (shape.num_seqs - len(chunks))
        return [*self._pad_sampling_inputs(chunks, shape), prepare_forward_inputs(chunks, self.padding_idx)]

    def _pad_forward_inputs(self, chunks: list[ScheduledChunk], num_tokens: int) -> list[InputArrays]:
        num_padding_tokens = num_tokens - sum(chunk.num_tokens for chunk in chunks)
        if num_padding_tokens:
            padding = ScheduledChunk(self.padding_idx, end=num_padding_tokens, token_ids=[0] * num_padding_tokens)
            chunks = [*chunks, padding]
        # Every chunk, including the chunk of padding, can end in a tile of fewer than `TILE_TOKENS` tokens.
        max_num_chunks = self.capture_sizes.decode[-1] + 1
        max_num_tiles = min(num_tokens, max_num_chunks + num_tokens // TILE_TOKENS)
        return [prepare_forward_inputs(chunks, self.padding_idx, min_num_tiles=max_num_tiles)]

    def _pad_sampling_inputs(self, chunks: list[ScheduledChunk], shape: _DecodeShape) -> list[InputArrays]:
        num_samples = shape.num_seqs * shape.query_len
        inputs = prepare_sampling_inputs(
            chunks, self.padding_idx, min_num_chunks=shape.num_seqs, min_num_samples=num_samples
        )
        return [inputs]

    # The next four methods are what the model's graphs capture.

    def _decode_forward(self, query_len: int, _: SamplingInputs[Tensor], inputs: ForwardInputs[Tensor]) -> Predictions:
        descriptor = BatchDescriptor(
            max_seq_len=self.step.kv_cache.max_model_len, max_query_len=query_len, is_decode=True
        )
        self._predictions = None  # This frees the previous logits before the new ones are allocated.
        feed = self.engram_feed
        engram_rows = feed.rows[: len(inputs.seq_indices)] if feed else self._slice_engram_rows(inputs)
        self._predictions = self.step.forward_decodes(inputs, descriptor, engram_rows, feed.signal if feed else None)
        return self._predictions

    def _decode_sample(self, inputs: SamplingInputs[Tensor], _: ForwardInputs[Tensor]) -> Samples:
        assert self._predictions is not None
        samples = self.step.sample(self._predictions, inputs)
        if self.step.runs_drafter(num_drafts=0) and len(inputs.seq_indices) == len(inputs.chunk_seq_indices):
            # While drafts do not pay, every step does this. Here it needs neither a graph nor inputs of its own.
            self.step.draft(samples.hidden_states, inputs.chunk_seq_indices, num_drafts=0)
        return samples

    def _mixed_forward(self, inputs: ForwardInputs[Tensor]) -> None:
        num_tokens = len(inputs.seq_indices)
        descriptor = BatchDescriptor(max_seq_len=self.step.kv_cache.max_model_len, max_query_len=num_tokens)
        hidden_states = self.step.forward(inputs, descriptor, self._slice_engram_rows(inputs))
        if self.hidden_states is None:
            # This is the first run, which has the largest size and is not captured.
            self.hidden_states = torch.empty_like(hidden_states)
        self.hidden_states[: len(hidden_states)] = hidden_states

    def _mixed_sample(self, inputs: SamplingInputs[Tensor]) -> Samples:
        assert self.hidden_states is not None
        return self.step.sample(self.step.predict(self.hidden_states, inputs), inputs)

    def _slice_engram_rows(self, inputs: ForwardInputs[Tensor]) -> Tensor | None:
        return None if self.engram_rows is None else self.engram_rows[: len(inputs.seq_indices)]


def _round_up_to_capture_size(capture_sizes: Sequence[int], size: int) -> int:
    return capture_sizes[bisect_left(capture_sizes, size)]
