"""The scheduler, against a runner that stores whole prefixes where a model would store their vectors."""

import random
from collections import deque

from rorqual.kv_cache.layout import Growing, Recent, Record, lay_out
from rorqual.scheduler.kv_cache_manager import Allocator
from rorqual.scheduler.messages import NewSequence, Sampling
from rorqual.scheduler.output import Result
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
        self.lateness, ring = lateness, Recent(Record(16), WINDOW + bool(lateness))
        state = {"all": Growing(Record(16), 1)} | dict.fromkeys(RINGS[model], ring)
        budget, self.drafts, self.random, self.limits = max(budget, 1 + drafts), drafts, random.Random(0), {}
        self.layout = lay_out(state, block, unit + max(1, 2 * drafts), drafts)
        self.overlap, self.budget, rows = overlap, budget, min(rows, budget // (1 + drafts))
        allocator = Allocator(self.layout, pages, unit, WINDOW + 1 if model == "replay" else 0, interval)
        self.scheduler = Scheduler(allocator, rows, budget, 2 * WINDOW if model == "skip" else 0, drafts)
        self.memory, self.tables, self.fed, self.last = {}, {}, {}, {}
        self.in_flight, self.outputs, self.cached, self.finished, self.steps = deque(), {}, {}, {}, 0
        self.overflowing = set()  # Sequences whose next logits are not finite.

    def add(self, prompt, max_tokens, **sampling):
        number = len(self.outputs)
        self.outputs[number] = []
        self.scheduler.add(NewSequence(number, list(prompt), Sampling(max_tokens=max_tokens, **sampling)))
        return number

    def step(self):
        sequences = self.scheduler.sequences.values()
        for sequence in sequences:
            sequence.paused = self.is_late()
        plan = self.scheduler.schedule()
        assert plan or self.in_flight or not sequences or any(each.paused for each in sequences), "stalled with work"
        if plan:
            self.in_flight.append(self.run(plan))
        if len(self.in_flight) > (self.overlap and plan is not None):
            for update in self.scheduler.commit(self.in_flight.popleft()):
                self.outputs[update.id] += update.tokens
                self.cached[update.id] = update.num_cached_tokens
                if update.finish_reason:
                    self.finished[update.id] = self.steps
        self.steps += 1

    def is_late(self):
        return self.lateness and self.random.random() < self.lateness

    def drain(self):
        while self.scheduler.sequences or self.in_flight:
            assert self.steps < 50_000
            self.step()

    def place(self, name, row, position):
        region = self.layout.regions[name]
        number = region.start + (position % region.ring if region.ring else position)
        return self.tables[row][number // region.per_page], number % region.per_page

    def holds(self, name, row, first):
        """Whether the region has this row's past, from `first` on."""
        fed = self.fed[row]
        places = ((position, *self.place(name, row, position)) for position in range(max(first, 0), len(fed)))
        return all(self.memory.get(page, {}).get(item) == (name, fed[: at + 1]) for at, page, item in places)

    def write(self, name, row, token, valid=True):
        page, item = self.place(name, row, len(self.fed[row]))
        assert self.scheduler.allocator.pool.holders[page] == 1, "it wrote to a shared page"
        self.memory.setdefault(page, {})[item] = (name, [*self.fed[row], token]) if valid else None

    def copy(self, pairs):
        assert not {source for source, _ in pairs} & {target for _, target in pairs}
        for source, target in pairs:
            self.memory[target] = dict(self.memory.get(source, {}))

    def forward(self, chunk, token):
        """Returns whether the last layer's output is right."""
        row, position, regions = chunk.row, len(self.fed[chunk.row]), self.layout.regions
        assert self.holds("all", row, 0)
        if position >= chunk.replay[1]:
            self.write("all", row, token)
        if "encoder" in regions:
            assert self.holds("encoder", row, max(position - WINDOW, chunk.replay[0]))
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
        assert 0 < sum(chunk.size for chunk in plan.chunks) <= self.budget
        for admission in plan.admissions:
            self.fed[admission.row], self.tables[admission.row] = list(admission.tokens[: admission.length]), {}
            self.limits[admission.row] = admission.prompt_length + admission.sampling.max_tokens - 1
        for row, entry, page in plan.mappings:
            self.tables[row][entry] = page
        self.copy(plan.copies_before)
        results = [self.decode(chunk) if chunk.tokens is None else self.prefill(chunk) for chunk in plan.chunks]
        self.copy(plan.copies_after)
        failing = {sequence.row for sequence in self.scheduler.running if sequence.id in self.overflowing}
        failure = Result([], not_finite=True)
        return [failure if chunk.row in failing else each for chunk, each in zip(plan.chunks, results, strict=True)]

    def prefill(self, chunk):
        *_, valid = [self.forward(chunk, token) for token in chunk.tokens]
        assert len(self.fed[chunk.row]) == chunk.end and (valid or not chunk.samples)
        return Result([self.sample(chunk.row)] if chunk.samples else [])

    def decode(self, chunk):
        """Some drafts are right. The wrong ones that follow are written too."""
        fed, tokens = self.fed[chunk.row], []
        start, size = len(fed), min(chunk.size, self.limits[chunk.row] - len(fed))
        for _ in range(min(1 + self.random.randint(0, chunk.drafts), size)):
            assert self.forward(chunk, tokens[-1] if tokens else self.last[chunk.row])
            tokens.append(next_token(fed))
        for _ in range(size - len(tokens)):
            self.forward(chunk, "wrong")
        assert len(fed) <= chunk.end
        if self.is_late():
            del fed[start:]
            return Result([])
        del fed[start + len(tokens) :]
        self.sample(chunk.row)
        return Result(tokens or ["finished"], drafted=max(size - 1, 0))

    def sample(self, row):
        """Like MTP, a drafter then writes ahead in a ring."""
        fed = self.fed[row]
        for _ in range(self.drafts * ("encoder" in self.layout.regions)):
            self.write("encoder", row, "draft")
            fed.append("draft")
        self.fed[row] = [token for token in fed if token != "draft"]
        self.last[row] = next_token(self.fed[row])
        return self.last[row]
