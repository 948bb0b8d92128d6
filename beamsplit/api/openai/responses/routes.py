"""`POST /v1/responses`: OpenAI's Responses API, with nothing stored."""

from fastapi import APIRouter, Response

from beamsplit.api.http.body import BodyRoute
from beamsplit.api.http.exchange import CurrentExchange, CurrentGateway
from beamsplit.api.http.sse import EventStream, JsonReply
from beamsplit.api.openai import shapes
from beamsplit.api.openai.logprobs import TokenText
from beamsplit.api.openai.responses.request import ResponsesRequest
from beamsplit.api.openai.responses.writer import ResponseWriter

SPELLINGS = {"messages": "input", "tool_call_id": "call_id", "response_format": "text.format"}

router = APIRouter(route_class=BodyRoute)


@router.post("/v1/responses", responses=shapes.whole_or_streamed(shapes.Response))
async def respond(
    request: ResponsesRequest, gateway: CurrentGateway, exchange: CurrentExchange
) -> Response:
    """Answer a list of input items, streamed or whole. Send the whole conversation each time."""
    exchange.spellings = SPELLINGS
    model, reply = await gateway.answer(request.neutral(request.conversation()), exchange)
    writer = ResponseWriter(request, model, await TokenText.wanted_by(request, model))
    if request.stream:
        return EventStream(writer.stream(reply), writer.failure)
    return JsonReply(await writer.whole(reply))
