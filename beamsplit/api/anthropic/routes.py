"""Anthropic's routes, as one plug-in for the application."""

from fastapi import APIRouter, Response

from beamsplit.api.anthropic.errors import AnthropicError, envelope
from beamsplit.api.anthropic.request import CountTokensRequest, MessagesRequest
from beamsplit.api.anthropic.shapes import MessageReply, TokenCount
from beamsplit.api.anthropic.writer import MessageWriter
from beamsplit.api.http.answers import answered, whole_or_streamed
from beamsplit.api.http.body import BodyRoute
from beamsplit.api.http.exchange import ApiProtocol, CurrentExchange, CurrentGateway
from beamsplit.api.http.sse import EventStream, JsonReply
from beamsplit.offload import offload
from beamsplit.pipeline.request import Request

PREFIX = "/v1/messages"
SPELLINGS = {
    "tool_call_id": "tool_use_id",
    "response_format": "output_config.format",
    "thinking_token_budget": "thinking.budget_tokens",
}

router = APIRouter(
    prefix=PREFIX,
    route_class=BodyRoute,
    responses={"4XX": {"model": AnthropicError}, 503: {"model": AnthropicError}},
)


@router.post("", responses=whole_or_streamed(MessageReply))
async def create_message(
    request: MessagesRequest, gateway: CurrentGateway, exchange: CurrentExchange
) -> Response:
    """Answer a conversation in Anthropic's shapes, streamed or whole."""
    exchange.spellings = SPELLINGS
    neutral = await offload(exchange.walk_s, request.neutral)

    async def write() -> Response:
        model, reply = await gateway.answer(neutral, exchange)
        writer = MessageWriter(request, reply, model.name, gateway.catalogue.max_model_len(model))
        if request.stream:
            return EventStream(writer.stream(), writer.failure, writer.keep_alive)
        return JsonReply(await writer.whole())

    return await answered(neutral, gateway, exchange, write, MessageWriter.failure)


@router.post("/count_tokens")
async def count_tokens(
    request: CountTokensRequest, gateway: CurrentGateway, exchange: CurrentExchange
) -> TokenCount:
    """Count the tokens of a conversation's prompt, images included, without waking the model."""
    exchange.spellings = SPELLINGS
    conversation = await offload(exchange.walk_s, request.conversation)
    neutral = Request(conversation, request.model, image_history=request.image_history)
    _, prepared = await gateway.preview(conversation, neutral, exchange)
    return TokenCount(input_tokens=prepared.tokens)


ANTHROPIC = ApiProtocol([router], PREFIX, envelope)
