"""Runs an answer's requests for as long as its client is there to receive it."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import aclosing

import msgspec
from fastapi import Response
from starlette.types import Receive, Scope, Send

from rorqual.engine.choice import Choice, Reply
from rorqual.engine.client import EngineClient
from rorqual.errors import EngineError
from rorqual.server.answers import Answer
from rorqual.server.errors import error_response

_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]


class Delivery(Response):
    """A disconnect cancels the work wherever it waits, streamed or not, and that aborts its sequences."""

    def __init__(self, answer: Answer, engine: EngineClient) -> None:
        super().__init__()
        self._answer = answer
        self._engine = engine

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with asyncio.TaskGroup() as group:
            work = group.create_task(self._deliver(scope, receive, send))
            watch = group.create_task(_until_disconnect(receive))
            work.add_done_callback(lambda _: watch.cancel())
            watch.add_done_callback(lambda _: work.cancel())

    async def _deliver(self, scope: Scope, receive: Receive, send: Send) -> None:
        async with aclosing(self._engine.generate(self._answer.requests)) as replies:
            if self._answer.body.stream:
                await self._stream(replies, send)
            else:
                response = await self._whole(replies)
                await response(scope, receive, send)

    async def _whole(self, replies: AsyncIterator[tuple[Choice, Reply]]) -> Response:
        try:
            async for _ in replies:
                pass
        except EngineError as error:
            return error_response(error)
        return Response(msgspec.json.encode(await asyncio.to_thread(self._answer.whole)), media_type="application/json")

    async def _stream(self, replies: AsyncIterator[tuple[Choice, Reply]], send: Send) -> None:
        async def event(data: bytes, more: bool = True) -> None:
            await send({"type": "http.response.body", "body": b"data: " + data + b"\n\n", "more_body": more})

        answer = self._answer
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        try:
            async for choice, new in replies:
                slow = answer.is_slow(choice)
                chunk = await asyncio.to_thread(answer.chunk, choice, new) if slow else answer.chunk(choice, new)
                await event(msgspec.json.encode(chunk))
                await asyncio.sleep(0)  # a backlog must not hold the loop, nor hide a disconnect
            if answer.body.stream_options.include_usage:
                await event(msgspec.json.encode(answer.usage_chunk()))
        except EngineError as error:
            await event(bytes(error_response(error).body))
        await event(b"[DONE]", more=False)


async def _until_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
