"""What the server, its worker and the other ranks say to each other: MessagePack, each message after its length."""

import asyncio
import socket
from array import array
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
from msgspec.structs import replace

from rorqual.parallel.rendezvous import Rendezvous
from rorqual.scheduler.messages import EngineCoreOutput, EngineLimits, EngineStats, NewRequest
from rorqual.scheduler.output import GrammarBitmasks, SchedulerOutput

_LENGTH_BYTES = 8


class StartEngine(msgspec.Struct, tag=True):
    config: dict[str, Any]
    folder: bytes  # a path need not be valid Unicode
    log_level: int
    num_threads: int = 0  # for ranks


class AddRequests(msgspec.Struct, tag=True):
    """The prompts of one HTTP request. Their logit bias, stop tokens and grammar are sent and held once."""

    first_request: NewRequest
    other_requests: list[NewRequest] = []  # without those three settings, which are the same as in `request`

    @classmethod
    def from_requests(cls, requests: Sequence[NewRequest]) -> "AddRequests":
        first, *others = requests
        return cls(first, [_replace_shared_settings(other, {}, (), None) for other in others])

    def iter_requests(self) -> Iterator[NewRequest]:
        yield self.first_request
        sampling, guidance = self.first_request.sampling_params, self.first_request.constraints
        grammar = guidance.grammar if guidance else None
        for other in self.other_requests:
            yield _replace_shared_settings(other, sampling.logit_bias, sampling.stop_token_ids, grammar)


def _replace_shared_settings(
    request: NewRequest, logit_bias: dict[int, float], stop_token_ids: tuple[int, ...], grammar: str | None
) -> NewRequest:
    sampling = replace(request.sampling_params, logit_bias=logit_bias, stop_token_ids=stop_token_ids)
    guidance = replace(request.constraints, grammar=grammar) if request.constraints else None
    return replace(request, sampling_params=sampling, constraints=guidance)


class AbortSequences(msgspec.Struct, tag=True):
    seq_ids: list[int]


class ResetPrefixCache(msgspec.Struct, tag=True):
    reset_running_requests: bool = False


class ResetPrefixCacheResult(msgspec.Struct, tag=True):
    """One for each `ResetPrefixCache`, in their order."""

    success: bool


class EngineReady(msgspec.Struct, tag=True):
    limits: EngineLimits
    stats: EngineStats


class EngineCoreOutputs(msgspec.Struct, tag=True):
    outputs: list[EngineCoreOutput]
    stats: EngineStats
    newly_admitted: list[tuple[int, int]] = []  # id and cached tokens of each sequence that got its first row


class ProcessFailed(msgspec.Struct, tag=True):
    """The worker's last words."""

    reason: str


class Heartbeat(msgspec.Struct, tag=True):
    """The pulse that the worker and every rank send twice a second."""

    startup_stage: str = ""  # of the worker's start-up
    progress_count: int = 0  # a rank's `heartbeat.progress`
    is_busy: bool = False  # the rank is in a step
    is_waiting_for_ranks: bool = False  # for another rank


class InitWorker(msgspec.Struct, tag=True):
    start: StartEngine
    rendezvous: Rendezvous


class RollCall(msgspec.Struct, tag=True):
    """Rank 0's roll call, and the answer of a rank that has found nothing wrong with its share."""


# Connecting cannot be interrupted, so every rank must be known to run just before it. One may be stopped while it waits
# for the slowest to answer, which the second call finds.
NUM_ROLL_CALLS = 2


class ExecuteModel(msgspec.Struct, tag=True):
    scheduler_output: SchedulerOutput
    needs_bitmasks: bool = False  # then `Conclude` follows


class SampleTokens(msgspec.Struct, tag=True):
    bitmasks: GrammarBitmasks


class StopWorker(msgspec.Struct, tag=True):
    pass


EngineCoreCommand = StartEngine | AddRequests | AbortSequences | ResetPrefixCache
EngineCoreReport = EngineReady | EngineCoreOutputs | ResetPrefixCacheResult | ProcessFailed | Heartbeat
WorkerMessage = (
    InitWorker | RollCall | ExecuteModel | SampleTokens | StopWorker | ProcessFailed | Heartbeat
)  # between ranks

COMMAND_DECODER: msgspec.msgpack.Decoder[EngineCoreCommand] = msgspec.msgpack.Decoder(EngineCoreCommand)
REPORT_DECODER: msgspec.msgpack.Decoder[EngineCoreReport] = msgspec.msgpack.Decoder(EngineCoreReport)
WORKER_MESSAGE_DECODER: msgspec.msgpack.Decoder[WorkerMessage] = msgspec.msgpack.Decoder(WorkerMessage)


def encode_frame(message: EngineCoreCommand | EngineCoreReport | WorkerMessage) -> bytes:
    body = msgspec.msgpack.encode(message, enc_hook=array.tolist)  # The scheduler keeps prompts in arrays.
    return len(body).to_bytes(_LENGTH_BYTES) + body


def receive_frame(channel: socket.socket) -> bytearray:
    """Reads no further than the end of one frame. Raises `EOFError` or `OSError` once the other side has gone."""
    return _receive_exactly(channel, int.from_bytes(_receive_exactly(channel, _LENGTH_BYTES)))


async def receive_frame_async(reader: asyncio.StreamReader) -> bytes:
    return await reader.readexactly(int.from_bytes(await reader.readexactly(_LENGTH_BYTES)))


def _receive_exactly(channel: socket.socket, size: int) -> bytearray:
    data = bytearray()
    while len(data) < size:
        if not (part := channel.recv(size - len(data), socket.MSG_WAITALL)):
            raise EOFError
        data += part
    return data
