"""One case as a hand-built plan, which can run any number of times from the same state."""

import zlib
from typing import NamedTuple

import numpy as np
import torch
from msgspec.structs import replace
from torch import Tensor

from rorqual.bench.forward.cache import FilledCache
from rorqual.bench.forward.options import Sizing
from rorqual.bench.forward.routing import Routing
from rorqual.bench.shapes import BenchCase
from rorqual.device.transfer import upload
from rorqual.ops.sampling import NO_TOKEN
from rorqual.runner.model_runner import ModelRunner
from rorqual.scheduler.messages import EngineSamplingParams
from rorqual.scheduler.output import AdmittedSequence, ScheduledChunk, SchedulerOutput


class Draw(NamedTuple):
    """What differs between two replays."""

    upcoming: Tensor
    experts: Tensor


class Scene:
    """Decodes come first, as in a scheduler's plan. Row i is request `order[i]`."""

    def __init__(
        self,
        case: BenchCase,
        runner: ModelRunner,
        sizing: Sizing,
        sampling: EngineSamplingParams,
        cache: FilledCache,
        routing: Routing,
        decoder_reach: int,
    ) -> None:
        self.runner, self.routing, self.vocab_size = runner, routing, cache.vocab_size
        self.order = sorted(range(len(case.requests)), key=lambda index: not case.requests[index].is_decode)
        requests, layout = [case.requests[index] for index in self.order], runner.resolved_config.layout
        tables = cache.tables([request.kv_len for request in requests])
        self.pages = sum(map(len, tables))
        self.random = np.random.default_rng([sampling.seed, zlib.crc32(case.name.encode())])
        routing.start_case(case.name)

        self.setup, self.plan = SchedulerOutput(), SchedulerOutput()  # before the case, and what a server would launch
        overwritten: list[int] = []
        for row, (request, table) in enumerate(zip(requests, tables, strict=True)):
            size, end, prefix = sizing.tokens(request), request.kv_len, request.prefix_len
            start = prefix if request.is_decode else end - size
            tokens = self.random.integers(self.vocab_size, size=end).tolist()
            how = replace(sampling, seed=row, max_tokens=2 + sizing.drafts)
            admission = AdmittedSequence(row, start, tokens, end, how)
            for plan in [self.setup] if request.is_decode or request.chunked else [self.setup, self.plan]:
                plan.admitted_seqs.append(admission)
                plan.page_table_updates.extend((row, entry, page) for entry, page in enumerate(table))
            if request.is_decode:
                self.plan.chunks.append(ScheduledChunk(row, end, max_num_drafts=size - 1))
                continue
            needed_from = max(end - max(layout.max_rewind, 1), 0) if decoder_reach else 0
            replay = (start, prefix) if start < prefix else (0, 0)
            self.plan.chunks.append(
                ScheduledChunk(row, end, tokens[start:], needed_from=needed_from, bounded_replay_range=replay)
            )
            overwritten += table[: layout.num_ring_pages] if start else []  # a long chunk overwrites rows that it reads
        runner.update_states(self.setup)

        self.chunks, self.device, sampler = self.plan.chunks, runner.device, runner.step.seq_states.sampler
        self.tokens = sum(chunk.num_tokens for chunk in self.chunks)
        self.fed = np.array([request.query_len * request.is_decode for request in requests])
        self._lengths = sampler.lengths.clone()
        self._history = sampler.token_history[: len(requests)].clone() if sampling.repetition_penalty != 1 else None
        self._ring_pages = torch.tensor(overwritten, dtype=torch.long, device=self.device)
        self._rings = runner.step.kv_cache.pages[self._ring_pages]
        self.first = self.draw()
        self.restore()

    @property
    def restored_bytes(self) -> int:
        saved = self._lengths, self._history, self._rings, self.first.upcoming
        return sum(tensor.nbytes for tensor in saved if tensor is not None)

    def draw(self) -> Draw:
        """New tokens for the decodes, and new routing."""
        upcoming = self.random.integers(
            self.vocab_size, size=(len(self.fed), 1 + self.runner.resolved_config.num_speculative_tokens)
        )
        upcoming[np.arange(upcoming.shape[1]) >= self.fed[:, None]] = NO_TOKEN
        return Draw(upload(upcoming.astype(np.int32), self.device), self.routing.draw(self.tokens, len(self.fed)))

    def rewind(self, draw: Draw) -> None:
        """The least that lets the step run again: all state is addressed by position."""
        sampler = self.runner.step.seq_states.sampler
        sampler.lengths.copy_(self._lengths)
        sampler.next_input_ids[: len(self.fed)] = draw.upcoming
        self.routing.apply(draw.experts)

    def restore(self) -> None:
        """To the first draw, with every value as it was."""
        self.rewind(self.first)
        step, prefetcher = self.runner.step, self.runner.prefetcher
        step.kv_cache.pages[self._ring_pages] = self._rings
        if self._history is not None:
            step.seq_states.sampler.token_history[: len(self.fed)] = self._history
        if step.seq_states.sampler.draft_logits is not None:
            step.seq_states.sampler.draft_logits[: len(self.fed)] = 0  # the drafts were drawn uniformly
        if prefetcher:
            prefetcher.read_pending_steps()
            prefetcher.admit(self.setup.admitted_seqs)
            prefetcher.num_accepted_drafts[:] = 0
            prefetcher.next_input_ids[: len(self.fed)] = self.first.upcoming.cpu().numpy()
