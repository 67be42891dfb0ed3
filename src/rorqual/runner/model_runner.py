"""Carries out plans on the device."""

import dataclasses
import math
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import islice, takewhile
from typing import Any

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from rorqual.batch.batch import BatchDescriptor
from rorqual.device.transfer import upload, upload_packed
from rorqual.errors import explain_oom
from rorqual.heartbeat import set_startup_stage
from rorqual.kv_cache.cache import KVCache
from rorqual.models.interface import Drafter, Model
from rorqual.offload.experts.cache import ExpertCache
from rorqual.ops.kv_records import copy_pages
from rorqual.ops.sampling import NO_TOKEN, NOT_FINITE
from rorqual.parallel.mesh import Mesh
from rorqual.runner.graphs import CudaGraphManager
from rorqual.runner.inputs import (
    ForwardInputs,
    SamplingInputs,
    build_exact_descriptor,
    is_decode_only,
    prepare_forward_inputs,
    prepare_sampling_inputs,
)
from rorqual.runner.logprobs import LOGPROBS_SLICE_ROWS, LogprobsTensors, compute_logprobs, trim_top_logprobs
from rorqual.runner.prefetch import EngramPrefetcher, SampledTokens
from rorqual.runner.resolved_config import ResolvedConfig
from rorqual.runner.states import SequenceStates
from rorqual.runner.step import Step, StepOutputs
from rorqual.scheduler.messages import ExpertCacheStats
from rorqual.scheduler.output import ChunkOutput, GrammarBitmasks, ScheduledChunk, SchedulerOutput

_STEP_REMEDY = "lower max_num_batched_tokens or max_num_seqs, or free memory with a lower kv_cache_memory_bytes"
_LOGPROBS_REMEDY = "ask for fewer logprobs, or lower max_logprobs or max_num_batched_tokens"
_GRAPHS_REMEDY = "lower max_cudagraph_capture_size or max_num_seqs, or set enforce_eager"


@dataclass(frozen=True)
class PendingOutput:
    """A step that may still be running."""

    sampled: SampledTokens
    logprobs: list[LogprobsTensors]  # slabs, over the draws that ask
    prompt_logprobs: list[list[LogprobsTensors]]  # slabs, for each chunk
    has_structured_output: bool

    @explain_oom("a step's logprobs", _LOGPROBS_REMEDY)
    def get_outputs(self) -> list[ChunkOutput]:
        chunks, tokens, upcoming, done = self.sampled
        if done is not None:
            done.synchronize()
        draws, logprobs = iter(tokens.tolist()), (entry for slab in self.logprobs for entry in slab.to_list())
        results, by_row = [], upcoming.tolist() if self.has_structured_output and upcoming is not None else None
        for chunk, slabs in zip(chunks, self.prompt_logprobs, strict=True):
            drawn = list(islice(draws, chunk.num_samples))
            accepted, scored = [token for token in drawn if token >= 0], None
            if chunk.num_logprobs is not None:
                scored = [
                    trim_top_logprobs(entry, chunk.num_logprobs) for entry in islice(logprobs, chunk.num_samples)
                ][: len(accepted)]
            prompt_logprobs = [entry for slab in slabs for entry in slab.to_list()]
            drafts = [*takewhile(lambda token: token >= 0, by_row[chunk.seq_idx][1:])] if by_row else []
            result = ChunkOutput(
                token_ids=accepted,
                logprobs=scored,
                prompt_logprobs=prompt_logprobs,
                num_verified_drafts=chunk.max_num_drafts - drawn.count(NO_TOKEN),
                draft_token_ids=drafts,
                has_nonfinite_logits=NOT_FINITE in drawn
                or not all(math.isfinite(entry.logprob) for entry in prompt_logprobs),
            )
            results.append(result)
        return results


