"""Carries Serve's calls on a link: one socket from an ingress to a replica, for all their calls.

Serve opens a gRPC stream for each call, which costs more than the rest of a short request. A link
replaces only that stream. Serve's router still chooses the replica, and Serve's replica still
accepts, counts and drains the call.
"""

import asyncio
import hmac
import itertools
import os
import pickle
import secrets
import socket
import struct
from collections import deque
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing, suppress
from contextvars import Context
from typing import Any, cast

import ray
from ray.exceptions import ActorUnavailableError
from ray.serve._private.constants import RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD
from ray.serve.request_router import PendingRequest, RunningReplica

LinkAddress = tuple[str, int, str]
"""A replica's host and port, and the secret that a caller must send before anything else."""
TakeCall = Callable[..., AsyncGenerator[Any]]
"""Runs a call. It yields whether the replica accepts it, and then its results."""

# A message's call, and its length. An empty message cancels the call.
HEADER = struct.Struct("<QI")
CONNECT_S = 10
RECONNECT_S = 1
# A node that vanishes, or a firewall that drops packets, closes no connection. These end one that
# has not answered for 30 s, on the systems that have them.
TCP_OPTIONS = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 10, "TCP_USER_TIMEOUT": 30_000}


class LinkEnd(asyncio.Protocol):
    def __init__(self) -> None:
        self._unread = bytearray()
        self._unsent: list[bytes] = []

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        own = transport.get_extra_info("socket")
        own.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
        for name, value in TCP_OPTIONS.items():
            with suppress(AttributeError, OSError):
                own.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)

    def data_received(self, data: bytes) -> None:
        unread, start = self._unread, 0
        unread += data
        while len(unread) - start >= HEADER.size:
            number, size = HEADER.unpack_from(unread, start)
            if (end := start + HEADER.size + size) > len(unread):
                break
            self.take_message(number, unread[end - size : end])
            start = end
        del unread[:start]

    def take_message(self, number: int, message: bytearray) -> None:
        raise NotImplementedError

    def send_message(self, number: int, value: object = None) -> None:
        """The messages of one iteration of the event loop share a write, in the next."""
        message = b"" if value is None else pickle.dumps(value, pickle.HIGHEST_PROTOCOL)
        if not self._unsent:
            asyncio.get_running_loop().call_soon(self._flush)
        self._unsent += HEADER.pack(number, len(message)), message

    def _flush(self) -> None:
        unsent, self._unsent = self._unsent, []
        if not self._transport.is_closing():
            self._transport.write(b"".join(unsent))


class ReplicaEnd(LinkEnd):
    """Runs each call in a task. It answers twice: whether it was accepted, and how it ended."""

    def __init__(self, take_call: TakeCall, secret: str) -> None:
        super().__init__()
        self._take_call = take_call
        self._secret: bytes | None = secret.encode()
        self._tasks: dict[int, asyncio.Task[None]] = {}

    def data_received(self, data: bytes) -> None:
        if self._secret:
            data, size = bytes(self._unread) + data, len(self._secret)
            if len(data) < size:
                self._unread[:] = data
                return None
            if not hmac.compare_digest(data[:size], self._secret):
                return self._transport.abort()
            data, self._unread, self._secret = data[size:], bytearray(), None
        return super().data_received(data)

    def take_message(self, number: int, message: bytearray) -> None:
        if message:
            self._tasks[number] = asyncio.create_task(self._answer(number, message))
        elif task := self._tasks.pop(number, None):
            task.cancel()

    def connection_lost(self, error: Exception | None) -> None:
        for task in self._tasks.values():
            task.cancel()

    async def _answer(self, number: int, message: bytearray) -> None:
        try:
            metadata, arguments = pickle.loads(message)
            message.clear()
            async with aclosing(self._take_call(metadata, *arguments)) as answers:
                self.send_message(number, await anext(answers))
                # Let that be written: if the call kills this process, the ingress must know of it.
                await asyncio.sleep(0)
                self.send_message(number, [result async for result in answers])
        except (Exception, asyncio.CancelledError) as error:
            # Its message may quote a user's text, and its class may not exist at the ingress.
            if number in self._tasks:
                failure = RuntimeError(f"The replica's call raised {type(error).__name__}.")
                self.send_message(number, failure)
        finally:
            self._tasks.pop(number, None)


