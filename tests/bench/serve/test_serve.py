"""`rorqual bench serve`, against scripted servers and against ours."""

import asyncio
import json
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from itertools import pairwise

import pytest
from aiohttp import web

from rorqual.cli.main import main
from tests.support.servers import run_server, wait_until, write_chat_model
from tests.support.tokenizers import write_tokenizer

SMALL = ["--input-len", 5, "--output-len", 3]
USAGE = {"prompt_tokens": 7, "completion_tokens": 3, "prompt_tokens_details": {"cached_tokens": 2}}


def stream(*chunks, done=True):
    text = "".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks) + "data: [DONE]\n\n" * done
    return web.Response(text=text, content_type="text/event-stream")


def words(body, usage=USAGE):
    choices = [{"delta": {"content": text}} if "messages" in body else {"text": text} for text in (" a", " b", " c")]
    return stream(*({"choices": [choice]} for choice in choices), {"choices": [], "usage": usage})


class Mock:
    """A server with no /health. `script` answers the nth request; `metrics` holds the successive readings."""

    def __init__(self):
        self.requests, self.paths, self.headers, self.metrics = [], [], [], []
        self.models = {"data": [{"id": "mock"}]}
        self.refusals = []  # the headers of each 503 that comes before it serves
        self.script = lambda body, n: words(body)

    async def handle(self, request):
        self.paths.append(request.path)
        if self.refusals:
            return web.json_response({"error": {"message": "not now"}}, status=503, headers=self.refusals.pop(0))
        if request.method == "POST":
            self.headers.append(request.headers)
            self.requests.append(body := await request.json())
            answer = self.script(body, len(self.requests) - 1)
            return await answer if asyncio.iscoroutine(answer) else answer
        if request.path == "/v1/models" and self.models:
            return web.json_response(self.models)
        if request.path == "/metrics" and self.metrics:
            return web.Response(text=self.metrics.pop(0))
        return web.Response(status=404)

    @contextmanager
    def running(self, listener):
        async def start():
            runner = web.ServerRunner(web.Server(self.handle, handler_cancellation=True))
            await runner.setup()
            await web.SockSite(runner, listener, backlog=1024).start()
            return runner

        loop = asyncio.new_event_loop()
        runner = loop.run_until_complete(start())
        (thread := threading.Thread(target=loop.run_forever)).start()
        try:
            yield
        finally:
            asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
            loop.call_soon_threadsafe(loop.stop)
            thread.join()
            loop.close()


@pytest.fixture
def listener():
    """A port of our own, which refuses connections until it listens."""
    with socket.socket() as bound:
        bound.bind(("127.0.0.1", 0))
        yield bound


@pytest.fixture
def mock(listener):
    with (server := Mock()).running(listener):
        yield server


