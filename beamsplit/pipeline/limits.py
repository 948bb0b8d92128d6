"""Limits that no engine applies itself: a budget for reasoning, and a reply of no tokens."""

from collections.abc import AsyncGenerator
from contextlib import aclosing
from dataclasses import replace
from functools import partial

from beamsplit.engines.text import AnswerFinder
from beamsplit.generation import Delta, Generation, Preamble, Progress, merge_deltas
from beamsplit.pipeline.failover import Ask
from beamsplit.pipeline.request import Request
from beamsplit.prompts.prompter import Prompter

# A character is at most this many tokens.
CHARACTER_TOKENS = 4
# Reasoning that has not opened this many tokens past the budget is not waited for.
HEADER_TOKENS = 64


def apply_limits(ask: Ask, request: Request, prompter: Prompter) -> Ask:
    if request.max_tokens == 0:
        return partial(_keep_prompt_only, ask)
    if (budget := request.thinking_token_budget) not in (None, -1):
        return partial(_enforce_budget, ask, budget, prompter)
    return ask


async def _keep_prompt_only(ask: Ask, generation: Generation) -> AsyncGenerator[Delta]:
    """Engines make at least one token, which is dropped here."""
    async with aclosing(ask(generation)) as deltas:
        whole = merge_deltas([delta async for delta in deltas])
    yield Delta(
        finish_reason="length",
        cached_tokens=whole.cached_tokens,
        prompt_logprobs=whole.prompt_logprobs,
    )


async def _enforce_budget(
    ask: Ask, tokens: int, prompter: Prompter, generation: Generation
) -> AsyncGenerator[Delta]:
    """Cuts reasoning that outlasts its budget, closes it, and resumes the reply from there."""
    budget = ThinkingBudget(tokens, prompter, generation)
    characters = generation.progress.characters
    cut = budget.feed(())
    if cut is None:
        async with aclosing(ask(generation)) as deltas:
            async for delta in deltas:
                # A reply cannot be resumed after its last token.
                token_ids = delta.token_ids[:-1] if delta.finish_reason else delta.token_ids
                if (cut := budget.feed(token_ids)) is not None:
                    break
                characters += len(delta.text)
                yield delta
    if cut is None:
        return
    # The engine sends the text of these tokens, as it does any that a lost replica still held.
    yield Delta(token_ids=cut)
    progress = Progress((*budget.token_ids, *cut), characters)
    async with aclosing(ask(replace(generation, progress=progress))) as deltas:
        async for delta in deltas:
            yield delta


class ThinkingBudget:
    """Follows a reply's tokens until they outrun the budget, or the answer starts."""

    def __init__(self, tokens: int, prompter: Prompter, generation: Generation) -> None:
        self.token_ids = list(generation.progress.token_ids)
        self._tokens, self._prompter = tokens, prompter
        self._max_tokens = generation.sampling.max_tokens
        self._preamble: Preamble | None = generation.preamble

    def feed(self, token_ids: tuple[int, ...]) -> tuple[int, ...] | None:
        """Counts these tokens against the budget.

        If they exceed it, returns the tokens to keep and the tokens that close the reasoning."""
        for kept in range(max(0, self._tokens - len(self.token_ids)), len(token_ids) + 1):
            if closing := self._encode_closer(token_ids[:kept]):
                return (*token_ids[:kept], *closing)
        self.token_ids += token_ids
        return None

    def _encode_closer(self, more: tuple[int, ...]) -> tuple[int, ...]:
        if (preamble := self._preamble) is None:
            return ()
        ids, finder = [*self.token_ids, *more], AnswerFinder(preamble)
        closing = self._prompter.encode(preamble.reasoning_close, add_special_tokens=False)
        finder.feed(text := self._prompter.decode(ids))
        excess = len(ids) - self._tokens
        is_over = finder.found or (excess > HEADER_TOKENS and not finder.is_reasoning)
        if is_over or len(ids) + len(closing) >= self._max_tokens:
            self._preamble = None
            return ()
        is_mid_character = text.endswith("\ufffd") and excess < CHARACTER_TOKENS
        return closing if finder.is_reasoning and not is_mid_character else ()
