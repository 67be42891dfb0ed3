"""How many tokens a second one HTTP process can stream, on each API and in each chat format.

The server is `rorqual serve`, with its gate, metrics, tokenizer and sockets. Only the worker is a stand-in, which adds
one token to every sequence in each step. The client counts bytes while it is timed, and checks the text afterwards.
"""

import argparse
import json
import re
import select
import selectors
import shutil
import socket
import subprocess
import sys
import tempfile
import threading
import time
from contextlib import ExitStack, contextmanager, suppress
from http.client import HTTPResponse
from io import BytesIO
from pathlib import Path
from types import SimpleNamespace

import psutil
import tokenizers

from rorqual.config import DEFAULT_MODEL, EngineConfig
from rorqual.engine import messages as frames
from rorqual.scheduler.messages import EngineCoreOutput, EngineLimits, EngineStats, SchedulerStats, SpecDecodeStats

PASSAGE = """The cache keeps a prefix for as long as its pages are free, so I should check `evict` first.

```python
def evict(pool, needed):
    while pool.free < needed:
        pool.release(pool.oldest())  # this ignores what a page costs to compute again
```

That explains the naïve result: 75 small requests erase a prefix of 100,000 tokens.
"""
DEEPSEEK_MARKERS = ["<｜begin▁of▁sentence｜>", "<｜end▁of▁sentence｜>", "<｜User｜>", "<｜Assistant｜>"]
DEEPSEEK_MARKERS += ["<think>", "</think>", "｜DSML｜"]
ROUTES = "chat/completions", "completions", "messages", "responses"
SCHEMA = {"type": "object", "properties": {"path": {"type": "string"}}}

# The server starts this file's `stand_in` where it would start the engine's worker.
WORKER = f"import runpy, sys; runpy.run_path({__file__!r})['stand_in'](int(sys.argv[1]))"
SERVER = f"""
from rorqual.cli.main import main
from rorqual.engine import process
assert process._WORKER
process._WORKER = {WORKER!r}
raise SystemExit(main())
"""


def stand_in(descriptor):
    """Plays the model's `script.json` to each full batch of sequences."""
    channel = socket.socket(fileno=descriptor)
    start = frames.COMMAND_DECODER.decode(frames.receive_frame(channel))
    script = json.loads((Path(start.folder.decode()) / "script.json").read_text())
    stats = EngineStats(SchedulerStats(0, 0, 0, 1, 0, 0), {}, {}, SpecDecodeStats())
    channel.sendall(frames.encode_frame(frames.EngineReady(EngineLimits(script["vocab_size"], 1 << 20, 20, ()), stats)))
    with suppress(EOFError, OSError):
        while True:
            ids = gather(channel, script["streams"])
            began = time.monotonic()
            for step, token in enumerate(script["tokens"], 1):
                reason = "length" if step == len(script["tokens"]) else None
                report = frames.encode_frame(
                    frames.EngineCoreOutputs([EngineCoreOutput(id, [token], reason) for id in ids], stats)
                )
                time.sleep(max(0.0, began + step * script["step_s"] - time.monotonic()))
                channel.sendall(report)


def gather(channel, count):
    """Waits for `count` sequences, and returns their ids."""
    ids = []
    while len(ids) < count:
        if not select.select([channel], [], [], 1)[0]:
            channel.sendall(frames.encode_frame(frames.Heartbeat()))
        elif isinstance(command := frames.COMMAND_DECODER.decode(frames.receive_frame(channel)), frames.AddRequests):
            ids += command.first_request.seeds
    return ids


