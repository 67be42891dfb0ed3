"""A minimal OpenAI-compatible server whose every response a test can choose, including malformed ones."""

import asyncio
import json
import socket
import threading
from contextlib import contextmanager

from aiohttp import web

DEFAULT_USAGE = {"prompt_tokens": 7, "completion_tokens": 3, "prompt_tokens_details": {"cached_tokens": 2}}


def format_event(chunk):
    return f"data: {json.dumps(chunk)}\n\n"


def build_stream_response(*chunks, send_done=True):
    text = "".join(format_event(chunk) for chunk in chunks)
    if send_done:
        text += "data: [DONE]\n\n"
    return web.Response(text=text, content_type="text/event-stream")


def build_default_response(body, usage=DEFAULT_USAGE):
    """Streams " a b c" in three chunks, in the form that suits the request's endpoint."""
    chunks = []
    for text in (" a", " b", " c"):
        choice = {"delta": {"content": text}} if "messages" in body else {"text": text}
        chunks.append({"choices": [choice]})
    return build_stream_response(*chunks, {"choices": [], "usage": usage})


@contextmanager
def reserve_port():
    """Yields a socket that is bound to a free port, which refuses connections until a server listens on it."""
    with socket.socket() as bound_socket:
        bound_socket.bind(("127.0.0.1", 0))
        yield bound_socket


class MockServer:
    """Records the requests that it gets, and answers as its attributes say. It has no /health route."""

    def __init__(self, bound_socket):
        self._socket = bound_socket
        self.url = f"http://127.0.0.1:{bound_socket.getsockname()[1]}"

        self.paths = []  # The path of every request.
        self.bodies = []  # The JSON body of every POST.
        self.headers = []  # The headers of every POST.
        self.last_request = None  # The last POST, for a test that streams its response by hand.

        self.model_list = {"data": [{"id": "mock"}]}  # With None, /v1/models is a 404.
        self.metrics_readings = []  # Each request for /metrics takes the next one.
        self.initial_503_headers = []  # The first requests get a 503, each with the next of these headers.
        # This returns the response to a POST, or a coroutine that does.
        self.respond = lambda body, request_idx: build_default_response(body)

    @contextmanager
    def run(self):
        """Serves on a thread of its own until the block ends."""

        async def start():
            runner = web.ServerRunner(web.Server(self._handle, handler_cancellation=True))
            await runner.setup()
            await web.SockSite(runner, self._socket, backlog=1024).start()
            return runner

        loop = asyncio.new_event_loop()
        runner = loop.run_until_complete(start())
        thread = threading.Thread(target=loop.run_forever)
        thread.start()
        try:
            yield self
        finally:
            asyncio.run_coroutine_threadsafe(runner.cleanup(), loop).result()
            loop.call_soon_threadsafe(loop.stop)
            thread.join()
            loop.close()

    async def _handle(self, request):
        self.paths.append(request.path)
        if self.initial_503_headers:
            headers = self.initial_503_headers.pop(0)
            return web.json_response({"error": {"message": "not now"}}, status=503, headers=headers)

        if request.method == "POST":
            body = await request.json()
            self.last_request = request
            self.headers.append(request.headers)
            self.bodies.append(body)
            response = self.respond(body, len(self.bodies) - 1)
            return await response if asyncio.iscoroutine(response) else response
        if request.path == "/v1/models" and self.model_list:
            return web.json_response(self.model_list)
        if request.path == "/metrics" and self.metrics_readings:
            return web.Response(text=self.metrics_readings.pop(0))
        return web.Response(status=404)
