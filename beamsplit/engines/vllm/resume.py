"""Continues on vLLM a reply that another replica began.

vLLM takes the tokens so far as prompt, and starts its grammar, penalties and bad words afresh. So
their state is kept here, and the reply is made in runs, each a request to vLLM. A run's first token
is held to what is allowed at that point. After it the model writes freely, and the run is cut short
at the first token that the undisturbed reply could not have had.
"""

import asyncio
from collections import Counter
from collections.abc import AsyncGenerator, Callable, Sequence
from contextlib import aclosing
from dataclasses import replace
from typing import TYPE_CHECKING

import numpy as np
from llguidance import LLMatcher
from numpy.typing import NDArray

from beamsplit.engines.protocol import TOO_COMPLEX
from beamsplit.errors import InvalidRequest
from beamsplit.generation import Generation, Grammar, Progress

if TYPE_CHECKING:
    from vllm.outputs import RequestOutput

# On a GPU, vLLM takes a bias for this many tokens at most.
MOST_BIASES = 1024

Mask = NDArray[np.bool_]


async def generate_in_runs(
    reply: "ResumedReply", run: Callable[[Generation], AsyncGenerator["RequestOutput"]]
) -> AsyncGenerator["RequestOutput"]:
    """Yields the outputs of one run after another, less the tokens that were refused."""
    while True:
        async with aclosing(run(await asyncio.to_thread(reply.plan_next_run))) as outputs:
            async for output in outputs:
                made = output.outputs[0]
                if reply.has_grammar:
                    count = await asyncio.to_thread(reply.accept, made.token_ids)
                else:
                    count = reply.accept(made.token_ids)
                if count < len(made.token_ids):
                    made.token_ids, made.finish_reason = made.token_ids[:count], None
                    made.logprobs = made.logprobs and made.logprobs[:count]
                if count or made.finish_reason:
                    yield output
                if made.finish_reason:
                    return
                if reply.needs_new_run:
                    break


class ResumedReply:
    def __init__(self, generation: Generation, matcher: LLMatcher | None, vocab_size: int) -> None:
        """`matcher` has read the progress."""
        self._generation, self._sampling = generation, generation.sampling
        self._matcher, self._vocab_size = matcher, vocab_size
        self._made = list(generation.progress.token_ids)
        self._seen = set(self._made)
        self._run_start = len(self._made)
        self.has_grammar = matcher is not None
        self.needs_new_run = True
        sampling = self._sampling
        self.needs_checks = bool(
            self.has_grammar or sampling.presence_penalty or sampling.bad_words
        )
        """If not, the first run makes the whole reply, and every token is accepted."""

    def plan_next_run(self) -> Generation:
        self._run_start, self.needs_new_run = len(self._made), False
        seed = self._sampling.seed_at(len(self._made))
        sampling = replace(
            self._sampling, seed=seed, logit_bias=self._compute_bias(), presence_penalty=0.0
        )
        allowed = self._find_allowed()
        return replace(
            self._generation,
            sampling=sampling,
            grammar=None if allowed is None else require_start(allowed),
            progress=Progress(tuple(self._made)),
        )

    def accept(self, token_ids: Sequence[int]) -> int:
        """Adds the run's next tokens to the reply, and returns how many of them it could."""
        before = len(self._made)
        for token_id in token_ids:
            # vLLM has checked a run's first token, so every run makes progress.
            allowed = self._find_allowed() if len(self._made) > self._run_start else None
            if self.needs_new_run or not (allowed is None or allowed[token_id]):
                self.needs_new_run = True
                break
            if self._matcher is not None and not self._matcher.consume_token(token_id):
                raise InvalidRequest(TOO_COMPLEX)
            # The presence penalty is in the run's bias, which lacks a token that is new.
            if self._sampling.presence_penalty and token_id not in self._seen:
                self.needs_new_run = True
            self._made.append(token_id)
            self._seen.add(token_id)
        return len(self._made) - before

    def _find_allowed(self) -> Mask | None:
        """Finds the tokens that may come next, or None if vLLM needs no help to know."""
        banned = self._find_bad_word_endings()
        if self._matcher is not None:
            allowed = np.frombuffer(self._matcher.compute_logit_bias(), np.uint8) > 0
            if self._matcher.is_error():
                raise InvalidRequest(TOO_COMPLEX)
        elif banned:
            allowed = np.ones(self._vocab_size, np.bool_)
        else:
            return None
        allowed[banned] = False
        return allowed

    def _find_bad_word_endings(self) -> list[int]:
        """Finds the tokens that would complete a bad word that began before this run."""
        in_run = len(self._made) - self._run_start
        return [
            last
            for *start, last in self._sampling.bad_words
            if len(start) > in_run and self._made[-len(start) :] == start
        ]

    def _compute_bias(self) -> dict[int, float]:
        """Computes the request's own bias, less the penalties that the tokens so far have
        earned."""
        sampling, bias = self._sampling, dict(self._sampling.logit_bias)
        if sampling.frequency_penalty or sampling.presence_penalty:
            # Reversed, so that of equally common tokens the latest are kept.
            counts = Counter(reversed(self._made))
            for token_id, count in counts.most_common(MOST_BIASES - len(bias)):
                penalty = sampling.frequency_penalty * count + sampling.presence_penalty
                # vLLM adds the bias first, and then divides a positive logit by this.
                bias[token_id] = bias.get(token_id, 0) - penalty * sampling.repetition_penalty
        return bias


def require_start(allowed: Mask) -> Grammar:
    """Makes a grammar for one of these tokens and then anything.

    `allowed_token_ids` takes too few for this."""
    edges = np.flatnonzero(np.diff(allowed, prepend=False, append=False)).reshape(-1, 2)
    if not len(edges):
        raise InvalidRequest("bad_words leaves no token that fits the format.", "bad_words")
    ranges = ",".join([f"{start}-{end - 1}" for start, end in edges.tolist()])
    return Grammar(f"start: <[{ranges}]> <[*]>*")
