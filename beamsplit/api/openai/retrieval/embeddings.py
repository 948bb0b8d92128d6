"""`POST /v1/embeddings`: texts, token ids or images in, a vector for each out."""

from collections.abc import Iterator
from typing import Annotated, Literal

import numpy as np
import pybase64
from fastapi import APIRouter, Response
from pydantic import AliasChoices, BaseModel, Field

from beamsplit.api.http.body import BodyRoute
from beamsplit.api.http.context import Context
from beamsplit.api.http.pieces import make_list
from beamsplit.api.http.sse import Json, JsonReply
from beamsplit.api.openai.fields.parts import MediaUrl
from beamsplit.api.openai.retrieval.pooling import (
    FEW_ENOUGH,
    PoolingBody,
    PoolingUsage,
    write_usage,
)
from beamsplit.api.openai.wire import Unsupported, Wire, refuse
from beamsplit.errors import InvalidRequest
from beamsplit.generation import MediaPart
from beamsplit.pipeline.resolution.files import explain_missing_file, make_file_source
from beamsplit.pipeline.retrieval.request import EmbedRequest, Passage
from beamsplit.pipeline.retrieval.vectors import PoolingResult
from beamsplit.settings.sampling import Count, TokenId

InputType = Literal[
    "query",
    "search_query",
    "document",
    "search_document",
    "passage",
    "classification",
    "clustering",
]
# Strict, or the text "7" in a list would be read as a token id.
TokenIds = Annotated[list[Annotated[TokenId, Field(strict=True)]], Field(fail_fast=True)]
ONLY_FLOAT32 = "vectors are sent as little-endian float32"
ONE_BY_ONE = "each input is read by itself"
# About how long writing one number takes.
NUMBER_S = {"float": 3e-8, "base64": 3e-9}

router = APIRouter(route_class=BodyRoute)


class Item(Wire):
    """A text or an image, as Jina's clients send one, or as a chat's content part."""

    text: str | None = None
    image: str | None = None
    image_url: MediaUrl | str | None = None
    file_id: str | None = None

    def read(self, param: str) -> Passage | MediaPart:
        url = self.image_url.url if isinstance(self.image_url, MediaUrl) else self.image_url
        if self.file_id and not (url := url or make_file_source(self.file_id)):
            raise explain_missing_file(self.file_id, param)
        if (source := url or self.image) and not self.text:
            return MediaPart("image", source, param)
        if source or self.text is None:
            raise InvalidRequest(f"{param} must have either text or an image.", param)
        return Passage(self.text, param)


class ImageMessage(Wire):
    content: Annotated[list[Item], Field(max_length=2)]


class EmbeddingBody(PoolingBody):
    input: Annotated[
        str | TokenIds | Item | Annotated[list[str | TokenIds | Item], Field(fail_fast=True)],
        FEW_ENOUGH,
    ] = Field(default=[], description="A text, token ids or an image, or a list of them.")
    messages: Annotated[list[ImageMessage], Field(max_length=1)] = Field(
        default=[], description="One image in place of `input`, as vLLM's clients send it."
    )
    # The other spellings are Jina's, Voyage's and those of vLLM's older releases.
    encoding_format: Literal["float", "base64"] = Field(
        default="float", validation_alias=AliasChoices("encoding_format", "embedding_type")
    )
    dimensions: Count | None = Field(
        default=None,
        validation_alias=AliasChoices("dimensions", "output_dimension"),
        description="Keep this many of each vector.",
    )
    input_type: InputType | None = Field(
        default=None, description="Use the checkpoint's prompt for that use."
    )
    use_activation: bool | None = Field(
        default=None,
        validation_alias=AliasChoices("use_activation", "normalize", "normalized"),
        description="Whether to normalise.",
    )
    task: Annotated[Unsupported, refuse("send input_type or prompt_name")] = None
    late_chunking: Annotated[Unsupported, refuse(ONE_BY_ONE, unless=(False,))] = None
    output_dtype: Annotated[Unsupported, refuse(ONLY_FLOAT32, unless=("float",))] = None
    add_special_tokens: bool | None = None
    embed_dtype: Annotated[Unsupported, refuse(ONLY_FLOAT32, unless=("float32",))] = None
    endianness: Annotated[Unsupported, refuse(ONLY_FLOAT32, unless=("native", "little"))] = None

    def to_request(self) -> EmbedRequest:
        inputs = [self._read_image()] if self.messages else list(self._read_inputs())
        if not inputs:
            raise InvalidRequest("input must have at least one text or image.", "input")
        return EmbedRequest(
            self.model,
            inputs,
            self.truncation(),
            self.dimensions,
            self.use_activation,
            self.prompt_name,
            self.input_type,
            self.add_special_tokens,
            self.chat_template_kwargs,
        )

    def _read_inputs(self) -> Iterator[Passage | MediaPart]:
        if not isinstance(self.input, list):
            yield _read(self.input, "input")
        elif ids := [item for item in self.input if isinstance(item, int)]:
            yield _read(ids, "input")
        else:
            for index, item in enumerate(self.input):
                assert not isinstance(item, int)
                yield _read(item, f"input[{index}]")

    def _read_image(self) -> Passage | MediaPart:
        parts = [part.read("messages[0].content") for part in self.messages[0].content]
        images = [part for part in parts if isinstance(part, MediaPart)]
        has_text = any(part.content for part in parts if isinstance(part, Passage))
        if len(images) != 1 or has_text or self.input:
            advice = "Send text, or several images, in input."
            raise InvalidRequest(f"messages takes one image and nothing else. {advice}", "messages")
        return images[0]


class Embedding(BaseModel):
    object: Literal["embedding"]
    index: int
    embedding: list[float] | str


class EmbeddingList(BaseModel):
    object: Literal["list"]
    model: str
    data: list[Embedding]
    usage: PoolingUsage


@router.post("/v1/embeddings", response_model=EmbeddingList)
async def embeddings(body: EmbeddingBody, context: Context) -> Response:
    """Give a vector for each text or image."""
    pooled = await context.gateway.pool(body.to_request(), context.lifetime)
    return JsonReply(_write_reply(pooled, body.encoding_format))


def _read(item: str | list[int] | Item, param: str) -> Passage | MediaPart:
    if isinstance(item, Item):
        return item.read(param)
    return Passage(item if isinstance(item, str) else tuple(item), param)


def _write_reply(pooled: PoolingResult, encoding: str) -> Json:
    rows, is_base64 = np.ascontiguousarray(pooled.values, "<f4"), encoding == "base64"

    def list_embeddings() -> Iterator[Json]:
        for index, row in enumerate(rows):
            vector = pybase64.b64encode_as_string(row.data) if is_base64 else row
            yield {"object": "embedding", "index": index, "embedding": vector}

    return {
        "object": "list",
        "model": pooled.model,
        "data": make_list(list_embeddings, len(rows), NUMBER_S[encoding] * rows.shape[1]),
        "usage": write_usage(pooled.tokens),
    }
