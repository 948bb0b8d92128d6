"""Two changes to uvicorn's HTTP protocol. Serve has no setting for it, so they use private names.

One answers a request that offers to change protocol, as Java's client does with `Upgrade: h2c`.
uvicorn declines the offer, but its httptools parser has by then skipped the request's body.
The other makes writes cheaper: the headers share one with the body, and a stream may write a chunk
without going through every middleware's `send`.
"""

import asyncio
import sys
import weakref
from collections.abc import Callable
from functools import partial
from typing import Any, cast

import httptools
from uvicorn.config import HTTP_PROTOCOLS
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol, RequestResponseCycle


def ignore_upgrade_offers() -> None:
    """It applies to the HTTP servers that this process starts afterwards."""
    HTTP_PROTOCOLS["auto"] = f"{__name__}:{UpgradeIgnoringProtocol.__name__}"


def offer_chunk_writers() -> None:
    """Does what `ignore_upgrade_offers` does, and puts `open_chunk_writer` in each request's scope.

    Serve's proxy cannot use this, because it pickles the scope."""
    HTTP_PROTOCOLS["auto"] = f"{__name__}:{ChunkWritingProtocol.__name__}"


class UpgradeIgnoringProtocol(HttpToolsProtocol):
    """uvicorn sets a WebSocket request aside unanswered. This has it do so with every upgrade."""

    _received = b""

    def data_received(self, data: bytes) -> None:
        self._received = data
        super().data_received(data)
        self._received = b""

    def _should_upgrade(self) -> bool:
        return self._get_upgrade() is not None

    def handle_websocket_upgrade(self) -> None:
        if super()._should_upgrade():
            return super().handle_websocket_upgrade()
        # The parser's exception, which uvicorn is handling, says where the body starts.
        upgrade = sys.exception()
        assert isinstance(upgrade, httptools.HttpParserUpgrade)
        body = self._received[upgrade.args[0] :]
        version = self.parser.get_http_version().encode()
        lines = [b"%b %b HTTP/%b" % (self.parser.get_method(), self.url, version)]
        lines += [b"%b: %b" % header for header in self.headers if header[0] != b"upgrade"]
        self.parser = httptools.HttpRequestParser(self)
        return self.data_received(b"\r\n".join([*lines, b"", body]))


class ChunkWritingProtocol(UpgradeIgnoringProtocol):
    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        scope: Any = cycle.scope
        # The cycle holds the scope, so a strong reference would leave both to the collector.
        scope["open_chunk_writer"] = partial(_open_chunk_writer, weakref.ref(cycle), self.loop)
        cycle.transport = cast(asyncio.Transport, ResponseTransport(cycle.transport))
        super()._start_asgi_task(cycle, app)


class ResponseTransport:
    """Holds a response's first write until its second, or until the loop's next iteration.

    uvicorn writes the headers alone. That costs a system call, and wakes the proxy for nothing."""

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self._held: bytes | None = None

    def write(self, data: bytes) -> None:
        if self._held is None:
            self._held = data
            asyncio.get_running_loop().call_soon(self._flush)
        elif self._held:
            held, self._held = self._held, b""
            self._transport.writelines((held, data) if data else (held,))
        else:
            self._transport.write(data)

    def close(self) -> None:
        self._flush()
        self._transport.close()

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def _flush(self) -> None:
        if self._held and not self._transport.is_closing():
            self.write(b"")


def _open_chunk_writer(
    reference: weakref.ref[RequestResponseCycle], loop: asyncio.AbstractEventLoop
) -> Callable[[bytes], bool] | None:
    """Call this once the headers are sent. The writer returns False if `send` must be used."""
    cycle = reference()
    # Unless it is told otherwise, Serve runs the application on another thread.
    if cycle is None or not cycle.chunked_encoding or loop is not asyncio.get_running_loop():
        return None
    flow, write = cycle.flow, cycle.transport.write

    def write_chunk(body: bytes) -> bool:
        if flow.write_paused or cycle.disconnected or cycle.response_complete:
            return False
        write(b"%x\r\n%b\r\n" % (len(body), body))
        return True

    return write_chunk
