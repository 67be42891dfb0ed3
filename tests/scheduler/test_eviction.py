"""Tests which prefixes stay cached, with the cache layouts of the released models. Only the scheduler runs."""

import random

import pytest

from benchmarks.dry_engine import REPLY_TOKEN_ID, DryEngine
from benchmarks.scheduler import (
    DOCUMENT_LEN,
    FULL_HIT_FRACTION,
    H200_CACHE_BYTES,
    LARGE_CACHE_BYTES,
    count_tiny_requests_survived,
    measure_reusable_fraction,
    run_agent_round,
)
from rorqual.scheduler.kv_cache_manager import SNAPSHOT_INTERVAL

both_models = pytest.mark.parametrize("model", ["v4", pytest.param("v4.1", marks=pytest.mark.slow)])
both_folders = pytest.mark.parametrize("folder", ["v4-flash", "v4.1-flash"])


def send_requests(engine, num_requests, prefix=(), length=40, reply_len=2):
    """Runs requests one after another. Each has `prefix`, followed by `length` tokens that no other prompt has."""
    for _ in range(num_requests):
        engine.run_request([*prefix, *engine.unique_tokens(length)], reply_len)


def make_distinct_texts(lengths):
    """Returns texts with no common prefix. Their token ids are negative, unlike those of `unique_tokens`."""
    return [[-1 - index] * length for index, length in enumerate(lengths)]


def count_pages(layout, lengths, num_snapshots):
    """Returns the number of pages that hold texts of these lengths, each with `num_snapshots` snapshots."""
    return sum(layout.num_pages_for(length) + (num_snapshots - 1) * layout.num_ring_pages for length in lengths)


@pytest.mark.slow
@both_folders
def test_a_long_prefix_survives_ten_thousand_tiny_requests(released, folder):
    engine = DryEngine(released / folder, H200_CACHE_BYTES)
    assert count_tiny_requests_survived(engine, 10_000) == 10_000


@pytest.mark.slow
@both_folders
def test_long_documents_reuse_most_of_the_capacity(released, folder):
    engine = DryEngine(released / folder, LARGE_CACHE_BYTES)
    assert measure_reusable_fraction(engine) > 0.85


@both_models
@pytest.mark.parametrize("system_prompt_len", [0, 3000])
def test_small_requests_evict_neither_a_document_nor_their_system_prompt(dry_engine, model, system_prompt_len):
    engine = dry_engine(model, num_tokens=200_000)
    document = engine.unique_tokens(30_000)
    system_prompt = engine.unique_tokens(system_prompt_len)
    engine.run_request(document, max_tokens=200)
    send_requests(engine, 300, prefix=system_prompt)

    assert engine.is_cached(document + [REPLY_TOKEN_ID] * 199)
    assert engine.run_request(document[:20_000] + engine.unique_tokens(9)) > 20_000 - SNAPSHOT_INTERVAL
    expected_hit_len = system_prompt_len // engine.prefix_match_unit * engine.prefix_match_unit
    assert engine.run_request(system_prompt + engine.unique_tokens(40)) == expected_hit_len


@both_models
@pytest.mark.parametrize("length", [40, 250])
def test_a_burst_of_small_requests_whose_rings_would_fill_the_cache_spares_a_document(dry_engine, model, length):
    engine = dry_engine(model, num_tokens=150_000)
    document = engine.unique_tokens(30_000)
    engine.run_request(document)
    for _ in range(100):
        engine.add(engine.unique_tokens(length), max_tokens=10)
    engine.step()
    assert engine.scheduler.make_stats().used_pages > engine.num_pages / 2

    engine.drain()
    assert engine.is_cached(document)


def test_a_small_request_does_not_wait_for_long_replies_to_spare_a_document(dry_engine):
    engine = dry_engine("v4", num_tokens=150_000)
    engine.run_request(engine.unique_tokens(30_000))
    for _ in range(12):
        engine.add(engine.unique_tokens(40), max_tokens=5000)
    engine.step()

    engine.add(engine.unique_tokens(40), max_tokens=10)
    engine.step()
    assert not engine.scheduler.waiting


@both_models
def test_a_cache_with_room_for_one_small_request_keeps_its_document(dry_engine, layouts, model):
    engine = dry_engine(model, num_pages=count_pages(layouts[model], [30_000, 100], num_snapshots=1))
    document = engine.unique_tokens(30_000)
    engine.run_request(document)
    send_requests(engine, 50)
    assert engine.is_cached(document)


