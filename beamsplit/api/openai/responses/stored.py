"""Reads a stored response, and lists its items."""

from typing import Annotated, Literal

import orjson
from fastapi import APIRouter, Query, Response

from beamsplit.api.http.context import Context, RequestContext
from beamsplit.api.http.sse import JsonReply
from beamsplit.api.openai.responses import shapes
from beamsplit.errors import InvalidRequest, Overloaded, quote
from beamsplit.runtime.offload import offload
from beamsplit.store.responses import Charge

# About how long it takes to parse a byte of a stored list, and to write it again.
LIST_BYTE_S = 1e-8

router = APIRouter()


async def retrieve(response_id: str, context: RequestContext) -> Response:
    """Gives a stored response, as it was first sent."""
    rest, output = await context.gateway.store.responses.read_one(
        response_id, context.caller.owner, ("response", "output"), charge=charge_reads(context)
    )
    body = rest.removesuffix(b"}") + b',"output":' + output + b"}"
    return Response(body, media_type=JsonReply.media_type)


@router.get("/v1/responses/{response_id}/input_items", response_model=shapes.ItemList)
async def input_items(
    response_id: str,
    context: Context,
    after: str | None = None,
    limit: Annotated[int, Query(ge=1, le=100)] = 20,
    order: Literal["asc", "desc"] = "desc",
) -> Response:
    """List the items that a stored response answered, with those of its earlier turns."""
    (data,) = await context.gateway.store.responses.read_one(
        response_id, context.caller.owner, ("input",), charge=charge_reads(context)
    )
    return await offload(LIST_BYTE_S * len(data), _write_page, data, after, limit, order)


def charge_reads(context: RequestContext) -> Charge:
    """Counts what a request reads from the store as a body is counted, until the request ends."""
    memory, held = context.gateway.memory, 0

    def charge(size: int) -> None:
        nonlocal held
        if not memory.fits(held + size, held):
            raise Overloaded(
                f"There is no room now to read {held + size:,} stored bytes: the requests in "
                f"flight share {memory.total:,} (ingress.body_memory_bytes).",
                code="overloaded",
            )
        memory.resize(held + size, held)
        held += size

    context.lifetime.held.callback(lambda: memory.release(held))
    return charge


def _write_page(data: bytes, after: str | None, limit: int, order: str) -> Response:
    items = orjson.loads(data)[:: 1 if order == "asc" else -1]
    ids = [item["id"] for item in items]
    if after is not None and after not in ids:
        raise InvalidRequest(f"after is {quote(after)}, which is not in this list.", "after")
    start = 0 if after is None else ids.index(after) + 1
    page = items[start : start + limit]
    return JsonReply(
        {
            "object": "list",
            "data": page,
            "first_id": page[0]["id"] if page else "",
            "last_id": page[-1]["id"] if page else "",
            "has_more": start + limit < len(items),
        }
    )
