"""Runs uvicorn from the moment that the port listens, before there is a model to serve."""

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
from rorqual.server.options import ServerOptions

FLUSH_TIMEOUT_S = 2  # for clients to take their last bytes


class HttpServer(uvicorn.Server):
    """Answers 503 until it is given the application.

    The download and the start-up stay on the main thread, where a signal interrupts them at once. Meanwhile the event
    loop runs on a second thread. `run_on_this_thread` then moves that same loop to the main thread, so a connection
    that was opened during the start-up stays open.
    """

    def __init__(self, listener: socket.socket, options: ServerOptions) -> None:
        self.get_startup_stage: Callable[[], str] = lambda: "reading its settings"  # what the start-up is doing
        self.app: ASGIApp = self._respond_not_ready
        self.on_rejection: Callable[[int], None] = lambda status: None
        self.should_stop: Callable[[], bool] = lambda: False  # asked ten times a second

        address = listener.getsockname()[0]
        config = uvicorn.Config(
            AccessMiddleware(self._call_app, options, address, lambda status: self.on_rejection(status)),
            lifespan="off",
            ws="none",
            log_config=None,
            log_level="warning",
            access_log=False,
            timeout_keep_alive=75,  # longer than clients keep a connection, so that they are the ones to close it
            timeout_graceful_shutdown=2 * FLUSH_TIMEOUT_S,
            ssl_certfile=options.ssl_certfile,
            ssl_keyfile=options.ssl_keyfile,
        )
        config.load()  # On the other thread, a failure would go unseen until the model had loaded.
        super().__init__(config)
        self.servers = []
        self._listener = listener
        self._options = options
        self._stalled_since: dict[tuple[Any, ...], float] = {}  # since when a connection has been in a state
        self._runner = asyncio.Runner()
        self._loop = self._runner.get_loop()
        self._startup_thread = threading.Thread(target=self._loop.run_forever, name="http", daemon=True)

    def __enter__(self) -> Self:
        sys.setswitchinterval(0.0005)  # the loop waits this long for a busy thread after each system call
        # uvicorn leaves signals alone when it starts outside the main thread.
        self.serve_task = self._loop.create_task(self.serve([self._listener]))
        self._startup_thread.start()
        return self

    def __exit__(self, *exception: object) -> None:
        """After a failed or interrupted start-up there is no request to finish, so nothing is waited for."""
        if self._loop.is_closed():
            return
        self._stop_startup_thread()
        for server in self.servers:
            server.close()
        self.abort_all_connections()
        self._runner.close()

    def run_on_this_thread(self, main: Coroutine[Any, Any, None]) -> None:
        """Runs `main` in the server's event loop, and then closes the loop. `main` should await `serving`."""
        self._stop_startup_thread()
        with self._runner:
            self._runner.run(main)

    def _stop_startup_thread(self) -> None:
        if self._startup_thread.is_alive():
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._startup_thread.join()

    async def _call_app(self, scope: Scope, receive: Receive, send: Send) -> None:
        await self.app(scope, receive, send)

    async def _respond_not_ready(self, scope: Scope, receive: Receive, send: Send) -> None:
        response = ErrorResponse(
            503, f"the server is still starting: {self.get_startup_stage()}", headers={"Retry-After": "1"}
        )
        await response(scope, receive, send)

    async def on_tick(self, counter: int) -> bool:
        """Called ten times a second, until it returns True."""
        await super().on_tick(counter)
        if counter % 5 == 0:
            self._abort_stalled_connections()
        return self.should_stop()

    def has_unsent_bytes(self) -> bool:
        return any(connection.transport.get_write_buffer_size() for connection in self.server_state.connections)

    def _abort_stalled_connections(self) -> None:
        """Those who take none of their reply, or never finish their headers. uvicorn would wait for ever."""
        now, since, self._stalled_since = time.monotonic(), self._stalled_since, {}
        connection: Any
        for connection in list(self.server_state.connections):
            unsent, exchange = connection.transport.get_write_buffer_size(), connection.cycle
            if unsent or ((not exchange or exchange.response_complete) and not connection.timeout_keep_alive_task):
                state = connection, exchange, unsent
                if now - self._stalled_since.setdefault(state, since.get(state, now)) > self._options.client_timeout:
                    connection.transport.abort()

    def abort_all_connections(self) -> None:
        for connection in list(self.server_state.connections):
            connection.transport.abort()