@both_models
@pytest.mark.parametrize("length", [pytest.param(40, marks=pytest.mark.slow), 500, 20_000])
def test_an_abandoned_prefix_is_eventually_evicted(dry_engine, model, length):
    engine = dry_engine(model, num_tokens=50_000)
    document = engine.unique_tokens(20_000)
    for _ in range(3):
        engine.run_request(document)
    send_requests(engine, 5 * engine.capacity_tokens // length, length=length, reply_len=1)
    assert not engine.is_cached(document)


@pytest.mark.parametrize("model", ["v4", "v4.1-replay"])
def test_requests_that_start_like_an_abandoned_prefix_do_not_keep_it_cached(dry_engine, model):
    engine = dry_engine(model, num_tokens=80_000)
    system_prompt = engine.unique_tokens(2000)
    document = system_prompt + engine.unique_tokens(20_000)
    engine.run_request(document)
    send_requests(engine, 40, prefix=system_prompt, length=5000)
    assert not engine.is_cached(document)


@both_models
@pytest.mark.parametrize("seed", range(3))
def test_a_cache_with_room_for_each_document_and_one_snapshot_keeps_them_all(dry_engine, layouts, model, seed):
    rng = random.Random(seed)
    lengths = [1000, 3000, 2 * SNAPSHOT_INTERVAL + 32]
    lengths += [rng.randint(5000, 60_000) for _ in range(5)]
    documents = make_distinct_texts(rng.sample(lengths, len(lengths)))
    layout = layouts[model]
    num_running_pages = layout.num_pages_for(1) + 1
    engine = dry_engine(model, num_pages=count_pages(layout, lengths, num_snapshots=1) + num_running_pages)

    for document in documents:
        engine.run_request(document, max_tokens=40)
    for document in documents * 2:
        assert len(document) - engine.run_request(document, max_tokens=40) <= engine.prefix_match_unit


@both_models
def test_documents_keep_their_snapshots_while_their_replies_run(dry_engine, layouts, model):
    layout = layouts[model]
    document_len = 40_020
    num_running_pages = 7 * layout.num_ring_pages  # Seven sequences run at once, and each has its own rings.
    engine = dry_engine(model, num_pages=count_pages(layout, [document_len] * 9, num_snapshots=1) + num_running_pages)

    documents = make_distinct_texts([document_len] * 12)
    for document in documents:
        engine.add(document, max_tokens=25)
    engine.drain()
    assert sum(engine.is_cached(document) for document in documents) >= 9


@both_models
def test_a_long_reply_to_a_short_question_does_not_supersede_its_document(dry_engine, model):
    engine = dry_engine(model, num_tokens=150_000)
    send_requests(engine, 4, length=30_000)
    document = engine.unique_tokens(20_000)
    engine.run_request(document)
    engine.run_request(document + engine.unique_tokens(100), max_tokens=300)
    send_requests(engine, 2, length=30_000)
    assert engine.is_cached(document + engine.unique_tokens(1))


@both_models
def test_recomputed_pages_are_not_kept_twice(dry_engine, model):
    engine = dry_engine(model, num_tokens=200_000)
    # The document ends before the first snapshot, so the second request recomputes all of it.
    document = engine.unique_tokens(SNAPSHOT_INTERVAL - 100)
    engine.run_request(document + engine.unique_tokens(100))
    assert engine.run_request(document + engine.unique_tokens(100)) == 0

    entries = set(engine.scheduler.kv_cache_manager.pool.entry_by_page.values())
    num_cached_pages = sum(len(entry.token_pages) for entry in entries)
    assert num_cached_pages <= SNAPSHOT_INTERVAL // engine.layout.block_size + 2


@both_models
@pytest.mark.parametrize(
    ("reply_len", "tokens_per_turn", "keeps_reply"),
    [(30, 2500, True), (600, 700, True), (300, 2500, False), (20, 150, True), (150, 60, False)],
)
def test_conversations_hit_while_their_tokens_and_two_snapshots_each_fit(
    dry_engine, layouts, model, reply_len, tokens_per_turn, keeps_reply
):
    num_rounds = 6
    first_lengths = [12_000, 16_000, 20_000, 24_000]
    final_lengths = [length + num_rounds * tokens_per_turn + reply_len for length in first_lengths]
    engine = dry_engine(model, num_pages=count_pages(layouts[model], final_lengths, num_snapshots=2))

    conversations = make_distinct_texts(first_lengths)
    run_agent_round(engine, conversations, reply_len, tokens_per_turn, keeps_reply)
    for _ in range(num_rounds):
        hit_fractions = run_agent_round(engine, conversations, reply_len, tokens_per_turn, keeps_reply)
        assert min(hit_fractions) >= FULL_HIT_FRACTION


@both_models
def test_conversations_that_are_admitted_in_one_step_replace_their_snapshots(dry_engine, layouts, model):
    tokens_per_turn = 256
    engine = dry_engine(model, num_pages=count_pages(layouts[model], [4096] * 4, num_snapshots=2))
    conversations = make_distinct_texts([2048] * 4)
    for turn in range(4):
        seq_ids = [engine.add(conversation, max_tokens=60) for conversation in conversations]
        engine.drain()
        if turn > 0:
            assert {engine.num_cached_tokens[seq_id] for seq_id in seq_ids} == {len(conversations[0]) - tokens_per_turn}
        for conversation in conversations:
            conversation += engine.unique_tokens(tokens_per_turn)


@pytest.mark.parametrize("model", ["v4", pytest.param("v4.1", marks=pytest.mark.slow), "v4.1-replay"])
@pytest.mark.parametrize(
    ("num_fitting", "min_num_cached"),
    [(11, 9), pytest.param(9, 7, marks=pytest.mark.slow), pytest.param(6, 4, marks=pytest.mark.slow)],
)
def test_most_conversations_stay_cached_when_not_all_fit(dry_engine, layouts, model, num_fitting, min_num_cached):
    """With least-recently-used eviction, conversations that take turns would never hit."""
    layout = layouts[model]
    num_pages = count_pages(layout, [17_000] * num_fitting, num_snapshots=1) + layout.num_ring_pages
    engine = dry_engine(model, num_pages=num_pages)
    conversations = make_distinct_texts([16_000] * 12)
    for round_idx in range(4):
        hit_fractions = run_agent_round(engine, conversations, reply_len=2, tokens_per_turn=200)
        if round_idx >= 2:  # It takes two rounds to fill the cache and to detect the thrashing.
            assert sum(fraction >= FULL_HIT_FRACTION for fraction in hit_fractions) >= min_num_cached


def test_a_miss_does_not_evict_the_prefixes_of_the_requests_that_wait_behind_it(dry_engine, layouts):
    engine = dry_engine("v4", num_pages=count_pages(layouts["v4"], [19_000] * 10, num_snapshots=1))
    conversations = make_distinct_texts([16_000] * 12)
    for round_idx in range(4):
        seq_ids = [engine.add(conversation, max_tokens=2) for conversation in conversations]
        engine.drain()
        if round_idx > 0:
            assert sum(engine.num_cached_tokens[seq_id] >= 15_000 for seq_id in seq_ids) >= 8
        for conversation in conversations:
            conversation += [REPLY_TOKEN_ID] * 2 + engine.unique_tokens(600)


@both_models
def test_new_conversations_replace_abandoned_ones(dry_engine, model):
    engine = dry_engine(model, num_tokens=200_000)
    for _ in range(2):
        conversations = [engine.unique_tokens(25_000) for _ in range(4)]
        for round_idx in range(4):
            hit_fractions = run_agent_round(engine, conversations, reply_len=2, tokens_per_turn=400)
            if round_idx > 0:
                assert min(hit_fractions) >= FULL_HIT_FRACTION


@both_models
def test_a_prefix_that_returns_after_its_eviction_is_cached_as_new(dry_engine, model):
    engine = dry_engine(model, num_tokens=150_000)
    document = engine.unique_tokens(20_000)
    engine.run_request(document)
    send_requests(engine, 8, length=20_000)
    assert engine.run_request(document) == 0

    send_requests(engine, 2, length=20_000)
    assert engine.is_cached(document)


@both_models
def test_a_short_question_does_not_supersede_its_document_in_a_full_cache(dry_engine, model):
    engine = dry_engine(model, num_tokens=250_000)
    send_requests(engine, 8, length=30_000)
    document = engine.unique_tokens(DOCUMENT_LEN // 2)
    engine.run_request(document)
    for _ in range(3):
        assert len(document) - engine.run_request(document + engine.unique_tokens(200)) <= engine.prefix_match_unit
        send_requests(engine, 1, length=30_000)


@both_models
def test_a_system_prompt_outlasts_the_turns_of_its_conversations_in_a_full_cache(dry_engine, model):
    engine = dry_engine(model, num_tokens=250_000)
    system_prompt = engine.unique_tokens(12_000)
    conversations = [system_prompt + engine.unique_tokens(3000) for _ in range(2)]
    for _ in range(10):
        run_agent_round(engine, conversations, reply_len=2)
        send_requests(engine, 1, length=30_000)
    assert engine.run_request(system_prompt + engine.unique_tokens(3000)) == len(system_prompt)
