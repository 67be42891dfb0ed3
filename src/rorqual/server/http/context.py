"""The current request."""

from contextvars import ContextVar
from dataclasses import dataclass


@dataclass
class RequestContext:
    arrival_time: float  # in `time.monotonic` seconds
    body_bytes: int = 0
    api_key_idx: int = 0  # of its API key, among the server's


REQUEST_CONTEXT: ContextVar[RequestContext] = ContextVar("visit")


def current_api_key_idx() -> int:
    visit = REQUEST_CONTEXT.get(None)
    return visit.api_key_idx if visit else 0
