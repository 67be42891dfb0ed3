"""Measures how many tokens a second one HTTP process can stream, on each API and in each chat format.

The server is `rorqual serve`, with its admission control, metrics, tokenizer and sockets. Only the engine core is a
stand-in. The client merely collects bytes while it is timed, and checks the text afterwards.
"""

import argparse
import json
import math
import selectors
import shutil
import socket
import sys
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack
from http.client import HTTPResponse
from io import BytesIO
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import msgspec
import psutil
import tokenizers

from benchmarks.results import Results
from benchmarks.scripted_engine import SCRIPT_NAME, Script
from benchmarks.servers import run_server
from rorqual.checkpoint.source import resolve_model
from rorqual.config import DEFAULT_MODEL, EngineConfig

PASSAGE = """The cache keeps a prefix for as long as its pages are free, so I should check `evict` first.

```python
def evict(pool, needed):
    while pool.free < needed:
        pool.release(pool.oldest())  # this ignores what a page costs to compute again
```

That explains the naïve result: 75 small requests erase a prefix of 100,000 tokens.
"""
DEEPSEEK_TOKENS = [
    "<｜begin▁of▁sentence｜>",
    "<｜end▁of▁sentence｜>",
    "<｜User｜>",
    "<｜Assistant｜>",
    "<think>",
    "</think>",
    "｜DSML｜",
]
ROUTES = ("chat/completions", "completions", "messages", "responses")
CHAT_FORMATS = ("plain", "deepseek")
TOOL_SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}}
READ_BYTES = 1 << 16
POLL_INTERVAL_S = 0.002  # A client that woke for every write would take a whole core from the server.


class Streams(NamedTuple):
    """The raw HTTP responses of one run. It is timed from the last response's headers to the end of all of them."""

    responses: list[bytes]
    wall_s: float
    server_cpu_s: float


