"""What the endpoints that generate share."""

from collections.abc import Awaitable, Callable
from typing import Any, cast

from pydantic import BaseModel
from starlette.responses import Response

from beamsplit.api.http.context import RequestContext
from beamsplit.api.http.sse import EventStream, LateStream, encode_error_event
from beamsplit.errors import ApiError
from beamsplit.pipeline.request import Request


def describe_responses(shape: type[BaseModel]) -> dict[int | str, dict[str, Any]]:
    """Builds an endpoint's `responses`, for the OpenAPI document."""
    description = "The whole reply or, with `stream`, its server-sent events."
    return {200: {"description": description, "model": shape, "content": {"text/event-stream": {}}}}


async def respond(
    request: Request,
    context: RequestContext,
    write: Callable[[], Awaitable[Response]],
    on_error: Callable[[ApiError], bytes] = encode_error_event,
) -> Response:
    """Calls `write`, which asks the gateway and makes the response.

    For a route, the gateway answers only once one of its models has begun. A stream therefore
    opens first, and sends keep-alives meanwhile."""
    if request.stream and context.gateway.resolver.is_route(request.model, context.caller):
        return LateStream(cast(Callable[[], Awaitable[EventStream]], write), on_error)
    return await write()
