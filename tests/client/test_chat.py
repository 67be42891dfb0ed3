"""`rorqual chat`, as a process, before a server that plays scripts."""

import json
import os
import pty
import re
import socket
import subprocess
import sys
from itertools import accumulate, count
from types import SimpleNamespace

import httpx
import pytest

from rorqual.client.chat import TerminalChat
from rorqual.client.connection import Connection
from tests.support.checkpoints import write_deepseek_chat
from tests.support.scripted import run_scripted_server

COMMAND = [sys.executable, "-m", "rorqual", "chat"]
HOSTILE = "[bold]a[/] :smile: \x1b]0;title\x07\r\x9b2J\u2028\u202e\t中\n🐋"
DEFUSED = "[bold]a[/] :smile: \\x1b]0;title\\x07\\r\\x9b2J\\u2028\\u202e\t中\n🐋"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    with run_scripted_server(write_deepseek_chat(tmp_path_factory.mktemp("v4"), "v4"), max_model_len=512) as server:
        yield server


def chat(url, *flags, input=b""):
    done = subprocess.run([*COMMAND, "--url", url, *flags], input=input, capture_output=True, timeout=120)
    return done.returncode, done.stdout.decode(), done.stderr.decode()


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_each_piped_line_is_a_turn_and_only_answers_reach_the_output(server, encoding):
    server.set_replies(f"Hm\x1b.</think>{HOSTILE}", "</think>Two")
    status, out, err = chat(server.url, "--system-prompt", "Be", input="één\r\n\r\nnext".encode(encoding))
    assert (status, out) == (0, f"{DEFUSED}\nTwo\n")
    # A reply that arrives in one event has no rate.
    assert re.fullmatch(r"Hm\\x1b\.\n(\[\d+ tokens, ([\d.]+ tokens/s, )?first after .* 3 cached]\n){2}", err)
    assert re.search(f"Be<｜User｜>één<.*{re.escape(HOSTILE)}<.*｜>next<", server.prompt)


@pytest.mark.parametrize(
    ("owner", "sizes", "rate"),
    [
        ("rorqual", [1, 1, 1], "1.0 tokens/s, "),
        ("rorqual", [50, 4, 1], "2.5 tokens/s, "),
        ("other", [1, 1, 1], "1.0 tokens/s, "),
        ("other", [50, 1], ""),
    ],
)
def test_the_rate_counts_the_tokens_after_the_first_event(monkeypatch, capsys, owner, sizes, rate):
    """An event of each size comes every second, and the last holds only the end token."""

    def answer(_, request):
        if request.method == "GET":
            return httpx.Response(200, json={"data": [{"id": "m", "owned_by": owner}]})
        continuous = "continuous_usage_stats" in json.loads(request.content)["stream_options"]
        assert continuous == (owner == "rorqual")
        choices = [{"delta": {"content": "a"}} for _ in sizes[1:]] + [{"delta": {}, "finish_reason": "stop"}]
        chunks = [
            {"choices": [choice], "usage": {"completion_tokens": total} if continuous else None}
            for choice, total in zip(choices, accumulate(sizes), strict=True)
        ]
        chunks.append({"usage": {"completion_tokens": sum(sizes)}})
        return httpx.Response(200, text="".join(f"data: {json.dumps(chunk)}\n\n" for chunk in chunks))

    monkeypatch.setattr(httpx.HTTPTransport, "handle_request", answer)
    clock = SimpleNamespace(perf_counter=count().__next__, monotonic=lambda: 0)
    monkeypatch.setattr("rorqual.client.connection.time", clock)
    TerminalChat(Connection("127.0.0.1", "", None, None), None, {}, stats=True).say("Hi")
    assert capsys.readouterr().err == f"[{sum(sizes)} tokens, {rate}first after 1.00 s]\n"


def test_a_quick_message_can_be_all_of_the_input(server):
    server.set_replies("12345")
    flags = "-q", "-", "--no-stats", "--reasoning-effort", "none", "--max-tokens", "2", "--temperature", "0"
    result = chat(f"{server.url}/v1/", *flags, input=b"a\nb")
    assert result == (0, "12\n", "The reply was cut off at the limit of tokens.\n")
    assert server.prompt.endswith("a\nb<｜Assistant｜></think>") and server.sampling.temperature == 0


def test_at_a_terminal_reasoning_is_dim_and_a_refusal_loses_only_its_message(server):
    server.set_replies("\x1b[/]</think>Answer")
    screen, terminal = pty.openpty()
    env = {name: value for name, value in os.environ.items() if name != "NO_COLOR"} | {"TERM": "xterm"}
    process = subprocess.Popen(
        [*COMMAND, "--url", server.url], stdin=terminal, stdout=terminal, stderr=terminal, env=env
    )
    os.close(terminal)
    shown = ""
    for prompts, keys in enumerate([b"x" * 600 + b"\n", b"Hi\n", b"\x04"], 1):
        while shown.count("> ") < prompts:
            shown += os.read(screen, 4096).decode()
        os.write(screen, keys)
    assert process.wait() == 0
    os.close(screen)
    dim = "".join(re.findall(r"\x1b\[2m(.*?)\x1b\[0m", shown))
    assert "maximum context length" in dim and r"\x1b[/]" in dim and "first after" in dim
    assert "Answer" in shown and "Answer" not in dim and "xxx" not in server.prompt


def test_a_reader_that_leaves_ends_the_chat_quietly(server):
    server.set_replies("</think>Answer")
    process = subprocess.Popen(
        [*COMMAND, "--url", server.url, "-q", "Hi"], stdout=subprocess.PIPE, stderr=subprocess.PIPE
    )
    process.stdout.close()
    assert (process.stderr.read(), process.wait()) == (b"", 141)


def test_failures_are_one_line(server):
    with socket.socket() as closed:  # bound, so that the port is ours, but not listening
        closed.bind(("127.0.0.1", 0))
        cases = {
            "no answer from": [f"127.0.0.1:{closed.getsockname()[1]}"],
            "HTTP 404: there is no model": [server.url, "--model-name", "other"],
            "/v1/chat/completions/models (see --url)": [f"{server.url}/v1/chat/completions"],
            "--url must be like": [server.url.replace("//", "//user:secret@")],
        }
        for reason, flags in cases.items():
            status, out, err = chat(*flags, "-q", "Hi")
            assert (status, out, err.count("\n")) == (1, "", 1) and reason in err and "secret" not in err
