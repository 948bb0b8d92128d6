"""`POST /v1/completions`: raw prompts in, their continuations out."""

from collections.abc import Callable, Iterator, Sequence
from functools import partial
from itertools import accumulate, chain, islice
from typing import Annotated, Any

from fastapi import APIRouter, Response
from pydantic import Field

from beamsplit.api.http.answers import describe_responses, respond
from beamsplit.api.http.body import BodyRoute
from beamsplit.api.http.context import Context
from beamsplit.api.http.sse import EventStream, Json, JsonReply, Write
from beamsplit.api.openai.choices import ChoicesRequest, list_choices
from beamsplit.api.openai.chunks import stream_chunks
from beamsplit.api.openai.logprobs import IMPOSSIBLE, TokenText
from beamsplit.api.openai.shapes import Completion
from beamsplit.api.openai.wire import MAX_CHOICES, MAX_TOP_LOGPROBS, Unsupported, refuse
from beamsplit.errors import InvalidRequest
from beamsplit.generation import Logprob
from beamsplit.pipeline.reply import Choice, Reply, Update
from beamsplit.settings.sampling import TokenId

NO_SUFFIX = "text cannot be inserted; write the model's own fill-in-the-middle tokens in prompt"

router = APIRouter(route_class=BodyRoute)


class CompletionRequest(ChoicesRequest):
    prompt: str | list[TokenId] | list[str | list[TokenId]] = Field(
        description="Text or token ids, or a list of either."
    )
    max_tokens: int = Field(default=16, ge=0, lt=2**31, description="0 only reads the prompt.")
    logprobs: int | None = Field(default=None, ge=0, le=MAX_TOP_LOGPROBS)
    echo: bool = Field(default=False, description="Put the prompt before its continuation.")
    suffix: Annotated[Unsupported, refuse(NO_SUFFIX, unless=("",))] = None

    def alternatives(self) -> int | None:
        return self.logprobs

    def read_fields(self) -> dict[str, Any]:
        fields = super().read_fields()
        fields["raw_output"] = self.output()
        if self.echo and self.logprobs is not None:
            fields["prompt_logprobs"] = max(self.logprobs, self.prompt_logprobs or 0)
        return fields

    def prompts(self) -> list[str | list[int]]:
        is_batch = any(isinstance(first, str | list) for first in self.prompt[:1])
        prompts: Any = self.prompt if is_batch and isinstance(self.prompt, list) else [self.prompt]
        if (choices := len(prompts) * self.n) > MAX_CHOICES:
            raise InvalidRequest(
                f"{len(prompts)} prompts with n = {self.n} make {choices} choices; "
                f"the limit is {MAX_CHOICES}.",
                "prompt",
            )
        return list(prompts)


@router.post("/v1/completions", responses=describe_responses(Completion))
async def complete(request: CompletionRequest, context: Context) -> Response:
    """Continue text or token ids, with no chat template, streamed or whole."""
    context.param_names = {"messages": "prompt"}
    if request.prompt_logprobs is None:
        context.param_names["prompt_logprobs"] = "echo"
    neutral = request.to_request(tuple(request.prompts()))

    async def write() -> Response:
        reply = await context.gateway.answer(neutral, context.lifetime)
        writer = CompletionWriter(request, reply, await TokenText.wanted_by(request, reply.model))
        if request.stream:
            return EventStream(writer.stream)
        return JsonReply(await writer.write_whole())

    return await respond(neutral, context, write)


class CompletionWriter:
    def __init__(self, request: CompletionRequest, reply: Reply, tokens: TokenText | None) -> None:
        self._head = request.write_head("cmpl-", reply) | {"object": "text_completion"}
        self._request, self._reply = request, reply
        self._inputs = [item for item in reply.inputs for _ in range(request.n)]
        self._offsets = [len(item.prompt.text) for item in self._inputs]
        self._tokens = tokens

    async def write_whole(self) -> Json:
        write = partial(self._write_choice, opening=True)
        choices = list_choices(write, await self._reply.whole(), self._reply)
        return {**self._head, "choices": choices, "usage": self._reply.usage()}

    async def stream(self, write: Write) -> None:
        await stream_chunks(self._request, self._reply, write, self._head, self._write_chunks)

    def _write_chunks(self, update: Update, opening: bool) -> Iterator[Json]:
        piece = Choice()
        piece.add(update)
        yield self._write_choice(update.choice, piece, opening)

    def _write_choice(self, index: int, choice: Choice, opening: bool) -> Json:
        request, item = self._request, self._inputs[index]
        echoes = opening and request.echo
        written: Json = {
            "index": index,
            "text": item.prompt.text + choice.content if echoes else choice.content,
            "logprobs": self._write_logprobs(index, choice, echoes),
            "finish_reason": choice.finish,
        }
        if choice.finish:
            written["stop_reason"] = request.stop_reason(choice)
        if request.return_token_ids:
            written["token_ids"] = choice.token_ids
            if opening:
                written["prompt_token_ids"] = item.token_ids
        if self._tokens and (count := request.prompt_logprobs) is not None:
            written["prompt_logprobs"] = self._tokens.write_ranked(choice.prompt_logprobs, count)
        return written

    def _write_logprobs(self, index: int, choice: Choice, echoes: bool) -> Json | None:
        if (tokens := self._tokens) is None or (count := self._request.logprobs) is None:
            return None
        item, own, start = self._inputs[index], choice.logprobs, self._offsets[index]
        echoed = item.token_ids if echoes else ()
        # Nothing comes before the prompt's first token, so it has no score.
        unscored, scored = ([None], choice.prompt_logprobs) if echoes else ([], [])

        def list_ids() -> Iterator[int]:
            return (each.token_id for each in own)

        if self._request.stream:
            self._offsets[index] += sum(tokens.count_characters(list_ids()))
        columns: dict[str, Callable[[], Iterator[Any]]] = {
            "tokens": lambda: map(tokens.name, chain(echoed, list_ids())),
            "token_logprobs": lambda: chain(
                unscored, (max(each.logprob, IMPOSSIBLE) for each in chain(scored, own))
            ),
            "top_logprobs": lambda: chain(
                unscored,
                (_write_scores(tokens, each, count) for each in scored),
                (_write_scores(tokens, each) for each in own),
            ),
            "text_offset": lambda: chain(
                _find_prompt_offsets(tokens, echoed, item.prompt.text),
                accumulate(tokens.count_characters(list_ids()), initial=start),
            ),
        }
        length = len(echoed) + len(own)
        return {name: tokens.make_list(make, length) for name, make in columns.items()}


def _write_scores(tokens: TokenText, own: Logprob, count: int | None = None) -> Json:
    """Writes a token's alternatives.

    The token itself is always among them, as it is in OpenAI's replies."""
    pairs = (*own.alternatives[:count], (own.token_id, own.logprob))
    return {tokens.name(token_id): max(logprob, IMPOSSIBLE) for token_id, logprob in pairs}


def _find_prompt_offsets(tokens: TokenText, token_ids: Sequence[int], text: str) -> Iterator[int]:
    """Finds where each of the prompt's tokens starts in its text.

    Offsets are counted from the end, because the text lacks a BOS that the tokenizer added."""
    lengths = list(tokens.count_characters(token_ids))
    starts = accumulate(lengths, initial=len(text) - sum(lengths))
    return (max(0, start) for start in islice(starts, len(lengths)))
