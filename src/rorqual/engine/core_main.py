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
from rorqual.errors import EngineError, describe_error
from rorqual.logs import configure_logging
from rorqual.progress import restore_cursor

if TYPE_CHECKING:
    from rorqual.engine.core import EngineCore
    from rorqual.engine.executor.executor import Executor

logger = logging.getLogger("rorqual.engine.core_main")  # __name__ is __main__
_send_lock = threading.Lock()

_START_FAILURE_DELAY_S = 3  # Ranks often fail to start for one cause, and rank 0's own words for it are the best.


def main(channel: socket.socket) -> NoReturn:
    commands: SimpleQueue[frames.EngineCoreCommand] = SimpleQueue()
    threading.Thread(target=_read_commands, args=(channel, commands), daemon=True).start()
    start = commands.get()
    assert isinstance(start, frames.StartEngine)
    configure_logging(start.log_level)
    # With OpenMP's long default spin, a CPU step stalls for as long as the HTTP process needs one of its cores.
    if "OMP_WAIT_POLICY" not in os.environ:
        os.environ.setdefault("GOMP_SPINCOUNT", "10000")
    ready = threading.Event()
    try:
        threading.Thread(target=_send_heartbeats, args=(channel,), daemon=True).start()
        from rorqual.engine.core import EngineCore  # takes seconds, in which the server may go
        from rorqual.engine.executor.executor import Executor
        from rorqual.engine.structured_output import SERVER_MASK_TIMEOUT_S

        crew = Executor(watch_single_rank=True)
        threading.Thread(target=_report_failure, args=(channel, crew, ready), daemon=True).start()
        core = EngineCore(
            EngineConfig(**start.config), Path(os.fsdecode(start.folder)), SERVER_MASK_TIMEOUT_S, executor=crew
        )
        if core.resolved_config.device.type == "cuda":  # where a start is long anyway, and steps are short
            heartbeat.set_startup_stage("preparing structured output")
            core.structured_output_manager.warm_up()
        _send(channel, frames.EngineReady(core.limits, core.stats()))
        ready.set()
        _run_busy_loop(channel, commands, core)
    except Exception as error:
        unforeseen = ready.is_set() and not isinstance(error, EngineError)
        logger.log(logging.ERROR if unforeseen else logging.DEBUG, "The engine failed", exc_info=True)
        _send(channel, frames.ProcessFailed(describe_error(error)))
        os._exit(1)


def _run_busy_loop(
    channel: socket.socket, commands: SimpleQueue[frames.EngineCoreCommand], core: "EngineCore"
) -> NoReturn:
    """All but the waits for the server count as busy, since the server may be idle or suspended for any time."""

    def has_backlog() -> bool:
        return (core.has_work() or not commands.empty()) and _has_room(channel)

    core.executor.activity.has_backlog = has_backlog
    while True:
        idle = not core.has_work()
        for _ in range(max(commands.qsize(), int(idle))):  # an idle loop sleeps until a command comes
            command = commands.get()
            with core.executor.activity:
                answer = _handle_command(command, core)
            if answer:
                _send(channel, answer)
        with core.executor.activity:
            updates = core.step()
            report = frames.EngineCoreOutputs(updates, core.stats(), core.scheduler.newly_admitted)
        _send(channel, report)


def _handle_command(command: frames.EngineCoreCommand, core: "EngineCore") -> frames.EngineCoreReport | None:
    match command:
        case frames.AddRequests():
            for request in command.iter_requests():
                for sequence in request.iter_sequences():
                    core.add_sequence(sequence)
        case frames.AbortSequences(ids):
            for id in ids:
                core.abort(id)
        case frames.ResetPrefixCache(running):
            return frames.ResetPrefixCacheResult(core.reset_prefix_cache(running))
    return None


def _read_commands(channel: socket.socket, commands: SimpleQueue[frames.EngineCoreCommand]) -> NoReturn:
    """Ends the process when the server goes, however it went and whatever the main thread is doing."""
    try:
        with suppress(EOFError, OSError):
            while True:
                commands.put(frames.COMMAND_DECODER.decode(frames.receive_frame(channel)))
        restore_cursor()
    except Exception as error:
        logger.debug("The engine cannot read the server's command", exc_info=True)
        _send(channel, frames.ProcessFailed(f"it cannot read the server's command: {describe_error(error)}"))
    if os.getpgrp() == os.getpid():  # A stopped or stuck rank would not notice that this one has gone.
        os.killpg(0, signal.SIGKILL)
    os._exit(1)


def _send_heartbeats(channel: socket.socket) -> NoReturn:
    """Shows the server that this process runs, whatever its main thread is doing."""
    while True:
        _send(channel, frames.Heartbeat(startup_stage=heartbeat.get_startup_stage()))
        time.sleep(TICK_S)


def _report_failure(channel: socket.socket, crew: "Executor", ready: threading.Event) -> NoReturn:
    """Tells the server of a hang or of a lost rank, even while the main thread loads, sleeps or is stuck."""
    reason = crew.wait_for_failure()
    ready.wait(_START_FAILURE_DELAY_S)
    _send(channel, frames.ProcessFailed(reason))
    time.sleep(TICK_S)  # The watchdog logs where the step was.
    os._exit(1)


def _has_room(channel: socket.socket) -> bool:
    """Whether the server keeps up with the reports."""
    room = select.poll()
    room.register(channel, select.POLLOUT)
    return bool(room.poll(0))


def _send(channel: socket.socket, report: frames.EngineCoreReport) -> None:
    with _send_lock, suppress(ConnectionError):  # the server has gone, which `_listen` acts on
        channel.sendall(frames.encode_frame(report))


if __name__ == "__main__":
    main(socket.socket(fileno=int(sys.argv[1])))
