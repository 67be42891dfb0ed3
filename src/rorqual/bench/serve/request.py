"""Sends one request of a load test, and times the chunks of its reply."""

import time
from collections.abc import AsyncIterable
from contextlib import aclosing
from dataclasses import dataclass, field
from itertools import pairwise
from typing import Any

import msgspec

from rorqual.client.http import HttpClient, ServerError
from rorqual.client.stream import Choice, Delta, StreamChunk, Usage


@dataclass
class RequestResult:
    """The reply to one request, with its timings. Times are in seconds, and instants come from `perf_counter`."""

    start: float = field(default_factory=time.perf_counter)
    queue_time: float = 0.0  # The wait for --max-concurrency, which comes before `start`.
    latency: float = 0.0
    # When each chunk that holds tokens arrived. A chunk may hold several tokens.
    chunk_times: list[float] = field(default_factory=list)
    # The size of each of those chunks, in token ids if the server sends them, and otherwise in characters.
    chunk_sizes: list[int] = field(default_factory=list)
    content: str = ""
    reasoning: str = ""
    token_ids: list[int] = field(default_factory=list)
    usage: Usage = field(default_factory=Usage)
    input_len: int = 0
    output_len: int = 0
    error: str = ""  # It is empty if the request succeeded.

    @property
    def ttft(self) -> float:
        """The time to the first token."""
        return self.chunk_times[0] - self.start if self.chunk_times else 0.0

    @property
    def itls(self) -> list[float]:
        """The inter-token latencies, which are measured between chunks, as in vLLM."""
        return [later - earlier for earlier, later in pairwise(self.chunk_times)]

    @property
    def tpot(self) -> float:
        """The time per output token, not counting the first."""
        if self.output_len <= 1:
            return 0.0
        return (self.latency - self.ttft) / (self.output_len - 1)

    @property
    def tokens_per_chunk(self) -> list[float]:
        """The number of tokens in each chunk, estimated from the chunks' sizes where some hold more than one."""
        if self.output_len <= len(self.chunk_times) or not self.chunk_sizes:
            return [1.0] * len(self.chunk_times)
        tokens_per_unit = self.output_len / sum(self.chunk_sizes)
        return [size * tokens_per_unit for size in self.chunk_sizes]


async def send_request(client: HttpClient, url: str, body: dict[str, Any]) -> RequestResult:
    """Streams one completion. A failure is recorded in the result's `error`, and is not raised."""
    json_body = msgspec.json.encode(body)
    result = RequestResult()
    try:
        async with aclosing(client.stream(url, json_body)) as chunks:
            await record_chunks(chunks, result)
    except ServerError as error:
        result.error = str(error)
    return result


async def record_chunks(chunks: AsyncIterable[StreamChunk], result: RequestResult) -> None:
    """Adds each chunk's text, usage and arrival time to `result`, and raises `ServerError` if no token arrives."""
    async for chunk in chunks:
        now = time.perf_counter()
        result.usage = chunk.usage or result.usage
        if chunk.choices:
            _record_choice(chunk.choices[0], now, result)
    if not result.chunk_times:
        raise ServerError("the reply held no streamed tokens")


def _record_choice(choice: Choice, now: float, result: RequestResult) -> None:
    delta = choice.delta or Delta(content=choice.text)
    content = delta.content or ""
    reasoning = delta.reasoning_text
    token_ids = choice.token_ids or ()
    result.content += content
    result.reasoning += reasoning
    result.token_ids += token_ids

    # Empty text is a token too, such as half a character, unless its chunk only opens or closes the reply.
    has_empty_token = delta.content == "" and not delta.role and not choice.finish_reason
    has_token = content or reasoning or delta.tool_calls or token_ids or has_empty_token
    is_whole_reply = choice.finish_reason and not result.chunk_times
    if has_token or is_whole_reply:
        num_chars = len(content) + len(reasoning)
        result.chunk_times.append(now)
        result.chunk_sizes.append(len(token_ids) or num_chars or 1)
    if has_token or choice.finish_reason:
        result.latency = now - result.start
