"""Streamed chats with an OpenAI-compatible server. It talks to the address given, through no proxy or redirect."""

import json
import logging
import math
import ssl
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from typing import Any

import httpx
import msgspec

from rorqual.client.stream import Delta, StreamChunk, Usage, error_message
from rorqual.errors import ConfigError, RorqualError, summarize_error
from rorqual.text.chat.conversation import Json

logger = logging.getLogger(__name__)

_POLL_S = 0.5


class ServerError(RorqualError):
    """The server cannot be reached, refuses a request, or breaks off."""

    def __init__(self, message: str, field: str | None = None) -> None:
        super().__init__(message)
        self.field = field  # of the request, if the server blames one


class _NotReady(ServerError):
    """A 503 with `Retry-After`, which a server sends while it starts. One that is stopping omits the header."""


class _Function(msgspec.Struct):
    name: str | None = None
    arguments: str | None = None


class _CallPart(msgspec.Struct):
    index: int = 0
    id: str | None = None
    function: _Function = msgspec.field(default_factory=_Function)


@dataclass
class Call:
    id: str = ""
    name: str = ""
    arguments: str = ""


@dataclass
class Turn:
    """The assistant's reply."""

    content: str = ""
    reasoning: str = ""
    calls: dict[int, Call] = field(default_factory=dict)
    finish_reason: str | None = None
    usage: Usage = field(default_factory=Usage)
    first_s: float = 0.0  # from the request to the first token
    last_s: float = 0.0
    first_tokens: int = 1  # how many had arrived by `first_s`


class Connection:
    """Safe to share between threads. `timeout` bounds each silence of the server, and the wait for it to start."""

    def __init__(self, url: str, key: str, model: str | None, timeout: float | None) -> None:
        if not (key.isascii() and key.isprintable()):
            raise ConfigError("the API key holds a character that HTTP does not allow there")
        self._key, self._base = key, _base(url)
        self._http = httpx.Client(
            headers={"content-type": "application/json"} | ({"authorization": f"Bearer {key}"} if key else {}),
            timeout=httpx.Timeout(timeout, connect=10),
            trust_env=False,
            verify=ssl.create_default_context(),  # the system's certificates, or those of $SSL_CERT_FILE
        )
        listed = self._models_when_ready(timeout)
        if not model and not listed:
            raise ServerError("the server lists no model: pass --model-name")
        self.model = model or listed[0].id
        entry = next((entry for entry in listed if entry.id == self.model), _Model(self.model))
        self.max_model_len = entry.max_model_len
        self._stream_options = {"include_usage": True}
        if entry.owned_by in ("rorqual", "vllm"):  # These join tokens into one event. Others may refuse the option.
            self._stream_options["continuous_usage_stats"] = True

    def _models_when_ready(self, timeout: float | None) -> "list[_Model]":
        deadline = time.monotonic() + (math.inf if timeout is None else timeout)
        reported = None
        while True:
            try:
                with self._request("GET", "models") as response:
                    return msgspec.json.decode(response.read(), type=_Models).data
            except _NotReady as error:
                if time.monotonic() >= deadline:
                    raise
                if str(error) != reported:
                    reported = str(error)
                    logger.info("Waiting for the server: %s", reported)
            time.sleep(_POLL_S)

    def close(self) -> None:
        self._http.close()

    def chat(self, messages: list[Json], options: Json, show: Callable[[str, str], None] | None = None) -> Turn:
        """`show` gets each new piece of reasoning and of content."""
        body = {"model": self.model, "messages": messages, "stream": True, "stream_options": self._stream_options}
        turn, start = Turn(), time.perf_counter()
        with self._request("POST", "chat/completions", body | options) as response:
            for data in _events(response.iter_bytes()):
                chunk = msgspec.json.decode(data, type=StreamChunk)
                if chunk.error or chunk.object == "error":
                    raise self._failure(f"the reply broke off: {error_message(data)}")
                turn.usage = chunk.usage or turn.usage
                for choice in (chunk.choices or ())[:1]:
                    turn.finish_reason = choice.finish_reason or turn.finish_reason
                    delta = choice.delta or Delta()
                    reasoning = delta.reasoning or delta.reasoning_content or ""
                    content = delta.content or ""
                    _note_time(turn, bool(reasoning or content or delta.tool_calls), time.perf_counter() - start)
                    _extend(turn, reasoning, content, delta.tool_calls or [])
                    if show:
                        show(reasoning, content)
        if turn.finish_reason in (None, "error", "abort"):
            raise ServerError("the stream ended before the reply did")
        return turn

    @contextmanager
    def _request(self, method: str, route: str, body: Json | None = None) -> Iterator[httpx.Response]:
        url = f"{self._base}/{route}"
        content = json.dumps(body) if body else None  # as ASCII, since a command line need not be valid Unicode
        try:
            with self._http.stream(method, url, content=content) as response:
                if response.status_code != 200:
                    advice = " (see --api-key)" if response.status_code == 401 else ""
                    if response.status_code == 404 and route == "models":
                        advice = f" at {url} (see --url)"
                    reason = error_message(response.read()) or response.reason_phrase
                    failure = self._failure(f"HTTP {response.status_code}: {reason}{advice}", _blamed(response.content))
                    if response.status_code == 503 and "retry-after" in response.headers:
                        raise _NotReady(str(failure))
                    raise failure
                yield response
        except httpx.HTTPError as error:
            raise self._failure(f"no answer from {url}: {summarize_error(error)}") from None
        except msgspec.DecodeError as error:
            raise self._failure(f"the answer from {url} is not in OpenAI's format: {error}") from None

    def _failure(self, message: str, field: str | None = None) -> ServerError:
        hidden = message.replace(self._key, "***") if len(self._key) > 7 else message  # servers quote a wrong key
        return ServerError(" ".join(hidden.split())[:400], field)


