"""`POST /v1/responses`: OpenAI's Responses API."""

from typing import Annotated

import orjson
from fastapi import APIRouter, Header, Response

from beamsplit.api.http.answers import answered, whole_or_streamed
from beamsplit.api.http.body import BodyRoute
from beamsplit.api.http.exchange import CurrentExchange, CurrentGateway
from beamsplit.api.http.sse import EventStream, JsonReply, only
from beamsplit.api.openai.logprobs import TokenText
from beamsplit.api.openai.responses import stored
from beamsplit.api.openai.responses.history import History
from beamsplit.api.openai.responses.request import ResponsesRequest
from beamsplit.api.openai.responses.shapes import ResponseObject
from beamsplit.api.openai.responses.writer import OVERFLOW, ResponseWriter
from beamsplit.errors import ApiError, InvalidRequest
from beamsplit.offload import offload
from beamsplit.pipeline.gateway import Gateway
from beamsplit.pipeline.request import Exchange

SPELLINGS = {"messages": "input", "tool_call_id": "call_id", "response_format": "text.format"}

router = APIRouter(route_class=BodyRoute)


@router.post("/v1/responses", responses=whole_or_streamed(ResponseObject))
async def respond(
    request: ResponsesRequest,
    gateway: CurrentGateway,
    exchange: CurrentExchange,
    originator: Annotated[str | None, Header(include_in_schema=False)] = None,
) -> Response:
    """Answer a list of input items, streamed or whole, and store the response."""
    exchange.spellings = SPELLINGS
    history = History(request, gateway, exchange)
    request = await history.load()
    conversation = await offload(exchange.walk_s, request.conversation)
    neutral = request.neutral(conversation)
    # Older releases of Codex know an overflow only in a stream. Other clients expect the 400.
    is_codex = originator is not None or request.client_metadata is not None
    expected = None
    if is_routed := gateway.is_route(request.model, exchange):
        exchange.last_model = await _model_of(request.previous_response_id, gateway, exchange)
    if is_routed and request.stream:
        expected = await gateway.pick(
            request.model, conversation.media_parts, exchange, conversation
        )

    async def write() -> Response:
        try:
            model, reply = await gateway.answer(neutral, exchange)
        except InvalidRequest as error:
            if not (is_codex and request.stream and error.code == OVERFLOW):
                raise
            exchange.status = error.status
            error.param = exchange.protocol_param(error.param or "input")
            model = await gateway.pick(request.model, conversation.media_parts, exchange)
            return EventStream(only(ResponseWriter(request, model, None).failure(error)))
        writer = ResponseWriter(request, model, await TokenText.wanted_by(request, model), history)
        if request.stream:
            return EventStream(writer.stream(reply), writer.failure, writer.keep_alive)
        return JsonReply(await writer.whole(reply))

    def failure(error: ApiError) -> bytes:
        """For a stream that opened, and that no model of its route then answered."""
        assert expected
        return ResponseWriter(request, expected, None).failure(error)

    return await answered(neutral, gateway, exchange, write, failure)


async def _model_of(response_id: str | None, gateway: Gateway, exchange: Exchange) -> str:
    if response_id is None:
        return ""
    found = await gateway.store.read([response_id], exchange.owner, ("response",))
    return str(orjson.loads(found[response_id][0])["model"]) if found else ""


router.include_router(stored.router)
