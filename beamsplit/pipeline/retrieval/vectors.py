"""Makes the inputs of a model that embeds or reranks, and finishes its raw output."""

from collections.abc import Iterable, Sized
from dataclasses import dataclass
from itertools import chain

import numpy as np

from beamsplit.errors import InvalidRequest
from beamsplit.generation import PoolingInput, Vectors
from beamsplit.pipeline.models import PoolingModel
from beamsplit.pipeline.preparation.media import MediaTier
from beamsplit.pipeline.retrieval.inputs import build_embedding_inputs, build_rerank_inputs
from beamsplit.pipeline.retrieval.request import EmbedRequest, Passage, RerankRequest
from beamsplit.prompts.passage_template import PassageTemplate
from beamsplit.runtime.offload import offload
from beamsplit.runtime.streams import run_together

# About how long tokenising takes.
INPUT_S, CHARACTER_S = 5e-5, 1e-6


@dataclass(frozen=True)
class PoolingResult:
    model: str
    values: Vectors
    """A vector or a score for each input, in the request's order."""
    tokens: int


async def prepare(
    model: PoolingModel, request: EmbedRequest | RerankRequest, tier: MediaTier
) -> list[PoolingInput]:
    if isinstance(request, RerankRequest):
        expected_s = _estimate_tokenising_s((request.query, *request.documents))
        if isinstance(model.tokenizer, PassageTemplate):
            # Each document is rendered with the query, and tokenised with it.
            expected_s += len(request.documents) * _estimate_tokenising_s(
                (request.query, request.instruction)
            )
        return await offload(expected_s, build_rerank_inputs, model, request)

    if (request.dimensions or 0) > model.width:
        message = f"dimensions is {request.dimensions:,}; model {model.name!r} has {model.width:,}."
        raise InvalidRequest(message, "dimensions")
    passages = [item for item in request.inputs if isinstance(item, Passage)]
    expected_s = _estimate_tokenising_s(passage.content for passage in passages)
    texts = iter(await offload(expected_s, build_embedding_inputs, model, request, passages))
    # Each image is an input of its own, and so is prepared as a prompt's only one.
    room = model.checkpoint.max_model_len
    images = chain(*await run_together(tier.each([part], room) for part in request.media_parts))
    return [
        next(texts) if isinstance(item, Passage) else PoolingInput(image=next(images))
        for item in request.inputs
    ]


def finish(
    model: PoolingModel, request: EmbedRequest | RerankRequest, raw: Vectors, tokens: int
) -> PoolingResult:
    """Cuts and normalises vectors, or turns logits into scores, in one way for every engine."""
    pooling = model.checkpoint.pooling
    if isinstance(request, RerankRequest):
        values = raw[:, 0]
        if pooling.sigmoid if request.sigmoid is None else request.sigmoid:
            values = np.exp(-np.logaddexp(0, -values))
    else:
        values = raw[:, : request.dimensions or pooling.default_dimensions]
        if pooling.normalize if request.normalize is None else request.normalize:
            values = values / np.linalg.norm(values, axis=1, keepdims=True).clip(min=1e-12)
    return PoolingResult(model.name, values, tokens)


def _estimate_tokenising_s(texts: Iterable[Sized]) -> float:
    return sum(INPUT_S + CHARACTER_S * len(text) for text in texts)
