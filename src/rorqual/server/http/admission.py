"""The limits that can refuse a request before its body is parsed."""

import asyncio
import time

from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rorqual.errors import BusyError, EngineError, RorqualError
from rorqual.frontend.async_client import AsyncEngineClient
from rorqual.server.http.access import API_KEY_IDX_SCOPE_KEY, MONITORING_PATHS
from rorqual.server.http.context import REQUEST_CONTEXT, RequestContext
from rorqual.server.http.errors import create_error_response
from rorqual.server.http.json_limits import check_json_limits
from rorqual.server.metrics.prometheus import PrometheusStatLogger
from rorqual.server.options import ServerOptions
from rorqual.sizes import format_bytes

STOPPING_MESSAGE = "the server is stopping"

_MAX_BUFFERED_BODIES = 64  # in all, counted in bodies of the largest size


class AdmissionMiddleware:
    """Wraps the application, which gets each body whole."""

    def __init__(
        self, app: ASGIApp, engine: AsyncEngineClient, metrics: PrometheusStatLogger, options: ServerOptions
    ) -> None:
        self.is_closed = False
        self.num_in_flight = 0  # POST requests, from their headers to the end of their replies
        self._buffered_bytes = 0
        self._app, self._engine, self._metrics, self._options = app, engine, metrics, options

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def counted(message: Message) -> None:
            if message["type"] == "http.response.start" and scope["path"] not in MONITORING_PATHS:
                # The route's own path and not the caller's, so that no label holds request text.
                self._metrics.record_response(getattr(scope.get("route"), "path", "none"), message["status"])
            await send(message)

        if self.is_closed and scope["path"] != "/metrics":
            return await create_error_response(EngineError(STOPPING_MESSAGE))(scope, receive, counted)
        has_body = scope["method"] == "POST" and scope["path"] not in MONITORING_PATHS
        await (self._handle_post if has_body else self._app)(scope, receive, counted)

    async def _handle_post(self, scope: Scope, receive: Receive, send: Send) -> None:
        REQUEST_CONTEXT.set(visit := RequestContext(time.monotonic(), api_key_idx=scope.get(API_KEY_IDX_SCOPE_KEY, 0)))
        self.num_in_flight += 1
        try:
            try:
                self._engine.check_can_accept()
                self._engine.check_queue_space(1, num_http_requests=self.num_in_flight - 1)
                unread = [await self._read_body(Request(scope, receive), visit)]
                await check_json_limits(unread[0])
            except (HTTPException, RorqualError, MemoryError) as error:
                return await create_error_response(error)(scope, receive, send)
            except ClientDisconnect:
                return

            async def replay() -> Message:
                return {"type": "http.request", "body": unread.pop()} if unread else await receive()

            await self._app(scope, replay, send)
        finally:
            self.num_in_flight -= 1
            self._buffered_bytes -= visit.body_bytes

    async def _read_body(self, request: Request, visit: RequestContext) -> bytes:
        most, patience = self._options.max_body_bytes, self._options.client_timeout
        too_large = f"the body is larger than {format_bytes(most)}, the limit of --max-body-bytes"
        if int(request.headers.get("content-length", 0)) > most:
            raise HTTPException(413, too_large)
        parts = []
        try:
            async with asyncio.timeout(patience) as timer:
                async for part in request.stream():
                    timer.reschedule(asyncio.get_running_loop().time() + patience)
                    parts.append(part)
                    visit.body_bytes += len(part)
                    self._buffered_bytes += len(part)
                    if visit.body_bytes > most:
                        raise HTTPException(413, too_large)
                    if self._buffered_bytes > _MAX_BUFFERED_BODIES * most:
                        raise BusyError("the server holds too many large requests: try again later")
        except TimeoutError:
            raise HTTPException(408, f"no more of the body came for {patience:g} s", {"Connection": "close"}) from None
        return b"".join(parts)
