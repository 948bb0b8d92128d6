"""Writes a reply as one of Anthropic's messages, streamed or whole."""

from collections.abc import Iterable, Iterator

import orjson

from beamsplit.api.anthropic.context import report
from beamsplit.api.anthropic.errors import make_envelope
from beamsplit.api.anthropic.output import Block, Text, Thinking, ToolUse
from beamsplit.api.anthropic.request import MessagesRequest
from beamsplit.api.http.sse import PLACEHOLDER, Json, Write, encode_named_event, make_template
from beamsplit.errors import ApiError
from beamsplit.pipeline.reply import Reply, Update, make_id
from beamsplit.prompts.parsing.events import CallStart, Content, Reasoning

# Anthropic's specification requires these fields, though it lets each be null.
NO_ENDING = dict.fromkeys(("stop_reason", "stop_sequence", "stop_details", "container"))
NO_DELTA_USAGE = dict.fromkeys(("server_tool_use", "iterations", "fallback_credit"))
NO_USAGE = dict.fromkeys(("cache_creation", "inference_geo", "speed"))
# Anthropic has no flex tier. Its nearest is the one that batches run in.
TIERS = {"default": None, "flex": "batch"}


class MessageWriter:
    def __init__(self, request: MessagesRequest, reply: Reply, context: int) -> None:
        self._request, self._reply, self._context = request, reply, context
        self._head = {"id": make_id("msg_"), "type": "message", "role": "assistant"}
        self._head |= {"model": reply.model.name, **reply.media_edits()}
        self._edits = report(reply.inputs[0].applied_edits) if request.context_management else None
        self._ending: Json = NO_ENDING
        self._blocks: list[Block] = []
        self._has_started = False

    async def write_whole(self) -> Json:
        await self._reply.read(lambda update: list(self._advance(update)))
        return self._write_message()

    async def stream(self, write: Write) -> None:
        # Most events only add to the last block, so it has the bytes that go around their text.
        kind: type | None = None
        template: list[bytes] = []
        last = b""

        def take(update: Update) -> None:
            nonlocal kind, template, last
            piece = update.get_only_piece()
            if piece and type(piece) is kind:
                self._blocks[-1].pieces.append(piece.text)
                write(orjson.dumps(piece.text).join(template))
                return
            events = _encode([*self._start(), *self._advance(update)])
            kind = type(piece) if piece and self._blocks else None
            if kind:
                template = make_template(_encode(self._blocks[-1].write_piece(PLACEHOLDER)))
            if update.finish:
                last = events  # Clients hang up at these, so the reply ends first.
            else:
                write(events)

        await self._reply.read(take)
        write(last)

    def keep_alive(self) -> bytes:
        return _encode([*self._start(), {"type": "ping"}])

    @staticmethod
    def write_failure(error: ApiError) -> bytes:
        return encode_named_event(make_envelope(error))

    def _start(self) -> list[Json]:
        """Starts the message.

        It waits for the first token or keep-alive, so that a failure until then has a status."""
        had_started, self._has_started = self._has_started, True
        return [] if had_started else [{"type": "message_start", "message": self._write_message()}]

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
            self._ending = NO_ENDING | {"stop_reason": reason, "stop_sequence": sequence}
            yield {
                "type": "message_delta",
                "delta": self._ending,
                "usage": self._write_usage(),
                "context_management": self._edits,
            }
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

    def _write_message(self) -> Json:
        return {
            **self._head,
            "content": [block.write_whole() for block in self._blocks],
            **self._ending,
            "usage": self._write_usage() | NO_USAGE | {"service_tier": TIERS[self._reply.tier]},
            "context_management": self._edits,
            "diagnostics": None,
        }

    def _write_usage(self) -> Json:
        """Writes the usage. Anthropic counts cached tokens apart from the input's, unlike
        OpenAI."""
        reply = self._reply
        output = min(reply.completion_tokens, self._request.max_tokens)
        return {
            "input_tokens": reply.prompt_tokens - reply.cached_tokens,
            "cache_creation_input_tokens": 0,
            "cache_read_input_tokens": reply.cached_tokens,
            "output_tokens": output,
            "output_tokens_details": {"thinking_tokens": min(reply.reasoning_tokens, output)},
            **NO_DELTA_USAGE,
        }


def _encode(events: Iterable[Json]) -> bytes:
    return b"".join(map(encode_named_event, events))
