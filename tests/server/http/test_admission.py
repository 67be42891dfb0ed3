"""Keys, limits and stalled clients."""

import asyncio
import json
import logging
import random
import socket
from contextlib import closing

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from starlette.exceptions import HTTPException

from rorqual import logs
from rorqual.server.http import json_limits as outline
from tests.support.servers import run_server, wait_until

JSON = {"content-type": "application/json"}
ENDLESS = {"prompt": [5], "max_tokens": 100_000, "ignore_eos": True}
SITE = "https://site.example"


@pytest.fixture(scope="module")
def strict(chat_model):
    limits = "--max-body-bytes", "4K", "--max-num-queued-reqs", 4, "--client-timeout", 1, "--max-num-seqs", 2
    others = "--kv-cache-memory-bytes", "128M", "--allowed-origins", SITE, "--log-level", "debug", "--api-key", "k", "j"
    defaults = "--override-generation-config", '{"temperature": 0}', "--tool-call-parser", "hermes"
    with run_server(chat_model, *limits, *defaults, *others, key="k") as server:
        yield server


def connect(server, head):
    connection = socket.create_connection((server.http.base_url.host, server.http.base_url.port), timeout=120)
    connection.sendall(head)
    return closing(connection)


def post_head(framing):
    return b"POST /v1/completions HTTP/1.1\r\nhost: a\r\nx-api-key: k\r\n%s\r\n\r\n" % framing


def test_the_key_guards_every_route_but_two(strict):
    routes = strict.http.get("/openapi.json").json()["paths"] | {"/openapi.json": ["get"], "/absent": ["get"]}
    for path, methods in routes.items():
        for method in methods:
            for headers in {"authorization": ""}, {"authorization": "Basic k", "x-api-key": b"\xff"}:
                status = strict.http.request(method, path, headers=headers).status_code
                assert status == (200 if path in ("/health", "/metrics") else 401), path
    for headers in {"authorization": "bearer  k"}, {"authorization": "Bearer other", "x-api-key": "k"}:
        assert strict.http.get("/version", headers=headers).is_success


def test_keys_share_no_cached_prefix(strict):
    def cached(key, **fields):
        body = {"prompt": list(range(100, 170)), "max_tokens": 1, **fields}
        response = strict.http.post("/v1/completions", json=body, headers={"authorization": f"Bearer {key}"})
        return response.json()["usage"]["prompt_tokens_details"]["cached_tokens"]

    assert [cached("k"), cached("j"), cached("k"), cached("j")] == [0, 0, 64, 64]
    assert [cached("j", cache_salt="a"), cached("k", cache_salt="a"), cached("k", cache_salt="1:")] == [0, 0, 0]


def test_only_allowed_sites_may_call(strict):
    for origin, allowed in (SITE, SITE), ("https://other.example", None):
        headers = {"origin": origin, "access-control-request-method": "POST", "authorization": ""}
        response = strict.http.options("/v1/completions", headers=headers)
        assert response.headers.get("access-control-allow-origin") == allowed


def test_flags_set_defaults_or_get_a_note(strict):
    choices = strict.post("completions", prompt="a", n=4, max_tokens=8).json()["choices"]
    assert len({choice["text"] for choice in choices}) == 1
    assert "Not needed, since the chat format follows from the checkpoint: --tool-call-parser" in strict.log.read_text()


def test_a_large_body_is_refused_before_it_ends(strict):
    fits = json.dumps({"prompt": "a", "max_tokens": 1}).ljust(4096).encode()
    for content, status in (
        (fits, 200),
        (iter([fits[:9], fits[9:]]), 200),
        (fits * 5000, 413),
        (iter([fits, b" "]), 413),
    ):
        assert strict.http.post("/v1/completions", content=content, headers=JSON).status_code == status
    chunk = b"1001\r\n" + b" " * 0x1001
    for head in post_head(b"content-length: 4097"), post_head(b"transfer-encoding: chunked") + chunk:
        with connect(strict, head) as connection:
            assert connection.recv(12) == b"HTTP/1.1 413"


def test_anthropics_routes_get_refusals_in_its_shape(strict):
    cases = {
        "authentication_error": {"headers": {"authorization": ""}},
        "request_too_large": {"content": b" " * 5000},
        "invalid_request_error": {"content": b"[" * 65},
    }
    for kind, options in cases.items():
        answer = strict.http.post("/v1/messages", **options).json()
        assert (answer["type"], answer["error"]["type"]) == ("error", kind)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_nesting_is_limited(strict, encoding):
    for depth, status in (64, 200), (65, 400):
        body = '{"prompt": "\\"[[[", "max_tokens": 1, "metadata": ' + '{"a":' * (depth - 1) + "1" + "}" * depth
        response = strict.http.post("/v1/completions", content=body.encode(encoding), headers=JSON)
        assert (response.status_code, "nested too deeply" in response.text) == (status, status == 400)


