"""Spells out tokens for `logprobs`."""

import asyncio
from collections.abc import Sequence

from llguidance import LLTokenizer

from beamsplit.api.http.sse import Json
from beamsplit.api.openai.choices import ChoicesRequest
from beamsplit.api.openai.wire import GenerationRequest
from beamsplit.generation import Logprob
from beamsplit.pipeline.models import Model

# JSON has no infinity; OpenAI writes this for a token that cannot occur.
IMPOSSIBLE = -9999.0


class TokenText:
    def __init__(self, vocabulary: LLTokenizer, as_ids: bool = False) -> None:
        self._vocabulary = vocabulary
        self._as_ids = as_ids

    @classmethod
    async def wanted_by(cls, request: GenerationRequest, model: Model) -> "TokenText | None":
        wanted, as_ids = request.alternatives() is not None, False
        if isinstance(request, ChoicesRequest):
            wanted = wanted or request.prompt_logprobs is not None
            as_ids = request.return_tokens_as_token_ids
        if not wanted:
            return None
        return cls(await asyncio.to_thread(lambda: model.checkpoint.vocabulary), as_ids)

    def entry(self, logprob: Logprob) -> Json:
        return {
            **self._write_token(logprob.token_id, logprob.logprob),
            "top_logprobs": [self._write_token(*pair) for pair in logprob.alternatives],
        }

    def write_ranked(self, logprobs: Sequence[Logprob], count: int) -> list[Json | None]:
        """Writes vLLM's `prompt_logprobs`. The first token has none, since nothing precedes it."""
        positions: list[Json | None] = [None]
        for own in logprobs:
            rivals = [(*pair, rank) for rank, pair in enumerate(own.alternatives[:count], 1)]
            position = {
                str(token_id): {
                    "logprob": max(logprob, IMPOSSIBLE),
                    "rank": rank,
                    "decoded_token": self._spell(token_id),
                }
                for token_id, logprob, rank in [(own.token_id, own.logprob, own.rank), *rivals]
            }
            positions.append(position)
        return positions

    def name(self, token_id: int) -> str:
        return f"token_id:{token_id}" if self._as_ids else self._spell(token_id)

    def characters(self, token_id: int) -> int:
        """Counts the characters that start in these tokens. A token may hold part of a
        character."""
        return sum(byte & 0xC0 != 0x80 for byte in self._vocabulary.decode_bytes([token_id]))

    def _spell(self, token_id: int) -> str:
        return self._vocabulary.decode_bytes([token_id]).decode(errors="backslashreplace")

    def _write_token(self, token_id: int, logprob: float) -> Json:
        raw = list(self._vocabulary.decode_bytes([token_id]))
        return {"token": self.name(token_id), "logprob": max(logprob, IMPOSSIBLE), "bytes": raw}
