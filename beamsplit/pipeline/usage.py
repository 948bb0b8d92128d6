"""Counts and times a reply's tokens."""

import time
from collections.abc import AsyncGenerator
from contextlib import aclosing

from beamsplit.generation import Delta
from beamsplit.metrics import Metrics
from beamsplit.pipeline.request import Exchange

# Recording a value costs as much as writing a chunk, so one gap in this many is recorded.
GAP_SAMPLING = 16


async def measured(
    deltas: AsyncGenerator[Delta], prompt_tokens: int, exchange: Exchange, metrics: Metrics
) -> AsyncGenerator[Delta]:
    last, tokens, chunks, tags = exchange.arrived, 0, 0, {"model": exchange.model}
    try:
        async with aclosing(deltas):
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
        if chunks:
            metrics.prompt_tokens.inc(prompt_tokens, tags)
            metrics.completion_tokens.inc(tokens, tags)
