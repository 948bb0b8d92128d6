"""Admission control: requests enter a few at a time, and only while open streams keep flowing."""

import asyncio
import time

from starlette.types import ASGIApp, Receive, Scope, Send

from beamsplit.errors import Overloaded
from beamsplit.settings import IngressSettings

# Each open stream is written once in a turn of the event loop, so a long turn is a gap in them all.
LONG_TURN_S = 0.25
# Requests that go through the same code one after another find it in the CPU's caches. In a burst,
# that saves about a third of their cost.
REQUESTS_IN_A_TURN = 8
DEFAULT_WAIT_S = IngressSettings().admission_wait_s


class AdmissionMiddleware:
    """Without it, the event loop takes a whole burst through each step before the next step: no
    stream is written meanwhile, and the first request waits for the last."""

    def __init__(self, app: ASGIApp, wait_s: float = DEFAULT_WAIT_S) -> None:
        self._app = app
        self._wait_s = wait_s
        self._turn = asyncio.Semaphore(REQUESTS_IN_A_TURN)
        self._shedding_until = 0.0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") == "POST":
            await self._take_turn()
            # Held for one turn of the loop, not for the request, so nobody waits for a slow one.
            asyncio.get_running_loop().call_soon(self._end_turn, time.monotonic())
        await self._app(scope, receive, send)

    async def _take_turn(self) -> None:
        # While others are being refused after their wait, joining the line would be in vain.
        if self._turn.locked() and time.monotonic() < self._shedding_until:
            raise self._refusal()
        try:
            async with asyncio.timeout(self._wait_s):
                await self._turn.acquire()
        except TimeoutError:
            self._shedding_until = time.monotonic() + Overloaded.retry_after_s
            raise self._refusal() from None

    def _end_turn(self, began: float) -> None:
        """After a long turn, this place stays taken until the loop has made a short one."""
        if (now := time.monotonic()) - began > LONG_TURN_S:
            asyncio.get_running_loop().call_soon(self._end_turn, now)
        else:
            self._turn.release()

    def _refusal(self) -> Overloaded:
        return Overloaded(
            f"The server is behind: requests wait over {self._wait_s:g} s to be taken in "
            "(ingress.admission_wait_s).",
            code="overloaded",
        )
