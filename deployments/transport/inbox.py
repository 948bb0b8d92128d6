"""The ingress's end of the token channel."""

import asyncio
import hmac
import itertools
import math
import secrets
import time
from collections.abc import Callable

from aiohttp import WSMsgType, web

from beamsplit.generation import Delta, Sink, merge_deltas
from beamsplit.runtime.loops import Loop
from deployments.transport.channel import SECRET_HEADER, Frame, ReplyAddress, decode_frame
from deployments.transport.liveness import Destination

# An ingress that has fallen behind catches up in steps of this size, and does other work between.
MOST_MERGED = 64
LONGEST_FLUSH_S = 0.025
# After a flush that took this long, the loop is left to other work for as long again.
# The pause grows with the square of the flush, so a crowded ingress spends less time writing.
# It grows with each new reply too, so a burst of requests is taken in first.
EVEN_ROUND_S = 0.03
LONGEST_REST_S = 0.05
SWEEP_S = 1


class Mailbox:
    """Holds one reply's deltas until the inbox flushes them to the reply's sink."""

    def __init__(self, address: ReplyAddress, first_s: float, next_s: float) -> None:
        self.address = address
        self.socket: web.WebSocketResponse | None = None
        """Set once a replica has taken the reply."""
        self.destination = Destination()
        self.deadline = math.inf
        self.is_finished = False
        """Whether the sink has had the last delta."""
        self.cancel_call: Callable[[], object] = lambda: None
        self._first_s, self._next_s = first_s, next_s
        self._deltas: list[Delta] = []
        self._notice: Delta | None = None
        """The latest word on whether the replica holds the reply. It is never merged."""
        self._sink: Sink | None = None
        self._has_spoken = False
        self._error: BaseException | None = None
        self._waiter: asyncio.Future[None] | None = None

    async def wait_until_taken(self) -> None:
        while self.socket is None:
            await self._wait_for_change()

    async def forward(self, sink: Sink) -> None:
        """Returns once the sink has had the whole reply. This task sleeps until then."""
        self._sink = sink
        self._waiter = ended = asyncio.get_running_loop().create_future()
        while self.flush():
            pass
        await ended
        if self._error and not self.is_finished:
            raise self._error

    def put(self, delta: Delta | None, socket: web.WebSocketResponse, now: float) -> bool:
        """Returns whether to flush at once, as for a reply's first and last text."""
        if delta is None:
            self.socket, self.deadline = socket, now + self._first_s
            return True
        if self._error:
            return False
        if delta.is_held is not None:
            self._notice, self.deadline = delta, now + self._first_s
            return True
        self._deltas.append(delta)
        self.deadline = now + self._next_s
        if self._has_spoken:
            return delta.finish_reason is not None and len(self._deltas) <= MOST_MERGED
        self._has_spoken = bool(delta.text)
        return True

    def flush(self) -> bool:
        """Gives the sink what has arrived, as one delta. Returns whether any is left."""
        if self._waiter is None or self._waiter.done():
            return False
        deltas = self._deltas
        if self._sink and (deltas or self._notice):
            if self._notice:
                delta, self._notice = self._notice, None
            else:
                self._deltas = deltas[MOST_MERGED:]
                delta = deltas[0] if len(deltas) == 1 else merge_deltas(deltas[:MOST_MERGED])
            try:
                self._sink(delta)
                self.is_finished = delta.finish_reason is not None
            except Exception as error:
                self._error, self._deltas = error, []
        if self._sink is None or self.is_finished or (self._error and not self._deltas):
            self._waiter.set_result(None)
        return bool(self._deltas)

    def fail(self, error: BaseException) -> None:
        """The sink gets what has arrived, and then `forward` raises the error."""
        if self._error is None:
            self._error = error
            self.cancel_call()
            self.flush()

    def _wait_for_change(self) -> asyncio.Future[None]:
        if self._error:
            raise self._error
        self._waiter = asyncio.get_running_loop().create_future()
        return self._waiter


