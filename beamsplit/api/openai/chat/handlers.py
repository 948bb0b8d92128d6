"""The endpoints that take a chat request."""

import asyncio

from fastapi import APIRouter, Response
from pydantic import BaseModel, Field

from beamsplit.api.http.answers import describe_responses, respond
from beamsplit.api.http.body import BodyRoute
from beamsplit.api.http.context import Context
from beamsplit.api.http.sse import EventStream, JsonReply
from beamsplit.api.openai.chat.messages import ChatMessage
from beamsplit.api.openai.chat.request import ChatRequest
from beamsplit.api.openai.chat.writer import ChatWriter
from beamsplit.api.openai.logprobs import TokenText
from beamsplit.api.openai.shapes import ChatCompletion
from beamsplit.errors import InvalidRequest

router = APIRouter(route_class=BodyRoute)


# PaddleMIX's documented client puts the path in its base URL as well.
@router.post("/v1/chat/completions/chat/completions", include_in_schema=False)
@router.post("/v1/chat/completions", responses=describe_responses(ChatCompletion))
async def chat(request: ChatRequest, context: Context) -> Response:
    """Answer a conversation, with images, video and tools, streamed or whole."""
    conversation = await context.translate(request.conversation)
    neutral = request.to_request(conversation)

    async def write() -> Response:
        reply = await context.gateway.answer(neutral, context.lifetime)
        writer = ChatWriter(request, reply, await TokenText.wanted_by(request, reply.model))
        if request.stream:
            return EventStream(writer.stream)
        return JsonReply(await writer.write_whole())

    return await respond(neutral, context, write)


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
async def tokenize(request: TokenizeRequest, context: Context) -> Response:
    """Show what the model would read for a chat or a raw prompt, without waking the model."""
    if bool(request.messages) == isinstance(request.prompt, str):
        raise InvalidRequest("Send either messages or prompt.", "messages")
    raw = request.prompt
    prompt = await context.translate(request.conversation) if raw is None else (raw,)
    model, prepared = await context.gateway.preview(request.to_request(prompt), context.lifetime)
    tokenized = {
        "count": prepared.tokens,
        "max_model_len": context.gateway.catalogue.max_model_len(model),
        "tokens": prepared.token_ids,
        "prompt": prepared.prompt.text,
        "media_tokens": [item.tokens for item in prepared.media],
    }
    if request.return_token_strs:
        spell = model.checkpoint.tokenizer.convert_ids_to_tokens
        tokenized["token_strs"] = await asyncio.to_thread(spell, list(prepared.token_ids))
    return JsonReply(tokenized)
