from dataclasses import replace

import numpy as np
import pytest
import torch

from rorqual.batch.host_metadata import HostMetadata
from rorqual.errors import ConfigError
from rorqual.models.deepseek_v4 import model as v4
from rorqual.models.deepseek_v41 import model as v41
from rorqual.ops.indexer import selection as indexer
from rorqual.parallel.rank import assign_cp_ranks
from tests.support.driving import DEVICE, EngineDriver, generate, poison_cache, random_prompt, start_engine

CPU = torch.device("cpu")
# Requests A, B and C have prefixes of 0, 16 and 8 tokens. A key stands for 4.
SIZES, ENDS = np.array([10, 2, 7]), np.array([10, 18, 15])
POSITIONS = np.concatenate([np.arange(end - size, end) for size, end in zip(SIZES, ENDS, strict=True)])


def ranges(spans, positions):
    [run] = spans.plan_gather_groups(4, 0, 100, CPU)
    return run.num_keys, run.key_starts.tolist(), (run.key_starts.numpy() + (positions + 1) // 4).tolist()


def test_the_worked_example():
    spans = HostMetadata(np.arange(3), ENDS, SIZES, np.zeros(3), 0, assign_cp_ranks(SIZES, 4, "interleave"))
    starts, ends = [0] * 10 + [2] * 2 + [6] * 7, [0, 0, 0, 1, 1, 1, 1, 2, 2, 2, 6, 6, 8, 8, 8, 9, 9, 9, 9]
    assert ranges(spans, POSITIONS) == (9, starts, ends)
    by_rank = [(5, [0, 0, 0, 2, 2], [0, 1, 2, 4, 5])] * 2
    by_rank += [(9, [0, 0, 2, 6, 6], [0, 1, 6, 8, 9]), (9, [0, 0, 2, 6], [1, 2, 6, 9])]
    for rank, expected in enumerate(by_rank):
        part, (_, _, own, *_) = replace(spans).cp_shard(rank, 4, CPU)
        assert ranges(part, POSITIONS[own[own >= 0]]) == expected and len(own) == 5


def test_runs_hold_what_fits_and_leave_out_decodes_and_short_prompts():
    spans = HostMetadata(np.arange(5), np.array([90, 40, 8, 40, 400]), np.array([1, 3, 8, 2, 5]), np.zeros(5), 1)
    runs = [
        (run.tokens, run.seq_indices.tolist(), run.cu_num_keys.tolist())
        for run in spans.plan_gather_groups(4, 2, 25, CPU)
    ]
    assert runs == [(slice(1, 14), [1, 2, 3], [0, 10, 10, 20]), (slice(14, 19), [4], [0, 100])]


def test_zigzag_deals_each_request_in_mirrored_pieces():
    assert assign_cp_ranks(np.array([10, 1, 4]), 2, "zigzag").tolist() == [0, 0, 0, 1, 1, 1, 1, 1, 0, 0, 1, 0, 1, 1, 0]


@pytest.mark.parametrize("model", ["deepseek", "quantized", "v41", "quantized_v41"])
def test_both_paths_pick_the_same_entries_at_every_slab_size(request, monkeypatch, model):
    """Several prompts, a hit and decodes share steps. Every third token has no weights, so all its scores tie."""
    picked, pick = [], v4.indexer_topk

    def recording(queries, weights, *others):
        picked.append(pick(queries, weights * (others[1].positions[:, None] % 3 > 0), *others))
        return picked[-1]

    for module in v4, v41:
        monkeypatch.setattr(module, "indexer_topk", recording)

    def serve(path, scratch):
        options = {"indexer_prefill": path, "indexer_scratch_bytes": scratch, "max_num_batched_tokens": 150}
        core = poison_cache(
            start_engine(request.getfixturevalue(model), enforce_eager=True, max_model_len=256, **options)
        )
        driver = EngineDriver(core)
        picked.clear()
        for prompt in [5, 6] * 65, random_prompt(3), random_prompt(99, 1):
            driver.add(prompt, 3, logprobs=None)
        driver.step()
        driver.add([5, 6] * 40 + random_prompt(37, 2), logprobs=None)
        driver.finish()
        assert set(core.stats().indexed) == {path}
        return torch.cat(picked)

    expected = serve("paged", "1M")
    for scratch in (1024, 7000, 70_000, "1M") if DEVICE == "cuda" else (1024, 7000):
        assert torch.equal(serve("gathered", scratch), expected)
    monkeypatch.setattr(indexer, "_MIN_GATHER_CAPACITY", 1)  # a run for each prompt
    assert torch.equal(serve("gathered", 70_000), expected)
    assert torch.equal(serve("paged", 3000), expected)


def test_auto_goes_by_rows_times_keys(deepseek):
    core = start_engine(deepseek, enforce_eager=True, indexer_gather_work=100 * 25)
    for length, paths in (99, {"paged": 1}), (100, {"paged": 1, "gathered": 1}):
        generate(core, [random_prompt(length, length)], 2)
        assert core.stats().indexed == paths


def test_a_budget_below_one_row_is_refused(deepseek):
    with pytest.raises(ConfigError, match="indexer_scratch_bytes=1000 is too small"):
        start_engine(deepseek, indexer_scratch_bytes=1000)
