import random
from collections import Counter

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, rule

from tests.support.simulation import RINGS, Simulation, next_token

LONGEST = 60
OPTIONS = {
    "rows": st.integers(1, 6),
    "budget": st.integers(1, 24),
    "block": st.sampled_from([4, 8]),
    "unit": st.sampled_from([0, 1, 2, 4]),
    "model": st.sampled_from(list(RINGS)),
    "overlap": st.booleans(),
    "interval": st.sampled_from([4, 12, 1000]),
    "drafts": st.sampled_from([0, 0, 1, 3, 6]),
    "lateness": st.sampled_from([0, 0, 0.3]),
}


class Traffic(RuleBasedStateMachine):
    """Arrivals, hits, aborts, late masks, preemption and eviction, in pools down to one sequence's size."""

    simulation = None

    @initialize(spare_pages=st.sampled_from([0, 0, 1, 2, 5, 12, 40, 200]), options=st.fixed_dictionaries(OPTIONS))
    def start(self, spare_pages, options):
        self.simulation = Simulation(Simulation(**options).layout.num_pages_for(LONGEST) + spare_pages, **options)
        self.texts, self.expected, self.aborted = [[]], {}, set()
        self.patches = pytest.MonkeyPatch()
        self.patches.setattr("rorqual.scheduler.admission.MAX_OVERTAKING_STEPS", 2)  # These runs are short.

    @rule(
        like=st.integers(0, 7),
        shared=st.integers(0, 50),
        tail=st.lists(st.integers(0, 2), max_size=25),
        max_tokens=st.integers(1, 30),
        stops=st.sampled_from([(), (), (0,)]),
    )
    def arrive(self, like, shared, tail, max_tokens, stops):
        text = (self.texts[like % len(self.texts)][:shared] + tail or [0])[: LONGEST - max_tokens]
        number, length = self.simulation.add(text, max_tokens, stop_token_ids=stops), len(text)
        while len(text) < length + max_tokens and (len(text) == length or text[-1] not in stops):
            text.append(next_token(text))
        self.texts.append(text)
        self.expected[number] = text[length:]

    @rule(steps=st.sampled_from([1, 1, 2, 5, 40]))
    def run(self, steps):
        for _ in range(steps):
            self.simulation.step()
            self.pages_are_accounted_for()

    @rule(back=st.integers(1, 8))
    def abort(self, back):
        self.simulation.scheduler.abort(len(self.expected) - back)
        self.aborted.add(len(self.expected) - back)

    @rule(back=st.integers(1, 8))
    def overflow(self, back):
        self.simulation.overflowing.add(len(self.expected) - back)
        self.aborted.add(len(self.expected) - back)

    @rule(preempt=st.booleans())
    def reset_prefix_cache(self, preempt):
        scheduler = self.simulation.scheduler
        expected, cached = preempt or not scheduler.running, dict(scheduler.kv_cache_manager.pool.pages_by_hash)
        assert scheduler.reset_prefix_cache(preempt) == expected
        assert scheduler.kv_cache_manager.pool.pages_by_hash == ({} if expected else cached)

    @invariant()
    def pages_are_accounted_for(self):
        scheduler = self.simulation.scheduler
        pool = scheduler.kv_cache_manager.pool
        assert pool.ref_counts == Counter(page for sequence in scheduler.running for page in sequence.page_table)
        evictable = pool.entry_by_page.keys() - pool.ref_counts.keys()
        everywhere = [*pool.ref_counts, *evictable, *pool._free_pages, *range(pool._num_untouched_pages)]
        assert sorted(everywhere) == list(range(pool.num_pages))
        entries = set(pool.entry_by_page.values())
        assert entries == pool.eviction_queue._tickets.keys()
        assert pool.entry_by_page == {
            page: entry for entry in entries for page in [*entry.ring_pages, *entry.token_pages]
        }
        assert not any(page in pool.ref_counts for entry in entries for page in entry.ring_pages)
        followers = {each.seq_id: each.leader.followers[each.awaited_len] for each in scheduler.waiting if each.leader}
        assert all(scheduler.sequences[id] in group for id, group in followers.items())
        assert len(followers) == sum(len(group) for each in scheduler.running for group in each.followers.values())

    def teardown(self):
        if self.simulation is None:
            return
        try:
            self.simulation.drain()
        finally:
            self.patches.undo()
        for number, output in self.simulation.outputs.items():
            assert output == self.expected[number][: len(output) if number in self.aborted else None]
        pool = self.simulation.scheduler.kv_cache_manager.pool
        assert (
            sorted(pool.allocate(pool.num_pages)) == list(range(pool.num_pages))
            and not pool.pages_by_hash
            and not pool.snapshots_by_hash
        )


TestTraffic = Traffic.TestCase
TestTraffic.settings = settings(max_examples=400, stateful_step_count=30, derandomize=True, deadline=None)


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("budget", [3, 11, 16, 50])
@pytest.mark.parametrize("model", ["rings", "skip"])
def test_a_first_branch_recomputes_at_most_an_interval_and_a_second_one_unit(model, budget, overlap):
    prompt = random.Random(0).choices(range(3), k=45)
    for shared in range(1, 90, 3):
        simulation = Simulation(budget=budget, unit=4, model=model, overlap=overlap, interval=16)
        first = simulation.add(prompt, 46)
        simulation.drain()
        text = prompt + simulation.outputs[first]
        for token, most in (7, 16), (8, 4):
            branch = simulation.add(text[:shared] + [token] * 9, 2)
            simulation.drain()
            assert shared - simulation.cached[branch] <= most


@pytest.mark.parametrize("overlap", [False, True])
@pytest.mark.parametrize("drafts", [1, 4, 9])
def test_drafts_shrink_no_hit(drafts, overlap):
    for seed in range(60):
        simulation = Simulation(unit=4, overlap=overlap, interval=1000, drafts=drafts, budget=40)
        prompt = random.Random(seed).choices(range(3), k=10 + seed % 7)
        first = simulation.add(prompt, 3 + seed // 2, stop_token_ids=(0,) * (seed % 2), min_tokens=seed // 4)
        simulation.drain()
        for text in prompt, (prompt + simulation.outputs[first])[:-1]:
            turn = simulation.add([*text, 7], 1)
            simulation.drain()
            assert simulation.cached[turn] == len(text) // 4 * 4


@pytest.mark.parametrize("warm", [False, True])
@pytest.mark.parametrize("budget", [5, 16, 200])
@pytest.mark.parametrize("model", list(RINGS))
def test_prompts_that_arrive_together_prefill_their_common_part_once(model, budget, warm):
    simulation = Simulation(budget=budget, unit=4, model=model, interval=1000)
    prompt = random.Random(0).choices(range(3), k=60)
    if warm:
        simulation.add(prompt, 1)
        simulation.drain()
    numbers = [simulation.add(prompt[:33] + [token] * 12, 2) for token in range(5, 9)]
    simulation.drain()
    assert [simulation.cached[number] for number in numbers[1:]] == [32] * 3


def test_a_page_that_late_masks_will_rewrite_is_not_shared():
    simulation = Simulation(model="plain", block=4, lateness=1)
    simulation.is_late = lambda: False
    prompt = [1, 2, 1]
    first = simulation.add(prompt, 3)
    simulation.step()
    simulation.is_late = iter([False, True]).__next__  # It is not paused, and then its masks are late.
    simulation.step()
    simulation.is_late = lambda: False
    simulation.add([*prompt, *simulation.outputs[first], 0], 2)
    simulation.drain()
    assert len(simulation.outputs[first]) == 3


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