class LinkCall:
    """A call on a link, with the methods of Serve's `ReplicaResult` that its router uses."""

    def __init__(self, link: "IngressEnd", number: int) -> None:
        self._link, self._number = link, number
        self._acceptance: Any = None
        self._results: deque[Any] | None = None
        self._error: BaseException | None = None
        self._callbacks: list[Callable[[object], object]] = []
        self._changed = asyncio.Event()

    async def get_rejection_response(self) -> Any:
        while self._acceptance is None:
            await self._wait_for_change()
        return self._acceptance

    async def __anext__(self) -> Any:
        while self._results is None:
            await self._wait_for_change()
        if not self._results:
            raise StopAsyncIteration
        return self._results.popleft()

    async def get_async(self) -> Any:
        return await anext(self)

    def add_done_callback(self, callback: Callable[[object], object]) -> None:
        self._callbacks.append(callback)
        if self._number not in self._link.calls:
            self._run_callbacks()

    def cancel(self) -> None:
        if self._number in self._link.calls:
            self._link.send_message(self._number)
            self.take_answer(asyncio.CancelledError())

    def take_answer(self, answer: object) -> None:
        self._changed.set()
        if isinstance(answer, BaseException):
            self._error = answer
        elif isinstance(answer, list):
            self._results = deque(answer)
        else:
            self._acceptance = answer
            return
        del self._link.calls[self._number]
        self._run_callbacks()

    def _run_callbacks(self) -> None:
        while self._callbacks:
            self._callbacks.pop(0)(self._error)

    async def _wait_for_change(self) -> None:
        if self._error:
            raise self._error
        self._changed.clear()
        await self._changed.wait()


class IngressEnd(LinkEnd):
    def __init__(self, address: LinkAddress) -> None:
        super().__init__()
        self.calls: dict[int, LinkCall] = {}
        self.is_open = False
        self._address = address
        self._numbers = itertools.count()
        self._connecting = asyncio.create_task(self._connect(), context=Context())

    def start_call(self, metadata: object, arguments: list[Any]) -> LinkCall:
        self.send_message(number := next(self._numbers), (metadata, arguments))
        call = self.calls[number] = LinkCall(self, number)
        return call

    def take_message(self, number: int, message: bytearray) -> None:
        if call := self.calls.get(number):
            try:
                answer = pickle.loads(message)
            except Exception as error:
                answer = error
            call.take_answer(answer)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        super().connection_made(transport)
        self._transport.write(self._address[2].encode())
        self.is_open = True

    def connection_lost(self, error: Exception | None) -> None:
        self.is_open = False
        for call in list(self.calls.values()):
            call.take_answer(ActorUnavailableError("Its link broke", None))
        asyncio.get_running_loop().call_later(RECONNECT_S, _links.pop, self._address, None)

    async def _connect(self) -> None:
        with suppress(OSError):
            async with asyncio.timeout(CONNECT_S):
                await asyncio.get_running_loop().create_connection(lambda: self, *self._address[:2])
                return
        self.connection_lost(None)


# These outlive Serve's list of replicas, since a replica that has left the list still has calls.
_links: dict[LinkAddress, IngressEnd] = {}
_servers: list[asyncio.Server] = []


def find_link(address: LinkAddress) -> IngressEnd | None:
    """Returns the link to a replica if it is open. If there is none, this starts to make one."""
    if address not in _links:
        _links[address] = IngressEnd(address)
    return link if (link := _links[address]).is_open else None


class LinkedReplica(RunningReplica):
    """Sends a call on the replica's link or, while there is none, as Serve would."""

    def try_send_request(self, pr: PendingRequest, with_rejection: bool) -> Any:
        address = self.replica_metadata.get("link") if isinstance(pr, LinkRequest) else None
        if address and with_rejection and (link := find_link(address)):
            return link.start_call(pr.metadata, pr.args)
        return super().try_send_request(pr, with_rejection)


class LinkRequest(PendingRequest):
    """A call that may go on a link. It is made on the router's own event loop."""


async def listen_for_links(take_call: TakeCall, host: str) -> LinkAddress:
    secret = secrets.token_hex(32)
    loop = asyncio.get_running_loop()
    server = await loop.create_server(lambda: ReplicaEnd(take_call, secret), host, 0)
    _servers.append(server)
    return host, server.sockets[0].getsockname()[1], secret


async def offer_links() -> LinkAddress | None:
    """Has this process's replica take calls on links. Publish the result as its metadata's `link`.

    There are none if Ray encrypts its traffic, or if Serve runs this code on a second thread."""
    is_encrypted = os.environ.get("RAY_USE_TLS", "0").lower() in ("1", "true")
    if is_encrypted or RAY_SERVE_RUN_USER_CODE_IN_SEPARATE_THREAD:
        return None
    (actor,) = ray._private.worker.global_worker.actors.values()
    take_call = actor._replica_impl.handle_request_with_rejection
    return await listen_for_links(take_call, ray.util.get_node_ip_address())
