"""Captures the step function in CUDA graphs, and replays them.

A step replays two graphs: the forward pass, and then sampling with drafting. Grammar bitmasks arrive between the two.
The mode of a step decides how its graphs are chosen:

- "full": every chunk is a decode, and the number of sequences chooses both graphs.
- "piecewise": the step is small and "mixed", which means that it holds a prefill. Its number of tokens chooses the
  first graph, and the number of sequences that sample chooses the second. Unlike in vLLM, attention is in the graph.
- "eager": the step has too many tokens for a graph.
"""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from rorqual.batch.batch import BatchDescriptor
from rorqual.batch.host_metadata import TILE_TOKENS
from rorqual.device.side_streams import enable_side_streams
from rorqual.device.transfer import pack_int32, to_pinned, upload
from rorqual.runner.capture_sizes import CaptureSizes
from rorqual.runner.engram_feed import EngramFeed
from rorqual.runner.inputs import (
    ForwardInputs,
    InputArrays,
    SamplingInputs,
    flatten_inputs,
    is_decode_only,
    prepare_forward_inputs,
    prepare_sampling_inputs,
    unflatten_inputs,
)
from rorqual.runner.step import Step, StepOutputs
from rorqual.scheduler.output import ScheduledChunk

# A function that queues work on the GPU.
Work = Callable[[], None]

# Sets the grammar bitmasks between a step's forward pass and its sampling. If some bitmasks are late, it returns the
# step's chunks again, with `needs_sampling` cleared for those sequences. Otherwise it returns None.
ApplyBitmasks = Callable[[], list[ScheduledChunk] | None]


@contextmanager
def graph_capture() -> Iterator[Callable[[Work], Work]]:
    """Yields a function that runs some work once, captures it, and returns the graph's replay.

    All graphs that are captured inside the context share one memory pool. The largest graph must come first.
    """
    pool = torch.cuda.graph_pool_handle()
    graphs: list[torch.cuda.CUDAGraph] = []

    def capture(work: Work) -> Work:
        # Libraries set themselves up on first use, which a capture forbids.
        work()
        if not graphs:
            # The first graph needs the most memory, and a capture cannot reclaim what the allocator has cached.
            torch.cuda.empty_cache()

        graph = torch.cuda.CUDAGraph()
        graphs.append(graph)
        graph.capture_begin(pool, capture_error_mode="thread_local")
        try:
            work()
        finally:
            graph.capture_end()
        return graph.replay

    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()), enable_side_streams():
        yield capture
    torch.cuda.synchronize()
    # No other stream can use the blocks that the allocator has cached for the capture's stream.
    torch.cuda.empty_cache()


class Stage(NamedTuple):
    """One CUDA graph: the work that it captured, bound to its static inputs, and its replay."""

    work: Work
    replay: Work


class CapturedGraphs:
    """The CUDA graphs for one capture size, with the static int32 buffer that holds their inputs."""

    def __init__(
        self,
        functions: Sequence[Callable[..., None]],
        inputs: Sequence[InputArrays],
        capture: Callable[[Work], Work],
        device: torch.device,
    ) -> None:
        """Captures one graph of each function, whose arguments are the `inputs` as views of the buffer."""
        packed, sections = pack_int32(flatten_inputs(inputs))
        self.buffer = upload(packed, device)
        static_inputs = unflatten_inputs((self.buffer[section] for section in sections), like=inputs)

        self.stages: list[Stage] = []
        for function in functions:
            work = partial(function, *static_inputs)
            self.stages.append(Stage(work, capture(work)))

    def load(self, inputs: Sequence[InputArrays]) -> None:
        """Copies new inputs into the buffer. Each array must be as long as it was at the capture."""
        packed, _ = pack_int32(flatten_inputs(inputs))
        self.buffer.copy_(to_pinned(packed, self.buffer.device), non_blocking=True)


