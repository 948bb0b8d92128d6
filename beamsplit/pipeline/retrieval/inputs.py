"""Turns a request's texts into inputs that fit the model, or says which one does not."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from beamsplit.errors import InvalidRequest, quoted
from beamsplit.generation import PoolingInput
from beamsplit.pipeline.models import PoolingModel
from beamsplit.pipeline.retrieval.request import EmbedRequest, Passage, RerankRequest, Truncation
from beamsplit.prompts.passages import NO_FRAME, Frame, Ids

# No real text has tokens this long on average, so what lies beyond is never tokenised.
CHARACTERS_PER_TOKEN = 64
# These bound the time and the memory that one request can take at the ingress.
MAX_CHARACTERS = 8_000_000
MAX_TOKENS = 2_000_000
ROLE_PROMPTS = {"query": ("query",), "document": ("document", "passage", "corpus")}
ASK_TO_TRUNCATE = "Shorten it, or set truncate to true."


@dataclass(frozen=True)
class Limit:
    """The most tokens that one input may have, and what happens to the rest."""

    model: PoolingModel
    truncation: Truncation

    @property
    def tokens(self) -> int:
        context = self.model.checkpoint.max_model_len
        return min(context, self.truncation.max_tokens or context)

    def room(self, reserved: int) -> int:
        """What is left for the client's text."""
        if reserved >= self.tokens:
            raise InvalidRequest(
                f"truncate_prompt_tokens is {self.tokens}, but model {self.model.name!r} adds "
                f"{reserved} tokens of its own to each input.",
                "truncate_prompt_tokens",
            )
        return self.tokens - reserved

    def clipped(self, text: str, param: str, may_cut: bool) -> str:
        most = self.model.checkpoint.max_model_len * CHARACTERS_PER_TOKEN
        if len(text) > most and not may_cut:
            raise self.exceeded(f"{param} has {len(text):,} characters", param)
        return text[-most:] if self.truncation.side == "left" else text[:most]

    def cut(self, ids: Ids, count: int, kept: int = 0) -> Ids:
        """The first `kept` tokens are a prompt, which stays whichever end is cut."""
        if len(ids) <= count or self.truncation.side == "right":
            return ids[:count]
        kept = min(kept, count)
        return ids[:kept] + ids[len(ids) - count + kept :]

    def exceeded(self, what: str, param: str, advice: str = ASK_TO_TRUNCATE) -> InvalidRequest:
        message = f"{what}; model {self.model.name!r} holds {self.tokens:,} tokens. {advice}"
        return InvalidRequest(message, param, "context_length_exceeded")


def embedding_inputs(
    model: PoolingModel, request: EmbedRequest, passages: Sequence[Passage]
) -> list[PoolingInput]:
    limit, may_cut = Limit(model, request.truncation), request.truncation.allowed
    tokenizer, prompt = model.tokenizer, _prompt(model, request)
    contents = [
        limit.clipped(content, param, may_cut) if isinstance(content, str) else content
        for content, param in passages
    ]
    _check_characters(sum(map(len, contents)), "input")

    def each() -> Iterator[PoolingInput]:
        for content, (_, param) in zip(contents, passages, strict=True):
            frame = NO_FRAME if request.add_special_tokens is False else tokenizer.frame
            if isinstance(content, str):
                ids, lead = tokenizer.encode(content, prompt), prompt
            else:
                ids, lead = _own_ids(model, request, content, frame, param), ""
            if not (tokens := len(ids) + len(frame)):
                raise InvalidRequest(f"{param} is empty.", param)
            if tokens > limit.tokens:
                if not may_cut:
                    raise limit.exceeded(f"{param} has {tokens:,} tokens", param)
                kept = tokenizer.prompt_tokens(lead)
                ids = limit.cut(ids, limit.room(len(frame) + kept) + kept, kept)
            yield tokenizer.single(ids, frame, lead)

    return _bounded(each(), "input")


