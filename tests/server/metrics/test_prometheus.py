import json
import random
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import pytest

from rorqual.config import EngineConfig
from rorqual.engine import messages as frames
from rorqual.scheduler.messages import EngineLimits, EngineStats, ExpertCacheStats, SchedulerStats, SpecDecodeStats
from rorqual.server.metrics.prometheus import PrometheusStatLogger
from rorqual.server.metrics.status import StatsSample, format_status_line
from rorqual.text.tokenizer import Tokenizer
from tests.support.checkpoints import DEEPSEEK, DSPARK_V4, QUANTIZED, write_config
from tests.support.driving import DEVICE
from tests.support.servers import assert_metrics_consistent, parse_metrics, run_server, wait_until


def test_steps_are_counted_by_mode_and_drafts_by_position(llama):
    speculation = json.dumps({"method": "ngram", "num_speculative_tokens": 3})
    flags = "--skip-tokenizer-init", "--kv-cache-memory-bytes", "8M", "--speculative-config", speculation
    with run_server(llama, *flags, "--device", DEVICE, "--api-key", "k", key="k") as server:
        assert server.post("completions", prompt=[9] * 8, max_tokens=11, logit_bias={9: 100}, temperature=0).is_success
        counts = server.metrics()
    assert [counts["spec_decode_num_accepted_tokens_per_pos_total", position] for position in "012"] == [3, 2, 2]
    names = "drafts", "draft_tokens", "accepted_tokens"
    assert [counts[f"spec_decode_num_{name}_total"] for name in names] == [3, 7, 7]
    steps = [counts["steps_total", mode] for mode in ("full", "piecewise", "eager")]
    assert steps == ([4, 1, 0] if DEVICE == "cuda" else [0, 0, 4])  # with overlap, one step is launched in vain
    assert counts["num_requests_running"] == counts["kv_cache_usage_perc"] == 0


def test_counters_agree_with_usage_and_abandoned_work(chat_model):
    """Failure kind 23. The pool holds about 200 tokens."""
    with run_server(chat_model, "--kv-cache-memory-bytes", "104K", "--max-num-seqs", 2) as server:
        [x] = Tokenizer(chat_model).encode("x")
        greedy = {"temperature": 0, "ignore_eos": True, "logit_bias": {x: 100}}
        bodies = [
            {"prompt": [5] * 40, "max_tokens": 3},
            {"prompt": [5] * 40, "max_tokens": 4},  # 32 are cached
            {"prompt": [6] * 7, "stop": "xxxxx"},
            {"prompt": [7] * 8, "stop_token_ids": [x]},
            {"prompt": [8] * 9, "n": 2, "max_tokens": 150},  # one is preempted
        ]
        usages = [server.post("completions", **greedy | body).json()["usage"] for body in bodies]
        assert server.post("completions", prompt=[]).status_code == 400
        server.wait_until_idle()
        finished = server.metrics()

        server.engine_core.suspend()
        with closing(server.open_request("completions", prompt=[9] * 10, stream=True)) as queued:
            queued.getresponse()
        wait_until(lambda: server.metrics()["request_success_total", "abort"])
        server.engine_core.resume()
        with closing(
            server.open_request("completions", prompt=[9] * 11, max_tokens=190, stream=True, **greedy)
        ) as decoding:
            decoding.getresponse().readline()
            server.engine_core.suspend()
        wait_until(lambda: server.metrics()["request_success_total", "abort"] == 2)
        server.engine_core.resume()
        server.wait_until_idle()
        counts = server.metrics()

    prompt, output = (sum(usage[f"{part}_tokens"] for usage in usages) for part in ("prompt", "completion"))
    cached = sum(usage["prompt_tokens_details"]["cached_tokens"] for usage in usages)
    assert (prompt, output, cached) == (104, 313, 32) and finished["num_preemptions_total"]
    assert (finished["prompt_tokens_total"], finished["generation_tokens_total"]) == (prompt, output)
    assert [counts["request_success_total", reason] for reason in ("stop", "length", "abort", "error")] == [2, 4, 2, 0]
    assert [counts["http_requests_total", "/v1/completions", status] for status in ("200", "400")] == [7, 1]
    assert counts["prompt_tokens_total"] == counts["prefix_cache_queries_total"] == prompt + 11
    assert counts["prefix_cache_hits_total"] == counts["prompt_tokens_cached_total"] == cached
    assert output < counts["generation_tokens_total"] < output + 190
    assert counts["time_to_first_token_seconds_count"] == counts["request_decode_time_seconds_count"] == 7
    assert (counts["request_params_n_count"], counts["request_params_n_sum"]) == (7, 8)
    assert_metrics_consistent(counts)


