"""What the routes that generate share, so that each can serve a route between models."""

from collections.abc import Awaitable, Callable
from typing import cast

from starlette.datastructures import Headers
from starlette.responses import Response
from starlette.types import ASGIApp, Receive, Scope, Send

from beamsplit.api.http.sse import EventStream, LateStream, error_event
from beamsplit.errors import ApiError
from beamsplit.pipeline.gateway import Gateway
from beamsplit.pipeline.request import Exchange, Request

# Serve's own name for the header that ties requests together.
SESSION_HEADER = "x-session-id"


async def answered(
    request: Request,
    gateway: Gateway,
    exchange: Exchange,
    write: Callable[[], Awaitable[Response]],
    on_error: Callable[[ApiError], bytes] = error_event,
) -> Response:
    """`write` asks the gateway and makes the response.

    For a route that lasts until a model has begun, so its stream must be kept alive meanwhile."""
    if request.stream and gateway.is_route(request.model, exchange):
        return LateStream(cast(Callable[[], Awaitable[EventStream]], write), on_error)
    return await write()


class SessionMiddleware:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            scope["exchange"].session = Headers(scope=scope).get(SESSION_HEADER, "")
        await self._app(scope, receive, send)
