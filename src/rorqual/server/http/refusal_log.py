"""Logs one line for each request that gets an error, at a limited rate."""

import asyncio
import logging
from collections import Counter
from typing import NamedTuple

from starlette.types import Scope

from rorqual.escaping import escape
from rorqual.server.http.access import MONITORING_PATHS
from rorqual.server.http.errors import ERROR_SCOPE_KEY, ErrorResponse

logger = logging.getLogger(__name__)

_WINDOW_S = 10.0
_MAX_LINES_PER_WINDOW = 50
# This lower limit keeps one client that retries in a loop from hiding the errors of all the others.
_MAX_ALIKE_LINES_PER_WINDOW = 10
_MAX_NAME_LEN = 100


class _Refusal(NamedTuple):
    status: int
    route: str
    field: str | None


class RefusalLog:
    """Logs the status, route, field and request id of refusals, and counts those that exceed its rate.

    An error's message is never logged, because it may quote the conversation.
    """

    def __init__(self) -> None:
        # These fields cover the current window, which opens with its first refusal.
        self._num_lines: Counter[_Refusal] = Counter()
        self._num_unlogged = 0

    def record_response(self, scope: Scope, status: int, request_id: str) -> None:
        """Logs the response if it is a refusal. A probe's is left out, since it repeats until the server is ready."""
        error: ErrorResponse | None = scope.get(ERROR_SCOPE_KEY)
        if error:
            status = error.status_code  # An error that is sent as a stream has the HTTP status 200.
        is_probe = status == 503 and scope["path"] in MONITORING_PATHS
        if status < 400 or is_probe:
            return

        route = escape(f"{scope['method']} {scope['path']}", _MAX_NAME_LEN)
        field = escape(error.field, _MAX_NAME_LEN) if error and error.field else None
        if self._admit(_Refusal(status, route, field)):
            logger.info("Refused a request: status %d, route %r, field %r, id %r", status, route, field, request_id)

    def _admit(self, refusal: _Refusal) -> bool:
        """Counts the refusal, and returns whether the window has room for its line."""
        if not self._num_lines:
            asyncio.get_running_loop().call_later(_WINDOW_S, self._close_window)

        is_window_full = self._num_lines.total() >= _MAX_LINES_PER_WINDOW
        if is_window_full or self._num_lines[refusal] >= _MAX_ALIKE_LINES_PER_WINDOW:
            self._num_unlogged += 1
            return False
        self._num_lines[refusal] += 1
        return True

    def _close_window(self) -> None:
        if self._num_unlogged:
            logger.info("Refused %d more requests in the last %g s", self._num_unlogged, _WINDOW_S)
        self._num_lines.clear()
        self._num_unlogged = 0
