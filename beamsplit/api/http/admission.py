"""Admission control: a burst of requests enters one at a time, so that open streams flow."""

import asyncio

from starlette.types import ASGIApp, Receive, Scope, Send


class AdmissionMiddleware:
    """Without it, the event loop takes a whole burst through each step before the next step: no
    stream is written meanwhile, and the first request waits for the last."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._turn = asyncio.Lock()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope.get("method") == "POST":
            await self._turn.acquire()
            # Held for one turn of the loop, not for the request, so nobody waits for a slow one.
            asyncio.get_running_loop().call_soon(self._turn.release)
        await self._app(scope, receive, send)
