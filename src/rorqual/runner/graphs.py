"""CUDA graphs of the step.

A step replays two: the forward pass, then sampling and drafting. A guided step gets its masks between them. A decode's
pair is chosen by its number of sequences. In a small step that holds a prompt, the first is chosen by its tokens, and
the second by the sequences that sample.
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
from rorqual.device.transfer import IntArrays, pack_int32, to_pinned, upload
from rorqual.runner.capture_sizes import CaptureSizes
from rorqual.runner.inputs import (
    ForwardInputs,
    SamplingInputs,
    is_decode_only,
    prepare_forward_inputs,
    prepare_sampling_inputs,
)
from rorqual.runner.step import Step, StepOutputs
from rorqual.scheduler.output import ScheduledChunk

Work = Callable[[], None]
Works = Sequence[Callable[..., None]]
Fetch = Callable[[], Tensor | None]


@contextmanager
def graph_capture() -> Iterator[Callable[[Work], Work]]:
    """Yields a function that runs some work once, and returns its replay. All these graphs share one memory pool."""
    pool = torch.cuda.graph_pool_handle()
    captured: list[torch.cuda.CUDAGraph] = []

    def capture(work: Work) -> Work:
        work()  # libraries set themselves up on first use, which a capture forbids
        if not captured:  # the first is the largest, and a capture cannot take back what the allocator has cached
            torch.cuda.empty_cache()
        captured.append(graph := torch.cuda.CUDAGraph())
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
    torch.cuda.empty_cache()  # what the capture's stream has cached is of no use to any other


class Stage(NamedTuple):
    work: Work
    replay: Work


class CapturedGraphs:
    """Of some stages of work on int32 arrays whose sizes never change."""

    def __init__(self, works: Works, parts: IntArrays, capture: Callable[[Work], Work], device: torch.device):
        array, sections = pack_int32(parts)
        self.buffer = upload(array, device)
        bound = [partial(work, *(self.buffer[section] for section in sections)) for work in works]
        self.stages = [Stage(work, capture(work)) for work in bound]

    def load(self, parts: IntArrays) -> "CapturedGraphs":
        self.buffer.copy_(to_pinned(pack_int32(parts)[0], self.buffer.device), non_blocking=True)
        return self


class CudaGraphManager:
    """They share one set of outputs, which is valid until the next replay."""

    def __init__(self, step: Step, ladders: CaptureSizes) -> None:
        self.step, self.capture_sizes = step, ladders
        rows, lookup = step.seq_states, step.model.host_embedding
        self.padding_idx, self.decode_query_len = rows.padding_idx, 1 + rows.num_speculative_tokens
        draws, vocab_size = ladders.decode[-1] * self.decode_query_len, rows.sampler.logit_bias.shape[1]
        self.logits, self.token_ids = (
            rows.sampler.logit_bias.new_empty(draws, vocab_size),
            rows.max_lengths.new_empty(draws),
        )
        most_tokens = max(draws, ladders.mixed[-1])
        self.engram_rows = (
            self.token_ids.new_zeros(most_tokens, lookup.bytes_per_token, dtype=torch.uint8) if lookup else None
        )
        self.hidden_states: Tensor | None = None
        self._decoded = self.logits[:0]  # a decode's states, left in the pool for the graph that always comes next
        with graph_capture() as capture:

            def climb(sizes: Sequence[int], works: Works, parts: Callable[..., IntArrays]) -> dict[int, CapturedGraphs]:
                """The largest first, so that the others fit in the memory that it frees."""
                return {size: CapturedGraphs(works, parts([], size), capture, rows.device) for size in reversed(sizes)}

            self.decode_graphs = climb(ladders.decode, [self._decode, self._conclude_decode], self._decode_parts)
            self.forward_graphs = climb(ladders.mixed, [self._forward], self._forward_parts)
            samples = ladders.decode[: bisect_left(ladders.decode, ladders.mixed[-1]) + 1]
            self.sampling_graphs = climb(samples, [self._conclude], self._conclusion_parts)

    def select_mode(self, chunks: list[ScheduledChunk]) -> str:
        if is_decode_only(chunks):
            return "full"
        return "piecewise" if sum(chunk.num_tokens for chunk in chunks) <= self.capture_sizes.mixed[-1] else "eager"

    def count_padded_tokens(self, chunks: list[ScheduledChunk]) -> int:
        tokens = sum(chunk.num_tokens for chunk in chunks)
        if is_decode_only(chunks):
            return _round_up_to_capture_size(self.capture_sizes.decode, len(chunks)) * self.decode_query_len
        return (
            _round_up_to_capture_size(self.capture_sizes.mixed, tokens)
            if tokens <= self.capture_sizes.mixed[-1]
            else tokens
        )

    def replay(
        self,
        chunks: list[ScheduledChunk],
        fetch: Fetch,
        eagerly: bool = False,
        between: Callable[[], list[ScheduledChunk] | None] = lambda: None,
    ) -> StepOutputs:
        """`eagerly` runs the same padded step without its graphs, as a check on them.

        `between` is called after the forward pass. It may return the chunks again, with fewer that sample.
        """
        stages = self.load_inputs(chunks, fetch)
        for index, stage in enumerate(stages):
            if index and (fewer := between()):
                count = _round_up_to_capture_size(self.capture_sizes.decode, sum(c.needs_sampling for c in chunks))
                chunks = fewer
                self._load_sampling_graph(chunks, count)
            stage.work() if eagerly else stage.replay()
        return self.get_outputs(chunks)

    def load_inputs(self, chunks: list[ScheduledChunk], fetch: Fetch) -> list[Stage]:
        """Copies a step's inputs into the static buffers, and returns the stages that run the step, in order."""
        decodes, size = is_decode_only(chunks), self.count_padded_tokens(chunks)
        stages = [] if decodes else self.forward_graphs[size].load(self._forward_parts(chunks, size)).stages
        if sampling := sum(chunk.needs_sampling for chunk in chunks):
            count = _round_up_to_capture_size(self.capture_sizes.decode, sampling)
            stages = stages + self._load_sampling_graph(chunks, count).stages
        # This comes last, since it may wait for the previous step.
        if self.engram_rows is not None and (fetched := fetch()) is not None:
            self.engram_rows[: len(fetched)].copy_(fetched, non_blocking=True)
        return stages

    def get_outputs(self, chunks: list[ScheduledChunk]) -> StepOutputs:
        """Returns views of the static output buffers, once the stages of these chunks have been queued."""
        num_samples = sum(chunk.num_samples for chunk in chunks)
        hidden_states = None if is_decode_only(chunks) else self.hidden_states
        return StepOutputs(hidden_states, self.logits[:num_samples], self.token_ids[:num_samples])

    def _load_sampling_graph(self, chunks: list[ScheduledChunk], count: int) -> CapturedGraphs:
        if is_decode_only(chunks):
            return self.decode_graphs[count].load(self._decode_parts(chunks, count))
        return self.sampling_graphs[count].load(self._conclusion_parts(chunks, count))

    def _decode_parts(self, chunks: list[ScheduledChunk], size: int) -> IntArrays:
        chunks = chunks + [
            ScheduledChunk(self.padding_idx, self.decode_query_len, max_num_drafts=self.decode_query_len - 1)
        ] * (size - len(chunks))
        return *self._conclusion_parts(chunks, size), *prepare_forward_inputs(
            chunks, self.padding_idx, self.decode_query_len
        )

    def _forward_parts(self, chunks: list[ScheduledChunk], size: int) -> IntArrays:
        missing = size - sum(chunk.num_tokens for chunk in chunks)
        padding = [ScheduledChunk(self.padding_idx, missing, [0] * missing)] if missing else []
        most_chunks = self.capture_sizes.decode[-1] + 1  # with the padding
        most_tiles = min(size, most_chunks + size // TILE_TOKENS)
        return prepare_forward_inputs(chunks + padding, self.padding_idx, self.decode_query_len, most_tiles)

    def _conclusion_parts(self, chunks: list[ScheduledChunk], count: int) -> IntArrays:
        return prepare_sampling_inputs(chunks, self.padding_idx, count, count * self.decode_query_len)

    def _decode(self, *parts: Tensor) -> None:
        feed = ForwardInputs(*parts[len(SamplingInputs._fields) :])
        outline = BatchDescriptor(self.step.kv_cache.max_model_len, self.decode_query_len, is_decode=True)
        self._decoded = self.step.forward(feed, outline, self._fetched_for(feed))

    def _conclude_decode(self, *parts: Tensor) -> None:
        self._keep(self.step.sample_and_draft(self._decoded, SamplingInputs(*parts[: len(SamplingInputs._fields)])))

    def _forward(self, *parts: Tensor) -> None:
        feed = ForwardInputs(*parts)
        states = self.step.forward(
            feed, BatchDescriptor(self.step.kv_cache.max_model_len, len(feed.seq_indices)), self._fetched_for(feed)
        )
        if self.hidden_states is None:  # in the first run, which is the largest and is not captured
            self.hidden_states = torch.empty_like(states)
        self.hidden_states[: len(states)] = states

    def _conclude(self, *parts: Tensor) -> None:
        assert self.hidden_states is not None
        self._keep(self.step.sample_and_draft(self.hidden_states, SamplingInputs(*parts)))

    def _fetched_for(self, feed: ForwardInputs[Tensor]) -> Tensor | None:
        return None if self.engram_rows is None else self.engram_rows[: len(feed.seq_indices)]

    def _keep(self, outputs: StepOutputs) -> None:
        self.logits[: len(outputs.logits)] = outputs.logits
        self.token_ids[: len(outputs.token_ids)] = outputs.token_ids


def _round_up_to_capture_size(ladder: Sequence[int], size: int) -> int:
    return ladder[bisect_left(ladder, size)]
