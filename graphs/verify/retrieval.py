"""What a model that embeds or reranks is asked. Each check gives a line to show for its answer."""

import math
from collections.abc import Awaitable, Callable
from typing import Any

from pydantic import BaseModel, Field, FiniteFloat

from graphs.verify import samples
from graphs.verify.client import Client
from graphs.verify.replies import Card, CheckFailed

QUERY = "What is the capital of France?"
TEXTS = [
    "Bread rises because yeast turns its sugars into gas, which the dough then traps.",
    "Paris is the capital of France.",
]
# In 16 bits, a result depends on its batch by about a tenth of this.
TOLERANCE = 0.05


class WireEmbedding(BaseModel):
    index: int
    embedding: list[FiniteFloat] = Field(min_length=1)


class Embeddings(BaseModel):
    model: str
    data: list[WireEmbedding]


class WireRanked(BaseModel):
    index: int
    relevance_score: FiniteFloat


class WireRanking(BaseModel):
    model: str
    results: list[WireRanked]


async def fetch_vectors(client: Client, card: Card, inputs: list[Any]) -> list[list[float]]:
    body = {"model": card.id, "input": inputs, "truncate": True}
    reply = await client.post("/v1/embeddings", body, Embeddings)
    _require_one_each(card, reply.model, [item.index for item in reply.data], len(inputs))
    if len({len(item.embedding) for item in reply.data}) > 1:
        raise CheckFailed("the vectors differ in length")
    return [item.embedding for item in reply.data]


async def fetch_scores(client: Client, card: Card, documents: list[str]) -> list[float]:
    """Returns the scores in the order of `documents`."""
    body = {"model": card.id, "query": QUERY, "documents": documents, "truncate": True}
    reply = await client.post("/v1/rerank", body, WireRanking)
    by_index = {result.index: result.relevance_score for result in reply.results}
    _require_one_each(card, reply.model, sorted(r.index for r in reply.results), len(documents))
    if list(by_index.values()) != sorted(by_index.values(), reverse=True):
        raise CheckFailed("the results are not in order of score")
    return [by_index[index] for index in range(len(documents))]


async def embed(client: Client, card: Card) -> str:
    other, together = await fetch_vectors(client, card, TEXTS)
    (alone,) = await fetch_vectors(client, card, TEXTS[1:])
    if other == together:
        raise CheckFailed("two different texts have the same vector")
    if len(alone) != len(together) or math.dist(alone, together) > TOLERANCE * math.hypot(*alone):
        raise CheckFailed("a text's vector changes with the texts that are sent beside it")
    return f"{len(alone)} dimensions"


async def photo(client: Client, card: Card) -> str:
    image, text = await fetch_vectors(
        client, card, [{"image": samples.make_photo()}, "A red ball on grass."]
    )
    if image == text:
        raise CheckFailed("the photo and its caption have the same vector")
    return f"{len(image)} dimensions"


async def rerank(client: Client, card: Card) -> str:
    other, together = await fetch_scores(client, card, TEXTS)
    (alone,) = await fetch_scores(client, card, TEXTS[1:])
    if other == together:
        raise CheckFailed("two different documents have the same score")
    if not math.isclose(alone, together, rel_tol=TOLERANCE, abs_tol=TOLERANCE):
        raise CheckFailed("a document's score changes with the documents that are sent beside it")
    return TEXTS[together > other]


def choose_checks(card: Card) -> dict[str, Callable[[Client, Card], Awaitable[str]]]:
    """Returns the checks by name. There are none for a model that generates."""
    checks = {"embed": [embed], "rerank": [rerank]}.get(card.task or "", [])
    if card.task == "embed" and "image" in (card.input_modalities or ()):
        checks.append(photo)
    return {check.__name__: check for check in checks}


def _require_one_each(card: Card, model: str, indices: list[int], count: int) -> None:
    card.require_own(model)
    if indices != list(range(count)):
        raise CheckFailed(f"{count} inputs got results with the indices {indices}")
