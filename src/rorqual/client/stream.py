"""Parses a streamed reply into chunks, in the dialects of the various OpenAI-compatible servers."""

import codecs
from collections.abc import AsyncIterable, AsyncIterator
from typing import Any

import msgspec

from rorqual.errors import RorqualError


class StreamError(RorqualError):
    """A stream reports a failure, is malformed, or ends before its reply does."""


class Delta(msgspec.Struct):
    """The part of a chat message that one chunk carries."""

    role: str | None = None
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None  # DeepSeek's and SGLang's name for `reasoning`.
    tool_calls: list[Any] | None = None

    @property
    def reasoning_text(self) -> str:
        return self.reasoning or self.reasoning_content or ""


class Choice(msgspec.Struct):
    """One choice of a chunk. A completion has `text`, and a chat completion has `delta`."""

    text: str | None = None
    delta: Delta | None = None
    token_ids: list[int] | None = None
    finish_reason: str | None = None


class PromptTokensDetails(msgspec.Struct):
    cached_tokens: int | None = None


class Usage(msgspec.Struct):
    """The server's token counts. A count that it does not report is None."""

    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: PromptTokensDetails | None = None
    prompt_cache_hit_tokens: int | None = None  # DeepSeek's name for `prompt_tokens_details.cached_tokens`.

    @property
    def cached_tokens(self) -> int | None:
        if self.prompt_tokens_details:
            return self.prompt_tokens_details.cached_tokens
        return self.prompt_cache_hit_tokens


class StreamChunk(msgspec.Struct):
    """The JSON payload of one server-sent event."""

    choices: list[Choice] | None = None
    usage: Usage | None = None
    error: Any = None
    object: str | None = None


_CHUNK_DECODER = msgspec.json.Decoder(StreamChunk)


async def read_chunks(body: AsyncIterable[bytes]) -> AsyncIterator[StreamChunk]:
    """Yields the chunks of a response body, which may arrive split at any byte.

    It raises `StreamError` if the stream reports a failure or is cut short. A body that holds no events yields nothing.
    """
    has_started = False
    has_finished = False
    async for event_name, data in _read_events(body):
        if data == b"[DONE]" and event_name != b"error":
            return
        chunk = _decode_chunk(event_name, data)
        has_started = True
        finish_reason = chunk.choices[0].finish_reason if chunk.choices else None
        if finish_reason in ("error", "abort"):
            raise StreamError(f"the server ended the reply with finish_reason {finish_reason}")
        if finish_reason:
            has_finished = True
        yield chunk

    if has_started and not has_finished:
        raise StreamError("the stream ended before the reply did")


def error_message(body: bytes) -> str:
    """Extracts the message from an error body in any of the usual shapes, or returns the whole body as text."""
    try:
        value = msgspec.json.decode(body)
    except ValueError:
        return body.decode(errors="replace")
    for key in ("error", "message", "detail"):
        if isinstance(value, dict) and value.get(key):
            value = value[key]
    return str(value)


def _decode_chunk(event_name: bytes, data: bytes) -> StreamChunk:
    """Decodes one event, and raises `StreamError` if either its name or its payload reports an error."""
    if event_name != b"error":
        try:
            chunk = _CHUNK_DECODER.decode(data)
        except ValueError as error:
            raise StreamError(f"a chunk is not in OpenAI's format: {error}") from None
        if not chunk.error and chunk.object != "error":
            return chunk
    raise StreamError(f"the stream reported an error: {error_message(data)}")


async def _read_events(body: AsyncIterable[bytes]) -> AsyncIterator[tuple[bytes, bytes]]:
    """Yields the name and data of each server-sent event, apart from pings."""
    event_name = b""
    data_lines: list[bytes] = []
    async for lines in _read_lines(body):
        for line in lines:
            if not line:  # An empty line ends the event.
                data = b"\n".join(data_lines).strip()
                if data and event_name != b"ping":
                    yield event_name, data
                event_name = b""
                data_lines = []
                continue

            field, _, value = line.removeprefix(codecs.BOM_UTF8).partition(b":")
            if field == b"data":
                data_lines.append(value)
            elif field == b"event":
                event_name = value.strip()
            elif field == b"error":  # This nonstandard field is how llama.cpp reports errors.
                yield field, value


async def _read_lines(body: AsyncIterable[bytes]) -> AsyncIterator[list[bytes]]:
    """Yields the complete lines that each read from the network adds.

    Lines are split as bytes, because a reply's text may hold U+2028 and Unicode's other line breaks.
    """
    pending = b""
    async for received in body:
        pending += received
        lines = pending.splitlines()
        if pending.endswith(b"\n") or not lines:
            pending = b""
        elif pending.endswith(b"\r"):  # The line is held back, because its CR may be the first half of a CRLF.
            pending = lines.pop() + b"\r"
        else:
            pending = lines.pop()
        yield lines
    yield [pending.rstrip(b"\r"), b""]  # The empty line ends the last event, in case the server has not.
