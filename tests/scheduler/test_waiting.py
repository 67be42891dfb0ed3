"""Tests that a waiting request neither slows down the steps nor blocks other requests. Only the scheduler runs."""

import tracemalloc
from unittest.mock import patch

import pytest

from rorqual.scheduler.admission import MAX_OVERTAKING_STEPS
from rorqual.scheduler.messages import EngineSamplingParams, NewRequest
from rorqual.scheduler.waiting import MAX_ADMISSION_CANDIDATES
from tests.support.simulation import MODELS, Simulation


def run_until_first_token(engine, seq_id):
    """Runs steps until a sequence has its first token, and returns their number."""
    first_step = engine.num_steps
    while seq_id not in engine.first_token_at_step:
        assert engine.num_steps - first_step < 5000
        engine.step()
    return engine.num_steps - first_step


def spy_on_lookups(engine):
    """Returns a context manager whose mock records every prefix lookup."""
    manager = engine.scheduler.kv_cache_manager
    return patch.object(manager, "find_longest_hit", wraps=manager.find_longest_hit)


@pytest.mark.parametrize("model", ["v4", "v4.1", "v4.1-replay"])
def test_followers_are_not_looked_up_while_their_leader_prefills(dry_engine, model):
    engine = dry_engine(model, num_tokens=2_000_000)
    document = engine.unique_tokens(40_000)
    leader, *followers = [engine.add(document + engine.unique_tokens(50)) for _ in range(30)]
    with spy_on_lookups(engine) as lookups:
        while engine.scheduler.sequences[leader].num_scheduled_tokens < len(document):
            engine.step()
    assert lookups.call_count == 1

    engine.drain()
    assert {engine.num_cached_tokens[follower] for follower in followers} == {len(document)}


def test_requests_that_do_not_fit_are_not_looked_up(dry_engine):
    engine = dry_engine("v4", num_tokens=100_000)
    cached_prefix = engine.unique_tokens(20_000)
    engine.run_request(cached_prefix)
    running = engine.add(engine.unique_tokens(40_000), max_tokens=100)
    run_until_first_token(engine, running)
    for _ in range(20):
        engine.add(cached_prefix + engine.unique_tokens(40_000))

    with spy_on_lookups(engine) as lookups:
        for _ in range(50):
            engine.step()
    assert lookups.call_count == 0


@pytest.mark.parametrize("is_document_cached", [False, True])
def test_questions_hit_their_document_even_if_they_do_not_all_fit_at_once(dry_engine, is_document_cached):
    engine = dry_engine("v4", num_tokens=100_000)
    document = engine.unique_tokens(20_000)
    if is_document_cached:
        engine.run_request(document)
    _, *later_questions = [engine.add(document + engine.unique_tokens(50), max_tokens=300) for _ in range(30)]
    engine.drain()
    assert {engine.num_cached_tokens[question] for question in later_questions} == {len(document)}
    assert engine.scheduler.total_prefill_tokens < 2 * len(document)


def test_a_small_request_overtakes_a_large_one_that_does_not_fit(dry_engine):
    engine = dry_engine("v4", num_tokens=120_000)
    running = engine.add(engine.unique_tokens(30_000), max_tokens=400)
    run_until_first_token(engine, running)
    large = engine.add(engine.unique_tokens(100_000))
    engine.step()

    small = engine.add(engine.unique_tokens(10), max_tokens=5)
    assert run_until_first_token(engine, small) <= 2

    # The large request starts as soon as the running one has finished, and prefills 8,192 tokens in each step.
    run_until_first_token(engine, large)
    assert engine.first_token_at_step[large] - engine.finished_at_step[running] <= 100_000 // 8192 + 3
    assert engine.scheduler.make_stats().preemptions == 0


@pytest.mark.parametrize("waiting_for", ["memory", "leader"])
def test_a_small_request_overtakes_any_number_of_waiting_requests(dry_engine, waiting_for):
    engine = dry_engine("v4", num_tokens=60_000, max_num_batched_tokens=512)
    document = engine.unique_tokens(30_000)
    first = engine.add(document, max_tokens=1000)
    if waiting_for == "memory":
        run_until_first_token(engine, first)
        waiting_prefix = engine.unique_tokens(16_000)
    else:
        waiting_prefix = document[:16_000]
    for _ in range(MAX_ADMISSION_CANDIDATES + 10):
        engine.add(waiting_prefix + engine.unique_tokens(1))
    engine.step()

    small = engine.add(engine.unique_tokens(10))
    assert run_until_first_token(engine, small) <= 2


