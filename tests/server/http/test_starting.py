"""Tests that until the model is ready, the server responds at once with a 503 that names the start-up stage."""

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

from rorqual.client.chat_client import ChatClient
from rorqual.client.http import ServerError
from rorqual.server.http.listener import HttpServer
from rorqual.server.options import ServerOptions
from tests.support.servers import SERVE_COMMAND, TIMEOUT_S, has_exited, wait_until

OPENAI_ROUTES = [
    ("GET", "/health"),
    ("GET", "/metrics"),
    ("GET", "/version"),
    ("GET", "/v1/models"),
    ("GET", "/openapi.json"),
    ("POST", "/v1/completions"),
    ("POST", "/v1/chat/completions"),
    ("POST", "/v1/responses"),
    ("POST", "/reset_prefix_cache"),
]
INTERRUPTED_EXIT_STATUS = 130


@contextmanager
def run_unready_server(verify=True, **options):
    """Yields an `HttpServer` in this process that never gets a model, and a client for it."""
    with socket.create_server(("127.0.0.1", 0)) as listener, HttpServer(listener, ServerOptions(**options)) as server:
        server.get_startup_stage = lambda: "loading weights"
        scheme = "https" if "ssl_certfile" in options else "http"
        _, port = listener.getsockname()
        url = f"{scheme}://127.0.0.1:{port}"
        with httpx.Client(base_url=url, timeout=TIMEOUT_S, trust_env=False, verify=verify) as client:
            yield server, client


def assert_is_loading_weights(response):
    assert response.status_code == 503
    assert response.headers["retry-after"] == "1"
    assert response.headers["x-request-id"]
    assert response.json()["error"]["message"] == "the server is still starting: loading weights"


def test_every_route_reports_the_stage_in_its_own_error_shape():
    with run_unready_server() as (_, client):
        for method, path in OPENAI_ROUTES:
            response = client.request(method, path, content=b" " * 100_000)
            assert_is_loading_weights(response)
            assert response.json()["error"]["code"] == 503

        for path in ("/v1/messages", "/v1/messages/count_tokens"):
            response = client.post(path, json={})
            assert_is_loading_weights(response)
            assert response.json()["type"] == "error"


def test_host_and_origin_are_checked_during_startup():
    with run_unready_server() as (_, client):
        assert client.get("/health", headers={"host": "site.example"}).status_code == 403
        rejected = client.post("/v1/messages", headers={"origin": "https://site.example"})
        assert rejected.json()["error"]["type"] == "permission_error"


def test_api_key_is_checked_during_startup():
    with run_unready_server(api_key=["k"]) as (_, client):
        assert client.get("/v1/models").status_code == 401
        assert client.get("/v1/models", headers={"x-api-key": "k"}).status_code == 503
        assert client.get("/health").status_code == 503


def test_tls_works_during_startup(tmp_path):
    certfile = tmp_path / "certificate.pem"
    keyfile = tmp_path / "key.pem"
    command = (
        "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:prime256v1 -nodes -subj /CN=test"
        " -addext subjectAltName=IP:127.0.0.1"
    )
    subprocess.run([*command.split(), "-out", certfile, "-keyout", keyfile], check=True, capture_output=True)

    client_context = ssl.create_default_context(cafile=certfile)
    with run_unready_server(verify=client_context, ssl_certfile=certfile, ssl_keyfile=keyfile) as (_, client):
        assert_is_loading_weights(client.get("/health", headers={"origin": str(client.base_url)}))


def test_chat_client_waits_for_startup_until_its_timeout():
    with run_unready_server() as (server, client):

        def connect(timeout_s):
            return ChatClient(str(client.base_url), api_key="", model=None, timeout_s=timeout_s)

        with pytest.raises(ServerError, match="HTTP 503: the server is still starting: loading weights"):
            connect(timeout_s=0.1)

        # The server sends one more 503, and is ready when the client retries.
        def become_ready():
            server.app = JSONResponse({"data": [{"id": "tiny"}]})
            return "compiling kernels"

        server.get_startup_stage = become_ready
        assert connect(timeout_s=None).model == "tiny"

        # The client does not retry any other 503.
        server.app = JSONResponse({"error": {"message": "the server is stopping"}}, status_code=503)
        with pytest.raises(ServerError, match="stopping"):
            connect(timeout_s=None)


def test_failed_startup_releases_its_thread_and_port():
    threads_before = set(threading.enumerate())
    with pytest.raises(KeyboardInterrupt), run_unready_server() as (_, client):
        client.get("/health")
        raise KeyboardInterrupt

    assert set(threading.enumerate()) <= threads_before
    socket.create_server(("127.0.0.1", client.base_url.port)).close()


@contextmanager
def launch_server(*arguments, env=None):
    """Runs `rorqual serve`, and yields its process and an HTTP connection as soon as its socket listens."""
    command = [*SERVE_COMMAND, *map(str, arguments), "--log-level", "warning"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True, env=env) as process:

        def find_listening_addresses():
            connections = psutil.Process(process.pid).net_connections()
            return [connection.laddr for connection in connections if connection.status == psutil.CONN_LISTEN]

        try:
            [address] = wait_until(find_listening_addresses)
            with closing(HTTPConnection(address.ip, address.port, timeout=TIMEOUT_S)) as connection:
                yield process, connection
        finally:
            process.kill()


def get_health(connection):
    connection.request("GET", "/health")
    response = connection.getresponse()
    return httpx.Response(response.status, content=response.read())


def test_connection_opened_during_startup_stays_open(chat_model):
    with launch_server(chat_model, "--kv-cache-memory-bytes", "128M") as (process, connection):
        assert get_health(connection).status_code == 503
        first_socket = connection.sock
        wait_until(lambda: get_health(connection).status_code == 200)
        assert connection.sock is first_socket

        connection.request("POST", "/reset_prefix_cache", headers={"origin": "https://site.example"})
        assert connection.getresponse().status == 403

        process.terminate()
        assert process.stderr.read() == ""
        assert process.wait() == 0


@pytest.mark.parametrize("signum", [signal.SIGINT, pytest.param(signal.SIGTERM, marks=pytest.mark.slow)])
def test_server_responds_during_a_download_and_a_signal_ends_it(tmp_path, signum):
    # This socket stands in for the Hugging Face Hub. It accepts a connection and never responds.
    with socket.create_server(("127.0.0.1", 0)) as hub:
        hub.settimeout(TIMEOUT_S)
        _, hub_port = hub.getsockname()
        env = {name: value for name, value in os.environ.items() if not name.lower().endswith("_proxy")}
        env |= {"HF_ENDPOINT": f"http://127.0.0.1:{hub_port}", "HF_HOME": str(tmp_path), "HF_HUB_OFFLINE": "0"}

        with launch_server("owner/model", env=env) as (process, connection):
            download_connection, _ = hub.accept()
            with download_connection:
                response = get_health(connection)
                assert response.status_code == 503
                assert "downloading the model" in response.text

                process.send_signal(signum)
                assert process.stderr.read() == ""
                assert process.wait() == INTERRUPTED_EXIT_STATUS


@pytest.mark.slow
def test_server_responds_while_the_engine_core_loads_and_a_signal_ends_both(chat_model):
    with launch_server(chat_model) as (process, connection):
        [engine_core] = wait_until(psutil.Process(process.pid).children)
        engine_core.suspend()
        assert get_health(connection).status_code == 503

        process.send_signal(signal.SIGINT)
        assert process.wait() == INTERRUPTED_EXIT_STATUS
        assert has_exited(engine_core)
        assert process.stderr.read() == ""
