"""Limits that no engine applies itself: a budget for reasoning, and a reply of no tokens."""

from contextlib import suppress
from functools import partial

from beamsplit.engines.text import AnswerFinder
from beamsplit.generation import (
    Ask,
    Delta,
    Generation,
    Preamble,
    ProgressRecorder,
    Sink,
    merge_deltas,
)
from beamsplit.pipeline.request import Request
from beamsplit.prompts.prompter import Prompter

# A character is at most this many tokens.
CHARACTER_TOKENS = 4
# Reasoning that has not opened this many tokens past the budget is not waited for.
HEADER_TOKENS = 64


def apply_limits(ask: Ask, request: Request, prompter: Prompter) -> Ask:
    if request.max_tokens == 0:
        ask = partial(_keep_prompt_only, ask)
    elif (budget := request.thinking_token_budget) not in (None, -1):
        ask = partial(_enforce_budget, ask, budget, prompter)
    return partial(request.wrap_ask, ask) if request.wrap_ask else ask


async def _keep_prompt_only(ask: Ask, generation: Generation, sink: Sink) -> None:
    """Engines make at least one token, which is dropped here."""
    deltas: list[Delta] = []
    await ask(generation, deltas.append)
    whole = merge_deltas(deltas)
    sink(
        Delta(
            finish_reason="length",
            cached_tokens=whole.cached_tokens,
            prompt_logprobs=whole.prompt_logprobs,
        )
    )


class _OverBudget(Exception):
    """Aborts the call whose reasoning has outlasted its budget."""


async def _enforce_budget(
    ask: Ask, tokens: int, prompter: Prompter, generation: Generation, sink: Sink
) -> None:
    """Cuts reasoning that outlasts its budget, closes it, and resumes the reply from there."""
    budget = ThinkingBudget(tokens, prompter, generation)
    recorder = ProgressRecorder(generation, sink)

    def spend(token_ids: tuple[int, ...]) -> None:
        if (cut := budget.feed(token_ids)) is not None:
            # The engine sends these tokens' text, as it does any that a lost replica still held.
            recorder(Delta(token_ids=cut))
            raise _OverBudget

    def take(delta: Delta) -> None:
        # A reply cannot be resumed after its last token.
        spend(delta.token_ids[:-1] if delta.finish_reason else delta.token_ids)
        recorder(delta)

    with suppress(_OverBudget):
        spend(())
        return await ask(generation, take)
    return await ask(recorder.remainder, sink)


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