def depth_of(value):
    items = value.values() if isinstance(value, dict) else value
    return 1 + max(map(depth_of, items), default=0) if isinstance(value, list | dict) else 0


TEXT = st.text('\\"[]{},a', max_size=6)


@settings(derandomize=True, deadline=None, database=None)
@given(
    st.recursive(TEXT, lambda inner: st.lists(inner) | st.dictionaries(TEXT, inner), max_leaves=12), st.integers(1, 9)
)
def test_the_outline_is_the_parsers_wherever_slices_end(value, size):
    body = json.dumps(value).encode()
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(outline, "_SLICE_BYTES", size)
        patch.setattr(outline, "MAX_DEPTH", depth_of(value))
        asyncio.run(outline.check_json_limits(body))
        patch.setattr(outline, "MAX_DEPTH", depth_of(value) - 1)
        with pytest.raises(HTTPException):
            asyncio.run(outline.check_json_limits(body))


@pytest.mark.parametrize(
    ("item", "most"), [(b"1", outline.MAX_VALUES), (b"[]", outline.MAX_STRINGS_AND_CONTAINERS - 1)]
)
def test_the_number_of_values_is_limited(item, most):
    asyncio.run(outline.check_json_limits(b"[%s]" % b",".join([item] * most)))
    with pytest.raises(HTTPException, match="413"):
        asyncio.run(outline.check_json_limits(b"[%s]" % b",".join([item] * (most + 1))))


def test_a_full_queue_refuses_more(strict):
    before = strict.metrics()
    with closing(strict.open_request("completions", **ENDLESS, n=3)):
        wait_until(lambda: strict.health()["waiting"] == 1)
        assert strict.post("completions", prompt="a", n=2).status_code == 429
        assert strict.post("completions", prompt="a", n=5).status_code == 400  # waiting would not help
        with closing(strict.open_request("completions", **ENDLESS)):
            wait_until(lambda: strict.health()["waiting"] == 2)
            refused = strict.post("messages")
            assert (refused.status_code, refused.headers["retry-after"]) == (429, "1")
            assert refused.json()["error"]["type"] == "rate_limit_error"
    strict.wait_until_idle()
    assert strict.post("completions", prompt="a", n=4, max_tokens=1).is_success
    assert (strict.metrics() - before)["admission_rejections_total", "max_num_queued_reqs"] == 2


def test_clients_that_stall_while_sending_are_dropped(strict):
    with (
        connect(strict, b"") as silent,
        connect(strict, b"POST /v1/comp") as in_headers,
        connect(strict, post_head(b"content-length: 9") + b"{") as in_body,
    ):
        assert [connection.recv(12) for connection in (silent, in_headers, in_body)] == [b"", b"", b"HTTP/1.1 408"]


def test_a_reader_that_never_reads_delays_nobody_and_is_dropped(strict):
    before, verbose = strict.metrics(), {"stream": True, "echo": True, "logprobs": 20, "prompt_logprobs": 20}
    with closing(
        strict.open_request("completions", **ENDLESS | {"prompt": "a" * 3500}, **verbose)
    ):  # fills the socket at once
        answered = 0
        while not (moved := strict.metrics() - before)["request_success_total", "abort"]:
            answered += strict.post("completions", prompt="a", max_tokens=50, ignore_eos=True).is_success
        strict.wait_until_idle()
    assert moved["request_success_total", "length"] == answered > 0


def test_request_text_reaches_no_log_header_or_label(strict):
    marker = f"marker{random.getrandbits(64)}"
    text = f'{marker}"}}\r\nx-evil: 1\x1b[2J'
    responses = [
        strict.post("completions", prompt=text, model=text),
        strict.post("completions", prompt=text, max_tokens=1, user=text, request_id=text),
        strict.post("completions", prompt="a", **{text: text}),
        strict.http.get(f"/{marker}%0d%0ax-evil:%201?{marker}", headers={"x-request-id": marker}),
        strict.http.get("/v1/models/", headers={"host": marker, "authorization": f"Bearer {marker}"}),
        strict.http.get("/v1/models/", headers={"host": marker}),
    ]
    with connect(strict, text.encode() + b"\r\n\r\n") as connection:
        assert connection.recv(12) == b"HTTP/1.1 400"
    headers = str([response.headers.raw for response in responses])
    assert marker not in headers + strict.log.read_text() + strict.http.get("/metrics").text


def test_a_logged_exception_cannot_forge_a_line():
    error = ValueError("a\n12:00:00 INFO Forged\r\x1b[2J\u2028")
    record = logging.makeLogRecord({"msg": "Failed", "exc_info": (ValueError, error, None)})
    assert logs._handler().format(record).splitlines()[1:] == [
        "    ValueError: a",
        r"    12:00:00 INFO Forged\r\x1b[2J\u2028",
    ]
