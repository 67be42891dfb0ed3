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
from rorqual.engine.executor.connection import REMOTE_START_SILENCE_S, Link
from rorqual.engine.watchdog import Activity
from rorqual.errors import EngineError, describe
from rorqual.heartbeat import waiting_for_ranks
from rorqual.logs import show_log
from rorqual.parallel.rendezvous import Venue
from rorqual.scheduler.output import Masks

logger = logging.getLogger(__name__)


class _Launched(NamedTuple):
    """What a rank that torchrun started knows better than rank 0."""

    config: EngineConfig  # for its model's folder, and its device
    venue: Venue
    store: Any


def main() -> NoReturn:
    """For a process that rank 0 has started."""
    _follow(socket.socket(fileno=int(sys.argv[1])), None)


def follow_if_not_first(config: EngineConfig) -> None:
    """Under torchrun, only rank 0 returns. The others serve it until it stops, and then exit."""
    venue = Venue.from_torchrun(config) if config.ranks > 1 else None
    if venue is None or not venue.rank:
        return
    from rorqual.parallel.mesh import open_store

    store = open_store(venue)
    port, secret = store.get("leader").decode().split()
    channel = socket.create_connection(("127.0.0.1" if venue.on_one_machine else os.environ["MASTER_ADDR"], int(port)))
    channel.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    channel.sendall(f"{secret} {venue.rank:08}".encode())
    _follow(channel, _Launched(config, venue, store))


def _follow(channel: socket.socket, launched: _Launched | None) -> NoReturn:
    def leave(reason: str, link: Link | None = None) -> NoReturn:
        if launched:  # otherwise rank 0 speaks for it
            print(f"rorqual: error: {reason}", file=sys.stderr, flush=True)
        if link:
            link.send(frames.frame(frames.Failed(reason)))
        os._exit(1)

    def lost(cause: str) -> NoReturn:
        leave(f"rank 0 {cause}")

    # On one machine the socket closes with rank 0, whose program may be silent for any time between its calls.
    activity = Activity()
    link = Link(channel, lost, activity.pulse, lambda: launched is not None, REMOTE_START_SILENCE_S)
    try:
        if isinstance(join := link.inbox.get(), frames.Join):
            _serve(link, join, launched, activity)
    except Exception as error:
        logger.debug("A rank failed", exc_info=True)
        leave(describe(error), link)
    os._exit(0)


def _serve(link: Link, join: frames.Join, launched: _Launched | None, activity: Activity) -> None:
    show_log(join.start.log_level if join.start.log_level < logging.INFO else logging.ERROR)
    import torch

    from rorqual.engine.device_progress import probe_device
    from rorqual.engine.preflight import check_model
    from rorqual.models.loader import Loader
    from rorqual.parallel.mesh import WATCHED_PATIENCE, connect, open_store
    from rorqual.runner.resolved_config import find_device
    from rorqual.runner.startup import start_runner

    torch.set_num_threads(join.start.threads)
    config, folder, venue = EngineConfig(**join.start.config), Path(os.fsdecode(join.start.folder)), join.venue
    if launched:
        config = replace(config, device=launched.config.device)
        own_copy = replace(config, model=launched.config.model, revision=launched.config.revision)
        folder, venue = resolve_model(own_copy, check_model), launched.venue
    loader = Loader(config, folder, venue.rank)
    device = find_device(config.device, loader.architecture, venue)
    for _ in range(frames.ROLL_CALLS):
        if not isinstance(link.inbox.get(), frames.Joining):
            return
        link.send(frames.frame(frames.Joining()))
    mesh = connect(loader.place, venue, launched.store if launched else open_store(venue), device, WATCHED_PATIENCE)
    runner = start_runner(config, loader, mesh)
    with suppress(ValueError):  # outside the main thread
        for number in signal.SIGINT, signal.SIGTERM:  # when the whole group is signalled, rank 0 needs it to drain
            signal.signal(number, signal.SIG_IGN)
    activity.has_backlog = lambda: not link.inbox.empty()
    if launched:
        link.watch()
    if device.type == "cuda":
        probe_device(runner, lambda: activity.busy or link.last_pulse.busy)

    def masks() -> Masks:
        with waiting_for_ranks():
            order = link.inbox.get()
        if not isinstance(order, frames.Conclude):
            raise EngineError("rank 0 stopped in the middle of a step")
        return order.masks

    while isinstance(order := link.inbox.get(), frames.Run):
        with activity:
            runner.launch(order.plan, masks if order.guided else None)
