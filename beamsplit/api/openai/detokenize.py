"""`POST /detokenize`: token ids to text."""

import asyncio

from fastapi import APIRouter
from pydantic import BaseModel

from beamsplit.api.http.body import BodyRoute
from beamsplit.api.http.context import Context
from beamsplit.api.openai.wire import Wire
from beamsplit.pipeline.request import Request
from beamsplit.pipeline.resolution.token_ids import require_same_tokens
from beamsplit.pipeline.sampling import check_token_ids
from beamsplit.settings.sampling import TokenId

router = APIRouter(route_class=BodyRoute)


class DetokenizeRequest(Wire):
    model: str = "auto"
    tokens: list[TokenId]


class Detokenized(BaseModel):
    prompt: str


@router.post("/detokenize")
async def detokenize(request: DetokenizeRequest, context: Context) -> Detokenized:
    """Turn token ids into text, with special tokens spelt out, without waking the model."""
    gateway = context.gateway
    model = await gateway.resolver.pick(Request((), request.model), context.lifetime)
    names = gateway.resolver.names_for(context.caller)
    await require_same_tokens(gateway.catalogue, names, request.model, {"tokens": request.tokens})
    check_token_ids(request.tokens, model, "tokens")
    return Detokenized(prompt=await asyncio.to_thread(model.prompter.decode, request.tokens))
