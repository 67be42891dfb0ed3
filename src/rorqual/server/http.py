"""Runs uvicorn beside the engine's client, and ends both in good order."""

import asyncio
import logging
import signal
import socket
from types import FrameType

import uvicorn
from fastapi import FastAPI

from rorqual.engine.client import EngineClient
from rorqual.errors import EngineError

logger = logging.getLogger(__name__)

GRACE_SECONDS = 5  # for requests to finish after a signal, and for /health to tell of the engine's death


class HttpServer(uvicorn.Server):
    def __init__(self, app: FastAPI, engine: EngineClient) -> None:
        config = uvicorn.Config(
            app,
            lifespan="off",
            ws="none",
            log_level="warning",
            access_log=False,
            timeout_keep_alive=75,  # longer than clients keep a connection, so that they are the ones to close it
            timeout_graceful_shutdown=GRACE_SECONDS + 2,
        )
        super().__init__(config)
        self._engine = engine
        self._failure: str | None = None

    async def run_until_stopped(self, listener: socket.socket, url: str) -> None:
        """Returns after SIGINT or SIGTERM. Raises `EngineError` if the engine dies."""
        self._loop = asyncio.get_running_loop()
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, self.handle_exit)
        await self._engine.connect()
        watcher = asyncio.create_task(self._watch_engine())
        logger.info("Ready on %s", url)
        await self.serve([listener])
        watcher.cancel()
        if self._failure:
            raise EngineError(self._failure)

    def handle_exit(self, sig: int, frame: FrameType | None) -> None:
        """Requests that outlast the grace period, or a second signal, get an error and not a broken connection."""
        delay = 0 if self.should_exit else GRACE_SECONDS
        self.should_exit = True
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._loop.call_later, delay, self._engine.stop, "the server is stopping")

    async def _watch_engine(self) -> None:
        reason = await self._engine.listen()
        if not self.should_exit:  # a service manager may have signalled both processes
            self._failure = reason
            logger.error("Stopping: %s", reason)
            await asyncio.sleep(GRACE_SECONDS)
            self.should_exit = True
