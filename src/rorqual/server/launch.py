"""Starts the server: quick checks first, then the worker, whose loading hides the rest of the start-up."""

import asyncio
import errno
import ipaddress
import logging
import socket
from collections.abc import Sequence
from pathlib import Path

from rorqual.checkpoint.source import read_text, resolve_model
from rorqual.config import EngineConfig
from rorqual.engine.client import EngineClient
from rorqual.engine.process import WorkerProcess
from rorqual.engine.prompts import PromptEncoder
from rorqual.engine.requests import RequestFactory, sampling_defaults
from rorqual.errors import CheckpointError, ConfigError, one_line

logger = logging.getLogger(__name__)


def serve(
    config: EngineConfig,
    host: str,
    port: int,
    names: Sequence[str] = (),
    api_keys: Sequence[str] = (),
    chat_template: Path | None = None,
) -> None:
    """Serves until SIGINT or SIGTERM."""
    with _listen(host, port) as listener:
        address, port = listener.getsockname()[:2]
        if not api_keys and not ipaddress.ip_address(address).is_loopback:
            logger.warning("Anyone who can reach %s can use this server: set --api-key", address)
        template = read_text(chat_template) if chat_template else None
        if template is not None and not template.strip():
            raise ConfigError(f"the chat template {chat_template} is empty")
        folder = resolve_model(config)
        with WorkerProcess(config, folder) as worker:
            from rorqual.server.app import create_app
            from rorqual.server.http import HttpServer
            from rorqual.server.service import Service

            try:
                encoder = PromptEncoder(config, folder, template)
            except CheckpointError:
                from rorqual.models.loader import Loader

                Loader(config, folder)  # a fault in the model itself matters more
                raise
            defaults = sampling_defaults(folder)
            ready = worker.wait_until_ready()
            factory = RequestFactory(ready.limits, encoder.tokenizer, config.seed)
            engine = EngineClient(worker, ready.stats)
            app = create_app(Service(names or [config.model], encoder, factory, defaults), engine, api_keys)
            url = f"http://[{address}]:{port}" if ":" in address else f"http://{address}:{port}"
            asyncio.run(HttpServer(app, engine).run_until_stopped(listener, url))


def _listen(host: str, port: int) -> socket.socket:
    """Listening claims the port before the model loads. Early connections wait until the server is ready."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, OverflowError, TypeError) as error:
        if isinstance(error, OSError) and error.errno == errno.EADDRINUSE:
            raise ConfigError(f"port {port} on {host} is already in use: choose another with --port") from None
        raise ConfigError(f"cannot listen on {host} port {port}: {one_line(error)}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # inherited, so that no token waits for an ACK
    return listener
