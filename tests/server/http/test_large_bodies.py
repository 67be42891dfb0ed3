"""Tests that large bodies are parsed and tokenized in their own threads.

`python -m benchmarks noisy-neighbors` measures how much that protects other requests.
"""

import asyncio
import json
import threading

import pytest

from rorqual.server.http.context import REQUEST_CONTEXT, RequestContext
from rorqual.server.http.threads import BodySizeExecutor
from tests.support.servers import JSON_HEADERS

CHAT = {"messages": [{"role": "user", "content": "a", "name": None}]}
LARGE_BODY_BYTES = 300_000
SMALL_BODY_BYTES = 100


@pytest.mark.parametrize(
    ("path", "body"),
    [
        ("/tokenize", json.dumps(CHAT)),
        ("/v1/messages/count_tokens", '{"messages": [{"role": "user", "content": "a"}]}'),
        ("/v1/chat/completions", json.dumps(CHAT | {"max_tokens": 3, "temperature": 0})),
        ("/v1/chat/completions", json.dumps(CHAT | {"temprature": 1})),
        ("/v1/chat/completions", '{"messages": [{"role": "user", "content": [{"type": "text"}]}]}'),
        pytest.param("/v1/completions", '{"prompt": [5], "max_tokens": ' + "9" * 5000 + "}", id="huge integer"),
        ("/v1/responses", "[]"),
        ("/v1/responses", "null"),
        ("/v1/messages", "{]"),
    ],
)
def test_padding_a_body_does_not_change_the_response(server, path, body):
    small = server.http.post(path, content=body, headers=JSON_HEADERS)
    large = server.http.post(path, content=body.ljust(LARGE_BODY_BYTES), headers=JSON_HEADERS)
    assert large.status_code == small.status_code
    if "choices" in small.json():
        # The id and the creation time of a completion differ.
        assert large.json()["choices"] == small.json()["choices"]
    else:
        assert large.json() == small.json()


def test_blocked_threads_do_not_delay_a_small_request():
    """Forty large and forty small bodies block their threads, as huge prompts and costly grammars would."""
    release = threading.Event()
    started_sizes = []

    def block(body_bytes):
        started_sizes.append(body_bytes)
        release.wait()

    async def run_in_request(function, body_bytes):
        REQUEST_CONTEXT.set(RequestContext(arrival_time=0, body_bytes=body_bytes))
        return await asyncio.to_thread(function, body_bytes)

    async def main():
        asyncio.get_running_loop().set_default_executor(BodySizeExecutor())
        sizes = [LARGE_BODY_BYTES, SMALL_BODY_BYTES] * 40
        blocked = asyncio.gather(*(run_in_request(block, size) for size in sizes))
        try:
            # All the small bodies start, but only two of the large ones.
            while len(started_sizes) < 40 + 2:
                await asyncio.sleep(0.001)
            assert await run_in_request(str, SMALL_BODY_BYTES) == str(SMALL_BODY_BYTES)
            assert started_sizes.count(LARGE_BODY_BYTES) == 2
        finally:
            release.set()
        await blocked

    asyncio.run(main())
