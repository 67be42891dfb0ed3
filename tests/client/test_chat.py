"""Tests `rorqual chat` against servers that play scripted replies."""

import asyncio
import itertools
import os
import pty
import re
import signal
import subprocess
import sys
import threading
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
from aiohttp import web

from rorqual.client import chat_client
from rorqual.client.chat_client import ChatClient
from rorqual.client.http import ServerError
from tests.support.checkpoints import write_deepseek_chat
from tests.support.cli import run_cli
from tests.support.mock_openai import MockServer, build_stream_response, format_event, reserve_port
from tests.support.scripted import run_scripted_server

CHAT_COMMAND = [sys.executable, "-m", "rorqual", "chat"]
TIMEOUT_S = 120
# This reply holds rich's markup and terminal control sequences, and ends with harmless characters that must survive.
HOSTILE_REPLY = "[bold]a[/] :smile: \x1b]0;title\x07\r\x9b2J\u2028\u202e\t中\n🐋\u200d\u00a0"
ESCAPED_REPLY = "[bold]a[/] :smile: \\x1b]0;title\\x07\\r\\x9b2J\\u2028\\u202e\t中\n🐋\u200d\u00a0"
LAST_CHUNK = {"choices": [{"delta": {"content": "Done"}, "finish_reason": "stop"}]}


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = write_deepseek_chat(tmp_path_factory.mktemp("v4"), "v4")
    with run_scripted_server(folder, max_model_len=512) as server:
        yield server


@pytest.fixture
def mock_server():
    with reserve_port() as bound_socket, MockServer(bound_socket).run() as server:
        yield server


@pytest.fixture
def chat_error(capsys):
    """Returns a function that sends one message, expects the command to fail in one line, and returns that line."""

    def run(url, *flags):
        status = run_cli("chat", "--url", url, "-q", "Hi", *flags)
        stdout, stderr = capsys.readouterr()
        assert status == 1
        assert stdout == ""
        assert stderr.count("\n") == 1
        return stderr

    return run


def run_chat_process(url, *flags, stdin):
    """Returns the exit status, standard output and standard error."""
    process = subprocess.run([*CHAT_COMMAND, "--url", url, *flags], input=stdin, capture_output=True, timeout=TIMEOUT_S)
    return process.returncode, process.stdout.decode(), process.stderr.decode()


class Terminal:
    """The user's side of a chat that runs on a pseudo-terminal."""

    def __init__(self, process, fd):
        self.process = process
        self.screen = ""  # Everything that the chat has shown so far.
        self._fd = fd
        self._num_prompts_answered = 0

    def wait_for(self, text, count=1):
        while self.screen.count(text) < count:
            self.screen += os.read(self._fd, 4096).decode()

    def type_at_next_prompt(self, keys):
        self._num_prompts_answered += 1
        self.wait_for("> ", count=self._num_prompts_answered)
        os.write(self._fd, keys)


@contextmanager
def chat_at_terminal(url):
    """Yields a `Terminal`. When the block ends, it presses Ctrl-D and expects a clean exit."""
    user_fd, chat_fd = pty.openpty()
    env = {name: value for name, value in os.environ.items() if name != "NO_COLOR"} | {"TERM": "xterm"}
    # A shell's background job ignores SIGINT, and the chat would inherit that.
    sigint_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    process = subprocess.Popen([*CHAT_COMMAND, "--url", url], stdin=chat_fd, stdout=chat_fd, stderr=chat_fd, env=env)
    signal.signal(signal.SIGINT, sigint_handler)
    os.close(chat_fd)
    try:
        terminal = Terminal(process, user_fd)
        yield terminal
        terminal.type_at_next_prompt(b"\x04")
        assert process.wait(TIMEOUT_S) == 0
    finally:
        process.kill()
        process.wait()
        os.close(user_fd)


@pytest.mark.parametrize("encoding", [pytest.param("utf-8-sig", marks=pytest.mark.slow), "utf-16"])
def test_each_piped_line_is_a_turn_and_only_answers_reach_stdout(server, encoding):
    server.set_replies(f"Hm\x1b.</think>{HOSTILE_REPLY}", "</think>Two")
    stdin = "één\r\n\r\nnext".encode(encoding)
    status, stdout, stderr = run_chat_process(server.url, "--system-prompt", "Be", stdin=stdin)

    assert status == 0
    assert stdout == f"{ESCAPED_REPLY}\nTwo\n"
    # The rate is optional, because a reply that arrives in one chunk has none.
    assert re.fullmatch(r"Hm\\x1b\.\n(\[\d+ tokens, ([\d.]+ tokens/s, )?first after .* 3 cached]\n){2}", stderr)
    assert re.search(f"Be<｜User｜>één<.*{re.escape(HOSTILE_REPLY)}<.*｜>next<", server.last_prompt)


