"""Tests `rorqual bench throughput` and `rorqual bench latency`."""

import gzip
import json
import shutil

import numpy as np
import pytest

from tests.support.cli import run_cli
from tests.support.servers import write_chat_model


@pytest.fixture
def engine_flags(llama, tmp_path):
    """The flags for a tiny model with random weights, whose folder holds only config.json."""
    folder = tmp_path / "model"
    folder.mkdir()
    shutil.copy(llama / "config.json", folder)
    return [
        f"--model={folder}",
        "--load-format=dummy",
        "--device=cpu",
        "--max-model-len=128",
        "--kv-cache-memory-bytes=4M",
        f"--output-json={tmp_path / 'out.json'}",
    ]


@pytest.fixture
def run_bench(engine_flags, tmp_path):
    """Returns a function that runs a benchmark, and gives the content of its result file."""

    def run(benchmark, *flags):
        assert run_cli("bench", benchmark, *engine_flags, *flags) == 0
        return json.loads((tmp_path / "out.json").read_text())

    return run


@pytest.mark.parametrize("async_flags", [[], ["--async-engine"]], ids=["in process", "async engine"])
def test_throughput_counts_each_prompt_once_and_every_output(run_bench, async_flags):
    lengths = ["--random-input-len", 10, "--prefix-len", 2, "--output-len", 4]
    counts = ["--num-prompts", 3, "--num-warmups", 1, "--n", 2]
    result = run_bench("throughput", "--skip-tokenizer-init", "--backend", "vllm", *lengths, *counts, *async_flags)

    num_tokens = 3 * (10 + 2) + 3 * 2 * 4
    assert result["num_requests"] == 3
    assert result["total_num_tokens"] == num_tokens
    assert result["tokens_per_second"] == num_tokens / result["elapsed_time"]
    assert result["requests_per_second"] == 3 / result["elapsed_time"]
    assert result["benchmark"] == "throughput"
    assert result["gpu"] is None
    assert result["model_id"] == result["model"]
    assert result["options"]["enable_prefix_caching"]
    assert result["options"]["enable_expert_parallel"] is False


def test_throughput_takes_its_lengths_from_a_sharegpt_file(run_bench, tmp_path):
    dataset_path = tmp_path / "data.json"
    dataset_path.write_text('[{"conversations": [{"value": "abcdef"}, {"value": "abcd"}]}]')
    model = write_chat_model(tmp_path / "chat")
    result = run_bench("throughput", "--model", model, "--dataset-path", dataset_path, "--num-prompts", 2)
    assert result["total_input_tokens"] == 12
    assert result["total_output_tokens"] == 8


def test_latency_reports_its_iterations_and_has_no_prefix_cache_unless_asked(run_bench, tmp_path):
    flags = ["--skip-tokenizer-init", "--output-len", 2, "--num-iters-warmup", 1, "--num-iters", 3]
    result = run_bench("latency", *flags)
    assert len(result["latencies"]) == 3
    assert result["avg_latency"] == np.mean(result["latencies"])
    assert list(result["percentiles"]) == ["10", "25", "50", "75", "90", "99"]
    assert result["percentiles"]["50"] == sorted(result["latencies"])[1]
    assert result["benchmark"] == "latency"
    assert result["options"]["enable_prefix_caching"] is False

    result = run_bench("latency", *flags, "--enable-prefix-caching", "--profile-dir", tmp_path)
    assert result["options"]["enable_prefix_caching"]
    trace = json.loads(gzip.decompress((tmp_path / "latency.trace.json.gz").read_bytes()))
    assert trace["traceEvents"]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("latency --input-len 100 --output-len 29", "take 129 tokens, but max_model_len is 128"),
        ("latency --batch-size 1 --input-len 200000 --max-model-len auto", "take 200128 tokens"),
        ("latency --num-iters 0", "--num-iters"),
        ("latency --use-beam-search", "--use-beam-search"),
        ("latency --output-json .", "it is a folder"),
        ("throughput --output-json .", "it is a folder"),
        ("throughput --backend hf", "--backend"),
        ("throughput --dataset-name multi_turn", "--dataset-name"),
        ("throughput --dataset-path data.json", "needs a tokenizer"),
    ],
)
def test_a_run_that_cannot_be_measured_is_refused(engine_flags, capsys, command, message):
    benchmark, *flags = command.split()
    assert run_cli("bench", benchmark, *engine_flags, *flags) == 1
    assert message in capsys.readouterr().err


def test_a_second_run_keeps_the_first_result_and_trace(run_bench, tmp_path):
    sizes = ["--input-len", 4, "--output-len", 1, "--batch-size", 1, "--num-iters-warmup", 0, "--num-iters", 1]
    vllm_flags = ["--trust-remote-code", "--kv-cache-dtype", "auto", "-O3"]
    flags = [*sizes, *vllm_flags, "--profile-dir", tmp_path]
    first_result = run_bench("latency", *flags)
    first_trace = (tmp_path / "latency.trace.json.gz").read_bytes()

    assert run_bench("latency", *flags) != first_result
    assert json.loads((tmp_path / "out.1.json").read_text()) == first_result
    assert (tmp_path / "latency.trace.1.json.gz").read_bytes() == first_trace
