"""`POST /v1/responses`: OpenAI's Responses API."""

from typing import Annotated

from fastapi import APIRouter, Header, Response

from beamsplit.api.http.body import BodyRoute
from beamsplit.api.http.exchange import CurrentExchange, CurrentGateway
from beamsplit.api.http.sse import EventStream, JsonReply
from beamsplit.api.openai.logprobs import TokenText
from beamsplit.api.openai.responses import stored
from beamsplit.api.openai.responses.history import History
from beamsplit.api.openai.responses.request import ResponsesRequest
from beamsplit.api.openai.responses.shapes import ResponseObject
from beamsplit.api.openai.responses.writer import OVERFLOW, ResponseWriter
from beamsplit.api.openai.shapes import whole_or_streamed
from beamsplit.errors import InvalidRequest
from beamsplit.offload import offload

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
    try:
        model, reply = await gateway.answer(request.neutral(conversation), exchange)
    except InvalidRequest as error:
        # Older releases of Codex know an overflow only in a stream. Other clients expect the 400.
        is_codex = originator is not None or request.client_metadata is not None
        if not (is_codex and request.stream and error.code == OVERFLOW):
            raise
        exchange.status, error.param = error.status, exchange.protocol_param(error.param or "input")
        model = await gateway.pick(request.model, conversation.media_parts, exchange)
        events = ResponseWriter(request, model, None).failure(error)
        return Response(events, media_type="text/event-stream")
    writer = ResponseWriter(request, model, await TokenText.wanted_by(request, model), history)
    if request.stream:
        return EventStream(writer.stream(reply), writer.failure, writer.keep_alive)
    return JsonReply(await writer.whole(reply))


router.include_router(stored.router)
