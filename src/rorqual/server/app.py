"""The routes."""

import asyncio
import time
from collections.abc import Sequence
from typing import Any

import msgspec
from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from rorqual.engine.client import EngineClient
from rorqual.errors import RorqualError
from rorqual.server.auth import RequireKey
from rorqual.server.delivery import Delivery
from rorqual.server.errors import error_response
from rorqual.server.metrics import CONTENT_TYPE, exposition
from rorqual.server.protocol import ChatBody, CompletionBody
from rorqual.server.service import Service
from rorqual.version import __version__


def create_app(service: Service, engine: EngineClient, api_keys: Sequence[str]) -> FastAPI:
    # The interactive pages are off because they load scripts from other sites.
    app = FastAPI(title="rorqual", version=__version__, docs_url=None, redoc_url=None)
    created = int(time.time())
    if api_keys:
        app.add_middleware(RequireKey, keys=api_keys)

    async def on_error(request: Request, error: Exception) -> Response:
        return error_response(error)

    for kind in (RorqualError, RequestValidationError, HTTPException, Exception):
        app.add_exception_handler(kind, on_error)

    @app.get("/health")
    async def health() -> dict[str, int]:
        engine.check()
        return msgspec.structs.asdict(engine.stats.load)

    @app.get("/metrics")
    async def metrics() -> Response:
        return Response(exposition(engine.stats, service.names[0]), media_type=CONTENT_TYPE)

    @app.get("/v1/models")
    async def models() -> dict[str, Any]:
        facts = {"object": "model", "created": created, "owned_by": "rorqual"}
        length = service.factory.limits.max_model_len
        return {"object": "list", "data": [{"id": name, **facts, "max_model_len": length} for name in service.names]}

    @app.post("/v1/completions")
    async def completions(body: CompletionBody) -> Response:
        engine.check()
        return Delivery(await asyncio.to_thread(service.completion, body), engine)

    @app.post("/v1/chat/completions")
    async def chat_completions(body: ChatBody) -> Response:
        engine.check()
        return Delivery(await asyncio.to_thread(service.chat, body), engine)

    return app
