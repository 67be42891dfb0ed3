"""Gives every response the id of its request, by which a client's error can be found in the server's log."""

import re
import uuid
from collections.abc import Awaitable

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from rorqual.server.http.errors import MESSAGES_PATH, create_error_response
from rorqual.server.http.refusal_log import RefusalLog

# A client's id is copied into a header and the log, so it must be short and printable ASCII.
_VALID_REQUEST_ID = re.compile(r"[ -~]{1,256}")


class RequestIdMiddleware:
    """ASGI middleware that adds the request's id to each response's headers, and logs each refusal under that id.

    It must be the outermost middleware, so that it also sees the responses of the others.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._refusal_log = RefusalLog()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        request_id = _choose_request_id(scope)
        id_headers = [(b"x-request-id", request_id.encode())]
        if scope["path"].startswith(MESSAGES_PATH):
            id_headers.append((b"request-id", request_id.encode()))
        has_started = False

        # This is not a coroutine function, because a stream would then create one more coroutine for every write.
        def send_with_id(message: Message) -> Awaitable[None]:
            nonlocal has_started
            if has_started:
                return send(message)
            has_started = True
            self._refusal_log.record_response(scope, message["status"], request_id)
            return send({**message, "headers": [*message["headers"], *id_headers]})

        try:
            await self._app(scope, receive, send_with_id)
        except Exception as error:
            # Uvicorn logs the exception. It would also send a 500 of its own, which has no id.
            if not has_started:
                response = create_error_response(error)
                await response(scope, receive, send_with_id)
            raise


def _choose_request_id(scope: Scope) -> str:
    sent_id = Headers(scope=scope).get("x-request-id", "")
    if _VALID_REQUEST_ID.fullmatch(sent_id):
        return sent_id
    return f"req_{uuid.uuid4().hex}"
