"""Counts each team's usage, and tells it how it stands in OpenAI's rate-limit headers."""

import math
from collections.abc import Awaitable, Iterator

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from beamsplit.metrics import Metrics
from beamsplit.pipeline.request import Exchange
from beamsplit.pipeline.usage import count_for_team
from beamsplit.teams.claims import Standing

RATE_HEADERS = [
    f"x-ratelimit-{figure}-{unit}"
    for unit in ("requests", "tokens")
    for figure in ("limit", "remaining", "reset")
]


class TeamMiddleware:
    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self._app = app
        self._metrics = metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") != "POST":
            return await self._app(scope, receive, send)
        exchange: Exchange = scope["exchange"]
        exchange.held.callback(count_for_team, exchange, self._metrics)

        def with_headers(message: Message) -> Awaitable[None]:
            if message["type"] == "http.response.start" and exchange.standing:
                added = [(k.encode(), str(v).encode()) for k, v in _headers(exchange.standing)]
                message["headers"] = [*message["headers"], *added]
            return send(message)

        return await self._app(scope, receive, with_headers)


def _headers(standing: Standing) -> Iterator[tuple[str, object]]:
    """OpenAI's requests are those of a minute. Here they are those that are open at once."""
    if limit := standing.terms.max_concurrent:
        reset = "0s" if standing.requests_left else "1s"
        yield from zip(RATE_HEADERS[:3], (limit, standing.requests_left, reset), strict=True)
    if limit := standing.terms.tokens_per_minute:
        minutes, seconds = divmod(math.ceil(standing.reset_s), 60)
        reset = f"{minutes}m{seconds}s" if minutes else f"{seconds}s"
        yield from zip(RATE_HEADERS[3:], (limit, standing.tokens_left, reset), strict=True)
