"""Which prefixes stay cached, with the released models' cache layouts. Only the scheduler runs."""

import random

import pytest

from benchmarks.scheduler import (
    DOCUMENT,
    GIB,
    H200_CACHE,
    REPLY_TOKEN,
    DryEngine,
    agent_round,
    reusable_share,
    tiny_requests_survived,
)
from rorqual.scheduler.kv_cache_manager import SNAPSHOT_INTERVAL

both_models = pytest.mark.parametrize("model", ["v4", pytest.param("v4.1", marks=pytest.mark.slow)])
full_size = pytest.mark.parametrize("name", ["v4-flash", "v4.1-flash"])


def flood(engine, count, prefix=(), length=40, reply=2):
    for _ in range(count):
        engine.ask([*prefix, *engine.text(length)], reply)


def pages_for(engine, texts, snapshots):
    """Returns the pages that hold these texts, each with so many snapshots."""
    layout = engine.layout
    return sum(layout.num_pages_for(len(text)) + (snapshots - 1) * layout.num_ring_pages for text in texts)


@pytest.mark.slow
@full_size
def test_a_long_prefix_survives_ten_thousand_tiny_requests(released, name):
    assert tiny_requests_survived(DryEngine(released / name, H200_CACHE), 10_000) == 10_000


@pytest.mark.slow
@full_size
def test_long_documents_reuse_most_of_the_capacity(released, name):
    assert reusable_share(DryEngine(released / name, 8 * GIB)) > 0.85


@both_models
@pytest.mark.parametrize("shared", [0, 3000])
def test_small_requests_evict_neither_a_document_nor_the_prompt_that_they_share(dry_engine, model, shared):
    engine = dry_engine(model, tokens=200_000)
    document, system_prompt = engine.text(30_000), engine.text(shared)
    engine.ask(document, 200)
    flood(engine, 300, system_prompt)
    assert engine.holds(document + [REPLY_TOKEN] * 199)
    assert engine.ask(document[:20_000] + engine.text(9)) > 20_000 - SNAPSHOT_INTERVAL
    assert engine.ask(system_prompt + engine.text(40)) == shared // engine.unit * engine.unit


@both_models
@pytest.mark.parametrize("length", [40, 250])
def test_a_burst_of_small_requests_whose_rings_would_fill_the_cache_spares_a_document(dry_engine, model, length):
    engine = dry_engine(model, tokens=150_000)
    document = engine.text(30_000)
    engine.ask(document)
    for _ in range(100):
        engine.add(engine.text(length), 10)
    engine.step()
    assert engine.scheduler.make_stats().used_pages > engine.pages / 2
    engine.drain()
    assert engine.holds(document)


def test_a_small_request_does_not_wait_for_long_replies_to_spare_a_document(dry_engine):
    engine = dry_engine("v4", tokens=150_000)
    engine.ask(engine.text(30_000))
    for _ in range(12):
        engine.add(engine.text(40), 5000)
    engine.step()
    engine.add(engine.text(40), 10)
    engine.step()
    assert not engine.scheduler.waiting


@both_models
def test_a_cache_with_room_for_one_small_request_keeps_its_document(dry_engine, model):
    engine = dry_engine(model)
    document = [-1] * 30_000
    engine = dry_engine(model, pages=pages_for(engine, [document, [0] * 100], snapshots=1))
    engine.ask(document)
    flood(engine, 50)
    assert engine.holds(document)


