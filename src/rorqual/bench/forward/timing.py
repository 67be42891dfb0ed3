"""The two ways to run a scene, and their clocks."""

import time
from collections import deque
from collections.abc import Sequence
from dataclasses import replace
from itertools import pairwise
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from rorqual.bench.forward.options import Options
from rorqual.bench.forward.synthetic_batch import Draw, Scene
from rorqual.runner.graphs import graph_capture
from rorqual.runner.inputs import is_decode_only
from rorqual.runner.model_runner import PendingOutput


class Observed(NamedTuple):
    """What a run left, copied."""

    values: Tensor  # the states or the logits of the tokens that sample
    tokens: Tensor | None
    drafts: Tensor | None


class Subject(Protocol):
    timer: str
    mode: str
    padded_tokens: int

    def run(self) -> None:
        """One step, from the present state."""

    def observe(self, eagerly: bool) -> Observed:
        """One step, from the scene's first state."""

    def times(self, draws: Sequence[Draw]) -> list[float]:
        """A step for each, in microseconds."""


class ExactStep:
    """The step function on this batch alone: one graph of it on a GPU, with no host time. Eager on a CPU."""

    def __init__(self, scene: Scene, options: Options) -> None:
        runner = scene.runner
        self.scene, self.samples = scene, not options.exclude_sampler
        self.step = replace(runner.step, drafter=None) if options.exclude_drafter else runner.step
        self.feed, self.draws, self.outline, self.fetched = runner.prepare_inputs(scene.chunks)
        self.padded_tokens = scene.tokens
        self.graphed = scene.device.type == "cuda" and (runner.mesh.world_group.size == 1 or runner.mesh.uses_nccl)
        self.timer, self.mode = ("graph_events", "full") if self.graphed else ("wall_clock", "eager")
        self.run = self._work
        if scene.device.type != "cuda":
            return
        from rorqual.ops.common.launch import compile_only

        if is_decode_only(scene.chunks):  # a server's graph serves every context length
            self.outline = self.outline._replace(max_seq_len=runner.resolved_config.max_model_len)
        with compile_only():
            self._work()
        runner.mesh.all_gather_object()
        if self.graphed:
            scene.restore()
            with graph_capture() as capture:
                self.run = capture(self._work)
            self._captured = self._outputs

    def _work(self) -> None:
        self._outputs: tuple[Tensor, Tensor | None] = self.feed.seq_indices, None  # frees the last run's
        states, tokens = self.step.forward(self.feed, self.outline, self.fetched), None
        if self.samples:
            tokens = self.step.sample_and_draft(states, self.draws).token_ids
        elif self.step.drafter:
            last = self.draws.logits_indices.index_select(0, self.draws.sample_starts[1:] - 1)
            self.step.draft(states.index_select(0, last), self.draws.chunk_seq_indices)
        self._outputs = states, tokens

    def observe(self, eagerly: bool) -> Observed:
        self.scene.restore()
        self._work() if eagerly else self.run()
        states, tokens = self._captured if self.graphed and not eagerly else self._outputs
        drafts = _drafts(self.scene) if self.step.drafter else None
        return Observed(
            states.index_select(0, self.draws.logits_indices), None if tokens is None else tokens.clone(), drafts
        )

    def times(self, draws: Sequence[Draw]) -> list[float]:
        if not self.graphed:
            return [self._wall_clock(draw) for draw in draws]
        # The first replay is not counted. It keeps the GPU busy while the host gets ahead.
        events = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(len(draws) + 1)]
        for draw, (start, end) in zip([self.scene.draw(), *draws], events, strict=True):
            self.scene.rewind(draw)
            start.record()
            self.run()
            end.record()
        torch.cuda.synchronize()
        return [start.elapsed_time(end) * 1e3 for start, end in events[1:]]

    def _wall_clock(self, draw: Draw) -> float:
        self.scene.rewind(draw)
        start = time.perf_counter()
        self.run()
        if self.scene.device.type == "cuda":
            torch.cuda.synchronize()
        return (time.perf_counter() - start) * 1e6


class ServedStep:
    """Launches and reads back as the engine's loop does, less its scheduler. A step's time is from result to result."""

    timer = "wall_clock"

    def __init__(self, scene: Scene) -> None:
        self.scene, self.runner, graphs = scene, scene.runner, scene.runner.graphs
        self.mode = graphs.select_mode(scene.chunks) if graphs else "eager"
        fed_tokens = sum(chunk.num_tokens for chunk in self.runner.trim_absent_drafts(scene.chunks))
        self.padded_tokens = graphs.count_padded_tokens(scene.chunks) if graphs else fed_tokens
        # Draws at absent drafts are padding.
        fed = zip(scene.chunks, scene.fed, strict=True)
        self._real = torch.tensor([depth < max(count, 1) for chunk, count in fed for depth in range(chunk.num_samples)])

    def run(self) -> None:
        self.runner.launch(self.scene.plan).get_outputs()

    def observe(self, eagerly: bool) -> Observed:
        self.scene.restore()
        runner, chunks = self.runner, self.scene.chunks
        if runner.graphs and self.mode != "eager":
            outputs = runner.graphs.replay(chunks, lambda: runner.fetch_engram_rows(chunks), eagerly)
        else:
            outputs = runner.run(chunks, self.mode)
        drafts = _drafts(self.scene) if self.runner.step.drafter else None
        return Observed(outputs.logits[self._real], outputs.token_ids[self._real], drafts)

    def times(self, draws: Sequence[Draw]) -> list[float]:
        """With overlap, a step before and one after keep the queue as full as it is in service."""
        depth = int(self.runner.resolved_config.async_scheduling)
        launched: deque[PendingOutput] = deque()
        stamps = []
        for draw in [self.scene.draw(), *draws, *(self.scene.draw() for _ in range(depth))]:
            self.scene.rewind(draw)
            launched.append(self.runner.launch(self.scene.plan))
            if len(launched) > depth:
                launched.popleft().get_outputs()
                stamps.append(time.perf_counter())
        for last in launched:
            last.get_outputs()
        return [(end - start) * 1e6 for start, end in pairwise(stamps)]


def _drafts(scene: Scene) -> Tensor:
    return scene.runner.step.seq_states.sampler.next_input_ids[: len(scene.chunks), 1:].clone()
