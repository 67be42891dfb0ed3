"""Starts the server: quick checks and the port first, then the worker, whose loading hides the rest of the start-up."""

import errno
import logging
import resource
import socket
import ssl
from contextlib import closing, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rorqual.checkpoint.source import read_text, resolve_model
from rorqual.config import EngineConfig
from rorqual.engine.core_process import EngineCoreProcess
from rorqual.engine.preflight_process import check_engine_in_subprocess
from rorqual.errors import CheckpointError, ConfigError, explain_oom, summarize_error
from rorqual.logs import configure_library_logging
from rorqual.server.http.listener import HttpServer
from rorqual.server.http.origins import is_loopback
from rorqual.server.options import ServerOptions

if TYPE_CHECKING:
    from rorqual.frontend.prompts import PromptEncoder

logger = logging.getLogger(__name__)


def serve(config: EngineConfig, options: ServerOptions) -> None:
    """Serves until SIGINT or SIGTERM."""
    _check_certificate(options)
    configure_library_logging("uvicorn", "asyncio")
    with _create_listening_socket(options.host, options.port) as listener, HttpServer(listener, options) as server:
        address, port = listener.getsockname()[:2]
        if not options.api_key and not is_loopback(address):
            logger.warning("Anyone who can reach %s can use this server: set --api-key", address)
        template = read_text(options.chat_template) if options.chat_template else None
        if template is not None and not template.strip():
            raise ConfigError(f"the chat template {options.chat_template} is empty")

        def check_before_download(config: EngineConfig, folder: Path) -> None:
            check_engine_in_subprocess(config, folder)
            _load_encoder_and_defaults(config, folder, options, template)

        if not Path(config.model).expanduser().is_dir():
            server.get_startup_stage = lambda: "downloading the model"
        folder = resolve_model(config, check_before_download)
        with EngineCoreProcess(config, folder) as worker:
            server.get_startup_stage = lambda: worker.startup_stage
            # These imports take about a second, which passes while the worker loads.
            from rorqual.frontend.async_client import AsyncEngineClient
            from rorqual.frontend.input_processor import InputProcessor
            from rorqual.server.api.service import ApiService
            from rorqual.server.http.app import create_app
            from rorqual.server.http.lifecycle import ServerLifecycle
            from rorqual.server.metrics.prometheus import PrometheusStatLogger

            try:
                encoder, defaults = _load_encoder_and_defaults(config, folder, options, template)
            except CheckpointError:
                from rorqual.models.loader import ModelLoader

                ModelLoader(config, folder)  # a fault in the model itself matters more
                raise
            ready = worker.wait_until_ready()
            factory = InputProcessor(ready.limits, encoder.tokenizer, config.seed)
            names = options.served_model_name or [config.model]
            metrics = PrometheusStatLogger(names[0], config, ready)
            engine = AsyncEngineClient(worker, ready.stats, metrics, options.max_num_queued_reqs)
            service = ApiService(names, encoder, factory, defaults, options.default_chat_template_kwargs)
            app = create_app(service, engine, metrics.render)
            scheme = "https" if options.ssl_certfile else "http"
            host = f"[{address}]" if ":" in address else address
            with closing(factory):
                lifecycle = ServerLifecycle(server, app, engine, metrics, options)
                lifecycle.run_until_stopped(f"{scheme}://{host}:{port}", on_stop=factory.close)


def _load_encoder_and_defaults(
    config: EngineConfig, folder: Path, options: ServerOptions, template: str | None
) -> tuple["PromptEncoder", dict[str, Any]]:
    """Returns the prompt encoder and the default sampling values, neither of which needs the weights."""
    from rorqual.frontend.generation_config import resolve_sampling_defaults
    from rorqual.frontend.prompts import PromptEncoder

    defaults = resolve_sampling_defaults(folder, options.generation_config, options.override_generation_config)
    with explain_oom("the tokenizer", "set skip_tokenizer_init and send token ids"):
        encoder = PromptEncoder(config, folder, template)
    encoder.check_default_template_kwargs(options.default_chat_template_kwargs)
    return encoder, defaults


def _check_certificate(options: ServerOptions) -> None:
    if options.ssl_keyfile and not options.ssl_certfile:
        raise ConfigError("--ssl-keyfile needs --ssl-certfile")
    try:
        if options.ssl_certfile:
            ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(options.ssl_certfile, options.ssl_keyfile, "")
    except OSError as error:
        raise ConfigError(f"--ssl-certfile and --ssl-keyfile cannot be used: {summarize_error(error)}") from None


def _create_listening_socket(host: str, port: int) -> socket.socket:
    """Listening claims the port before the model loads."""
    most_files = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
    with suppress(ValueError, OSError):  # the usual soft limit, 1,024, would be met before the queue is full
        resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        listener = socket.create_server((host, port), family=family, backlog=2048)
    except (OSError, OverflowError, TypeError) as error:
        if isinstance(error, OSError) and error.errno == errno.EADDRINUSE:
            raise ConfigError(f"port {port} on {host} is already in use: choose another with --port") from None
        raise ConfigError(f"cannot listen on {host} port {port}: {summarize_error(error)}") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)  # inherited, so that no token waits for an ACK
    return listener
