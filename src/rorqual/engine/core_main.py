"""The step loop's process. It sees token ids only, and lives exactly as long as its socket to the server."""

import logging
import os
import select
import signal
import socket
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from queue import SimpleQueue
from typing import TYPE_CHECKING, NoReturn

from rorqual import heartbeat
from rorqual.config import EngineConfig
from rorqual.engine import messages as frames
from rorqual.engine.watchdog import TICK_S
from rorqual.errors import EngineError, describe
from rorqual.logs import show_log
from rorqual.progress import restore_cursor

if TYPE_CHECKING:
    from rorqual.engine.core import EngineCore
    from rorqual.engine.executor.executor import Crew

logger = logging.getLogger("rorqual.engine.core_main")  # __name__ is __main__
_sending = threading.Lock()

_START_FAILURE_DELAY_S = 3  # Ranks often fail to start for one cause, and rank 0's own words for it are the best.


def main(channel: socket.socket) -> NoReturn:
    commands: SimpleQueue[frames.Command] = SimpleQueue()
    threading.Thread(target=_listen, args=(channel, commands), daemon=True).start()
    start = commands.get()
    assert isinstance(start, frames.Start)
    show_log(start.log_level)
    # With OpenMP's long default spin, a CPU step stalls for as long as the HTTP process needs one of its cores.
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "10000")
    ready = threading.Event()
    try:
        threading.Thread(target=_pulse, args=(channel,), daemon=True).start()
        from rorqual.engine.core import EngineCore  # takes seconds, in which the server may go
        from rorqual.engine.executor.executor import Crew
        from rorqual.engine.structured_output import PATIENCE_S

        crew = Crew(watches_one_rank=True)
        threading.Thread(target=_report_failure, args=(channel, crew, ready), daemon=True).start()
        core = EngineCore(EngineConfig(**start.config), Path(os.fsdecode(start.folder)), PATIENCE_S, crew=crew)
        if core.settings.device.type == "cuda":  # where a start is long anyway, and steps are short
            heartbeat.enter_stage("preparing structured output")
            core.guides.warm_up()
        _send(channel, frames.Ready(core.limits, core.stats()))
        ready.set()
        _serve(channel, commands, core)
    except Exception as error:
        unforeseen = ready.is_set() and not isinstance(error, EngineError)
        logger.log(logging.ERROR if unforeseen else logging.DEBUG, "The engine failed", exc_info=True)
        _send(channel, frames.Failed(describe(error)))
        os._exit(1)


def _serve(channel: socket.socket, commands: SimpleQueue[frames.Command], core: "EngineCore") -> NoReturn:
    """All but the waits for the server count as busy, since the server may be idle or suspended for any time."""

    def has_backlog() -> bool:
        return (core.has_work() or not commands.empty()) and _has_room(channel)

    core.crew.activity.has_backlog = has_backlog
    while True:
        idle = not core.has_work()
        for _ in range(max(commands.qsize(), int(idle))):  # an idle loop sleeps until a command comes
            command = commands.get()
            with core.crew.activity:
                answer = _obey(command, core)
            if answer:
                _send(channel, answer)
        with core.crew.activity:
            updates = core.step()
            report = frames.Stepped(updates, core.stats(), core.scheduler.admitted)
        _send(channel, report)


def _obey(command: frames.Command, core: "EngineCore") -> frames.Report | None:
    match command:
        case frames.Add():
            for request in command.requests():
                for sequence in request.sequences():
                    core.add(sequence)
        case frames.Abort(ids):
            for id in ids:
                core.abort(id)
        case frames.ResetPrefixCache(running):
            return frames.PrefixCacheReset(core.reset_prefix_cache(running))
    return None


def _listen(channel: socket.socket, commands: SimpleQueue[frames.Command]) -> NoReturn:
    """Ends the process when the server goes, however it went and whatever the main thread is doing."""
    try:
        with suppress(EOFError, OSError):
            while True:
                commands.put(frames.COMMANDS.decode(frames.receive(channel)))
        restore_cursor()
    except Exception as error:
        logger.debug("The engine cannot read the server's command", exc_info=True)
        _send(channel, frames.Failed(f"it cannot read the server's command: {describe(error)}"))
    if os.getpgrp() == os.getpid():  # A stopped or stuck rank would not notice that this one has gone.
        os.killpg(0, signal.SIGKILL)
    os._exit(1)


def _pulse(channel: socket.socket) -> NoReturn:
    """Shows the server that this process runs, whatever its main thread is doing."""
    while True:
        _send(channel, frames.Alive(stage=heartbeat.stage()))
        time.sleep(TICK_S)


def _report_failure(channel: socket.socket, crew: "Crew", ready: threading.Event) -> NoReturn:
    """Tells the server of a hang or of a lost rank, even while the main thread loads, sleeps or is stuck."""
    reason = crew.wait_for_failure()
    ready.wait(_START_FAILURE_DELAY_S)
    _send(channel, frames.Failed(reason))
    time.sleep(TICK_S)  # The watchdog logs where the step was.
    os._exit(1)


def _has_room(channel: socket.socket) -> bool:
    """Whether the server keeps up with the reports."""
    room = select.poll()
    room.register(channel, select.POLLOUT)
    return bool(room.poll(0))


def _send(channel: socket.socket, report: frames.Report) -> None:
    with _sending, suppress(ConnectionError):  # the server has gone, which `_listen` acts on
        channel.sendall(frames.frame(report))


if __name__ == "__main__":
    main(socket.socket(fileno=int(sys.argv[1])))
