"""Runs the scheduler without a model, with the cache layout and the default limits that the model has on a GPU."""

import time
from collections import deque
from itertools import count
from pathlib import Path
from typing import Any

import torch

from rorqual.config import EngineConfig
from rorqual.models.loader import ModelLoader
from rorqual.runner.resolved_config import resolve_config
from rorqual.scheduler.kv_cache_manager import KVCacheManager
from rorqual.scheduler.messages import EngineSamplingParams, NewSequence
from rorqual.scheduler.output import ChunkOutput, SchedulerOutput
from rorqual.scheduler.scheduler import Scheduler
from rorqual.scheduler.sequence import Sequence

REPLY_TOKEN_ID = 0


class DryEngine:
    """A real scheduler and KV cache manager, whose steps run no model and always sample `REPLY_TOKEN_ID`.

    `folder` needs only the model's config.json. `options` are fields of `EngineConfig`.
    """

    def __init__(self, folder: Path, cache_bytes: int, **options: Any) -> None:
        config = EngineConfig(model=str(folder), load_format="dummy", **options)
        architecture = ModelLoader(config, folder).architecture
        resolved = resolve_config(config, architecture, "bfloat16", torch.device("cuda"))
        self.layout = resolved.layout
        self.prefix_match_unit = resolved.prefix_match_unit
        self.num_pages = cache_bytes // self.layout.page_bytes
        self.capacity_tokens = self.num_pages * self.layout.block_size

        manager = KVCacheManager(self.layout, self.num_pages, self.prefix_match_unit, resolved.bounded_replay_len)
        self.scheduler = Scheduler(
            manager, resolved.max_num_seqs, resolved.max_num_batched_tokens, architecture.decoder_reach
        )

        self.num_steps = 0
        self.schedule_times_s: list[float] = []  # The CPU time of each call of `Scheduler.schedule`.
        # These three are keyed by sequence id.
        self.num_cached_tokens: dict[int, int] = {}
        self.first_token_at_step: dict[int, int] = {}
        self.finished_at_step: dict[int, int] = {}

        self._steps_in_flight: deque[SchedulerOutput] = deque()
        self._seq_ids = count()
        self._unused_token_ids = count(REPLY_TOKEN_ID + 1)

    def unique_tokens(self, length: int) -> list[int]:
        """Returns `length` copies of a token id that no other call returns, so that no two results share a prefix."""
        return [next(self._unused_token_ids)] * length

    def add(self, prompt: list[int], max_tokens: int = 1) -> int:
        """Queues a request, and returns its sequence id."""
        seq_id = next(self._seq_ids)
        self.scheduler.add_sequence(NewSequence(seq_id, prompt, EngineSamplingParams(max_tokens=max_tokens)))
        return seq_id

    def step(self) -> None:
        """Schedules a step and then commits the previous step, as asynchronous scheduling does on a GPU."""
        start_time = time.thread_time()
        scheduler_output = self.scheduler.schedule()
        self.schedule_times_s.append(time.thread_time() - start_time)
        self.num_steps += 1

        if self._steps_in_flight:
            self._commit(self._steps_in_flight.popleft())
        if scheduler_output is not None:
            self._steps_in_flight.append(scheduler_output)

    def _commit(self, scheduler_output: SchedulerOutput) -> None:
        chunk_outputs = [
            ChunkOutput([REPLY_TOKEN_ID] if chunk.needs_sampling else []) for chunk in scheduler_output.chunks
        ]
        for output in self.scheduler.commit(chunk_outputs):
            self.num_cached_tokens[output.seq_id] = output.num_cached_tokens
            self.first_token_at_step.setdefault(output.seq_id, self.num_steps)
            if output.finish_reason:
                self.finished_at_step[output.seq_id] = self.num_steps

    def drain(self) -> None:
        """Runs steps until every request has finished."""
        while self.scheduler.sequences or self._steps_in_flight:
            self.step()

    def run_request(self, prompt: list[int], max_tokens: int = 1) -> int:
        """Runs a request to its end, and returns the number of its prompt tokens that hit the prefix cache."""
        seq_id = self.add(prompt, max_tokens)
        self.drain()
        return self.num_cached_tokens[seq_id]

    def is_cached(self, prompt: list[int]) -> bool:
        """Returns whether the prompt would hit up to its last match unit. The lookup does not affect eviction."""
        new_seq = NewSequence(0, prompt, EngineSamplingParams(max_tokens=1))
        hit = self.scheduler.kv_cache_manager.find_longest_hit(Sequence.from_new_sequence(new_seq, 0))
        return len(prompt) - hit.num_tokens <= self.prefix_match_unit
