"""The server's end of the worker's socket: sends sequences, and routes their updates to whoever waits for them."""

import asyncio
import logging
import sys
from collections import deque
from collections.abc import AsyncGenerator, Iterator, Sequence
from contextlib import contextmanager
from itertools import groupby

from rorqual.engine import messages as frames
from rorqual.engine.core_process import WorkerProcess
from rorqual.errors import BusyError, EngineError, OutOfMemoryError, RequestError, describe, ulimit_advice
from rorqual.frontend.input_processor import Request
from rorqual.frontend.output_processor import Choice, Reply
from rorqual.frontend.output_queue import Inbox
from rorqual.scheduler.messages import NewRequest, Stats, Update

logger = logging.getLogger(__name__)

# Reports that are already buffered are read without a pause, which lets streams join them. After this many updates,
# which take some tens of milliseconds, the other tasks get a turn.
_UPDATES_PER_TURN = 8192
REPLY_REMEDY = "ask for fewer choices, tokens or logprobs, or lower the server's max_num_queued_reqs"


class Observer:
    """Is told of each sequence's progress, and exactly once of its end. This one takes no notice."""

    def submitted(self, request: Request) -> None: ...
    def stepped(self, report: frames.Stepped) -> None: ...
    def advanced(self, choice: Choice, new: Reply) -> None: ...
    def ended(self, choice: Choice, reason: str) -> None: ...


class EngineClient:
    """Belongs to one event loop. `capacity` is the most sequences that may wait or run."""

    def __init__(
        self, worker: WorkerProcess, stats: Stats, observer: Observer | None = None, capacity: int = sys.maxsize
    ) -> None:
        self.stats = stats  # after the latest step
        self._worker, self._observer, self._capacity = worker, observer or Observer(), capacity
        self._resets: deque[asyncio.Queue[bool | None]] = deque()  # awaiting their answers, in order
        self._live: dict[int, tuple[Choice, Inbox]] = {}
        self._stopped: str | None = None
        self._routed = 0  # updates since `_route_all` last yielded to the event loop

    async def connect(self) -> None:
        self._reader, self._writer = await asyncio.open_unix_connection(sock=self._worker.channel)

    async def listen(self) -> str:
        """Routes updates until the worker dies, then returns the reason."""
        watch = asyncio.create_task(self._worker.watch())
        try:
            while not isinstance(
                report := frames.REPORTS.decode(await frames.receive_async(self._reader)), frames.Failed
            ):
                self._worker.heard(report)
                if isinstance(report, frames.Stepped):
                    self.stats = report.stats
                    self._observer.stepped(report)
                    await self._route_all(report.updates)
                elif isinstance(report, frames.PrefixCacheReset):
                    self._resets.popleft().put_nowait(report.success)
            cause = report.reason
        except (EOFError, OSError):
            cause = await asyncio.to_thread(self._worker.cause_of_death)
        except Exception as error:
            logger.exception("The engine's report cannot be handled")
            cause = describe(error)
        finally:
            watch.cancel()
        self.stop(reason := f"the engine has died: {cause}")
        return reason

    def stop(self, reason: str) -> None:
        """Fails every request in flight, and all later ones."""
        self._stopped = self._stopped or reason
        for _, inbox in self._live.values():
            inbox.fail(EngineError(self._stopped))
        for answer in self._resets:
            answer.put_nowait(None)
        self._end(list(self._live), "error")

    def check(self, requests: Sequence[Request] = ()) -> None:
        """Raises unless the engine lives, and has room for these."""
        if self._stopped:
            raise EngineError(self._stopped)
        if (count := sum(len(request.choices) for request in requests)) > self._capacity:
            raise RequestError(f"{count} choices can never fit: --max-num-queued-reqs is {self._capacity}", "n")
        if count:
            self.check_room(count)

    def check_room(self, count: int, requests: int = 0) -> None:
        """For `count` more sequences. Each of the server's `requests` takes a place, even while it has no sequence."""
        if max(len(self._live), requests) + count > self._capacity:
            raise BusyError(f"the queue is full, as --max-num-queued-reqs is {self._capacity}: try again later")

    async def reset_prefix_cache(self, reset_running_requests: bool) -> bool:
        self.check()
        self._resets.append(answer := asyncio.Queue[bool | None]())
        self._send(frames.ResetPrefixCache(reset_running_requests))
        if (success := await answer.get()) is None:
            raise EngineError(self._stopped)
        return success

    @contextmanager
    def submit(self, requests: Sequence[Request], streamed: bool) -> Iterator[Inbox]:
        """Starts the requests, whose replies arrive in the inbox. Leaving the block aborts those still unfinished."""
        self.check(requests)
        inbox = Inbox(requests, streamed)
        try:
            for request in requests:
                self._observer.submitted(request)
                for choice in request.choices:
                    choice.keeps_logprobs = not streamed
                    self._live[choice.sequence.id] = choice, inbox
            # Requests that were created together have the same parameters, which one frame carries once.
            for _, group in groupby(requests, lambda request: id(request.params)):
                prompts = [NewRequest.of([choice.sequence for choice in request.choices]) for request in group]
                self._send(frames.Add.of(prompts))
            yield inbox
        finally:
            ids = (choice.sequence.id for request in requests for choice in request.choices)
            self._end([each for each in ids if each in self._live], "abort")

    async def generate(self, requests: Sequence[Request]) -> AsyncGenerator[tuple[Choice, Reply]]:
        """Yields what is new of each choice. Closing the generator aborts whatever has not finished."""
        with self.submit(requests, streamed=True) as inbox:
            while inbox.unfinished:
                await inbox.wait()
                for item in iter(inbox.take, None):
                    yield item

    async def _route_all(self, updates: list[Update]) -> None:
        for update in updates:
            self._route(update)
        self._routed += len(updates)
        if self._routed >= _UPDATES_PER_TURN:
            self._routed = 0
            await asyncio.sleep(0)

    def _route(self, update: Update) -> None:
        """Text is made here and not by the receiver, so that a stop string ends a sequence whose reader is slow."""
        if update.id not in self._live:
            return  # it crossed an abort
        choice, inbox = self._live[update.id]
        try:
            new = choice.advance(update)
        except MemoryError:  # `allocating` would cost too much for each token
            message = f"out of host memory while allocating the reply: {REPLY_REMEDY}{ulimit_advice()}"
            inbox.fail(OutOfMemoryError(message))
            return self._end([update.id], "error")
        except Exception:  # parsers read what a model wrote, and a fault in one must not end the other requests
            logger.exception("A reply cannot be read")
            inbox.fail(EngineError("the reply cannot be read: the server's log has the details"))
            return self._end([update.id], "error")
        self._observer.advanced(choice, new)
        inbox.put(choice, new)
        if new.finish_reason:
            self._end([update.id], new.finish_reason, abort=not update.finish_reason)

    def _end(self, ids: list[int], reason: str, abort: bool = True) -> None:
        for id in ids:
            self._observer.ended(self._live.pop(id)[0], reason)
        if ids and abort:
            self._send(frames.Abort(ids))

    def _send(self, command: frames.Command) -> None:
        if not self._writer.is_closing():
            self._writer.write(frames.frame(command))