@pytest.mark.parametrize("small_reply_len", [20, 100_000])
def test_overtaking_delays_a_large_request_by_a_bounded_number_of_steps(dry_engine, small_reply_len):
    engine = dry_engine("v4", num_tokens=120_000)
    running = engine.add(engine.unique_tokens(30_000), max_tokens=100)
    run_until_first_token(engine, running)
    large = engine.add(engine.unique_tokens(108_000))
    large_seq = engine.scheduler.sequences[large]

    small_seq_ids = []
    while not large_seq.is_running:
        assert engine.num_steps < 1000
        small_seq_ids.append(engine.add(engine.unique_tokens(10), max_tokens=small_reply_len))
        engine.step()
    assert small_seq_ids[0] in engine.first_token_at_step
    assert engine.num_steps - engine.finished_at_step[running] <= min(small_reply_len, MAX_OVERTAKING_STEPS) + 3


@pytest.mark.parametrize("model", ["v4", "v4.1-replay"])
def test_requests_with_the_same_system_prompt_neither_starve_a_large_one_nor_cause_lookups(dry_engine, model):
    engine = dry_engine(model, num_tokens=150_000)
    system_prompt = engine.unique_tokens(1000)
    document = system_prompt + engine.unique_tokens(40_000)
    engine.run_request(system_prompt)
    engine.run_request(document)

    def add_small_request_and_step():
        engine.add(system_prompt + engine.unique_tokens(10), max_tokens=5)
        engine.step()

    for _ in range(10):
        add_small_request_and_step()
    # The large request needs nearly the whole cache, so it does not fit beside the small ones.
    large_len = (engine.num_pages - 2 * engine.layout.num_ring_pages) * engine.layout.block_size
    large = engine.add(document + engine.unique_tokens(large_len - len(document)))
    large_seq = engine.scheduler.sequences[large]
    with spy_on_lookups(engine) as lookups:
        for _ in range(20):
            add_small_request_and_step()

    assert large_seq.prefix_hit_len == len(document) // engine.prefix_match_unit * engine.prefix_match_unit
    assert sum(call.args[0] is large_seq for call in lookups.call_args_list) <= 2


@pytest.mark.parametrize("model", MODELS)
def test_a_preempted_request_does_not_report_its_own_work_as_a_hit(model):
    layout = Simulation(model=model).layout
    simulation = Simulation(num_pages=layout.num_pages_for(3) + layout.num_pages_for(80), model=model, token_budget=8)
    simulation.add([1] * 3, max_tokens=30)
    preempted = simulation.add([2] * 80, max_tokens=1)
    simulation.drain()
    assert simulation.scheduler.make_stats().preemptions > 0
    assert simulation.num_cached_tokens[preempted] == 0


@pytest.mark.parametrize("model", MODELS)
def test_choices_do_not_report_each_others_work_as_a_hit(model):
    simulation = Simulation(model=model, prefix_match_unit=4)
    prompt = [1, 2] * 20
    simulation.add(prompt[:21], max_tokens=1)
    simulation.drain()

    seq_ids = [10, 11, 12]
    request = NewRequest(prompt, EngineSamplingParams(max_tokens=1), seeds=dict.fromkeys(seq_ids, 0))
    for new_seq in request.iter_sequences():
        simulation.add_sequence(new_seq)
    simulation.drain()
    assert [simulation.num_cached_tokens[seq_id] for seq_id in seq_ids] == [20] * 3
    # The choices did share the prefill of the last 20 tokens, although they report no hit for it.
    assert simulation.scheduler.total_prefill_tokens < 21 + 3 * 20


def test_choices_share_their_prompt_and_are_sent_to_the_ranks_a_few_at_a_time(dry_engine):
    engine = dry_engine("v4.1", num_tokens=2_000_000)
    prompt = engine.unique_tokens(100_000)
    engine.run_request(prompt)
    request = NewRequest(prompt, EngineSamplingParams(max_tokens=1), seeds=dict.fromkeys(range(100, 228), 0))

    tracemalloc.start()
    for new_seq in request.iter_sequences():
        engine.scheduler.add_sequence(new_seq)
    allocated_bytes, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()

    assert allocated_bytes < 2 << 20
    assert 1 < len(engine.scheduler.schedule().admitted_seqs) < 32
