"""The API key."""

import secrets
from collections.abc import Sequence

from starlette.types import ASGIApp, Receive, Scope, Send

from rorqual.server.errors import ErrorResponse

_OPEN_PATHS = {"/health", "/metrics"}


class RequireKey:
    """Middleware, so that a caller without the key is refused before its body is read."""

    def __init__(self, app: ASGIApp, keys: Sequence[str]) -> None:
        self._app = app
        self._keys = [key.encode() for key in keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http" and scope["path"] not in _OPEN_PATHS:
            scheme, _, given = dict(scope["headers"]).get(b"authorization", b"").partition(b" ")
            if scheme.lower() != b"bearer" or not any(secrets.compare_digest(given, key) for key in self._keys):
                message = "the API key is missing or wrong: send it as `Authorization: Bearer KEY`"
                app = ErrorResponse(401, message, headers={"WWW-Authenticate": "Bearer"})
        await app(scope, receive, send)
