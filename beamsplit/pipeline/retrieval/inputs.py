"""Turns a request's texts into inputs that fit the model, or says which one does not."""

from collections.abc import Iterator, Sequence

from beamsplit.errors import InvalidRequest
from beamsplit.generation import PoolingInput
from beamsplit.pipeline.models import PoolingModel
from beamsplit.pipeline.retrieval.limits import Limit, check_characters, collect
from beamsplit.pipeline.retrieval.prompts import choose_for_embedding, choose_for_rerank
from beamsplit.pipeline.retrieval.request import EmbedRequest, Passage, RerankRequest
from beamsplit.pipeline.retrieval.templated import TemplatedInputs
from beamsplit.prompts.passage_template import PassageTemplate
from beamsplit.prompts.passages import NO_FRAME, Frame, Ids, PassageTokenizer
from beamsplit.prompts.prompter import OPTIONS


def build_embedding_inputs(
    model: PoolingModel, request: EmbedRequest, passages: Sequence[Passage]
) -> list[PoolingInput]:
    limit = Limit.settle(model, request.truncation, request.role)
    tokenizer, prompt = model.tokenizer, choose_for_embedding(model, request)
    passages = [
        Passage(limit.clip(content, param) if isinstance(content, str) else content, param)
        for content, param in passages
    ]
    check_characters(sum(len(passage.content) for passage in passages), "input")
    if isinstance(tokenizer, PassageTemplate):
        inputs = TemplatedInputs(tokenizer, limit, prompt, request).embed(request, passages)
    else:
        _refuse_template_options(model, request)
        inputs = _frame_texts(tokenizer, limit, prompt, request, passages)
    return collect(inputs, "input")


def build_rerank_inputs(model: PoolingModel, request: RerankRequest) -> list[PoolingInput]:
    limit = Limit.settle(model, request.truncation)
    tokenizer, prompt = model.tokenizer, choose_for_rerank(model, request)
    query = limit.clip(request.query, "query", bool(request.max_query_tokens))
    documents = [
        limit.clip(document, f"documents[{index}]", bool(request.max_document_tokens))
        for index, document in enumerate(request.documents)
    ]
    check_characters(sum(map(len, documents)), "documents")
    if isinstance(tokenizer, PassageTemplate):
        templated = TemplatedInputs(tokenizer, limit, prompt, request)
        inputs = templated.rerank(request, query, documents)
    else:
        _refuse_template_options(model, request)
        inputs = _frame_pairs(tokenizer, limit, prompt, request, query, documents)
    return collect(inputs, "documents")


def _frame_texts(
    tokenizer: PassageTokenizer,
    limit: Limit,
    prompt: str,
    request: EmbedRequest,
    passages: Sequence[Passage],
) -> Iterator[PoolingInput]:
    frame = NO_FRAME if request.add_special_tokens is False else tokenizer.frame
    for content, param in passages:
        if isinstance(content, str):
            ids, lead = tokenizer.encode(content, prompt), prompt
        else:
            ids, lead = _check_own_ids(limit.model, request, content, frame, param), ""
        if not (tokens := len(ids) + len(frame)):
            raise InvalidRequest(f"{param} is empty.", param)
        if tokens > limit.tokens:
            if not limit.may_cut:
                raise limit.exceeded(f"{param} has {tokens:,} tokens", param)
            kept = tokenizer.prompt_tokens(lead)
            ids = limit.cut(ids, limit.room(len(frame) + kept) + kept, kept)
        yield tokenizer.single(ids, frame, lead)


def _frame_pairs(
    tokenizer: PassageTokenizer,
    limit: Limit,
    prompt: str,
    request: RerankRequest,
    query_text: str,
    documents: Sequence[str],
) -> Iterator[PoolingInput]:
    room, kept = limit.room(len(tokenizer.frame)), tokenizer.prompt_tokens(prompt)
    query = tokenizer.encode(query_text, prompt)
    query = limit.cut(query, request.max_query_tokens or len(query), kept)
    for index, text in enumerate(documents):
        document = tokenizer.encode(text)
        document = limit.cut(document, request.max_document_tokens or len(document))
        share = limit.share_pair(request, index, len(query), len(document), room)
        first, second = limit.cut(query, share, kept), limit.cut(document, room - share)
        yield tokenizer.pair(first, second, prompt)


def _refuse_template_options(model: PoolingModel, request: EmbedRequest | RerankRequest) -> None:
    if request.template_kwargs:
        message = f"{OPTIONS} is not supported: model {model.name!r} uses no chat template."
        raise InvalidRequest(message, OPTIONS)


def _check_own_ids(
    model: PoolingModel, request: EmbedRequest, ids: Ids, frame: Frame, param: str
) -> Ids:
    """Checks a client's own token ids, and returns them without their frame.

    Ids from another tokenizer mostly lack the frame."""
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
