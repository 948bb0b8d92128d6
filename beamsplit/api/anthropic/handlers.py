"""Anthropic's endpoints, as one plug-in for the application."""

from fastapi import APIRouter, Response

from beamsplit.api.anthropic.errors import AnthropicError, make_envelope
from beamsplit.api.anthropic.request import CountTokensRequest, MessagesRequest
from beamsplit.api.anthropic.shapes import MessageReply, OriginalCount, TokenCount
from beamsplit.api.anthropic.writer import MessageWriter
from beamsplit.api.http.answers import describe_responses, respond
from beamsplit.api.http.body import BodyRoute
from beamsplit.api.http.context import ApiProtocol, Context
from beamsplit.api.http.sse import EventStream, JsonReply

PREFIX = "/v1/messages"
PARAM_NAMES = {
    "tool_call_id": "tool_use_id",
    "response_format": "output_config.format",
    "thinking_token_budget": "thinking.budget_tokens",
}

router = APIRouter(
    prefix=PREFIX,
    route_class=BodyRoute,
    responses={"4XX": {"model": AnthropicError}, 503: {"model": AnthropicError}},
)


@router.post("", responses=describe_responses(MessageReply))
async def create_message(request: MessagesRequest, context: Context) -> Response:
    """Answer a conversation in Anthropic's shapes, streamed or whole."""
    context.param_names = PARAM_NAMES
    neutral = await context.translate(request.to_request)

    async def write() -> Response:
        reply = await context.gateway.answer(neutral, context.lifetime)
        length = context.gateway.catalogue.max_model_len(reply.model)
        writer = MessageWriter(request, reply, length)
        if request.stream:
            return EventStream(writer.stream, writer.write_failure, writer.keep_alive)
        return JsonReply(await writer.write_whole())

    return await respond(neutral, context, write, MessageWriter.write_failure)


@router.post("/count_tokens")
async def count_tokens(request: CountTokensRequest, context: Context) -> TokenCount:
    """Count the tokens of a conversation's prompt, images included, without waking the model."""
    context.param_names = PARAM_NAMES
    _, prepared = await context.gateway.preview(
        await context.translate(request.to_request), context.lifetime
    )
    original = None
    if request.context_management:
        cleared = sum(edit.tokens for edit in prepared.applied_edits)
        original = OriginalCount(original_input_tokens=prepared.tokens + cleared)
    return TokenCount(input_tokens=prepared.tokens, context_management=original)


ANTHROPIC = ApiProtocol([router], PREFIX, make_envelope, [f"{PREFIX}/count_tokens"])
