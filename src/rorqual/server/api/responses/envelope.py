"""Builds the response object of OpenAI's Responses API, and the stream events that report its status."""

import time
from itertools import count
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from rorqual.frontend.sampling_params import SamplingParams
from rorqual.server.api.base.response import random_id
from rorqual.server.api.responses.request import ResponsesRequest
from rorqual.server.http.encoding import encode_events
from rorqual.server.http.errors import ERROR_SCOPE_KEY, ErrorResponse
from rorqual.text.chat.conversation import Json


class ResponseEnvelope:
    """The parts of a response that surround its output items. It also numbers the events of a stream.

    `params` is None for a request that was refused, and so never had its defaults filled in.
    """

    def __init__(self, api_request: ResponsesRequest, model_name: str, params: SamplingParams | None) -> None:
        self._sequence_numbers = count()
        self._constant_fields = {
            "id": random_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "model": model_name,
            **api_request.echoed_fields,
            "temperature": params.temperature if params else api_request.temperature,
            "top_p": params.top_p if params else api_request.top_p,
            "top_logprobs": api_request.top_logprobs or 0,
            "store": False,
            "background": False,
            "previous_response_id": None,
            "truncation": "disabled",
        }

    def build_response(self, status: str, items: list[Json]) -> Json:
        """Returns the response object, without usage."""
        progress = {"status": status, "output": items.copy(), "error": None, "incomplete_details": None, "usage": None}
        return self._constant_fields | progress

    def build_event(self, event_type: str, **fields: Any) -> Json:
        return {"type": f"response.{event_type}", "sequence_number": next(self._sequence_numbers), **fields}

    def build_opening_events(self) -> list[Json]:
        created = self.build_event("created", response=self.build_response("in_progress", []))
        return [created, self.build_progress_event([])]

    def build_progress_event(self, items: list[Json]) -> Json:
        return self.build_event("in_progress", response=self.build_response("in_progress", items))

    def build_failed_event(self, error: ErrorResponse, items: list[Json]) -> Json:
        default_code = "server_error" if error.status_code >= 500 else "invalid_prompt"
        response = self.build_response("failed", items)
        response["error"] = {"code": error.code or default_code, "message": error.message}
        return self.build_event("failed", response=response)


class FailedStreamResponse(Response):
    """A stream that fails as soon as it opens, with the status 200.

    Codex learns that its context is full only from a `response.failed` event. An HTTP error ends its conversation.
    """

    def __init__(self, error: ErrorResponse, api_request: ResponsesRequest, model_name: str) -> None:
        envelope = ResponseEnvelope(api_request, model_name, params=None)
        events = [*envelope.build_opening_events(), envelope.build_failed_event(error, [])]
        super().__init__(encode_events(events), headers={"cache-control": "no-cache"}, media_type="text/event-stream")
        self._error = error

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope[ERROR_SCOPE_KEY] = self._error
        await super().__call__(scope, receive, send)
