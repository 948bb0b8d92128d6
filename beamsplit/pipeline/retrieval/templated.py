"""Makes inputs that fit, for a model that reads them through a chat template.

A template and its texts are tokenised together, so a text's own length only estimates what it adds.
An input that is too long is rendered again with its texts cut by the excess. The template's own
words, which ask for the model's verdict, are never cut.
"""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from beamsplit.errors import InvalidRequest
from beamsplit.generation import PoolingInput
from beamsplit.pipeline.retrieval.limits import Limit
from beamsplit.pipeline.retrieval.request import EmbedRequest, Passage, RerankRequest
from beamsplit.prompts.passage_template import PassageTemplate
from beamsplit.prompts.passages import Ids


class TemplatedText(NamedTuple):
    text: str
    ids: Ids


class TemplatedInputs:
    def __init__(
        self,
        template: PassageTemplate,
        limit: Limit,
        prompt: str,
        request: EmbedRequest | RerankRequest,
    ) -> None:
        self._template, self._limit, self._prompt = template, limit, prompt
        self._options = template.read_options(request.template_kwargs)

    def embed(self, request: EmbedRequest, passages: Sequence[Passage]) -> Iterator[PoolingInput]:
        limit = self._limit
        for content, param in passages:
            if not isinstance(content, str) or request.add_special_tokens is False:
                raise InvalidRequest(
                    f"Model {limit.model.name!r} reads text through a chat template, so it takes "
                    "neither token ids nor add_special_tokens: false. LangChain sends ids unless "
                    "check_embedding_ctx_length is False.",
                    param,
                )
            text = self._read(content)
            while len(ids := self._render(text)) > limit.tokens:
                if not limit.may_cut:
                    raise limit.exceeded(f"{param} has {len(ids):,} tokens", param)
                text = self._cut(text, limit.room(len(ids) - len(text.ids)))
            yield PoolingInput(ids)

    def rerank(
        self, request: RerankRequest, query_text: str, documents: Sequence[str]
    ) -> Iterator[PoolingInput]:
        limit, whole_query = self._limit, self._read(query_text, request.max_query_tokens)
        for index, text in enumerate(documents):
            query, document = whole_query, self._read(text, request.max_document_tokens)
            while len(ids := self._render(query, document)) > limit.tokens:
                lengths = len(query.ids), len(document.ids)
                room = limit.room(len(ids) - sum(lengths))
                share = limit.share_pair(request, index, *lengths, room)
                query, document = self._cut(query, share), self._cut(document, room - share)
            yield PoolingInput(ids)

    def _read(self, text: str, most: int | None = None) -> TemplatedText:
        whole = TemplatedText(text, self._template.encode(text))
        # Otherwise a query that is far too long would be rendered in full for each document.
        fitting = self._limit.tokens if self._limit.may_cut else len(whole.ids)
        return self._cut(whole, min(most or fitting, fitting))

    def _cut(self, text: TemplatedText, count: int) -> TemplatedText:
        if len(text.ids) <= count:
            return text
        ids = self._limit.cut(text.ids, count)
        return TemplatedText(self._template.decode(ids), ids)

    def _render(self, *texts: TemplatedText) -> Ids:
        return self._template.render([each.text for each in texts], self._prompt, self._options)
