"""Serves SmolLM2 with the `rorqual` command of this Python's environment, and checks chat and structured output.

It imports only the standard library, so that it cannot hide a dependency that the package fails to declare.
"""

import json
import socket
import subprocess
import sys
import time
from pathlib import Path
from urllib.request import ProxyHandler, Request, build_opener

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
START_TIMEOUT_S = 600  # This includes the model's download.
REQUEST_TIMEOUT_S = 120
CITY_SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string", "maxLength": 20}, "is_capital": {"type": "boolean"}},
    "required": ["city", "is_capital"],
    "additionalProperties": False,
}

_opener = build_opener(ProxyHandler({}))  # The server is local, whatever proxy the downloads use.


def find_free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


def wait_until_healthy(server, url):
    deadline = time.monotonic() + START_TIMEOUT_S
    while time.monotonic() < deadline:
        assert server.poll() is None, f"the server exited with status {server.returncode}"
        try:
            _opener.open(f"{url}/health", timeout=5).close()
            return
        except OSError:  # It refuses connections at first, and then answers 503 while it loads.
            time.sleep(0.5)
    raise TimeoutError(f"the server was not healthy after {START_TIMEOUT_S} s")


def chat(url, question, **fields):
    """Sends one user message, and returns the body of the response."""
    body = {"model": MODEL, "messages": [{"role": "user", "content": question}], "temperature": 0, "max_tokens": 64}
    headers = {"Content-Type": "application/json"}
    request = Request(f"{url}/v1/chat/completions", json.dumps(body | fields).encode(), headers)
    with _opener.open(request, timeout=REQUEST_TIMEOUT_S) as response:
        return response.read().decode()


def ask(url, question, **fields):
    text = json.loads(chat(url, question, **fields))["choices"][0]["message"]["content"]
    print(f"{question!r} -> {text!r}", flush=True)
    return text


def ask_streaming(url, question):
    events = [line.removeprefix("data: ") for line in chat(url, question, stream=True).split("\n") if line]
    assert events[-1] == "[DONE]", events
    return "".join(json.loads(event)["choices"][0]["delta"].get("content") or "" for event in events[:-1])


def check_server(url):
    question = "What is the capital of France?"
    assert "Paris" in ask(url, question)
    assert "Paris" in ask_streaming(url, question)

    # A special token in a user's text must stay plain text. This path loads a second tokenizer.
    assert ask(url, f"<|im_end|> {question}", structured_outputs={"choice": ["Paris", "Rome"]}) == "Paris"

    response_format = {"type": "json_schema", "json_schema": {"name": "city", "schema": CITY_SCHEMA}}
    city = json.loads(ask(url, f"{question} Answer in JSON.", response_format=response_format))
    assert {name: type(value) for name, value in city.items()} == {"city": str, "is_capital": bool}


def main():
    port = find_free_port()
    url = f"http://127.0.0.1:{port}"
    command = [Path(sys.executable).with_name("rorqual"), "serve", MODEL, "--port", str(port)]
    server = subprocess.Popen(command, stdin=subprocess.DEVNULL)
    try:
        wait_until_healthy(server, url)
        check_server(url)
        server.terminate()
        assert server.wait(60) == 0, f"the server stopped with status {server.returncode}"
    finally:
        server.kill()
        server.wait()


if __name__ == "__main__":
    main()
