"""Decides who may use the server, from a request's `Host`, `Origin` and API key.

These checks need no model, so they apply from the moment that the port listens.
"""

import secrets
import socket
from collections.abc import Callable

from starlette.datastructures import Headers
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from rorqual.server.http.errors import ErrorResponse
from rorqual.server.http.origins import DEFAULT_PORTS, Authority, is_loopback, parse_authority, parse_ip_address
from rorqual.server.options import ServerOptions

MONITORING_PATHS = {"/health", "/metrics"}  # Probes and scrapers call these, so they need no key and are not counted.
API_KEY_IDX_SCOPE_KEY = (
    "rorqual.key_index"  # In the ASGI scope: which of the keys the request has shown, or 0 if none is needed.
)

_FOREIGN_HOST_MESSAGE = (
    "a server on loopback with no API key answers only to localhost, loopback addresses, and the names in --host and "
    "--allowed-origins: to use another name in the Host header, start it with --api-key"
)
_FOREIGN_ORIGIN_MESSAGE = "this request's Origin may not call the server: add it to --allowed-origins"
_WRONG_KEY_MESSAGE = "the API key is missing or wrong: send it as `Authorization: Bearer KEY` or `x-api-key: KEY`"


class AccessMiddleware:
    """ASGI middleware. `address` is the one that the server listens on, and `on_refusal` gets a refusal's status.

    The order is `Host`, `Origin`, CORS and then the key. A foreign preflight thus gets a 403, an allowed one needs no
    key, and an allowed page can read its 401.
    """

    def __init__(self, app: ASGIApp, options: ServerOptions, address: str, on_refusal: Callable[[int], None]) -> None:
        self._app = app
        self._on_rejection = on_refusal
        self._api_keys = [key.encode(errors="surrogateescape") for key in options.api_key]
        self._allowed_origins = set(options.allowed_origins)
        self._allows_any_origin = "*" in self._allowed_origins

        # A page can point its own name at this machine (DNS rebinding), which makes its requests same-origin. It still
        # lacks the key, so names matter only where there is none.
        self._checks_host = is_loopback(address) and not self._api_keys and not self._allows_any_origin
        authorities = (parse_authority(origin.partition("://")[2]) for origin in self._allowed_origins)
        names = ["localhost", options.host.lower(), *(authority.host for authority in authorities if authority)]
        if not is_loopback(address):
            names.append(socket.gethostname().lower())
        self._own_hostnames = {name.removesuffix(".") for name in names}

        self._app_after_origin_check: ASGIApp = self._check_api_key
        if self._allowed_origins:
            self._app_after_origin_check = CORSMiddleware(
                self._check_api_key, list(self._allowed_origins), allow_methods=["*"], allow_headers=["*"]
            )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        headers = Headers(scope=scope)
        # HTTP/1.0 health checks send no Host at all. A browser always sends one.
        if self._checks_host and not all(map(self._is_local_host, headers.getlist("host"))):
            await self._reject(ErrorResponse(403, _FOREIGN_HOST_MESSAGE), scope, receive, send)
        elif not all(self._is_allowed_origin(origin, headers, scope) for origin in headers.getlist("origin")):
            await self._reject(ErrorResponse(403, _FOREIGN_ORIGIN_MESSAGE), scope, receive, send)
        else:
            await self._app_after_origin_check(scope, receive, send)

    def _is_local_host(self, header: str) -> bool:
        """Any port is accepted, because a tunnel such as `ssh -L` changes it."""
        authority = parse_authority(header)
        if authority is None:
            return False
        host = authority.host.removesuffix(".")
        return host in self._own_hostnames or is_loopback(host)

    def _is_allowed_origin(self, origin: str, headers: Headers, scope: Scope) -> bool:
        if self._allows_any_origin or origin in self._allowed_origins:
            return True
        scheme, _, rest = origin.lower().partition("://")
        page = parse_authority(rest)
        target = parse_authority(headers.get("host", ""))
        if scheme not in DEFAULT_PORTS or page is None or target is None:
            return False
        return self._is_own_origin(scheme, page, target, scope)

    def _is_own_origin(self, scheme: str, page: Authority, target: Authority, scope: Scope) -> bool:
        """Whether a page from `scheme://page` is calling the server that it came from, by the name `target`."""
        local_address, local_port = scope["server"]
        port = target.port or DEFAULT_PORTS[scheme]
        if port != (page.port or DEFAULT_PORTS[scheme]):
            return False
        both_loopback = {page.host, target.host} == {"localhost", local_address} and is_loopback(local_address)
        if page.host != target.host and not both_loopback:
            return False
        if scheme == "https":
            # A proxy that ends TLS need not say so, but then the page does not call the port that listens here.
            # Rebinding cannot produce this origin, since the certificate would not match the page's name.
            return bool(scope["scheme"] == "https" or port != local_port)
        if scope["scheme"] == "https":
            return False
        host = page.host.removesuffix(".")
        return bool(self._api_keys) or host in self._own_hostnames or parse_ip_address(host) is not None

    async def _check_api_key(self, scope: Scope, receive: Receive, send: Send) -> None:
        key_index = (
            self._find_api_key(Headers(scope=scope)) if self._api_keys and scope["path"] not in MONITORING_PATHS else 0
        )
        if key_index is None:
            refusal = ErrorResponse(401, _WRONG_KEY_MESSAGE, headers={"WWW-Authenticate": "Bearer"})
            await self._reject(refusal, scope, receive, send)
        else:
            scope[API_KEY_IDX_SCOPE_KEY] = key_index
            await self._app(scope, receive, send)

    def _find_api_key(self, headers: Headers) -> int | None:
        """Returns the index of the server's key that the request shows."""
        scheme, _, bearer = headers.get("authorization", "").partition(" ")
        shown = [bearer.strip() if scheme.lower() == "bearer" else "", headers.get("x-api-key", "")]
        for index, key in enumerate(self._api_keys):
            if any(secrets.compare_digest(given.encode("latin-1"), key) for given in shown):
                return index
        return None

    async def _reject(self, refusal: ErrorResponse, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["path"] not in MONITORING_PATHS:
            self._on_rejection(refusal.status_code)
        await refusal(scope, receive, send)
