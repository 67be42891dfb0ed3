"""Runs an answer's requests for as long as its client is there to receive it."""

import asyncio
import json
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Any

import msgspec
from fastapi import Response
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from rorqual.engine.choice import Choice, Reply
from rorqual.engine.client import EngineClient
from rorqual.errors import RequestError, RorqualError
from rorqual.server.answers import Answer
from rorqual.server.errors import error_response
from rorqual.text.chat import Json

KEEP_ALIVE_SECONDS = 15.0  # agents give up on a silent stream, and a long prompt is silent for minutes

_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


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

    async def _replies(self) -> AsyncGenerator[tuple[Choice, Reply]]:
        async with aclosing(self._engine.generate(self._answer.requests)) as replies:
            async for choice, new in replies:
                if new.model_fault:  # not a 503, because the engine lives on
                    raise HTTPException(500, new.error)
                if new.error:
                    raise self._answer.body.in_own_terms(RequestError(new.error, "structured_outputs"))
                yield choice, new

    async def _whole(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            async with aclosing(self._replies()) as replies:
                async for _ in replies:
                    pass
            response = await json_response(self._answer.whole)
        except (RorqualError, HTTPException) as error:
            response = error_response(error)
        await response(scope, receive, send)

    async def _stream(self, send: Send) -> None:
        answer = self._answer

        async def write(data: bytes, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": data, "more_body": more})

        async def keep_alive() -> None:
            while answer.keep_alive:
                await asyncio.sleep(KEEP_ALIVE_SECONDS)
                await write(answer.keep_alive)

        def encoded(choice: Choice, new: Reply) -> bytes:
            return _frames(answer.events(choice, new))

        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        pulse = asyncio.create_task(keep_alive())
        try:
            async with aclosing(self._replies()) as replies:
                async for choice, new in replies:
                    slow = answer.is_slow(choice)
                    await write(await asyncio.to_thread(encoded, choice, new) if slow else encoded(choice, new))
                    await asyncio.sleep(0)  # a backlog must not hold the loop, nor hide a disconnect
            ending = answer.last_events()
        except (RorqualError, HTTPException) as error:
            ending = answer.failure(error_response(error))
        finally:
            pulse.cancel()
        await write(_frames(ending) + answer.terminator, more=False)


async def json_response(build: Callable[[], Json]) -> Response:
    return Response(await asyncio.to_thread(lambda: _encode(build())), media_type="application/json")


def _frames(events: list[Json]) -> bytes:
    """Server-sent events. One that has a type is named after it."""
    names = (f"event: {event['type']}\n".encode() if "type" in event else b"" for event in events)
    return b"".join(b"%bdata: %b\n\n" % (name, _encode(event)) for name, event in zip(names, events, strict=True))


def _encode(value: Any) -> bytes:
    try:
        return msgspec.json.encode(value)
    except UnicodeEncodeError:  # it repeats text of the request's that is not valid Unicode
        return json.dumps(value, default=msgspec.to_builtins).encode()


async def _until_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
