"""Tests of the indexer's gathered path: its plan, its agreement with the paged path, and the choice between them."""

from typing import NamedTuple

import numpy as np
import pytest
import torch

from rorqual.batch.host_metadata import HostMetadata
from rorqual.config import EngineConfig
from rorqual.errors import ConfigError
from rorqual.ops.indexer import indexer_topk, selection
from rorqual.parallel.rank import assign_cp_ranks
from rorqual.runner.indexer_plan import IndexerPlan
from tests.support.driving import DEVICE, EngineDriver, generate, poison_cache, random_prompt, start_engine

CPU = torch.device("cpu")
COMPRESS_RATIO = 4

# The example has three prefills, whose sequences already hold 0, 16 and 8 tokens. They have 2, 4 and 3 keys.
QUERY_LENS = np.array([10, 2, 7])
SEQ_LENS = np.array([10, 18, 15])
POSITIONS = np.concatenate([np.arange(0, 10), np.arange(16, 18), np.arange(8, 15)])


class KeyRanges(NamedTuple):
    """The number of gathered keys, and the range of them that each token scores."""

    num_keys: int
    starts: list[int]
    ends: list[int]


def build_metadata(seq_lens, query_lens, num_decodes=0, cp_ranks=None):
    return HostMetadata(
        seq_indices=np.arange(len(seq_lens)),
        seq_lens=seq_lens,
        query_lens=query_lens,
        needed_from=np.zeros_like(seq_lens),
        num_decodes=num_decodes,
        cp_ranks=cp_ranks,
    )


def plan_key_ranges(metadata, positions):
    """Plans a single group that gathers every key, and returns the key ranges of the tokens at `positions`."""
    [group] = metadata.plan_gather_groups(COMPRESS_RATIO, top_k=0, max_keys=100, device=CPU)
    starts = group.key_starts.numpy()
    ends = starts + (positions + 1) // COMPRESS_RATIO
    return KeyRanges(group.num_keys, starts.tolist(), ends.tolist())


def test_each_token_gets_the_visible_keys_of_its_sequence():
    ranges = plan_key_ranges(build_metadata(SEQ_LENS, QUERY_LENS), POSITIONS)

    assert ranges.num_keys == 9
    assert ranges.starts == [0] * 10 + [2] * 2 + [6] * 7
    assert ranges.ends == [0, 0, 0, 1, 1, 1, 1, 2, 2, 2, 6, 6, 8, 8, 8, 9, 9, 9, 9]


@pytest.mark.parametrize(
    ("cp_rank", "expected"),
    [
        # Ranks 0 and 1 have no token of the second prefill, so they do not gather its four keys.
        (0, KeyRanges(num_keys=5, starts=[0, 0, 0, 2, 2], ends=[0, 1, 2, 4, 5])),
        (1, KeyRanges(num_keys=5, starts=[0, 0, 0, 2, 2], ends=[0, 1, 2, 4, 5])),
        (2, KeyRanges(num_keys=9, starts=[0, 0, 2, 6, 6], ends=[0, 1, 6, 8, 9])),
        (3, KeyRanges(num_keys=9, starts=[0, 0, 2, 6], ends=[1, 2, 6, 9])),
    ],
)
def test_a_cp_rank_gathers_only_the_sequences_of_its_own_tokens(cp_rank, expected):
    metadata = build_metadata(SEQ_LENS, QUERY_LENS, cp_ranks=assign_cp_ranks(QUERY_LENS, 4, "interleave"))

    shard_metadata, indices = metadata.cp_shard(cp_rank, cp_size=4, device=CPU)
    real_tokens = indices.local_to_token[indices.local_to_token >= 0]

    assert plan_key_ranges(shard_metadata, POSITIONS[real_tokens]) == expected
    assert len(indices.local_to_token) == 5  # Every shard is padded to the length of the longest.


def test_groups_hold_the_keys_that_fit_and_skip_decodes_and_short_prefills():
    """After the decode, the prefills have 10, 2, 10 and 100 keys. Two keys are no more than the top-k takes."""
    metadata = build_metadata(
        seq_lens=np.array([90, 40, 8, 40, 400]), query_lens=np.array([1, 3, 8, 2, 5]), num_decodes=1
    )

    first, second = metadata.plan_gather_groups(COMPRESS_RATIO, top_k=2, max_keys=25, device=CPU)

    assert first.tokens == slice(1, 14)
    assert first.seq_indices.tolist() == [1, 2, 3]
    assert first.cu_num_keys.tolist() == [0, 10, 10, 20]
    assert second.tokens == slice(14, 19)
    assert second.seq_indices.tolist() == [4]
    assert second.cu_num_keys.tolist() == [0, 100]


