"""Checks that the capture sizes give every decode batch a CUDA graph, with little padding."""

import json
from bisect import bisect_left
from itertools import pairwise

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from rorqual.config import EngineConfig
from rorqual.models.loader import read_architecture
from rorqual.runner.capture_sizes import list_sizes_up_to
from rorqual.runner.resolved_config import resolve_config
from rorqual.sizes import cdiv
from tests.support.checkpoints import LLAMA, speculative_options
from tests.support.golden import DATA


def assert_every_batch_has_a_graph(
    *, max_num_seqs, max_num_batched_tokens, num_speculative_tokens, extra_sizes, max_capture_size
):
    speculation = speculative_options("ngram", num_speculative_tokens) if num_speculative_tokens else {}
    config = EngineConfig(
        max_num_seqs=max_num_seqs,
        max_num_batched_tokens=max_num_batched_tokens,
        cudagraph_capture_sizes=extra_sizes,
        max_cudagraph_capture_size=max_capture_size,
        **speculation,
    )
    resolved_config = resolve_config(config, read_architecture(LLAMA), "bfloat16", torch.device("cuda"))
    decode_sizes = resolved_config.capture_sizes.decode
    mixed_sizes = resolved_config.capture_sizes.mixed
    decode_query_len = 1 + num_speculative_tokens

    assert resolved_config.max_num_seqs == min(max_num_seqs, max_num_batched_tokens // decode_query_len)
    assert decode_sizes[-1] == resolved_config.max_num_seqs
    assert mixed_sizes[-1] >= min(resolved_config.max_num_batched_tokens, 3072)

    for num_tokens in extra_sizes or ():
        if num_tokens <= decode_sizes[-1] * decode_query_len:
            assert cdiv(num_tokens, decode_query_len) in decode_sizes

    for sizes in (decode_sizes, mixed_sizes):
        assert all(smaller < larger for smaller, larger in pairwise((0, *sizes)))
        if not max_capture_size:
            for batch_size in range(1, sizes[-1] + 1):
                padded_size = sizes[bisect_left(sizes, batch_size)]
                assert padded_size <= 1.25 * batch_size

    if max_capture_size and not extra_sizes:
        assert all(num_seqs * decode_query_len <= max_capture_size for num_seqs in decode_sizes[:-1])


@settings(derandomize=True, deadline=None)
@given(
    max_num_seqs=st.integers(1, 2000),
    max_num_batched_tokens=st.integers(17, 20_000),
    num_speculative_tokens=st.integers(0, 16),
    extra_sizes=st.lists(st.integers(1, 3000), max_size=4),
    max_capture_size=st.none() | st.integers(1, 3000),
)
def test_every_batch_has_a_capture_size(**limits):
    assert_every_batch_has_a_graph(**limits)


def test_every_configuration_recorded_from_vllm_is_covered():
    recorded = json.loads((DATA / "capture-sizes.json").read_text())
    configurations = recorded["defaults"] + recorded["explicit"]
    assert configurations
    for configuration in configurations:
        graph_options = configuration.get("settings", {})
        assert_every_batch_has_a_graph(
            max_num_seqs=configuration["max_num_seqs"],
            max_num_batched_tokens=configuration["max_num_batched_tokens"],
            num_speculative_tokens=configuration["num_draft_tokens"],
            extra_sizes=graph_options.get("cudagraph_capture_sizes"),
            max_capture_size=graph_options.get("max_cudagraph_capture_size"),
        )


@pytest.mark.parametrize(
    ("num_drafts", "is_adaptive", "num_seqs", "expected"),
    [
        (5, False, 256, [6]),
        (5, True, 1, [1, 6]),
        (5, True, 16, [1, 2, 6]),
        (5, True, 256, [1, 2, 4, 6]),
        (1, True, 256, [1, 2]),
        (64, True, 4, [1, 16, 32, 65]),
    ],
)
def test_fewer_drafts_get_their_own_graphs_where_that_saves_much_padding(num_drafts, is_adaptive, num_seqs, expected):
    config = EngineConfig(**speculative_options("ngram", num_drafts, enable_adaptive_verification=is_adaptive))
    resolved_config = resolve_config(config, read_architecture(LLAMA), "bfloat16", torch.device("cuda"))
    assert resolved_config.capture_sizes.list_query_lens(num_seqs) == expected


def test_the_sizes_that_compete_with_eager_steps_are_close_together():
    assert list_sizes_up_to(5120)[-13:] == (1792, *range(2048, 3073, 128), 3584, 4096, 5120)