@pytest.mark.parametrize(
    ("owned_by", "chunk_sizes", "rate"),
    [
        ("rorqual", [1, 1, 1], "1.0 tokens/s, "),
        ("rorqual", [50, 4, 1], "2.5 tokens/s, "),
        ("other", [1, 1, 1], "1.0 tokens/s, "),
        ("other", [50, 1], ""),
    ],
)
def test_the_rate_counts_the_tokens_after_the_first_chunk(
    mock_server, monkeypatch, capsys, owned_by, chunk_sizes, rate
):
    """One chunk arrives each second, and the last holds only the end-of-sequence token."""
    has_continuous_usage = owned_by == "rorqual"
    choices = [{"delta": {"content": "a"}} for _ in chunk_sizes[:-1]]
    choices.append({"delta": {}, "finish_reason": "stop"})
    chunks = [
        {"choices": [choice], "usage": {"completion_tokens": num_tokens} if has_continuous_usage else None}
        for choice, num_tokens in zip(choices, itertools.accumulate(chunk_sizes), strict=True)
    ]
    chunks.append({"usage": {"completion_tokens": sum(chunk_sizes)}})
    mock_server.model_list = {"data": [{"id": "m", "owned_by": owned_by}]}
    mock_server.respond = lambda body, request_idx: build_stream_response(*chunks)
    monkeypatch.setattr(chat_client, "time", SimpleNamespace(perf_counter=itertools.count().__next__))

    assert run_cli("chat", "--url", mock_server.url, "-q", "Hi") == 0
    assert ("continuous_usage_stats" in mock_server.bodies[0]["stream_options"]) == has_continuous_usage
    assert capsys.readouterr().err == f"[{sum(chunk_sizes)} tokens, {rate}first after 1.00 s]\n"


def test_a_quick_message_can_be_all_of_standard_input(server):
    server.set_replies("12345")
    flags = ["-q", "-", "--no-stats", "--reasoning-effort", "none", "--max-tokens", "2", "--temperature", "0"]
    status, stdout, stderr = run_chat_process(f"{server.url}/v1/", *flags, stdin=b"a\nb")

    assert status == 0
    assert stdout == "12\n"
    assert stderr == "The reply was cut off at the limit of tokens.\n"
    assert server.last_prompt.endswith("a\nb<｜Assistant｜></think>")
    assert server.last_sampling_params.temperature == 0


def test_at_a_terminal_reasoning_is_dim_and_a_refused_message_is_dropped(server):
    server.set_replies("\x1b[/]</think>Answer")
    with chat_at_terminal(server.url) as terminal:
        terminal.type_at_next_prompt(b"x" * 600 + b"\n")
        terminal.type_at_next_prompt(b"Hi\n")

    dim_text = "".join(re.findall(r"\x1b\[2m(.*?)\x1b\[0m", terminal.screen))
    assert "maximum context length" in dim_text
    assert r"\x1b[/]" in dim_text
    assert "first after" in dim_text
    assert "Answer" in terminal.screen
    assert "Answer" not in dim_text
    assert "xxx" not in server.last_prompt


def test_ctrl_c_during_a_reply_aborts_it_and_the_chat_goes_on(mock_server):
    was_disconnected = threading.Event()

    async def stall_after_one_token():
        response = web.StreamResponse()
        await response.prepare(mock_server.last_request)
        try:
            await response.write(format_event({"choices": [{"delta": {"content": "Partial"}}]}).encode())
            await asyncio.sleep(TIMEOUT_S)
        except asyncio.CancelledError:
            was_disconnected.set()
            raise

    def respond(body, request_idx):
        return stall_after_one_token() if request_idx == 0 else build_stream_response(LAST_CHUNK)

    mock_server.respond = respond
    with chat_at_terminal(mock_server.url) as terminal:
        terminal.type_at_next_prompt(b"first\n")
        terminal.wait_for("Partial")
        terminal.process.send_signal(signal.SIGINT)
        assert was_disconnected.wait(TIMEOUT_S)
        terminal.type_at_next_prompt(b"second\n")

    assert "Stopped." in terminal.screen
    assert "Done" in terminal.screen
    assert mock_server.bodies[1]["messages"] == [{"role": "user", "content": "second"}]


