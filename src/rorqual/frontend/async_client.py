"""The server's end of the worker's socket: sends sequences, and routes their updates to whoever waits for them."""

import asyncio
import logging
import sys
from collections import deque
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby

from rorqual.engine import messages as frames
from rorqual.engine.core_process import EngineCoreProcess
from rorqual.errors import BusyError, EngineError, OutOfMemoryError, RequestError, describe_error, format_ulimit_advice
from rorqual.frontend.input_processor import Request
from rorqual.frontend.output_processor import ChoiceOutput, OutputProcessor
from rorqual.frontend.output_queue import OutputQueue
from rorqual.scheduler.messages import EngineCoreOutput, EngineStats, NewRequest

logger = logging.getLogger(__name__)

# Reports that are already buffered are read without a pause, which lets streams join them. After this many updates,
# which take some tens of milliseconds, the other tasks get a turn.
_MAX_OUTPUTS_BEFORE_YIELD = 8192
OUTPUT_OOM_ADVICE = "ask for fewer choices, tokens or logprobs, or lower the server's max_num_queued_reqs"


class StatLogger:
    """Is told of each sequence's progress, and exactly once of its end. This one takes no notice."""

    def record_request(self, request: Request) -> None: ...
    def record_step(self, report: frames.EngineCoreOutputs) -> None: ...
    def record_output(self, choice: OutputProcessor, new: ChoiceOutput) -> None: ...
    def record_finish(self, choice: OutputProcessor, reason: str) -> None: ...


