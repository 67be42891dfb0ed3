"""Carries out plans on the device."""

from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from rorqual.cache.arena import Arena
from rorqual.models.interface import Model
from rorqual.ops.pages import copy_pages
from rorqual.ops.transfer import upload
from rorqual.runner.graphs import DecodeGraphs, is_decode
from rorqual.runner.inputs import pack
from rorqual.runner.logprobs import SLAB_ROWS, Scored, score, trimmed
from rorqual.runner.prefetch import Prefetcher
from rorqual.runner.rows import Rows
from rorqual.runner.settings import Settings
from rorqual.runner.step import Outputs, Step
from rorqual.scheduler.plan import Chunk, Plan, Result


@dataclass(frozen=True)
class Launched:
    """A step that may still be running."""

    chunks: list[Chunk]
    tokens: Tensor
    logprobs: list[Scored]  # slabs, over the chunks that ask
    prompt_logprobs: list[list[Scored]]  # slabs, for each chunk
    done: torch.cuda.Event | None

    def results(self) -> list[Result]:
        if self.done is not None:
            self.done.synchronize()
        tokens, logprobs = iter(self.tokens.tolist()), (entry for slab in self.logprobs for entry in slab.unpack())
        return [
            Result(
                [next(tokens)] if chunk.samples else [],
                None if chunk.logprobs is None else [trimmed(next(logprobs), chunk.logprobs)],
                [entry for slab in slabs for entry in slab.unpack()],
            )
            for chunk, slabs in zip(self.chunks, self.prompt_logprobs, strict=True)
        ]


class Runner:
    def __init__(self, model: Model, arena: Arena, vocab_size: int, settings: Settings) -> None:
        self.settings, self.device = settings, settings.device
        self.step = Step(model, arena, Rows(settings.max_sequences, vocab_size, self.device))
        self.prefetcher = model.lookup and Prefetcher(
            model.lookup, settings.max_sequences + 1, self.device.type == "cuda"
        )
        self.graphs: DecodeGraphs | None = None
        self.steps: Counter[str] = Counter()  # by mode: graph or eager

    def prepare_gpu(self) -> None:
        """Compiles every kernel that a step can need, then captures the graphs."""
        from rorqual.ops.kernels.launch import compile_only

        with self._on_device():
            with compile_only():
                self.rehearse()
            self.rehearse()
            if self.settings.graph_sizes:
                self.graphs = DecodeGraphs(self.step, self.settings.graph_sizes, self.settings.max_length)

    def rehearse(self) -> None:
        """Steps of padding alone. Kernel variants change only at powers of two, so these reach them all."""
        settings, spare = self.settings, self.step.rows.spare
        for power in range((settings.max_tokens - 1).bit_length(), -1, -1):
            tokens = min(1 << power, settings.max_tokens)
            for length in {1, settings.max_length}:  # a model may take another path while the context is short
                self._run_eagerly([Chunk(spare, length, [0] * tokens)])
                if tokens < 2 * settings.max_sequences:
                    self._run_eagerly([Chunk(spare, length, [0])] * min(tokens, settings.max_sequences))
        self._copy([(0, 0)])

    def launch(self, plan: Plan) -> Launched:
        """Returns as soon as the work is queued."""
        with self._on_device():
            if plan.admissions:
                self.step.rows.admit(plan.admissions)
                if self.prefetcher:
                    self.prefetcher.admit(plan.admissions)
            if plan.mappings:
                rows, entries, pages = upload(np.array(plan.mappings, np.int32), self.device).T
                self.step.arena.page_table[rows, entries] = pages
            self._copy(plan.copies_before)
            graphs = self.graphs if is_decode(plan.chunks) else None
            outputs = (
                graphs.replay(plan.chunks, lambda: self._fetch(plan.chunks))
                if graphs
                else self._run_eagerly(plan.chunks)
            )
            self.steps["graph" if graphs else "eager"] += 1
            self._copy(plan.copies_after)
            tokens = outputs.tokens.to("cpu", non_blocking=True)
            logprobs = self._score_samples(plan.chunks, outputs), self._score_prompts(plan.chunks, outputs)
            done = torch.cuda.current_stream().record_event() if self.device.type == "cuda" else None
        if self.prefetcher:
            self.prefetcher.expect(plan.chunks, tokens, done)
        return Launched(plan.chunks, tokens, *logprobs, done)

    @contextmanager
    def _on_device(self) -> Iterator[None]:
        with torch.inference_mode(), torch.cuda.device(self.device.index if self.device.type == "cuda" else -1):
            yield

    def _run_eagerly(self, chunks: list[Chunk]) -> Outputs:
        packed = pack(chunks, self.step.rows.spare)
        buffer, fetched = upload(packed.array, self.device), self._fetch(chunks)
        fetched = None if fetched is None else fetched.to(self.device, non_blocking=True)
        return self.step(packed, buffer, fetched, max(chunk.end for chunk in chunks))

    def _fetch(self, chunks: list[Chunk]) -> Tensor | None:
        return self.prefetcher.fetch(chunks) if self.prefetcher else None

    def _copy(self, pairs: list[tuple[int, int]]) -> None:
        if pairs:
            copy_pages(self.step.arena.pages, upload(np.array(pairs, np.int32), self.device))

    def _score_samples(self, chunks: list[Chunk], outputs: Outputs) -> list[Scored]:
        asked = [chunk.logprobs for chunk in chunks if chunk.samples]
        asking = [index for index, alternatives in enumerate(asked) if alternatives is not None]
        if not asking:
            return []
        most = max(alternatives or 0 for alternatives in asked)
        slabs = upload(np.array(asking), self.device).split(SLAB_ROWS)
        return [score(outputs.logits[slab], outputs.tokens[slab], most) for slab in slabs]

    def _score_prompts(self, chunks: list[Chunk], outputs: Outputs) -> list[list[Scored]]:
        scored: list[list[Scored]] = [[] for _ in chunks]
        start = 0
        for chunk, slabs in zip(chunks, scored, strict=True):
            if chunk.prompt_targets:
                assert outputs.states is not None
                states = outputs.states[start : start + len(chunk.prompt_targets)]
                targets = upload(np.array(chunk.prompt_targets), self.device)
                for rows, tokens in zip(states.split(SLAB_ROWS), targets.split(SLAB_ROWS), strict=True):
                    slabs.append(score(self.step.model.logits(rows), tokens, chunk.prompt_logprobs or 0))
            start += chunk.size
        return scored
