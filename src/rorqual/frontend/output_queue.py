"""Carries replies from the engine's client to the one task that waits for them."""

import asyncio
from collections import deque
from collections.abc import Sequence

from rorqual.errors import EngineError
from rorqual.frontend.input_processor import Request
from rorqual.frontend.output_processor import ChoiceOutput, OutputProcessor

# A joined reply is encoded in one go on the event loop. Each token counts once, and once more for each alternative.
MAX_MERGED_TOKENS = 1024

QueueItem = tuple[OutputProcessor, ChoiceOutput]


class OutputQueue:
    """A queue of what each choice has added, in which a choice's unread replies are joined into one.

    A reader that keeps up gets each step's tokens at once. One that falls behind pays for fewer, longer replies.
    Unless it is `streamed`, the queue gets only the reply that ends each choice.
    """

    def __init__(self, requests: Sequence[Request], stream: bool) -> None:
        self.num_unfinished = sum(len(request.choices) for request in requests)  # choices whose end has not been read
        self._stream = stream
        self._queue: deque[QueueItem] = deque()
        self._unread: dict[OutputProcessor, ChoiceOutput] = {}  # each choice's latest reply, until it is read
        self._error: EngineError | None = None
        self._waiter: asyncio.Future[None] | None = None
        # A request's first choice brings the prompt's scores, so the others' replies are held until its first.
        scored = [request for request in requests if stream and request.params.prompt_logprobs is not None]
        self._first_choices = {choice: request.choices[0] for request in scored for choice in request.choices[1:]}
        self._held: dict[OutputProcessor, list[QueueItem]] = {request.choices[0]: [] for request in scored}

    def put(self, choice: OutputProcessor, new: ChoiceOutput) -> None:
        """The inbox owns `new` from now on, and may extend it."""
        if not (self._stream or new.finish_reason):
            return
        unread = self._unread.get(choice)
        if unread is not None and _can_merge(unread, new):
            unread.extend(new)
            return
        self._unread[choice] = new
        if self._held and (scorer := self._first_choices.get(choice)) in self._held:
            self._held[scorer].append((choice, new))
            return
        self._queue.append((choice, new))
        if self._held:
            self._queue += self._held.pop(choice, ())
        self._wake()

    def fail(self, error: EngineError) -> None:
        """The reader gets the error after the replies that are queued."""
        self._error = self._error or error
        self._wake()

    async def wait(self) -> None:
        """Returns when there is a reply to `take`.

        It always yields to the event loop, so a backlog neither delays other tasks nor hides a disconnect.
        """
        if self._queue or self._error:
            await asyncio.sleep(0)
        else:
            self._waiter = asyncio.get_running_loop().create_future()
            await self._waiter
        if self._error and not self._queue:
            raise self._error

    def get_nowait(self) -> QueueItem | None:
        if not self._queue:
            return None
        choice, reply = item = self._queue.popleft()
        if self._unread[choice] is reply:
            del self._unread[choice]
        if reply.finish_reason:
            self.num_unfinished -= 1
        return item

    def _wake(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)


def _can_merge(unread: ChoiceOutput, new: ChoiceOutput) -> bool:
    """Reasoning, content and calls stay in separate events, which keeps their order. So does an error."""
    if new.error or (unread.parts and new.parts and unread.parts[-1].kind != new.parts[-1].kind):
        return False
    alternatives = len(new.logprobs[0].top_token_ids) if new.logprobs else 0
    return (len(unread.token_ids) + len(new.token_ids)) * (1 + alternatives) <= MAX_MERGED_TOKENS