@both_models
@pytest.mark.parametrize("length", [pytest.param(40, marks=pytest.mark.slow), 500, 20_000])
def test_an_abandoned_prefix_leaves_in_the_end(dry_engine, model, length):
    engine = dry_engine(model, tokens=50_000)
    document = engine.text(20_000)
    for _ in range(3):
        engine.ask(document)
    flood(engine, 5 * engine.capacity // length, length=length, reply=1)
    assert not engine.holds(document)


@pytest.mark.parametrize("model", ["v4", "v4.1-replay"])
def test_requests_that_start_like_an_abandoned_prefix_do_not_keep_it(dry_engine, model):
    engine = dry_engine(model, tokens=80_000)
    system_prompt = engine.text(2000)
    document = system_prompt + engine.text(20_000)
    engine.ask(document)
    flood(engine, 40, system_prompt, length=5000)
    assert not engine.holds(document)


@both_models
@pytest.mark.parametrize("seed", range(3))
def test_a_cache_with_room_for_each_document_and_one_snapshot_keeps_them_all(dry_engine, model, seed):
    engine, rng = dry_engine(model), random.Random(seed)
    lengths = [1000, 3000, 2 * SNAPSHOT_INTERVAL + 32, *(rng.randint(5000, 60_000) for _ in range(5))]
    documents = [[-1 - index] * length for index, length in enumerate(rng.sample(lengths, len(lengths)))]
    running = engine.layout.num_pages_for(1) + 1
    engine = dry_engine(model, pages=pages_for(engine, documents, snapshots=1) + running)
    for document in documents:
        engine.ask(document, 40)
    for document in documents * 2:
        assert len(document) - engine.ask(document, 40) <= engine.unit


@both_models
def test_documents_keep_their_snapshots_while_their_replies_run(dry_engine, model):
    engine = dry_engine(model)
    documents = [[-1 - index] * 40_020 for index in range(12)]
    running = 7 * engine.layout.num_ring_pages  # The rings of as many as run at once.
    engine = dry_engine(model, pages=pages_for(engine, documents[:9], snapshots=1) + running)
    for document in documents:
        engine.add(document, 25)
    engine.drain()
    assert sum(map(engine.holds, documents)) >= 9


@both_models
def test_a_long_reply_to_a_short_question_does_not_supersede_its_document(dry_engine, model):
    engine = dry_engine(model, tokens=150_000)
    flood(engine, 4, length=30_000)
    document = engine.text(20_000)
    engine.ask(document)
    engine.ask(document + engine.text(100), 300)
    flood(engine, 2, length=30_000)
    assert engine.holds(document + engine.text(1))


@both_models
def test_recomputed_pages_are_not_kept_twice(dry_engine, model):
    engine = dry_engine(model, tokens=200_000)
    document = engine.text(SNAPSHOT_INTERVAL - 100)
    engine.ask(document + engine.text(100))
    assert engine.ask(document + engine.text(100)) == 0
    entries = set(engine.scheduler.kv_cache_manager.pool.entry_by_page.values())
    cached_pages = sum(len(entry.token_pages) for entry in entries)
    assert cached_pages <= SNAPSHOT_INTERVAL // engine.layout.block_size + 2


@both_models
@pytest.mark.parametrize(
    ("reply", "growth", "keeps_reply"),
    [(30, 2500, True), (600, 700, True), (300, 2500, False), (20, 150, True), (150, 60, False)],
)
def test_conversations_hit_while_their_tokens_and_two_snapshots_each_fit(dry_engine, model, reply, growth, keeps_reply):
    rounds = 6
    engine = dry_engine(model)
    conversations = [[-1 - index] * (12_000 + 4000 * index) for index in range(4)]
    final = [conversation + [0] * (rounds * growth + reply) for conversation in conversations]
    engine = dry_engine(model, pages=pages_for(engine, final, snapshots=2))
    agent_round(engine, conversations, reply, growth, keeps_reply)
    for _ in range(rounds):
        assert min(agent_round(engine, conversations, reply, growth, keeps_reply)) >= 0.98


@both_models
def test_conversations_that_are_admitted_in_one_step_replace_their_snapshots(dry_engine, model):
    engine = dry_engine(model)
    conversations = [[-1 - index] * 2048 for index in range(4)]
    engine = dry_engine(model, pages=pages_for(engine, [[0] * 4096] * 4, snapshots=2))
    for turn in range(4):
        ids = [engine.add(conversation, 60) for conversation in conversations]
        engine.drain()
        assert turn == 0 or {engine.hits[id] for id in ids} == {len(conversations[0]) - 256}
        for conversation in conversations:
            conversation += engine.text(256)


@pytest.mark.parametrize("model", ["v4", pytest.param("v4.1", marks=pytest.mark.slow), "v4.1-replay"])
@pytest.mark.parametrize(
    ("fitting", "whole"),
    [(11, 9), pytest.param(9, 7, marks=pytest.mark.slow), pytest.param(6, 4, marks=pytest.mark.slow)],
)
def test_most_conversations_stay_whole_when_not_all_fit(dry_engine, model, fitting, whole):
    """Under least-recently-used eviction, conversations that take turns would never hit."""
    engine = dry_engine(model)
    conversations = [[-1 - index] * 16_000 for index in range(12)]
    size = pages_for(engine, [[0] * 17_000], snapshots=1)
    engine = dry_engine(model, pages=fitting * size + engine.layout.num_ring_pages)
    for round in range(4):
        shares = agent_round(engine, conversations, reply=2, growth=200)
        assert round < 2 or sum(share >= 0.98 for share in shares) >= whole


def test_a_miss_does_not_evict_the_prefixes_of_the_requests_that_wait_behind_it(dry_engine):
    engine = dry_engine("v4")
    conversations = [[-1 - index] * 16_000 for index in range(12)]
    engine = dry_engine("v4", pages=10 * pages_for(engine, [[0] * 19_000], snapshots=1))
    for round in range(4):
        ids = [engine.add(conversation, 2) for conversation in conversations]
        engine.drain()
        assert round == 0 or sum(engine.hits[id] >= 15_000 for id in ids) >= 8
        for conversation in conversations:
            conversation += [REPLY_TOKEN] * 2 + engine.text(600)


@both_models
def test_new_conversations_displace_abandoned_ones(dry_engine, model):
    engine = dry_engine(model, tokens=200_000)
    for _ in range(2):
        conversations = [engine.text(25_000) for _ in range(4)]
        for round in range(4):
            shares = agent_round(engine, conversations, reply=2, growth=400)
            assert round < 1 or min(shares) >= 0.98


@both_models
def test_a_prefix_that_returns_after_its_eviction_is_cached_as_new(dry_engine, model):
    engine = dry_engine(model, tokens=150_000)
    document = engine.text(20_000)
    engine.ask(document)
    flood(engine, 8, length=20_000)
    assert engine.ask(document) == 0
    flood(engine, 2, length=20_000)
    assert engine.holds(document)


@both_models
def test_a_short_question_does_not_supersede_its_document_in_a_full_cache(dry_engine, model):
    engine = dry_engine(model, tokens=250_000)
    flood(engine, 8, length=30_000)
    document = engine.text(DOCUMENT // 2)
    engine.ask(document)
    for _ in range(3):
        assert len(document) - engine.ask(document + engine.text(200)) <= engine.unit
        flood(engine, 1, length=30_000)


@both_models
def test_a_system_prompt_outlasts_the_turns_of_its_conversations_in_a_full_cache(dry_engine, model):
    engine = dry_engine(model, tokens=250_000)
    system_prompt = engine.text(12_000)
    conversations = [system_prompt + engine.text(3000) for _ in range(2)]
    for _ in range(10):
        agent_round(engine, conversations, reply=2)
        flood(engine, 1, length=30_000)
    assert engine.ask(system_prompt + engine.text(3000)) == len(system_prompt)