class CudaGraphManager:
    """Captures the graphs of every capture size, and pads each step to the smallest graphs that hold it.

    All graphs write to the same output buffers, so a step's outputs are valid only until the next replay.
    """

    def __init__(self, step: Step, capture_sizes: CaptureSizes, engram_feed: EngramFeed | None = None) -> None:
        self.step = step
        self.engram_feed = engram_feed  # If there is one, decodes read their Engram rows from it.
        self.capture_sizes = capture_sizes
        self.device = step.seq_states.device
        self.padding_idx = step.seq_states.padding_idx
        self.decode_query_len = 1 + step.seq_states.num_speculative_tokens

        vocab_size = step.seq_states.sampler.logit_bias.shape[1]
        max_num_samples = capture_sizes.decode[-1] * self.decode_query_len
        max_num_tokens = max(max_num_samples, capture_sizes.mixed[-1])
        self.logits = torch.empty(max_num_samples, vocab_size, dtype=torch.float32, device=self.device)
        self.token_ids = torch.empty(max_num_samples, dtype=torch.int32, device=self.device)
        self.engram_rows: Tensor | None = None  # [max_num_tokens, bytes_per_token] uint8, if the model has Engram.
        if step.model.host_embedding:
            bytes_per_token = step.model.host_embedding.bytes_per_token
            self.engram_rows = torch.zeros(max_num_tokens, bytes_per_token, dtype=torch.uint8, device=self.device)
        # [max_mixed_tokens, ...] in the model's dtype. Each mixed forward graph writes it, for any sampling graph.
        self.hidden_states: Tensor | None = None
        # A decode's hidden states need no such buffer, since the sampling graph of the same size always runs next.
        self._decode_hidden_states: Tensor | None = None

        # No more sequences can sample in a piecewise step than it has tokens.
        num_sampling_sizes = bisect_left(capture_sizes.decode, capture_sizes.mixed[-1]) + 1
        sampling_sizes = capture_sizes.decode[:num_sampling_sizes]
        with graph_capture() as capture:
            self.decode_graphs = self._capture_all(
                capture, capture_sizes.decode, self._pad_decode_inputs, [self._decode_forward, self._decode_sample]
            )
            self.forward_graphs = self._capture_all(
                capture, capture_sizes.mixed, self._pad_forward_inputs, [self._mixed_forward]
            )
            self.sampling_graphs = self._capture_all(
                capture, sampling_sizes, self._pad_sampling_inputs, [self._mixed_sample]
            )

    def select_mode(self, chunks: list[ScheduledChunk]) -> str:
        """Returns "full", "piecewise" or "eager"."""
        if is_decode_only(chunks):
            return "full"
        num_tokens = sum(chunk.num_tokens for chunk in chunks)
        return "piecewise" if num_tokens <= self.capture_sizes.mixed[-1] else "eager"

    def count_padded_tokens(self, chunks: list[ScheduledChunk]) -> int:
        """Returns the number of tokens that the step's forward pass runs, padding included."""
        if is_decode_only(chunks):
            return _round_up_to_capture_size(self.capture_sizes.decode, len(chunks)) * self.decode_query_len
        num_tokens = sum(chunk.num_tokens for chunk in chunks)
        if num_tokens > self.capture_sizes.mixed[-1]:
            return num_tokens
        return _round_up_to_capture_size(self.capture_sizes.mixed, num_tokens)

    def replay(
        self,
        chunks: list[ScheduledChunk],
        fetch_engram_rows: Callable[[], Tensor | None],
        apply_bitmasks: ApplyBitmasks | None = None,
    ) -> StepOutputs:
        """Runs a full or piecewise step."""
        for stage_idx, stage in enumerate(self.load_inputs(chunks, fetch_engram_rows)):
            is_sampling_stage = stage_idx > 0
            if is_sampling_stage and apply_bitmasks:
                updated_chunks = apply_bitmasks()
                if updated_chunks:
                    # The same graph runs, with padding in place of the sequences whose bitmasks are late.
                    self._load_sampling_graphs(updated_chunks, self._select_sampling_size(chunks))
                    chunks = updated_chunks
            stage.replay()
        return self.get_outputs(chunks)

    def load_inputs(self, chunks: list[ScheduledChunk], fetch_engram_rows: Callable[[], Tensor | None]) -> list[Stage]:
        """Copies a step's inputs into the static buffers, and returns the stages that run the step, in order."""
        stages: list[Stage] = []
        if not is_decode_only(chunks):
            num_tokens = self.count_padded_tokens(chunks)
            forward_graphs = self.forward_graphs[num_tokens]
            forward_graphs.load(self._pad_forward_inputs(chunks, num_tokens))
            stages += forward_graphs.stages
        if any(chunk.needs_sampling for chunk in chunks):
            stages += self._load_sampling_graphs(chunks, self._select_sampling_size(chunks)).stages

        # The Engram rows come last, since fetching them may wait for the previous step.
        if self.engram_rows is not None:
            engram_rows = fetch_engram_rows()
            if engram_rows is not None:
                self.engram_rows[: len(engram_rows)].copy_(engram_rows, non_blocking=True)
        return stages

    def get_outputs(self, chunks: list[ScheduledChunk]) -> StepOutputs:
        """Returns the views of the output buffers that the stages of these chunks fill."""
        num_samples = sum(chunk.num_samples for chunk in chunks)
        return StepOutputs(
            hidden_states=None if is_decode_only(chunks) else self.hidden_states,
            logits=self.logits[:num_samples],
            token_ids=self.token_ids[:num_samples],
        )

    def _capture_all(
        self,
        capture: Callable[[Work], Work],
        sizes: Sequence[int],
        pad_inputs: Callable[[list[ScheduledChunk], int], Sequence[InputArrays]],
        functions: Sequence[Callable[..., None]],
    ) -> dict[int, CapturedGraphs]:
        """Captures the functions at each size, on inputs that are all padding.

        The largest size comes first, so that the others fit in the memory that it frees.
        """
        graphs = {}
        for size in reversed(sizes):
            padding_inputs = pad_inputs([], size)
            graphs[size] = CapturedGraphs(functions, padding_inputs, capture=capture, device=self.device)
        return graphs

    def _select_sampling_size(self, chunks: list[ScheduledChunk]) -> int:
        num_sampling_chunks = sum(chunk.needs_sampling for chunk in chunks)
        return _round_up_to_capture_size(self.capture_sizes.decode, num_sampling_chunks)

    def _load_sampling_graphs(self, chunks: list[ScheduledChunk], num_seqs: int) -> CapturedGraphs:
        """Loads the inputs of the graphs that sample for `num_seqs` sequences, and returns those graphs.

        In a decode-only step, the forward graph shares their input buffer, so it is loaded and returned too.
        """
        if is_decode_only(chunks):
            graphs = self.decode_graphs[num_seqs]
            graphs.load(self._pad_decode_inputs(chunks, num_seqs))
        else:
            graphs = self.sampling_graphs[num_seqs]
            graphs.load(self._pad_sampling_inputs(chunks, num_seqs))
        return graphs

    def _pad_decode_inputs(self, chunks: list[ScheduledChunk], num_seqs: int) -> list[InputArrays]:
        padding = ScheduledChunk(self.padding_idx, end=self.decode_query_len, max_num_drafts=self.decode_query_len - 1)
        chunks = chunks + [padding] * (num_seqs - len(chunks))
        [sampling_inputs] = self._pad_sampling_inputs(chunks, num_seqs)
        return [sampling_inputs, prepare_forward_inputs(chunks, self.padding_idx, self.decode_query_len)]

    def _pad_forward_inputs(self, chunks: list[ScheduledChunk], num_tokens: int) -> list[InputArrays]:
        num_padding_tokens = num_tokens - sum(chunk.num_tokens for chunk in chunks)
        if num_padding_tokens:
            padding = ScheduledChunk(self.padding_idx, end=num_padding_tokens, token_ids=[0] * num_padding_tokens)
            chunks = [*chunks, padding]
        # Every chunk, including the chunk of padding, can end in a tile of fewer than `TILE_TOKENS` tokens.
        max_num_chunks = self.capture_sizes.decode[-1] + 1
        max_num_tiles = min(num_tokens, max_num_chunks + num_tokens // TILE_TOKENS)
        return [prepare_forward_inputs(chunks, self.padding_idx, self.decode_query_len, min_num_tiles=max_num_tiles)]

    def _pad_sampling_inputs(self, chunks: list[ScheduledChunk], num_seqs: int) -> list[InputArrays]:
        num_samples = num_seqs * self.decode_query_len
        return [prepare_sampling_inputs(chunks, self.padding_idx, min_num_chunks=num_seqs, min_num_samples=num_samples)]

    # The next four methods are what the graphs capture.

    def _decode_forward(self, _: SamplingInputs[Tensor], inputs: ForwardInputs[Tensor]) -> None:
        descriptor = BatchDescriptor(
            max_seq_len=self.step.kv_cache.max_model_len, max_query_len=self.decode_query_len, is_decode=True
        )
        feed = self.engram_feed
        engram_rows = feed.rows[: len(inputs.seq_indices)] if feed else self._slice_engram_rows(inputs)
        self._decode_hidden_states = self.step.forward(inputs, descriptor, engram_rows, feed.signal if feed else None)

    def _decode_sample(self, inputs: SamplingInputs[Tensor], _: ForwardInputs[Tensor]) -> None:
        assert self._decode_hidden_states is not None
        self._store_outputs(self.step.sample_and_draft(self._decode_hidden_states, inputs))

    def _mixed_forward(self, inputs: ForwardInputs[Tensor]) -> None:
        num_tokens = len(inputs.seq_indices)
        descriptor = BatchDescriptor(max_seq_len=self.step.kv_cache.max_model_len, max_query_len=num_tokens)
        hidden_states = self.step.forward(inputs, descriptor, self._slice_engram_rows(inputs))
        if self.hidden_states is None:
            # This is the first run, which has the largest size and is not captured.
            self.hidden_states = torch.empty_like(hidden_states)
        self.hidden_states[: len(hidden_states)] = hidden_states

    def _mixed_sample(self, inputs: SamplingInputs[Tensor]) -> None:
        assert self.hidden_states is not None
        self._store_outputs(self.step.sample_and_draft(self.hidden_states, inputs))

    def _slice_engram_rows(self, inputs: ForwardInputs[Tensor]) -> Tensor | None:
        return None if self.engram_rows is None else self.engram_rows[: len(inputs.seq_indices)]

    def _store_outputs(self, outputs: StepOutputs) -> None:
        self.logits[: len(outputs.logits)] = outputs.logits
        self.token_ids[: len(outputs.token_ids)] = outputs.token_ids


def _round_up_to_capture_size(capture_sizes: Sequence[int], size: int) -> int:
    return capture_sizes[bisect_left(capture_sizes, size)]
