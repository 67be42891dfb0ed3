"""The queue that carries output deltas from the engine client to the task that serves one HTTP request."""

import asyncio
from collections import deque
from collections.abc import Sequence

from rorqual.errors import EngineError
from rorqual.frontend.input_processor import Request
from rorqual.frontend.output_processor import ChoiceOutput, OutputProcessor

# A merged delta is serialized on the event loop without a pause, so its size is limited. Each token counts once, and
# once more for each of its top logprobs.
MAX_MERGED_TOKENS = 1024

QueueItem = tuple[OutputProcessor, ChoiceOutput]


class OutputQueue:
    """A queue of (choice, delta) pairs for a single reader, in which the unread deltas of a choice are merged.

    A reader that keeps up gets each step's tokens at once, and one that falls behind gets fewer, longer deltas.
    Unless `stream` is set, only the last delta of each choice is queued.
    """

    def __init__(self, requests: Sequence[Request], stream: bool) -> None:
        # The number of choices whose last delta has not been read.
        self.num_unfinished = sum(len(request.choices) for request in requests)
        self._stream = stream
        self._queue: deque[QueueItem] = deque()
        self._unread: dict[OutputProcessor, ChoiceOutput] = {}  # Each choice's latest delta, until it is read.
        self._error: EngineError | None = None
        self._wakeup: asyncio.Future[None] | None = None

        # Prompt logprobs arrive with the first delta of a request's first choice, and a stream must send them first.
        # Until then, `_held` keeps the deltas of the other choices under that first choice.
        self._first_choices: dict[OutputProcessor, OutputProcessor] = {}
        self._held: dict[OutputProcessor, list[QueueItem]] = {}
        for request in requests:
            if stream and request.params.prompt_logprobs is not None:
                first_choice, *other_choices = request.choices
                self._first_choices |= dict.fromkeys(other_choices, first_choice)
                self._held[first_choice] = []

    def put(self, choice: OutputProcessor, delta: ChoiceOutput) -> None:
        """Queues a delta, or merges it into the choice's unread one. The queue takes ownership of `delta`."""
        if not (self._stream or delta.finish_reason):
            return
        unread = self._unread.get(choice)
        if unread is not None and _can_merge(unread, delta):
            unread.extend(delta)
            return

        self._unread[choice] = delta
        if self._held:
            first_choice = self._first_choices.get(choice)
            if first_choice in self._held:
                self._held[first_choice].append((choice, delta))
                return

        self._queue.append((choice, delta))
        if self._held:
            self._queue += self._held.pop(choice, ())
        self.wake_reader()

    def fail(self, error: EngineError) -> None:
        """Makes `wait` raise `error` once the queued deltas have been read. The first error is kept."""
        self._error = self._error or error
        self.wake_reader()

    async def wait(self) -> None:
        """Returns when `get_nowait` has an item, or when `wake_reader` is called.

        This always yields to the event loop, so that a backlog neither delays other tasks nor hides a disconnect.
        """
        if self._queue or self._error:
            await asyncio.sleep(0)
        else:
            self._wakeup = asyncio.get_running_loop().create_future()
            await self._wakeup
        if self._error and not self._queue:
            raise self._error

    def get_nowait(self) -> QueueItem | None:
        """Removes and returns the oldest item, or returns None if the queue is empty."""
        if not self._queue:
            return None
        item = self._queue.popleft()
        choice, delta = item
        if self._unread[choice] is delta:
            del self._unread[choice]
        if delta.finish_reason:
            self.num_unfinished -= 1
        return item

    def wake_reader(self) -> None:
        """Ends a call of `wait` that is in progress, even if the queue is empty."""
        if self._wakeup is not None and not self._wakeup.done():
            self._wakeup.set_result(None)


def _can_merge(unread: ChoiceOutput, delta: ChoiceOutput) -> bool:
    # An error stays in a delta of its own, so that the text before it is sent first.
    if delta.error:
        return False
    # Reasoning, content and tool calls stay in separate deltas, which preserves their order in the stream.
    if unread.parts and delta.parts and unread.parts[-1].kind != delta.parts[-1].kind:
        return False

    num_tokens = len(unread.token_ids) + len(delta.token_ids)
    num_top_logprobs = len(delta.logprobs[0].top_token_ids) if delta.logprobs else 0
    return num_tokens * (1 + num_top_logprobs) <= MAX_MERGED_TOKENS
