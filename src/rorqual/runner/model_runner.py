"""Carries out plans on the device."""

import dataclasses
import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice, takewhile

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from rorqual.batch.batch import Outline
from rorqual.device.transfer import upload, upload_parts
from rorqual.errors import allocating
from rorqual.heartbeat import enter_stage
from rorqual.kv_cache.cache import Arena
from rorqual.models.interface import Drafter, Model
from rorqual.ops.kv_records import copy_pages
from rorqual.ops.sampling import NO_TOKEN, NOT_FINITE
from rorqual.parallel.mesh import Mesh
from rorqual.runner.graphs import Graphs
from rorqual.runner.inputs import Draws, Feed, exact_outline, is_decode, pack_draws, pack_feed
from rorqual.runner.logprobs import SLAB_ROWS, Scored, score, trimmed
from rorqual.runner.prefetch import Prefetcher, Sampled
from rorqual.runner.resolved_config import Settings
from rorqual.runner.states import Rows
from rorqual.runner.step import Outputs, Step
from rorqual.scheduler.messages import ExpertTraffic
from rorqual.scheduler.output import Chunk, Masks, Plan, Result

_STEP_REMEDY = "lower max_num_batched_tokens or max_num_seqs, or free memory with a lower kv_cache_memory_bytes"
_LOGPROBS_REMEDY = "ask for fewer logprobs, or lower max_logprobs or max_num_batched_tokens"
_GRAPHS_REMEDY = "lower max_cudagraph_capture_size or max_num_seqs, or set enforce_eager"


@dataclass(frozen=True)
class Launched:
    """A step that may still be running."""

    sampled: Sampled
    logprobs: list[Scored]  # slabs, over the draws that ask
    prompt_logprobs: list[list[Scored]]  # slabs, for each chunk
    guided: bool

    @allocating("a step's logprobs", _LOGPROBS_REMEDY)
    def results(self) -> list[Result]:
        chunks, tokens, upcoming, done = self.sampled
        if done is not None:
            done.synchronize()
        draws, logprobs = iter(tokens.tolist()), (entry for slab in self.logprobs for entry in slab.unpack())
        results, by_row = [], upcoming.tolist() if self.guided and upcoming is not None else None
        for chunk, slabs in zip(chunks, self.prompt_logprobs, strict=True):
            drawn = list(islice(draws, chunk.draws))
            accepted, scored = [token for token in drawn if token >= 0], None
            if chunk.logprobs is not None:
                scored = [trimmed(entry, chunk.logprobs) for entry in islice(logprobs, chunk.draws)][: len(accepted)]
            prompt_logprobs = [entry for slab in slabs for entry in slab.unpack()]
            drafts = [*takewhile(lambda token: token >= 0, by_row[chunk.row][1:])] if by_row else []
            result = Result(
                tokens=accepted,
                logprobs=scored,
                prompt_logprobs=prompt_logprobs,
                drafted=chunk.drafts - drawn.count(NO_TOKEN),
                drafts=drafts,
                not_finite=NOT_FINITE in drawn or not all(math.isfinite(entry.logprob) for entry in prompt_logprobs),
            )
            results.append(result)
        return results


