"""Every failure becomes a JSON error in OpenAI's shape."""

import json
from collections.abc import Mapping
from http import HTTPStatus
from typing import Any

from fastapi import Response
from fastapi.exceptions import RequestValidationError
from starlette.exceptions import HTTPException

from rorqual.errors import EngineError, RequestError


class UnknownModelError(RequestError):
    """The request names a model that this server does not serve."""


class ErrorResponse(Response):
    def __init__(
        self, status: int, message: str, field: str | None = None, headers: Mapping[str, str] | None = None
    ) -> None:
        kind = HTTPStatus(status).phrase.replace(" ", "").removesuffix("Error") + "Error"
        # ASCII output, because a message may quote text that is not valid Unicode.
        body = json.dumps({"error": {"message": message, "type": kind, "param": field, "code": status}})
        super().__init__(body, status, headers, "application/json")


def error_response(error: Exception) -> ErrorResponse:
    match error:
        case RequestError():
            return ErrorResponse(404 if isinstance(error, UnknownModelError) else 400, str(error), error.field)
        case RequestValidationError():
            return ErrorResponse(400, *_explain(error))
        case HTTPException():
            return ErrorResponse(error.status_code, error.detail, headers=error.headers)
        case EngineError():
            return ErrorResponse(503, str(error))
    return ErrorResponse(500, "the server failed: its log has the details")


def _explain(error: RequestValidationError) -> tuple[str, str | None]:
    """One sentence, and the field at fault."""
    faults: list[Any] = list(error.errors())
    first = faults[0]
    if first["type"] == "json_invalid":
        return f"the body is not valid JSON: {first['ctx']['error']} at character {first['loc'][1]}", None
    if len(first["loc"]) < 2:
        return "the body must be a JSON object, sent with Content-Type: application/json", None
    field = str(first["loc"][1])
    # A field with several allowed types has one fault for each. Those that got furthest say the most.
    faults = [fault for fault in faults if fault["loc"][1] == field]
    path = max((_path(fault["loc"][2:]) for fault in faults), key=len)
    expected = dict.fromkeys(fault["msg"] for fault in faults if _path(fault["loc"][2:]) == path)
    return f"{field}{path} is invalid: {'; or '.join(expected)}", field


def _path(location: tuple[int | str, ...]) -> str:
    """Such as `[2].content`, without the type names that pydantic puts in between."""
    steps = [step for step in location if step != "str" and "[" not in str(step)]
    return "".join(f"[{step}]" if isinstance(step, int) else f".{step}" for step in steps)