def write_model(folder, source, chat_format, options):
    """Writes the text files of a checkpoint and the stand-in's script. Returns the text of a reply."""
    for name in ("config.json", "tokenizer_config.json"):
        shutil.copyfile(source / name, folder / name)
    tokenizer = tokenizers.Tokenizer.from_file(str(source / "tokenizer.json"))
    passage = tokenizer.encode(PASSAGE, add_special_tokens=False).ids
    tokens = [passage[step % len(passage)] for step in range(options.tokens)]
    if chat_format == "deepseek":
        tokenizer.add_tokens(DEEPSEEK_MARKERS)
        (folder / "config.json").write_text(json.dumps({"model_type": "deepseek_v4"}))
        tokens[len(tokens) // 2] = tokenizer.token_to_id("</think>")
    tokenizer.save(str(folder / "tokenizer.json"))
    script = {
        "tokens": tokens,
        "vocab_size": tokenizer.get_vocab_size(),
        "streams": options.streams,
        "step_s": options.step_ms / 1000,
    }
    (folder / "script.json").write_text(json.dumps(script))
    return tokenizer.decode(tokens)


@contextmanager
def serving(folder):
    command = [sys.executable, "-c", SERVER, "serve", str(folder), "--port", "0", "--disable-log-stats"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as server:
        try:
            for line in server.stderr:
                if found := re.search(r"Ready on .*:(\d+)", line):
                    break
                sys.stderr.write(line)
            else:
                raise SystemExit("The server did not start")
            # Unread, the pipe would hide the server's errors, and stall it once full.
            threading.Thread(target=sys.stderr.writelines, args=[server.stderr], daemon=True).start()
            yield psutil.Process(server.pid), int(found[1])
        finally:
            server.kill()


def request(route, tokens, with_tools):
    """A chat in DeepSeek's format offers a tool, as an agent's does, so every token passes the parser of calls."""
    messages = [{"role": "user", "content": "Why did the prefix leave the cache?"}]
    function = {"name": "read", "parameters": SCHEMA}
    body, tool = {
        "completions": ({"prompt": "Why?", "max_tokens": tokens}, None),
        "chat/completions": ({"messages": messages, "max_tokens": tokens}, {"type": "function", "function": function}),
        "messages": ({"messages": messages, "max_tokens": tokens}, {"name": "read", "input_schema": SCHEMA}),
        "responses": ({"input": messages, "max_output_tokens": tokens}, {"type": "function", **function}),
    }[route]
    if with_tools and tool:
        body["tools"] = [tool]
    data = json.dumps(body | {"stream": True})
    head = f"POST /v1/{route} HTTP/1.1\r\nHost: localhost\r\nConnection: close\r\nContent-Type: application/json"
    return f"{head}\r\nContent-Length: {len(data)}\r\n\r\n{data}".encode()


def stream_all(server, port, data, streams):
    """Returns the raw responses, and the wall and CPU seconds from the last one's headers to the last one's end."""
    with ExitStack() as stack:
        selector = stack.enter_context(selectors.DefaultSelector())
        received = [[] for _ in range(streams)]
        for pieces in received:
            connection = stack.enter_context(socket.create_connection(("127.0.0.1", port)))
            connection.sendall(data)
            pieces.append(connection.recv(1 << 16))
            if not pieces[0].startswith(b"HTTP/1.1 200"):
                raise SystemExit(pieces[0] + connection.recv(1 << 16))
            selector.register(connection, selectors.EVENT_READ, pieces)
        wall, cpu = time.perf_counter(), sum(server.cpu_times()[:2])
        while selector.get_map():
            for key, _ in selector.select():
                if piece := key.fileobj.recv(1 << 16):
                    key.data.append(piece)
                else:
                    selector.unregister(key.fileobj)
            time.sleep(0.002)  # waking for every write would take a core
        wall, cpu = time.perf_counter() - wall, sum(server.cpu_times()[:2]) - cpu
    return [b"".join(pieces) for pieces in received], wall, cpu


def texts_of(raw):
    """The text of each event that has any."""
    response = HTTPResponse(SimpleNamespace(makefile=lambda mode: BytesIO(raw)))
    response.begin()
    for line in response.read().splitlines():
        if not line.startswith(b"data: {"):
            continue
        event = json.loads(line.removeprefix(b"data: "))
        entry = event["choices"][0] if "choices" in event else event
        delta = entry.get("delta", entry if "choices" in event else {})
        if not isinstance(delta, str):
            delta = "".join(delta.get(key) or "" for key in ("reasoning", "thinking", "content", "text"))
        if delta:
            yield delta


def main():
    from rorqual.checkpoint.source import resolve_model

    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=DEFAULT_MODEL, help="whose tokenizer and chat template to use")
    parser.add_argument("--streams", type=int, default=256)
    parser.add_argument("--tokens", type=int, default=1000, help="in each stream")
    parser.add_argument("--step-ms", type=float, default=0, help="0 steps as fast as the server reads")
    parser.add_argument("--routes", nargs="+", choices=ROUTES, default=ROUTES)
    parser.add_argument("--formats", nargs="+", choices=["plain", "deepseek"], default=["plain", "deepseek"])
    options = parser.parse_args()
    source = resolve_model(EngineConfig(model=options.model, load_format="dummy"))
    total = options.streams * options.tokens

    print(f"{'format':10}{'route':18}{'tokens/s':>10}{'tokens/CPU-s':>14}{'events/token':>14}")
    for chat_format in options.formats:
        with tempfile.TemporaryDirectory() as folder:
            reply = write_model(Path(folder), source, chat_format, options)
            with serving(folder) as (server, port):
                for route in options.routes:
                    data = request(route, options.tokens, with_tools=chat_format == "deepseek")
                    responses, wall, cpu = stream_all(server, port, data, options.streams)
                    expected = reply if route == "completions" else reply.replace("</think>", "")
                    streams = [list(texts_of(response)) for response in responses]
                    assert all("".join(texts) == expected for texts in streams), "a stream's text is wrong"
                    events = sum(map(len, streams))
                    figures = f"{total / wall:10,.0f}{total / cpu:14,.0f}{events / total:14.3f}"
                    print(f"{chat_format:10}{route:18}{figures}", flush=True)


if __name__ == "__main__":
    main()
