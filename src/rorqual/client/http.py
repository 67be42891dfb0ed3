"""The HTTP client of `rorqual chat`, `rorqual check` and `rorqual bench serve`.

It talks only to the URLs that it is given, through no proxy or redirect, and its errors never hold a secret.
"""

import asyncio
import logging
import math
import time
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import asynccontextmanager
from urllib.parse import SplitResult, urlsplit

import aiohttp
import msgspec

from rorqual.client.stream import StreamChunk, StreamError, error_message, read_chunks
from rorqual.errors import RorqualError
from rorqual.escaping import escape

logger = logging.getLogger(__name__)

# Servers close an idle connection after about five seconds, and a request that is sent as it closes is lost.
_KEEPALIVE_S = 2
_POLL_INTERVAL_S = 0.25
_MIN_SECRET_LEN = 4  # Hiding anything shorter would garble ordinary words.
_MAX_MESSAGE_LEN = 400


class ServerError(RorqualError):
    """The server cannot be reached, refuses a request, or fails during its reply."""


class NetworkError(ServerError):
    """The connection could not be made, broke, or timed out."""


class HttpStatusError(ServerError):
    """The server answered with a status other than 200."""

    def __init__(self, message: str, status: int, field: str | None = None, is_loading: bool = False) -> None:
        super().__init__(message)
        self.status = status
        self.field = field  # The request field that the server blames, if any.
        # A server that is loading its model answers 503 with Retry-After. One that is stopping omits the header.
        self.is_loading = is_loading


class HttpClient:
    """Sends requests through one aiohttp session, and turns every failure into a `ServerError`."""

    def __init__(self, session: aiohttp.ClientSession, headers: Mapping[str, str]) -> None:
        self._session = session
        self._secrets = _find_secrets(headers)
        self.loading_message: str | None = None  # The last thing that the server said about loading its model.

    async def get(self, url: str, timeout_s: float | None = None) -> bytes:
        """Returns the response body. `timeout_s` replaces the session's timeouts with a limit on the total time."""
        timeout = self._session.timeout if timeout_s is None else aiohttp.ClientTimeout(total=timeout_s)
        try:
            async with self._session.get(url, allow_redirects=False, timeout=timeout) as response:
                await self._check_status(response)
                return await response.read()
        except (aiohttp.ClientError, OSError) as error:
            raise NetworkError(self._describe(error)) from None

    async def get_when_ready(
        self, url: str, *, max_wait_s: float | None, retry_if_down: bool = False, timeout_s: float | None = None
    ) -> bytes:
        """Repeats `get` while the server says that it is loading, and raises the last error after `max_wait_s`.

        With `retry_if_down`, it also waits for a server that cannot be reached yet.
        """
        deadline = math.inf if max_wait_s is None else time.monotonic() + max_wait_s
        while True:
            try:
                return await self.get(url, timeout_s)
            except ServerError as error:
                is_loading = isinstance(error, HttpStatusError) and error.is_loading
                should_retry = is_loading or (retry_if_down and is_server_down(error))
                if not should_retry or time.monotonic() >= deadline:
                    raise
                if is_loading and str(error) != self.loading_message:
                    self.loading_message = str(error)
                    logger.info("Waiting for the server: %s", escape(self.loading_message))
            await asyncio.sleep(_POLL_INTERVAL_S)

    async def stream(self, url: str, json_body: bytes) -> AsyncGenerator[StreamChunk, None]:
        """Posts a request, and yields the chunks of its reply. Closing the generator aborts the request."""
        payload = aiohttp.BytesPayload(json_body, content_type="application/json")
        timeout_s = self._session.timeout.sock_read
        try:
            # aiohttp's read timeout starts only once the body is sent, and a stalled server may never take it all.
            async with asyncio.timeout(timeout_s):
                response = await self._session.post(url, data=payload, allow_redirects=False)
            async with response:
                await self._check_status(response)
                chunks = read_chunks(response.content.iter_any())
                if timeout_s is not None:
                    chunks = _limit_waits(chunks, timeout_s)
                async for chunk in chunks:
                    yield chunk
        except StreamError as error:
            raise ServerError(self._describe(error)) from None
        except (aiohttp.ClientError, OSError) as error:
            raise NetworkError(self._describe(error)) from None

    async def _check_status(self, response: aiohttp.ClientResponse) -> None:
        if response.status == 200:
            return
        body = await response.read()
        raise HttpStatusError(
            self._redact(f"HTTP {response.status}: {error_message(body) or response.reason}"),
            status=response.status,
            field=_find_error_param(body),
            is_loading=response.status == 503 and "Retry-After" in response.headers,
        )

    def _describe(self, error: Exception) -> str:
        return self._redact(str(error) or type(error).__name__)

    def _redact(self, message: str) -> str:
        """Returns one short line without secrets. Servers often quote the key that they reject."""
        for secret in self._secrets:
            message = message.replace(secret, "***")
        return " ".join(message.split())[:_MAX_MESSAGE_LEN]


@asynccontextmanager
async def open_client(
    headers: Mapping[str, str], timeout: aiohttp.ClientTimeout, verify_tls: bool = True
) -> AsyncIterator[HttpClient]:
    """Opens a client with no limit on concurrent connections. Every value in `headers` is treated as a secret."""
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=_KEEPALIVE_S, ssl=verify_tls)
    all_headers = {"accept-encoding": "identity", **headers}  # Compression would hold tokens back in a buffer.
    async with aiohttp.ClientSession(connector=connector, headers=all_headers, timeout=timeout) as session:
        yield HttpClient(session, headers)


def split_base_url(text: str) -> SplitResult | None:
    """Parses an HTTP or HTTPS URL, or returns None if it is invalid or has a password, query or fragment.

    Callers must not quote a URL that is refused, since it may hold a key.
    """
    try:
        url = urlsplit(text)
        has_address = url.scheme in ("http", "https") and url.hostname and url.port != 0
    except ValueError:
        return None
    if not has_address or "@" in url.netloc or url.query or url.fragment:
        return None
    return url


def is_server_down(error: ServerError) -> bool:
    """Returns whether the server cannot be reached, or is reported as unavailable by itself or by a proxy."""
    if isinstance(error, HttpStatusError):
        return error.status in (502, 503)
    return isinstance(error, NetworkError)


def _find_secrets(headers: Mapping[str, str]) -> list[str]:
    """Returns each header value and each word after its scheme, such as the key after "Bearer", longest first."""
    candidates = set()
    for value in headers.values():
        candidates.add(value)
        candidates.update(value.split()[1:])
    secrets = [candidate for candidate in candidates if len(candidate) >= _MIN_SECRET_LEN]
    return sorted(secrets, key=len, reverse=True)


async def _limit_waits(chunks: AsyncIterator[StreamChunk], timeout_s: float) -> AsyncIterator[StreamChunk]:
    """Limits the wait for each chunk. A keep-alive resets aiohttp's read timeout, although it shows no progress."""
    while True:
        async with asyncio.timeout(timeout_s):
            chunk = await anext(chunks, None)
        if chunk is None:
            return
        yield chunk


def _find_error_param(body: bytes) -> str | None:
    """Returns the `param` of an error in OpenAI's shape, which names the request field at fault."""
    try:
        return str(msgspec.json.decode(body)["error"]["param"])
    except (ValueError, KeyError, TypeError):
        return None
