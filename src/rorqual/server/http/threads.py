"""What is known of the HTTP request that a task works for, and the threads that its size earns it."""

import asyncio
import json
from collections.abc import Callable, Coroutine
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, ParamSpec, TypeVar

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from fastapi.routing import APIRoute
from pydantic import BaseModel, ValidationError

from rorqual.server.http.context import REQUEST_CONTEXT

_LARGE_BODY_BYTES = 1 << 18

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


def has_large_body() -> bool:
    return (visit := REQUEST_CONTEXT.get(None)) is not None and visit.body_bytes > _LARGE_BODY_BYTES


class BodySizeExecutor(ThreadPoolExecutor):
    """The executor of `asyncio.to_thread`.

    Large bodies queue for two threads of their own. So they never hold up a small one, and few are tokenised at once,
    which takes far more memory than their text. The other threads are many, as a small body may hold a costly grammar.
    """

    def __init__(self) -> None:
        super().__init__(256)
        self._large_body_pool = ThreadPoolExecutor(2)

    def submit(
        self, work: Callable[_Arguments, _Result], /, *arguments: _Arguments.args, **keywords: _Arguments.kwargs
    ) -> Future[_Result]:
        return (self._large_body_pool.submit if has_large_body() else super().submit)(work, *arguments, **keywords)


class _PreparsedRequest(Request):
    parsed_body: BaseModel | None = None  # which FastAPI takes as it is

    async def json(self) -> Any:
        return await super().json() if self.parsed_body is None else self.parsed_body


class ThreadedParsingRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handle = super().get_route_handler()
        model: Any = self.body_field and self.body_field.field_info.annotation

        async def parse_and_handle(request: Request) -> Response:
            if model and has_large_body():
                request = _PreparsedRequest(request.scope, request.receive)
                with suppress(ValueError):  # not JSON, which FastAPI will say
                    request.parsed_body = await asyncio.to_thread(_parse_body, model, await request.body())
            return await handle(request)

        return parse_and_handle


def _parse_body(model: type[BaseModel], body: bytes) -> BaseModel:
    # The parser keeps the interpreter's lock except while it calls a function of ours.
    data = json.loads(body, object_hook=lambda fields: fields, parse_int=lambda digits: int(digits))
    try:
        return model.model_validate(data)
    except ValidationError as error:
        faults = [fault | {"loc": ("body", *fault["loc"])} for fault in error.errors(include_url=False)]
        raise RequestValidationError(faults, body=data) from None
