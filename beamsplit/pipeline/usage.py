"""Counts and times a reply's tokens."""

import time
from collections.abc import AsyncGenerator
from contextlib import aclosing, nullcontext

from beamsplit.generation import Delta
from beamsplit.metrics import Metrics
from beamsplit.pipeline.queueing.tickets import Ticket
from beamsplit.pipeline.request import Exchange

# Recording a value costs as much as writing a chunk, so one gap in this many is recorded.
GAP_SAMPLING = 16


async def measured(
    deltas: AsyncGenerator[Delta],
    prompt_tokens: int,
    exchange: Exchange,
    metrics: Metrics,
    ticket: Ticket | None = None,
) -> AsyncGenerator[Delta]:
    last, tokens, chunks, tags = exchange.arrived, 0, 0, {"model": exchange.model}
    try:
        async with ticket.slot() if ticket else nullcontext(), aclosing(deltas):
            async for delta in deltas:
                now = time.monotonic()
                exchange.completion_tokens += len(delta.token_ids)
                if not chunks and exchange.streamed:
                    exchange.first_token_s = exchange.first_token_s or now - last
                    metrics.first_token.observe(now - last, tags)
                elif chunks % GAP_SAMPLING == 1 and delta.token_ids:
                    metrics.token_gap.observe((now - last) / len(delta.token_ids), tags)
                last, tokens, chunks = now, tokens + len(delta.token_ids), chunks + 1
                yield delta
    finally:
        # Ray's counters refuse to count 0.
        if chunks and prompt_tokens:
            metrics.prompt_tokens.inc(prompt_tokens, tags)
        if tokens:
            metrics.completion_tokens.inc(tokens, tags)


def count_for_team(exchange: Exchange, metrics: Metrics) -> None:
    """For a request that has ended. One that the model never answered has used no tokens."""
    tags = {"model": exchange.model, "team": exchange.team}
    metrics.team_requests.inc(1, {**tags, "status": str(exchange.status)})
    if exchange.prompt_tokens and (exchange.completion_tokens or exchange.status == 200):
        metrics.team_prompt_tokens.inc(exchange.prompt_tokens, tags)
    if exchange.completion_tokens:
        metrics.team_completion_tokens.inc(exchange.completion_tokens, tags)
    if exchange.first_token_s is not None:
        metrics.team_first_token.observe(exchange.first_token_s, tags)
