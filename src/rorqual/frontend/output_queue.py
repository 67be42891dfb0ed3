"""Carries replies from the engine's client to the one task that waits for them."""

import asyncio
from collections import deque
from collections.abc import Sequence

from rorqual.errors import EngineError
from rorqual.frontend.input_processor import Request
from rorqual.frontend.output_processor import Choice, Reply

# A joined reply is encoded in one go on the event loop. Each token counts once, and once more for each alternative.
MAX_JOINED = 1024

Item = tuple[Choice, Reply]


class Inbox:
    """A queue of what each choice has added, in which a choice's unread replies are joined into one.

    A reader that keeps up gets each step's tokens at once. One that falls behind pays for fewer, longer replies.
    Unless it is `streamed`, the queue gets only the reply that ends each choice.
    """

    def __init__(self, requests: Sequence[Request], streamed: bool) -> None:
        self.unfinished = sum(len(request.choices) for request in requests)  # choices whose end has not been read
        self._streamed = streamed
        self._queue: deque[Item] = deque()
        self._unread: dict[Choice, Reply] = {}  # each choice's latest reply, until it is read
        self._error: EngineError | None = None
        self._waiter: asyncio.Future[None] | None = None
        # A request's first choice brings the prompt's scores, so the others' replies are held until its first.
        scored = [request for request in requests if streamed and request.params.prompt_logprobs is not None]
        self._scorers = {choice: request.choices[0] for request in scored for choice in request.choices[1:]}
        self._held: dict[Choice, list[Item]] = {request.choices[0]: [] for request in scored}

    def put(self, choice: Choice, new: Reply) -> None:
        """The inbox owns `new` from now on, and may extend it."""
        if not (self._streamed or new.finish_reason):
            return
        unread = self._unread.get(choice)
        if unread is not None and _can_join(unread, new):
            unread.extend(new)
            return
        self._unread[choice] = new
        if self._held and (scorer := self._scorers.get(choice)) in self._held:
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

    def take(self) -> Item | None:
        if not self._queue:
            return None
        choice, reply = item = self._queue.popleft()
        if self._unread[choice] is reply:
            del self._unread[choice]
        if reply.finish_reason:
            self.unfinished -= 1
        return item

    def _wake(self) -> None:
        if self._waiter is not None and not self._waiter.done():
            self._waiter.set_result(None)


def _can_join(unread: Reply, new: Reply) -> bool:
    """Reasoning, content and calls stay in separate events, which keeps their order. So does an error."""
    if new.error or (unread.parts and new.parts and unread.parts[-1].kind != new.parts[-1].kind):
        return False
    alternatives = len(new.logprobs[0].top_tokens) if new.logprobs else 0
    return (len(unread.token_ids) + len(new.token_ids)) * (1 + alternatives) <= MAX_JOINED