def test_a_closed_stdout_ends_the_chat_quietly(server):
    server.set_replies("</think>Answer")
    command = [*CHAT_COMMAND, "--url", server.url, "-q", "Hi"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as process:
        process.stdout.close()
        assert process.stderr.read() == b""
    assert process.returncode == 128 + signal.SIGPIPE


def test_an_unreachable_server_is_reported_in_one_line(chat_error):
    with reserve_port() as bound_socket:
        assert "no answer from" in chat_error(f"127.0.0.1:{bound_socket.getsockname()[1]}")


def test_an_unknown_model_is_reported_in_one_line(server, chat_error):
    assert "HTTP 404: there is no model" in chat_error(server.url, "--model-name", "other")


def test_a_url_that_names_a_route_points_to_the_flag(server, chat_error):
    assert "/v1/chat/completions/models (see --url)" in chat_error(f"{server.url}/v1/chat/completions")


def test_a_url_with_a_password_is_refused_without_showing_it(server, chat_error):
    error = chat_error(server.url.replace("//", "//user:secret@"))
    assert "--url must be like" in error
    assert "secret" not in error


@pytest.mark.parametrize(
    ("build_response", "message"),
    [
        (lambda text: web.Response(status=401, text=text), "HTTP 401: bad key *** (see --api-key)"),
        (lambda text: build_stream_response({"error": {"message": text}}), "error: bad key ***"),
    ],
    ids=["status", "stream"],
)
def test_a_key_that_the_server_quotes_is_hidden(mock_server, chat_error, build_response, message):
    mock_server.respond = lambda body, request_idx: build_response("bad key sk-hidden")
    assert message in chat_error(mock_server.url, "--api-key", "sk-hidden")
    assert mock_server.headers[0]["authorization"] == "Bearer sk-hidden"


def test_no_proxy_is_used_and_no_redirect_is_followed(mock_server, chat_error, monkeypatch):
    mock_server.respond = lambda body, request_idx: web.Response(status=307, headers={"location": "/elsewhere"})
    with reserve_port() as proxy_socket:
        for name in ("http_proxy", "HTTP_PROXY", "ALL_PROXY"):
            monkeypatch.setenv(name, f"http://127.0.0.1:{proxy_socket.getsockname()[1]}")
        for name in ("no_proxy", "NO_PROXY"):
            monkeypatch.delenv(name, raising=False)
        assert "HTTP 307" in chat_error(mock_server.url)
    assert mock_server.paths == ["/v1/models", "/v1/chat/completions"]


def test_a_reply_without_a_finish_reason_is_an_error(mock_server, chat_error):
    mock_server.respond = lambda body, request_idx: build_stream_response({"choices": [{"delta": {"content": ""}}]})
    assert "the stream ended before the reply did" in chat_error(mock_server.url)


def test_a_loading_server_is_waited_for(mock_server, capsys):
    mock_server.initial_503_headers = [{"Retry-After": "1"}]
    mock_server.respond = lambda body, request_idx: build_stream_response(LAST_CHUNK)
    assert run_cli("chat", "--url", mock_server.url, "-q", "Hi") == 0
    assert capsys.readouterr().out == "Done\n"


def test_keep_alives_do_not_put_off_the_timeout(mock_server):
    async def send_only_keep_alives(body, request_idx):
        response = web.StreamResponse()
        await response.prepare(mock_server.last_request)
        for _ in range(1000):
            await response.write(b": keep-alive\n\n")
            await asyncio.sleep(0.01)
        return response

    mock_server.respond = send_only_keep_alives
    with pytest.raises(ServerError, match="no answer from"):
        client = ChatClient(mock_server.url, api_key="", model=None, timeout_s=0.2)
        client.chat([{"role": "user", "content": "Hi"}], options={})


def test_a_silent_server_times_out(mock_server):
    mock_server.respond = lambda body, request_idx: asyncio.sleep(TIMEOUT_S)
    with pytest.raises(ServerError, match="no answer from"):
        client = ChatClient(mock_server.url, api_key="", model=None, timeout_s=0.2)
        client.chat([{"role": "user", "content": "Hi"}], options={})
