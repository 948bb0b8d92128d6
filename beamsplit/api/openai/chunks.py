"""The stream of chunks that Chat Completions and Completions share."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import orjson

from beamsplit.api.http.pieces import Encoded, concatenate, make_list
from beamsplit.api.http.sse import (
    DONE,
    PLACEHOLDER,
    Write,
    encode_event,
    encode_large_event,
    make_template,
)
from beamsplit.api.openai.choices import ChoicesRequest, estimate_choice_s
from beamsplit.pipeline.reply import Reply, Update
from beamsplit.prompts.parsing.events import CallArguments


async def stream_chunks(
    request: ChoicesRequest,
    reply: Reply,
    write: Write,
    head: dict[str, Any],
    choices: Callable[[Update, bool], Iterable[dict[str, Any]]],
    first: dict[str, Any] | None = None,
) -> None:
    """Streams a reply as chunks.

    `choices` is told whether an update opens its choice. `first` holds more fields for the first
    chunk."""
    include_usage = request.stream_options.include_usage
    running_usage = request.stream_options.continuous_usage_stats
    if include_usage:
        head = {**head, "usage": None}

    def list_chunks(update: Update, opening: bool) -> Iterator[dict[str, Any]]:
        nonlocal first
        choice_s = estimate_choice_s(reply) if opening else 0
        for each in choices(update, opening):
            chunk = {**head, "choices": make_list(partial(iter, [each]), 1, choice_s)}
            if running_usage:
                chunk["usage"] = reply.usage()
            yield chunk | first if first else chunk
            first = None

    def encode(update: Update) -> bytes:
        return b"".join(map(encode_event, list_chunks(update, False)))

    # Most chunks hold only a piece of text, so each kind has the bytes that go around that text.
    templates: dict[tuple[int, object], list[bytes]] = {}
    has_templates = not (request.return_token_ids or running_usage)
    opened: set[int] = set()
    unfinished, last = reply.choices, b""

    def take(update: Update) -> None:
        nonlocal unfinished, last
        choice = update.choice
        if has_templates and choice in opened and (piece := update.get_only_piece()):
            kind = choice, piece.index if type(piece) is CallArguments else type(piece)
            if kind not in templates:
                sample = Update(choice, [replace(piece, text=PLACEHOLDER)], (), None)
                templates[kind] = make_template(encode(sample))
            write(orjson.dumps(piece.text).join(templates[kind]))
            return
        if choice in opened:
            events: Encoded = encode(update)
        else:
            # A choice's first chunks may hold the whole prompt, with its logprobs.
            events = concatenate(list(map(encode_large_event, list_chunks(update, True))))
            opened.add(choice)
        unfinished -= bool(update.finish)
        if unfinished or not isinstance(events, bytes):
            write(events)
        else:
            last = events  # They share one write with the ending.

    await reply.read(take)
    usage = encode_event({**head, "choices": [], "usage": reply.usage()}) if include_usage else b""
    write(last + usage + DONE)
