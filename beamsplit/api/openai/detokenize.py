"""`POST /detokenize`: token ids to text."""

import asyncio

from fastapi import APIRouter
from pydantic import BaseModel

from beamsplit.api.http.body import BodyRoute
from beamsplit.api.http.exchange import CurrentExchange, CurrentGateway
from beamsplit.api.openai.wire import TokenId, Wire
from beamsplit.pipeline.routes.token_ids import check_read_alike
from beamsplit.pipeline.sampling import check_token_ids

router = APIRouter(route_class=BodyRoute)


class DetokenizeRequest(Wire):
    model: str = "auto"
    tokens: list[TokenId]


class Detokenized(BaseModel):
    prompt: str


@router.post("/detokenize")
async def detokenize(
    request: DetokenizeRequest, gateway: CurrentGateway, exchange: CurrentExchange
) -> Detokenized:
    """Turn token ids into text, with special tokens spelt out, without waking the model."""
    model = await gateway.pick(request.model, [], exchange)
    catalogue = gateway.catalogue_for(exchange)
    await check_read_alike(catalogue, request.model, {"tokens": request.tokens})
    check_token_ids(request.tokens, model, "tokens")
    return Detokenized(prompt=await asyncio.to_thread(model.prompter.decode, request.tokens))
