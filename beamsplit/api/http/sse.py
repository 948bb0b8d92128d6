"""Server-sent events, and JSON replies, both written with orjson."""

from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from typing import Any

import orjson
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from beamsplit.api.http.errors import envelope
from beamsplit.errors import ApiError, reportable

DONE = b"data: [DONE]\n\n"
HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


def event(data: dict[str, Any]) -> bytes:
    return b"data: " + orjson.dumps(data) + b"\n\n"


def error_event(error: ApiError) -> bytes:
    return event(envelope(error)) + DONE


class JsonReply(Response):
    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        return orjson.dumps(content)


class EventStream(Response):
    """Headers wait for the first event, so that a failure until then gets its own status.

    Serve cancels the request when its client hangs up, which closes `events`."""

    def __init__(
        self, events: AsyncGenerator[bytes], on_error: Callable[[ApiError], bytes] = error_event
    ) -> None:
        super().__init__()
        self._events = events
        self._on_error = on_error

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        exchange = scope["exchange"]
        exchange.streamed = True
        ending = b""
        async with aclosing(self._events):
            first = await anext(self._events)
            await send({"type": "http.response.start", "status": 200, "headers": list(HEADERS)})
            await send({"type": "http.response.body", "body": first, "more_body": True})
            try:
                async for body in self._events:
                    if body.endswith(DONE):
                        ending = body
                    elif body:
                        await send({"type": "http.response.body", "body": body, "more_body": True})
            except Exception as error:
                fault = reportable(error, exchange.request_id)
                exchange.status, ending = fault.status, self._on_error(fault)
        await send({"type": "http.response.body", "body": ending})
