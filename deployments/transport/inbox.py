"""The ingress's end of the token channel."""

import asyncio
import hmac
import itertools
import math
import secrets
import time
from collections.abc import Callable

from aiohttp import WSMsgType, web

from beamsplit.errors import Unavailable
from beamsplit.generation import Delta, merge_deltas
from beamsplit.runtime.loops import Loop
from deployments.transport.channel import SECRET_HEADER, Frame, ReplyAddress, decode_frame
from deployments.transport.liveness import Destination

# Unread tokens and logprobs, of a few megabytes, at which a client counts as no longer reading.
LONGEST_BACKLOG = 65_536
LOOSE_DELTAS = 256
# After a flush that took this long, the loop is left to other work for as long again.
# The pause grows with the square of the flush, so a crowded ingress spends less time writing.
EVEN_ROUND_S = 0.005
LONGEST_REST_S = 0.05
SWEEP_S = 1


class Mailbox:
    """Holds one reply's deltas until its reader takes them."""

    def __init__(self, address: ReplyAddress, first_s: float, next_s: float) -> None:
        self.address = address
        self.socket: web.WebSocketResponse | None = None
        """Set once a replica has taken the reply."""
        self.destination = Destination()
        self.deadline = math.inf
        self.is_finished = False
        """Whether the reader has taken the last delta."""
        self.cancel_call: Callable[[], object] = lambda: None
        self._first_s, self._next_s = first_s, next_s
        self._deltas: list[Delta] = []
        self._backlog = 0
        self._has_spoken = False
        self._error: BaseException | None = None
        self._waiter: asyncio.Future[None] | None = None

    async def wait_until_taken(self) -> None:
        while self.socket is None:
            await self._wait_for_change()

    async def take(self) -> Delta:
        """Returns everything that has arrived, as one delta."""
        while not self._deltas:
            await self._wait_for_change()
        deltas, self._deltas, self._backlog = self._deltas, [], 0
        self.is_finished = deltas[-1].finish_reason is not None
        return merge_deltas(deltas)

    def put(self, delta: Delta | None, socket: web.WebSocketResponse, now: float) -> bool:
        """Returns whether the reader must wake at once, as for a reply's first and last text."""
        if delta is None:
            self.socket, self.deadline = socket, now + self._first_s
            return True
        if self._backlog > LONGEST_BACKLOG:
            self.fail(Unavailable("The client stopped reading the reply.", code="slow_client"))
        if self._error:
            return False
        self._deltas.append(delta)
        if len(self._deltas) > LOOSE_DELTAS:
            self._deltas = [merge_deltas(self._deltas)]
        self._backlog += len(delta.token_ids)
        for logprob in delta.logprobs:
            self._backlog += 1 + len(logprob.alternatives)
        self.deadline = now + self._next_s
        is_urgent = not self._has_spoken or delta.finish_reason is not None
        self._has_spoken = self._has_spoken or bool(delta.text)
        return is_urgent

    def fail(self, error: BaseException) -> None:
        """The reader gets what has arrived, and then the error."""
        if self._error is None:
            self._error = error
            self.cancel_call()
            self.wake()

    def wake(self) -> None:
        if self._waiter and not self._waiter.done():
            self._waiter.set_result(None)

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
        self._unread: list[Mailbox] = []
        self._is_resting = False
        self._last_round_s = 0.0
        self._listening: asyncio.Task[str] | None = None
        self._sweeping = Loop(self._sweep)

    async def open(self, first_s: float, next_s: float) -> Mailbox:
        """Returns a mailbox that fails after `first_s` with no delta, or `next_s` after one."""
        self._listening = self._listening or asyncio.create_task(self._listen())
        url = await asyncio.shield(self._listening)
        mailbox = Mailbox(ReplyAddress(url, self._secret, next(self._numbers)), first_s, next_s)
        self._mailboxes[mailbox.address.reply] = mailbox
        self._sweeping.start()
        return mailbox

    def close(self, mailbox: Mailbox) -> None:
        del self._mailboxes[mailbox.address.reply]
        if not mailbox.is_finished:
            mailbox.cancel_call()

    async def _listen(self) -> str:
        handler = web.Server(self._serve, access_log=None)
        self._server = await asyncio.get_running_loop().create_server(handler, self._host, 0)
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
            if mailbox := self._mailboxes.get(reply):
                if mailbox.put(delta, socket, now):
                    mailbox.wake()
                else:
                    self._unread.append(mailbox)
        if not self._is_resting:
            self._wake_readers()

    def _wake_readers(self) -> None:
        """Flushes the unread deltas to their readers, and then pauses.

        Deltas that arrive in the pause are merged. So an idle ingress sends each token alone, and
        a busy one still has time for new requests."""
        unread, self._unread = self._unread, []
        self._is_resting = bool(unread)
        for mailbox in unread:
            mailbox.wake()
        if unread:
            # This runs after the readers that were just woken.
            asyncio.get_running_loop().call_soon(self._rest, time.thread_time())

    def _rest(self, began: float) -> None:
        """Pauses before the next flush, by the smaller CPU time of the last two flushes.

        So one slow flush, as for a photo, does not lengthen the pause."""
        before_s, self._last_round_s = self._last_round_s, time.thread_time() - began
        rest_s = min(min(before_s, self._last_round_s) ** 2 / EVEN_ROUND_S, LONGEST_REST_S)
        asyncio.get_running_loop().call_later(rest_s, self._wake_readers)

    async def _sweep(self) -> None:
        """Fails the silent replies. A timeout on each chunk would double a chunk's cost."""
        while self._mailboxes:
            now = time.monotonic()
            for mailbox in self._mailboxes.values():
                if now > mailbox.deadline or mailbox.destination.is_silent:
                    mailbox.fail(ConnectionError())
            await asyncio.sleep(SWEEP_S)
