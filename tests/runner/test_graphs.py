import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rorqual.runner.ladder import graph_ladder
from rorqual.scheduler.plan import Chunk
from tests.support.driving import Driver, generate, random_prompt, start


@settings(derandomize=True)
@given(st.integers(1, 2000), st.lists(st.integers(1, 3000), max_size=4), st.none() | st.integers(1, 3000))
def test_every_batch_has_a_rung(sequences, extra, cap):
    ladder = graph_ladder(sequences, extra, cap)
    assert ladder[-1] == sequences and list(ladder) == sorted(set(ladder))
    if cap is None:
        assert all(size <= 1.25 * (below + 1) for below, size in zip((0, *ladder), ladder, strict=False))


def spoil_padding(core):
    """Padding feeds token 0, which no prompt holds. Its embedding becomes NaN, and nothing may sample it."""
    core.runner.step.model.embedding[0] = torch.nan
    core.runner.step.arena.pages.fill_(255)
    return core


def rise_and_fall(core, most):
    """Decodes at every batch size from 1 to `most` and back down. One request more has to wait for a row."""
    driver, runs = Driver(spoil_padding(core)), []
    for seed in range(most + 1):
        runs.append(driver.add(random_prompt(3 + 11 * seed, seed), 3 * most + 4, logit_bias={0: -100.0}))
        for _ in range(3):
            driver.step()
    driver.finish()
    return runs


@pytest.mark.gpu
@pytest.mark.parametrize("cap", [None, 2])
def test_graphs_match_eager_steps(family, cap):
    """Failure kind 9."""
    core = start(family, max_num_seqs=13, max_cudagraph_capture_size=cap)
    sizes, replay = set(), core.runner.graphs.replay
    core.runner.graphs.replay = lambda chunks, fetch: sizes.add(len(chunks)) or replay(chunks, fetch)
    runs, expected = rise_and_fall(core, 13), rise_and_fall(start(family, max_num_seqs=13, enforce_eager=True), 13)
    assert sizes == set(range(1, 14))
    for run, eager in zip(runs, expected, strict=True):
        assert run.tokens == eager.tokens
        torch.testing.assert_close(run.logprobs, eager.logprobs, atol=1e-3, rtol=0)


@pytest.mark.parametrize("model", ["llama", "deepseek", "quantized", "quantized_v41"])
def test_padding_spoils_no_row_and_writes_no_page(request, model):
    """Failure kind 9 again, on any device: the same steps, with NaN and with zeros in the padding."""

    def serve(embedding):
        core = spoil_padding(start(request.getfixturevalue(model), enforce_eager=True))
        runner, eager = core.runner, core.runner._run_eagerly
        runner.step.model.embedding[0] = embedding
        padding = [Chunk(runner.step.rows.spare, 1, [0])] * 3

        def padded(chunks):
            outputs = eager(chunks + padding)
            return outputs._replace(tokens=outputs.tokens[: -len(padding)])

        runner._run_eagerly = padded
        runs = generate(core, [random_prompt(5), random_prompt(126, 1)], 6, logit_bias={0: -100.0})
        pages = runner.step.arena.pages.clone()
        with torch.inference_mode():
            eager(padding)
        assert torch.equal(runner.step.arena.pages, pages)
        return torch.stack([run.logprobs for run in runs]), pages

    (logprobs, pages), (expected, expected_pages) = serve(torch.nan), serve(0.0)
    assert logprobs.isfinite().all() and torch.equal(logprobs, expected) and torch.equal(pages, expected_pages)
