"""Tests the Prometheus metrics against what clients see in their responses."""

import json
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest
from msgspec.structs import replace

from rorqual.config import EngineConfig
from rorqual.engine.messages import EngineReady
from rorqual.scheduler.messages import EngineLimits, ExpertCacheStats
from rorqual.server.metrics.prometheus import PrometheusStatLogger
from rorqual.text.tokenizer import Tokenizer
from tests.support.checkpoints import DEEPSEEK, DSPARK_V4, QUANTIZED, write_config
from tests.support.driving import DEVICE
from tests.support.scripted import IDLE_STATS
from tests.support.servers import (
    FINISH_REASONS,
    GRAPH_MODES,
    assert_metrics_consistent,
    parse_metrics,
    run_server,
    wait_until,
)


def test_steps_are_counted_by_graph_mode_and_drafts_by_position(llama):
    speculative_config = {"method": "ngram", "num_speculative_tokens": 3, "enable_adaptive_verification": False}
    flags = [
        "--skip-tokenizer-init",
        *("--device", DEVICE),
        *("--kv-cache-memory-bytes", "8M"),
        *("--speculative-config", json.dumps(speculative_config)),
        *("--api-key", "k"),
    ]
    with run_server(llama, *flags, key="k") as server:
        # The model repeats the prompt's only token, so every n-gram draft is accepted.
        assert server.post("completions", prompt=[9] * 8, max_tokens=11, logit_bias={9: 100}, temperature=0).is_success
        metrics = server.metrics()

    accepted_by_position = [metrics["spec_decode_num_accepted_tokens_per_pos_total", str(i)] for i in range(3)]
    assert accepted_by_position == [3, 2, 2]
    assert metrics["spec_decode_num_drafts_total"] == 3
    assert metrics["spec_decode_num_draft_tokens_total"] == 7
    assert metrics["spec_decode_num_accepted_tokens_total"] == 7

    steps_by_mode = {mode: metrics["steps_total", mode] for mode in GRAPH_MODES}
    if DEVICE == "cuda":
        # Async scheduling launches one more step before it learns that the sequence has finished.
        assert steps_by_mode == {"full": 4, "piecewise": 1, "eager": 0}
    else:
        assert steps_by_mode == {"full": 0, "piecewise": 0, "eager": 4}
    assert metrics["num_requests_running"] == 0
    assert metrics["kv_cache_usage_perc"] == 0


def abort_while_queued(server, **body):
    """Disconnects from a request that the engine core, which is suspended meanwhile, has not scheduled."""
    num_aborts = server.metrics()["request_success_total", "abort"]
    server.engine_core.suspend()
    with closing(server.open_request("completions", **body, stream=True)) as connection:
        connection.getresponse()
    wait_until(lambda: server.metrics()["request_success_total", "abort"] == num_aborts + 1)
    server.engine_core.resume()


def abort_while_decoding(server, **body):
    """Disconnects from a request after its first token. The engine core is suspended so that it cannot finish."""
    num_aborts = server.metrics()["request_success_total", "abort"]
    with closing(server.open_request("completions", **body, stream=True)) as connection:
        connection.getresponse().readline()
        server.engine_core.suspend()
    wait_until(lambda: server.metrics()["request_success_total", "abort"] == num_aborts + 1)
    server.engine_core.resume()


def test_counters_agree_with_usage_despite_preemptions_and_aborts(chat_model):
    [x_id] = Tokenizer(chat_model).encode("x")
    repeat_x = {"temperature": 0, "ignore_eos": True, "logit_bias": {x_id: 100}}
    bodies = [
        {"prompt": [5] * 40, "max_tokens": 3},
        {"prompt": [5] * 40, "max_tokens": 4},  # This one finds 32 tokens in the prefix cache.
        {"prompt": [6] * 7, "stop": "xxxxx"},
        {"prompt": [7] * 8, "stop_token_ids": [x_id]},
        {"prompt": [8] * 9, "n": 2, "max_tokens": 150},  # One of these choices is preempted.
    ]

    # The KV cache holds about 200 tokens.
    with run_server(chat_model, "--kv-cache-memory-bytes", "104K", "--max-num-seqs", 2) as server:
        usages = [server.post("completions", **repeat_x, **body).json()["usage"] for body in bodies]
        assert server.post("completions", prompt=[]).status_code == 400
        server.wait_until_idle()
        metrics_before_aborts = server.metrics()

        abort_while_queued(server, prompt=[9] * 10)
        abort_while_decoding(server, prompt=[9] * 11, max_tokens=190, **repeat_x)
        server.wait_until_idle()
        metrics = server.metrics()

    num_prompt_tokens = sum(usage["prompt_tokens"] for usage in usages)
    num_output_tokens = sum(usage["completion_tokens"] for usage in usages)
    num_cached_tokens = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    assert num_prompt_tokens == 104
    assert num_output_tokens == 313
    assert num_cached_tokens == 32

    assert metrics_before_aborts["num_preemptions_total"] > 0
    assert metrics_before_aborts["prompt_tokens_total"] == num_prompt_tokens
    assert metrics_before_aborts["generation_tokens_total"] == num_output_tokens

    finish_counts = {reason: metrics["request_success_total", reason] for reason in FINISH_REASONS}
    assert finish_counts == {"stop": 2, "length": 4, "abort": 2, "error": 0}
    assert metrics["http_requests_total", "/v1/completions", "200"] == 7
    assert metrics["http_requests_total", "/v1/completions", "400"] == 1

    # Of the two aborted requests, only the one that was scheduled adds tokens.
    assert metrics["prompt_tokens_total"] == num_prompt_tokens + 11
    assert metrics["prefix_cache_queries_total"] == num_prompt_tokens + 11
    assert metrics["prefix_cache_hits_total"] == num_cached_tokens
    assert metrics["prompt_tokens_cached_total"] == num_cached_tokens
    assert num_output_tokens < metrics["generation_tokens_total"] < num_output_tokens + 190

    # Seven requests had eight sequences, of which seven got a token.
    assert metrics["request_params_n_count"] == 7
    assert metrics["request_params_n_sum"] == 8
    assert metrics["time_to_first_token_seconds_count"] == 7
    assert metrics["request_decode_time_seconds_count"] == 7
    assert_metrics_consistent(metrics)


