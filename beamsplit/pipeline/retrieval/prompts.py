"""Chooses which of a checkpoint's prompts goes before a request's texts."""

import re

from beamsplit.errors import InvalidRequest, quote
from beamsplit.pipeline.models import PoolingModel
from beamsplit.pipeline.retrieval.request import EmbedRequest, RerankRequest
from beamsplit.prompts.passage_template import PassageTemplate

# What checkpoints call each role, in the order that sentence-transformers tries them.
ROLE_WORDS = {"query": ("query",), "document": ("document", "passage", "corpus")}
# Among prompts for several kinds of query, these words mark the one for search.
SEARCH_WORDS = {"search", "retrieval", "s2p"}


def choose_for_embedding(model: PoolingModel, request: EmbedRequest) -> str:
    prompts = model.checkpoint.pooling.prompts
    if request.prompt_name is not None or request.input_type is None:
        return _find_named(model, request.prompt_name)
    if (role := request.role) is None:
        return _find_for_purpose(model, request.input_type)
    for name in (request.input_type, *ROLE_WORDS[role]):
        if prompts.get(name):
            return prompts[name]
    # Such as `search_query`, `Retrieval-query` and `retrieval.passage`.
    words = {name: re.split(r"[\W_]+", name.lower()) for name, text in prompts.items() if text}
    names = [name for name in words if words[name][-1] in ROLE_WORDS[role]]
    names = [name for name in names if SEARCH_WORDS & {*words[name]}] or names
    if len({prompts[name] for name in names}) > 1:
        raise InvalidRequest(
            f"input_type is {quote(request.input_type)}, and {model.name!r} has several prompts "
            f"for that: {', '.join(names)}. Send one of them as prompt_name.",
            "input_type",
        )
    return prompts[names[0]] if names else ""


def choose_for_rerank(model: PoolingModel, request: RerankRequest) -> str:
    if not request.instruction:
        return _find_named(model, request.prompt_name)
    if not (isinstance(model.tokenizer, PassageTemplate) and model.tokenizer.takes_prompt):
        raise InvalidRequest(
            f"instruction is not supported: model {model.name!r} has no place for one; "
            "put it in the query.",
            "instruction",
        )
    return request.instruction


def _find_named(model: PoolingModel, name: str | None) -> str:
    pooling = model.checkpoint.pooling
    if name is None:
        return pooling.default_prompt
    if name not in pooling.prompts:
        known = ", ".join(pooling.prompts) or "none"
        message = f"prompt_name is {quote(name)}; the prompts of {model.name!r} are: {known}."
        raise InvalidRequest(message, "prompt_name")
    return pooling.prompts[name]


def _find_for_purpose(model: PoolingModel, purpose: str) -> str:
    """Finds the prompt for a purpose such as `classification` or `clustering`."""
    pooling = model.checkpoint.pooling
    found = (text for name, text in pooling.prompts.items() if name.lower() == purpose)
    return next(found, pooling.default_prompt)
