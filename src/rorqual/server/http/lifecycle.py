"""Serves a loaded model until a signal or the engine's death, and then ends requests in good order."""

import asyncio
import gc
import logging
import math
import signal
import time
from collections.abc import Callable
from types import FrameType

from starlette.types import ASGIApp

from rorqual.errors import EngineError
from rorqual.frontend.async_client import AsyncEngineClient
from rorqual.server.http.admission import STOPPING_MESSAGE, AdmissionMiddleware
from rorqual.server.http.listener import FLUSH_TIMEOUT_S, HttpServer
from rorqual.server.http.threads import BodySizeExecutor
from rorqual.server.metrics.prometheus import PrometheusStatLogger
from rorqual.server.metrics.status import log_status_periodically
from rorqual.server.options import ServerOptions

logger = logging.getLogger(__name__)

_EXIT_DELAY_AFTER_FAILURE_S = 5  # for /health to tell of the engine's death


class ServerLifecycle:
    def __init__(
        self,
        server: HttpServer,
        app: ASGIApp,
        engine: AsyncEngineClient,
        metrics: PrometheusStatLogger,
        options: ServerOptions,
    ) -> None:
        self._server = server
        self._admission = AdmissionMiddleware(app, engine, metrics, options)
        self._engine = engine
        self._metrics = metrics
        self._options = options
        self._engine_failure: str | None = None
        self._first_signal: int | None = None
        self._has_logged_shutdown = False
        self._shutdown_deadline = math.inf

    def run_until_stopped(self, url: str, on_stop: Callable[[], None]) -> None:
        """Returns after SIGINT or SIGTERM. Raises `EngineError` if the engine dies.

        `on_stop` must end whatever the executor's threads wait for, since closing the event loop joins them.
        """
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self._on_signal)
        self._server.run_on_this_thread(self._serve(url, on_stop))
        if self._engine_failure:
            raise EngineError(self._engine_failure)

    async def _serve(self, url: str, on_stop: Callable[[], None]) -> None:
        asyncio.get_running_loop().set_default_executor(BodySizeExecutor())
        gc.freeze()  # a collection stops every thread, and need not walk what start-up made
        gc.set_threshold(10_000)  # At the default of 700, the objects of one step set off several collections.
        await self._engine.connect()
        chores = [asyncio.create_task(self._watch_engine())]
        if not self._options.disable_log_stats:
            chores.append(asyncio.create_task(log_status_periodically(self._metrics)))
        self._server.app = self._admission
        self._server.on_rejection = lambda status: self._metrics.record_response("none", status)
        self._server.should_stop = self._stop_if_due
        logger.info("Ready on %s", url)
        await self._server.serve_task
        for chore in chores:
            chore.cancel()
        on_stop()

    def _on_signal(self, number: int, frame: FrameType | None) -> None:
        if self._first_signal is None:
            self._first_signal = number
            self._admission.is_closed = True
            self._shutdown_deadline = min(self._shutdown_deadline, time.monotonic() + self._options.shutdown_timeout)
        elif signal.SIGINT in (number, self._first_signal):  # SIGTERM comes twice where a wrapper passes it on
            self._shutdown_deadline = 0

    def _stop_if_due(self) -> bool:
        if self._admission.is_closed and not self._has_logged_shutdown:  # a signal's handler may not log
            self._has_logged_shutdown = True
            limit = self._options.shutdown_timeout
            logger.info(
                "Stopping. Requests in flight: %d, which have %g s to finish", self._admission.num_in_flight, limit
            )
        drained = (
            self._admission.is_closed and not self._admission.num_in_flight and not self._server.has_unsent_bytes()
        )
        if time.monotonic() < self._shutdown_deadline and not drained:
            return False
        self._engine.stop(STOPPING_MESSAGE)  # what is left gets an error, and not a broken connection
        asyncio.get_running_loop().call_later(FLUSH_TIMEOUT_S, self._server.abort_all_connections)
        return True

    async def _watch_engine(self) -> None:
        self._engine_failure = await self._engine.run_output_handler()
        logger.error("Stopping: %s", self._engine_failure)
        self._shutdown_deadline = min(self._shutdown_deadline, time.monotonic() + _EXIT_DELAY_AFTER_FAILURE_S)
