"""What a route is given for each request, and the middleware that sets it up and counts it."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Request
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from beamsplit.errors import ApiError
from beamsplit.metrics import Metrics
from beamsplit.pipeline.gateway import Gateway
from beamsplit.pipeline.request import Exchange
from beamsplit.telemetry.request_log import logged
from beamsplit.telemetry.spans import traced

HUNG_UP = 499

Observer = Callable[[Exchange], AbstractContextManager[object]]
"""Entered when a request arrives, and left when its outcome is known. It must not block."""


@dataclass(frozen=True)
class ApiProtocol:
    routers: Sequence[APIRouter]
    prefix: str
    """Errors on the paths that start with this are put in `envelope`."""
    envelope: Callable[[ApiError], dict[str, Any]]


async def _from_scope(request: Request) -> Any:
    return request.scope["exchange"]


async def _from_app(request: Request) -> Any:
    return request.app.state.gateway


CurrentExchange = Annotated[Exchange, Depends(_from_scope)]
CurrentGateway = Annotated[Gateway, Depends(_from_app)]


class ExchangeMiddleware:
    def __init__(
        self,
        app: ASGIApp,
        metrics: Metrics,
        protocols: Sequence[ApiProtocol] = (),
        observers: Sequence[Observer] = (),
    ) -> None:
        self._app = app
        self._metrics = metrics
        self._observers = (traced, logged, *observers)
        self._protocols = sorted(protocols, key=lambda protocol: len(protocol.prefix))

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        headers = Headers(scope=scope)
        # Serve sets this header when the client has not, and repeats it on the reply.
        exchange = scope["exchange"] = Exchange(headers.get("x-request-id", ""))
        # This is Serve's own header for tying requests together.
        exchange.session = headers.get("x-session-id", "")
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        exchange.route = f"{scope['method']} {path}"
        for observer in self._observers:
            exchange.held.enter_context(observer(exchange))
        for protocol in self._protocols:
            if path.startswith(protocol.prefix):
                scope["envelope"] = protocol.envelope
        status, finished = HUNG_UP, False

        async def watched(message: Message) -> None:
            nonlocal status, finished
            if message["type"] == "http.response.start":
                status = message["status"]
            else:
                finished = not message.get("more_body")
            await send(message)

        try:
            return await self._app(scope, receive, watched)
        finally:
            exchange.status = exchange.status or (status if finished else HUNG_UP)
            exchange.held.close()
            if scope["method"] == "POST":
                tags = {"model": exchange.model, "status": str(exchange.status)}
                self._metrics.requests.inc(1, tags)
