"""The routes that take a chat request."""

from fastapi import APIRouter, Response
from pydantic import BaseModel

from beamsplit.api.http.body import BodyRoute
from beamsplit.api.http.exchange import CurrentExchange, CurrentGateway
from beamsplit.api.http.sse import EventStream, JsonReply
from beamsplit.api.openai.chat.request import ChatRequest
from beamsplit.api.openai.chat.writer import ChatWriter
from beamsplit.api.openai.logprobs import TokenText
from beamsplit.api.openai.shapes import ChatCompletion, whole_or_streamed

router = APIRouter(route_class=BodyRoute)


# PaddleMIX's documented client puts the route in its base URL as well.
@router.post("/v1/chat/completions/chat/completions", include_in_schema=False)
@router.post("/v1/chat/completions", responses=whole_or_streamed(ChatCompletion))
async def chat(
    request: ChatRequest, gateway: CurrentGateway, exchange: CurrentExchange
) -> Response:
    """Answer a conversation, with images, video and tools, streamed or whole."""
    model, reply = await gateway.answer(request.neutral(request.conversation()), exchange)
    writer = ChatWriter(request, model.name, await TokenText.wanted_by(request, model))
    if request.stream:
        return EventStream(writer.stream(reply))
    return JsonReply(await writer.whole(reply))


class Tokenized(BaseModel):
    count: int
    max_model_len: int
    tokens: list[int]
    prompt: str
    media_tokens: list[int]


@router.post("/tokenize", response_model=Tokenized)
async def tokenize(
    request: ChatRequest, gateway: CurrentGateway, exchange: CurrentExchange
) -> Response:
    """Show what the model would read for a chat request, without waking the model."""
    conversation = request.conversation()
    model = await gateway.pick(request.model, conversation.media_parts, exchange)
    prepared = await gateway.prepare(model, conversation, request.neutral(conversation))
    return JsonReply(
        {
            "count": prepared.tokens,
            "max_model_len": gateway.catalogue.max_model_len(model),
            "tokens": prepared.expanded_ids(model),
            "prompt": prepared.prompt.text,
            "media_tokens": [item.tokens for item in prepared.media],
        }
    )
