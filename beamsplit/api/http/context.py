"""What a handler is given for each request, and the middleware that opens its lifetime."""

import math
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, TypeVar

from fastapi import APIRouter, Depends, Request
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from beamsplit.admission.messages import RateLimitStatus
from beamsplit.admission.usage import HUNG_UP, Caller
from beamsplit.api.http.keys import identify_caller
from beamsplit.errors import ApiError, to_api_error
from beamsplit.jobs.worker import JobKind, Jobs
from beamsplit.pipeline.gateway import Gateway
from beamsplit.pipeline.lifetime import Lifetime
from beamsplit.runtime.offload import offload

RATE_HEADERS = [
    f"x-ratelimit-{figure}-{unit}"
    for unit in ("requests", "tokens")
    for figure in ("limit", "remaining", "reset")
]

T = TypeVar("T")


@dataclass(frozen=True)
class ApiProtocol:
    routers: Sequence[APIRouter]
    prefix: str
    """Errors on the paths that start with this are put in `envelope`."""
    envelope: Callable[[ApiError], dict[str, Any]]
    uncounted: Collection[str] = ()
    """The paths that take a POST but run no model, and so are not counted as requests."""
    jobs: Sequence[JobKind[Any]] = ()
    """The kinds of job that its handlers start, and that any ingress may have to take over."""


@dataclass(slots=True)
class RequestContext:
    """A request's lifetime, with what only HTTP knows of it."""

    gateway: Gateway
    lifetime: Lifetime
    jobs: Jobs
    body: bytes = b""
    parse_cost_s: float = 0
    """About how long Python takes to go through the body's values."""
    param_names: dict[str, str] = field(default_factory=dict)
    """The pipeline names fields as chat does. This maps those names to the protocol's own."""

    @property
    def caller(self) -> Caller:
        return self.lifetime.caller

    async def translate(self, work: Callable[[], T]) -> T:
        """Runs work that grows with the body, off the event loop if the body is large."""
        return await offload(self.parse_cost_s, work)

    def explain(self, error: Exception) -> ApiError:
        """Gives the error as this caller may be told it, with the protocol's name for its field."""
        names = self.gateway.resolver.names_for(self.caller)
        fault = to_api_error(error, self.caller.request_id)
        fault = names.screen_error(fault, self.lifetime.usage.model)
        fault.param = fault.param and self.name_param(fault.param)
        return fault

    def name_param(self, param: str) -> str:
        return ".".join(self.param_names.get(step, step) for step in param.split("."))


async def _from_scope(request: Request) -> Any:
    return request.scope["context"]


Context = Annotated[RequestContext, Depends(_from_scope)]


class ContextMiddleware:
    def __init__(self, app: ASGIApp, jobs: Jobs, protocols: Sequence[ApiProtocol]) -> None:
        self._app, self._gateway, self._jobs = app, jobs.gateway, jobs
        self._protocols = sorted(protocols, key=lambda protocol: len(protocol.prefix))
        self._uncounted = {path for protocol in protocols for path in protocol.uncounted}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        method, path = scope["method"], scope["path"].removeprefix(scope.get("root_path", ""))
        for protocol in self._protocols:
            if path.startswith(protocol.prefix):
                scope["envelope"] = protocol.envelope
        caller = await identify_caller(scope, self._gateway.teams)
        is_counted = method == "POST" and path not in self._uncounted and path[-7:] != "/cancel"
        with self._gateway.open(caller, f"{method} {path}", is_counted) as lifetime:
            scope["context"] = RequestContext(self._gateway, lifetime, self._jobs)
            usage, status = lifetime.usage, HUNG_UP

            async def watch(message: Message) -> None:
                nonlocal status
                if message["type"] == "http.response.start":
                    status = message["status"]
                    if usage.rate_limits:
                        added = _write_rate_headers(usage.rate_limits)
                        message["headers"] = [*message["headers"], *added]
                elif not message.get("more_body"):
                    usage.end(status)
                await send(message)

            await self._app(scope, receive, watch)
            return usage.end(HUNG_UP)


def _write_rate_headers(status: RateLimitStatus) -> Iterator[tuple[bytes, bytes]]:
    """Writes OpenAI's rate limit headers.

    OpenAI counts the requests of a minute. Here the count is of requests open at once."""
    headers: dict[str, object] = {}
    if limit := status.terms.max_concurrent:
        reset = "0s" if status.requests_left else "1s"
        headers |= zip(RATE_HEADERS[:3], (limit, status.requests_left, reset), strict=True)
    if limit := status.terms.tokens_per_minute:
        minutes, seconds = divmod(math.ceil(status.reset_s), 60)
        reset = f"{minutes}m{seconds}s" if minutes else f"{seconds}s"
        headers |= zip(RATE_HEADERS[3:], (limit, status.tokens_left, reset), strict=True)
    return ((name.encode(), str(value).encode()) for name, value in headers.items())
