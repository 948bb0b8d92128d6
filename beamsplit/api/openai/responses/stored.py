"""The routes that read and delete a stored response."""

from typing import Annotated, Literal

import orjson
from fastapi import APIRouter, Query, Response

from beamsplit.api.http.exchange import CurrentExchange, CurrentGateway
from beamsplit.api.http.sse import JsonReply
from beamsplit.api.openai.responses import shapes
from beamsplit.errors import InvalidRequest, quoted
from beamsplit.offload import offload

# About how long it takes to parse a byte of a stored list, and to write it again.
LIST_BYTE_S = 1e-8

router = APIRouter()


@router.get("/v1/responses/{response_id}", response_model=shapes.ResponseObject)
async def retrieve(
    response_id: str,
    gateway: CurrentGateway,
    exchange: CurrentExchange,
    stream: Annotated[bool, Query(include_in_schema=False)] = False,
) -> Response:
    """Get a stored response, as it was first sent."""
    if stream:
        raise InvalidRequest("A stored response is sent only whole; leave out stream.", "stream")
    rest, output = await gateway.store.read_one(response_id, exchange.owner, ("response", "output"))
    body = rest.removesuffix(b"}") + b',"output":' + output + b"}"
    return Response(body, media_type=JsonReply.media_type)


@router.delete("/v1/responses/{response_id}", response_model=shapes.DeletedResponse)
async def delete(response_id: str, gateway: CurrentGateway, exchange: CurrentExchange) -> Response:
    """Delete a stored response. Later responses keep their own copies of its items."""
    await gateway.store.delete(response_id, exchange.owner)
    return JsonReply({"id": response_id, "object": "response", "deleted": True})


@router.get("/v1/responses/{response_id}/input_items", response_model=shapes.ItemList)
async def input_items(
    response_id: str,
    gateway: CurrentGateway,
    exchange: CurrentExchange,
    after: str | None = None,
    limit: Annotated[int, Query(ge=1, le=100)] = 20,
    order: Literal["asc", "desc"] = "desc",
) -> Response:
    """List the items that a stored response answered, with those of its earlier turns."""
    (data,) = await gateway.store.read_one(response_id, exchange.owner, ("input",))
    return await offload(LIST_BYTE_S * len(data), _page, data, after, limit, order)


def _page(data: bytes, after: str | None, limit: int, order: str) -> Response:
    items = orjson.loads(data)[:: 1 if order == "asc" else -1]
    ids = [item["id"] for item in items]
    if after is not None and after not in ids:
        raise InvalidRequest(f"after is {quoted(after)}, which is not in this list.", "after")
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
