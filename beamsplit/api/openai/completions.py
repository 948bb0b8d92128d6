"""`POST /v1/completions`: raw prompts in, their continuations out."""

import time
from collections.abc import AsyncGenerator, Iterator, Sequence
from typing import Annotated, Any

from fastapi import APIRouter, Response
from pydantic import Field

from beamsplit.api.http.body import BodyRoute
from beamsplit.api.http.exchange import CurrentExchange, CurrentGateway
from beamsplit.api.http.sse import EventStream, JsonReply
from beamsplit.api.openai.chunks import chunk_events
from beamsplit.api.openai.logprobs import TokenText
from beamsplit.api.openai.shapes import Completion, whole_or_streamed
from beamsplit.api.openai.wire import (
    MAX_CHOICES,
    MAX_TOP_LOGPROBS,
    Count,
    GenerationRequest,
    TokenId,
    Unsupported,
    refuse,
)
from beamsplit.errors import InvalidRequest
from beamsplit.generation import Logprob
from beamsplit.pipeline.inputs import Input
from beamsplit.pipeline.reply import Choice, Reply, Update, new_id

Json = dict[str, Any]
NO_SUFFIX = "text cannot be inserted; write the model's own fill-in-the-middle tokens in prompt"

router = APIRouter(route_class=BodyRoute)


class CompletionRequest(GenerationRequest):
    prompt: str | list[TokenId] | list[str | list[TokenId]] = Field(
        description="Text or token ids, or a list of either."
    )
    max_tokens: Count = 16
    logprobs: int | None = Field(default=None, ge=0, le=MAX_TOP_LOGPROBS)
    echo: bool = Field(default=False, description="Put the prompt before its continuation.")
    suffix: Annotated[Unsupported, refuse(NO_SUFFIX, unless=("",))] = None

    def alternatives(self) -> int | None:
        return self.logprobs

    def prompts(self) -> list[str | list[int]]:
        if self.echo and self.logprobs is not None:
            message = "echo cannot be used with logprobs: a prompt's own tokens are not scored."
            raise InvalidRequest(message, "echo")
        is_batch = any(isinstance(first, str | list) for first in self.prompt[:1])
        prompts: Any = self.prompt if is_batch and isinstance(self.prompt, list) else [self.prompt]
        if (choices := len(prompts) * self.n) > MAX_CHOICES:
            raise InvalidRequest(
                f"{len(prompts)} prompts with n = {self.n} make {choices} choices; "
                f"the limit is {MAX_CHOICES}.",
                "prompt",
            )
        return list(prompts)


@router.post("/v1/completions", responses=whole_or_streamed(Completion))
async def complete(
    request: CompletionRequest, gateway: CurrentGateway, exchange: CurrentExchange
) -> Response:
    """Continue text or token ids, with no chat template, streamed or whole."""
    exchange.spellings = {"messages": "prompt"}
    model, reply = await gateway.answer(request.neutral(tuple(request.prompts())), exchange)
    tokens = await TokenText.wanted_by(request, model)
    writer = CompletionWriter(request, model.name, reply.inputs, tokens)
    if request.stream:
        return EventStream(writer.stream(reply))
    return JsonReply(await writer.whole(reply))


class CompletionWriter:
    def __init__(
        self,
        request: CompletionRequest,
        model: str,
        inputs: Sequence[Input],
        tokens: TokenText | None,
    ) -> None:
        self._head = {
            "id": new_id("cmpl-"),
            "object": "text_completion",
            "created": int(time.time()),
            "model": model,
        }
        self._request = request
        self._prompts = [item.prompt.text for item in inputs for _ in range(request.n)]
        self._offsets = [len(prompt) for prompt in self._prompts]
        self._tokens = tokens

    async def whole(self, reply: Reply) -> Json:
        folded = await reply.whole()
        choices = [self._choice(i, choice, opening=True) for i, choice in enumerate(folded)]
        return {**self._head, "choices": choices, "usage": reply.usage()}

    def stream(self, reply: Reply) -> AsyncGenerator[bytes]:
        include_usage = self._request.stream_options.include_usage
        return chunk_events(reply, self._head, self._chunks, include_usage)

    def _chunks(self, update: Update, opening: bool) -> Iterator[Json]:
        piece = Choice()
        piece.add(update)
        yield self._choice(update.choice, piece, opening)

    def _choice(self, index: int, choice: Choice, opening: bool) -> Json:
        echo = self._prompts[index] if opening and self._request.echo else ""
        return {
            "index": index,
            "text": echo + choice.content,
            "logprobs": self._logprobs(index, choice.logprobs),
            "finish_reason": choice.finish,
        }

    def _logprobs(self, index: int, logprobs: Sequence[Logprob]) -> Json | None:
        if self._tokens is None:
            return None
        entries = [self._tokens.entry(logprob) for logprob in logprobs]
        return {
            "tokens": [entry["token"] for entry in entries],
            "token_logprobs": [entry["logprob"] for entry in entries],
            # The chosen token is always among them, as it is in OpenAI's replies.
            "top_logprobs": [
                {token["token"]: token["logprob"] for token in (*entry["top_logprobs"], entry)}
                for entry in entries
            ],
            "text_offset": [self._advance(index, entry["bytes"]) for entry in entries],
        }

    def _advance(self, index: int, token: list[int]) -> int:
        """Where a token starts. It may hold part of a character, so only first bytes count."""
        start = self._offsets[index]
        self._offsets[index] += sum(byte & 0xC0 != 0x80 for byte in token)
        return start
