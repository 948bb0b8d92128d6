"""Server-sent events, and JSON replies, both written with orjson."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import aclosing, suppress
from typing import Any

from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from beamsplit.api.http.errors import fault_for, make_envelope
from beamsplit.api.http.pieces import encode_json, join_pieces, list_pieces, pace
from beamsplit.errors import ApiError
from beamsplit.runtime.cutoff import raise_if_cut

Json = dict[str, Any]

DONE = b"data: [DONE]\n\n"
HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


def encode_event(data: Json) -> bytes:
    return b"".join([b"data: ", *list_pieces(encode_json(data)), b"\n\n"])


def encode_named_event(data: Json) -> bytes:
    return f"event: {data['type']}\n".encode() + encode_event(data)


def encode_error_event(error: ApiError) -> bytes:
    return encode_event(make_envelope(error)) + DONE


def encode_comment() -> bytes:
    """Encodes a keep-alive that every reader of server-sent events skips."""
    return b": keep-alive\n\n"


class JsonReply(Response):
    """A whole reply. One that holds lazy lists is made only as fast as its client reads it."""

    media_type = "application/json"

    def render(self, content: Any) -> Any:
        self._encoded = encode_json(content)
        return self._encoded if isinstance(self._encoded, bytes) else None

    async def read(self) -> bytes:
        """Returns the body, for a caller that has no connection."""
        return await join_pieces(self._encoded)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self.body is not None:
            return await super().__call__(scope, receive, send)
        await send({"type": "http.response.start", "status": 200, "headers": self.raw_headers})
        pause_s = scope["context"].gateway.settings.ingress.body_timeout_s
        # A reply that is left unfinished has its connection closed.
        with suppress(TimeoutError):
            async for piece in pace(self._encoded):
                async with asyncio.timeout(pause_s):
                    await send({"type": "http.response.body", "body": piece, "more_body": True})
            await send({"type": "http.response.body", "body": b""})
        return None


class EventStream(Response):
    """Headers wait for the first event or keep-alive, so that a failure until then has a status.

    `keep_alive` is called whenever the stream has been silent for `ingress.keep_alive_s`, which may
    be before `events` has yielded anything. Serve cancels the request when its client hangs up,
    which closes `events`."""

    def __init__(
        self,
        events: AsyncGenerator[bytes],
        on_error: Callable[[ApiError], bytes] = encode_error_event,
        keep_alive: Callable[[], bytes] = encode_comment,
    ) -> None:
        super().__init__()
        self._events = events
        self._on_error = on_error
        self._keep_alive = keep_alive
        self._has_headers = False
        self._has_written = False
        """Whether an event was written since the timer last fired."""
        self._is_writing = False
        self._keeping_alive: asyncio.Task[None] | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        context = scope["context"]
        self._watch(send, context.gateway.settings.ingress.keep_alive_s)
        ending = b""
        try:
            with raise_if_cut():
                await self._open()
                async with aclosing(self._events):
                    async for body in self._events:
                        if body.endswith(DONE):
                            ending = body
                        elif body:
                            self._is_writing = True
                            if self._keeping_alive or not self._has_headers:
                                await self._clear_the_way(send)
                            await send(
                                {"type": "http.response.body", "body": body, "more_body": True}
                            )
                            self._is_writing, self._has_written = False, True
        except Exception as error:
            if not (self._has_headers or self._keeping_alive):
                raise
            fault = fault_for(error, scope)
            fault.code = fault.any_code
            context.lifetime.usage.end(fault.status, fault)
            ending = self._on_error(fault)
        except asyncio.CancelledError:
            if self._keeping_alive:
                self._keeping_alive.cancel()
            raise
        finally:
            self._timer.cancel()
        await self._clear_the_way(send)
        await send({"type": "http.response.body", "body": ending})

    async def _open(self) -> None:
        """Does what must be done before the events are read."""

    def _watch(self, send: Send, period_s: float) -> None:
        """Sets the timer that sends a keep-alive if the stream is silent.

        One timer serves the whole stream, since a timeout for each chunk would cost too much."""
        self._timer = asyncio.get_running_loop().call_later(period_s, self._check, send, period_s)

    def _check(self, send: Send, period_s: float) -> None:
        is_blocked = self._is_writing or (self._keeping_alive and not self._keeping_alive.done())
        if not (self._has_written or is_blocked):
            self._keeping_alive = asyncio.create_task(self._write(send, self._keep_alive()))
        self._has_written = False
        self._watch(send, period_s)

    async def _clear_the_way(self, send: Send) -> None:
        """Events may be numbered, so none may overtake a keep-alive."""
        if self._keeping_alive:
            await self._keeping_alive
            self._keeping_alive = None
        await self._send_headers(send)

    async def _write(self, send: Send, body: bytes) -> None:
        await self._send_headers(send)
        await send({"type": "http.response.body", "body": body, "more_body": True})

    async def _send_headers(self, send: Send) -> None:
        if not self._has_headers:
            self._has_headers = True
            await send({"type": "http.response.start", "status": 200, "headers": list(HEADERS)})


class LateStream(EventStream):
    """Stands in for a stream that takes a while to make. Until then its keep-alives are comments,
    because a protocol's own would have to name the model."""

    def __init__(
        self, make: Callable[[], Awaitable[EventStream]], on_error: Callable[[ApiError], bytes]
    ) -> None:
        super().__init__(stream_once(b""), on_error)
        self._make = make

    async def _open(self) -> None:
        made = await self._make()
        self._events = made._events
        self._on_error, self._keep_alive = made._on_error, made._keep_alive


async def stream_once(events: bytes) -> AsyncGenerator[bytes]:
    yield events
