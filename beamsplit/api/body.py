"""Reads a request's body: up to a limit, and with a JSON parser fast enough for photos."""

from collections.abc import Callable, Coroutine
from typing import Any

import orjson
from fastapi import Request, Response
from fastapi.routing import APIRoute

from beamsplit.errors import TooLarge


class BoundedRequest(Request):
    async def body(self) -> bytes:
        if not hasattr(self, "_body"):
            self._check(int(self.headers.get("content-length", 0)))
            chunks, size = [], 0
            async for chunk in self.stream():
                self._check(size := size + len(chunk))
                chunks.append(chunk)
            self._body = b"".join(chunks)
        return self._body

    async def json(self) -> Any:
        return orjson.loads(await self.body())

    def _check(self, size: int) -> None:
        limit = self.app.state.gateway.settings.ingress.max_body_bytes
        if size > limit:
            raise TooLarge(
                f"The body has {size:,} bytes or more; the limit is {limit:,}. "
                "Send large images and video by URL."
            )


class BodyRoute(APIRoute):
    def get_route_handler(self) -> Callable[[Request], Coroutine[Any, Any, Response]]:
        handler = super().get_route_handler()

        async def bounded(request: Request) -> Response:
            return await handler(BoundedRequest(request.scope, request.receive))

        return bounded
