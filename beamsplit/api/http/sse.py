"""Server-sent events, and JSON replies, both written with orjson."""

import asyncio
from collections import deque
from collections.abc import Awaitable, Callable, Iterator
from contextlib import suppress
from typing import Any

import orjson
from starlette.responses import Response
from starlette.types import Receive, Scope, Send

from beamsplit.api.http.errors import make_envelope
from beamsplit.api.http.pieces import (
    Encoded,
    concatenate,
    encode_json,
    join_pieces,
    list_pieces,
    pace,
)
from beamsplit.errors import ApiError, Unavailable
from beamsplit.runtime.cutoff import raise_if_cut
from beamsplit.runtime.streams import start_now

Json = dict[str, Any]
Write = Callable[[bytes | Iterator[bytes]], None]
"""Sends whole events to a client, and never waits. A huge one is given as its pieces, which are
made only as the client reads, with other work between them."""
Events = Callable[[Write], Awaitable[None]]
"""Writes a stream's events as they come, and returns after the last."""

# A client that is this far behind counts as no longer reading. It is about 35,000 plain chunks.
MOST_UNSENT_BYTES = 8 * 2**20
PLACEHOLDER = "\0"
DONE = b"data: [DONE]\n\n"
HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


def encode_event(data: Json) -> bytes:
    return b"".join([b"data: ", *list_pieces(encode_json(data)), b"\n\n"])


def encode_large_event(data: Json, is_named: bool = False) -> Encoded:
    """Encodes an event in pieces if it holds lazy lists.

    Those do not count towards `MOST_UNSENT_BYTES`, so what they refer to must be bounded."""
    name = f"event: {data['type']}\n".encode() if is_named else b""
    return concatenate([name + b"data: ", encode_json(data), b"\n\n"])


def encode_named_event(data: Json) -> bytes:
    return f"event: {data['type']}\n".encode() + encode_event(data)


def make_template(event: bytes) -> list[bytes]:
    """Splits an event whose text is `PLACEHOLDER`, for `orjson.dumps(text).join(template)`."""
    return event.rsplit(orjson.dumps(PLACEHOLDER), 1)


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
    be before `events` has written anything. Serve cancels the request when its client hangs up,
    which cancels `events`."""

    def __init__(
        self,
        events: Events,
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
        self._sending: asyncio.Task[None] | None = None
        """Set while the client's connection is full. Events wait in `_unsent` meanwhile."""
        self._unsent: deque[bytes | Iterator[bytes]] = deque()
        self._unsent_bytes = 0
        self._ending = b""
        self._write_chunk: Callable[[bytes], bool] | None = None
        """The server's own way to write to the socket at once, if it offers one."""

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        context, self._send = scope["context"], send
        self._open_chunk_writer = scope.get("open_chunk_writer")
        settings = context.gateway.settings
        self._watch(settings.ingress.keep_alive_s)
        try:
            try:
                with raise_if_cut():
                    await self._events(self._write)
            except Exception as error:
                if not self._has_headers:
                    raise
                fault = context.explain(error)
                fault.code = fault.any_code
                context.lifetime.usage.end(fault.status, fault)
                self._ending = self._on_error(fault)
            finally:
                self._timer.cancel()
            if self._sending:
                with suppress(TimeoutError):
                    await asyncio.wait_for(self._sending, settings.longest_stream_s)
            if not self._sending:
                await self._send_headers()
                await send({"type": "http.response.body", "body": self._ending})
        finally:
            if self._sending:
                self._sending.cancel()

    def _write(self, events: bytes | Iterator[bytes]) -> None:
        if self._unsent_bytes > MOST_UNSENT_BYTES:
            # The count stays too high, so every other choice is cut off too.
            self._unsent.clear()
            raise Unavailable("The client stopped reading the reply.", code="slow_client")
        if not events:
            return
        self._has_written = True
        if isinstance(events, bytes):
            if events.endswith(DONE):
                # Clients hang up at this, so it goes out with the end of the response.
                self._ending = events
                return
            if self._write_chunk and not self._sending and self._write_chunk(events):
                return
            self._unsent_bytes += len(events)
        self._unsent.append(events)
        self._sending = self._sending or start_now(self._send_unsent())

    async def _send_unsent(self) -> None:
        if not self._has_headers:
            await self._send_headers()
        send, unsent = self._send, self._unsent
        while unsent:
            if isinstance(body := unsent.popleft(), bytes):
                if unsent:
                    body = self._join_backlog(body)
                self._unsent_bytes -= len(body)
                await send({"type": "http.response.body", "body": body, "more_body": True})
            else:
                for piece in body:
                    await send({"type": "http.response.body", "body": piece, "more_body": True})
                    await asyncio.sleep(0)
        self._sending = None

    def _join_backlog(self, first: bytes) -> bytes:
        bodies = [first]
        while self._unsent and isinstance(body := self._unsent[0], bytes):
            bodies.append(body)
            self._unsent.popleft()
        return b"".join(bodies)

    async def _send_headers(self) -> None:
        if not self._has_headers:
            self._has_headers = True
            start = {"type": "http.response.start", "status": 200, "headers": list(HEADERS)}
            await self._send(start)
            if self._open_chunk_writer:
                self._write_chunk = self._open_chunk_writer()

    def _watch(self, period_s: float) -> None:
        """Sets the timer that sends a keep-alive if the stream is silent.

        One timer serves the whole stream, since a timeout for each chunk would cost too much."""
        self._timer = asyncio.get_running_loop().call_later(period_s, self._check, period_s)

    def _check(self, period_s: float) -> None:
        if not (self._has_written or self._sending or self._unsent_bytes):
            self._write(self._keep_alive())
        self._has_written = False
        self._watch(period_s)


class LateStream(EventStream):
    """Stands in for a stream that takes a while to make. Until then its keep-alives are comments,
    because a protocol's own would have to name the model."""

    def __init__(
        self, make: Callable[[], Awaitable[EventStream]], on_error: Callable[[ApiError], bytes]
    ) -> None:
        super().__init__(self._make_and_write, on_error)
        self._make = make

    async def _make_and_write(self, write: Write) -> None:
        made = await self._make()
        self._on_error, self._keep_alive = made._on_error, made._keep_alive
        await made._events(write)


async def write_once(events: bytes, write: Write) -> None:
    write(events)
