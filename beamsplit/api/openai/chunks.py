"""The stream of chunks that Chat Completions and Completions share."""

from collections.abc import AsyncGenerator, Callable, Iterable
from contextlib import aclosing
from typing import Any

import orjson

from beamsplit.api.http.sse import DONE, event
from beamsplit.pipeline.reply import Reply, Update
from beamsplit.prompts.parsing.events import Content

SLOT = "\0"


async def chunk_events(
    reply: Reply,
    head: dict[str, Any],
    choices: Callable[[Update, bool], Iterable[dict[str, Any]]],
    include_usage: bool,
) -> AsyncGenerator[bytes]:
    """`choices` is told whether an update opens its choice."""
    if include_usage:
        head = {**head, "usage": None}

    def written(update: Update, opening: bool) -> bytes:
        return b"".join([event({**head, "choices": [each]}) for each in choices(update, opening)])

    # Most chunks are only text, so each choice has the bytes that go before and after it.
    templates: dict[int, list[bytes]] = {}
    unfinished, events = reply.choices, b""
    async with aclosing(reply.updates) as updates:
        async for update in updates:
            if (template := templates.get(update.choice)) and (text := update.plain_text()):
                yield orjson.dumps(text).join(template)
                continue
            events = written(update, template is None)
            if template is None:
                sample = written(Update(update.choice, [Content(SLOT)], (), None), False)
                templates[update.choice] = sample.split(orjson.dumps(SLOT))
            # The last events share one write with the ending.
            if unfinished := unfinished - bool(update.finish):
                yield events
                events = b""
    usage = event({**head, "choices": [], "usage": reply.usage()}) if include_usage else b""
    yield events + usage + DONE
