"""Reads one streamed reply, in the dialects of the OpenAI-compatible servers, and times its chunks."""

import time
from collections.abc import AsyncIterable, AsyncIterator
from dataclasses import dataclass, field
from typing import Any

import msgspec

from rorqual.errors import BenchError


class Delta(msgspec.Struct):
    role: str | None = None
    content: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    tool_calls: list[Any] | None = None


class Choice(msgspec.Struct):
    text: str | None = None
    delta: Delta | None = None
    token_ids: list[int] | None = None
    finish_reason: str | None = None


class PromptDetails(msgspec.Struct):
    cached_tokens: int | None = None


class Usage(msgspec.Struct):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: PromptDetails | None = None
    prompt_cache_hit_tokens: int | None = None  # DeepSeek's name

    @property
    def cached_tokens(self) -> int | None:
        return self.prompt_tokens_details.cached_tokens if self.prompt_tokens_details else self.prompt_cache_hit_tokens


class StreamChunk(msgspec.Struct):
    choices: list[Choice] | None = None
    usage: Usage | None = None
    error: Any = None
    object: str | None = None


_CHUNKS = msgspec.json.Decoder(StreamChunk)


@dataclass
class RequestResult:
    """What became of one request. Times are `perf_counter` seconds."""

    start: float = field(default_factory=time.perf_counter)
    queue_time: float = 0.0
    latency: float = 0.0
    token_times: list[float] = field(default_factory=list)  # one for each chunk, which may hold several tokens
    chunk_sizes: list[int] = field(default_factory=list)  # in token ids if the server sends them, or else in characters
    content: str = ""
    reasoning: str = ""
    token_ids: list[int] = field(default_factory=list)
    usage: Usage = field(default_factory=Usage)
    input_len: int = 0
    output_len: int = 0
    error: str = ""

    @property
    def ttft(self) -> float:
        return self.token_times[0] - self.start if self.token_times else 0.0

    @property
    def itls(self) -> list[float]:
        return [later - earlier for earlier, later in zip(self.token_times, self.token_times[1:], strict=False)]

    @property
    def tokens_per_chunk(self) -> list[float]:
        """The tokens in each chunk. Where chunks hold several, the reply's count is shared out by their sizes."""
        if self.output_len <= len(self.token_times) or not self.chunk_sizes:
            return [1.0] * len(self.token_times)
        tokens_per_unit = self.output_len / sum(self.chunk_sizes)
        return [size * tokens_per_unit for size in self.chunk_sizes]

    @property
    def tpot(self) -> float:
        return (self.latency - self.ttft) / (self.output_len - 1) if self.output_len > 1 else 0.0


async def read_reply(pieces: AsyncIterable[bytes], outcome: RequestResult) -> None:
    """Raises `BenchError` if the reply reports a failure or is incomplete."""
    finished = False
    async for name, data in _events(pieces):
        now = time.perf_counter()
        if name == b"error":
            raise BenchError(f"the stream reported an error: {error_message(data)}")
        if data == b"[DONE]":
            finished = True
            break
        try:
            chunk = _CHUNKS.decode(data)
        except ValueError as error:
            raise BenchError(f"a chunk is not in OpenAI's format: {error}") from None
        if chunk.error or chunk.object == "error":
            raise BenchError(f"the stream reported an error: {error_message(data)}")
        outcome.usage = chunk.usage or outcome.usage
        for choice in (chunk.choices or ())[:1]:
            if choice.finish_reason in ("error", "abort"):
                raise BenchError(f"the server ended the reply with finish_reason {choice.finish_reason}")
            finished |= bool(choice.finish_reason)
            _add(choice, now, outcome)
    if not outcome.token_times:
        raise BenchError("the reply held no streamed tokens")
    if not finished:
        raise BenchError("the stream ended before the reply did")


def error_message(body: bytes) -> str:
    """The message of an error in any of its usual shapes."""
    try:
        value = msgspec.json.decode(body)
    except ValueError:
        return body.decode(errors="replace")
    for key in "error", "message", "detail":
        value = value.get(key) or value if isinstance(value, dict) else value
    return str(value)


def _add(choice: Choice, now: float, outcome: RequestResult) -> None:
    delta = choice.delta or Delta(content=choice.text)
    reasoning = delta.reasoning or delta.reasoning_content or ""
    outcome.content += delta.content or ""
    outcome.reasoning += reasoning
    outcome.token_ids += choice.token_ids or ()
    # Empty text is a token too, such as half a character, unless its chunk only opens or closes the reply.
    silent_token = delta.content == "" and not delta.role and not choice.finish_reason
    token = delta.content or reasoning or delta.tool_calls or choice.token_ids or silent_token
    if token or (choice.finish_reason and not outcome.token_times):
        outcome.token_times.append(now)
        characters = len(delta.content or "") + len(reasoning)
        outcome.chunk_sizes.append(len(choice.token_ids or ()) or characters or 1)
    if token or choice.finish_reason:
        outcome.latency = now - outcome.start


async def _events(pieces: AsyncIterable[bytes]) -> AsyncIterator[tuple[bytes, bytes]]:
    """The name and data of each server-sent event."""
    name, data = b"", list[bytes]()
    async for line in _lines(pieces):
        key, _, value = line.removeprefix(b"\xef\xbb\xbf").partition(b":")
        if key == b"event":
            name = value.strip()
        elif key == b"data":
            data.append(value)
        elif key == b"error":  # llama.cpp's
            yield key, value
        elif not line:
            if (payload := b"\n".join(data).strip()) and name != b"ping":
                yield name, payload
            name, data = b"", []


async def _lines(pieces: AsyncIterable[bytes]) -> AsyncIterator[bytes]:
    """Ends with an empty line, which closes the last event if the server has not."""
    rest = b""
    async for piece in pieces:
        lines = (rest + piece).splitlines(keepends=True)
        rest = lines.pop() if lines and not lines[-1].endswith(b"\n") else b""  # a CR may yet get its LF
        for line in lines:
            yield line.rstrip(b"\r\n")
    yield rest.rstrip(b"\r")
    yield b""
