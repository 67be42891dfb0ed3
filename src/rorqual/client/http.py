"""The HTTP side of a load test. It talks to the address given and to no other, and its errors hold no secret."""

import asyncio
import logging
import resource
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import Any, Self
from urllib.parse import urlsplit

import aiohttp
import msgspec

from rorqual.client.stream import RequestResult, error_message, read_reply
from rorqual.errors import BenchError
from rorqual.escaping import escape

logger = logging.getLogger(__name__)

_REQUEST_TIMEOUT = aiohttp.ClientTimeout(total=6 * 3600)
_LOOKUP_TIMEOUT = aiohttp.ClientTimeout(total=10)
_IDLE_SECONDS = 2  # servers close idle connections after about five, and a request that crosses the close is lost
_SHORTEST_SECRET = 4
_FAILURES = aiohttp.ClientError, OSError, BenchError


@dataclass(frozen=True)
class Address:
    url: str
    models_url: str
    metrics_url: str
    chat: bool

    @classmethod
    def parse(cls, base: str, endpoint: str | None, backend: str | None) -> Self:
        try:
            parts = urlsplit(base := base.strip().rstrip("/"))
            valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        except ValueError:
            valid = False
        if not valid or any(sign in base + (endpoint or "") for sign in "@?#"):  # not quoted, as it may hold a key
            raise BenchError("the address must be like http://HOST:PORT, with no password or query: see --base-url")
        path = "/" + (endpoint or ("v1/chat/completions" if backend == "openai-chat" else "v1/completions")).strip("/")
        chat, root = path.endswith("/chat/completions"), base.removesuffix("/v1")
        if not path.endswith("/completions"):
            raise BenchError(f"--endpoint {endpoint} is not supported: it must end in /completions")
        if backend and chat != (backend == "openai-chat"):
            raise BenchError(f"--endpoint {endpoint} needs --backend {'openai-chat' if chat else 'openai'}")
        url = (root if path.startswith("/v1/") else base) + path
        return cls(url, url.removesuffix("/completions").removesuffix("/chat") + "/models", root + "/metrics", chat)


class Client:
    def __init__(self, session: aiohttp.ClientSession, address: Address, headers: dict[str, str]) -> None:
        self.address = address
        self._session = session
        words = {word for value in headers.values() for word in (value, *value.split()[1:])}
        self._secrets = sorted((word for word in words if len(word) >= _SHORTEST_SECRET), key=len, reverse=True)

    async def wait_until_ready(self, seconds: float) -> tuple[int, bytes]:
        """The reply to a request for the list of models. A server that has no such list is ready too.

        A 503 with Retry-After comes from a server that is loading its model. With no limit in `seconds`, the wait lasts
        for as long as the server says so.
        """
        deadline = time.monotonic() + seconds
        announced = None
        while True:
            loading = False
            try:
                response, body = await self._get(self.address.models_url)
                if response.status not in (502, 503):
                    return response.status, body
                reason = self._describe(BenchError(f"HTTP {response.status}: {error_message(body) or response.reason}"))
                loading = response.status == 503 and "Retry-After" in response.headers
                if not (loading or seconds or announced):
                    return response.status, body  # a proxy may serve completions and yet have no list
            except _FAILURES as error:
                reason = self._describe(error)
            if time.monotonic() >= deadline and (seconds or not loading):
                raise BenchError(f"no server is ready at {self.address.url}: {reason}")
            if loading and reason != announced:
                logger.info("Waiting for the server: %s", escape(reason, 200))
                announced = reason
            await asyncio.sleep(0.25)

    def first_model(self, status: int, body: bytes) -> tuple[str, str]:
        """Its name in the API, and the checkpoint behind that name where the server tells."""
        with suppress(ValueError):
            match msgspec.json.decode(body):
                case {"data": [{"id": str(name)} as model, *_]}:
                    return name, str(model.get("root") or name)
        if status in (502, 503):
            reason = self._describe(BenchError(f"HTTP {status}: {error_message(body)}"))
            raise BenchError(f"no server is ready at {self.address.url}: {reason}")
        advice = "set OPENAI_API_KEY" if status in (401, 403) else "pass --model"
        raise BenchError(f"{self.address.models_url} lists no model (HTTP {status}): {advice}")

    async def metrics(self) -> str:
        """Empty if the server has none."""
        with suppress(*_FAILURES):
            response, body = await self._get(self.address.metrics_url)
            if response.status == 200:
                return body.decode(errors="replace")
        return ""

    async def complete(self, body: dict[str, Any]) -> RequestResult:
        data = aiohttp.BytesPayload(msgspec.json.encode(body), content_type="application/json")
        outcome = RequestResult()
        try:
            async with self._session.post(self.address.url, data=data, allow_redirects=False) as response:
                if response.status != 200:
                    raise BenchError(
                        f"HTTP {response.status}: {error_message(await response.read()) or response.reason}"
                    )
                await read_reply(response.content.iter_any(), outcome)
        except _FAILURES as error:
            outcome.error = self._describe(error)
        return outcome

    async def _get(self, url: str) -> tuple[aiohttp.ClientResponse, bytes]:
        async with self._session.get(url, allow_redirects=False, timeout=_LOOKUP_TIMEOUT) as response:
            return response, await response.read()

    def _describe(self, error: Exception) -> str:
        text = str(error) or type(error).__name__
        for secret in self._secrets:  # servers quote a key that they reject
            text = text.replace(secret, "***")
        return " ".join(text.split())[:400]


@asynccontextmanager
async def connect(address: Address, headers: dict[str, str], verify: bool) -> AsyncIterator[Client]:
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with suppress(ValueError, OSError):  # each stream is a file, and the usual soft limit is 1,024
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    connector = aiohttp.TCPConnector(limit=0, keepalive_timeout=_IDLE_SECONDS, ssl=verify)
    plain = {"accept-encoding": "identity"}  # a compressor would hold tokens back
    async with aiohttp.ClientSession(connector=connector, headers=plain | headers, timeout=_REQUEST_TIMEOUT) as session:
        yield Client(session, address, headers)
