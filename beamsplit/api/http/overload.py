"""Admission control: requests enter a few at a time, and only while open streams keep flowing."""

import asyncio
import time

from starlette.types import ASGIApp, Receive, Scope, Send

from beamsplit.errors import Overloaded

# Each open stream is written once in an iteration of the event loop, so a long one stalls them all.
LONG_ITERATION_S = 0.25
# Requests that go through the same code one after another find it in the CPU's caches. In a burst,
# that saves about a third of their cost.
REQUESTS_PER_ITERATION = 8


class OverloadMiddleware:
    """Lets only a few new requests start in each iteration of the event loop.

    Without it, the event loop takes a whole burst through each step before the next step: no stream
    is written meanwhile, and the first request waits for the last."""

    def __init__(self, app: ASGIApp, wait_s: float) -> None:
        self._app = app
        self._wait_s = wait_s
        self._permits = asyncio.Semaphore(REQUESTS_PER_ITERATION)
        self._shedding_until = 0.0

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") == "POST":
            await self._take_permit()
            # A permit lasts one iteration, not the whole request, so nobody waits for a slow one.
            asyncio.get_running_loop().call_soon(self._release_permit, time.monotonic())
        await self._app(scope, receive, send)

    async def _take_permit(self) -> None:
        # While others are being refused after their wait, joining the line would be in vain.
        if self._permits.locked() and time.monotonic() < self._shedding_until:
            raise self._make_refusal()
        try:
            async with asyncio.timeout(self._wait_s):
                await self._permits.acquire()
        except TimeoutError:
            self._shedding_until = time.monotonic() + Overloaded.retry_after_s
            raise self._make_refusal() from None

    def _release_permit(self, began: float) -> None:
        """Releases the permit, but only after a short iteration of the event loop."""
        if (now := time.monotonic()) - began > LONG_ITERATION_S:
            asyncio.get_running_loop().call_soon(self._release_permit, now)
        else:
            self._permits.release()

    def _make_refusal(self) -> Overloaded:
        return Overloaded(
            f"The server is behind: requests wait over {self._wait_s:g} s to be taken in "
            "(ingress.admission_wait_s).",
            code="overloaded",
        )
