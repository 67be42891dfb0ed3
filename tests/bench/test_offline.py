"""`rorqual bench throughput` and `latency`."""

import gzip
import json
import shutil

import numpy as np
import pytest

from rorqual.cli.main import main
from tests.support.servers import write_chat_model


@pytest.fixture
def command(llama, tmp_path):
    """On a folder that holds only config.json."""
    (folder := tmp_path / "model").mkdir()
    shutil.copy(llama / "config.json", folder)
    engine = ["--model", folder, "--load-format", "dummy", "--device", "cpu", "--max-model-len", 128]
    engine += ["--kv-cache-memory-bytes", "4M", "--output-json", tmp_path / "out.json"]
    return lambda name, *flags: list(map(str, ["bench", name, *engine, *flags]))


@pytest.fixture
def bench(command, tmp_path):
    def run(*flags):
        assert main(command(*flags)) == 0
        return json.loads((tmp_path / "out.json").read_text())

    return run


@pytest.mark.parametrize("engine", [[], ["--async-engine"]])
def test_throughput_counts_each_prompt_once_and_every_reply(bench, engine):
    load = ["--random-input-len", 10, "--output-len", 4, "--prefix-len", 2, "--num-prompts", 3, "--num-warmups", 1]
    result = bench("throughput", "--skip-tokenizer-init", "--backend", "vllm", "--n", 2, *load, *engine)
    assert (result["num_requests"], result["total_num_tokens"]) == (3, 3 * 12 + 3 * 2 * 4)
    assert result["tokens_per_second"] == 60 / result["elapsed_time"]
    assert result["requests_per_second"] == 3 / result["elapsed_time"]
    assert (result["benchmark"], result["gpu"], result["model_id"]) == ("throughput", None, result["model"])
    assert result["options"]["enable_prefix_caching"]
    assert result["options"]["enable_expert_parallel"] is False


def test_throughput_on_a_file(bench, tmp_path):
    (path := tmp_path / "data.json").write_text('[{"conversations": [{"value": "abcdef"}, {"value": "abcd"}]}]')
    result = bench(
        "throughput", "--model", write_chat_model(tmp_path / "chat"), "--dataset-path", path, "--num-prompts", 2
    )
    assert (result["total_input_tokens"], result["total_output_tokens"]) == (12, 8)


def test_latency_has_no_prefix_cache_unless_asked(bench, tmp_path):
    flags = ["latency", "--skip-tokenizer-init", "--output-len", 2, "--num-iters-warmup", 1, "--num-iters", 3]
    result = bench(*flags)
    assert len(result["latencies"]) == 3 and result["avg_latency"] == np.mean(result["latencies"])
    assert list(result["percentiles"]) == ["10", "25", "50", "75", "90", "99"]
    assert result["percentiles"]["50"] == sorted(result["latencies"])[1]
    assert (result["benchmark"], result["options"]["enable_prefix_caching"]) == ("latency", False)
    assert bench(*flags, "--enable-prefix-caching", "--profile-dir", tmp_path)["options"]["enable_prefix_caching"]
    assert json.loads(gzip.decompress((tmp_path / "latency.trace.json.gz").read_bytes()))["traceEvents"]


@pytest.mark.parametrize(
    ("flags", "message"),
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
def test_refusals(command, capsys, flags, message):
    assert main(command(*flags.split())) == 1
    assert message in capsys.readouterr().err


def test_a_second_run_keeps_the_first_result_and_trace(bench, tmp_path):
    load = ["--input-len", 4, "--output-len", 1, "--batch-size", 1, "--num-iters-warmup", 0, "--num-iters", 1]
    load += ["--profile-dir", tmp_path, "--trust-remote-code", "--kv-cache-dtype", "auto", "-O3"]
    first = bench("latency", *load)
    trace = (tmp_path / "latency.trace.json.gz").read_bytes()
    assert bench("latency", *load) != first
    assert json.loads((tmp_path / "out.1.json").read_text()) == first
    assert (tmp_path / "latency.trace.1.json.gz").read_bytes() == trace
