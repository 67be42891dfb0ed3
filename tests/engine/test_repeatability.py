"""Failure kind 22. Bits are promised only for the same traffic, since a batch's size decides the order of its sums."""

import random

import pytest
import torch
from safetensors.torch import load_file, save_file

from rorqual.ops.common import dispatch
from tests.support.checkpoints import DEEPSEEK, write_deepseek
from tests.support.driving import EngineDriver, random_prompt, start_engine

PICKS = DEEPSEEK["index_topk"]


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    """Its indexer gives every entry the score zero."""
    folder = write_deepseek(tmp_path_factory.mktemp("tied"))
    tensors = load_file(folder / "model.safetensors")
    [name] = [name for name in tensors if "weights_proj" in name]
    save_file(tensors | {name: torch.zeros_like(tensors[name])}, folder / "model.safetensors")
    return folder


@pytest.mark.parametrize("length", [4 * PICKS - 9, 8 * PICKS + 3], ids=["fewer entries than picks", "tied scores"])
def test_a_greedy_request_repeats_alone_among_others_cold_and_cached(monkeypatch, tied, length):
    core, prompt, rng = (
        start_engine(tied, enforce_eager=True, async_scheduling=True),
        random_prompt(length),
        random.Random(0),
    )
    picked, implementation = set(), dispatch.select_implementation

    def recording(twin, first):
        def top_entries(scores, counts, picks):
            implementation(twin, first)(scores, counts, picks)
            picked.update(map(tuple, picks[counts > PICKS].sort().values.tolist()))

        return top_entries if twin.__name__ == "topk" else implementation(twin, first)

    monkeypatch.setattr(dispatch, "select_implementation", recording)
    firsts = {}
    for cached, crowded in [(False, False), (True, False), (False, True), (True, True)] * 5:
        assert cached or core.reset_prefix_cache()
        driver = EngineDriver(core)
        for _ in range(crowded * rng.randint(1, 3)):
            driver.add(random_prompt(rng.randint(1, 60), rng.randint(1, 999)), rng.randint(1, 4), temperature=1.0)
        run = driver.add(prompt, 4)
        driver.finish()
        first, alike = firsts.setdefault(False, run), firsts.setdefault(cached, run)
        assert bool(run.num_cached_tokens) == cached and run.tokens == first.tokens
        torch.testing.assert_close(run.logprobs, first.logprobs, atol=1e-3, rtol=0)
        assert crowded or torch.equal(run.logprobs, alike.logprobs)
    assert picked == {tuple(range(PICKS))}
