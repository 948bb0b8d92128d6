"""Spells out tokens for `logprobs`."""

import asyncio
from typing import Any

from llguidance import LLTokenizer

from beamsplit.api.openai.wire import GenerationRequest
from beamsplit.generation import Logprob
from beamsplit.pipeline.catalogue import Model

# JSON has no infinity; OpenAI writes this for a token that cannot occur.
IMPOSSIBLE = -9999.0


class TokenText:
    def __init__(self, vocabulary: LLTokenizer) -> None:
        self._vocabulary = vocabulary

    @classmethod
    async def wanted_by(cls, request: GenerationRequest, model: Model) -> "TokenText | None":
        if request.alternatives() is None:
            return None
        return cls(await asyncio.to_thread(lambda: model.checkpoint.vocabulary))

    def entry(self, logprob: Logprob) -> dict[str, Any]:
        return {
            **self._token(logprob.token_id, logprob.logprob),
            "top_logprobs": [self._token(*pair) for pair in logprob.alternatives],
        }

    def _token(self, token_id: int, logprob: float) -> dict[str, Any]:
        raw = self._vocabulary.decode_bytes([token_id])
        text = raw.decode(errors="backslashreplace")
        return {"token": text, "logprob": max(logprob, IMPOSSIBLE), "bytes": list(raw)}
