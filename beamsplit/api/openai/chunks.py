"""The stream of chunks that Chat Completions and Completions share."""

from collections.abc import AsyncGenerator, Callable, Iterable
from contextlib import aclosing
from typing import Any

from beamsplit.api.http.sse import DONE, event
from beamsplit.pipeline.reply import Reply, Update


async def chunk_events(
    reply: Reply,
    head: dict[str, Any],
    choices: Callable[[Update, bool], Iterable[dict[str, Any]]],
    include_usage: bool,
) -> AsyncGenerator[bytes]:
    """`choices` is told whether an update opens its choice."""
    if include_usage:
        head = {**head, "usage": None}
    opened: set[int] = set()
    unfinished, events = reply.choices, b""
    async with aclosing(reply.updates) as updates:
        async for update in updates:
            written = choices(update, update.choice not in opened)
            opened.add(update.choice)
            events = b"".join([event({**head, "choices": [choice]}) for choice in written])
            # The last events share one write with the ending.
            if unfinished := unfinished - bool(update.finish):
                yield events
                events = b""
    usage = event({**head, "choices": [], "usage": reply.usage()}) if include_usage else b""
    yield events + usage + DONE
