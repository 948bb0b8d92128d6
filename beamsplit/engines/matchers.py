"""Compiles each grammar once, and gives every reply a matcher of its own."""

from functools import lru_cache

from llguidance import LLMatcher

from beamsplit.checkpoint import Checkpoint
from beamsplit.engines.protocol import TOO_COMPLEX
from beamsplit.errors import InvalidRequest
from beamsplit.generation import Generation

CACHED_GRAMMARS = 16


class Matchers:
    def __init__(self, checkpoint: Checkpoint) -> None:
        # Agents send the same tools with every turn.
        @lru_cache(CACHED_GRAMMARS)
        def compiled(grammar: str) -> LLMatcher:
            return LLMatcher(checkpoint.vocabulary, grammar, log_level=0)

        self._compiled = compiled

    def start(self, generation: Generation) -> LLMatcher | None:
        """Starts a matcher that has read what a lost replica made of the reply. This blocks."""
        if generation.grammar is None:
            return None
        matcher = self._compiled(generation.grammar.llguidance).deep_copy()
        if not matcher.consume_tokens(list(generation.progress.token_ids)):
            raise InvalidRequest(TOO_COMPLEX)
        return matcher