@pytest.fixture
def command(listener, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("OPENAI_API_KEY", raising=False)
    start = ["bench", "serve", "--port", listener.getsockname()[1], "--num-prompts", 4]
    return lambda *flags: list(map(str, [*start, *flags]))


@pytest.fixture
def bench(command, tmp_path):
    def run(*flags):
        assert main(command("--result-filename", "out.json", "--save-detailed", *flags)) == 0
        return json.loads((tmp_path / "out.json").read_text(), parse_constant=pytest.fail)

    return run


@pytest.fixture
def refusal(command, capsys):
    def run(*flags):
        assert main(command(*flags)) == 1
        [line] = [line for line in capsys.readouterr().err.splitlines() if line.startswith("rorqual: error: ")]
        return line

    return run


def test_the_file_has_vllms_keys_and_the_servers_counts(mock, bench, capsys):
    result = bench(*SMALL, "--label", "x", "--metadata", "tp=2", "gpu=H100", "completed=0", "--goodput", "ttft:1e9")
    expected = {"backend": "openai", "endpoint_type": "openai", "label": "x", "model_id": "mock", "tokenizer_id": None}
    expected |= {"num_prompts": 4, "request_rate": "inf", "burstiness": 1.0, "max_concurrency": None, "tp": "2"}
    expected |= {"completed": 4, "failed": 0, "total_input_tokens": 28, "total_output_tokens": 12}
    expected |= {"total_cached_tokens": 8, "generated_texts": [" a b c"] * 4, "errors": [""] * 4}
    expected |= {"benchmark": "serve", "model": "mock", "gpu": "H100", "interrupted": False}
    assert {key: result[key] for key in expected} == expected
    assert result["request_goodput"] == result["request_throughput"] == 4 / result["duration"]
    assert result["total_token_throughput"] == 40 / result["duration"]
    names = {f"{a}_{b}_ms" for a in ("mean", "median", "std", "p99") for b in ("ttft", "tpot", "itl")}
    assert {key for key in result if key.endswith("_ms") or key.startswith("spec_")} == names
    assert [len(gaps) for gaps in result["itls"]] == [2] * 4
    assert "Successful requests:" in capsys.readouterr().out
    assert {(len(body["prompt"].split()), body["max_tokens"], body["ignore_eos"]) for body in mock.requests} == {
        (5, 3, True)
    }


def test_sampling_flags_reach_the_body_and_warm_ups_are_not_counted(mock, bench):
    extra = '{"top_k": 9, "stream_options": null}'
    flags = ["--temperature", 0, "--top-k", 3, "--extra-body", extra, "--no-ignore-eos", "--num-warmups", 2]
    result = bench(*SMALL, *flags, "--model", "real", "--served-model-name", "alias", "--trust-remote-code")
    assert (result["completed"], result["model_id"]) == (4, "real")
    assert len({body.pop("prompt") for body in mock.requests}) == 6
    assert mock.requests == [{"model": "alias", "max_tokens": 3, "stream": True, "temperature": 0, "top_k": 9}] * 6


@pytest.mark.parametrize(
    ("tail", "flags", "path"),
    [
        ("/", [], "/v1/completions"),
        ("/v1/", ["--backend", "vllm"], "/v1/completions"),
        ("/v1", ["--backend", "openai-chat"], "/v1/chat/completions"),
        ("/v1", ["--endpoint", "/chat/completions"], "/v1/chat/completions"),
    ],
)
def test_base_urls_as_people_write_them(mock, bench, listener, tail, flags, path):
    assert bench(*SMALL, "--base-url", f"http://127.0.0.1:{listener.getsockname()[1]}{tail}", *flags)["completed"] == 4
    assert set(mock.paths) == {"/v1/models", "/metrics", path}


def test_without_usage_lengths_come_from_the_tokenizer_or_the_chunks(mock, bench, tmp_path):
    mock.script = lambda body, n: words(body, usage=None)
    result = bench(*SMALL)
    assert (result["input_lens"], result["output_lens"], result["total_cached_tokens"]) == ([5] * 4, [3] * 4, None)
    assert bench(*SMALL, "--tokenizer", write_tokenizer(tmp_path / "bytes"))["output_lens"] == [6] * 4


@pytest.mark.parametrize("backend", ["openai", "openai-chat"])
def test_each_turn_holds_the_history(mock, bench, backend):
    flags = ["--dataset-name", "multi-turn", "--num-turns", 3, "--num-prompts", 5, "--max-concurrency", 1]
    assert bench(*SMALL, *flags, "--backend", backend)["completed"] == 5
    key = "prompt" if backend == "openai" else "messages"
    reply = " a b c" if backend == "openai" else [{"role": "assistant", "content": " a b c"}]
    prompts = [body[key] for body in mock.requests]
    continued = [later[: len(earlier + reply)] == earlier + reply for earlier, later in pairwise(prompts)]
    assert continued == [True, True, False, True]


def test_a_failed_turn_ends_only_its_own_conversation(mock, bench):
    mock.script = lambda body, n: web.Response(status=500) if n == 0 else words(body)
    result = bench(*SMALL, "--dataset-name", "multi_turn", "--num-turns", 2, "--max-concurrency", 1)
    assert result["errors"] == ["HTTP 500: Internal Server Error", "not sent, because an earlier turn failed", "", ""]


def test_failures_are_counted_and_named_while_the_rest_go_on(mock, bench, capsys):
    token = {"choices": [{"text": "a"}]}
    answers = [
        web.json_response({"error": {"message": "too long"}}, status=400),
        stream(token, {"error": {"message": "out of memory"}}),
        stream(token, done=False),
        web.Response(status=307, headers={"location": "/elsewhere"}),
    ]
    mock.script = lambda body, n: answers[n] if n < 4 else words(body)
    result = bench(*SMALL, "--num-prompts", 6, "--max-concurrency", 1)
    assert [result[key] for key in ("completed", "failed", "total_input_tokens", "total_output_tokens")] == [
        2,
        4,
        14,
        6,
    ]
    out = capsys.readouterr().out
    assert all(cause in out for cause in ("HTTP 400: too long", "out of memory", "ended before", "HTTP 307"))
    assert "/elsewhere" not in mock.paths


def test_a_run_that_only_fails_stops_early(mock, refusal):
    mock.script = lambda body, n: web.json_response({"detail": "no such model"}, status=404)
    assert "HTTP 404: no such model" in refusal(*SMALL, "--num-prompts", 10_000, "--request-rate", 100)
    assert len(mock.requests) < 10_000


@pytest.mark.parametrize("streams", [3, 300])
def test_streams_run_side_by_side_up_to_the_limit(mock, bench, streams):
    barrier = asyncio.Barrier(streams)

    async def together(body, n):
        await asyncio.wait_for(barrier.wait(), 60)
        return words(body)

    mock.script = together
    result = bench(*SMALL, *(["--num-prompts", 9, "--max-concurrency", 3] if streams == 3 else ["--num-prompts", 300]))
    assert (result["failed"], result["max_concurrent_requests"]) == (0, streams)


def test_no_secret_is_saved_or_shown(mock, bench, monkeypatch, capsys, caplog):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-hidden")
    mock.script = lambda body, n: words(body) if n else web.Response(status=401, text="bad: sk-hidden, t=hidden")
    result = bench(*SMALL, "--header", "X-Token=t=hidden", "--extra-body", '{"key": "hidden"}')
    assert (mock.headers[0]["authorization"], mock.headers[0]["x-token"]) == ("Bearer sk-hidden", "t=hidden")
    assert result["error_counts"] == {"HTTP 401: bad: ***, ***": 1}
    assert "hidden" not in json.dumps(result) + "".join(capsys.readouterr()) + caplog.text


@pytest.mark.parametrize("prefix", ["vllm", "rorqual"])
def test_speculation_is_the_change_in_the_counters(mock, bench, prefix):
    def reading(drafts, drafted, accepted, *by_position):
        counts = {"drafts": drafts, "draft_tokens": drafted, "accepted_tokens": accepted}
        lines = [f'{name}_total{{engine="{e}"}} {count / 2}' for name, count in counts.items() for e in (0, 1)]
        lines += [f'accepted_tokens_per_pos_total{{position="{n}"}} {c}.0' for n, c in enumerate(by_position)][::-1]
        return "".join(f"{prefix}:spec_decode_num_{line}\n" for line in [*lines, "drafts_created 1e9"]) + "not{metrics"

    mock.metrics = [reading(10, 20, 4, 3, 1), reading(20, 40, 16, 11, 5), *[reading(20, 40, 16)] * 2]
    assert {key.removeprefix("spec_decode_"): value for key, value in bench(*SMALL).items() if "spec_" in key} == {
        "acceptance_rate": 60.0,
        "acceptance_length": 2.2,
        "num_drafts": 10,
        "draft_tokens": 20,
        "accepted_tokens": 12,
        "per_position_acceptance_rates": [0.8, 0.4],
    }
    assert "spec_decode_num_drafts" not in bench(*SMALL)


def test_file_names_appending_and_ramps(mock, command, tmp_path):
    ramp = ["--ramp-up-strategy", "linear", "--ramp-up-start-rps", 100, "--ramp-up-end-rps", 400]
    assert main(command(*SMALL, *ramp, "--burstiness", "inf", "--max-concurrency", 2, "--result-dir", "a/b")) == 0
    [path] = tmp_path.glob("a/b/openai-ramp-up-linear-100qps-400qps-concurrency2-mock-*.json")
    path.write_text(path.read_text().rstrip())  # as vLLM leaves it
    assert main(command(*SMALL, "--append-result", "--result-filename", path)) == 0
    first, second = map(json.loads, path.read_text().splitlines())
    assert [event["rps"] for event in first["rps_change_events"]] == [100, 200, 300, 400]
    assert (first["burstiness"], second["completed"], "ttfts" in second) == ("inf", 4, False)


def test_what_would_spoil_a_run_is_found_before_it(mock, refusal, tmp_path):
    (tmp_path / "file").touch()
    assert "cannot be written" in refusal("--result-dir", "file/x")
    assert "tokenizer.json is missing" in refusal("--tokenizer", tmp_path)
    mock.models = None
    assert "pass --model" in refusal()
    assert mock.requests == []


@pytest.mark.parametrize("flags", [[], ["--model", "mock"]])
def test_a_loading_server_is_waited_for(bench, mock, flags):
    mock.refusals = [{"Retry-After": "1"}] * 2
    result = bench(*SMALL, *flags)
    assert (result["completed"], result["failed"]) == (4, 0)


def test_a_server_that_fails_while_loading_is_an_error(refusal, mock):
    mock.refusals = [{"Retry-After": "1"}, {}]
    assert "HTTP 503: not now" in refusal("--model", "mock")


def test_a_second_run_keeps_the_first_result(bench, mock, tmp_path):
    first = bench(*SMALL, "--label", "first", "--tokenizer-mode", "deepseek_v4")
    assert bench(*SMALL, "--label", "second")["label"] == "second"
    assert json.loads((tmp_path / "out.1.json").read_text()) == first


def test_an_absent_server_is_an_error_unless_it_is_waited_for(bench, refusal, listener, monkeypatch):
    assert "no server is ready" in refusal("--model", "mock")
    sleep = asyncio.sleep
    with ExitStack() as stack, ThreadPoolExecutor() as pool:

        async def start_server(seconds):
            monkeypatch.setattr(asyncio, "sleep", sleep)
            pool.submit(stack.enter_context, Mock().running(listener)).result()

        monkeypatch.setattr(asyncio, "sleep", start_server)
        assert bench(*SMALL, "--ready-check-timeout-sec", 60)["completed"] == 4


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
def test_bad_flags_are_refused_by_name(refusal, listener, flags):
    message = refusal(*flags.format(port=listener.getsockname()[1]).split())
    assert flags.split()[0] in message and "hidden" not in message


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_an_interrupt_keeps_what_finished_and_torch_is_never_imported(mock, command, tmp_path, number):
    mock.script = lambda body, n: words(body) if n < 2 else asyncio.sleep(600)
    code = "import sys; sys.modules['torch'] = None; from rorqual.cli.main import main; sys.exit(main())"
    flags = command(*SMALL, "--max-concurrency", 1, "--result-filename", "out.json")
    with subprocess.Popen([sys.executable, "-c", code, *flags], stderr=subprocess.PIPE, text=True) as process:
        wait_until(lambda: len(mock.requests) == 3 or process.poll() is not None)
        process.send_signal(number)
        assert "Traceback" not in process.communicate()[1]
    result = json.loads((tmp_path / "out.json").read_text())
    assert (process.returncode, result["completed"], result["failed"], result["interrupted"]) == (130, 2, 0, True)


def test_our_server(bench, tmp_path):
    with run_server(write_chat_model(tmp_path / "model"), "--max-model-len", 1024) as server:
        flags = ["--base-url", server.http.base_url, "--input-len", 40, "--output-len", 6]
        result = bench(*flags, "--random-prefix-len", 64)
        assert (result["input_lens"], result["output_lens"]) == ([104] * 4, [6] * 4)
        assert result["tokenizer_id"] == str(tmp_path / "model")

        turns = [*flags, "--dataset-name", "multi_turn", "--num-turns", 2]
        result = bench(*turns, "--skip-tokenizer-init")  # so the history is token ids, and its length exact
        assert result["input_lens"] == [40, 86] * 2
        assert [cached >= 32 for cached in result["cached_lens"]] == [False, True] * 2
        result = bench(*turns, "--backend", "openai-chat", "--seed", 1)
        assert result["completed"] == 4 and result["cached_lens"][1] >= 32
