"""Runs an answer's requests for as long as its client is there to receive it."""

import asyncio
from collections.abc import Callable, Iterator
from functools import partial

from fastapi import Response
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from rorqual.errors import RequestError, RorqualError, allocating
from rorqual.frontend.async_client import REPLY_REMEDY, EngineClient
from rorqual.frontend.output_processor import Choice, Reply
from rorqual.server.api.base import Answer
from rorqual.server.http.encoding import encode, encode_events
from rorqual.server.http.errors import error_response
from rorqual.text.chat.conversation import Json

KEEP_ALIVE_SECONDS = 15.0  # agents give up on a silent stream, and a long prompt is silent for minutes

# Encoding pauses once it has this much to write, and goes on when the client has taken it.
_STREAM_WRITE_BYTES = 1 << 16
_WHOLE_WRITE_BYTES = 1 << 20

_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]

_allocating_reply = partial(allocating, "the reply", REPLY_REMEDY)


class Delivery(Response):
    """A disconnect cancels the work wherever it waits, streamed or not, and that aborts its sequences."""

    def __init__(self, answer: Answer, engine: EngineClient) -> None:
        super().__init__()
        self._answer = answer
        self._engine = engine

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        streams = self._answer.body.stream
        async with asyncio.TaskGroup() as group:
            work = group.create_task(self._stream(send) if streams else self._whole(scope, receive, send))
            watch = group.create_task(_until_disconnect(receive))
            work.add_done_callback(lambda _: watch.cancel())
            watch.add_done_callback(lambda _: work.cancel())

    async def _whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        pieces = self._answer.whole()  # Nothing is encoded until it is asked for.
        try:
            with _allocating_reply(), self._engine.submit(self._answer.requests, streamed=False) as inbox:
                while inbox.unfinished:
                    await inbox.wait()
                    for _, ending in iter(inbox.take, None):
                        self._check(ending)
                data, more = await asyncio.to_thread(_gather, pieces)
        except (RorqualError, HTTPException) as error:
            return await error_response(error)(scope, receive, send)

        if not more:
            return await Response(data, media_type="application/json")(scope, receive, send)
        await send({"type": "http.response.start", "status": 200, "headers": [(b"content-type", b"application/json")]})
        while more:
            await _write(send, data)
            with _allocating_reply():  # The status has been sent, so only the log can name the cause.
                data, more = await asyncio.to_thread(_gather, pieces)
        await _write(send, data, more=False)

    async def _stream(self, send: Send) -> None:
        answer = self._answer
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        pulse = asyncio.create_task(self._keep_alive(send))
        unsent = b""
        try:
            with _allocating_reply(), self._engine.submit(answer.requests, streamed=True) as inbox:
                while inbox.unfinished:
                    await inbox.wait()
                    while len(unsent) < _STREAM_WRITE_BYTES and (item := inbox.take()):
                        choice, new = item
                        self._check(new)
                        if answer.is_slow(choice):
                            unsent += await asyncio.to_thread(self._events, choice, new)
                        else:
                            unsent += self._events(choice, new)
                    if unsent:
                        await _write(send, unsent)
                        unsent = b""
                ending = answer.last_events()
        except (RorqualError, HTTPException) as error:
            ending = answer.failure(error_response(error))
        finally:
            pulse.cancel()
        await _write(send, unsent + encode_events(ending) + answer.terminator, more=False)

    def _events(self, choice: Choice, new: Reply) -> bytes:
        return encode_events(self._answer.events(choice, new))

    def _check(self, new: Reply) -> None:
        """One choice's failure ends the whole request."""
        if new.model_fault:  # not a 503, because the engine lives on
            raise HTTPException(500, new.error)
        if new.error:
            raise self._answer.body.in_own_terms(RequestError(new.error, "structured_outputs"))

    async def _keep_alive(self, send: Send) -> None:
        while self._answer.keep_alive:
            await asyncio.sleep(KEEP_ALIVE_SECONDS)
            await _write(send, self._answer.keep_alive)


async def json_response(build: Callable[[], Json]) -> Response:
    return Response(await asyncio.to_thread(lambda: encode(build())), media_type="application/json")


def _gather(pieces: Iterator[bytes]) -> tuple[bytes, bool]:
    """The next write of a whole answer, and whether there may be more."""
    data = bytearray()
    for piece in pieces:
        data += piece
        if len(data) >= _WHOLE_WRITE_BYTES:
            return bytes(data), True
    return bytes(data), False


async def _write(send: Send, data: bytes, more: bool = True) -> None:
    """Waits while the client has not taken what was written before."""
    await send({"type": "http.response.body", "body": data, "more_body": more})


async def _until_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
