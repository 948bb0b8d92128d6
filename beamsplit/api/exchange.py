"""What is known about one HTTP request while it is served, and the middleware that counts it."""

import time
from dataclasses import dataclass, field
from typing import Annotated

from fastapi import Depends, Request
from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from beamsplit.metrics import Metrics

HUNG_UP = 499


@dataclass
class Exchange:
    request_id: str
    arrived: float = field(default_factory=time.monotonic)
    model: str = ""
    streamed: bool = False
    status: int | None = None
    """Set where the HTTP status is not the outcome, as when a stream fails midway."""
    spellings: dict[str, str] = field(default_factory=dict)
    """Shared code names a field as chat does. These are the route's own names, for its errors."""

    def spelt(self, param: str) -> str:
        return ".".join(self.spellings.get(step, step) for step in param.split("."))


async def _current(request: Request) -> Exchange:
    exchange: Exchange = request.scope["exchange"]
    return exchange


CurrentExchange = Annotated[Exchange, Depends(_current)]


class ExchangeMiddleware:
    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app = app
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self._app(scope, receive, send)
        # Serve sets this header when the client has not, and repeats it on the reply.
        exchange = scope["exchange"] = Exchange(Headers(scope=scope).get("x-request-id", ""))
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
            if scope["method"] == "POST":
                outcome = exchange.status or (status if finished else HUNG_UP)
                self._metrics.requests.inc(1, {"model": exchange.model, "status": str(outcome)})