def test_reset_prefix_cache(server):
    def count_cached_tokens():
        usage = server.post("completions", prompt=[5] * 40, max_tokens=1, cache_salt="reset").json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    def reset(**query):
        return server.http.post("/reset_prefix_cache", params=query).json()["success"]

    server.wait_until_idle()
    assert count_cached_tokens() == 0
    assert count_cached_tokens() == 32
    assert reset() is True
    assert count_cached_tokens() == 0

    # While a sequence runs, a reset succeeds only if it may preempt that sequence.
    with closing(server.open_request("completions", prompt=[6], max_tokens=100_000, ignore_eos=True)):
        wait_until(lambda: server.health()["running"])
        assert reset() is False
        assert count_cached_tokens() == 32
        assert reset(reset_running_requests=True) is True
        assert count_cached_tokens() == 0
    server.wait_until_idle()


def render_expert_cache_metrics(expert_stats):
    limits = EngineLimits(vocab_size=256, max_model_len=1000, max_logprobs=20, eos_token_ids=())
    ready = EngineReady(limits, replace(IDLE_STATS, experts=expert_stats))
    # The model name has characters that must be escaped in a label.
    stat_logger = PrometheusStatLogger('a"\n', EngineConfig(), ready)
    metrics = parse_metrics(stat_logger.render().decode())
    return {name: value for name, value in metrics.items() if str(name).startswith("expert_cache")}


def test_expert_cache_metrics_are_absent_without_an_expert_cache():
    assert render_expert_cache_metrics(None) == {}


@pytest.mark.parametrize(("hits", "misses", "fetched_bytes", "hit_rate"), [(0, 0, 0, 0), (3, 1, 4096, 0.75)])
def test_expert_cache_metrics(hits, misses, fetched_bytes, hit_rate):
    stats = ExpertCacheStats(hits=hits, misses=misses, fetched_bytes=fetched_bytes, cached=1, total=10)
    assert render_expert_cache_metrics(stats) == {
        "expert_cache_hits_total": hits,
        "expert_cache_misses_total": misses,
        "expert_cache_fetched_bytes_total": fetched_bytes,
        "expert_cache_hit_rate": hit_rate,
        "expert_cache_capacity_perc": 0.1,
    }


@pytest.mark.gpu
def test_no_kernel_compiles_once_the_server_is_ready(tmp_path, monkeypatch):
    """The server starts with an empty Triton cache, and then serves prompts and batches of many sizes."""
    triton_cache = tmp_path / "triton"
    monkeypatch.setenv("TRITON_CACHE_DIR", str(triton_cache))
    folder = write_config(tmp_path / "model", DEEPSEEK | QUANTIZED | DSPARK_V4)
    flags = [
        "--skip-tokenizer-init",
        *("--load-format", "dummy"),
        *("--device", DEVICE),
        *("--kv-cache-memory-bytes", "2G"),
        *("--max-num-seqs", 50),
        *("--speculative-config", json.dumps({"method": "dspark", "num_speculative_tokens": 3})),
    ]
    rng = random.Random(0)
    max_short_len = 130
    short_lens = range(1, max_short_len + 1)
    medium_lens = rng.sample(range(max_short_len + 1, 1100), 60)
    long_lens = rng.sample(range(1100, 12_000), 10)

    with run_server(folder, *flags) as server, ThreadPoolExecutor(3) as pool:
        kernels_at_startup = set(triton_cache.iterdir())
        assert kernels_at_startup

        def complete(prompt_len):
            num_prompts = 1 + prompt_len % 50 if prompt_len <= max_short_len else 1
            prompts = [rng.choices(range(256), k=prompt_len + i) for i in range(num_prompts)]
            return server.post("completions", prompt=prompts, max_tokens=5, logprobs=prompt_len % 3, ignore_eos=True)

        futures = [pool.submit(complete, prompt_len) for prompt_len in [*short_lens, *medium_lens, *long_lens]]
        while not all(future.done() for future in futures):
            server.http.get("/health").raise_for_status()

        assert all(future.result().is_success for future in futures)
        assert set(triton_cache.iterdir()) == kernels_at_startup
        metrics = server.metrics()
        for mode in GRAPH_MODES:
            assert metrics["steps_total", mode] > 0, mode