class ModelRunner:
    def __init__(
        self,
        model: Model,
        drafter: Drafter | None,
        arena: KVCache,
        vocab_size: int,
        settings: ResolvedConfig,
        mesh: Mesh,
        expert_cache: ExpertCache | None = None,
    ) -> None:
        self.resolved_config, self.device, self.mesh = settings, settings.device, mesh
        sequences, drafts = settings.max_num_seqs, settings.num_speculative_tokens
        rows = SequenceStates(sequences, vocab_size, self.device, drafts, settings.use_probabilistic_drafts)
        self.step = Step(model, drafter, arena, rows, mesh.cp_group)
        self.prefetcher = model.host_embedding and EngramPrefetcher(
            model.host_embedding, sequences + 1, drafts, self.device.type == "cuda"
        )
        self.graphs: CudaGraphManager | None = None
        self.num_steps_by_mode: Counter[str] = Counter()  # by mode: full, piecewise or eager
        self.num_steps_by_indexer_path: Counter[str] = Counter()  # steps that hold a prompt, by the indexer's path
        self.expert_cache = expert_cache
        self.expert_traffic: Any = self.get_expert_cache_stats if expert_cache else None

    def get_expert_cache_stats(self) -> ExpertCacheStats | None:
        """Returns the expert cache's counters without waiting for the step, or None if there is no expert cache."""
        if self.expert_cache is None:
            return None
        allocation = self.expert_cache.allocation
        return ExpertCacheStats(*self.expert_cache.read_traffic(), sum(allocation.num_resident), allocation.num_experts)

    def compile_and_capture(self) -> None:
        """Compiles every kernel that a step can need, then captures the graphs."""
        from rorqual.ops.common.launch import compile_only

        with self.inference_context():
            set_startup_stage("compiling kernels")
            with compile_only():
                self.warm_up()
            self.mesh.barrier()  # ranks compile at their own pace
            self.warm_up()
            if self.resolved_config.capture_sizes.decode:
                set_startup_stage("capturing CUDA graphs")
                with explain_oom("the CUDA graphs", _GRAPHS_REMEDY):
                    self.graphs = CudaGraphManager(self.step, self.resolved_config.capture_sizes)

    def warm_up(self) -> None:
        """Steps of padding alone. Kernel variants change only at powers of two, so these reach them all."""
        settings, spare = self.resolved_config, self.step.seq_states.padding_idx

        def run(chunks: list[ScheduledChunk], gathers: bool = False) -> None:
            feed, draws, outline, fetched = self.prepare_inputs(chunks)
            assert outline.host_metadata is not None
            unsplit = dataclasses.replace(outline.host_metadata, cp_ranks=None)  # a rank's part may have any size
            self.step(feed, draws, outline._replace(host_metadata=unsplit, use_gathered_indexer=gathers), fetched)

        for power in range((settings.max_num_batched_tokens - 1).bit_length(), -1, -1):
            tokens = min(1 << power, settings.max_num_batched_tokens)
            # A model may take another path while the context is short.
            run([ScheduledChunk(spare, 1, [0] * tokens)], gathers=power == 0)
            run([ScheduledChunk(spare, settings.max_model_len, [0] * tokens)])
            if tokens < 2 * settings.max_num_seqs:
                run([ScheduledChunk(spare, settings.max_model_len, [0])] * min(tokens, settings.max_num_seqs))
        self._copy_pages([(0, 0)])

    def launch(self, plan: SchedulerOutput, masks: Callable[[], GrammarBitmasks] | None = None) -> PendingOutput:
        """Returns as soon as the work is queued. A guided step asks for its `masks` once its forward pass is."""
        with self.inference_context(), explain_oom("a step's activations", _STEP_REMEDY):
            self.update_states(plan)
            mode = self.graphs.select_mode(plan.chunks) if self.graphs else "eager"
            chunks = self.trim_absent_drafts(plan.chunks) if mode == "eager" else plan.chunks
            chunks, outputs = self._run_guided(chunks, mode, masks) if masks else (chunks, self.run(chunks, mode))
            self.num_steps_by_mode[mode] += 1
            self._copy_pages(plan.page_copies_after)
            tokens, upcoming = outputs.token_ids.to("cpu", non_blocking=True, copy=True), None
            if (self.prefetcher or masks) and self.resolved_config.num_speculative_tokens:
                upcoming = self.step.seq_states.sampler.next_input_ids.to("cpu", non_blocking=True, copy=True)
            with explain_oom("a step's logprobs", _LOGPROBS_REMEDY):
                logprobs = (
                    self._compute_sample_logprobs(chunks, outputs),
                    self._compute_prompt_logprobs(chunks, outputs),
                )
            done = torch.cuda.current_stream().record_event() if self.device.type == "cuda" else None
        sampled = SampledTokens(chunks, tokens, upcoming, done)
        if self.prefetcher:
            self.prefetcher.add_pending_step(sampled)
        return PendingOutput(sampled, *logprobs, masks is not None)

    def update_states(self, plan: SchedulerOutput) -> None:
        """All that comes before the plan's chunks."""
        if plan.admitted_seqs:
            self.step.seq_states.admit(plan.admitted_seqs)
            if self.prefetcher:
                self.prefetcher.admit(plan.admitted_seqs)
        if plan.page_table_updates:
            rows, entries, pages = upload(np.array(plan.page_table_updates, np.int32), self.device).T
            self.step.kv_cache.page_table[rows, entries] = pages
        self._copy_pages(plan.page_copies_before)

    def run(self, chunks: list[ScheduledChunk], mode: str) -> StepOutputs:
        if self.graphs and mode != "eager":
            self._count_indexer_path(chunks, gathers=False)
            return self.graphs.replay(chunks, lambda: self.fetch_engram_rows(chunks))
        return self._run_eagerly(chunks)

    def prepare_inputs(
        self, chunks: list[ScheduledChunk]
    ) -> tuple[ForwardInputs[Tensor], SamplingInputs[Tensor], BatchDescriptor, Tensor | None]:
        """The step function's arguments, with no padding."""
        rows = self.step.seq_states
        feed, draws = (
            prepare_forward_inputs(chunks, rows.padding_idx, 1 + rows.num_speculative_tokens),
            prepare_sampling_inputs(chunks, rows.padding_idx),
        )
        parts, fetched = upload_packed((*feed, *draws), self.device), self.fetch_engram_rows(chunks)
        fetched = None if fetched is None else fetched.to(self.device, non_blocking=True)
        return (
            ForwardInputs(*parts[: len(feed)]),
            SamplingInputs(*parts[len(feed) :]),
            build_exact_descriptor(chunks, self.resolved_config),
            fetched,
        )

    @contextmanager
    def inference_context(self) -> Iterator[None]:
        with torch.inference_mode(), torch.cuda.device(self.device.index if self.device.type == "cuda" else -1):
            yield

    def _run_eagerly(self, chunks: list[ScheduledChunk]) -> StepOutputs:
        feed, draws, outline, fetched = self.prepare_inputs(chunks)
        self._count_indexer_path(chunks, outline.use_gathered_indexer)
        return self.step(feed, draws, outline, fetched)

    def _run_guided(
        self, chunks: list[ScheduledChunk], mode: str, ask: Callable[[], GrammarBitmasks]
    ) -> tuple[list[ScheduledChunk], StepOutputs]:
        """Returns the chunks too, of which the late ones no longer sample."""
        rows, concluded = self.step.seq_states, list(chunks)

        def between() -> list[ScheduledChunk] | None:
            masks = ask()
            if masks.by_seq_idx:
                rows.set_bitmasks(masks.by_seq_idx, masks.shared_with)
            if not masks.late_seq_indices:
                return None
            rows.rollback(masks.late_seq_indices)
            if self.prefetcher:
                self.prefetcher.rollback(masks.late_seq_indices)
            concluded[:] = (
                replace(chunk, needs_sampling=False) if chunk.seq_idx in masks.late_seq_indices else chunk
                for chunk in chunks
            )
            return concluded

        if self.graphs and mode != "eager":
            self._count_indexer_path(chunks, gathers=False)
            outputs = self.graphs.replay(chunks, lambda: self.fetch_engram_rows(chunks), between=between)
        else:
            feed, draws, outline, fetched = self.prepare_inputs(chunks)
            self._count_indexer_path(chunks, outline.use_gathered_indexer)
            states = self.step.forward(feed, outline, fetched)
            if between():
                draws = SamplingInputs(
                    *upload_packed(prepare_sampling_inputs(concluded, rows.padding_idx), self.device)
                )
            outputs = self.step.sample_and_draft(states, draws)
        rows.clear_bitmasks()
        return concluded, outputs

    def _count_indexer_path(self, chunks: list[ScheduledChunk], gathers: bool) -> None:
        if self.resolved_config.indexer_plan and not is_decode_only(chunks):
            self.num_steps_by_indexer_path["gathered" if gathers else "paged"] += 1

    def trim_absent_drafts(self, chunks: list[ScheduledChunk]) -> list[ScheduledChunk]:
        """On a CPU padding costs as much as a token, and looking at the drafts costs nothing."""
        if self.device.type != "cpu" or not self.resolved_config.num_speculative_tokens:
            return chunks
        counts = (self.step.seq_states.sampler.next_input_ids[:, 1:] >= 0).sum(1).tolist()
        return [replace(chunk, max_num_drafts=min(chunk.max_num_drafts, counts[chunk.seq_idx])) for chunk in chunks]

    def fetch_engram_rows(self, chunks: list[ScheduledChunk]) -> Tensor | None:
        return self.prefetcher.fetch(chunks) if self.prefetcher else None

    def _copy_pages(self, pairs: list[tuple[int, int]]) -> None:
        if pairs:
            copy_pages(self.step.kv_cache.pages, upload(np.array(pairs, np.int32), self.device))

    def _compute_sample_logprobs(self, chunks: list[ScheduledChunk], outputs: StepOutputs) -> list[LogprobsTensors]:
        asked = [chunk.num_logprobs for chunk in chunks for _ in range(chunk.num_samples)]
        asking = [index for index, alternatives in enumerate(asked) if alternatives is not None]
        if not asking:
            return []
        most = max(alternatives or 0 for alternatives in asked)
        slabs = upload(np.array(asking), self.device).split(LOGPROBS_SLICE_ROWS)
        return [compute_logprobs(outputs.logits[slab], outputs.token_ids[slab].clamp_min_(0), most) for slab in slabs]

    def _compute_prompt_logprobs(
        self, chunks: list[ScheduledChunk], outputs: StepOutputs
    ) -> list[list[LogprobsTensors]]:
        scored: list[list[LogprobsTensors]] = [[] for _ in chunks]
        start = 0
        for chunk, slabs in zip(chunks, scored, strict=True):
            if chunk.prompt_target_ids:
                assert outputs.hidden_states is not None
                states = outputs.hidden_states[start : start + len(chunk.prompt_target_ids)]
                targets = upload(np.array(chunk.prompt_target_ids), self.device)
                for rows, tokens in zip(
                    states.split(LOGPROBS_SLICE_ROWS), targets.split(LOGPROBS_SLICE_ROWS), strict=True
                ):
                    slabs.append(
                        compute_logprobs(self.step.model.compute_logits(rows), tokens, chunk.num_prompt_logprobs or 0)
                    )
            start += chunk.num_tokens
        return scored
