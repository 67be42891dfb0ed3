"""The scheduler, against a runner that stores whole prefixes where a model would store their vectors."""

from collections import deque

from hypothesis import given, settings
from hypothesis import strategies as st

from rorqual.cache.layout import Growing, Recent, Record, lay_out
from rorqual.scheduler.allocator import Allocator
from rorqual.scheduler.messages import NewSequence, Sampling
from rorqual.scheduler.plan import Result
from rorqual.scheduler.scheduler import Scheduler

WINDOW = 3


def next_token(prefix):
    return hash(tuple(prefix)) % 3


class Simulation:
    """Before each token it checks that the pages hold exactly that sequence's past."""

    def __init__(self, pages=10_000, rows=8, budget=16, block=4, unit=2, rings=True, overlap=False):
        state = {"all": Growing(Record(16), 1)} | ({"recent": Recent(Record(16), WINDOW)} if rings else {})
        self.layout, self.overlap, self.budget = lay_out(state, block, unit), overlap, budget
        self.scheduler = Scheduler(Allocator(self.layout, pages, unit), min(rows, budget), budget)
        self.memory, self.tables, self.fed, self.last = {}, {}, {}, {}
        self.in_flight, self.outputs, self.finished, self.steps = deque(), {}, {}, 0

    def add(self, prompt, max_tokens, **sampling):
        number = len(self.outputs)
        self.outputs[number] = []
        self.scheduler.add(NewSequence(number, list(prompt), Sampling(max_tokens=max_tokens, **sampling)))
        return number

    def step(self):
        plan = self.scheduler.schedule()
        assert plan or self.in_flight or not self.scheduler.sequences, "stalled with work waiting"
        if plan:
            self.in_flight.append(self.run(plan))
        if len(self.in_flight) > (self.overlap and plan is not None):
            for update in self.scheduler.commit(self.in_flight.popleft()):
                self.outputs[update.id] += update.tokens
                if update.finish_reason:
                    self.finished[update.id] = self.steps
        self.steps += 1

    def drain(self):
        while self.scheduler.sequences or self.in_flight:
            assert self.steps < 50_000
            self.step()

    def cell(self, name, row, position):
        region = self.layout.regions[name]
        number = region.start + (position % region.ring if region.ring else position)
        return self.memory.setdefault(self.tables[row][number // region.per_page], {}), number % region.per_page

    def copy(self, pairs):
        assert not {source for source, _ in pairs} & {target for _, target in pairs}
        for source, target in pairs:
            self.memory[target] = dict(self.memory.get(source, {}))

    def run(self, plan):
        assert 0 < sum(chunk.size for chunk in plan.chunks) <= self.budget
        for admission in plan.admissions:
            self.fed[admission.row], self.tables[admission.row] = admission.tokens[: admission.length], {}
        for row, entry, page in plan.mappings:
            self.tables[row][entry] = page
        self.copy(plan.copies_before)
        results = []
        for chunk in plan.chunks:
            fed = self.fed[chunk.row]
            for token in chunk.tokens or [self.last[chunk.row]]:
                for name in self.layout.regions:
                    for position in range(0 if name == "all" else max(len(fed) - WINDOW, 0), len(fed)):
                        page, item = self.cell(name, chunk.row, position)
                        assert page[item] == (name, fed[: position + 1])
                    page, item = self.cell(name, chunk.row, len(fed))
                    page[item] = name, [*fed, token]
                fed.append(token)
            assert len(fed) == chunk.end
            self.last[chunk.row] = next_token(fed)
            results.append(Result([self.last[chunk.row]] * chunk.samples))
        self.copy(plan.copies_after)
        return results


LONGEST = 40
requests = st.tuples(
    st.integers(0, 7),  # the earlier request that it starts like
    st.integers(0, 28),  # for this many tokens
    st.lists(st.integers(0, 2), min_size=1, max_size=12),
    st.integers(1, 14),  # max_tokens
    st.sampled_from([(), (), (0,)]),  # stop tokens
    st.sampled_from([0, 0, 1, 3, 30]),  # steps before the next arrives
    st.sampled_from([None, None, None, 0, 1, 2]),  # aborts the request this far back
)


@settings(max_examples=600, derandomize=True, deadline=None)
@given(
    st.lists(requests, min_size=1, max_size=14),
    st.sampled_from([0, 0, 1, 2, 5, 12, 40, 200]),
    st.fixed_dictionaries(
        {
            "rows": st.integers(1, 6),
            "budget": st.integers(1, 24),
            "block": st.sampled_from([4, 8]),
            "unit": st.sampled_from([0, 1, 2, 4]),
            "rings": st.booleans(),
            "overlap": st.booleans(),
        }
    ),
)
def test_any_traffic_in_any_pool(traffic, spare_pages, options):
    """Failure kind 13: every step makes progress, every request gets its own tokens, and no page leaks."""
    simulation = Simulation(Simulation(**options).layout.pages_for(LONGEST) + spare_pages, **options)
    texts, expected, aborted = [[]], {}, set()
    for like, shared, tail, max_tokens, stops, pause, abort in traffic:
        text = (texts[like % len(texts)][:shared] + tail[like % 2 :] or tail)[: LONGEST - max_tokens]
        number, length = simulation.add(text, max_tokens, stop_token_ids=stops), len(text)
        while len(text) < length + max_tokens and (len(text) == length or text[-1] not in stops):
            text.append(next_token(text))
        texts.append(text)
        expected[number] = text[length:]
        for _ in range(pause):
            simulation.step()
        if abort is not None:
            simulation.scheduler.abort(number - abort)
            aborted.add(number - abort)
    simulation.drain()
    for number, output in simulation.outputs.items():
        assert output == expected[number][: len(output) if number in aborted else None]
    load, pool = simulation.scheduler.load(), simulation.scheduler.allocator.pool
    assert (load.running, load.waiting, load.used_pages) == (0, 0, 0)
    assert sorted(pool.take(pool.size)) == list(range(pool.size)) and not pool.token_pages and not pool.snapshots


def test_a_long_prefill_starves_nobody():
    """Failure kind 14."""
    simulation = Simulation(budget=16)
    streams = [simulation.add([seed], 200) for seed in range(2)]
    simulation.step()
    long = simulation.add([2] * 50 * 16, 1)
    simulation.step()
    short = simulation.add([1, 0] * 5, 1)
    while long not in simulation.finished:
        simulation.step()
        assert [len(simulation.outputs[stream]) for stream in streams] == [simulation.steps] * 2
    assert simulation.finished[short] <= 3 < 50 <= simulation.finished[long]


def test_short_prompts_do_not_starve_a_long_one():
    simulation = Simulation(budget=16, unit=0)
    long = simulation.add([2] * 160, 1)
    while long not in simulation.finished:
        for _ in range(4):
            simulation.add([1] * 8, 1)
        simulation.step()
    assert simulation.steps == 160 // 8