def test_zigzag_assigns_each_chunk_to_ranks_in_mirrored_pieces():
    cp_ranks = assign_cp_ranks(np.array([10, 1, 4]), 2, "zigzag")

    assert cp_ranks.tolist() == [0, 0, 0, 1, 1, 1, 1, 1, 0, 0, 1, 0, 1, 1, 0]


def record_topk_indices(monkeypatch, model_dir, indexer_prefill, indexer_scratch_bytes):
    """Serves a fixed workload, and returns everything that the indexers selected, as [num_rows, top_k] int32.

    Several prefills, a prefix hit and decodes share steps. Every third token's head weights are set to zero, so that
    all of its scores tie.
    """
    recorded = []

    def recording_indexer_topk(q, head_weights, indexer, batch, *args, **kwargs):
        head_weights = head_weights * (batch.positions[:, None] % 3 > 0)
        topk_indices = indexer_topk(q, head_weights, indexer, batch, *args, **kwargs)
        recorded.append(topk_indices)
        return topk_indices

    monkeypatch.setattr("rorqual.models.deepseek_v4.attention.indexer_topk", recording_indexer_topk)
    monkeypatch.setattr("rorqual.models.deepseek_v41.attention.indexer_topk", recording_indexer_topk)
    core = start_engine(
        model_dir,
        enforce_eager=True,
        max_model_len=256,
        max_num_batched_tokens=150,
        indexer_prefill=indexer_prefill,
        indexer_scratch_bytes=indexer_scratch_bytes,
    )
    poison_cache(core)
    recorded.clear()  # This discards the calls of the warm-up.

    driver = EngineDriver(core)
    for prompt in ([5, 6] * 65, random_prompt(3), random_prompt(99, seed=1)):
        driver.add(prompt, max_tokens=3, logprobs=None)
    driver.step()
    driver.add([5, 6] * 40 + random_prompt(37, seed=2), logprobs=None)
    driver.finish()

    assert set(core.stats().indexed) == {indexer_prefill}
    return torch.cat(recorded)


@pytest.mark.parametrize(
    "model_fixture",
    [
        "deepseek",
        "quantized_v41",
        pytest.param("quantized", marks=pytest.mark.slow),
        pytest.param("v41", marks=pytest.mark.slow),
    ],
)
def test_both_paths_select_the_same_entries_at_every_slab_size(request, monkeypatch, model_fixture):
    model_dir = request.getfixturevalue(model_fixture)
    expected = record_topk_indices(monkeypatch, model_dir, "paged", "1M")

    scratch_sizes = (1024, 7000, 70_000, "1M") if DEVICE == "cuda" else (1024, 7000)
    for scratch_bytes in scratch_sizes:
        assert torch.equal(record_topk_indices(monkeypatch, model_dir, "gathered", scratch_bytes), expected)

    monkeypatch.setattr(selection, "_MIN_GATHER_CAPACITY", 1)  # The prefills then take several groups.
    assert torch.equal(record_topk_indices(monkeypatch, model_dir, "gathered", 70_000), expected)
    assert torch.equal(record_topk_indices(monkeypatch, model_dir, "paged", 3000), expected)


def test_auto_gathers_once_tokens_times_keys_reach_the_threshold(deepseek):
    """A prompt of 100 tokens has 25 keys."""
    core = start_engine(deepseek, enforce_eager=True, indexer_gather_work=100 * 25)

    generate(core, [random_prompt(99, seed=99)], max_tokens=2)
    assert core.stats().indexed == {"paged": 1}

    generate(core, [random_prompt(100, seed=100)], max_tokens=2)
    assert core.stats().indexed == {"paged": 1, "gathered": 1}


@pytest.mark.parametrize(
    ("num_seqs", "query_len", "gathers"), [(2, 23, False), (2, 24, True), (3, 63, False), (3, 64, True)]
)
def test_auto_gathers_only_with_enough_queries_for_each_key(num_seqs, query_len, gathers):
    """Each sequence fills a gather group, and more than two groups need more queries."""
    plan = IndexerPlan.from_config(EngineConfig(), COMPRESS_RATIO, head_dim=128)

    assert plan.should_gather_keys(np.full(num_seqs, query_len), np.full(num_seqs, 1 << 20)) == gathers


def test_scratch_too_small_for_one_row_of_scores_is_refused(deepseek):
    with pytest.raises(ConfigError, match="indexer_scratch_bytes=1000 is too small"):
        start_engine(deepseek, indexer_scratch_bytes=1000)
