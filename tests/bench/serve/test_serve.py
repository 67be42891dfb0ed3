"""Tests `rorqual bench serve` against a mock server, and against a real rorqual server."""

import asyncio
import json
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from itertools import pairwise, product

import pytest
from aiohttp import web

from tests.support.cli import run_cli
from tests.support.mock_openai import MockServer, build_default_response, build_stream_response, reserve_port
from tests.support.servers import run_server, wait_until, write_chat_model
from tests.support.tokenizers import write_tokenizer

SHORT_LEN_FLAGS = ["--input-len", 5, "--output-len", 3]


@pytest.fixture
def bound_socket():
    with reserve_port() as bound_socket:
        yield bound_socket


@pytest.fixture
def mock_server(bound_socket):
    with MockServer(bound_socket).run() as server:
        yield server


@pytest.fixture
def base_command(bound_socket, tmp_path, monkeypatch):
    """The arguments for a run of four requests against the reserved port, in a temporary working directory."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    return ["bench", "serve", "--port", bound_socket.getsockname()[1], "--num-prompts", 4]


@pytest.fixture
def run_bench(base_command, tmp_path):
    """Returns a function that runs the benchmark, and gives its detailed result, which must be strict JSON."""

    def run(*flags):
        assert run_cli(*base_command, "--result-filename", "out.json", "--save-detailed", *flags) == 0
        return json.loads((tmp_path / "out.json").read_text(), parse_constant=pytest.fail)

    return run


@pytest.fixture
def bench_error(base_command, capsys):
    """Returns a function that expects the benchmark to fail, and gives its one error line."""

    def run(*flags):
        assert run_cli(*base_command, *flags) == 1
        [line] = [line for line in capsys.readouterr().err.splitlines() if line.startswith("rorqual: error: ")]
        return line

    return run


def respond_first_with(*responses):
    """Returns a `MockServer.respond` that gives these responses to the first requests, and then the default one."""

    def respond(body, request_idx):
        return responses[request_idx] if request_idx < len(responses) else build_default_response(body)

    return respond


def format_spec_decode_counters(prefix, num_drafts, num_draft_tokens, num_accepted, accepted_by_position=()):
    """Returns a reading of /metrics that is split over two engines, is out of order, and has lines to ignore."""
    totals = {"drafts": num_drafts, "draft_tokens": num_draft_tokens, "accepted_tokens": num_accepted}
    lines = []
    for name, total in totals.items():
        lines += [f'{name}_total{{engine="{engine}"}} {total / 2}' for engine in (0, 1)]
    for position, count in reversed(list(enumerate(accepted_by_position))):
        lines.append(f'accepted_tokens_per_pos_total{{position="{position}"}} {count}.0')
    lines.append("drafts_created 1e9")
    return "".join(f"{prefix}:spec_decode_num_{line}\n" for line in lines) + "not{metrics"


def test_the_result_has_vllms_keys_and_the_servers_token_counts(mock_server, run_bench, capsys):
    metadata = ["--metadata", "tp=2", "gpu=H100", "completed=0"]
    result = run_bench(*SHORT_LEN_FLAGS, *metadata, "--label", "x", "--goodput", "ttft:1e9")

    expected = {
        "backend": "openai",
        "endpoint_type": "openai",
        "label": "x",
        "model_id": "mock",
        "tokenizer_id": None,
        "num_prompts": 4,
        "request_rate": "inf",
        "burstiness": 1.0,
        "max_concurrency": None,
        "tp": "2",
        "completed": 4,  # Metadata cannot replace a result key.
        "failed": 0,
        "total_input_tokens": 28,
        "total_output_tokens": 12,
        "total_cached_tokens": 8,
        "generated_texts": [" a b c"] * 4,
        "errors": [""] * 4,
        "benchmark": "serve",
        "model": "mock",
        "gpu": "H100",
        "interrupted": False,
    }
    assert {key: result[key] for key in expected} == expected
    assert result["request_throughput"] == 4 / result["duration"]
    assert result["request_goodput"] == result["request_throughput"]
    assert result["total_token_throughput"] == 40 / result["duration"]
    assert [len(itls) for itls in result["itls"]] == [2] * 4

    statistics = product(("mean", "median", "std", "p99"), ("ttft", "tpot", "itl"))
    assert {key for key in result if key.endswith("_ms")} == {f"{name}_{metric}_ms" for name, metric in statistics}
    assert not any(key.startswith("spec_") for key in result)
    assert "Successful requests:" in capsys.readouterr().out

    for body in mock_server.bodies:
        assert len(body["prompt"].split()) == 5
        assert body["max_tokens"] == 3
        assert body["ignore_eos"] is True


def test_sampling_flags_reach_the_body_and_warmups_are_not_counted(mock_server, run_bench):
    sampling_flags = ["--temperature", 0, "--top-k", 3, "--no-ignore-eos"]
    extra_body = ["--extra-body", '{"top_k": 9, "stream_options": null}']
    model_flags = ["--model", "real", "--served-model-name", "alias", "--trust-remote-code"]
    result = run_bench(*SHORT_LEN_FLAGS, *sampling_flags, *extra_body, *model_flags, "--num-warmups", 2)

    assert result["completed"] == 4
    assert result["model_id"] == "real"
    prompts = {body.pop("prompt") for body in mock_server.bodies}
    assert len(prompts) == 6
    assert mock_server.bodies == [{"model": "alias", "max_tokens": 3, "stream": True, "temperature": 0, "top_k": 9}] * 6


@pytest.mark.parametrize(
    ("url_path", "flags", "expected_path"),
    [
        ("/", [], "/v1/completions"),
        ("/v1/", ["--backend", "vllm"], "/v1/completions"),
        ("/v1", ["--backend", "openai-chat"], "/v1/chat/completions"),
        ("/v1", ["--endpoint", "/chat/completions"], "/v1/chat/completions"),
    ],
)
def test_the_base_url_works_with_or_without_v1(mock_server, run_bench, url_path, flags, expected_path):
    result = run_bench(*SHORT_LEN_FLAGS, "--base-url", mock_server.url + url_path, *flags)
    assert result["completed"] == 4
    assert set(mock_server.paths) == {"/v1/models", "/metrics", expected_path}


def test_without_usage_lengths_come_from_the_chunks_or_the_tokenizer(mock_server, run_bench, tmp_path):
    mock_server.respond = lambda body, request_idx: build_default_response(body, usage=None)
    result = run_bench(*SHORT_LEN_FLAGS)
    assert result["input_lens"] == [5] * 4
    assert result["output_lens"] == [3] * 4
    assert result["total_cached_tokens"] is None

    result = run_bench(*SHORT_LEN_FLAGS, "--tokenizer", write_tokenizer(tmp_path / "bytes"))
    assert result["output_lens"] == [len(" a b c")] * 4


@pytest.mark.parametrize(
    ("backend", "prompt_key", "reply"),
    [("openai", "prompt", " a b c"), ("openai-chat", "messages", [{"role": "assistant", "content": " a b c"}])],
)
def test_each_turn_holds_its_conversations_history(mock_server, run_bench, backend, prompt_key, reply):
    flags = ["--dataset-name", "multi-turn", "--num-turns", 3, "--num-prompts", 5, "--max-concurrency", 1]
    assert run_bench(*SHORT_LEN_FLAGS, *flags, "--backend", backend)["completed"] == 5

    continues_previous = []
    for earlier, later in pairwise(body[prompt_key] for body in mock_server.bodies):
        history = earlier + reply
        continues_previous.append(later[: len(history)] == history)
    assert continues_previous == [True, True, False, True]


def test_a_failed_turn_ends_only_its_own_conversation(mock_server, run_bench):
    mock_server.respond = respond_first_with(web.Response(status=500))
    result = run_bench(*SHORT_LEN_FLAGS, "--dataset-name", "multi_turn", "--num-turns", 2, "--max-concurrency", 1)
    assert result["errors"] == ["HTTP 500: Internal Server Error", "not sent, because an earlier turn failed", "", ""]


def test_failures_are_counted_and_named_while_other_requests_go_on(mock_server, run_bench, capsys):
    token_chunk = {"choices": [{"text": "a"}]}
    response_by_cause = {
        "HTTP 400: too long": web.json_response({"error": {"message": "too long"}}, status=400),
        "out of memory": build_stream_response(token_chunk, {"error": {"message": "out of memory"}}),
        "ended before": build_stream_response(token_chunk, send_done=False),
        "HTTP 307": web.Response(status=307, headers={"location": "/elsewhere"}),
    }
    mock_server.respond = respond_first_with(*response_by_cause.values())
    result = run_bench(*SHORT_LEN_FLAGS, "--num-prompts", 6, "--max-concurrency", 1)

    assert result["completed"] == 2
    assert result["failed"] == 4
    assert result["total_input_tokens"] == 14
    assert result["total_output_tokens"] == 6
    stdout = capsys.readouterr().out
    for cause in response_by_cause:
        assert cause in stdout
    assert "/elsewhere" not in mock_server.paths


def test_a_run_in_which_every_request_fails_stops_early(mock_server, bench_error):
    mock_server.respond = lambda body, request_idx: web.json_response({"detail": "no such model"}, status=404)
    assert "HTTP 404: no such model" in bench_error(*SHORT_LEN_FLAGS, "--num-prompts", 10_000, "--request-rate", 100)
    assert len(mock_server.bodies) < 10_000


@pytest.mark.parametrize(
    ("flags", "concurrency"), [(["--num-prompts", 9, "--max-concurrency", 3], 3), (["--num-prompts", 300], 300)]
)
def test_requests_run_concurrently_up_to_the_limit(mock_server, run_bench, flags, concurrency):
    barrier = asyncio.Barrier(concurrency)

    async def respond_once_all_have_arrived(body, request_idx):
        await asyncio.wait_for(barrier.wait(), 60)
        return build_default_response(body)

    mock_server.respond = respond_once_all_have_arrived
    result = run_bench(*SHORT_LEN_FLAGS, *flags)
    assert result["failed"] == 0
    assert result["max_concurrent_requests"] == concurrency


def test_no_secret_is_saved_or_shown(mock_server, run_bench, monkeypatch, capsys, caplog):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-hidden")
    mock_server.respond = respond_first_with(web.Response(status=401, text="bad: sk-hidden, t=hidden"))
    result = run_bench(*SHORT_LEN_FLAGS, "--header", "X-Token=t=hidden", "--extra-body", '{"key": "hidden"}')

    assert mock_server.headers[0]["authorization"] == "Bearer sk-hidden"
    assert mock_server.headers[0]["x-token"] == "t=hidden"
    assert result["error_counts"] == {"HTTP 401: bad: ***, ***": 1}
    assert "hidden" not in json.dumps(result)
    assert "hidden" not in "".join(capsys.readouterr())
    assert "hidden" not in caplog.text


@pytest.mark.parametrize("prefix", ["vllm", "rorqual"])
def test_spec_decode_metrics_are_the_change_in_the_servers_counters(mock_server, run_bench, prefix):
    mock_server.metrics_readings = [
        format_spec_decode_counters(
            prefix, num_drafts=10, num_draft_tokens=20, num_accepted=4, accepted_by_position=[3, 1]
        ),
        format_spec_decode_counters(
            prefix, num_drafts=20, num_draft_tokens=40, num_accepted=16, accepted_by_position=[11, 5]
        ),
    ]
    result = run_bench(*SHORT_LEN_FLAGS)
    assert {key: value for key, value in result.items() if "spec_" in key} == {
        "spec_decode_acceptance_rate": 60.0,
        "spec_decode_acceptance_length": 2.2,
        "spec_decode_num_drafts": 10,
        "spec_decode_draft_tokens": 20,
        "spec_decode_accepted_tokens": 12,
        "spec_decode_per_position_acceptance_rates": [0.8, 0.4],
    }

    unchanged_reading = format_spec_decode_counters(prefix, num_drafts=20, num_draft_tokens=40, num_accepted=16)
    mock_server.metrics_readings = [unchanged_reading, unchanged_reading]
    assert "spec_decode_num_drafts" not in run_bench(*SHORT_LEN_FLAGS)


def test_a_ramp_up_names_its_file_and_a_second_run_appends_to_it(mock_server, base_command, tmp_path):
    ramp_up = ["--ramp-up-strategy", "linear", "--ramp-up-start-rps", 100, "--ramp-up-end-rps", 400]
    flags = [*ramp_up, "--burstiness", "inf", "--max-concurrency", 2, "--result-dir", "a/b"]
    assert run_cli(*base_command, *SHORT_LEN_FLAGS, *flags) == 0
    [path] = tmp_path.glob("a/b/openai-ramp-up-linear-100qps-400qps-concurrency2-mock-*.json")

    path.write_text(path.read_text().rstrip())  # vLLM ends its files without a newline.
    assert run_cli(*base_command, *SHORT_LEN_FLAGS, "--append-result", "--result-filename", path) == 0

    first, second = [json.loads(line) for line in path.read_text().splitlines()]
    assert [event["rps"] for event in first["rps_change_events"]] == [100, 200, 300, 400]
    assert first["burstiness"] == "inf"
    assert second["completed"] == 4
    assert "ttfts" not in second


def test_a_bad_setup_is_found_before_any_request_is_sent(mock_server, bench_error, tmp_path):
    (tmp_path / "file").touch()
    assert "cannot be written" in bench_error("--result-dir", "file/x")
    assert "tokenizer.json is missing" in bench_error("--tokenizer", tmp_path)
    mock_server.model_list = None
    assert "pass --model" in bench_error()
    assert mock_server.bodies == []


@pytest.mark.parametrize("flags", [[], ["--model", "mock"]])
def test_a_loading_server_is_waited_for(mock_server, run_bench, flags):
    mock_server.initial_503_headers = [{"Retry-After": "1"}] * 2
    result = run_bench(*SHORT_LEN_FLAGS, *flags)
    assert result["completed"] == 4
    assert result["failed"] == 0


def test_a_server_that_fails_while_loading_is_an_error(mock_server, bench_error):
    mock_server.initial_503_headers = [{"Retry-After": "1"}, {}]
    assert "HTTP 503: not now" in bench_error("--model", "mock")


def test_an_unavailable_model_list_matters_only_if_no_model_is_named(mock_server, run_bench, bench_error):
    mock_server.initial_503_headers = [{}]
    assert "no server is ready" in bench_error()
    mock_server.initial_503_headers = [{}]
    assert run_bench(*SHORT_LEN_FLAGS, "--model", "mock")["completed"] == 4


def test_a_second_run_keeps_the_first_result(mock_server, run_bench, tmp_path):
    first = run_bench(*SHORT_LEN_FLAGS, "--label", "first", "--tokenizer-mode", "deepseek_v4")
    assert run_bench(*SHORT_LEN_FLAGS, "--label", "second")["label"] == "second"
    assert json.loads((tmp_path / "out.1.json").read_text()) == first


def test_an_absent_server_is_an_error_unless_it_is_waited_for(run_bench, bench_error, bound_socket, monkeypatch):
    assert "no server is ready" in bench_error("--model", "mock")

    real_sleep = asyncio.sleep
    with ExitStack() as stack, ThreadPoolExecutor() as pool:

        async def start_server_instead_of_sleeping(delay_s):
            monkeypatch.setattr(asyncio, "sleep", real_sleep)
            # The server runs a new event loop as it starts, which this thread cannot do from inside its own.
            pool.submit(stack.enter_context, MockServer(bound_socket).run()).result()

        monkeypatch.setattr(asyncio, "sleep", start_server_instead_of_sleeping)
        assert run_bench(*SHORT_LEN_FLAGS, "--ready-check-timeout-sec", 60)["completed"] == 4


@pytest.mark.parametrize(
    "flags",
    [
        "--request-rate nan",
        "--request-rate 0",
        "--burstiness -1",
        "--num-prompts 0",
        "--max-concurrency 0",
        "--random-range-ratio 1",
        "--random-input-len 1e99",
        "--input-len 5 --random-input-len 6",
        "--metric-percentiles 50,101",
        "--percentile-metrics ttft,speed",
        "--goodput itl:5",
        "--goodput ttft:nan",
        "--extra-body [1]",
        "--header hidden",
        "--base-url http://user:hidden@127.0.0.1:{port}",
        "--base-url 127.0.0.1:{port}",
        "--endpoint /v1/embeddings",
        "--backend openai-chat --endpoint /v1/completions",
        "--backend tgi",
        "--dataset-name hf",
        "--dataset-name custom",
        "--num-turns 2",
        "--turn-pause-sec 1",
        "--ramp-up-strategy linear",
        "--lora-modules a",
        "--profile",
    ],
)
def test_a_bad_flag_is_refused_by_name(bench_error, bound_socket, flags):
    arguments = flags.format(port=bound_socket.getsockname()[1]).split()
    message = bench_error(*arguments)
    assert arguments[0] in message
    assert "hidden" not in message


@pytest.mark.parametrize("signum", [signal.SIGINT, pytest.param(signal.SIGTERM, marks=pytest.mark.slow)])
def test_an_interrupt_saves_what_finished_and_torch_is_never_imported(mock_server, base_command, tmp_path, signum):
    def stall_after_two_requests(body, request_idx):
        return build_default_response(body) if request_idx < 2 else asyncio.sleep(600)

    mock_server.respond = stall_after_two_requests
    script = "import sys; sys.modules['torch'] = None; from rorqual.cli.main import main; sys.exit(main())"
    arguments = [*base_command, *SHORT_LEN_FLAGS, "--max-concurrency", 1, "--result-filename", "out.json"]
    command = [sys.executable, "-c", script, *map(str, arguments)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        wait_until(lambda: len(mock_server.bodies) == 3 or process.poll() is not None)
        process.send_signal(signum)
        _, stderr = process.communicate()

    assert "Traceback" not in stderr
    assert process.returncode == 128 + signal.SIGINT  # SIGTERM is handled as Ctrl-C is.
    result = json.loads((tmp_path / "out.json").read_text())
    assert result["completed"] == 2
    assert result["failed"] == 0
    assert result["interrupted"] is True


def test_a_real_server_gets_exact_lengths_and_caches_earlier_turns(run_bench, tmp_path):
    folder = write_chat_model(tmp_path / "model")
    with run_server(folder, "--max-model-len", 1024) as server:
        flags = ["--base-url", server.http.base_url, "--input-len", 40, "--output-len", 6]
        result = run_bench(*flags, "--random-prefix-len", 64)
        assert result["input_lens"] == [104] * 4
        assert result["output_lens"] == [6] * 4
        assert result["tokenizer_id"] == str(folder)

        # Without a tokenizer the history is token ids, so its length is exact.
        multi_turn_flags = [*flags, "--dataset-name", "multi_turn", "--num-turns", 2]
        result = run_bench(*multi_turn_flags, "--skip-tokenizer-init")
        assert result["input_lens"] == [40, 86] * 2
        assert [cached_len >= 32 for cached_len in result["cached_lens"]] == [False, True] * 2

        result = run_bench(*multi_turn_flags, "--backend", "openai-chat", "--seed", 1)
        assert result["completed"] == 4
        assert result["cached_lens"][1] >= 32
