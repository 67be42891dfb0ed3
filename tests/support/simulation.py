"""The scheduler, against a runner that stores whole prefixes where a model would store their vectors."""

import random
from collections import deque

from rorqual.kv_cache.layout import FullCacheSpec, RecordSpec, RingCacheSpec, build_layout
from rorqual.scheduler.kv_cache_manager import KVCacheManager
from rorqual.scheduler.messages import EngineSamplingParams, NewSequence
from rorqual.scheduler.output import ChunkOutput
from rorqual.scheduler.scheduler import Scheduler

WINDOW = 3  # earlier tokens that a layer reads
RINGS = {"plain": (), "rings": ("encoder",), "skip": ("encoder", "late", "last"), "replay": ("encoder",)}


def next_token(prefix):
    return hash(tuple(prefix)) % 3


class Simulation:
    """Before each token it checks that the pages hold exactly that sequence's past.

    A `skip` model has two decoder layers, which run only where the plan needs them. `lateness` is the chance that
    a sequence sits out, and that a decode's masks are late. Running that again takes a ring's row for the token itself.
    """

    def __init__(
        self,
        pages=10_000,
        rows=8,
        budget=16,
        block=4,
        unit=2,
        model="rings",
        overlap=False,
        interval=8,
        drafts=0,
        lateness=0,
    ):
        self.lateness, ring = lateness, RingCacheSpec(RecordSpec(16), WINDOW + bool(lateness))
        state = {"all": FullCacheSpec(RecordSpec(16), 1)} | dict.fromkeys(RINGS[model], ring)
        budget, self.drafts, self.random, self.limits = max(budget, 1 + drafts), drafts, random.Random(0), {}
        self.layout = build_layout(state, block, unit + max(1, 2 * drafts), drafts)
        self.overlap, self.budget, rows = overlap, budget, min(rows, budget // (1 + drafts))
        allocator = KVCacheManager(self.layout, pages, unit, WINDOW + 1 if model == "replay" else 0, interval)
        self.scheduler = Scheduler(allocator, rows, budget, 2 * WINDOW if model == "skip" else 0, drafts)
        self.memory, self.tables, self.fed, self.last = {}, {}, {}, {}
        self.in_flight, self.outputs, self.cached, self.finished, self.steps = deque(), {}, {}, {}, 0
        self.overflowing = set()  # Sequences whose next logits are not finite.

    def add(self, prompt, max_tokens, **sampling):
        number = len(self.outputs)
        self.outputs[number] = []
        self.scheduler.add_sequence(
            NewSequence(number, list(prompt), EngineSamplingParams(max_tokens=max_tokens, **sampling))
        )
        return number

    def step(self):
        sequences = self.scheduler.sequences.values()
        for sequence in sequences:
            sequence.is_paused = self.is_late()
        plan = self.scheduler.schedule()
        assert plan or self.in_flight or not sequences or any(each.is_paused for each in sequences), "stalled with work"
        if plan:
            self.in_flight.append(self.run(plan))
        if len(self.in_flight) > (self.overlap and plan is not None):
            for update in self.scheduler.commit(self.in_flight.popleft()):
                self.outputs[update.seq_id] += update.new_token_ids
                self.cached[update.seq_id] = update.num_cached_tokens
                if update.finish_reason:
                    self.finished[update.seq_id] = self.steps
        self.steps += 1

    def is_late(self):
        return self.lateness and self.random.random() < self.lateness

    def drain(self):
        while self.scheduler.sequences or self.in_flight:
            assert self.steps < 50_000
            self.step()

    def place(self, name, row, position):
        region = self.layout.regions[name]
        number = region.first_record + (position % region.ring_len if region.ring_len else position)
        return self.tables[row][number // region.records_per_page], number % region.records_per_page

    def holds(self, name, row, first):
        """Whether the region has this row's past, from `first` on."""
        fed = self.fed[row]
        places = ((position, *self.place(name, row, position)) for position in range(max(first, 0), len(fed)))
        return all(self.memory.get(page, {}).get(item) == (name, fed[: at + 1]) for at, page, item in places)

    def write(self, name, row, token, valid=True):
        page, item = self.place(name, row, len(self.fed[row]))
        assert self.scheduler.kv_cache_manager.pool.ref_counts[page] == 1, "it wrote to a shared page"
        self.memory.setdefault(page, {})[item] = (name, [*self.fed[row], token]) if valid else None

    def copy(self, pairs):
        assert not {source for source, _ in pairs} & {target for _, target in pairs}
        for source, target in pairs:
            self.memory[target] = dict(self.memory.get(source, {}))

    def forward(self, chunk, token):
        """Returns whether the last layer's output is right."""
        row, position, regions = chunk.seq_idx, len(self.fed[chunk.seq_idx]), self.layout.regions
        assert self.holds("all", row, 0)
        if position >= chunk.bounded_replay_range[1]:
            self.write("all", row, token)
        if "encoder" in regions:
            assert self.holds("encoder", row, max(position - WINDOW, chunk.bounded_replay_range[0]))
            self.write("encoder", row, token)
        valid = True
        for name, lookback in ("late", 2 * WINDOW), ("last", WINDOW):
            if name in regions:
                runs = position >= chunk.needed_from - lookback
                sees_all = max(position - WINDOW, 0) >= chunk.needed_from - lookback
                right = valid and sees_all and self.holds(name, row, position - WINDOW)
                if runs:
                    self.write(name, row, token, valid)
                valid = runs and right
        self.fed[row].append(token)
        return valid

    def run(self, plan):
        assert 0 < sum(chunk.num_tokens for chunk in plan.chunks) <= self.budget
        for admission in plan.admitted_seqs:
            self.fed[admission.seq_idx], self.tables[admission.seq_idx] = (
                list(admission.token_ids[: admission.num_computed_tokens]),
                {},
            )
            self.limits[admission.seq_idx] = admission.prompt_len + admission.sampling_params.max_tokens - 1
        for row, entry, page in plan.page_table_updates:
            self.tables[row][entry] = page
        self.copy(plan.page_copies_before)
        results = [self.decode(chunk) if chunk.token_ids is None else self.prefill(chunk) for chunk in plan.chunks]
        self.copy(plan.page_copies_after)
        failing = {sequence.seq_idx for sequence in self.scheduler.running if sequence.seq_id in self.overflowing}
        failure = ChunkOutput([], has_nonfinite_logits=True)
        return [failure if chunk.seq_idx in failing else each for chunk, each in zip(plan.chunks, results, strict=True)]

    def prefill(self, chunk):
        *_, valid = [self.forward(chunk, token) for token in chunk.token_ids]
        assert len(self.fed[chunk.seq_idx]) == chunk.end and (valid or not chunk.needs_sampling)
        return ChunkOutput([self.sample(chunk.seq_idx)] if chunk.needs_sampling else [])

    def decode(self, chunk):
        """Some drafts are right. The wrong ones that follow are written too."""
        fed, tokens = self.fed[chunk.seq_idx], []
        start, size = len(fed), min(chunk.num_tokens, self.limits[chunk.seq_idx] - len(fed))
        for _ in range(min(1 + self.random.randint(0, chunk.max_num_drafts), size)):
            assert self.forward(chunk, tokens[-1] if tokens else self.last[chunk.seq_idx])
            tokens.append(next_token(fed))
        for _ in range(size - len(tokens)):
            self.forward(chunk, "wrong")
        assert len(fed) <= chunk.end
        if self.is_late():
            del fed[start:]
            return ChunkOutput([])
        del fed[start + len(tokens) :]
        self.sample(chunk.seq_idx)
        return ChunkOutput(tokens or ["finished"], num_verified_drafts=max(size - 1, 0))

    def sample(self, row):
        """Like MTP, a drafter then writes ahead in a ring."""
        fed = self.fed[row]
        for _ in range(self.drafts * ("encoder" in self.layout.regions)):
            self.write("encoder", row, "draft")
            fed.append("draft")
        self.fed[row] = [token for token in fed if token != "draft"]
        self.last[row] = next_token(self.fed[row])
        return self.last[row]
