"""Rerank, in the shape that Cohere's, Jina's and vLLM's clients share."""

from typing import Annotated, Any, ClassVar

from fastapi import APIRouter, Response
from pydantic import AliasChoices, BaseModel, Field

from beamsplit.api.http.body import BodyRoute
from beamsplit.api.http.context import Context
from beamsplit.api.http.sse import JsonReply
from beamsplit.api.openai.retrieval.pooling import (
    FEW_ENOUGH,
    PoolingBody,
    PoolingUsage,
    write_usage,
)
from beamsplit.api.openai.wire import Unsupported, refuse
from beamsplit.errors import InvalidRequest, quote
from beamsplit.pipeline.reply import make_id
from beamsplit.pipeline.retrieval.request import RerankRequest

# vLLM's clients send 0 for no limit.
Limit = Annotated[int, Field(ge=0, lt=2**31)]
MAX_INSTRUCTION = 100_000
NO_CHUNKS = "a document is scored in one piece; split it yourself, or set max_tokens_per_doc"
NEEDS_FRAME = "a cross-encoder needs them to tell the query from the document"

router = APIRouter(route_class=BodyRoute)


class RerankBody(PoolingBody):
    query: str
    documents: Annotated[list[str | dict[str, Any]], FEW_ENOUGH] = Field(
        min_length=1, fail_fast=True, description="Texts, or objects that hold them."
    )
    top_n: Limit = Field(
        default=0,
        validation_alias=AliasChoices("top_n", "top_k"),
        description="Give only this many of the best. Default: all.",
    )
    return_documents: bool = True
    rank_fields: list[str] = Field(
        default=["text"], min_length=1, max_length=32, description="What to read in an object."
    )
    max_tokens_per_query: Limit = 0
    max_tokens_per_doc: Limit = Field(default=0, description="Cut to this, or to what fits.")
    use_activation: bool | None = Field(
        default=None, description="True gives scores from 0 to 1, and false gives logits."
    )
    instruction: str = Field(
        default="",
        max_length=MAX_INSTRUCTION,
        validation_alias=AliasChoices("instruction", "instruct"),
        description="What makes a document relevant, for a model that can be told.",
    )
    raw_scores: Annotated[Unsupported, refuse("send use_activation: false", unless=(False,))] = None
    add_special_tokens: Annotated[Unsupported, refuse(NEEDS_FRAME, unless=(True,))] = None
    max_chunks_per_doc: Annotated[Unsupported, refuse(NO_CHUNKS, unless=(1,))] = None

    cuts_by_default: ClassVar[bool] = False

    def to_request(self) -> RerankRequest:
        return RerankRequest(
            self.model,
            self.query,
            [self._read_text(index) for index in range(len(self.documents))],
            self.truncation(self.cuts_by_default),
            self.max_tokens_per_query or None,
            self.max_tokens_per_doc or None,
            self.use_activation,
            self.prompt_name,
            self.instruction,
            self.chat_template_kwargs,
        )

    def _read_text(self, index: int) -> str:
        if isinstance(document := self.documents[index], str):
            return document
        for name in self.rank_fields:
            if not isinstance(document.get(name), str):
                param = f"documents[{index}]"
                advice = "Send a string, or name its fields in rank_fields."
                raise InvalidRequest(f"{param} has no text in {quote(name)}. {advice}", param)
        return "\n".join(document[name] for name in dict.fromkeys(self.rank_fields))


class RerankBodyV2(RerankBody):
    """With Cohere's defaults."""

    return_documents: bool = False
    use_activation: bool | None = Field(default=True, description="False gives logits.")
    cuts_by_default = True


class RankedDocument(BaseModel):
    text: str


class Ranked(BaseModel):
    index: int
    relevance_score: float
    document: RankedDocument | None = None


class Ranking(BaseModel):
    id: str
    model: str
    results: list[Ranked]
    usage: PoolingUsage


@router.post("/rerank", include_in_schema=False)
@router.post("/v1/rerank", response_model=Ranking)
async def rank(body: RerankBody, context: Context) -> Response:
    """Order documents by how well they answer a query."""
    request = body.to_request()
    pooled = await context.gateway.pool(request, context.lifetime)
    scores = pooled.values.tolist()
    results = []
    for index in sorted(range(len(scores)), key=lambda at: -scores[at])[: body.top_n or None]:
        results.append({"index": index, "relevance_score": scores[index]})
        if body.return_documents:
            results[-1]["document"] = {"text": request.documents[index]}
    head = {"id": make_id("rerank-"), "model": pooled.model}
    return JsonReply({**head, "results": results, "usage": write_usage(pooled.tokens)})


@router.post("/v2/rerank", response_model=Ranking)
async def rank_v2(body: RerankBodyV2, context: Context) -> Response:
    """The same, with Cohere's defaults: scores from 0 to 1, long documents cut, none sent back."""
    return await rank(body, context)
