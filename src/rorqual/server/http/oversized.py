"""Refuses a conversation whose body exceeds the server's limits, in a way that makes an agent compact its history.

Screenshots can fill a body long before they fill the context, and an agent sends them again with every turn.
"""

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import Scope

from rorqual.server.api.responses.envelope import FailedStreamResponse
from rorqual.server.api.responses.request import ResponsesRequest
from rorqual.server.http.errors import CONTEXT_LENGTH_CODE, MESSAGES_PATH, ErrorResponse

_RESPONSES_PATH = "/v1/responses"
_GENERATING_PATHS = {"/v1/completions", "/v1/chat/completions", _RESPONSES_PATH, MESSAGES_PATH}


def create_oversized_response(reason: str, scope: Scope) -> Response:
    """Returns a 413, on which Claude Code and opencode compact, or the failed stream that Codex needs instead."""
    if scope["path"] not in _GENERATING_PATHS:
        return ErrorResponse(413, reason)

    message = f"prompt is too long: {reason}"  # LiteLLM looks for these words, and not at the status.
    # The body is never parsed, so only this header tells that the client expects a stream.
    expects_stream = "text/event-stream" in Headers(scope=scope).get("accept", "")
    if scope["path"] == _RESPONSES_PATH and expects_stream:
        error = ErrorResponse(413, message, code=CONTEXT_LENGTH_CODE)
        return FailedStreamResponse(error, ResponsesRequest(input=""), model_name="")
    return ErrorResponse(413, message)
