"""The step loop: schedule, launch, commit."""

from collections import deque
from contextlib import ExitStack, nullcontext, suppress
from pathlib import Path

import torch
from msgspec.structs import replace

from rorqual import heartbeat
from rorqual.config import EngineConfig
from rorqual.engine import messages as frames
from rorqual.engine.device_progress import probe_device
from rorqual.engine.executor.executor import Crew
from rorqual.engine.structured_output import LONGEST_S, Guides
from rorqual.errors import EngineError, allocating
from rorqual.models.loader import Loader
from rorqual.runner.memory import return_freed_memory
from rorqual.runner.model_runner import Launched, Runner
from rorqual.runner.startup import start_runner
from rorqual.scheduler.kv_cache_manager import Allocator
from rorqual.scheduler.messages import Limits, Load, NewSequence, Stats, Update
from rorqual.scheduler.output import Masks
from rorqual.scheduler.scheduler import Scheduler


class EngineCore:
    """Token ids in, token ids out. For one thread at a time. `patience` is as in `Guides`.

    A caller that wants to hear of failures while this starts passes a new `crew`, which is closed with the engine.
    """

    def __init__(
        self, config: EngineConfig, folder: Path, patience: float | None = None, *, crew: Crew | None = None
    ) -> None:
        self.crew = crew or Crew()
        self._waits_for_masks = patience is None
        self._helpers = ExitStack()  # closes the threads that work for the runner and the scheduler
        try:
            self._start(config, folder, patience)
        except BaseException:
            with self._helpers:
                self.crew.close()
            raise

    def _start(self, config: EngineConfig, folder: Path, patience: float | None) -> None:
        def adopt(runner: Runner) -> bool:
            """Rehearsed steps may start the prefetcher's threads, and then fail."""
            if runner.prefetcher:
                self._helpers.callback(runner.prefetcher.close)
            return True

        heartbeat.enter_stage("reading the checkpoint's headers")
        with allocating("the mappings of the checkpoint's files", "no setting shrinks them"):
            loader = Loader(config, folder)
        if config.ranks > 1:
            heartbeat.enter_stage("starting the other ranks")
            self.crew.assemble(config, folder, loader)
        with self.crew.guard():
            self.runner = start_runner(config, loader, self.crew.mesh, adopt)
        self.settings = settings = self.runner.settings
        allocator = Allocator(settings.layout, len(self.runner.step.arena.pages), settings.prefix_unit, settings.replay)
        limits = settings.max_sequences, settings.max_tokens
        self.scheduler = Scheduler(allocator, *limits, loader.architecture.decoder_reach, settings.drafts)
        vocab_size = loader.architecture.vocab_size
        geometry = settings.layout.block_size, settings.prefix_unit
        self.limits = Limits(vocab_size, settings.max_length, config.max_logprobs, loader.eos_token_ids, *geometry)
        self.guides = Guides(self.scheduler, self.limits, folder, patience)
        self._helpers.callback(self.guides.close)
        self._launched: deque[Launched] = deque()
        self.crew.watch()
        if self.crew.is_watched and settings.device.type == "cuda":
            self._helpers.callback(probe_device(self.runner, self.crew.is_busy).close)

    @allocating("the waiting requests", "send fewer at once; a server limits them with max_num_queued_reqs")
    def add(self, sequence: NewSequence) -> None:
        heartbeat.beat()
        self.scheduler.add(sequence)
        if sequence.guidance:
            self.guides.add(sequence.id, sequence.guidance)

    def abort(self, sequence_id: int) -> None:
        heartbeat.beat()
        self.scheduler.abort(sequence_id)
        self.guides.remove(sequence_id)

    def reset_prefix_cache(self, reset_running_requests: bool = False) -> bool:
        """Forgets every cached prefix. Returns False, having done nothing, if sequences run and must go on."""
        return self.scheduler.reset_prefix_cache(reset_running_requests)

    def has_work(self) -> bool:
        return bool(self.scheduler.sequences or self._launched)

    def step(self) -> list[Update]:
        """With overlap, it launches one step and returns the results of the step before."""
        updates = self.guides.prepare()
        plan = self.scheduler.schedule()
        watched = self.guides.watched(plan) if plan else {}

        def masks() -> Masks:
            updates.extend(self._commit(leave=0))
            with heartbeat.allowance(LONGEST_S) if self._waits_for_masks else nullcontext():
                order = frames.Conclude(self.guides.masks(watched))
            self.crew.send(order)
            return order.masks

        with self.crew.guard():
            if plan is not None:
                self.crew.send(frames.Run(plan, bool(watched)))
                self._launched.append(self.runner.launch(plan, masks) if watched else self.runner.launch(plan))
            elif not (self._launched or updates):
                self.guides.rest()
            return updates + self._commit(leave=self.settings.overlap and plan is not None)

    def _commit(self, leave: int) -> list[Update]:
        if len(self._launched) <= leave:
            return []
        updates = self.scheduler.commit(self._launched.popleft().results())
        self.guides.advance(updates)
        return updates

    def load(self) -> Load:
        return self.scheduler.load()

    def stats(self) -> Stats:
        drafts = self.scheduler.speculation
        return Stats(
            self.load(),
            dict(self.runner.steps),
            dict(self.runner.indexed),
            replace(drafts, accepted=drafts.accepted[:]),
            self.runner.expert_traffic() if self.runner.expert_traffic else None,
            self.scheduler.prefilled,
            self.scheduler.stepped,
        )

    def close(self) -> None:
        """Returns when every process and thread that the engine started has ended."""
        if not hasattr(self, "runner"):
            return
        try:
            if self.settings.device.type == "cuda" and not self.crew.failure:
                with suppress(EngineError), self.crew.guard():
                    torch.cuda.synchronize(self.settings.device)
        finally:
            self._launched.clear()
            del self.runner
            try:
                self._helpers.close()
                return_freed_memory(self.settings.device)
            finally:
                self.crew.close()
