"""API keys."""

import asyncio
import hmac
import logging
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from beamsplit.api.http.errors import error_response
from beamsplit.errors import ConfigError, Unauthorized
from beamsplit.pipeline.names import Names
from beamsplit.refresh import Refresher
from beamsplit.settings import IngressSettings, Settings, suggestion
from beamsplit.teams.directory import Directory
from beamsplit.teams.file import digest_of, read_teams

logger = logging.getLogger(__name__)

DEFAULT_VARIABLE = "BEAMSPLIT_API_KEYS"
OPEN_PATHS = frozenset(
    {"/", "/v1", "/v1/", "/health", "/playground", "/console", "/docs", "/redoc", "/openapi.json"}
)
ASSETS_PATH = "/docs/assets"
"""The scripts and styles of `/docs` and `/redoc`, which need no key either."""
REREAD_AFTER_S = 1.0
KEY = re.compile(r"[^\s,]+")
COMMENT = re.compile(r"(?<!\S)#.*")


def read_keys(settings: IngressSettings) -> list[str]:
    """No keys only if no secret is configured: one that is missing or empty is an error."""
    secrets = _variable_keys(settings)
    if path := settings.api_keys_file:
        secrets[f"the file {path}"] = read_key_file(path)
    for place, keys in secrets.items():
        if not keys:
            raise ConfigError(f"{place} holds no API key; put one there, or stop configuring it")
    return [key for keys in secrets.values() for key in keys]


def is_open(settings: IngressSettings) -> bool:
    """Whether anyone may use the server, with no key."""
    return not (read_keys(settings) or settings.teams_file)


def team_mistakes(settings: Settings) -> Iterator[str]:
    """A running server bears with all but the first: see docs/teams.md."""
    if not (path := settings.ingress.teams_file):
        return
    try:
        roster = read_teams(path)
    except ConfigError as error:
        yield str(error)
        return
    names = Names(settings)
    for team in roster.teams.values():
        for model in team.models or ():
            if model not in names:
                hint = suggestion(model, [*names.models, *names.adapters, *names.routes])
                yield f"{path}: team {team.name!r} lists {model!r}, which is not served; {hint}"
    with suppress(ConfigError):
        for key in read_keys(settings.ingress):
            if holder := roster.members.get(digest_of(key.encode())):
                yield (
                    f"{path}: a key of team {holder!r} is an operator's key too, and counts as "
                    "the team's; remove one"
                )


def read_key_file(path: Path) -> list[str]:
    try:
        return KEY.findall(COMMENT.sub("", path.expanduser().read_text("utf-8-sig")))
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", "it is not UTF-8")
        raise ConfigError(f"ingress.api_keys_file: cannot read {path}: {reason}") from None


def _variable_keys(settings: IngressSettings) -> dict[str, list[str]]:
    variable = settings.api_keys_env or DEFAULT_VARIABLE
    if settings.api_keys_env or variable in os.environ:
        return {f"the variable {variable}": KEY.findall(os.environ.get(variable, ""))}
    return {}


class KeyMiddleware:
    """Given `settings`, it follows their key file as that changes."""

    def __init__(
        self,
        app: ASGIApp,
        keys: list[str],
        settings: IngressSettings | None = None,
        teams: Directory | None = None,
    ) -> None:
        self._app = app
        self._teams = teams
        self._digests = [digest_of(key.encode()) for key in keys]
        file = settings.api_keys_file if settings else None
        self._file = Refresher(partial(self._reread, file)) if file else None
        secrets = _variable_keys(settings) if settings else {}
        self._fixed_keys = [key for keys in secrets.values() for key in keys]
        self._problem = ""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = self._app
        if scope["type"] == "http" and not await self._admits(scope):
            message = "Send a valid API key, as 'Authorization: Bearer KEY' or 'x-api-key: KEY'."
            app = error_response(Unauthorized(message, code="invalid_api_key"), scope)
            app.headers["WWW-Authenticate"] = "Bearer"
        await app(scope, receive, send)

    async def _admits(self, scope: Scope) -> bool:
        path = scope["path"].removeprefix(scope.get("root_path", "")) or "/"
        if path in OPEN_PATHS or path.startswith(ASSETS_PATH + "/"):
            return True
        if self._file:
            await self._file.refresh(REREAD_AFTER_S, wait_s=REREAD_AFTER_S)
        if self._teams:
            await self._teams.refresh()
        for key in _offered_keys(Headers(scope=scope)):
            # Digests have one length, and every key is tried, so timing shows nothing.
            offered = digest_of(key.strip().encode("latin-1"))
            is_operator = sum(hmac.compare_digest(offered, digest) for digest in self._digests)
            # A key that is listed as both gets the lesser rights.
            team = self._teams.team_of(offered) if self._teams else None
            if team or is_operator:
                if exchange := scope.get("exchange"):
                    own = f"key:{offered.hex()}"
                    exchange.team = team or ""
                    exchange.owner = f"team:{team}\n{own}" if team else own
                return True
        return False

    async def _reread(self, file: Path) -> None:
        try:
            keys = await asyncio.to_thread(read_key_file, file)
        except ConfigError as error:
            problem = f"{error}. The keys that were last read still apply."
        else:
            self._digests = [digest_of(key.encode()) for key in (*self._fixed_keys, *keys)]
            problem = "" if keys else f"{file} holds no API key, so it admits no one."
        if problem and problem != self._problem:
            logger.warning(problem)
        self._problem = problem


def _offered_keys(headers: Headers) -> Iterator[str]:
    """Anthropic's clients use `x-api-key`, and may fill both headers from different settings."""
    scheme, _, key = headers.get("authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        yield key
    yield from headers.getlist("x-api-key")[:1]
