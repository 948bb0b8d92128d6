"""The routes that take a chat request."""

import asyncio

from fastapi import APIRouter, Response
from pydantic import BaseModel, Field

from beamsplit.api.http.answers import answered, whole_or_streamed
from beamsplit.api.http.body import BodyRoute
from beamsplit.api.http.exchange import CurrentExchange, CurrentGateway
from beamsplit.api.http.sse import EventStream, JsonReply
from beamsplit.api.openai.chat.messages import ChatMessage
from beamsplit.api.openai.chat.request import ChatRequest
from beamsplit.api.openai.chat.writer import ChatWriter
from beamsplit.api.openai.logprobs import TokenText
from beamsplit.api.openai.shapes import ChatCompletion
from beamsplit.errors import InvalidRequest
from beamsplit.offload import offload

router = APIRouter(route_class=BodyRoute)


# PaddleMIX's documented client puts the route in its base URL as well.
@router.post("/v1/chat/completions/chat/completions", include_in_schema=False)
@router.post("/v1/chat/completions", responses=whole_or_streamed(ChatCompletion))
async def chat(
    request: ChatRequest, gateway: CurrentGateway, exchange: CurrentExchange
) -> Response:
    """Answer a conversation, with images, video and tools, streamed or whole."""
    conversation = await offload(exchange.walk_s, request.conversation)
    neutral = request.neutral(conversation)

    async def write() -> Response:
        model, reply = await gateway.answer(neutral, exchange)
        tokens = await TokenText.wanted_by(request, model)
        writer = ChatWriter(request, model.name, tokens, reply.inputs[0])
        if request.stream:
            return EventStream(writer.stream(reply))
        return JsonReply(await writer.whole(reply))

    return await answered(neutral, gateway, exchange, write)


class TokenizeRequest(ChatRequest):
    messages: list[ChatMessage] = Field(default=[], min_length=1)
    prompt: str | None = Field(default=None, description="Raw text, in place of `messages`.")
    return_token_strs: bool = False


class Tokenized(BaseModel):
    count: int
    max_model_len: int
    tokens: list[int]
    prompt: str
    media_tokens: list[int]
    token_strs: list[str] = []


@router.post("/tokenize", response_model=Tokenized)
async def tokenize(
    request: TokenizeRequest, gateway: CurrentGateway, exchange: CurrentExchange
) -> Response:
    """Show what the model would read for a chat or a raw prompt, without waking the model."""
    if bool(request.messages) == isinstance(request.prompt, str):
        raise InvalidRequest("Send either messages or prompt.", "messages")
    if isinstance(raw := request.prompt, str):
        model = await gateway.pick(request.model, [], exchange)
        prepared = await gateway.read_raw(model, raw, request.neutral((raw,)))
    else:
        conversation = await offload(exchange.walk_s, request.conversation)
        neutral = request.neutral(conversation)
        model, prepared = await gateway.preview(conversation, neutral, exchange)
    tokenized = {
        "count": prepared.tokens,
        "max_model_len": gateway.catalogue.max_model_len(model),
        "tokens": prepared.token_ids,
        "prompt": prepared.prompt.text,
        "media_tokens": [item.tokens for item in prepared.media],
    }
    if isinstance(request, TokenizeRequest) and request.return_token_strs:
        spell = model.checkpoint.tokenizer.convert_ids_to_tokens
        tokenized["token_strs"] = await asyncio.to_thread(spell, list(prepared.token_ids))
    return JsonReply(tokenized)
