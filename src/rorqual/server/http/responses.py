"""Runs an answer's requests for as long as its client is there to receive it."""

import asyncio
from collections.abc import Callable, Iterator
from functools import partial

from fastapi import Response
from starlette.exceptions import HTTPException
from starlette.types import Receive, Scope, Send

from rorqual.errors import RequestError, RorqualError, explain_oom
from rorqual.frontend.async_client import OUTPUT_OOM_ADVICE, AsyncEngineClient
from rorqual.frontend.output_processor import ChoiceOutput, OutputProcessor
from rorqual.server.api.base.response import ResponseBuilder
from rorqual.server.http.encoding import encode_events, encode_json
from rorqual.server.http.errors import create_error_response
from rorqual.text.chat.conversation import Json

KEEP_ALIVE_INTERVAL_S = 15.0  # agents give up on a silent stream, and a long prompt is silent for minutes

# Encoding pauses once it has this much to write, and goes on when the client has taken it.
_STREAM_WRITE_BYTES = 1 << 16
_FULL_RESPONSE_WRITE_BYTES = 1 << 20

_STREAM_HEADERS = [(b"content-type", b"text/event-stream; charset=utf-8"), (b"cache-control", b"no-cache")]

_allocating_reply = partial(explain_oom, "the reply", OUTPUT_OOM_ADVICE)


class CancellableResponse(Response):
    """A disconnect cancels the work wherever it waits, streamed or not, and that aborts its sequences."""

    def __init__(self, answer: ResponseBuilder, engine: AsyncEngineClient) -> None:
        super().__init__()
        self._builder = answer
        self._engine = engine

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        streams = self._builder.api_request.stream
        async with asyncio.TaskGroup() as group:
            work = group.create_task(
                self._send_stream(send) if streams else self._send_full_response(scope, receive, send)
            )
            watch = group.create_task(_wait_for_disconnect(receive))
            work.add_done_callback(lambda _: watch.cancel())
            watch.add_done_callback(lambda _: work.cancel())

    async def _send_full_response(self, scope: Scope, receive: Receive, send: Send) -> None:
        pieces = self._builder.encode_full_response()  # Nothing is encoded until it is asked for.
        try:
            with _allocating_reply(), self._engine.submit(self._builder.engine_requests, stream=False) as inbox:
                while inbox.num_unfinished:
                    await inbox.wait()
                    for _, ending in iter(inbox.get_nowait, None):
                        self._raise_if_failed(ending)
                data, more = await asyncio.to_thread(_collect_next_write, pieces)
        except (RorqualError, HTTPException) as error:
            return await create_error_response(error)(scope, receive, send)

        if not more:
            return await Response(data, media_type="application/json")(scope, receive, send)
        await send({"type": "http.response.start", "status": 200, "headers": [(b"content-type", b"application/json")]})
        while more:
            await _write_body(send, data)
            with _allocating_reply():  # The status has been sent, so only the log can name the cause.
                data, more = await asyncio.to_thread(_collect_next_write, pieces)
        await _write_body(send, data, more_body=False)

    async def _send_stream(self, send: Send) -> None:
        answer = self._builder
        await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        pulse = asyncio.create_task(self._send_keep_alives(send))
        unsent = b""
        try:
            with _allocating_reply(), self._engine.submit(answer.engine_requests, stream=True) as inbox:
                while inbox.num_unfinished:
                    await inbox.wait()
                    while len(unsent) < _STREAM_WRITE_BYTES and (item := inbox.get_nowait()):
                        choice, new = item
                        self._raise_if_failed(new)
                        if answer.needs_thread(choice):
                            unsent += await asyncio.to_thread(self._encode_events, choice, new)
                        else:
                            unsent += self._encode_events(choice, new)
                    if unsent:
                        await _write_body(send, unsent)
                        unsent = b""
                ending = answer.build_final_events()
        except (RorqualError, HTTPException) as error:
            ending = answer.build_error_events(create_error_response(error))
        finally:
            pulse.cancel()
        await _write_body(send, unsent + encode_events(ending) + answer.stream_terminator, more_body=False)

    def _encode_events(self, choice: OutputProcessor, new: ChoiceOutput) -> bytes:
        return encode_events(self._builder.build_events(choice, new))

    def _raise_if_failed(self, new: ChoiceOutput) -> None:
        """One choice's failure ends the whole request."""
        if new.is_model_error:  # not a 503, because the engine lives on
            raise HTTPException(500, new.error)
        if new.error:
            raise self._builder.api_request.rename_error_fields(RequestError(new.error, "structured_outputs"))

    async def _send_keep_alives(self, send: Send) -> None:
        while self._builder.keep_alive_event:
            await asyncio.sleep(KEEP_ALIVE_INTERVAL_S)
            await _write_body(send, self._builder.keep_alive_event)


async def build_json_response(build: Callable[[], Json]) -> Response:
    return Response(await asyncio.to_thread(lambda: encode_json(build())), media_type="application/json")


def _collect_next_write(pieces: Iterator[bytes]) -> tuple[bytes, bool]:
    """The next write of a whole answer, and whether there may be more."""
    data = bytearray()
    for piece in pieces:
        data += piece
        if len(data) >= _FULL_RESPONSE_WRITE_BYTES:
            return bytes(data), True
    return bytes(data), False


async def _write_body(send: Send, data: bytes, more_body: bool = True) -> None:
    """Waits while the client has not taken what was written before."""
    await send({"type": "http.response.body", "body": data, "more_body": more_body})


async def _wait_for_disconnect(receive: Receive) -> None:
    while (await receive())["type"] != "http.disconnect":
        pass
