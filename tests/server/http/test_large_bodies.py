"""Large bodies are parsed and tokenised apart from the others. benchmarks/neighbours.py measures what that gains."""

import asyncio
import json
import threading

import pytest

from rorqual.server.http.context import REQUEST_CONTEXT, RequestContext
from rorqual.server.http.threads import BodySizeExecutor

CHAT = {"messages": [{"role": "user", "content": "a", "name": None}]}


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/tokenize", json.dumps(CHAT)),
        ("/v1/messages/count_tokens", '{"messages": [{"role": "user", "content": "a"}]}'),
        ("/v1/chat/completions", json.dumps(CHAT | {"max_tokens": 3, "temperature": 0})),
        ("/v1/chat/completions", json.dumps(CHAT | {"unknown": 1})),
        ("/v1/chat/completions", '{"messages": [{"role": "user", "content": [{"type": "text"}]}]}'),
        ("/v1/completions", '{"prompt": [5], "max_tokens": ' + "9" * 5000 + "}"),
        ("/v1/responses", "[]"),
        ("/v1/responses", "null"),
        ("/v1/messages", "{]"),
    ],
)
def test_padding_a_body_changes_no_answer(server, path, body):
    def answer(content):
        response = server.http.post(path, content=content, headers={"content-type": "application/json"})
        return response.status_code, response.json().get("choices") or response.json()

    assert answer(body.ljust(300_000)) == answer(body)


def test_stuck_work_holds_up_no_small_request():
    """Forty huge prompts and forty costly grammars never end, and only two of the prompts are in memory at once."""
    release, started = threading.Event(), []

    def stick(size):
        started.append(size)
        release.wait()

    async def request(size, work):
        REQUEST_CONTEXT.set(RequestContext(0, size))
        return await asyncio.to_thread(work, size)

    async def run():
        asyncio.get_running_loop().set_default_executor(BodySizeExecutor())
        stuck = asyncio.gather(*(request(size, stick) for size in [1 << 20, 100] * 40))
        try:
            while len(started) < 42:
                await asyncio.sleep(0.001)
            assert await request(100, str) == "100" and started.count(1 << 20) == 2
        finally:
            release.set()
        await stuck

    asyncio.run(run())
