"""A request that waits costs the others neither time nor their turn. Only the scheduler runs."""

import tracemalloc
from unittest.mock import patch

import pytest

from rorqual.scheduler.admission import MAX_OVERTAKING_STEPS
from rorqual.scheduler.messages import EngineSamplingParams, NewRequest
from rorqual.scheduler.waiting import MAX_ADMISSION_CANDIDATES
from tests.support.simulation import RINGS, Simulation


def run_until_first_token(engine, id):
    """Returns the number of steps that this took."""
    start = engine.steps
    while id not in engine.first_token_at:
        assert engine.steps - start < 5000
        engine.step()
    return engine.steps - start


@pytest.mark.parametrize("model", ["v4", "v4.1", "v4.1-replay"])
def test_waiters_on_a_document_are_not_looked_up_while_it_is_prefilled(dry_engine, model):
    engine = dry_engine(model, tokens=2_000_000)
    document = engine.text(40_000)
    leader, *waiters = [engine.add(document + engine.text(50)) for _ in range(30)]
    allocator = engine.scheduler.kv_cache_manager
    with patch.object(allocator, "find_longest_hit", wraps=allocator.find_longest_hit) as find:
        while engine.scheduler.sequences[leader].num_scheduled_tokens < len(document):
            engine.step()
    assert find.call_count == 1
    engine.drain()
    assert {engine.hits[waiter] for waiter in waiters} == {len(document)}


def test_waiters_that_do_not_fit_are_not_looked_up(dry_engine):
    engine = dry_engine("v4", tokens=100_000)
    cached = engine.text(20_000)
    engine.ask(cached)
    run_until_first_token(engine, engine.add(engine.text(40_000), 100))
    for _ in range(20):
        engine.add(cached + engine.text(40_000))
    allocator = engine.scheduler.kv_cache_manager
    with patch.object(allocator, "find_longest_hit", wraps=allocator.find_longest_hit) as find:
        for _ in range(50):
            engine.step()
    assert find.call_count == 0


@pytest.mark.parametrize("document_first", [False, True])
def test_more_questions_than_fit_at_once_all_hit_their_document(dry_engine, document_first):
    engine = dry_engine("v4", tokens=100_000)
    document = engine.text(20_000)
    if document_first:
        engine.ask(document)
    _, *questions = [engine.add(document + engine.text(50), 300) for _ in range(30)]
    engine.drain()
    assert {engine.hits[question] for question in questions} == {len(document)}
    assert engine.scheduler.total_prefill_tokens < 2 * len(document)


def test_a_small_request_overtakes_a_large_one_that_does_not_fit(dry_engine):
    engine = dry_engine("v4", tokens=120_000)
    running = engine.add(engine.text(30_000), 400)
    run_until_first_token(engine, running)
    large = engine.add(engine.text(100_000))
    engine.step()
    assert run_until_first_token(engine, engine.add(engine.text(10), 5)) <= 2
    run_until_first_token(engine, large)
    assert engine.first_token_at[large] - engine.finished_at[running] <= 100_000 // 8192 + 3
    assert engine.scheduler.make_stats().preemptions == 0


@pytest.mark.parametrize("waiting_for", ["memory", "leader"])
def test_a_small_request_overtakes_any_number_of_waiters(dry_engine, waiting_for):
    engine = dry_engine("v4", tokens=60_000, max_num_batched_tokens=512)
    document = engine.text(30_000)
    first = engine.add(document, 1000)
    if waiting_for == "memory":
        run_until_first_token(engine, first)
    waiting = engine.text(16_000) if waiting_for == "memory" else document[:16_000]
    for _ in range(MAX_ADMISSION_CANDIDATES + 10):
        engine.add(waiting + engine.text(1))
    engine.step()
    assert run_until_first_token(engine, engine.add(engine.text(10))) <= 2


@pytest.mark.parametrize("reply", [20, 100_000])
def test_overtaking_delays_a_large_request_by_a_bounded_number_of_steps(dry_engine, reply):
    engine = dry_engine("v4", tokens=120_000)
    running = engine.add(engine.text(30_000), 100)
    run_until_first_token(engine, running)
    large = engine.add(engine.text(108_000))
    sequence = engine.scheduler.sequences[large]
    small = []
    while sequence.seq_idx < 0:
        assert engine.steps < 1000
        small.append(engine.add(engine.text(10), reply))
        engine.step()
    assert small[0] in engine.first_token_at
    assert engine.steps - engine.finished_at[running] <= min(reply, MAX_OVERTAKING_STEPS) + 3


@pytest.mark.parametrize("model", ["v4", "v4.1-replay"])
def test_requests_with_its_system_prompt_neither_starve_a_large_hit_nor_look_it_up(dry_engine, model):
    engine = dry_engine(model, tokens=150_000)
    system_prompt = engine.text(1000)
    document = system_prompt + engine.text(40_000)
    engine.ask(system_prompt)
    engine.ask(document)

    def small_request():
        engine.add(system_prompt + engine.text(10), 5)
        engine.step()

    for _ in range(10):
        small_request()
    length = (engine.pages - 2 * engine.layout.num_ring_pages) * engine.layout.block_size
    large = engine.scheduler.sequences[engine.add(document + engine.text(length - len(document)))]
    allocator = engine.scheduler.kv_cache_manager
    with patch.object(allocator, "find_longest_hit", wraps=allocator.find_longest_hit) as find:
        for _ in range(20):
            small_request()
    assert large.prefix_hit_len == len(document) // engine.unit * engine.unit
    assert sum(call.args[0] is large for call in find.call_args_list) <= 2


@pytest.mark.parametrize("model", list(RINGS))
def test_a_preempted_request_does_not_report_its_own_work_as_a_hit(model):
    layout = Simulation(model=model).layout
    simulation = Simulation(pages=layout.num_pages_for(3) + layout.num_pages_for(80), model=model, budget=8)
    simulation.add([1] * 3, 30)
    long = simulation.add([2] * 80, 1)
    simulation.drain()
    assert simulation.scheduler.make_stats().preemptions > 0
    assert simulation.cached[long] == 0


@pytest.mark.parametrize("model", list(RINGS))
def test_choices_do_not_report_each_others_work_as_a_hit(model):
    simulation = Simulation(model=model, unit=4)
    prompt = [1, 2] * 20
    simulation.add(prompt[:21], 1)
    simulation.drain()
    request = NewRequest(prompt, EngineSamplingParams(max_tokens=1), dict.fromkeys([10, 11, 12], 0))
    for sequence in request.iter_sequences():
        simulation.outputs[sequence.seq_id] = []
        simulation.scheduler.add_sequence(sequence)
    simulation.drain()
    assert [simulation.cached[id] for id in request.seeds] == [20] * 3
    assert simulation.scheduler.total_prefill_tokens < 21 + 3 * 20


def test_choices_share_their_prompt_and_are_sent_to_the_ranks_a_few_at_a_time(dry_engine):
    engine = dry_engine("v4.1", tokens=2_000_000)
    prompt = engine.text(100_000)
    engine.ask(prompt)
    request = NewRequest(prompt, EngineSamplingParams(max_tokens=1), dict.fromkeys(range(100, 228), 0))
    tracemalloc.start()
    for sequence in request.iter_sequences():
        engine.scheduler.add_sequence(sequence)
    held, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert held < 2 << 20
    assert 1 < len(engine.scheduler.schedule().admitted_seqs) < 32
