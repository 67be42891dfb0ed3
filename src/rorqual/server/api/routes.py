"""The routes that use the model."""

import asyncio
import time
from collections.abc import Callable
from typing import Any

from fastapi import APIRouter, Response

from rorqual.errors import allocating
from rorqual.frontend.async_client import EngineClient
from rorqual.server.api.anthropic.request import MessagesBody, MessagesConversation
from rorqual.server.api.base import Answer
from rorqual.server.api.openai.request import ChatBody, CompletionBody, DetokenizeBody, TokenizeBody
from rorqual.server.api.responses.request import ResponsesBody
from rorqual.server.api.service import Service
from rorqual.server.http.errors import ANTHROPIC_FAILURES, FAILURES
from rorqual.server.http.responses import Delivery, json_response
from rorqual.server.http.threads import ThreadedRoute

_MAY_STREAM: dict[int | str, Any] = {200: {"content": {"text/event-stream": {}}}}


def model_routes(service: Service, engine: EngineClient) -> APIRouter:
    router, created = APIRouter(responses=FAILURES, route_class=ThreadedRoute), int(time.time())

    async def deliver(prepare: Callable[[Any], Answer], body: Any) -> Response:
        engine.check()
        with allocating("this request", "send a smaller one, or lower the server's max_num_queued_reqs"):
            answer = await asyncio.to_thread(prepare, body)
        engine.check(answer.requests)
        return Delivery(answer, engine)

    def describe(name: str) -> dict[str, Any]:
        length = service.factory.limits.max_model_len
        return {"id": name, "object": "model", "created": created, "owned_by": "rorqual", "max_model_len": length}

    @router.get("/v1/models")
    async def models() -> dict[str, Any]:
        return {"object": "list", "data": [describe(name) for name in service.names]}

    @router.get("/v1/models/{model:path}")
    async def model(model: str) -> dict[str, Any]:
        service.check_model(model)
        return describe(model or service.names[0])

    @router.post("/v1/completions", responses=_MAY_STREAM)
    async def completions(body: CompletionBody) -> Response:
        return await deliver(service.completion, body)

    @router.post("/v1/chat/completions", responses=_MAY_STREAM)
    async def chat_completions(body: ChatBody) -> Response:
        return await deliver(service.chat, body)

    @router.post("/v1/responses", responses=_MAY_STREAM)
    async def responses(body: ResponsesBody) -> Response:
        return await deliver(service.chat, body)

    @router.post("/v1/messages", responses=_MAY_STREAM | ANTHROPIC_FAILURES)
    async def messages(body: MessagesBody) -> Response:
        return await deliver(service.chat, body)

    @router.post("/v1/messages/count_tokens", responses=ANTHROPIC_FAILURES)
    async def count_tokens(body: MessagesConversation) -> Response:
        return await json_response(lambda: {"input_tokens": service.count(body)})

    @router.post("/tokenize")
    async def tokenize(body: TokenizeBody) -> Response:
        return await json_response(lambda: service.tokenize(body))

    @router.post("/detokenize")
    async def detokenize(body: DetokenizeBody) -> Response:
        return await json_response(lambda: service.detokenize(body))

    return router
