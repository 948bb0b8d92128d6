"""Embedding and reranking: pick the model, tokenise, pool on its replicas, and finish."""

from collections.abc import Iterable, Iterator, Sequence, Sized
from contextlib import ExitStack, nullcontext
from dataclasses import dataclass
from functools import partial
from itertools import chain
from typing import Literal

import numpy as np

from beamsplit.errors import ApiError, InvalidRequest
from beamsplit.generation import MediaPart, PoolingInput, Vectors
from beamsplit.offload import offload
from beamsplit.pipeline.gateway import Gateway
from beamsplit.pipeline.models import PoolingModel
from beamsplit.pipeline.queueing.tickets import Ticket
from beamsplit.pipeline.request import Exchange
from beamsplit.pipeline.retrieval.inputs import embedding_inputs, rerank_inputs
from beamsplit.pipeline.retrieval.request import EmbedRequest, Passage, RerankRequest
from beamsplit.streams import together

# About how long tokenising takes.
INPUT_S, CHARACTER_S = 5e-5, 1e-6
# A large request goes as several calls. They spread over the replicas, and leave room for others.
CALL_INPUTS = 32
CALL_TOKENS = 16_384
CALLS_AT_ONCE = 4


@dataclass(frozen=True)
class Pooled:
    model: str
    values: Vectors
    """A vector or a score for each input, in the request's order."""
    tokens: int


async def embed(gateway: Gateway, request: EmbedRequest, exchange: Exchange) -> Pooled:
    return await gateway.send(request.model, partial(_embed, gateway, request, exchange), exchange)


async def rerank(gateway: Gateway, request: RerankRequest, exchange: Exchange) -> Pooled:
    return await gateway.send(request.model, partial(_rerank, gateway, request, exchange), exchange)


async def _embed(
    gateway: Gateway, request: EmbedRequest, exchange: Exchange, name: str, held: ExitStack
) -> Pooled:
    parts = [item for item in request.inputs if isinstance(item, MediaPart)]
    passages = [item for item in request.inputs if isinstance(item, Passage)]
    model = await _pick(gateway, name, "embed", parts, exchange)
    ticket = await gateway.places.take(model.name, 1, exchange, held)
    pooling = model.checkpoint.pooling
    if (request.dimensions or 0) > model.width:
        message = f"dimensions is {request.dimensions:,}; model {model.name!r} has {model.width:,}."
        raise InvalidRequest(message, "dimensions")

    expected_s = _tokenising_s(passage.content for passage in passages)
    texts = iter(await offload(expected_s, embedding_inputs, model, request, passages))
    tier, room = gateway.media_tier(model), model.checkpoint.max_model_len
    # Each image is an input of its own, and so is prepared as a prompt's only one.
    images = chain(*await together(tier.each([part], room) for part in parts))
    inputs = [
        next(texts) if isinstance(item, Passage) else PoolingInput(image=next(images))
        for item in request.inputs
    ]
    vectors, tokens = await _pool(gateway, model, inputs, exchange, ticket)

    vectors = vectors[:, : request.dimensions or pooling.default_dimensions]
    if pooling.normalize if request.normalize is None else request.normalize:
        vectors = vectors / np.linalg.norm(vectors, axis=1, keepdims=True).clip(min=1e-12)
    return Pooled(model.name, vectors, tokens)


async def _rerank(
    gateway: Gateway, request: RerankRequest, exchange: Exchange, name: str, held: ExitStack
) -> Pooled:
    model = await _pick(gateway, name, "rerank", [], exchange)
    ticket = await gateway.places.take(model.name, 1, exchange, held)
    expected_s = _tokenising_s((request.query, *request.documents))
    inputs = await offload(expected_s, rerank_inputs, model, request)
    logits, tokens = await _pool(gateway, model, inputs, exchange, ticket)
    scores = logits[:, 0]
    if model.checkpoint.pooling.sigmoid and not request.raw_scores:
        scores = np.exp(-np.logaddexp(0, -scores))
    return Pooled(model.name, scores, tokens)


async def _pick(
    gateway: Gateway,
    requested: str,
    task: Literal["embed", "rerank"],
    parts: list[MediaPart],
    exchange: Exchange,
) -> PoolingModel:
    catalogue = gateway.catalogue_for(exchange)
    exchange.model = "" if requested == "auto" else catalogue.name_of(requested)
    model = await catalogue.pick_pooling(requested, task, parts)
    exchange.model = model.name
    return model


def _tokenising_s(texts: Iterable[Sized]) -> float:
    return sum(INPUT_S + CHARACTER_S * len(text) for text in texts)


async def _pool(
    gateway: Gateway,
    model: PoolingModel,
    inputs: Sequence[PoolingInput],
    exchange: Exchange,
    ticket: Ticket | None,
) -> tuple[Vectors, int]:
    tokens = sum(item.tokens for item in inputs)
    if ticket:
        ticket.room(tokens, 0, ("", None))
        ticket.expect(tokens)
        await ticket.reserve()
    vectors = np.empty((len(inputs), model.width), np.float32)
    calls = list(_calls(inputs))
    waiting = iter(calls)

    async def make_calls() -> None:
        for rows in waiting:
            batch = [inputs[row] for row in rows]
            call = partial(gateway.backend.pool, model.name, batch, exchange.request_id)
            async with ticket.slot() if ticket else nullcontext():
                vectors[rows] = await gateway.failover(model).retried(call)

    await together([make_calls() for _ in calls[:CALLS_AT_ONCE]])
    if not np.isfinite(vectors).all():
        raise ApiError(f"Model {model.name!r} overflowed; serve it with a wider engine_args.dtype.")
    exchange.prompt_tokens = tokens
    if tokens:
        gateway.metrics.prompt_tokens.inc(tokens, {"model": model.name})
    return vectors, tokens


def _calls(inputs: Sequence[PoolingInput]) -> Iterator[list[int]]:
    """The rows of each call. Inputs of like length go together, so that little is padded."""
    rows: list[int] = []
    tokens = 0
    for row in sorted(range(len(inputs)), key=lambda row: inputs[row].tokens):
        if rows and (len(rows) == CALL_INPUTS or tokens + inputs[row].tokens > CALL_TOKENS):
            yield rows
            rows, tokens = [], 0
        rows.append(row)
        tokens += inputs[row].tokens
    yield rows
