"""The socket between rank 0 and a worker, which detects when the other end dies or falls silent."""

import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue

from rorqual.engine import messages
from rorqual.engine.subprocesses import wait_for_thread
from rorqual.engine.watchdog import TICK_S, Stopwatch
from rorqual.errors import describe_error

# This is shorter than the watchdog's timeout, so that a silent rank is reported as silent and not as a hung step.
SILENCE_TIMEOUT_S = 15.0
# How long a rank that torchrun started may be silent during start-up.
REMOTE_STARTUP_TIMEOUT_S = 300.0
# The cause that `on_lost` gets when the other end has closed its socket.
PEER_DIED = "has died"


class WorkerConnection:
    """One end of the connection between rank 0 and a worker. Both ends use this class.

    One thread puts the messages that arrive in `inbox`, and another sends `make_heartbeat()` every `TICK_S`. If the
    other end is lost, one of these threads calls `on_lost` once, with a cause that reads well after "rank N".
    `inbox` gets None when the connection ends for any reason.

    A rank that is starting may be silent, because an import can hold the GIL for a long time. So until
    `finish_startup` is called, silence counts only while `should_count_silence()` is true, and its limit is
    `silence_timeout_s`.
    """

    def __init__(
        self,
        channel: socket.socket,
        on_lost: Callable[[str], None],
        make_heartbeat: Callable[[], messages.Heartbeat],
        should_count_silence: Callable[[], bool],
        silence_timeout_s: float,
    ) -> None:
        self.inbox: SimpleQueue[messages.WorkerMessage | None] = SimpleQueue()
        self.last_heartbeat = messages.Heartbeat()  # The latest heartbeat from the other end.
        self._channel = channel
        self._on_lost = on_lost
        self._make_heartbeat = make_heartbeat
        self._should_count_silence = should_count_silence
        self._silence_timeout_s = silence_timeout_s
        self._silence_timer = Stopwatch()
        self._send_lock = threading.Lock()
        self._close_lock = threading.Lock()  # The first call of `close` takes it, and never releases it.
        self._closed = threading.Event()
        self._threads = [
            threading.Thread(target=self._read_messages, name="rorqual-connection", daemon=True),
            threading.Thread(target=self._send_heartbeats, name="rorqual-connection", daemon=True),
        ]
        for thread in self._threads:
            thread.start()

    def finish_startup(self) -> None:
        """Makes any silence of `SILENCE_TIMEOUT_S` end the connection."""
        self._silence_timer.reset()
        self._silence_timeout_s = SILENCE_TIMEOUT_S
        self._should_count_silence = lambda: True

    def send(self, frame: bytes) -> None:
        """Sends an encoded message. It raises no socket error, because the reading thread reports a lost peer."""
        with self._send_lock, suppress(OSError):
            self._channel.sendall(frame)

    def close(self, cause: str | None = None) -> None:
        """Ends the connection, and passes any `cause` to `on_lost`. Only the first call has an effect."""
        if not self._close_lock.acquire(blocking=False):
            return
        self._closed.set()
        if cause:
            self._on_lost(cause)
        self.inbox.put(None)
        with suppress(OSError):
            self._channel.shutdown(socket.SHUT_RDWR)
        self._channel.close()

    def join(self) -> None:
        """Waits for the threads of a closed connection to end."""
        for thread in self._threads:
            wait_for_thread(thread)

    def _read_messages(self) -> None:
        try:
            while True:
                message = messages.WORKER_MESSAGE_DECODER.decode(messages.receive_frame(self._channel))
                self._silence_timer.reset()
                match message:
                    case messages.Heartbeat():
                        self.last_heartbeat = message
                    case messages.ProcessFailed():
                        self.close(f"failed: {message.reason}")
                        return
                    case messages.StopWorker():
                        self.inbox.put(message)
                        self.close()
                        return
                    case _:
                        self.inbox.put(message)
        except (EOFError, OSError):
            self.close(PEER_DIED)
        except Exception as error:
            self.close(f"sent a message that could not be read: {describe_error(error)}")

    def _send_heartbeats(self) -> None:
        """Sends a heartbeat every tick, and ends the connection if the other end stays silent for too long."""
        while not self._closed.wait(TICK_S):
            if not self._should_count_silence():
                self._silence_timer.reset()
            elif self._silence_timer.tick() > self._silence_timeout_s:
                self.close(f"has not answered for {self._silence_timeout_s:g} s")
                return

            # This thread must never block, or it could not notice that the other end has stopped reading.
            if self._send_lock.acquire(blocking=False):
                with suppress(OSError, ValueError):  # Polling a closed socket raises ValueError.
                    if messages.is_writable(self._channel):
                        self._channel.sendall(messages.encode_frame(self._make_heartbeat()))
                self._send_lock.release()
