"""What the routes that generate share."""

from collections.abc import Awaitable, Callable
from typing import Any, cast

from pydantic import BaseModel
from starlette.responses import Response

from beamsplit.api.http.sse import EventStream, LateStream, error_event
from beamsplit.errors import ApiError
from beamsplit.pipeline.gateway import Gateway
from beamsplit.pipeline.request import Exchange, Request


def whole_or_streamed(shape: type[BaseModel]) -> dict[int | str, dict[str, Any]]:
    """A route's `responses`, for the OpenAPI document."""
    description = "The whole reply or, with `stream`, its server-sent events."
    return {200: {"description": description, "model": shape, "content": {"text/event-stream": {}}}}


async def answered(
    request: Request,
    gateway: Gateway,
    exchange: Exchange,
    write: Callable[[], Awaitable[Response]],
    on_error: Callable[[ApiError], bytes] = error_event,
) -> Response:
    """`write` asks the gateway and makes the response.

    For a route that lasts until a model has begun, so its stream must be kept alive meanwhile."""
    if request.stream and gateway.is_route(request.model, exchange):
        return LateStream(cast(Callable[[], Awaitable[EventStream]], write), on_error)
    return await write()
