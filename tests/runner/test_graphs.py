"""Without a GPU, graphs are emulated: that checks their padding and what they freeze, but not their capture."""

import json
import random
from bisect import bisect_left
from itertools import pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rorqual.config import EngineConfig
from rorqual.models.loader import read_architecture
from rorqual.runner.resolved_config import resolve_config
from rorqual.scheduler.output import ScheduledChunk
from tests.support.checkpoints import LLAMA, speculative_options
from tests.support.driving import DEVICE, EngineDriver, generate, random_prompt, start_engine, start_engine_with_graphs
from tests.support.golden import DATA


def assert_covered(sequences, tokens, drafts, extra=None, cap=None):
    options = {"cudagraph_capture_sizes": extra, "max_cudagraph_capture_size": cap}
    options |= speculative_options("ngram", drafts) if drafts else {}
    config = EngineConfig(max_num_seqs=sequences, max_num_batched_tokens=tokens, **options)
    settled = resolve_config(config, read_architecture(LLAMA), "bfloat16", torch.device("cuda"))
    (decode, mixed), width = settled.capture_sizes, 1 + drafts
    assert decode[-1] == settled.max_num_seqs == min(sequences, tokens // width)
    assert mixed[-1] >= min(settled.max_num_batched_tokens, 2048)
    assert {-(-size // width) for size in extra or () if size <= decode[-1] * width} <= {*decode}
    for ladder in decode, mixed:
        assert all(below < size for below, size in pairwise((0, *ladder)))
        assert cap or all(ladder[bisect_left(ladder, size)] <= 1.25 * size for size in range(1, ladder[-1] + 1))
    assert not cap or extra or all(size * width <= cap for size in decode[:-1])


@settings(derandomize=True, deadline=None)
@given(
    st.integers(1, 2000),
    st.integers(17, 20_000),
    st.integers(0, 16),
    st.lists(st.integers(1, 3000), max_size=4),
    st.none() | st.integers(1, 3000),
)
def test_every_batch_has_a_rung(sequences, tokens, drafts, extra, cap):
    assert_covered(sequences, tokens, drafts, extra, cap)


def test_every_configuration_on_record_for_vllm_is_covered():
    """Also the source of the documented count of those that vLLM does not cover."""
    data = json.loads((DATA / "capture-sizes.json").read_text())
    rows = data["defaults"] + data["explicit"]
    for row in rows:
        given = row.get("settings", {})
        limits = row["max_num_seqs"], row["max_num_batched_tokens"], row["num_draft_tokens"]
        assert_covered(*limits, given.get("cudagraph_capture_sizes"), given.get("max_cudagraph_capture_size"))
    accepted = [row["expected"]["decode_dispatch"] for row in rows if row["expected"] != "error"]
    missed = [runs for runs in accepted if any(mode != "FULL" for *_, mode in runs)]
    eager = [runs for runs in missed if any(mode == "NONE" for *_, mode in runs)]
    assert (len(rows), len(accepted), len(missed), len(eager)) == (183, 179, 30, 22)


def spoil_padding(core):
    """Padding feeds token 0, which no prompt holds. Its embedding becomes NaN, and nothing may sample it."""
    core.runner.step.model.embedding[0] = torch.nan
    core.runner.step.kv_cache.pages.fill_(255)
    return core


def rise_and_fall(core, most):
    """Decodes at every batch size from 1 to `most` and back down. One request more has to wait for a row."""
    driver, runs = EngineDriver(spoil_padding(core)), []
    for seed in range(most + 1):
        runs.append(driver.add(random_prompt(3 + 11 * seed, seed), 3 * most + 4, logit_bias={0: -100.0}))
        for _ in range(3):
            driver.step()
    driver.finish()
    return runs


def assert_same(runs, expected):
    for run, eager in zip(runs, expected, strict=True):
        assert run.tokens == eager.tokens
        torch.testing.assert_close(run.logprobs, eager.logprobs, atol=1e-3, rtol=0)


@pytest.mark.parametrize("cap", [None, 2] if DEVICE == "cuda" else [2])
def test_graphs_match_eager_steps(family, cap):
    """Failure kind 9."""
    most = 13 if DEVICE == "cuda" else 5
    core = start_engine_with_graphs(family, max_num_seqs=most, max_cudagraph_capture_size=cap)
    sizes, replay = set(), core.runner.graphs.replay
    core.runner.graphs.replay = lambda chunks, fetch: sizes.add(len(chunks)) or replay(chunks, fetch)
    assert_same(
        rise_and_fall(core, most), rise_and_fall(start_engine(family, max_num_seqs=most, enforce_eager=True), most)
    )
    assert sizes == set(range(1, most + 1)) and set(core.runner.num_steps_by_mode) == {"full", "piecewise"}


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama-ngram", speculative_options("ngram", 2)),
        ("v4-mtp", speculative_options("mtp", 2)),
        ("v4-dspark", {}),
        ("v41-dspark", speculative_options("dspark", 3)),
        ("v41-dspark", {"swa_bounded_replay": True}),
    ],
)
def test_graphs_of_every_kind_replay_in_any_order(monkeypatch, drafted, name, options):
    """A tool loop's traffic: hits with short tails, a prompt too long for a graph, and requests that come and go.

    The graphs share a pool, and eager steps allocate between their replays.
    """

    def serve(core):
        driver, rng, runs, history = EngineDriver(spoil_padding(core)), random.Random(0), [], random_prompt(70)
        for turn in range(40 if DEVICE == "cuda" else 9):
            prompt = history + random_prompt(600 if turn == 4 else rng.choice([1, 2, 9, 65, 140]), turn)
            sampling = {"score_prompt": turn == 2, "logit_bias": {0: -100.0}}
            runs.append(driver.add(prompt if turn % 3 else prompt[-5:], rng.choice([1, 2, 7]), **sampling))
            for _ in range(rng.choice([0, 1, 4]) + 8 * (turn == 4)):
                driver.step()
        driver.finish()
        return runs

    monkeypatch.setattr("rorqual.runner.capture_sizes.MAX_MIXED_TOKENS", 512)  # so that short prompts reach eager steps
    options = options | {"max_num_batched_tokens": 640, "max_num_seqs": 5, "async_scheduling": True}
    core = start_engine_with_graphs(drafted[name][0], **options)
    assert_same(serve(core), serve(start_engine(drafted[name][0], enforce_eager=True, **options)))
    assert set(core.runner.num_steps_by_mode) == {"full", "piecewise", "eager"}


@pytest.mark.parametrize("model", ["llama", "deepseek", "quantized", "quantized_v41"])
def test_padding_spoils_no_row_and_writes_no_page(request, model):
    """Failure kind 9 again, on any device: the same steps, with NaN and with zeros in the padding."""

    def serve(embedding):
        core = spoil_padding(start_engine(request.getfixturevalue(model), enforce_eager=True))
        runner, eager = core.runner, core.runner._run_eagerly
        runner.step.model.embedding[0] = embedding
        padding = [ScheduledChunk(runner.step.seq_states.padding_idx, 1, [0])] * 3

        def padded(chunks):
            outputs = eager(chunks + padding)
            return outputs._replace(token_ids=outputs.token_ids[: -len(padding)])

        runner._run_eagerly = padded
        runs = generate(core, [random_prompt(5), random_prompt(126, 1)], 6, logit_bias={0: -100.0})
        pages = runner.step.kv_cache.pages.clone()
        with torch.inference_mode():
            eager(padding)
        assert torch.equal(runner.step.kv_cache.pages, pages)
        return torch.stack([run.logprobs for run in runs]), pages

    (logprobs, pages), (expected, expected_pages) = serve(torch.nan), serve(0.0)
    assert logprobs.isfinite().all() and torch.equal(logprobs, expected) and torch.equal(pages, expected_pages)
