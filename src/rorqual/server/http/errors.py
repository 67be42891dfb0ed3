"""Turns every failure into a JSON error in OpenAI's shape, or in Anthropic's shape under /v1/messages.

This module does not import FastAPI, which is slow to load, because errors are sent before the model starts loading.
"""

import json
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from starlette.exceptions import HTTPException
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from rorqual.errors import BusyError, ContextLengthError, EngineError, RequestError, format_ulimit_advice
from rorqual.escaping import escape

# Every route under this path belongs to Anthropic's API.
MESSAGES_PATH = "/v1/messages"
# This is OpenAI's code for a request that does not fit in the context. Every other error's code is its status.
CONTEXT_LENGTH_CODE = "context_length_exceeded"
# When an error is sent, it is stored in this entry of the ASGI scope for the log.
ERROR_SCOPE_KEY = "rorqual.error"

_MAX_MESSAGE_LEN = 1000
_ANTHROPIC_ERROR_TYPES = {
    401: "authentication_error",
    403: "permission_error",
    404: "not_found_error",
    413: "request_too_large",
    429: "rate_limit_error",
}


def _build_openapi_errors(**field_types: str | list[str]) -> dict[int | str, dict[str, Any]]:
    """Describes a route's error responses for the OpenAPI document, given the JSON types of the error's fields."""
    properties = {name: {"type": json_type} for name, json_type in field_types.items()}
    error_schema = {"type": "object", "properties": properties, "required": list(properties)}
    body_schema = {"type": "object", "properties": {"error": error_schema}, "required": ["error"]}
    content = {"application/json": {"schema": body_schema}}
    return {
        "4XX": {"description": "Refused", "content": content},
        503: {"description": "Starting or stopping", "content": content},
    }


OPENAPI_ERRORS = _build_openapi_errors(
    message="string", type="string", param=["string", "null"], code=["integer", "string"]
)
OPENAPI_ANTHROPIC_ERRORS = _build_openapi_errors(message="string", type="string")


class UnknownModelError(RequestError):
    """The request names a model that this server does not serve."""


class ErrorResponse(Response):
    """An error response that chooses OpenAI's or Anthropic's shape from the request's path when it is sent.

    `field` is the request field that caused the error. A stream sends `openai_body` or `anthropic_body` as an event.
    """

    def __init__(
        self,
        status: int,
        message: str,
        field: str | None = None,
        headers: Mapping[str, str] | None = None,
        *,
        code: str | None = None,
        anthropic_message: str | None = None,
    ) -> None:
        # The messages and the field may quote the request, and may end up in a client's terminal or log.
        self.message = escape(message, _MAX_MESSAGE_LEN)
        self.field = None if field is None else escape(field, _MAX_MESSAGE_LEN)
        self.code = code

        # This gives names such as BadRequestError and InternalServerError.
        openai_type = HTTPStatus(status).phrase.replace(" ", "").removesuffix("Error") + "Error"
        self.openai_body = {
            "error": {"message": self.message, "type": openai_type, "param": self.field, "code": code or status}
        }

        anthropic_type = _ANTHROPIC_ERROR_TYPES.get(status, "invalid_request_error" if status < 500 else "api_error")
        anthropic_message = escape(anthropic_message, _MAX_MESSAGE_LEN) if anthropic_message else self.message
        self.anthropic_body = {"type": "error", "error": {"type": anthropic_type, "message": anthropic_message}}

        content = json.dumps(self.openai_body)
        super().__init__(content, status_code=status, headers=headers, media_type="application/json")

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope[ERROR_SCOPE_KEY] = self
        if scope["path"].startswith(MESSAGES_PATH):
            self.body = json.dumps(self.anthropic_body).encode()
            self.headers["content-length"] = str(len(self.body))
        await super().__call__(scope, receive, send)


def create_error_response(error: Exception) -> ErrorResponse:
    """Maps an exception to its HTTP status and message. An unexpected exception becomes a 500 without details."""
    match error:
        case UnknownModelError():
            return ErrorResponse(404, str(error), error.field)
        case ContextLengthError():
            # Claude Code reads both numbers, and one of its patterns allows nothing after this sentence.
            anthropic_message = f"prompt is too long: {error.num_tokens} tokens > {error.max_model_len} maximum"
            return ErrorResponse(
                400, str(error), error.field, code=CONTEXT_LENGTH_CODE, anthropic_message=anthropic_message
            )
        case RequestError():
            return ErrorResponse(400, str(error), error.field)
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
