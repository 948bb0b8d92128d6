"""What OpenAI's batches and Anthropic's share: their records, and how a line is run."""

import time
from collections.abc import AsyncIterator, Awaitable, Callable, Mapping
from datetime import UTC, datetime
from typing import Any, NamedTuple

from pydantic import BaseModel
from starlette.responses import Response, StreamingResponse

from beamsplit.api.http.body import PARSE_BYTE_S, parse_json, validate_body
from beamsplit.api.http.context import RequestContext
from beamsplit.api.http.sse import JsonReply
from beamsplit.api.http.structure import check_structure
from beamsplit.api.http.uploads import CONTAINER_S, SCAN_BYTE_S, VALUE_S
from beamsplit.errors import InvalidRequest, NotFound, quote
from beamsplit.jobs.batch import KEPT_S, WINDOW_S, Batch
from beamsplit.jobs.worker import JobKind
from beamsplit.runtime.offload import offload
from beamsplit.settings import IngressSettings
from beamsplit.store.files import StoredFile
from beamsplit.store.records import Record, make_record_id

# A line this short cannot pass a limit on a body's structure that any request fits.
SHORT_LINE_BYTES = 16_384
ONE_A_LINE = "Each line holds one whole request, as a JSON object."


class LineHandler(NamedTuple):
    """An endpoint's handler, with the type of its body."""

    body_type: type[BaseModel]
    handle: Callable[[Any, RequestContext], Awaitable[Response]]
    defaults: Mapping[str, Any] = {}


def parse_object(data: bytes, limits: IngressSettings | None) -> dict[str, Any]:
    """Parses a line, within the limits on a body unless it has been checked. This blocks."""
    if limits and len(data) > SHORT_LINE_BYTES:
        check_structure(data, limits)
    try:
        value = parse_json(data)
    except ValueError as error:
        problem = str(error).replace("line 1 ", "")
        message = f"The line is not JSON: {problem}. {ONE_A_LINE}"
        raise InvalidRequest(message, code="invalid_json_line") from None
    if not isinstance(value, dict):
        raise InvalidRequest(f"The line is {quote(value)}. {ONE_A_LINE}", code="invalid_json_line")
    return value


async def run_line(handler: LineHandler, data: bytes, field: str, context: RequestContext) -> bytes:
    """Gives the request in a line's `field` to its handler, and returns the reply's body."""

    def validate() -> Any:
        body = parse_object(data, None)[field]
        body |= {name: value for name, value in handler.defaults.items() if body.get(name) is None}
        for name in ("stream", "stream_options", "background"):
            body.pop(name, None)
        return validate_body(body, handler.body_type)

    try:
        limits = context.gateway.settings.ingress
        values, containers = await offload(SCAN_BYTE_S * len(data), check_structure, data, limits)
        context.parse_cost_s = VALUE_S * values + CONTAINER_S * containers
        body = await offload(context.parse_cost_s + PARSE_BYTE_S * len(data), validate)
        reply = await handler.handle(body, context)
        assert isinstance(reply, JsonReply)
        return await reply.read()
    except Exception as error:
        raise context.explain(error) from None


async def start_batch(
    kind: JobKind[Batch],
    prefix: str,
    context: RequestContext,
    file: StoredFile,
    endpoint: str,
    **fields: Any,
) -> tuple[str, Batch]:
    """Stores a batch, which holds its file until it ends, and starts it at this ingress."""
    caller = context.caller
    await context.gateway.store.files.require_room(caller.owner)
    batch_id, now = make_record_id(prefix), time.time()
    batch = Batch(endpoint, caller.team, caller.owner, now, now + WINDOW_S, **fields)
    await context.jobs.submit(kind, batch_id, caller.owner, batch, KEPT_S, file)
    return batch_id, batch


async def get_batch(kind: JobKind[Batch], batch_id: str, context: RequestContext) -> Record[Batch]:
    if found := await kind.records(context.gateway).get(batch_id, context.caller.owner):
        return found
    raise NotFound(f"No batch {quote(batch_id)} is stored for this key.", code="batch_not_found")


async def cancel_batch(kind: JobKind[Batch], batch_id: str, context: RequestContext) -> Batch:
    """Tells the batch to stop. One that has no lines left to run is left as it is."""
    found = await get_batch(kind, batch_id, context)
    return (await kind.records(context.gateway).update(batch_id, Batch.cancel) or found).data


async def send_download(pieces: AsyncIterator[bytes], size: int) -> Response:
    """Sends a user's bytes in a form that no browser would show as a page."""
    # The first piece is read before the headers go, so that a lost file gets an error's status.
    first = await anext(pieces, b"")

    async def list_all() -> AsyncIterator[bytes]:
        yield first
        async for piece in pieces:
            yield piece

    headers = {
        "Content-Length": str(size),
        "Content-Disposition": "attachment",
        "X-Content-Type-Options": "nosniff",
    }
    return StreamingResponse(list_all(), headers=headers, media_type="application/octet-stream")


def write_date(seconds: float | None) -> datetime | None:
    return None if seconds is None else datetime.fromtimestamp(seconds, UTC)


DOWNLOAD: dict[int | str, dict[str, Any]] = {
    200: {
        "content": {"application/octet-stream": {"schema": {"type": "string", "format": "binary"}}}
    }
}
"""A download's `responses`, for the OpenAPI document."""
