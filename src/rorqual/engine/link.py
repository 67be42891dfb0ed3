"""A socket between two ranks that notices when the other end dies or hangs."""

import select
import socket
import threading
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue

from rorqual.engine import frames

SILENCE_S = 15


class Link:
    """`lost` gets the cause once, on another thread. After that `inbox` holds None."""

    def __init__(self, channel: socket.socket, lost: Callable[[str], None]) -> None:
        self.inbox: SimpleQueue[frames.Order | None] = SimpleQueue()
        self.watched = False  # not while it starts: an import can keep every thread waiting
        self._channel, self._lost, self._sending = channel, lost, threading.Lock()
        self._ended, self._ending, self._silent_ticks = threading.Event(), threading.Lock(), 0
        for work in self._read, self._tick:
            threading.Thread(target=work, daemon=True).start()

    def send(self, frame: bytes) -> None:
        with self._sending, suppress(OSError):  # the reader reports it
            self._channel.sendall(frame)

    def close(self, cause: str | None = None) -> None:
        if not self._ending.acquire(blocking=False):
            return
        self._ended.set()
        if cause:
            self._lost(cause)
        self.inbox.put(None)
        with suppress(OSError):
            self._channel.shutdown(socket.SHUT_RDWR)
        self._channel.close()

    def _read(self) -> None:
        with suppress(EOFError, OSError):
            while True:
                message, self._silent_ticks = frames.ORDERS.decode(frames.receive(self._channel)), 0
                if isinstance(message, frames.Failed):
                    return self.close(f"failed: {message.reason}")
                if not isinstance(message, frames.Alive):
                    self.inbox.put(message)
                if isinstance(message, frames.Stop):
                    return self.close()
        self.close("has died")

    def _tick(self) -> None:
        """It counts ticks and not time, so that ranks which are suspended together can go on together."""
        while not self._ended.wait(1):
            self._silent_ticks += self.watched
            if self._silent_ticks > SILENCE_S:
                return self.close(f"has not answered for {SILENCE_S} s")
            if self._sending.acquire(blocking=False):
                with suppress(OSError, ValueError):
                    (room := select.poll()).register(self._channel, select.POLLOUT)
                    if room.poll(0):
                        self._channel.sendall(frames.frame(frames.Alive()))
                self._sending.release()