class _Model(msgspec.Struct):
    id: str
    max_model_len: int | None = None
    owned_by: Any = None


class _Models(msgspec.Struct):
    data: list[_Model]


def _base(text: str) -> str:
    """The scheme and `/v1` may be left out."""
    try:
        url = httpx.URL(text.strip() if "://" in text else f"http://{text.strip()}")
        if url.scheme in ("http", "https") and url.host and not (url.userinfo or url.query or url.fragment):
            return str(url.copy_with(path=url.path.rstrip("/") or "/v1"))
    except httpx.InvalidURL:
        pass
    raise ConfigError("--url must be like http://HOST:PORT/v1, with no password or query")  # it may hold a key


def _events(pieces: Iterator[bytes]) -> Iterator[bytes]:
    """Split as bytes, because text may hold U+2028 and other line breaks of Unicode."""
    rest = b""
    for piece in pieces:
        *lines, rest = (rest + piece).split(b"\n")
        payloads = (line.removeprefix(b"data:").strip() for line in lines if line.startswith(b"data:"))
        yield from (payload for payload in payloads if payload not in (b"", b"[DONE]"))


def _note_time(turn: Turn, has_output: bool, seconds: float) -> None:
    if has_output and not turn.first_s:
        turn.first_s = seconds
        turn.first_tokens = turn.usage.completion_tokens or 1
    # The end token has no text, but it is counted and takes a step. A reply whose text came all at once has no rate.
    if has_output or (turn.finish_reason and turn.last_s > turn.first_s):
        turn.last_s = seconds


def _extend(turn: Turn, reasoning: str, content: str, calls: list[Any]) -> None:
    turn.reasoning += reasoning
    turn.content += content
    for part in msgspec.convert(calls, list[_CallPart]):
        call = turn.calls.setdefault(part.index, Call())
        call.id, call.name = part.id or call.id, part.function.name or call.name
        call.arguments += part.function.arguments or ""


def _blamed(body: bytes) -> str | None:
    try:
        return str(msgspec.json.decode(body)["error"]["param"])
    except (ValueError, KeyError, TypeError):
        return None
