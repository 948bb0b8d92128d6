"""API keys."""

import hashlib
import hmac
import os
import re

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from beamsplit.api.faults import error_response
from beamsplit.errors import ConfigError, Unauthorized
from beamsplit.settings import IngressSettings

DEFAULT_VARIABLE = "BEAMSPLIT_API_KEYS"
OPEN_PATHS = frozenset({"/", "/health", "/playground", "/docs", "/redoc", "/openapi.json"})


def read_keys(settings: IngressSettings) -> list[str]:
    """No keys only if no secret is configured: one that is missing or empty is an error."""
    secrets = {}
    variable = settings.api_keys_env or DEFAULT_VARIABLE
    if settings.api_keys_env or variable in os.environ:
        secrets[f"the variable {variable}"] = os.environ.get(variable, "")
    if path := settings.api_keys_file:
        try:
            secrets[f"the file {path}"] = path.expanduser().read_text("utf-8-sig")
        except (OSError, UnicodeError) as error:
            reason = getattr(error, "strerror", "it is not UTF-8")
            raise ConfigError(f"ingress.api_keys_file: cannot read {path}: {reason}") from None
    keys = []
    for place, secret in secrets.items():
        if not (found := re.findall(r"[^\s,]+", secret)):
            raise ConfigError(f"{place} holds no API key; put one there, or stop configuring it")
        keys += found
    return keys


class KeyMiddleware:
    def __init__(self, app: ASGIApp, keys: list[str]) -> None:
        self._app = app
        self._digests = [_digest(key.encode()) for key in keys]

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http" and not self._admits(scope):
            message = "Send a valid API key, as 'Authorization: Bearer KEY'."
            app = error_response(Unauthorized(message, code="invalid_api_key"))
            app.headers["WWW-Authenticate"] = "Bearer"
        await app(scope, receive, send)

    def _admits(self, scope: Scope) -> bool:
        if (scope["path"].removeprefix(scope.get("root_path", "")) or "/") in OPEN_PATHS:
            return True
        scheme, _, key = Headers(scope=scope).get("authorization", "").partition(" ")
        # Digests have one length, and every key is tried, so timing shows nothing.
        offered = _digest(key.strip().encode("latin-1"))
        matches = sum(hmac.compare_digest(offered, digest) for digest in self._digests)
        return matches > 0 and scheme.lower() == "bearer"


def _digest(key: bytes) -> bytes:
    return hashlib.sha256(key).digest()