def add_flags(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--model", default=DEFAULT_MODEL, help="the model whose tokenizer and chat template to use")
    parser.add_argument("--num-streams", type=int, default=256)
    parser.add_argument("--output-len", type=int, default=1000, help="tokens in each stream")
    parser.add_argument("--step-ms", type=float, default=0, help="the step time; 0 is as fast as the server reads")
    parser.add_argument("--routes", nargs="+", choices=ROUTES, default=ROUTES)
    parser.add_argument("--formats", nargs="+", choices=CHAT_FORMATS, default=CHAT_FORMATS)


def run(args: argparse.Namespace, results: Results) -> None:
    source = resolve_model(EngineConfig(model=args.model, load_format="dummy"))
    for chat_format in args.formats:
        with tempfile.TemporaryDirectory() as folder:
            reply = write_model_folder(Path(folder), source, chat_format, args)
            with run_server([folder], entry=("-m", "benchmarks.scripted_engine")) as (server, port):
                for route in args.routes:
                    request = encode_request(route, args.output_len, with_tools=chat_format == "deepseek")
                    streams = read_streams(server, port, request, args.num_streams)
                    expected_text = reply if route == "completions" else reply.replace("</think>", "")
                    num_events = check_streams(streams, expected_text)
                    num_tokens = args.num_streams * args.output_len
                    results.add(
                        case=f"{chat_format} {route}",
                        tokens_per_s=num_tokens / streams.wall_s,
                        # A very short run may end before the CPU clock ticks.
                        tokens_per_cpu_s=num_tokens / (streams.server_cpu_s or math.nan),
                        events_per_token=num_events / num_tokens,
                    )


def write_model_folder(folder: Path, source: Path, chat_format: str, args: argparse.Namespace) -> str:
    """Writes a checkpoint's text files and the stand-in's script into `folder`. Returns the text of a reply."""
    for name in ("config.json", "tokenizer_config.json"):
        shutil.copyfile(source / name, folder / name)
    tokenizer = tokenizers.Tokenizer.from_file(str(source / "tokenizer.json"))
    passage_ids = tokenizer.encode(PASSAGE, add_special_tokens=False).ids
    token_ids = [passage_ids[step % len(passage_ids)] for step in range(args.output_len)]
    if chat_format == "deepseek":
        tokenizer.add_tokens(DEEPSEEK_TOKENS)
        (folder / "config.json").write_text(json.dumps({"model_type": "deepseek_v4"}))
        token_ids[len(token_ids) // 2] = tokenizer.token_to_id("</think>")  # The first half is reasoning.
    tokenizer.save(str(folder / "tokenizer.json"))

    script = Script(
        token_ids=token_ids,
        vocab_size=tokenizer.get_vocab_size(),
        num_seqs=args.num_streams,
        step_s=args.step_ms / 1000,
    )
    (folder / SCRIPT_NAME).write_bytes(msgspec.json.encode(script))
    return tokenizer.decode(token_ids)


def encode_request(route: str, output_len: int, with_tools: bool) -> bytes:
    """Returns a raw HTTP request. If it offers a tool, as an agent's does, every token passes the tool call parser."""
    messages = [{"role": "user", "content": "Why did the prefix leave the cache?"}]
    function = {"name": "read", "parameters": TOOL_SCHEMA}
    match route:
        case "completions":
            body = {"prompt": "Why?", "max_tokens": output_len}
            tool = None
        case "chat/completions":
            body = {"messages": messages, "max_tokens": output_len}
            tool = {"type": "function", "function": function}
        case "messages":
            body = {"messages": messages, "max_tokens": output_len}
            tool = {"name": "read", "input_schema": TOOL_SCHEMA}
        case "responses":
            body = {"input": messages, "max_output_tokens": output_len}
            tool = {"type": "function", **function}
    if with_tools and tool:
        body["tools"] = [tool]

    encoded_body = json.dumps(body | {"stream": True})
    lines = [
        f"POST /v1/{route} HTTP/1.1",
        "Host: localhost",
        "Connection: close",
        "Content-Type: application/json",
        f"Content-Length: {len(encoded_body)}",
        "",
        encoded_body,
    ]
    return "\r\n".join(lines).encode()


def read_streams(server: psutil.Process, port: int, request: bytes, num_streams: int) -> Streams:
    with ExitStack() as stack:
        selector = stack.enter_context(selectors.DefaultSelector())
        chunks_by_stream = [[] for _ in range(num_streams)]
        for chunks in chunks_by_stream:
            connection = stack.enter_context(socket.create_connection(("127.0.0.1", port)))
            connection.sendall(request)
            chunks.append(connection.recv(READ_BYTES))
            if not chunks[0].startswith(b"HTTP/1.1 200"):
                sys.exit(chunks[0] + connection.recv(READ_BYTES))
            selector.register(connection, selectors.EVENT_READ, chunks)

        start_time = time.perf_counter()
        start_cpu_s = get_cpu_seconds(server)
        while selector.get_map():
            for key, _ in selector.select():
                if chunk := key.fileobj.recv(READ_BYTES):
                    key.data.append(chunk)
                else:
                    selector.unregister(key.fileobj)
            time.sleep(POLL_INTERVAL_S)
        wall_s = time.perf_counter() - start_time
        server_cpu_s = get_cpu_seconds(server) - start_cpu_s
    return Streams([b"".join(chunks) for chunks in chunks_by_stream], wall_s, server_cpu_s)


def get_cpu_seconds(process: psutil.Process) -> float:
    times = process.cpu_times()
    return times.user + times.system


def check_streams(streams: Streams, expected_text: str) -> int:
    """Checks the text of every stream, and returns the number of events that carried any text."""
    num_events = 0
    for response in streams.responses:
        texts = [text for text in map(get_event_text, parse_events(response)) if text]
        assert "".join(texts) == expected_text, "a stream's text is wrong"
        num_events += len(texts)
    return num_events


def parse_events(raw_response: bytes) -> Iterator[dict]:
    """Yields the JSON of each server-sent event in a raw HTTP response."""
    response = HTTPResponse(SimpleNamespace(makefile=lambda mode: BytesIO(raw_response)))
    response.begin()
    for line in response.read().splitlines():
        if line.startswith(b"data: {"):
            yield json.loads(line.removeprefix(b"data: "))


def get_event_text(event: dict) -> str:
    """Returns the reasoning and content that an event of any of the four APIs adds."""
    if "choices" in event:
        choice = event["choices"][0]
        delta = choice.get("delta", choice)
    else:
        delta = event.get("delta", {})
    if isinstance(delta, str):
        return delta
    return "".join(delta.get(key) or "" for key in ("reasoning", "thinking", "content", "text"))
