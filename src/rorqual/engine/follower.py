"""A rank other than 0. It lives exactly as long as its link to that one."""

import logging
import os
import socket
import sys
from dataclasses import replace
from pathlib import Path
from typing import Any, NoReturn

from rorqual.checkpoint.source import resolve_model
from rorqual.config import EngineConfig
from rorqual.engine import frames
from rorqual.engine.link import Link
from rorqual.errors import describe
from rorqual.logs import show_log
from rorqual.parallel.place import Venue

logger = logging.getLogger(__name__)


def main() -> NoReturn:
    """For a process that rank 0 has started."""
    _follow(socket.socket(fileno=int(sys.argv[1])))


def follow_if_not_first(config: EngineConfig) -> None:
    """Under torchrun, only rank 0 returns. The others serve it until it stops, and then exit."""
    venue = Venue.from_torchrun(config) if config.ranks > 1 else None
    if venue is None or not venue.rank:
        return
    from rorqual.parallel.mesh import open_store

    folder, store = resolve_model(config), open_store(venue)
    port, secret = store.get("leader").decode().split()
    channel = socket.create_connection(("127.0.0.1" if venue.on_one_machine else os.environ["MASTER_ADDR"], int(port)))
    channel.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    channel.sendall(f"{secret} {venue.rank:08}".encode())
    _follow(channel, (config.device, folder, venue, store))


def _follow(channel: socket.socket, own: tuple[str, Path, Venue, Any] | None = None) -> NoReturn:
    """The options are rank 0's. A rank that torchrun started has its `own` device, folder, venue and store."""

    def leave(cause: str) -> NoReturn:
        if own:  # otherwise rank 0 speaks for it
            print(f"rorqual: error: rank 0 {cause}", file=sys.stderr, flush=True)
        os._exit(1)

    link = Link(channel, leave)
    try:
        if not isinstance(join := link.inbox.get(), frames.Join):
            os._exit(0)
        show_log(join.start.log_level if join.start.log_level < logging.INFO else logging.ERROR)
        import torch

        from rorqual.models.loader import Loader
        from rorqual.parallel.mesh import open_store
        from rorqual.runner.startup import join_ranks, start_runner

        torch.set_num_threads(join.start.threads)
        config, folder = EngineConfig(**join.start.config), Path(os.fsdecode(join.start.folder))
        device, folder, venue, store = own or (config.device, folder, join.venue, open_store(join.venue))
        config = replace(config, device=device)
        loader = Loader(config, folder, venue.rank)
        link.send(frames.frame(frames.Joining()))
        runner = start_runner(config, loader, join_ranks(config, loader, venue, store))
        link.watched = True
        while isinstance(order := link.inbox.get(), frames.Run):
            runner.launch(order.plan)
    except Exception as error:
        logger.debug("A rank failed", exc_info=True)
        link.send(frames.frame(frames.Failed(describe(error))))
        os._exit(1)
    os._exit(0)
