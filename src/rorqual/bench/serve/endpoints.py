"""Finds the URLs of the server under test, waits for it to start, and reads its model list and metrics."""

import resource
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from dataclasses import dataclass
from typing import NamedTuple, Self

import aiohttp
import msgspec

from rorqual.client.http import HttpClient, HttpStatusError, ServerError, is_server_down, open_client, split_base_url
from rorqual.errors import BenchError

_REQUEST_TIMEOUT = aiohttp.ClientTimeout(total=6 * 3600)
_GET_TIMEOUT_S = 10


@dataclass(frozen=True)
class Endpoints:
    """The URLs that a load test uses."""

    completions_url: str
    models_url: str
    metrics_url: str
    is_chat: bool  # Whether `completions_url` takes messages rather than a prompt.

    @classmethod
    def from_flags(cls, base_url: str, endpoint: str | None, backend: str | None) -> Self:
        """Combines --base-url, --endpoint and --backend. Either of the last two implies the other."""
        base_url = base_url.strip().rstrip("/")
        may_hold_secret = any(char in base_url + (endpoint or "") for char in "@?#")
        if may_hold_secret or split_base_url(base_url) is None:
            raise BenchError("the address must be like http://HOST:PORT, with no password or query: see --base-url")

        default_endpoint = "v1/chat/completions" if backend == "openai-chat" else "v1/completions"
        path = "/" + (endpoint or default_endpoint).strip("/")
        is_chat = path.endswith("/chat/completions")
        if not path.endswith("/completions"):
            raise BenchError(f"--endpoint {endpoint} is not supported: it must end in /completions")
        if backend and is_chat != (backend == "openai-chat"):
            raise BenchError(f"--endpoint {endpoint} needs --backend {'openai-chat' if is_chat else 'openai'}")

        # People write /v1 in the base URL, in the endpoint, or in both.
        root_url = base_url.removesuffix("/v1")
        completions_url = (root_url if path.startswith("/v1/") else base_url) + path
        api_url = completions_url.removesuffix("/completions").removesuffix("/chat")
        return cls(
            completions_url=completions_url,
            models_url=f"{api_url}/models",
            metrics_url=f"{root_url}/metrics",
            is_chat=is_chat,
        )


class ServedModel(NamedTuple):
    served_name: str  # The name that requests use.
    model_id: str  # The checkpoint behind that name, which is where the tokenizer is looked for.


@asynccontextmanager
async def open_load_test_client(headers: dict[str, str], verify_tls: bool) -> AsyncIterator[HttpClient]:
    """Opens a client that can hold thousands of streams, each of which takes a file descriptor."""
    _, hard_limit = resource.getrlimit(resource.RLIMIT_NOFILE)
    with suppress(ValueError, OSError):  # The usual soft limit is only 1,024.
        resource.setrlimit(resource.RLIMIT_NOFILE, (hard_limit, hard_limit))
    async with open_client(headers, _REQUEST_TIMEOUT, verify_tls) as client:
        yield client


async def wait_for_model(
    client: HttpClient, endpoints: Endpoints, named_model: ServedModel | None, max_wait_s: float
) -> ServedModel:
    """Waits until the server is ready, and returns `named_model`, or else the first model that the server lists.

    If `max_wait_s` is 0, the wait lasts for as long as the server says that it is loading. Otherwise it also covers a
    server that cannot be reached yet. A server that has no model list counts as ready.
    """
    status = 200  # It is only used in the error for a server that lists no model.
    model_list = b""
    try:
        model_list = await client.get_when_ready(
            endpoints.models_url, max_wait_s=max_wait_s or None, retry_if_down=max_wait_s > 0, timeout_s=_GET_TIMEOUT_S
        )
    except ServerError as error:
        not_ready = BenchError(f"no server is ready at {endpoints.completions_url}: {error}")
        if not isinstance(error, HttpStatusError):
            raise not_ready from None
        # A proxy may serve completions and yet answer 502 or 503 for the list, which a named model does not need.
        has_waited = max_wait_s > 0 or client.loading_message is not None
        if is_server_down(error) and (has_waited or named_model is None):
            raise not_ready from None
        status = error.status

    model = named_model or _parse_first_model(model_list)
    if model is None:
        advice = "set OPENAI_API_KEY" if status in (401, 403) else "pass --model"
        raise BenchError(f"{endpoints.models_url} lists no model (HTTP {status}): {advice}")
    return model


async def fetch_metrics(client: HttpClient, endpoints: Endpoints) -> str:
    """Returns the server's Prometheus metrics, or an empty string if it has none."""
    try:
        body = await client.get(endpoints.metrics_url, _GET_TIMEOUT_S)
    except ServerError:
        return ""
    return body.decode(errors="replace")


def _parse_first_model(model_list: bytes) -> ServedModel | None:
    with suppress(ValueError):
        match msgspec.json.decode(model_list):
            case {"data": [{"id": str(name)} as card, *_]}:
                return ServedModel(served_name=name, model_id=str(card.get("root") or name))
    return None
