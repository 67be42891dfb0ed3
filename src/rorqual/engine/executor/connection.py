"""A socket between two ranks that notices when the other end dies or falls silent."""

import select
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue

from rorqual.engine import messages as frames
from rorqual.engine.subprocesses import wait_for_thread
from rorqual.engine.watchdog import TICK_S, Stopwatch
from rorqual.errors import describe_error

SILENCE_TIMEOUT_S = 15.0  # Under the watchdog's limit, so that a silent rank is reported as such.
REMOTE_STARTUP_TIMEOUT_S = 300.0
PEER_DIED = "has died"


class WorkerConnection:
    """Each end sends its `pulse` every tick. `lost` gets the cause once, on another thread, and then `inbox` gets None.

    A rank that is starting may be silent, since an import can hold the GIL for long. So until `watch` is called,
    silence counts only while `suspect` returns True, and the limit is `silence_s`.
    """

    def __init__(
        self,
        channel: socket.socket,
        lost: Callable[[str], None],
        pulse: Callable[[], frames.Heartbeat],
        suspect: Callable[[], bool],
        silence_s: float,
    ) -> None:
        self.inbox: SimpleQueue[frames.WorkerMessage | None] = SimpleQueue()
        self.last_heartbeat = frames.Heartbeat()  # of the other end
        self._channel = channel
        self._on_lost = lost
        self._make_heartbeat = pulse
        self._should_count_silence = suspect
        self._silence_timeout_s = silence_s
        self._silence = Stopwatch()
        self._send_lock = threading.Lock()
        self._close_lock = threading.Lock()
        self._closed = threading.Event()
        self._threads = [
            threading.Thread(target=work, name="rorqual-link", daemon=True)
            for work in (self._read_messages, self._send_heartbeats)
        ]
        for thread in self._threads:
            thread.start()

    def finish_startup(self) -> None:
        """From now on, any silence of `SILENCE_S` ends the link."""
        self._silence.reset()
        self._silence_timeout_s = SILENCE_TIMEOUT_S
        self._should_count_silence = lambda: True

    def send(self, frame: bytes) -> None:
        with self._send_lock, suppress(OSError):  # the reader reports it
            self._channel.sendall(frame)

    def close(self, cause: str | None = None) -> None:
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
        """Waits for the threads of a closed link."""
        for thread in self._threads:
            wait_for_thread(thread)

    def _read_messages(self) -> None:
        try:
            while True:
                message = frames.WORKER_MESSAGE_DECODER.decode(frames.receive_frame(self._channel))
                self._silence.reset()
                if isinstance(message, frames.ProcessFailed):
                    return self.close(f"failed: {message.reason}")
                if isinstance(message, frames.Heartbeat):
                    self.last_heartbeat = message
                else:
                    self.inbox.put(message)
                if isinstance(message, frames.StopWorker):
                    return self.close()
        except (EOFError, OSError):
            self.close(PEER_DIED)
        except Exception as error:
            self.close(f"sent a message that could not be read: {describe_error(error)}")

    def _send_heartbeats(self) -> None:
        while not self._closed.wait(TICK_S):
            if not self._should_count_silence():
                self._silence.reset()
            elif self._silence.tick() > self._silence_timeout_s:
                return self.close(f"has not answered for {self._silence_timeout_s:g} s")
            # This thread must never block, or it could not notice that the other end has stopped reading.
            if self._send_lock.acquire(blocking=False):
                with suppress(OSError, ValueError):
                    (room := select.poll()).register(self._channel, select.POLLOUT)
                    if room.poll(0):
                        self._channel.sendall(frames.encode_frame(self._make_heartbeat()))
                self._send_lock.release()
