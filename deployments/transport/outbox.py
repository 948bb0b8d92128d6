"""A model replica's end of the token channel."""

import asyncio
import logging

import aiohttp

from beamsplit.generation import Delta
from deployments.transport.channel import SECRET_HEADER, Frame, ReplyAddress, encode_frame

CONNECT_S = 10
# An ingress that vanishes, or a firewall that drops packets, closes no connection.
HEARTBEAT_S = 20
# A backlog goes as several frames, so that decoding one never holds up the ingress.
FRAME_DELTAS = 1024


class ChannelClosed(Exception):
    """The connection to the ingress could not be made, or has broken."""


class Outbox:
    """Sends what is put in during one pass of the event loop as one frame."""

    def __init__(self, address: ReplyAddress) -> None:
        self._frame: Frame = []
        self._filled = asyncio.Event()
        self.connection = asyncio.create_task(self._connect(address))

    def put(self, reply: int, delta: Delta | None) -> None:
        if self.connection.done():
            raise ChannelClosed
        if not self._frame:
            self._filled.set()
        self._frame.append((reply, delta))

    async def _connect(self, address: ReplyAddress) -> None:
        headers, timeout = {SECRET_HEADER: address.secret}, aiohttp.ClientTimeout(CONNECT_S)
        try:
            async with (
                aiohttp.ClientSession(headers=headers, timeout=timeout) as session,
                session.ws_connect(address.url, heartbeat=HEARTBEAT_S) as socket,
                asyncio.TaskGroup() as tasks,
            ):
                writer = tasks.create_task(self._write(socket))
                await socket.receive()  # The ingress sends nothing, so this waits for the close.
                writer.cancel()
        except* (aiohttp.ClientError, OSError) as errors:
            log = logging.getLogger(__name__)
            log.warning("The token channel to %s failed: %s", address.url, errors.exceptions[0])

    async def _write(self, socket: aiohttp.ClientWebSocketResponse) -> None:
        while await self._filled.wait():
            self._filled.clear()
            frame, self._frame = self._frame, []
            for start in range(0, len(frame), FRAME_DELTAS):
                await socket.send_bytes(encode_frame(frame[start : start + FRAME_DELTAS]))


class Outboxes:
    def __init__(self) -> None:
        self._open: dict[str, Outbox] = {}

    def open(self, address: ReplyAddress) -> Outbox:
        """Returns the ingress's outbox. If its connection has broken, this makes another."""
        key = address.secret
        if key not in self._open:
            self._open[key] = Outbox(address)
            self._open[key].connection.add_done_callback(lambda _: self._open.pop(key))
        return self._open[key]
