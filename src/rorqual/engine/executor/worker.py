"""A rank other than 0. It lives exactly as long as its link to that one."""

import logging
import os
import signal
import socket
import sys
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple, NoReturn

from rorqual.checkpoint.source import resolve_model
from rorqual.config import EngineConfig
from rorqual.engine import messages as frames
from rorqual.engine.executor.connection import REMOTE_STARTUP_TIMEOUT_S, WorkerConnection
from rorqual.engine.watchdog import ActivityTracker
from rorqual.errors import EngineError, describe_error
from rorqual.heartbeat import waiting_for_ranks
from rorqual.logs import configure_logging
from rorqual.parallel.rendezvous import Rendezvous
from rorqual.scheduler.output import GrammarBitmasks

logger = logging.getLogger(__name__)


class _TorchrunContext(NamedTuple):
    """What a rank that torchrun started knows better than rank 0."""

    config: EngineConfig  # for its model's folder, and its device
    rendezvous: Rendezvous
    store: Any


def main() -> NoReturn:
    """For a process that rank 0 has started."""
    _run_worker(socket.socket(fileno=int(sys.argv[1])), None)


def run_if_torchrun_worker(config: EngineConfig) -> None:
    """Under torchrun, only rank 0 returns. The others serve it until it stops, and then exit."""
    venue = Rendezvous.from_torchrun(config) if config.world_size > 1 else None
    if venue is None or not venue.rank:
        return
    from rorqual.parallel.mesh import open_store

    store = open_store(venue)
    port, secret = store.get("leader").decode().split()
    channel = socket.create_connection(("127.0.0.1" if venue.is_single_node else os.environ["MASTER_ADDR"], int(port)))
    channel.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    channel.sendall(f"{secret} {venue.rank:08}".encode())
    _run_worker(channel, _TorchrunContext(config, venue, store))


def _run_worker(channel: socket.socket, launched: _TorchrunContext | None) -> NoReturn:
    def leave(reason: str, link: WorkerConnection | None = None) -> NoReturn:
        if launched:  # otherwise rank 0 speaks for it
            print(f"rorqual: error: {reason}", file=sys.stderr, flush=True)
        if link:
            link.send(frames.encode_frame(frames.ProcessFailed(reason)))
        os._exit(1)

    def lost(cause: str) -> NoReturn:
        leave(f"rank 0 {cause}")

    # On one machine the socket closes with rank 0, whose program may be silent for any time between its calls.
    activity = ActivityTracker()
    link = WorkerConnection(
        channel, lost, activity.make_heartbeat, lambda: launched is not None, REMOTE_STARTUP_TIMEOUT_S
    )
    try:
        if isinstance(join := link.inbox.get(), frames.InitWorker):
            _serve(link, join, launched, activity)
    except Exception as error:
        logger.debug("A rank failed", exc_info=True)
        leave(describe_error(error), link)
    os._exit(0)


def _serve(
    link: WorkerConnection, join: frames.InitWorker, launched: _TorchrunContext | None, activity: ActivityTracker
) -> None:
    configure_logging(join.start.log_level if join.start.log_level < logging.INFO else logging.ERROR)
    import torch

    from rorqual.engine.device_progress import start_device_probe
    from rorqual.engine.preflight import check_model
    from rorqual.models.loader import ModelLoader
    from rorqual.parallel.mesh import TIMEOUT_WITH_WATCHDOG, init_mesh, open_store
    from rorqual.runner.resolved_config import find_device
    from rorqual.runner.startup import start_runner

    torch.set_num_threads(join.start.num_threads)
    config, folder, venue = EngineConfig(**join.start.config), Path(os.fsdecode(join.start.folder)), join.rendezvous
    if launched:
        config = replace(config, device=launched.config.device)
        own_copy = replace(config, model=launched.config.model, revision=launched.config.revision)
        folder, venue = resolve_model(own_copy, check_model), launched.rendezvous
    loader = ModelLoader(config, folder, venue.rank)
    device = find_device(config.device, loader.architecture, venue)
    for _ in range(frames.NUM_ROLL_CALLS):
        if not isinstance(link.inbox.get(), frames.RollCall):
            return
        link.send(frames.encode_frame(frames.RollCall()))
    mesh = init_mesh(
        loader.parallel_rank, venue, launched.store if launched else open_store(venue), device, TIMEOUT_WITH_WATCHDOG
    )
    runner = start_runner(config, loader, mesh)
    with suppress(ValueError):  # outside the main thread
        for number in signal.SIGINT, signal.SIGTERM:  # when the whole group is signalled, rank 0 needs it to drain
            signal.signal(number, signal.SIG_IGN)
    activity.has_backlog = lambda: not link.inbox.empty()
    if launched:
        link.finish_startup()
    if device.type == "cuda":
        start_device_probe(runner, lambda: activity.is_busy or link.last_heartbeat.is_busy)

    def masks() -> GrammarBitmasks:
        with waiting_for_ranks():
            order = link.inbox.get()
        if not isinstance(order, frames.SampleTokens):
            raise EngineError("rank 0 stopped in the middle of a step")
        return order.bitmasks

    while isinstance(order := link.inbox.get(), frames.ExecuteModel):
        with activity:
            runner.launch(order.scheduler_output, masks if order.needs_bitmasks else None)
