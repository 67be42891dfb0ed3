"""Measures prefix reuse and planning time with a model's real cache layout. Only the scheduler runs.

python benchmarks/scheduler.py FOLDER, where the folder holds the model's config.json.
"""

import argparse
import statistics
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

GIB = 1 << 30
H200_CACHE = int(4.4 * GIB)  # What V4-Flash's weights leave on one H200.
DOCUMENT = 100_000  # tokens
REPLY_TOKEN = 0


class DryEngine:
    """A scheduler with a GPU's default limits, and a model that always answers REPLY_TOKEN."""

    def __init__(self, folder: Path, cache_bytes: int, **options: Any) -> None:
        config = EngineConfig(model=str(folder), load_format="dummy", **options)
        architecture = ModelLoader(config, folder).architecture
        settings = resolve_config(config, architecture, "bfloat16", torch.device("cuda"))
        self.layout = settings.layout
        self.unit = settings.prefix_match_unit
        self.pages = cache_bytes // self.layout.page_bytes
        self.capacity = self.pages * self.layout.block_size  # tokens
        allocator = KVCacheManager(self.layout, self.pages, self.unit, settings.bounded_replay_len)
        self.scheduler = Scheduler(
            allocator, settings.max_num_seqs, settings.max_num_batched_tokens, architecture.decoder_reach
        )
        self.steps = 0
        self.planning_s: list[float] = []  # CPU time, by step.
        self.hits: dict[int, int] = {}  # These three are by sequence id.
        self.first_token_at: dict[int, int] = {}
        self.finished_at: dict[int, int] = {}
        self._in_flight: deque[SchedulerOutput] = deque()
        self._ids = count()
        self._texts = count(1)

    def text(self, length: int) -> list[int]:
        """Returns tokens that no other text starts with."""
        return [next(self._texts)] * length

    def add(self, prompt: list[int], max_tokens: int = 1) -> int:
        id = next(self._ids)
        self.scheduler.add_sequence(NewSequence(id, prompt, EngineSamplingParams(max_tokens=max_tokens)))
        return id

    def step(self) -> None:
        """Plans a step and commits the one before, as on a GPU."""
        started = time.thread_time()
        plan = self.scheduler.schedule()
        self.planning_s.append(time.thread_time() - started)
        self.steps += 1
        if plan is not None:
            self._in_flight.append(plan)
        if len(self._in_flight) <= (plan is not None):
            return
        results = [
            ChunkOutput([REPLY_TOKEN] if chunk.needs_sampling else []) for chunk in self._in_flight.popleft().chunks
        ]
        for update in self.scheduler.commit(results):
            self.hits[update.seq_id] = update.num_cached_tokens
            self.first_token_at.setdefault(update.seq_id, self.steps)
            if update.finish_reason:
                self.finished_at[update.seq_id] = self.steps

    def drain(self) -> None:
        while self.scheduler.sequences or self._in_flight:
            self.step()

    def ask(self, prompt: list[int], max_tokens: int = 1) -> int:
        """Runs one request to its end, and returns its hit."""
        id = self.add(prompt, max_tokens)
        self.drain()
        return self.hits[id]

    def holds(self, prompt: list[int]) -> bool:
        """Returns whether a repeat of the prompt would hit in full. Asking does not count as using it."""
        sequence = Sequence.from_new_sequence(NewSequence(0, prompt, EngineSamplingParams(max_tokens=1)), 0)
        return len(prompt) - self.scheduler.kv_cache_manager.find_longest_hit(sequence).num_tokens <= self.unit


def tiny_requests_survived(engine: DryEngine, most: int) -> int:
    """Returns how many requests of 40 tokens, with 32 of output, a document's hit stays whole for, to within 5%."""
    document = engine.text(DOCUMENT)
    engine.ask(document, 32)
    sent = 0
    while sent < most:
        batch = min(max(sent // 20, 1), most - sent)
        for _ in range(batch):
            engine.ask(engine.text(40), 32)
        if not engine.holds(document):
            break
        sent += batch
    return sent


def reusable_share(engine: DryEngine) -> float:
    """Sends more documents than fit, and returns the share of the capacity that then hits in full."""
    documents = [engine.text(DOCUMENT) for _ in range(engine.capacity // DOCUMENT + 3)]
    for document in documents:
        engine.ask(document, 32)
    return sum(map(engine.holds, documents)) * DOCUMENT / engine.capacity


def agent_round(
    engine: DryEngine, conversations: list[list[int]], reply: int = 100, growth: int = 2500, keeps_reply: bool = True
) -> list[float]:
    """Gives each conversation a turn, and extends it. Returns each hit, as a share of what the turn before computed."""
    shares = []
    for conversation in conversations:
        shared = len(conversation) - growth + reply * keeps_reply
        shares.append(engine.ask(conversation, reply) / shared)
        conversation += [REPLY_TOKEN] * reply * keeps_reply
        conversation += engine.text(growth - reply * keeps_reply)
    return shares


def planning_ms(engine: DryEngine, waiters: int) -> float:
    """Returns the mean time to plan a step while a document is prefilled and so many questions about it wait."""
    document = engine.text(DOCUMENT)
    leader = engine.add(document + engine.text(50))
    for _ in range(waiters):
        engine.add(document + engine.text(50))
    while engine.scheduler.sequences[leader].num_scheduled_tokens < DOCUMENT:
        engine.step()
    return 1000 * statistics.mean(engine.planning_s)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tiny-requests", type=int, default=100_000, help="the most to send")
    arguments = parser.parse_args()
    folder = arguments.folder

    survived = tiny_requests_survived(DryEngine(folder, H200_CACHE), arguments.tiny_requests)
    print(f"tiny requests that a 100K prefix survives in 4.4 GiB: {survived:,}")
    print(f"share of 8 GiB that 100K documents reuse: {reusable_share(DryEngine(folder, 8 * GIB)):.1%}")
    for waiters in 0, 250:
        times = [planning_ms(DryEngine(folder, H200_CACHE), waiters) for _ in range(3)]
        print(f"planning a step with {waiters} waiters: {statistics.median(times):.2f} ms")

    # The cache is sized in tokens, so that every model's conversations outgrow it in the same round.
    layout = DryEngine(folder, GIB).layout
    engine = DryEngine(folder, 1_340_000 // layout.block_size * layout.page_bytes)
    conversations = [engine.text(20_000) for _ in range(12)]
    agent_round(engine, conversations)
    print("12 agents: fill by tokens, with two snapshots each; share that hits; conversations that hit 98%")
    while (fill := sum(map(len, conversations)) / engine.capacity) < 1.3:
        pages = sum(layout.num_pages_for(len(each) + 100) + layout.num_ring_pages for each in conversations)
        shares = agent_round(engine, conversations)
        whole = sum(share >= 0.98 for share in shares)
        print(f"{fill:6.0%}{pages / engine.pages:6.0%}{statistics.mean(shares):8.1%}{whole:4}")


if __name__ == "__main__":
    main()
