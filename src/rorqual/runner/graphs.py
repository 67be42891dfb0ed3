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

from rorqual.batch.batch import Outline
from rorqual.batch.host_metadata import TILE_TOKENS
from rorqual.device.side_streams import branching
from rorqual.device.transfer import Parts, joined, staged, upload
from rorqual.runner.capture_sizes import Ladders
from rorqual.runner.inputs import Draws, Feed, is_decode, pack_draws, pack_feed
from rorqual.runner.step import Outputs, Step
from rorqual.scheduler.output import Chunk

Work = Callable[[], None]
Works = Sequence[Callable[..., None]]
Fetch = Callable[[], Tensor | None]


@contextmanager
def capturing() -> Iterator[Callable[[Work], Work]]:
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
    with torch.cuda.stream(torch.cuda.Stream()), branching():
        yield capture
    torch.cuda.synchronize()
    torch.cuda.empty_cache()  # what the capture's stream has cached is of no use to any other


class Stage(NamedTuple):
    work: Work
    replay: Work


class Graph:
    """Of some stages of work on int32 arrays whose sizes never change."""

    def __init__(self, works: Works, parts: Parts, capture: Callable[[Work], Work], device: torch.device):
        array, sections = joined(parts)
        self.buffer = upload(array, device)
        bound = [partial(work, *(self.buffer[section] for section in sections)) for work in works]
        self.stages = [Stage(work, capture(work)) for work in bound]

    def load(self, parts: Parts) -> "Graph":
        self.buffer.copy_(staged(joined(parts)[0], self.buffer.device), non_blocking=True)
        return self


class Graphs:
    """They share one set of outputs, which is valid until the next replay."""

    def __init__(self, step: Step, ladders: Ladders) -> None:
        self.step, self.ladders = step, ladders
        rows, lookup = step.rows, step.model.lookup
        self.spare, self.width = rows.spare, 1 + rows.drafts
        draws, vocab_size = ladders.decode[-1] * self.width, rows.sampler.bias.shape[1]
        self.logits, self.tokens = rows.sampler.bias.new_empty(draws, vocab_size), rows.limits.new_empty(draws)
        most_tokens = max(draws, ladders.mixed[-1])
        self.fetched = self.tokens.new_zeros(most_tokens, lookup.token_bytes, dtype=torch.uint8) if lookup else None
        self.states: Tensor | None = None
        self._decoded = self.logits[:0]  # a decode's states, left in the pool for the graph that always comes next
        with capturing() as capture:

            def climb(sizes: Sequence[int], works: Works, parts: Callable[..., Parts]) -> dict[int, Graph]:
                """The largest first, so that the others fit in the memory that it frees."""
                return {size: Graph(works, parts([], size), capture, rows.device) for size in reversed(sizes)}

            self.decodes = climb(ladders.decode, [self._decode, self._conclude_decode], self._decode_parts)
            self.forwards = climb(ladders.mixed, [self._forward], self._forward_parts)
            samples = ladders.decode[: bisect_left(ladders.decode, ladders.mixed[-1]) + 1]
            self.conclusions = climb(samples, [self._conclude], self._conclusion_parts)

    def mode(self, chunks: list[Chunk]) -> str:
        if is_decode(chunks):
            return "full"
        return "piecewise" if sum(chunk.size for chunk in chunks) <= self.ladders.mixed[-1] else "eager"

    def padded_tokens(self, chunks: list[Chunk]) -> int:
        tokens = sum(chunk.size for chunk in chunks)
        if is_decode(chunks):
            return _rung(self.ladders.decode, len(chunks)) * self.width
        return _rung(self.ladders.mixed, tokens) if tokens <= self.ladders.mixed[-1] else tokens

    def replay(
        self,
        chunks: list[Chunk],
        fetch: Fetch,
        eagerly: bool = False,
        between: Callable[[], list[Chunk] | None] = lambda: None,
    ) -> Outputs:
        """`eagerly` runs the same padded step without its graphs, as a check on them.

        `between` is called after the forward pass. It may return the chunks again, with fewer that sample.
        """
        decodes, size = is_decode(chunks), self.padded_tokens(chunks)
        stages = [] if decodes else self.forwards[size].load(self._forward_parts(chunks, size)).stages
        if sampling := sum(chunk.samples for chunk in chunks):
            count = _rung(self.ladders.decode, sampling)
            graphs, parts = (
                (self.decodes, self._decode_parts) if decodes else (self.conclusions, self._conclusion_parts)
            )
            stages = stages + graphs[count].load(parts(chunks, count)).stages
        if self.fetched is not None and (fetched := fetch()) is not None:  # last, since it may wait for the step before
            self.fetched[: len(fetched)].copy_(fetched, non_blocking=True)
        for index, stage in enumerate(stages):
            if index and (fewer := between()):
                graphs[count].load(parts(chunks := fewer, count))
            stage.work() if eagerly else stage.replay()
        draws = sum(chunk.draws for chunk in chunks)
        return Outputs(None if decodes else self.states, self.logits[:draws], self.tokens[:draws])

    def _decode_parts(self, chunks: list[Chunk], size: int) -> Parts:
        chunks = chunks + [Chunk(self.spare, self.width, drafts=self.width - 1)] * (size - len(chunks))
        return *self._conclusion_parts(chunks, size), *pack_feed(chunks, self.spare, self.width)

    def _forward_parts(self, chunks: list[Chunk], size: int) -> Parts:
        missing = size - sum(chunk.size for chunk in chunks)
        padding = [Chunk(self.spare, missing, [0] * missing)] if missing else []
        most_chunks = self.ladders.decode[-1] + 1  # with the padding
        most_tiles = min(size, most_chunks + size // TILE_TOKENS)
        return pack_feed(chunks + padding, self.spare, self.width, most_tiles)

    def _conclusion_parts(self, chunks: list[Chunk], count: int) -> Parts:
        return pack_draws(chunks, self.spare, count, count * self.width)

    def _decode(self, *parts: Tensor) -> None:
        feed = Feed(*parts[len(Draws._fields) :])
        outline = Outline(self.step.arena.max_length, self.width, decoding=True)
        self._decoded = self.step.forward(feed, outline, self._fetched_for(feed))

    def _conclude_decode(self, *parts: Tensor) -> None:
        self._keep(self.step.conclude(self._decoded, Draws(*parts[: len(Draws._fields)])))

    def _forward(self, *parts: Tensor) -> None:
        feed = Feed(*parts)
        states = self.step.forward(feed, Outline(self.step.arena.max_length, len(feed.rows)), self._fetched_for(feed))
        if self.states is None:  # in the first run, which is the largest and is not captured
            self.states = torch.empty_like(states)
        self.states[: len(states)] = states

    def _conclude(self, *parts: Tensor) -> None:
        assert self.states is not None
        self._keep(self.step.conclude(self.states, Draws(*parts)))

    def _fetched_for(self, feed: Feed[Tensor]) -> Tensor | None:
        return None if self.fetched is None else self.fetched[: len(feed.rows)]

    def _keep(self, outputs: Outputs) -> None:
        self.logits[: len(outputs.logits)] = outputs.logits
        self.tokens[: len(outputs.tokens)] = outputs.tokens


def _rung(ladder: Sequence[int], size: int) -> int:
    return ladder[bisect_left(ladder, size)]
