"""Until the model is ready, the server answers 503 at once and names the stage."""

import os
import signal
import socket
import ssl
import subprocess
import threading
from contextlib import closing, contextmanager
from http.client import HTTPConnection

import httpx
import psutil
import pytest
from starlette.responses import JSONResponse

from rorqual.client.connection import Connection, ServerError
from rorqual.server.http.listener import HttpServer
from rorqual.server.options import ServerOptions
from tests.support.servers import SERVE_COMMAND, has_exited, wait_until

ROUTES = [
    *(("GET", path) for path in ("/health", "/metrics", "/version", "/v1/models", "/openapi.json")),
    *(("POST", path) for path in ("/v1/completions", "/v1/chat/completions", "/v1/responses", "/reset_prefix_cache")),
]


@contextmanager
def starting(verify=True, **options):
    """An HTTP server in this process, whose model never comes."""
    with socket.create_server(("127.0.0.1", 0)) as listener, HttpServer(listener, ServerOptions(**options)) as server:
        server.get_startup_stage = lambda: "loading weights"
        url = f"{'https' if 'ssl_certfile' in options else 'http'}://127.0.0.1:{listener.getsockname()[1]}"
        with httpx.Client(base_url=url, timeout=120, trust_env=False, verify=verify) as http:
            yield server, http


def stage_of(response):
    assert response.status_code == 503
    assert response.headers["retry-after"] == "1"
    return response.json()["error"]["message"].removeprefix("the server is still starting: ")


def test_every_route_names_the_stage_in_its_own_shape():
    with starting() as (_, http):
        for method, path in ROUTES:
            response = http.request(method, path, content=b" " * 100_000)
            assert stage_of(response) == "loading weights"
            assert response.json()["error"]["code"] == 503
        for path in "/v1/messages", "/v1/messages/count_tokens":
            response = http.post(path, json={})
            assert stage_of(response) == "loading weights"
            assert response.json()["type"] == "error"


def test_the_access_checks_are_already_in_force():
    with starting() as (_, http):
        assert http.get("/health", headers={"host": "site.example"}).status_code == 403
        refused = http.post("/v1/messages", headers={"origin": "https://site.example"})
        assert refused.json()["error"]["type"] == "permission_error"
    with starting(api_key=["k"]) as (_, http):
        assert http.get("/v1/models").status_code == 401
        assert http.get("/v1/models", headers={"x-api-key": "k"}).status_code == 503
        assert http.get("/health").status_code == 503


def test_it_answers_over_tls(tmp_path):
    certificate, key = tmp_path / "certificate.pem", tmp_path / "key.pem"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=test"
    command += " -addext subjectAltName=IP:127.0.0.1"
    subprocess.run([*command.split(), "-out", certificate, "-keyout", key], check=True, capture_output=True)
    trusting = ssl.create_default_context(cafile=certificate)
    with starting(trusting, ssl_certfile=certificate, ssl_keyfile=key) as (_, http):
        assert stage_of(http.get("/health", headers={"origin": str(http.base_url)})) == "loading weights"


def test_the_clients_wait_for_it_until_their_timeout():
    with starting() as (server, http):
        with pytest.raises(ServerError, match="HTTP 503: the server is still starting: loading weights"):
            Connection(str(http.base_url), "", None, 0.1)

        def become_ready():
            server.app = JSONResponse({"data": [{"id": "tiny"}]})
            return "compiling kernels"

        server.get_startup_stage = become_ready
        with closing(Connection(str(http.base_url), "", None, None)) as connection:
            assert connection.model == "tiny"

        server.app = JSONResponse({"error": {"message": "the server is stopping"}}, 503)
        with pytest.raises(ServerError, match="stopping"):
            Connection(str(http.base_url), "", None, None)


def test_a_failed_start_leaves_no_thread_or_port():
    before = set(threading.enumerate())
    with pytest.raises(KeyboardInterrupt), starting() as (_, http):
        http.get("/health")
        raise KeyboardInterrupt
    assert set(threading.enumerate()) <= before
    socket.create_server(("127.0.0.1", http.base_url.port)).close()


@contextmanager
def launched(*arguments, env=None):
    """Yields the process and a connection to it, as soon as its port listens."""
    command = [*SERVE_COMMAND, *map(str, arguments), "--log-level", "warning"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=env) as process:
        try:
            sockets = psutil.Process(process.pid).net_connections
            [listener] = wait_until(lambda: [it for it in sockets() if it.status == psutil.CONN_LISTEN])
            with closing(HTTPConnection(*listener.laddr, timeout=120)) as connection:
                yield process, connection
        finally:
            process.kill()


def health(connection):
    connection.request("GET", "/health")
    response = connection.getresponse()
    return response.status, response.read().decode()


def test_one_connection_lasts_from_the_start_to_the_first_reply(chat_model):
    with launched(chat_model, "--kv-cache-memory-bytes", "128M") as (process, connection):
        assert health(connection)[0] == 503
        first_socket = connection.sock
        wait_until(lambda: health(connection)[0] == 200)
        assert connection.sock is first_socket
        connection.request("POST", "/reset_prefix_cache", headers={"origin": "https://site.example"})
        assert connection.getresponse().status == 403
        process.terminate()
        assert process.stderr.read() == ""
        assert process.wait() == 0


@pytest.mark.parametrize("number", [signal.SIGINT, pytest.param(signal.SIGTERM, marks=pytest.mark.slow)])
def test_it_answers_during_a_download_which_a_signal_ends(tmp_path, number):
    with socket.create_server(("127.0.0.1", 0)) as hub:  # It never answers.
        hub.settimeout(120)
        env = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
        env |= {"HF_ENDPOINT": f"http://127.0.0.1:{hub.getsockname()[1]}", "HF_HOME": str(tmp_path)}
        env |= {"HF_HUB_OFFLINE": "0"}
        with launched("owner/model", env=env) as (process, connection), hub.accept()[0]:
            status, body = health(connection)
            assert status == 503
            assert "downloading the model" in body
            process.send_signal(number)
            assert process.stderr.read() == ""
            assert process.wait() == 130


@pytest.mark.slow
def test_it_answers_while_the_worker_loads_and_a_signal_ends_both(chat_model):
    with launched(chat_model) as (process, connection):
        [worker] = wait_until(psutil.Process(process.pid).children)
        worker.suspend()
        assert health(connection)[0] == 503
        process.send_signal(signal.SIGINT)
        assert process.wait() == 130
        assert has_exited(worker)
        assert process.stderr.read() == ""