class AsyncEngineClient:
    """Belongs to one event loop. `capacity` is the most sequences that may wait or run."""

    def __init__(
        self,
        core_process: EngineCoreProcess,
        stats: EngineStats,
        stat_logger: StatLogger | None = None,
        max_num_queued_reqs: int = sys.maxsize,
    ) -> None:
        self.stats = stats  # after the latest step
        self._core_process, self._stat_logger, self._max_num_queued_reqs = (
            core_process,
            stat_logger or StatLogger(),
            max_num_queued_reqs,
        )
        self._pending_resets: deque[asyncio.Queue[bool | None]] = deque()  # awaiting their answers, in order
        self._in_flight: dict[int, tuple[OutputProcessor, OutputQueue]] = {}
        self._stop_reason: str | None = None
        self._num_outputs_since_yield = 0  # updates since `_route_all` last yielded to the event loop

    async def connect(self) -> None:
        self._reader, self._writer = await asyncio.open_unix_connection(sock=self._core_process.channel)

    async def run_output_handler(self) -> str:
        """Routes updates until the worker dies, then returns the reason."""
        watch = asyncio.create_task(self._core_process.watch_for_hang())
        try:
            while not isinstance(
                report := frames.REPORT_DECODER.decode(await frames.receive_frame_async(self._reader)),
                frames.ProcessFailed,
            ):
                self._core_process.record_report(report)
                if isinstance(report, frames.EngineCoreOutputs):
                    self.stats = report.stats
                    self._stat_logger.record_step(report)
                    await self._route_all(report.outputs)
                elif isinstance(report, frames.ResetPrefixCacheResult):
                    self._pending_resets.popleft().put_nowait(report.success)
            cause = report.reason
        except (EOFError, OSError):
            cause = await asyncio.to_thread(self._core_process.describe_failure)
        except Exception as error:
            logger.exception("The engine's report cannot be handled")
            cause = describe_error(error)
        finally:
            watch.cancel()
        self.stop(reason := f"the engine has died: {cause}")
        return reason

    def stop(self, reason: str) -> None:
        """Fails every request in flight, and all later ones."""
        self._stop_reason = self._stop_reason or reason
        for _, inbox in self._in_flight.values():
            inbox.fail(EngineError(self._stop_reason))
        for answer in self._pending_resets:
            answer.put_nowait(None)
        self._finish(list(self._in_flight), "error")

    def check_can_accept(self, requests: Sequence[Request] = ()) -> None:
        """Raises unless the engine lives, and has room for these."""
        if self._stop_reason:
            raise EngineError(self._stop_reason)
        if (count := sum(len(request.choices) for request in requests)) > self._max_num_queued_reqs:
            raise RequestError(
                f"{count} choices can never fit: --max-num-queued-reqs is {self._max_num_queued_reqs}", "n"
            )
        if count:
            self.check_queue_space(count)

    def check_queue_space(self, num_seqs: int, num_http_requests: int = 0) -> None:
        """For `count` more sequences. Each of the server's `requests` takes a place, even while it has no sequence."""
        if max(len(self._in_flight), num_http_requests) + num_seqs > self._max_num_queued_reqs:
            raise BusyError(
                f"the queue is full, as --max-num-queued-reqs is {self._max_num_queued_reqs}: try again later"
            )

    async def reset_prefix_cache(self, reset_running_requests: bool) -> bool:
        self.check_can_accept()
        self._pending_resets.append(answer := asyncio.Queue[bool | None]())
        self._send(frames.ResetPrefixCache(reset_running_requests))
        if (success := await answer.get()) is None:
            raise EngineError(self._stop_reason)
        return success

    @contextmanager
    def submit(self, requests: Sequence[Request], stream: bool) -> Iterator[OutputQueue]:
        """Starts the requests, whose replies arrive in the inbox. Leaving the block aborts those still unfinished."""
        self.check_can_accept(requests)
        inbox = OutputQueue(requests, stream)
        try:
            for request in requests:
                self._stat_logger.record_request(request)
                for choice in request.choices:
                    choice.keeps_logprobs = not stream
                    self._in_flight[choice.sequence.seq_id] = choice, inbox
            # Requests that were created together have the same parameters, which one frame carries once.
            for _, group in groupby(requests, lambda request: id(request.params)):
                prompts = [
                    NewRequest.from_sequences([choice.sequence for choice in request.choices]) for request in group
                ]
                self._send(frames.AddRequests.from_requests(prompts))
            yield inbox
        finally:
            ids = (choice.sequence.seq_id for request in requests for choice in request.choices)
            self._finish([each for each in ids if each in self._in_flight], "abort")

    async def generate(self, requests: Sequence[Request]) -> AsyncGenerator[tuple[OutputProcessor, ChoiceOutput]]:
        """Yields what is new of each choice. Closing the generator aborts whatever has not finished."""
        with self.submit(requests, stream=True) as inbox:
            while inbox.num_unfinished:
                await inbox.wait()
                for item in iter(inbox.get_nowait, None):
                    yield item

    async def _route_all(self, updates: list[EngineCoreOutput]) -> None:
        for update in updates:
            self._route(update)
        self._num_outputs_since_yield += len(updates)
        if self._num_outputs_since_yield >= _MAX_OUTPUTS_BEFORE_YIELD:
            self._num_outputs_since_yield = 0
            await asyncio.sleep(0)

    def _route(self, update: EngineCoreOutput) -> None:
        """Text is made here and not by the receiver, so that a stop string ends a sequence whose reader is slow."""
        if update.seq_id not in self._in_flight:
            return  # it crossed an abort
        choice, inbox = self._in_flight[update.seq_id]
        try:
            new = choice.process(update)
        except MemoryError:  # `allocating` would cost too much for each token
            message = f"out of host memory while allocating the reply: {OUTPUT_OOM_ADVICE}{format_ulimit_advice()}"
            inbox.fail(OutOfMemoryError(message))
            return self._finish([update.seq_id], "error")
        except Exception:  # parsers read what a model wrote, and a fault in one must not end the other requests
            logger.exception("A reply cannot be read")
            inbox.fail(EngineError("the reply cannot be read: the server's log has the details"))
            return self._finish([update.seq_id], "error")
        self._stat_logger.record_output(choice, new)
        inbox.put(choice, new)
        if new.finish_reason:
            self._finish([update.seq_id], new.finish_reason, abort=not update.finish_reason)

    def _finish(self, ids: list[int], reason: str, abort: bool = True) -> None:
        for id in ids:
            self._stat_logger.record_finish(self._in_flight.pop(id)[0], reason)
        if ids and abort:
            self._send(frames.AbortSequences(ids))

    def _send(self, command: frames.EngineCoreCommand) -> None:
        if not self._writer.is_closing():
            self._writer.write(frames.encode_frame(command))
