"""Runs uvicorn from the moment that the socket starts listening, before there is a model to serve."""

import asyncio
import socket
import sys
import threading
import time
from collections.abc import Callable, Coroutine
from typing import Any, Self

import uvicorn
from starlette.types import ASGIApp, Receive, Scope, Send

from rorqual.server.http.access import AccessMiddleware
from rorqual.server.http.errors import ErrorResponse
from rorqual.server.http.request_ids import RequestIdMiddleware
from rorqual.server.options import ServerOptions

FLUSH_TIMEOUT_S = 2  # At shutdown, clients get this long to read their last bytes.

# This exceeds the time for which clients keep an idle connection, so the client closes it first.
_KEEP_ALIVE_TIMEOUT_S = 75
# After each system call, the event loop may wait this long for a busy thread to release the GIL. The default is 5 ms.
_GIL_SWITCH_INTERVAL_S = 0.0005
_TICKS_PER_STALL_CHECK = 5


class HttpServer(uvicorn.Server):
    """A uvicorn server that responds with a 503 until its `app` is set.

    The download and the start-up stay on the main thread, where a signal interrupts them at once. Meanwhile the event
    loop runs on a second thread. `run_on_this_thread` then moves that same loop to the main thread, so a connection
    that was opened during the start-up stays open.
    """

    def __init__(self, listener: socket.socket, options: ServerOptions) -> None:
        # `serve` and `ServerLifecycle` replace these four callables as the start-up proceeds.
        self.get_startup_stage: Callable[[], str] = lambda: "reading its settings"
        self.app: ASGIApp = self._respond_not_ready
        self.on_rejection: Callable[[int], None] = lambda status: None
        self.should_stop: Callable[[], bool] = lambda: False

        address = listener.getsockname()[0]
        access = AccessMiddleware(
            self._call_app, options, address=address, on_rejection=lambda status: self.on_rejection(status)
        )
        config = uvicorn.Config(
            RequestIdMiddleware(access),
            lifespan="off",
            ws="none",
            log_config=None,
            log_level="warning",
            access_log=False,
            timeout_keep_alive=_KEEP_ALIVE_TIMEOUT_S,
            timeout_graceful_shutdown=2 * FLUSH_TIMEOUT_S,
            ssl_certfile=options.ssl_certfile,
            ssl_keyfile=options.ssl_keyfile,
        )
        # If uvicorn loaded the config on the second thread, a failure would go unseen until the model had loaded.
        config.load()
        super().__init__(config)
        self.servers = []  # Uvicorn sets this only once it has started, and `__exit__` may run before that.

        self._listener = listener
        self._options = options
        # This maps the state of each connection that is waiting for its client to the time when that state began.
        self._stalled_since: dict[tuple[Any, ...], float] = {}
        self._runner = asyncio.Runner()
        self._loop = self._runner.get_loop()
        self._startup_thread = threading.Thread(target=self._loop.run_forever, name="http", daemon=True)

    def __enter__(self) -> Self:
        sys.setswitchinterval(_GIL_SWITCH_INTERVAL_S)
        # Uvicorn installs no signal handlers when it starts outside the main thread.
        self.serve_task = self._loop.create_task(self.serve([self._listener]))
        self._startup_thread.start()
        return self

    def __exit__(self, *exc_info: object) -> None:
        """Closes everything at once after a failed or interrupted start-up, when there is no request to finish."""
        if self._loop.is_closed():
            return
        self._stop_startup_thread()
        for server in self.servers:
            server.close()
        self.abort_all_connections()
        self._runner.close()

    def run_on_this_thread(self, main: Coroutine[Any, Any, None]) -> None:
        """Runs `main` in the server's event loop, and then closes the loop. `main` should await `serve_task`."""
        self._stop_startup_thread()
        with self._runner:
            self._runner.run(main)

    async def on_tick(self, counter: int) -> bool:
        """Returns whether to shut down. Uvicorn calls this ten times a second."""
        await super().on_tick(counter)
        if counter % _TICKS_PER_STALL_CHECK == 0:
            self._abort_stalled_connections()
        return self.should_stop()

    def has_unsent_bytes(self) -> bool:
        return any(connection.transport.get_write_buffer_size() for connection in self.server_state.connections)

    def abort_all_connections(self) -> None:
        for connection in list(self.server_state.connections):
            connection.transport.abort()

    def _abort_stalled_connections(self) -> None:
        """Drops clients that have stopped reading, or that never finish their headers. Uvicorn would wait forever."""
        now = time.monotonic()
        previously_stalled_since = self._stalled_since
        self._stalled_since = {}

        connection: Any
        for connection in list(self.server_state.connections):
            unsent_bytes = connection.transport.get_write_buffer_size()
            cycle = connection.cycle  # This is uvicorn's record of the connection's latest request and response.
            is_between_requests = not cycle or cycle.response_complete
            # Uvicorn's keep-alive timer covers an idle connection, but stops at the first byte of the next request.
            is_awaiting_headers = is_between_requests and not connection.timeout_keep_alive_task
            if not unsent_bytes and not is_awaiting_headers:
                continue

            # Any progress changes the state, which restarts the clock.
            state = (connection, cycle, unsent_bytes)
            stalled_since = previously_stalled_since.get(state, now)
            self._stalled_since[state] = stalled_since
            if now - stalled_since > self._options.client_timeout:
                connection.transport.abort()

    def _stop_startup_thread(self) -> None:
        if self._startup_thread.is_alive():
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._startup_thread.join()

    async def _call_app(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Looks up `app` for each request, since it is replaced when the model is ready."""
        await self.app(scope, receive, send)

    async def _respond_not_ready(self, scope: Scope, receive: Receive, send: Send) -> None:
        message = f"the server is still starting: {self.get_startup_stage()}"
        response = ErrorResponse(503, message, headers={"Retry-After": "1"})
        await response(scope, receive, send)
