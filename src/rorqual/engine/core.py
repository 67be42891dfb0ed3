"""The step loop: schedule, launch, commit."""

from collections import deque
from contextlib import ExitStack, nullcontext, suppress
from pathlib import Path

import torch
from msgspec.structs import replace

from rorqual import heartbeat
from rorqual.config import EngineConfig
from rorqual.engine import messages as frames
from rorqual.engine.device_progress import start_device_probe
from rorqual.engine.executor.executor import Executor
from rorqual.engine.structured_output import MAX_MASK_TIME_S, StructuredOutputManager
from rorqual.errors import EngineError, explain_oom
from rorqual.models.loader import ModelLoader
from rorqual.runner.memory import release_freed_memory
from rorqual.runner.model_runner import ModelRunner, PendingOutput
from rorqual.runner.startup import start_runner
from rorqual.scheduler.kv_cache_manager import KVCacheManager
from rorqual.scheduler.messages import EngineCoreOutput, EngineLimits, EngineStats, NewSequence, SchedulerStats
from rorqual.scheduler.output import GrammarBitmasks
from rorqual.scheduler.scheduler import Scheduler


class EngineCore:
    """Token ids in, token ids out. For one thread at a time. `patience` is as in `Guides`.

    A caller that wants to hear of failures while this starts passes a new `crew`, which is closed with the engine.
    """

    def __init__(
        self,
        config: EngineConfig,
        folder: Path,
        mask_timeout_s: float | None = None,
        *,
        executor: Executor | None = None,
    ) -> None:
        self.executor = executor or Executor()
        self._waits_for_bitmasks = mask_timeout_s is None
        self._cleanup = ExitStack()  # closes the threads that work for the runner and the scheduler
        try:
            self._start(config, folder, mask_timeout_s)
        except BaseException:
            with self._cleanup:
                self.executor.close()
            raise

    def _start(self, config: EngineConfig, folder: Path, patience: float | None) -> None:
        def adopt(runner: ModelRunner) -> bool:
            """Rehearsed steps may start the prefetcher's threads, and then fail."""
            if runner.prefetcher:
                self._cleanup.callback(runner.prefetcher.close)
            return True

        heartbeat.set_startup_stage("reading the checkpoint's headers")
        with explain_oom("the mappings of the checkpoint's files", "no setting shrinks them"):
            loader = ModelLoader(config, folder)
        if config.world_size > 1:
            heartbeat.set_startup_stage("starting the other ranks")
            self.executor.start_workers(config, folder, loader)
        with self.executor.supervise():
            self.runner = start_runner(config, loader, self.executor.mesh, adopt)
        self.resolved_config = settings = self.runner.resolved_config
        allocator = KVCacheManager(
            settings.layout,
            len(self.runner.step.kv_cache.pages),
            settings.prefix_match_unit,
            settings.bounded_replay_len,
        )
        limits = settings.max_num_seqs, settings.max_num_batched_tokens
        self.scheduler = Scheduler(
            allocator, *limits, loader.architecture.decoder_reach, settings.num_speculative_tokens
        )
        vocab_size = loader.architecture.vocab_size
        geometry = settings.layout.block_size, settings.prefix_match_unit
        self.limits = EngineLimits(
            vocab_size, settings.max_model_len, config.max_logprobs, loader.eos_token_ids, *geometry
        )
        self.structured_output_manager = StructuredOutputManager(self.scheduler, self.limits, folder, patience)
        self._cleanup.callback(self.structured_output_manager.close)
        self._pending_outputs: deque[PendingOutput] = deque()
        self.executor.start_watchdog()
        if self.executor.has_watchdog and settings.device.type == "cuda":
            self._cleanup.callback(start_device_probe(self.runner, self.executor.is_busy).close)

    @explain_oom("the waiting requests", "send fewer at once; a server limits them with max_num_queued_reqs")
    def add_sequence(self, sequence: NewSequence) -> None:
        heartbeat.record_progress()
        self.scheduler.add_sequence(sequence)
        if sequence.constraints:
            self.structured_output_manager.add(sequence.seq_id, sequence.constraints)

    def abort(self, sequence_id: int) -> None:
        heartbeat.record_progress()
        self.scheduler.abort(sequence_id)
        self.structured_output_manager.remove(sequence_id)

    def reset_prefix_cache(self, reset_running_requests: bool = False) -> bool:
        """Forgets every cached prefix. Returns False, having done nothing, if sequences run and must go on."""
        return self.scheduler.reset_prefix_cache(reset_running_requests)

    def has_work(self) -> bool:
        return bool(self.scheduler.sequences or self._pending_outputs)

    def step(self) -> list[EngineCoreOutput]:
        """With overlap, it launches one step and returns the results of the step before."""
        updates = self.structured_output_manager.prepare_step()
        plan = self.scheduler.schedule()
        watched = self.structured_output_manager.find_constrained_seqs(plan) if plan else {}

        def masks() -> GrammarBitmasks:
            updates.extend(self._commit_oldest_step(leave=0))
            with heartbeat.assume_progress(MAX_MASK_TIME_S) if self._waits_for_bitmasks else nullcontext():
                order = frames.SampleTokens(self.structured_output_manager.collect_bitmasks(watched))
            self.executor.broadcast(order)
            return order.bitmasks

        with self.executor.supervise():
            if plan is not None:
                self.executor.broadcast(frames.ExecuteModel(plan, bool(watched)))
                self._pending_outputs.append(self.runner.launch(plan, masks) if watched else self.runner.launch(plan))
            elif not (self._pending_outputs or updates):
                self.structured_output_manager.wait_for_any_job()
            return updates + self._commit_oldest_step(leave=self.resolved_config.async_scheduling and plan is not None)

    def _commit_oldest_step(self, leave: int) -> list[EngineCoreOutput]:
        if len(self._pending_outputs) <= leave:
            return []
        updates = self.scheduler.commit(self._pending_outputs.popleft().get_outputs())
        self.structured_output_manager.advance(updates)
        return updates

    def get_scheduler_stats(self) -> SchedulerStats:
        return self.scheduler.make_stats()

    def stats(self) -> EngineStats:
        drafts = self.scheduler.spec_decode_stats
        return EngineStats(
            self.get_scheduler_stats(),
            dict(self.runner.num_steps_by_mode),
            dict(self.runner.num_steps_by_indexer_path),
            replace(drafts, accepted=drafts.accepted[:]),
            self.runner.expert_traffic() if self.runner.expert_traffic else None,
            self.scheduler.total_prefill_tokens,
            self.scheduler.total_scheduled_tokens,
        )

    def close(self) -> None:
        """Returns when every process and thread that the engine started has ended."""
        if not hasattr(self, "runner"):
            return
        try:
            if self.resolved_config.device.type == "cuda" and not self.executor.failure:
                with suppress(EngineError), self.executor.supervise():
                    torch.cuda.synchronize(self.resolved_config.device)
        finally:
            self._pending_outputs.clear()
            del self.runner
            try:
                self._cleanup.close()
                release_freed_memory(self.resolved_config.device)
            finally:
                self.executor.close()
