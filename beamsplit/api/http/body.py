"""Reads a request's body: up to a limit, and with a JSON parser fast enough for photos."""

import re
from collections.abc import AsyncGenerator, Callable, Coroutine
from typing import Any

from fastapi import Request, Response
from fastapi.routing import APIRoute
from pydantic_core import from_json

from beamsplit.errors import InvalidRequest, TooLarge

LONE_SURROGATE = re.compile(
    rb"\\u(?:d[89ab][0-9a-f]{2}(?!\\ud[c-f])|(?<!\\ud[89ab]..\\u)d[c-f][0-9a-f]{2})", re.IGNORECASE
)
"""Half of an emoji's two escapes, which a client leaves when it cuts a UTF-16 string short."""


def parsed(body: bytes) -> Any:
    """On a photo's base64, pydantic's parser is six times as fast as orjson."""
    try:
        return from_json(body, allow_inf_nan=False, cache_strings=False)
    except ValueError:
        # With escaped backslashes respelt, every backslash that is left starts an escape.
        mended, count = LONE_SURROGATE.subn(rb"\\ufffd", body.replace(rb"\\", rb"\u005c"))
        if not count:
            raise
    return from_json(mended, allow_inf_nan=False, cache_strings=False)


class BoundedRequest(Request):
    async def stream(self) -> AsyncGenerator[bytes]:
        self._check(int(self.headers.get("content-length", 0)))
        size = 0
        async for chunk in super().stream():
            self._check(size := size + len(chunk))
            yield chunk

    async def json(self) -> Any:
        try:
            return parsed(await self.body())
        except ValueError as error:
            raise InvalidRequest(f"The body is not JSON: {error}.") from None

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
