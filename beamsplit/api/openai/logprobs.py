"""Spells out tokens for `logprobs`."""

import asyncio
from collections.abc import Callable, Collection, Iterable, Iterator
from functools import lru_cache, partial
from itertools import chain
from typing import Any, NamedTuple

from llguidance import LLTokenizer

from beamsplit.api.http.pieces import LazyList, make_list
from beamsplit.api.http.sse import Json
from beamsplit.api.openai.choices import ChoicesRequest
from beamsplit.api.openai.wire import GenerationRequest
from beamsplit.generation import Logprob
from beamsplit.pipeline.models import Model
from beamsplit.runtime.packed import PackedList

# JSON has no infinity; OpenAI writes this for a token that cannot occur.
IMPOSSIBLE = -9999.0
# About how long one logprob, or one alternative, takes to write.
LOGPROB_S = 1.5e-6

Logprobs = Collection[Logprob] | PackedList[Logprob]


class TokenSpelling(NamedTuple):
    text: str
    raw: tuple[int, ...]
    characters: int
    """How many characters start in the token, which may hold only part of one."""


@lru_cache(2**16)
def _spell(vocabulary: LLTokenizer, token_id: int) -> TokenSpelling:
    raw = vocabulary.decode_bytes([token_id])
    characters = sum(byte & 0xC0 != 0x80 for byte in raw)
    return TokenSpelling(raw.decode(errors="backslashreplace"), tuple(raw), characters)


class TokenText:
    def __init__(self, vocabulary: LLTokenizer, alternatives: int, as_ids: bool = False) -> None:
        """`alternatives` is the most that a token has."""
        self._spell = partial(_spell, vocabulary)
        self._token_s = LOGPROB_S * (2 + alternatives)
        self._as_ids = as_ids

    @classmethod
    async def wanted_by(cls, request: GenerationRequest, model: Model) -> "TokenText | None":
        counts, as_ids = [request.alternatives()], False
        if isinstance(request, ChoicesRequest):
            counts += [request.prompt_logprobs, len(request.logprob_token_ids) or None]
            as_ids = request.return_tokens_as_token_ids
        if not (wanted := [count for count in counts if count is not None]):
            return None
        return cls(
            await asyncio.to_thread(lambda: model.checkpoint.vocabulary), max(wanted), as_ids
        )

    def make_list(
        self, make_items: Callable[[], Iterable[Any]], count: int
    ) -> LazyList | list[Any]:
        """Makes a list that has an item for each of `count` tokens."""
        return make_list(make_items, count, self._token_s)

    def write_entries(self, logprobs: Logprobs) -> LazyList | list[Any]:
        return self.make_list(lambda: map(self._write_entry, logprobs), len(logprobs))

    def write_ranked(self, logprobs: Logprobs, count: int) -> LazyList | list[Any]:
        """Writes vLLM's `prompt_logprobs`. The first token has none, since nothing precedes it."""
        write = partial(self._write_position, count)
        return self.make_list(lambda: chain([None], map(write, logprobs)), 1 + len(logprobs))

    def name(self, token_id: int) -> str:
        return f"token_id:{token_id}" if self._as_ids else self._spell(token_id).text

    def count_characters(self, token_ids: Iterable[int]) -> Iterator[int]:
        return (self._spell(token_id).characters for token_id in token_ids)

    def _write_entry(self, own: Logprob) -> Json:
        entry, *rivals = [
            {
                "token": f"token_id:{token_id}" if self._as_ids else text,
                "logprob": logprob if logprob > IMPOSSIBLE else IMPOSSIBLE,
                "bytes": raw,
            }
            for token_id, logprob in ((own.token_id, own.logprob), *own.alternatives)
            for text, raw, _ in [self._spell(token_id)]
        ]
        return entry | {"top_logprobs": rivals}

    def _write_position(self, count: int, own: Logprob) -> Json:
        rivals = [(*pair, rank) for rank, pair in enumerate(own.alternatives[:count], 1)]
        return {
            str(token_id): {
                "logprob": max(logprob, IMPOSSIBLE),
                "rank": rank,
                "decoded_token": self._spell(token_id).text,
            }
            for token_id, logprob, rank in [(own.token_id, own.logprob, own.rank), *rivals]
        }