class Runner:
    def __init__(
        self, model: Model, drafter: Drafter | None, arena: Arena, vocab_size: int, settings: Settings, mesh: Mesh
    ) -> None:
        self.settings, self.device, self.mesh = settings, settings.device, mesh
        sequences, drafts = settings.max_sequences, settings.drafts
        rows = Rows(sequences, vocab_size, self.device, drafts, settings.samples_drafts)
        self.step = Step(model, drafter, arena, rows, mesh.context)
        self.prefetcher = model.lookup and Prefetcher(model.lookup, sequences + 1, drafts, self.device.type == "cuda")
        self.graphs: Graphs | None = None
        self.steps: Counter[str] = Counter()  # by mode: full, piecewise or eager
        self.indexed: Counter[str] = Counter()  # steps that hold a prompt, by the indexer's path
        self.expert_traffic: Callable[[], ExpertTraffic] | None = None

    def prepare_gpu(self) -> None:
        """Compiles every kernel that a step can need, then captures the graphs."""
        from rorqual.ops.common.launch import compile_only

        with self.on_device():
            enter_stage("compiling kernels")
            with compile_only():
                self.rehearse()
            self.mesh.exchange()  # ranks compile at their own pace
            self.rehearse()
            if self.settings.ladders.decode:
                enter_stage("capturing CUDA graphs")
                with allocating("the CUDA graphs", _GRAPHS_REMEDY):
                    self.graphs = Graphs(self.step, self.settings.ladders)

    def rehearse(self) -> None:
        """Steps of padding alone. Kernel variants change only at powers of two, so these reach them all."""
        settings, spare = self.settings, self.step.rows.spare

        def run(chunks: list[Chunk], gathers: bool = False) -> None:
            feed, draws, outline, fetched = self.inputs(chunks)
            assert outline.spans is not None
            unsplit = dataclasses.replace(outline.spans, owners=None)  # a rank's part may have any size
            self.step(feed, draws, outline._replace(spans=unsplit, gathers=gathers), fetched)

        for power in range((settings.max_tokens - 1).bit_length(), -1, -1):
            tokens = min(1 << power, settings.max_tokens)
            # A model may take another path while the context is short.
            run([Chunk(spare, 1, [0] * tokens)], gathers=power == 0)
            run([Chunk(spare, settings.max_length, [0] * tokens)])
            if tokens < 2 * settings.max_sequences:
                run([Chunk(spare, settings.max_length, [0])] * min(tokens, settings.max_sequences))
        self._copy([(0, 0)])

    def launch(self, plan: Plan, masks: Callable[[], Masks] | None = None) -> Launched:
        """Returns as soon as the work is queued. A guided step asks for its `masks` once its forward pass is."""
        with self.on_device(), allocating("a step's activations", _STEP_REMEDY):
            self.admit(plan)
            mode = self.graphs.mode(plan.chunks) if self.graphs else "eager"
            chunks = self.without_absent_drafts(plan.chunks) if mode == "eager" else plan.chunks
            chunks, outputs = self._run_guided(chunks, mode, masks) if masks else (chunks, self.run(chunks, mode))
            self.steps[mode] += 1
            self._copy(plan.copies_after)
            tokens, upcoming = outputs.tokens.to("cpu", non_blocking=True, copy=True), None
            if (self.prefetcher or masks) and self.settings.drafts:
                upcoming = self.step.rows.sampler.upcoming.to("cpu", non_blocking=True, copy=True)
            with allocating("a step's logprobs", _LOGPROBS_REMEDY):
                logprobs = self._score_samples(chunks, outputs), self._score_prompts(chunks, outputs)
            done = torch.cuda.current_stream().record_event() if self.device.type == "cuda" else None
        sampled = Sampled(chunks, tokens, upcoming, done)
        if self.prefetcher:
            self.prefetcher.expect(sampled)
        return Launched(sampled, *logprobs, masks is not None)

    def admit(self, plan: Plan) -> None:
        """All that comes before the plan's chunks."""
        if plan.admissions:
            self.step.rows.admit(plan.admissions)
            if self.prefetcher:
                self.prefetcher.admit(plan.admissions)
        if plan.mappings:
            rows, entries, pages = upload(np.array(plan.mappings, np.int32), self.device).T
            self.step.arena.page_table[rows, entries] = pages
        self._copy(plan.copies_before)

    def run(self, chunks: list[Chunk], mode: str) -> Outputs:
        if self.graphs and mode != "eager":
            self._count_indexed(chunks, gathers=False)
            return self.graphs.replay(chunks, lambda: self.fetch(chunks))
        return self._run_eagerly(chunks)

    def inputs(self, chunks: list[Chunk]) -> tuple[Feed[Tensor], Draws[Tensor], Outline, Tensor | None]:
        """The step function's arguments, with no padding."""
        rows = self.step.rows
        feed, draws = pack_feed(chunks, rows.spare, 1 + rows.drafts), pack_draws(chunks, rows.spare)
        parts, fetched = upload_parts((*feed, *draws), self.device), self.fetch(chunks)
        fetched = None if fetched is None else fetched.to(self.device, non_blocking=True)
        return Feed(*parts[: len(feed)]), Draws(*parts[len(feed) :]), exact_outline(chunks, self.settings), fetched

    @contextmanager
    def on_device(self) -> Iterator[None]:
        with torch.inference_mode(), torch.cuda.device(self.device.index if self.device.type == "cuda" else -1):
            yield

    def _run_eagerly(self, chunks: list[Chunk]) -> Outputs:
        feed, draws, outline, fetched = self.inputs(chunks)
        self._count_indexed(chunks, outline.gathers)
        return self.step(feed, draws, outline, fetched)

    def _run_guided(self, chunks: list[Chunk], mode: str, ask: Callable[[], Masks]) -> tuple[list[Chunk], Outputs]:
        """Returns the chunks too, of which the late ones no longer sample."""
        rows, concluded = self.step.rows, list(chunks)

        def between() -> list[Chunk] | None:
            masks = ask()
            if masks.by_row:
                rows.restrict(masks.by_row, masks.same_as)
            if not masks.late:
                return None
            rows.take_back(masks.late)
            if self.prefetcher:
                self.prefetcher.take_back(masks.late)
            concluded[:] = (replace(chunk, samples=False) if chunk.row in masks.late else chunk for chunk in chunks)
            return concluded

        if self.graphs and mode != "eager":
            self._count_indexed(chunks, gathers=False)
            outputs = self.graphs.replay(chunks, lambda: self.fetch(chunks), between=between)
        else:
            feed, draws, outline, fetched = self.inputs(chunks)
            self._count_indexed(chunks, outline.gathers)
            states = self.step.forward(feed, outline, fetched)
            if between():
                draws = Draws(*upload_parts(pack_draws(concluded, rows.spare), self.device))
            outputs = self.step.conclude(states, draws)
        rows.unrestrict()
        return concluded, outputs

    def _count_indexed(self, chunks: list[Chunk], gathers: bool) -> None:
        if self.settings.indexer and not is_decode(chunks):
            self.indexed["gathered" if gathers else "paged"] += 1

    def without_absent_drafts(self, chunks: list[Chunk]) -> list[Chunk]:
        """On a CPU padding costs as much as a token, and looking at the drafts costs nothing."""
        if self.device.type != "cpu" or not self.settings.drafts:
            return chunks
        counts = (self.step.rows.sampler.upcoming[:, 1:] >= 0).sum(1).tolist()
        return [replace(chunk, drafts=min(chunk.drafts, counts[chunk.row])) for chunk in chunks]

    def fetch(self, chunks: list[Chunk]) -> Tensor | None:
        return self.prefetcher.fetch(chunks) if self.prefetcher else None

    def _copy(self, pairs: list[tuple[int, int]]) -> None:
        if pairs:
            copy_pages(self.step.arena.pages, upload(np.array(pairs, np.int32), self.device))

    def _score_samples(self, chunks: list[Chunk], outputs: Outputs) -> list[Scored]:
        asked = [chunk.logprobs for chunk in chunks for _ in range(chunk.draws)]
        asking = [index for index, alternatives in enumerate(asked) if alternatives is not None]
        if not asking:
            return []
        most = max(alternatives or 0 for alternatives in asked)
        slabs = upload(np.array(asking), self.device).split(SLAB_ROWS)
        return [score(outputs.logits[slab], outputs.tokens[slab].clamp_min_(0), most) for slab in slabs]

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