def rerank_inputs(model: PoolingModel, request: RerankRequest) -> list[PoolingInput]:
    limit, may_cut = Limit(model, request.truncation), request.truncation.allowed
    tokenizer, prompt = model.tokenizer, model.checkpoint.pooling.default_prompt
    room, kept = limit.room(len(tokenizer.frame)), tokenizer.prompt_tokens(prompt)
    text = limit.clipped(request.query, "query", may_cut or bool(request.max_query_tokens))
    query = tokenizer.encode(text, prompt)
    query = limit.cut(query, request.max_query_tokens or len(query), kept)
    if len(query) >= room and not may_cut:
        raise limit.exceeded(f"query has {len(query):,} tokens, and leaves no room", "query")
    may_cut_documents = may_cut or bool(request.max_document_tokens)
    documents = [
        limit.clipped(document, f"documents[{index}]", may_cut_documents)
        for index, document in enumerate(request.documents)
    ]
    _check_characters(sum(map(len, documents)), "documents")

    def each() -> Iterator[PoolingInput]:
        for index, text in enumerate(documents):
            document = tokenizer.encode(text)
            document = limit.cut(document, request.max_document_tokens or len(document))
            if len(query) + len(document) > room and not may_cut_documents:
                tokens = len(query) + len(document) + len(tokenizer.frame)
                param = f"documents[{index}]"
                advice = "Shorten it, or set max_tokens_per_doc or truncate."
                raise limit.exceeded(f"{param} and the query have {tokens:,} tokens", param, advice)
            share = _query_share(len(query), len(document), room) if may_cut else len(query)
            yield tokenizer.pair(limit.cut(query, share, kept), limit.cut(document, room - share))

    return _bounded(each(), "documents")


def _query_share(query: int, document: int, room: int) -> int:
    """The longer of the two is cut first, as in transformers. It also gets the odd token."""
    half = (room + (query > document)) // 2
    return min(query, max(half, room - document))


def _prompt(model: PoolingModel, request: EmbedRequest) -> str:
    pooling = model.checkpoint.pooling
    if (name := request.prompt_name) is not None:
        if name not in pooling.prompts:
            known = ", ".join(pooling.prompts) or "none"
            message = f"prompt_name is {quoted(name)}; the prompts of {model.name!r} are: {known}."
            raise InvalidRequest(message, "prompt_name")
        return pooling.prompts[name]
    if request.role:
        return next(filter(None, map(pooling.prompts.get, ROLE_PROMPTS[request.role])), "")
    return pooling.default_prompt


def _own_ids(model: PoolingModel, request: EmbedRequest, ids: Ids, frame: Frame, param: str) -> Ids:
    """A client's token ids, without their frame. Ids from another tokenizer mostly lack it."""
    advice = (
        "They must come from this model's tokenizer. LangChain sends OpenAI's ids unless "
        "check_embedding_ctx_length is False."
    )
    if (highest := max(ids, default=0)) >= (size := model.checkpoint.vocab_size):
        problem = f"{param} has the token id {highest:,}, and those of {model.name!r} end at"
        raise InvalidRequest(f"{problem} {size - 1:,}. {advice}", param)
    if request.add_special_tokens:
        return ids
    if not frame.surrounds(ids):
        expected = ", ".join(map(str, (*frame.before, "...", *frame.after)))
        raise InvalidRequest(
            f"{param} must have the form [{expected}], unless add_special_tokens is set. {advice}",
            param,
        )
    return frame.inside(ids)


def _check_characters(characters: int, param: str) -> None:
    if characters > MAX_CHARACTERS:
        message = f"{param} has {characters:,} characters in all; the limit is {MAX_CHARACTERS:,}."
        raise InvalidRequest(f"{message} Send it in several requests.", param)


def _bounded(inputs: Iterator[PoolingInput], param: str) -> list[PoolingInput]:
    taken, tokens = [], 0
    for item in inputs:
        taken.append(item)
        if (tokens := tokens + item.tokens) > MAX_TOKENS:
            message = f"{param} needs over {MAX_TOKENS:,} tokens in all, which is the limit."
            raise InvalidRequest(f"{message} Send it in several requests.", param)
    return taken
