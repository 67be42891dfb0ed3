"""The step loop's process. It sees token ids only, and lives exactly as long as its socket to the server."""

import logging
import os
import socket
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from typing import NoReturn

from rorqual.config import EngineConfig
from rorqual.engine import frames
from rorqual.errors import EngineError, describe
from rorqual.logs import show_log
from rorqual.progress import restore_cursor

logger = logging.getLogger("rorqual.engine.worker")  # __name__ is __main__
_sending = threading.Lock()


def main(channel: socket.socket) -> NoReturn:
    commands: SimpleQueue[frames.Command] = SimpleQueue()
    threading.Thread(target=_listen, args=(channel, commands), daemon=True).start()
    start = commands.get()
    assert isinstance(start, frames.Start)
    show_log(start.log_level)
    # With OpenMP's long default spin, a CPU step stalls for as long as the HTTP process needs one of its cores.
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "10000")
    ready = False
    try:
        from rorqual.engine.core import EngineCore  # takes seconds, in which the server may go
        from rorqual.engine.guides import PATIENCE_S

        core = EngineCore(EngineConfig(**start.config), Path(os.fsdecode(start.folder)), PATIENCE_S)
        if core.settings.device.type == "cuda":  # where a start is long anyway, and steps are short
            core.guides.warm_up()
        _send(channel, frames.Ready(core.limits, core.stats()))
        ready = True
        if core.crew.mesh.venue.size > 1:
            threading.Thread(target=_pulse, args=(channel, lambda: core.crew.failure), daemon=True).start()
        while True:
            idle = not core.has_work()
            for _ in range(max(commands.qsize(), int(idle))):  # an idle loop sleeps until a command comes
                match commands.get():
                    case frames.Add(request):
                        for sequence in request.sequences():
                            core.add(sequence)
                    case frames.Abort(ids):
                        for id in ids:
                            core.abort(id)
                    case frames.ResetPrefixCache(running):
                        _send(channel, frames.PrefixCacheReset(core.reset_prefix_cache(running)))
            updates = core.step()
            _send(channel, frames.Stepped(updates, core.stats(), core.scheduler.admitted))
    except Exception as error:
        unforeseen = ready and not isinstance(error, EngineError)
        logger.log(logging.ERROR if unforeseen else logging.DEBUG, "The engine failed", exc_info=True)
        _send(channel, frames.Failed(describe(error)))
        os._exit(1)


def _listen(channel: socket.socket, commands: SimpleQueue[frames.Command]) -> NoReturn:
    """Ends the process when the server goes, however it went and whatever the main thread is doing."""
    try:
        with suppress(EOFError, OSError):
            while True:
                commands.put(frames.COMMANDS.decode(frames.receive(channel)))
        restore_cursor()
    except Exception:
        logger.exception("The engine cannot read the server's command")
    os._exit(1)


def _pulse(channel: socket.socket, failure: Callable[[], str | None]) -> NoReturn:
    """Shows the server that this rank lives, and tells it of another's failure, even while the loop sleeps or hangs."""
    while not (reason := failure()):
        _send(channel, frames.Alive())
        time.sleep(1)
    _send(channel, frames.Failed(reason))
    os._exit(1)


def _send(channel: socket.socket, report: frames.Report) -> None:
    with _sending, suppress(ConnectionError):  # the server has gone, which `_listen` acts on
        channel.sendall(frames.frame(report))


if __name__ == "__main__":
    main(socket.socket(fileno=int(sys.argv[1])))
