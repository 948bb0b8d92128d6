"""Turns away a request that has no valid key or, on a local server, names another host."""

import ipaddress
import socket
from collections.abc import Iterator

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from beamsplit.admission.teams.directory import Directory
from beamsplit.admission.teams.file import digest_of
from beamsplit.admission.usage import ANYONE, Caller
from beamsplit.api.http.errors import make_error_response
from beamsplit.errors import Forbidden, Unauthorized, quote

OPEN_PATHS = frozenset(
    {"/", "/v1", "/v1/", "/health", "/playground", "/console", "/docs", "/redoc", "/openapi.json"}
)
ASSETS_PATH = "/docs/assets"
"""The scripts and styles of `/docs` and `/redoc`, which need no key either."""
SEND_A_KEY = "Send a valid API key, as 'Authorization: Bearer KEY' or 'x-api-key: KEY'."


async def identify_caller(scope: Scope, directory: Directory) -> Caller:
    """Says whose key the request has. With none that is valid, its owner is `ANYONE`."""
    headers = Headers(scope=scope)
    # Serve sets the first header when the client has not. The second is Serve's own too.
    request_id, session = headers.get("x-request-id", ""), headers.get("x-session-id", "")
    if not _is_open(scope):
        await directory.refresh()
        for key in _list_offered_keys(headers):
            # Keys are looked up by digest, so the time taken shows nothing of a key.
            digest = digest_of(key.strip().encode("latin-1"))
            if (team := directory.team_of(digest)) is not None:
                own = f"key:{digest.hex()}"
                return Caller(request_id, team, f"team:{team}\n{own}" if team else own, session)
    return Caller(request_id, session=session)


class KeyMiddleware:
    def __init__(self, app: ASGIApp, refusal: str = SEND_A_KEY) -> None:
        self._app, self._refusal = app, refusal

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if (
            scope["type"] == "http"
            and scope["context"].caller.owner == ANYONE
            and not _is_open(scope)
        ):
            app = make_error_response(Unauthorized(self._refusal, code="invalid_api_key"), scope)
            app.headers["WWW-Authenticate"] = "Bearer"
        await app(scope, receive, send)


def _is_open(scope: Scope) -> bool:
    path = scope["path"].removeprefix(scope.get("root_path", "")) or "/"
    return path in OPEN_PATHS or path.startswith(ASSETS_PATH + "/")


def _list_offered_keys(headers: Headers) -> Iterator[str]:
    """Yields every key in the headers.

    Anthropic's clients use `x-api-key`, and may fill both headers from different settings."""
    scheme, _, key = headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        yield key
    yield from headers.getlist("x-api-key")[:1]


class LocalHostMiddleware:
    """Refuses a `Host` that is not this machine's.

    A web page could otherwise point its own name at 127.0.0.1, and use a server that has no key."""

    def __init__(self, app: ASGIApp, host: str) -> None:
        self._app = app
        self._names = {"127.0.0.1", "localhost", host.lower(), socket.gethostname().lower()}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        # A browser always sends the header.
        host = Headers(scope=scope).get("host") if scope["type"] == "http" else None
        if host is not None and not self._is_local(host):
            message = (
                f"The Host header is {quote(host)}, but a server with no API key answers only to "
                "localhost. Give it a key or, behind a gateway that checks keys itself, set "
                "ingress.allow_anonymous: true."
            )
            app = make_error_response(Forbidden(message, code="host_not_allowed"), scope)
        await app(scope, receive, send)

    def _is_local(self, host: str) -> bool:
        name, colon, port = host.rpartition(":")
        name = (name if colon and port.isdigit() else host).lower().removesuffix(".")
        if name in self._names or name.endswith(".localhost"):
            return True
        try:
            return ipaddress.ip_address(name.strip("[]")).is_loopback
        except ValueError:
            return False