class Inbox:
    """Listens for replicas, and shares their frames out among the mailboxes."""

    def __init__(self, host: str) -> None:
        self._host = host
        self._secret = secrets.token_hex(32)
        self._numbers = itertools.count()
        self._mailboxes: dict[int, Mailbox] = {}
        self._unread: dict[Mailbox, None] = {}
        self._is_resting = False
        self._last_round_s = 0.0
        self._arrivals = 0
        """How many mailboxes were opened since the last pause began."""
        self._listening: asyncio.Task[str] | None = None
        self._sweeping = Loop(self._sweep)

    async def open(self, first_s: float, next_s: float) -> Mailbox:
        """Returns a mailbox that fails after `first_s` with no delta, or `next_s` after one."""
        self._listening = self._listening or asyncio.create_task(self._listen())
        url = await asyncio.shield(self._listening)
        mailbox = Mailbox(ReplyAddress(url, self._secret, next(self._numbers)), first_s, next_s)
        self._mailboxes[mailbox.address.reply] = mailbox
        self._arrivals += 1
        self._sweeping.start()
        return mailbox

    def close(self, mailbox: Mailbox) -> None:
        del self._mailboxes[mailbox.address.reply]
        if not mailbox.is_finished:
            mailbox.cancel_call()

    async def _listen(self) -> str:
        handler = web.Server(self._serve, access_log=None)
        try:
            self._server = await asyncio.get_running_loop().create_server(handler, self._host, 0)
        except OSError:
            # The next reply tries again, since a lack of ports or file descriptors may pass.
            self._listening = None
            raise
        host = f"[{self._host}]" if ":" in self._host else self._host
        return f"ws://{host}:{self._server.sockets[0].getsockname()[1]}"

    async def _serve(self, request: web.BaseRequest) -> web.StreamResponse:
        offered = request.headers.get(SECRET_HEADER, "").encode(errors="replace")
        if not hmac.compare_digest(offered, self._secret.encode()):
            return web.Response(status=403)
        socket = web.WebSocketResponse(compress=False, max_msg_size=0)
        await socket.prepare(request)
        try:
            async for message in socket:
                if message.type == WSMsgType.BINARY:
                    self._deliver(decode_frame(message.data), socket)
        finally:
            for mailbox in self._mailboxes.values():
                if mailbox.socket is socket:
                    mailbox.fail(ConnectionError())
        return socket

    def _deliver(self, frame: Frame, socket: web.WebSocketResponse) -> None:
        now = time.monotonic()
        for reply, delta in frame:
            mailbox = self._mailboxes.get(reply)
            if mailbox and (not mailbox.put(delta, socket, now) or mailbox.flush()):
                self._unread[mailbox] = None
        if not self._is_resting:
            self._flush()

    def _flush(self) -> None:
        """Gives the unread deltas to their sinks, which write them to clients, and then pauses.

        Deltas that arrive in the pause are merged. So an idle ingress sends each token alone, and
        a busy one still has time for new requests."""
        self._is_resting = bool(self._unread)
        if not self._is_resting:
            return
        began, due = time.thread_time(), time.monotonic() + LONGEST_FLUSH_S
        unread, left = iter(self._unread), []
        for mailbox in unread:
            if mailbox.flush():
                left.append(mailbox)
            if time.monotonic() > due:
                break
        self._unread = dict.fromkeys([*unread, *left])
        if self._unread:
            asyncio.get_running_loop().call_soon(self._flush)
        else:
            # uvloop writes to the sockets at the end of this iteration, and that counts too.
            asyncio.get_running_loop().call_soon(self._rest, began)

    def _rest(self, began: float) -> None:
        """Pauses before the next flush, by the smaller CPU time of the last two flushes.

        So one slow flush, as for a photo, does not lengthen the pause."""
        before_s, self._last_round_s = self._last_round_s, time.thread_time() - began
        rest_s = min(before_s, self._last_round_s) ** 2 / EVEN_ROUND_S * (1 + self._arrivals)
        self._arrivals = 0
        asyncio.get_running_loop().call_later(min(rest_s, LONGEST_REST_S), self._flush)

    async def _sweep(self) -> None:
        """Fails the silent replies. A timeout on each chunk would double a chunk's cost."""
        while self._mailboxes:
            now = time.monotonic()
            for mailbox in self._mailboxes.values():
                if now > mailbox.deadline or mailbox.destination.is_silent:
                    mailbox.fail(ConnectionError())
            await asyncio.sleep(SWEEP_S)
