"""Tests decodes whose Engram rows are gathered after their graph has been launched.

A CPU's emulated graph runs at once, as a GPU's does when its wait times out. Only a repeated pass is right there.
"""

import time
from contextlib import nullcontext
from functools import partial
from itertools import cycle

import pytest
import torch

from rorqual.device.host_signal import HOST_WAIT_TIMEOUT_S
from rorqual.parallel.group import Group
from rorqual.runner import engram_feed, graphs
from rorqual.runner.engram_feed import EngramFeed
from rorqual.scheduler.messages import OutputConstraints
from tests.support.checkpoints import speculative_options
from tests.support.drafts import assert_same_generations, run_requests
from tests.support.driving import (
    DEVICE,
    EngineDriver,
    _emulate_capture,
    generate,
    poison_cache,
    random_prompt,
    start_engine,
)
from tests.support.late_bitmasks import make_bitmasks_late
from tests.support.variants import slow

PROMPTS = [random_prompt(5), random_prompt(70, seed=1)]
OPTIONS = {"async_scheduling": True, "max_num_seqs": 2, "max_num_batched_tokens": 64, "max_cudagraph_capture_size": 1}


@pytest.fixture
def start_with_feed(monkeypatch):
    def start(folder, **options):
        core = start_engine(folder, **OPTIONS | options)
        runner = core.runner
        if DEVICE == "cpu":
            monkeypatch.setattr(graphs, "graph_capture", lambda: nullcontext(_emulate_capture))
            with runner.inference_context():
                runner.capture_graphs()
        assert runner.graphs.engram_feed
        return poison_cache(core)

    return start


def delay_gathers(monkeypatch, core, before_gather):
    tables = core.runner.prefetcher.host_embedding
    original_gather = tables.iter_gather

    def iter_gather(ngrams, out):
        before_gather()
        return original_gather(ngrams, out)

    monkeypatch.setattr(tables, "iter_gather", iter_gather)


@pytest.mark.parametrize(
    "options",
    [slow({}), slow(speculative_options("ngram", 2)), speculative_options("dspark", 3)],
    ids=["plain", "ngram", "dspark"],
)
def test_repeating_every_pass_changes_no_output(monkeypatch, start_with_feed, drafted, options):
    folder, _ = drafted["v41-dspark"]
    monkeypatch.setattr(engram_feed, "_MAX_TIMELY_DELAY_S", 0)
    generations = generate(start_with_feed(folder, **options), PROMPTS, max_tokens=8)
    expected = generate(start_engine(folder, enforce_eager=True, **OPTIONS | options), PROMPTS, max_tokens=8)
    assert_same_generations(generations, expected)


def test_the_neighbor_of_a_late_bitmask_samples_from_the_repeated_pass(monkeypatch, start_with_feed, v41):
    """Such a step samples without its graph, from the hidden states that the forward graph has returned."""
    constraints = OutputConstraints(think_end_id=1, thinking_token_budget=2)
    requests = [(PROMPTS[0], {"max_tokens": 4, "constraints": constraints}), (PROMPTS[0][1:], {"max_tokens": 6})]
    monkeypatch.setattr(engram_feed, "_MAX_TIMELY_DELAY_S", 0)
    core = start_with_feed(v41)
    late_seq_ids = make_bitmasks_late(core, partial(next, cycle([True, False])))
    generations = run_requests(core, requests)

    assert late_seq_ids
    assert_same_generations(generations, run_requests(start_engine(v41, enforce_eager=True, **OPTIONS), requests))


@pytest.mark.gpu
@pytest.mark.parametrize("delay_s", [0.01, 1.1 * HOST_WAIT_TIMEOUT_S])
def test_a_slow_gather_changes_no_bit(monkeypatch, start_with_feed, quantized_v41, delay_s):
    core = start_with_feed(quantized_v41, enable_prefix_caching=False)
    [expected] = generate(core, PROMPTS[:1], max_tokens=4)
    delays_s = iter([0, 0, delay_s, 0])
    delay_gathers(monkeypatch, core, lambda: time.sleep(next(delays_s)))
    [generation] = generate(core, PROMPTS[:1], max_tokens=4)
    assert torch.equal(generation.logprobs, expected.logprobs)


def test_a_failed_gather_releases_the_device_and_gives_no_token(monkeypatch, start_with_feed, v41):
    core = start_with_feed(v41)
    driver = EngineDriver(core)
    generation = driver.add(PROMPTS[0], max_tokens=4)
    driver.step()

    def fail():
        raise OSError("the disk has gone")

    delay_gathers(monkeypatch, core, fail)
    with pytest.raises(OSError, match="the disk has gone"):
        driver.step()
    signal = core.runner.graphs.engram_feed.signal
    assert signal.published.tolist() == [signal.awaited.item()] * len(signal.published)
    assert len(generation.tokens) <= 1
    core.close()


class TwoRanks(Group):
    """Rank 0 of a group whose other rank reports `other_value`."""

    def __init__(self, other_value):
        super().__init__(size=2)
        self.other_value = other_value

    def all_gather(self, x):
        return torch.cat((x, torch.full_like(x, self.other_value)))


@pytest.mark.parametrize("is_other_rank_late", [False, True])
def test_layers_are_published_one_by_one_and_one_late_rank_makes_all_repeat(v41, is_other_rank_late):
    host_embedding = start_engine(v41, device="cpu").runner.prefetcher.host_embedding
    feed = EngramFeed(host_embedding, 1, torch.device("cpu"), TwoRanks(is_other_rank_late))

    def gather():
        assert feed.signal.published.tolist() == [0, 0]
        yield 0
        assert feed.signal.published.tolist() == [1, 0]
        yield 1

    feed.start_step()
    assert feed.publish(gather()) != is_other_rank_late
