"""What the server, its worker and the other ranks say to each other: MessagePack, each message after its length."""

import asyncio
import socket
from array import array
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from rorqual.parallel.rendezvous import Venue
from rorqual.scheduler.messages import Limits, NewRequest, Stats, Update
from rorqual.scheduler.output import Masks, Plan

_LENGTH_BYTES = 8


class Start(msgspec.Struct, tag=True):
    config: dict[str, Any]
    folder: bytes  # a path need not be valid Unicode
    log_level: int
    threads: int = 0  # for ranks


class Add(msgspec.Struct, tag=True):
    """The prompts of one HTTP request. Their logit bias, stop tokens and grammar are sent and held once."""

    request: NewRequest
    others: list[NewRequest] = []  # without those three settings, which are the same as in `request`

    @classmethod
    def of(cls, requests: Sequence[NewRequest]) -> "Add":
        first, *others = requests
        return cls(first, [_with_settings(other, {}, (), None) for other in others])

    def requests(self) -> Iterator[NewRequest]:
        yield self.request
        sampling, guidance = self.request.sampling, self.request.guidance
        grammar = guidance.grammar if guidance else None
        for other in self.others:
            yield _with_settings(other, sampling.logit_bias, sampling.stop_token_ids, grammar)


def _with_settings(
    request: NewRequest, logit_bias: dict[int, float], stop_token_ids: tuple[int, ...], grammar: str | None
) -> NewRequest:
    sampling = replace(request.sampling, logit_bias=logit_bias, stop_token_ids=stop_token_ids)
    guidance = replace(request.guidance, grammar=grammar) if request.guidance else None
    return replace(request, sampling=sampling, guidance=guidance)


class Abort(msgspec.Struct, tag=True):
    ids: list[int]


class ResetPrefixCache(msgspec.Struct, tag=True):
    reset_running_requests: bool = False


class PrefixCacheReset(msgspec.Struct, tag=True):
    """One for each `ResetPrefixCache`, in their order."""

    success: bool


class Ready(msgspec.Struct, tag=True):
    limits: Limits
    stats: Stats


class Stepped(msgspec.Struct, tag=True):
    updates: list[Update]
    stats: Stats
    admitted: list[tuple[int, int]] = []  # id and cached tokens of each sequence that got its first row


class Failed(msgspec.Struct, tag=True):
    """The worker's last words."""

    reason: str


class Alive(msgspec.Struct, tag=True):
    """The pulse that the worker and every rank send twice a second."""

    stage: str = ""  # of the worker's start-up
    progress: int = 0  # a rank's `heartbeat.progress`
    busy: bool = False  # the rank is in a step
    waiting: bool = False  # for another rank


class Join(msgspec.Struct, tag=True):
    start: Start
    venue: Venue


class Joining(msgspec.Struct, tag=True):
    """Rank 0's roll call, and the answer of a rank that has found nothing wrong with its share."""


# Connecting cannot be interrupted, so every rank must be known to run just before it. One may be stopped while it waits
# for the slowest to answer, which the second call finds.
ROLL_CALLS = 2


class Run(msgspec.Struct, tag=True):
    plan: Plan
    guided: bool = False  # then `Conclude` follows


class Conclude(msgspec.Struct, tag=True):
    masks: Masks


class Stop(msgspec.Struct, tag=True):
    pass


Command = Start | Add | Abort | ResetPrefixCache
Report = Ready | Stepped | PrefixCacheReset | Failed | Alive
Order = Join | Joining | Run | Conclude | Stop | Failed | Alive  # between ranks

COMMANDS: msgspec.msgpack.Decoder[Command] = msgspec.msgpack.Decoder(Command)
REPORTS: msgspec.msgpack.Decoder[Report] = msgspec.msgpack.Decoder(Report)
ORDERS: msgspec.msgpack.Decoder[Order] = msgspec.msgpack.Decoder(Order)


def frame(message: Command | Report | Order) -> bytes:
    body = msgspec.msgpack.encode(message, enc_hook=array.tolist)  # The scheduler keeps prompts in arrays.
    return len(body).to_bytes(_LENGTH_BYTES) + body


def receive(channel: socket.socket) -> bytearray:
    """Reads no further than the end of one frame. Raises `EOFError` or `OSError` once the other side has gone."""
    return _exactly(channel, int.from_bytes(_exactly(channel, _LENGTH_BYTES)))


async def receive_async(reader: asyncio.StreamReader) -> bytes:
    return await reader.readexactly(int.from_bytes(await reader.readexactly(_LENGTH_BYTES)))


def _exactly(channel: socket.socket, size: int) -> bytearray:
    data = bytearray()
    while len(data) < size:
        if not (part := channel.recv(size - len(data), socket.MSG_WAITALL)):
            raise EOFError
        data += part
    return data
