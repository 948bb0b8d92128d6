"""Reads a request's body: up to a limit, and with a JSON parser fast enough for photos."""

from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any

import orjson
from fastapi import Request, Response
from fastapi.routing import APIRoute
from pydantic_core import from_json

from beamsplit.errors import TooLarge

LONG_BODY = 256 * 1024
FEW_VALUES = 2000


def parsed(body: bytes) -> Any:
    """What orjson makes of it. On a photo's base64, pydantic's parser is ten times as fast."""
    if len(body) > LONG_BODY:
        with suppress(ValueError):
            if _is_plain(value := from_json(body, allow_inf_nan=False, cache_strings=False)):
                return value
            del value
    return orjson.loads(body)


def _is_plain(root: Any) -> bool:
    """Whether a short search shows that it has no huge number, on which the parsers differ."""
    values = [root]
    for value in values:
        if isinstance(value, dict | list):
            if len(values) + len(value) > FEW_VALUES:
                return False
            values += value.values() if isinstance(value, dict) else value
        elif isinstance(value, int | float) and abs(value) >= 2**63:
            return False
    return True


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
        return parsed(await self.body())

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