def test_resetting_the_prefix_cache(server):
    def cached():
        usage = server.post("completions", prompt=[5] * 40, max_tokens=1, cache_salt="reset").json()["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    def reset(**query):
        return server.http.post("/reset_prefix_cache", params=query).json()["success"]

    server.wait_until_idle()
    assert [cached(), cached(), reset(), cached()] == [0, 32, True, 0]
    with closing(server.open_request("completions", prompt=[6], max_tokens=100_000, ignore_eos=True)):
        wait_until(lambda: server.health()["running"])
        assert [reset(), cached(), reset(reset_running_requests=True), cached()] == [False, 32, True, 0]
    server.wait_until_idle()


def stats(steps, experts=None, drafts=(0, 0, [0]), prefilled=0, running=0):
    return EngineStats(
        SchedulerStats(running, 0, 2 * running, 8, 0, steps), {}, {}, SpecDecodeStats(*drafts), experts, prefilled
    )


def test_the_expert_cache_has_metrics_only_if_it_exists():
    def exported(experts):
        ready = frames.EngineReady(EngineLimits(256, 1000, 20, ()), stats(0, experts))
        counts = parse_metrics(PrometheusStatLogger('a"\n', EngineConfig(), ready).render().decode())
        return [value for name, value in counts.items() if str(name).startswith("expert_cache")]

    assert exported(None) == []
    assert exported(ExpertCacheStats(0, 0, 0, 1, 10)) == [0, 0, 0, 0, 0.1]
    assert exported(ExpertCacheStats(3, 1, 4096, 1, 10)) == [3, 1, 4096, 0.75, 0.1]


def test_the_status_line_covers_the_time_since_the_last():
    before = StatsSample(10, stats(5, ExpertCacheStats(0, 50, 0, 1, 10), (1, 8, [8]), 100), 100, 0, 7)
    now = StatsSample(20, stats(9, ExpertCacheStats(9, 51, 0, 1, 10), (5, 12, [9]), 300, running=1), 500, 200, 12)
    assert format_status_line(before, now) == (
        "Prefill 20.0 tokens/s, output 0.5 tokens/s, running 1, waiting 0, cache 25.0% used, prefix hits 50.0%, "
        "drafts accepted 25.0%, expert hits 90.0%"
    )
    assert format_status_line(before, before._replace(time=20)) is None


@pytest.mark.gpu
def test_nothing_compiles_once_the_server_is_ready(tmp_path, monkeypatch):
    """Failure kind 12, from an empty compile cache."""
    monkeypatch.setenv("TRITON_CACHE_DIR", str(cache := tmp_path / "triton"))
    folder, rng = write_config(tmp_path / "model", DEEPSEEK | QUANTIZED | DSPARK_V4), random.Random(0)
    flags = "--load-format", "dummy", "--skip-tokenizer-init", "--kv-cache-memory-bytes", "2G", "--max-num-seqs", 50
    speculation = json.dumps({"method": "dspark", "num_speculative_tokens": 3})
    with (
        run_server(folder, *flags, "--device", DEVICE, "--speculative-config", speculation) as server,
        ThreadPoolExecutor(3) as pool,
    ):
        compiled = {*cache.iterdir()}

        def request(length, count):
            prompts = [rng.choices(range(256), k=length + index) for index in range(count)]
            return server.post("completions", prompt=prompts, max_tokens=5, logprobs=length % 3, ignore_eos=True)

        lengths = [*range(1, 131), *rng.sample(range(131, 1100), 60), *rng.sample(range(1100, 12_000), 10)]
        answers = [pool.submit(request, length, 1 + length % 50 * (length < 131)) for length in lengths]
        while not all(answer.done() for answer in answers):
            server.http.get("/health").raise_for_status()
        assert all(answer.result().is_success for answer in answers) and compiled == {*cache.iterdir()} != set()
        assert all(server.metrics()["steps_total", mode] for mode in ("full", "piecewise", "eager"))
