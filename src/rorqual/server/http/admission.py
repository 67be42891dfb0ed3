"""The limits that can refuse a request before its body is parsed."""

import asyncio
import time

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rorqual.errors import BusyError, EngineError, RorqualError
from rorqual.frontend.async_client import EngineClient
from rorqual.server.http.access import KEY_INDEX, OPEN_PATHS
from rorqual.server.http.errors import error_response
from rorqual.server.http.json_limits import check_outline
from rorqual.server.http.threads import VISIT, Visit
from rorqual.server.metrics.prometheus import Metrics
from rorqual.server.options import ServerOptions
from rorqual.sizes import in_units

STOPPING = "the server is stopping"

_BODIES_HELD = 64  # in all, counted in bodies of the largest size


class Gate:
    """Wraps the application, which gets each body whole."""

    def __init__(self, app: ASGIApp, engine: EngineClient, metrics: Metrics, options: ServerOptions) -> None:
        self.closed = False
        self.in_flight = 0  # POST requests, from their headers to the end of their replies
        self._held_bytes = 0
        self._app, self._engine, self._metrics, self._options = app, engine, metrics, options

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def counted(message: Message) -> None:
            if message["type"] == "http.response.start" and scope["path"] not in OPEN_PATHS:
                # The route's own path and not the caller's, so that no label holds request text.
                self._metrics.answered(getattr(scope.get("route"), "path", "none"), message["status"])
            await send(message)

        if self.closed and scope["path"] != "/metrics":
            return await error_response(EngineError(STOPPING))(scope, receive, counted)
        has_body = scope["method"] == "POST" and scope["path"] not in OPEN_PATHS
        await (self._with_body if has_body else self._app)(scope, receive, counted)

    async def _with_body(self, scope: Scope, receive: Receive, send: Send) -> None:
        VISIT.set(visit := Visit(time.monotonic(), key_index=scope.get(KEY_INDEX, 0)))
        self.in_flight += 1
        try:
            try:
                self._engine.check()
                self._engine.check_room(1, requests=self.in_flight - 1)
                unread = [await self._read(Request(scope, receive), visit)]
                await check_outline(unread[0])
            except (HTTPException, RorqualError, MemoryError) as error:
                return await error_response(error)(scope, receive, send)
            except ClientDisconnect:
                return

            async def replay() -> Message:
                return {"type": "http.request", "body": unread.pop()} if unread else await receive()

            await self._app(scope, replay, send)
        finally:
            self.in_flight -= 1
            self._held_bytes -= visit.body_bytes

    async def _read(self, request: Request, visit: Visit) -> bytes:
        most, patience = self._options.max_body_bytes, self._options.client_timeout
        too_large = f"the body is larger than {in_units(most)}, the limit of --max-body-bytes"
        if int(request.headers.get("content-length", 0)) > most:
            raise HTTPException(413, too_large)
        parts = []
        try:
            async with asyncio.timeout(patience) as timer:
                async for part in request.stream():
                    timer.reschedule(asyncio.get_running_loop().time() + patience)
                    parts.append(part)
                    visit.body_bytes += len(part)
                    self._held_bytes += len(part)
                    if visit.body_bytes > most:
                        raise HTTPException(413, too_large)
                    if self._held_bytes > _BODIES_HELD * most:
                        raise BusyError("the server holds too many large requests: try again later")
        except TimeoutError:
            raise HTTPException(408, f"no more of the body came for {patience:g} s", {"Connection": "close"}) from None
        return b"".join(parts)
