"""Reads the stored items that a request refers to, and stores its response for the next turn."""

import logging
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace
from functools import partial

import orjson
from pydantic import TypeAdapter
from pydantic_core import to_json

from beamsplit.api.http.context import RequestContext
from beamsplit.api.http.pieces import encode_json, join_pieces
from beamsplit.api.http.sse import Json
from beamsplit.api.openai.responses.ids import RESPONSE_PREFIX, Side, home_of, make_item_id
from beamsplit.api.openai.responses.input.items import InputItem, ItemReference, MessageItem
from beamsplit.api.openai.responses.request import ResponsesRequest
from beamsplit.api.openai.responses.stored import charge_reads
from beamsplit.errors import InvalidRequest, TooLarge, Unavailable, quote
from beamsplit.pipeline.reply import make_id
from beamsplit.pipeline.request import Request
from beamsplit.runtime.offload import offload
from beamsplit.store.responses import Turn

ITEM: TypeAdapter[InputItem] = TypeAdapter(InputItem)
PREVIOUS = "previous_response_id"
PARAM_NAMES = {"messages": "input", "tool_call_id": "call_id", "response_format": "text.format"}
OBJECT_S = 1e-5
"""About how long it takes to validate one object of an item."""
# A response's input is a whole conversation, which may hold images. Its output is small.
READ_AT_ONCE: dict[Side, int] = {"input": 1, "output": 64}


class History:
    """Loads and stores the conversation behind a response."""

    def __init__(
        self, request: ResponsesRequest, context: RequestContext, response_id: str | None = None
    ) -> None:
        self.response_id = response_id or make_id(RESPONSE_PREFIX)
        self.is_kept = context.gateway.store.is_on and request.store is not False
        self._request, self._context = request, context
        self._store, self._owner = context.gateway.store.responses, context.caller.owner
        self._limits = context.gateway.settings.ingress
        self._charge = charge_reads(context)
        self._bytes_read = self._objects_read = 0
        self._earlier: list[Json] = []
        self._referred: dict[int, Json] = {}
        """By their positions in the request's input."""

    async def translate(self) -> tuple[ResponsesRequest, Request]:
        """Gives the request with its stored items, in this protocol's form and the pipeline's."""
        context = self._context
        context.param_names = PARAM_NAMES
        request = (await self._load()).apply_configuration()
        neutral = request.to_request(await context.translate(request.conversation))
        previous = request.previous_response_id
        if previous and context.gateway.resolver.is_route(request.model, context.caller):
            found = await self._store.read([previous], self._owner, ("response",), self._charge)
            if found:
                neutral = replace(neutral, last_model=orjson.loads(found[previous][0])["model"])
        return request, neutral

    async def _load(self) -> ResponsesRequest:
        """Returns the request with its earlier items, and with each reference replaced by its
        item."""
        previous, items = self._request.previous_response_id, self._request.input
        if previous is not None:
            sides: tuple[Side, ...] = ("input", "output")
            lists = await self._store.read_one(previous, self._owner, sides, PREVIOUS, self._charge)
            for data in lists:
                self._earlier += await self._parse(data, PREVIOUS)
        if not isinstance(items, str):
            # Another provider's id becomes a note, unless it is all that the model would answer.
            last = len(items) - 1
            references = {i: x.id for i, x in enumerate(items) if type(x) is ItemReference}
            await self._look_up({i: x for i, x in references.items() if home_of(x) or i == last})
        if not (self._earlier or self._referred):
            return self._request
        return await self._context.translate(self._complete)

    async def save(self, response: Json) -> bool:
        """Whether it was stored. Only a request that said `store: true` fails if it cannot be."""
        if not self.is_kept:
            return False
        output = await join_pieces(encode_json(response["output"]))
        turn = await offload(self._context.parse_cost_s, self._encode_turn, response, output)
        try:
            await self._store.write(self.response_id, self._owner, turn)
        except (Unavailable, TooLarge) as error:
            if self._request.store:
                raise
            logging.getLogger(__name__).warning("%s was not stored. %s", self.response_id, error)
            return False
        return True

    async def _look_up(self, references: Mapping[int, str]) -> None:
        wanted = set(references.values())
        homes: defaultdict[Side, set[str]] = defaultdict(set)
        for response_id, side in filter(None, map(home_of, wanted)):
            homes[side].add(response_id)
        found: dict[str, Json] = {}
        for side, response_ids in homes.items():
            for batch in _split_batches(sorted(response_ids), READ_AT_ONCE[side]):
                lists = await self._store.read(batch, self._owner, (side,), self._charge)
                for (data,) in lists.values():
                    items = await self._parse(data, "input")
                    found |= {item["id"]: item for item in items if item["id"] in wanted}
        for index, reference in references.items():
            param = f"input[{index}].id"
            if reference not in wanted:
                raise InvalidRequest(f"{param}: input refers to {quote(reference)} twice.", param)
            if reference not in found:
                raise self._store.not_found("item", reference, param)
            wanted.remove(reference)
            self._referred[index] = found[reference]

    async def _parse(self, data: bytes, param: str) -> list[Json]:
        """Parses stored items within the limits of a body, which thus also bound a chain of
        turns."""
        # A quote inside a string is escaped, so this finds the starts of objects.
        objects = data.count(b'{"')
        self._bytes_read += len(data)
        self._objects_read += objects
        for count, limit, unit in (
            (self._bytes_read, self._limits.max_body_bytes, "bytes"),
            (self._objects_read, self._limits.max_body_containers, "objects"),
        ):
            if count > limit:
                raise TooLarge(
                    f"{param} refers to {count:,} stored {unit} or more; the limit is {limit:,}, "
                    "as for a body. Send fewer items in input instead.",
                    param,
                )
        self._context.parse_cost_s += objects * OBJECT_S
        items: list[Json] = await offload(objects * OBJECT_S, orjson.loads, data)
        return items

    def _complete(self) -> ResponsesRequest:
        items = self._request.input
        if not isinstance(items, str):
            found = {index: ITEM.validate_python(item) for index, item in self._referred.items()}
            items = [found.get(index, item) for index, item in enumerate(items)]
        earlier = list(map(ITEM.validate_python, self._earlier))
        return self._request.model_copy(update={"input": items, "earlier": earlier})

    def _encode_turn(self, response: Json, output: bytes) -> Turn:
        # orjson refuses an integer of over 64 bits, which a tool's schema may hold.
        encode = partial(to_json, inf_nan_mode="null")
        return Turn(
            orjson.dumps({k: v for k, v in response.items() if k not in ("tools", "output")}),
            orjson.dumps(response["tools"]),
            encode(list(self._list_new_items())),
            output,
            self._request.previous_response_id,
            partial(encode, self._earlier),
        )

    def _list_new_items(self) -> Iterator[Json]:
        """Lists the request's own items as they are stored.

        An item keeps its own id unless that is taken, since a list is paged by ids."""
        items = self._request.input
        taken = {item["id"] for item in self._earlier}
        listed = [MessageItem(role="user", content=items)] if isinstance(items, str) else items
        for index, item in enumerate(listed):
            stored = self._referred.get(index) or item.to_record()
            if not stored.get("id") or stored["id"] in taken:
                stored = stored | {
                    "id": make_item_id(item.id_prefix, self.response_id, "input", index)
                }
            taken.add(stored["id"])
            yield stored


def _split_batches(items: Sequence[str], size: int) -> Iterator[Sequence[str]]:
    return (items[start : start + size] for start in range(0, len(items), size))
