"""`POST /v1/responses`: OpenAI's Responses API, with nothing stored."""

from fastapi import APIRouter, Response

from beamsplit.api import shapes
from beamsplit.api.body import BodyRoute
from beamsplit.api.exchange import CurrentExchange
from beamsplit.api.gateway import CurrentGateway
from beamsplit.api.responses_reply import ResponseWriter
from beamsplit.api.responses_request import ResponsesRequest
from beamsplit.api.sse import EventStream, JsonReply
from beamsplit.api.token_text import TokenText

SPELLINGS = {"messages": "input", "tool_call_id": "call_id", "response_format": "text.format"}

router = APIRouter(route_class=BodyRoute)


@router.post("/v1/responses", responses=shapes.whole_or_streamed(shapes.Response))
async def respond(
    request: ResponsesRequest, gateway: CurrentGateway, exchange: CurrentExchange
) -> Response:
    """Answer a list of input items, streamed or whole. Send the whole conversation each time."""
    exchange.spellings = SPELLINGS
    conversation = request.conversation()
    model = await gateway.pick(request.model, conversation.media_parts, exchange)
    prepared = await gateway.prepare(model, conversation, request)
    reply = gateway.generate(model, [prepared], request, exchange)
    writer = ResponseWriter(request, model, await TokenText.wanted_by(request, model))
    if request.stream:
        return EventStream(writer.stream(reply), writer.failure)
    return JsonReply(await writer.whole(reply))
