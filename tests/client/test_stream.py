"""Tests the parser of streamed replies, without a server."""

import asyncio

import pytest

from rorqual.client.stream import StreamError, read_chunks

TOKEN_EVENT = b'data: {"choices": [{"text": "a"}]}\n\n'


def read_all_chunks(data):
    async def body():
        yield data

    async def read():
        return [chunk async for chunk in read_chunks(body())]

    return asyncio.run(read())


@pytest.mark.parametrize(
    ("ending", "message"),
    [
        (b'data: {"object": "error", "message": "full"}\n\ndata: [DONE]\n\n', "error: full"),
        (b"event: error\ndata: full\n\ndata: [DONE]\n\n", "error: full"),
        (b'error: {"message": "full"}\n\ndata: [DONE]\n\n', "error: full"),
        (b'data: {"choices": [{"finish_reason": "abort"}]}\n\n', "abort"),
        (b'data: {"choices": [{"te', "not in OpenAI's format"),
        (b"data: [1]\n\n", "not in OpenAI's format"),
        (b"", "ended before"),
    ],
)
def test_a_stream_that_fails_after_a_token_names_the_cause(ending, message):
    with pytest.raises(StreamError, match=message):
        read_all_chunks(TOKEN_EVENT + ending)


def test_nothing_is_read_after_the_done_event():
    [chunk] = read_all_chunks(TOKEN_EVENT + b"data: [DONE]\n\ndata: not JSON\n\n")
    assert chunk.choices[0].text == "a"
