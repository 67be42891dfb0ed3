"""Which pages and host names may use the server. The middleware is called directly, so no socket is opened."""

import asyncio
import socket

import pytest
from starlette.responses import Response

from rorqual.server.http.access import AccessMiddleware
from rorqual.server.options import ServerOptions

SITE = "https://site.example"
KEYED = {"api_key": ["k"]}
EVERYWHERE = {"address": "0.0.0.0"}


def call(headers, method="POST", path="/reset_prefix_cache", scheme="http", address="127.0.0.1", **options):
    """The status and the response's headers. The application answers 204, so any other status never reached it."""
    headers = {"host": "127.0.0.1:8000", "x-api-key": "k"} | headers
    scope = {
        "type": "http",
        "method": method,
        "path": path,
        "scheme": scheme,
        "server": ("127.0.0.1", 8000),
        "headers": [(name.encode(), value.encode()) for name, value in headers.items() if value is not None],
    }
    sent = []

    async def send(message):
        sent.append(message)

    access = AccessMiddleware(Response(status_code=204), ServerOptions(**options), address, lambda status: None)
    asyncio.run(access(scope, None, send))
    [start] = [message for message in sent if message["type"] == "http.response.start"]
    return start["status"], dict(start["headers"])


def status(headers, **how):
    return call(headers, **how)[0]


@pytest.mark.parametrize("server", [{}, KEYED, EVERYWHERE, {"allowed_origins": ["https://other.example"]}])
@pytest.mark.parametrize(
    "origin",
    [
        SITE,
        "null",
        "",
        "file://",
        "http://127.0.0.1",
        "http://127.0.0.1:8001",
        "http://localhost:3000",
        "http://127.0.0.2:8000",
        "https://127.0.0.1:8000",
        "http://127.0.0.1:8000.site.example",
        "http://127.0.0.1:8000@site.example",
        "https://other.example.site.example",
        "https://other.example:444",
        "http://other.example",
    ],
)
def test_a_foreign_origin_is_refused_on_every_route_and_method(server, origin):
    for method, path in ("POST", "/reset_prefix_cache"), ("GET", "/health"), ("GET", "/metrics"), ("OPTIONS", "/x"):
        headers = {"origin": origin, "access-control-request-method": "POST"}
        assert status(headers, method=method, path=path, **server) == 403


@pytest.mark.parametrize(
    ("origin", "host", "server", "expected"),
    [
        ("http://127.0.0.1:8000", "127.0.0.1:8000", {}, 204),
        ("http://localhost:8000", "127.0.0.1:8000", {}, 204),
        ("http://localhost:9000", "LOCALHOST:9000", {}, 204),  # through a tunnel
        ("http://localhost:8000", "localhost:9000", {}, 403),
        ("http://[::1]:8000", "[::1]:8000", {}, 204),
        ("https://127.0.0.1:8000", "127.0.0.1:8000", {"scheme": "https"}, 204),
        # A proxy ends TLS, and may or may not say so.
        ("https://llm.example", "llm.example", KEYED, 204),
        ("https://llm.example", "llm.example:443", KEYED | {"scheme": "https"}, 204),
        ("https://llm.example:8443", "llm.example:8443", EVERYWHERE, 204),
        ("http://llm.example", "llm.example", KEYED | {"scheme": "https"}, 403),
        # A page has pointed its own name at the server, which only a key makes harmless.
        ("http://site.example:8000", "site.example:8000", {}, 403),
        ("http://site.example:8000", "site.example:8000", EVERYWHERE, 403),
        ("http://site.example:8000", "site.example:8000", EVERYWHERE | KEYED, 204),
        ("http://192.0.2.1:8000", "192.0.2.1:8000", EVERYWHERE, 204),
        ("http://gpu-box:8000", "gpu-box:8000", EVERYWHERE, 204),
    ],
)
def test_the_servers_own_origin(monkeypatch, origin, host, server, expected):
    monkeypatch.setattr(socket, "gethostname", lambda: "GPU-box")
    assert status({"origin": origin, "host": host}, **server) == expected


@pytest.mark.parametrize(("allowed", "origin"), [(SITE, SITE), ("*", SITE), ("*", "null"), ("app://.", "app://.")])
def test_an_invited_page_passes_its_preflight_and_can_read_a_401(allowed, origin):
    server = KEYED | {"allowed_origins": [allowed]}
    preflight = {"origin": origin, "access-control-request-method": "POST", "x-api-key": None}
    answers = [
        call(preflight, method="OPTIONS", **server),
        call({"origin": origin}, **server),
        call({"origin": origin, "x-api-key": None}, **server),
    ]
    assert [status for status, _ in answers] == [200, 204, 401]
    assert {headers[b"access-control-allow-origin"] for _, headers in answers} == {allowed.encode()}


NAMED = {"host": "My-Box", "allowed_origins": [SITE]}


@pytest.mark.parametrize(
    "host",
    [
        *("localhost", "LocalHost.:9000", "127.0.0.1", "127.9.8.7:1", "127.0.0.1.:8000", "[::1]:8000", "[0:0::1]"),
        *("[::ffff:127.0.0.1]", "my-box:8000", "site.example:8000", None),
    ],
)
def test_local_and_invited_hosts_are_served(host):
    assert status({"host": host}, **NAMED) == 204


@pytest.mark.parametrize(
    "host",
    [
        *("other.example", "localhost.other.example", "127.0.0.1.other.example:8000", "a.localhost", "a.site.example"),
        *("localhost@other.example", "localhost:80@other.example", "0.0.0.0:8000", "192.0.2.1", "[::]", "[::1", ""),
    ],
)
def test_other_hosts_need_a_key_or_a_public_address(host):
    for path in "/v1/models", "/health", "/metrics":
        assert status({"host": host, "x-forwarded-host": "localhost"}, method="GET", path=path, **NAMED) == 403
    assert status({"host": host}, address="::1") == 403
    for server in KEYED, EVERYWHERE, {"allowed_origins": ["*"]}:
        assert status({"host": host}, **server) == 204
