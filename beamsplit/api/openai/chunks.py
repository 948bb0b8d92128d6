"""The stream of chunks that Chat Completions and Completions share."""

from collections.abc import AsyncGenerator, Callable, Iterable
from contextlib import aclosing
from typing import Any

import orjson

from beamsplit.api.http.sse import DONE, encode_event
from beamsplit.pipeline.reply import Reply, Update
from beamsplit.prompts.parsing.events import Content

PLACEHOLDER = "\0"


async def stream_chunks(
    reply: Reply,
    head: dict[str, Any],
    choices: Callable[[Update, bool], Iterable[dict[str, Any]]],
    include_usage: bool,
    *,
    first: dict[str, Any] | None = None,
    running_usage: bool,
    plain_text: bool,
) -> AsyncGenerator[bytes]:
    """Streams a reply as chunks.

    `choices` is told whether an update opens its choice.

    `first` holds more fields for the first chunk, and `running_usage` puts usage in every chunk.
    `plain_text` says that the chunks for updates of only text differ in nothing but that text."""
    if include_usage:
        head = {**head, "usage": None}

    def written(update: Update, opening: bool) -> bytes:
        nonlocal first
        events = []
        for each in choices(update, opening):
            chunk = {**head, "choices": [each]}
            if running_usage:
                chunk["usage"] = reply.usage()
            events.append(encode_event(chunk | first if first else chunk))
            first = None
        return b"".join(events)

    def template_for(choice: int) -> list[bytes]:
        if running_usage or not plain_text:
            return []
        return written(Update(choice, [Content(PLACEHOLDER)], (), None), False).split(
            orjson.dumps(PLACEHOLDER)
        )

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
                templates[update.choice] = template_for(update.choice)
            # The last events share one write with the ending.
            if unfinished := unfinished - bool(update.finish):
                yield events
                events = b""
    usage = encode_event({**head, "choices": [], "usage": reply.usage()}) if include_usage else b""
    yield events + usage + DONE
