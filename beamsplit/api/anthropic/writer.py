"""Writes a reply as one of Anthropic's messages, streamed or whole."""

from collections.abc import AsyncGenerator, Iterable, Iterator
from contextlib import aclosing

import orjson

from beamsplit.api.anthropic.errors import envelope
from beamsplit.api.anthropic.output import Block, Text, Thinking, ToolUse
from beamsplit.api.anthropic.request import MessagesRequest
from beamsplit.api.http.sse import Json, named_event
from beamsplit.errors import ApiError
from beamsplit.pipeline.reply import Reply, Update, new_id
from beamsplit.prompts.parsing.events import CallStart, Content, Reasoning

SLOT = "\0"


class MessageWriter:
    def __init__(self, request: MessagesRequest, reply: Reply, model: str, context: int) -> None:
        self._request, self._reply, self._context = request, reply, context
        self._head = {"id": new_id("msg_"), "type": "message", "role": "assistant", "model": model}
        self._head |= reply.media_edits()
        self._ending: Json = {"stop_reason": None, "stop_sequence": None}
        self._blocks: list[Block] = []
        self._has_started = False

    async def whole(self) -> Json:
        async with aclosing(self._reply.updates) as updates:
            async for update in updates:
                list(self._advance(update))
        return self._message()

    async def stream(self) -> AsyncGenerator[bytes]:
        # Most events only add to a text block, so it has the bytes that go before and after text.
        template: list[bytes] = []
        async with aclosing(self._reply.updates) as updates:
            async for update in updates:
                if template and (text := update.plain_text()):
                    yield orjson.dumps(text).join(template)
                    continue
                events = _encoded([*self._start(), *self._advance(update)])
                in_text = self._blocks and isinstance(self._blocks[-1], Text)
                sample = _encoded([self._blocks[-1].piece(SLOT)]) if in_text else b""
                template = sample.split(orjson.dumps(SLOT)) if sample else []
                yield events

    def keep_alive(self) -> bytes:
        return _encoded([*self._start(), {"type": "ping"}])

    @staticmethod
    def failure(error: ApiError) -> bytes:
        return named_event(envelope(error))

    def _start(self) -> list[Json]:
        """It waits for the first token or keep-alive, so that a failure until then has a status."""
        had_started, self._has_started = self._has_started, True
        return [] if had_started else [{"type": "message_start", "message": self._message()}]

    def _advance(self, update: Update) -> Iterator[Json]:
        for piece in update.events if self._request.max_tokens else ():
            index, last = len(self._blocks), self._blocks[-1] if self._blocks else None
            if isinstance(piece, CallStart):
                yield from self._open(ToolUse(index, piece.name))
            elif piece.text:
                if isinstance(piece, Content) and not isinstance(last, Text):
                    yield from self._open(Text(index))
                elif isinstance(piece, Reasoning) and not isinstance(last, Thinking):
                    yield from self._open(Thinking(index, self._request.hides_thinking))
                yield from self._blocks[-1].add(piece.text)
        if update.finish:
            yield from self._close()
            reason = self._stop_reason(update)
            sequence = update.stop_string if reason == "stop_sequence" else None
            self._ending = {"stop_reason": reason, "stop_sequence": sequence}
            yield {"type": "message_delta", "delta": self._ending, "usage": self._usage()}
            yield {"type": "message_stop"}

    def _open(self, block: Block) -> list[Json]:
        events = [*self._close(), *block.start()]
        self._blocks.append(block)
        return events

    def _close(self) -> list[Json]:
        return self._blocks[-1].stop() if self._blocks else []

    def _stop_reason(self, update: Update) -> str:
        reply, wanted = self._reply, self._request.max_tokens
        if update.finish == "length" or not wanted:
            is_full = reply.prompt_tokens + reply.completion_tokens >= self._context
            is_short = reply.completion_tokens < wanted
            return "model_context_window_exceeded" if is_full and is_short else "max_tokens"
        if update.finish == "tool_calls":
            return "tool_use"
        return "stop_sequence" if update.stop_string else "end_turn"

    def _message(self) -> Json:
        content = [block.whole() for block in self._blocks]
        return {**self._head, "content": content, **self._ending, "usage": self._usage()}

    def _usage(self) -> Json:
        """Anthropic counts the cached tokens beside the input's, where OpenAI counts them in it."""
        reply = self._reply
        output = min(reply.completion_tokens, self._request.max_tokens)
        return {
            "input_tokens": reply.prompt_tokens - reply.cached_tokens,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": reply.cached_tokens,
            "output_tokens": output,
            "output_tokens_details": {"thinking_tokens": min(reply.reasoning_tokens, output)},
        }


def _encoded(events: Iterable[Json]) -> bytes:
    return b"".join(map(named_event, events))
