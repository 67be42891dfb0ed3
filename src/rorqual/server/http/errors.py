"""Every failure becomes a JSON error in OpenAI's shape, or in Anthropic's on its routes.

This module does not import FastAPI, which is slow to load, because errors are sent before the model starts loading.
"""

import json
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from rorqual.errors import BusyError, EngineError, RequestError, format_ulimit_advice
from rorqual.escaping import escape

_MAX_MESSAGE_LEN = 1000
_ANTHROPIC_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


def _build_openapi_errors(**types: Any) -> dict[int | str, dict[str, Any]]:
    """For the OpenAPI document."""
    fields = {name: {"type": kind} for name, kind in ({"message": "string", "type": "string"} | types).items()}
    error = {"type": "object", "properties": fields, "required": list(fields)}
    schema = {"type": "object", "properties": {"error": error}, "required": ["error"]}
    content = {"content": {"application/json": {"schema": schema}}}
    return {"4XX": {"description": "Refused", **content}, 503: {"description": "Starting or stopping", **content}}


OPENAPI_ERRORS, OPENAPI_ANTHROPIC_ERRORS = (
    _build_openapi_errors(param=["string", "null"], code="integer"),
    _build_openapi_errors(),
)


class UnknownModelError(RequestError):
    """The request names a model that this server does not serve."""


class ErrorResponse(Response):
    def __init__(
        self, status: int, message: str, field: str | None = None, headers: Mapping[str, str] | None = None
    ) -> None:
        self.message, field = escape(message, _MAX_MESSAGE_LEN), field and escape(field, _MAX_MESSAGE_LEN)
        kind = HTTPStatus(status).phrase.replace(" ", "").removesuffix("Error") + "Error"
        self.openai_body = {"error": {"message": self.message, "type": kind, "param": field, "code": status}}
        kind = _ANTHROPIC_ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
        self.anthropic_body = {"type": "error", "error": {"type": kind, "message": self.message}}
        super().__init__(json.dumps(self.openai_body), status, headers, "application/json")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"].startswith("/v1/messages"):
            self.body = json.dumps(self.anthropic_body).encode()
            self.headers["content-length"] = str(len(self.body))
        await super().__call__(scope, receive, send)


def create_error_response(error: Exception) -> ErrorResponse:
    match error:
        case RequestError():
            return ErrorResponse(404 if isinstance(error, UnknownModelError) else 400, str(error), error.field)
        case HTTPException(__cause__=UnicodeDecodeError(start=start)):
            return ErrorResponse(400, f"the body is not valid JSON: byte {start} is not UTF-8")
        case HTTPException():
            return ErrorResponse(error.status_code, error.detail, headers=error.headers)
        case BusyError():
            return ErrorResponse(429, str(error), headers={"Retry-After": "1"})
        case EngineError():
            return ErrorResponse(503, str(error))
        case MemoryError():
            advice = f"send a smaller one, or lower --max-num-queued-reqs{format_ulimit_advice()}"
            return ErrorResponse(503, f"the server ran out of host memory while allocating this request: {advice}")
    return ErrorResponse(500, "the server failed: its log has the details")
