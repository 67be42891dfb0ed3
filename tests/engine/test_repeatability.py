"""Tests that a greedy request gives the same output every time, even when the indexer's scores are tied.

A request that runs alone must repeat bit for bit, and so must a batched one on a GPU. On a CPU, BLAS orders its sums by
the size of the batch, so there a batched request must repeat its tokens, but its logprobs only have to be close.
"""

import random

import pytest
import torch
from safetensors.torch import load_file, save_file

from rorqual.ops.common import dispatch
from tests.support.checkpoints import DEEPSEEK, write_deepseek
from tests.support.driving import DEVICE, EngineDriver, random_prompt, start_engine

INDEX_TOPK = DEEPSEEK["index_topk"]


@pytest.fixture(scope="module")
def model_with_tied_scores(tmp_path_factory):
    """A checkpoint whose indexer gives every compressed entry a score of zero."""
    folder = write_deepseek(tmp_path_factory.mktemp("tied"))
    tensors = load_file(folder / "model.safetensors")
    [name] = [name for name in tensors if "weights_proj" in name]
    tensors[name] = torch.zeros_like(tensors[name])
    save_file(tensors, folder / "model.safetensors")
    return folder


def record_topk_selections(monkeypatch):
    """Returns a set that receives the sorted top-k indices of each token that has more than `INDEX_TOPK` entries."""
    selections = set()
    select_implementation = dispatch.select_implementation

    def select_with_recording(reference, first_argument):
        implementation = select_implementation(reference, first_argument)

        def recording_topk(scores, num_entries, topk_indices, *args):
            implementation(scores, num_entries, topk_indices, *args)
            sorted_indices = topk_indices[num_entries > INDEX_TOPK].sort().values
            selections.update(tuple(row) for row in sorted_indices.tolist())

        return recording_topk if reference.__name__ == "topk" else implementation

    monkeypatch.setattr(dispatch, "select_implementation", select_with_recording)
    return selections


@pytest.mark.parametrize(
    "prompt_len", [4 * INDEX_TOPK - 9, 8 * INDEX_TOPK + 3], ids=["fewer entries than top-k", "tied scores"]
)
def test_a_greedy_request_repeats_alone_or_batched_and_cold_or_cached(monkeypatch, model_with_tied_scores, prompt_len):
    core = start_engine(model_with_tied_scores, enforce_eager=True, async_scheduling=True)
    selections = record_topk_selections(monkeypatch)
    prompt = random_prompt(prompt_len)
    rng = random.Random(0)

    # The first cold generation and the first cached one. Both run alone.
    first_by_is_cached = {}
    for is_cached, is_batched in [(False, False), (True, False), (False, True), (True, True)] * 5:
        if not is_cached:
            assert core.reset_prefix_cache()
        driver = EngineDriver(core)
        if is_batched:
            for _ in range(rng.randint(1, 3)):
                other_prompt = random_prompt(rng.randint(1, 60), seed=rng.randint(1, 999))
                driver.add(other_prompt, max_tokens=rng.randint(1, 4), temperature=1.0)
        generation = driver.add(prompt, max_tokens=4)
        driver.finish()
        first_by_is_cached.setdefault(is_cached, generation)

        first_cold = first_by_is_cached[False]
        assert (generation.num_cached_tokens > 0) == is_cached
        assert generation.tokens == first_cold.tokens
        torch.testing.assert_close(generation.logprobs, first_cold.logprobs, atol=1e-3, rtol=0)
        if DEVICE == "cuda":
            assert torch.equal(generation.logprobs, first_cold.logprobs)
        elif not is_batched:
            assert torch.equal(generation.logprobs, first_by_is_cached[is_cached].logprobs)

    # Ties always go to the lowest indices.
    assert selections == {tuple(range(INDEX_TOPK))}
