"""A blocking interface to a server's streamed chat completions, for `rorqual chat` and `rorqual check`."""

import asyncio
import json
import time
from collections.abc import Callable, Iterator
from contextlib import aclosing, contextmanager
from dataclasses import dataclass, field
from typing import Any

import aiohttp
import msgspec

from rorqual.client.http import HttpStatusError, NetworkError, ServerError, open_client, split_base_url
from rorqual.client.stream import Delta, StreamChunk, Usage
from rorqual.errors import ConfigError

_CONNECT_TIMEOUT_S = 10

JsonObject = dict[str, Any]
DeltaCallback = Callable[[Delta], None]


class _ModelCard(msgspec.Struct):
    id: str
    max_model_len: int | None = None
    owned_by: Any = None


class _ModelList(msgspec.Struct):
    data: list[_ModelCard]


class _FunctionDelta(msgspec.Struct):
    name: str | None = None
    arguments: str | None = None


class _ToolCallDelta(msgspec.Struct):
    index: int = 0
    id: str | None = None
    function: _FunctionDelta = msgspec.field(default_factory=_FunctionDelta)


@dataclass
class ToolCall:
    id: str = ""
    name: str = ""
    arguments: str = ""


@dataclass
class ChatReply:
    """The assistant's reply, as assembled from its chunks. Times count from when the request was sent."""

    content: str = ""
    reasoning: str = ""
    tool_calls: dict[int, ToolCall] = field(default_factory=dict)  # The key is the call's index.
    finish_reason: str | None = None
    usage: Usage = field(default_factory=Usage)
    first_token_s: float = 0.0
    last_token_s: float = 0.0
    num_first_chunk_tokens: int = 1  # How many tokens had arrived by `first_token_s`.

    def add_chunk(self, chunk: StreamChunk) -> Delta | None:
        """Merges a chunk into the reply, and returns its delta. A chunk that holds only usage has none."""
        self.usage = chunk.usage or self.usage
        if not chunk.choices:
            return None
        choice = chunk.choices[0]
        self.finish_reason = choice.finish_reason or self.finish_reason

        delta = choice.delta or Delta()
        self.reasoning += delta.reasoning_text
        self.content += delta.content or ""
        for call_delta in msgspec.convert(delta.tool_calls or [], list[_ToolCallDelta]):
            call = self.tool_calls.setdefault(call_delta.index, ToolCall())
            call.id = call_delta.id or call.id
            call.name = call_delta.function.name or call.name
            call.arguments += call_delta.function.arguments or ""
        return delta

    def record_time(self, delta: Delta, elapsed_s: float) -> None:
        """Updates the times of the first and last tokens for a delta that has just been added."""
        has_output = bool(delta.reasoning_text or delta.content or delta.tool_calls)
        if has_output and not self.first_token_s:
            self.first_token_s = elapsed_s
            self.num_first_chunk_tokens = self.usage.completion_tokens or 1
        # The end-of-sequence token has no text, but it is counted and takes a step, so its time counts too. The
        # exception is a reply whose text all came in one chunk, which has no meaningful rate.
        if has_output or (self.finish_reason and self.last_token_s > self.first_token_s):
            self.last_token_s = elapsed_s


class ChatClient:
    """Chats with one model of an OpenAI-compatible server. Creating it waits for a server that is still loading.

    `timeout_s` limits that wait, and the wait for each chunk of a reply. Every request has its own event loop and
    connection, so threads can share the client, and a `KeyboardInterrupt` aborts the request that it interrupts.
    """

    def __init__(self, url: str, api_key: str, model: str | None, timeout_s: float | None) -> None:
        if not (api_key.isascii() and api_key.isprintable()):
            raise ConfigError("the API key holds a character that HTTP does not allow there")
        self.base_url = _normalize_base_url(url)
        self._headers = {"authorization": f"Bearer {api_key}"} if api_key else {}
        self._timeout = aiohttp.ClientTimeout(sock_connect=_CONNECT_TIMEOUT_S, sock_read=timeout_s)

        cards = asyncio.run(self._list_models(max_wait_s=timeout_s))
        if not model and not cards:
            raise ServerError("the server lists no model: pass --model-name")
        self.model = model or cards[0].id
        card = next((card for card in cards if card.id == self.model), _ModelCard(self.model))
        self.max_model_len = card.max_model_len

        self._stream_options = {"include_usage": True}
        # These servers may put several tokens in one chunk, so each chunk needs a count. Others may refuse the option.
        if card.owned_by in ("rorqual", "vllm"):
            self._stream_options["continuous_usage_stats"] = True

    def chat(self, messages: list[JsonObject], options: JsonObject, on_delta: DeltaCallback | None = None) -> ChatReply:
        """Sends `messages` with the further request fields in `options`, and calls `on_delta` as the reply arrives."""
        body = {"model": self.model, "messages": messages, "stream": True, "stream_options": self._stream_options}
        # `json` escapes everything outside ASCII, which matters because a command line need not be valid Unicode.
        json_body = json.dumps(body | options).encode()
        reply = asyncio.run(self._stream_reply(json_body, on_delta))
        if reply.finish_reason is None:
            raise ServerError("the stream ended before the reply did")
        return reply

    async def _list_models(self, max_wait_s: float | None) -> list[_ModelCard]:
        url = f"{self.base_url}/models"
        async with open_client(self._headers, self._timeout) as client:
            with _add_error_advice(url):
                body = await client.get_when_ready(url, max_wait_s=max_wait_s)
                return msgspec.json.decode(body, type=_ModelList).data

    async def _stream_reply(self, json_body: bytes, on_delta: DeltaCallback | None) -> ChatReply:
        url = f"{self.base_url}/chat/completions"
        reply = ChatReply()
        start = time.perf_counter()
        async with open_client(self._headers, self._timeout) as client:
            with _add_error_advice(url):
                async with aclosing(client.stream(url, json_body)) as chunks:
                    async for chunk in chunks:
                        delta = reply.add_chunk(chunk)
                        if delta is None:
                            continue
                        reply.record_time(delta, time.perf_counter() - start)
                        if on_delta:
                            on_delta(delta)
        return reply


@contextmanager
def _add_error_advice(url: str) -> Iterator[None]:
    """Adds the URL, or the flag to check, to the message of a failed request."""
    try:
        yield
    except NetworkError as error:
        raise NetworkError(f"no answer from {url}: {error}") from None
    except HttpStatusError as error:
        if error.status == 401:
            raise HttpStatusError(f"{error} (see --api-key)", error.status, error.field) from None
        if error.status == 404 and url.endswith("/models"):
            raise HttpStatusError(f"{error} at {url} (see --url)", error.status, error.field) from None
        raise
    except msgspec.DecodeError as error:
        raise ServerError(f"the answer from {url} is not in OpenAI's format: {error}") from None


def _normalize_base_url(text: str) -> str:
    """Returns the URL under which the routes lie. The scheme and `/v1` may be left out of `text`."""
    text = text.strip()
    url = split_base_url(text if "://" in text else f"http://{text}")
    if url is None:
        raise ConfigError("--url must be like http://HOST:PORT/v1, with no password or query")
    return url._replace(path=url.path.rstrip("/") or "/v1").geturl()
