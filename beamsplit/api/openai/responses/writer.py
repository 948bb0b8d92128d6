"""Writes a reply as the Responses API's events. A whole reply is what the last event holds."""

import itertools
import time
from collections.abc import AsyncGenerator, Iterator
from contextlib import aclosing

from beamsplit.api.http.errors import envelope
from beamsplit.api.http.sse import event
from beamsplit.api.openai.logprobs import TokenText
from beamsplit.api.openai.responses.output import (
    Item,
    Json,
    OutputCall,
    OutputMessage,
    OutputReasoning,
    ResponseEvent,
)
from beamsplit.api.openai.responses.request import ResponsesRequest
from beamsplit.errors import ApiError
from beamsplit.pipeline.catalogue import Model
from beamsplit.pipeline.reply import Reply, Update, new_id
from beamsplit.prompts.parsing.parser import CallStart, Content, Reasoning


class ResponseWriter:
    def __init__(self, request: ResponsesRequest, model: Model, tokens: TokenText | None) -> None:
        self._response: Json = {
            "id": new_id("resp_"),
            "object": "response",
            "created_at": int(time.time()),
            "model": model.name,
            "status": "in_progress",
            "error": None,
            "incomplete_details": None,
            "store": False,
            **request.echo(),
        }
        self._tokens = tokens
        self._items: list[Item] = []
        self._logprobs: list[Json] = []
        self._sequence = itertools.count()

    async def whole(self, reply: Reply) -> Json:
        async with aclosing(self._events(reply)) as batches:
            async for _ in batches:
                pass
        return self._snapshot()

    async def stream(self, reply: Reply) -> AsyncGenerator[bytes]:
        async with aclosing(self._events(reply)) as batches:
            async for batch in batches:
                yield b"".join([self._encoded(*item) for item in batch])

    def failure(self, error: ApiError) -> bytes:
        for item in self._items[-1:]:
            item.status = "incomplete"
        code = "rate_limit_exceeded" if error.status == 429 else "server_error"
        self._response |= {"status": "failed", "error": {"code": code, "message": error.message}}
        flat = {"code": error.code or code, "message": error.message, "param": error.param}
        # The documented event is flat, but the SDKs raise only for one that holds an envelope.
        first = self._encoded("error", flat | envelope(error))
        return first + self._encoded(*self._milestone("failed"))

    async def _events(self, reply: Reply) -> AsyncGenerator[list[ResponseEvent]]:
        """Nothing comes before the first update, so that a failure until then has a status."""
        opening, status = [self._milestone("created"), self._milestone("in_progress")], "completed"
        async with aclosing(reply.updates) as updates:
            async for update in updates:
                yield [*opening, *self._advance(update)]
                opening = []
                if update.finish == "length":
                    status = "incomplete"
        closing = list(self._close_last(status))
        self._response |= {"status": status, "usage": self._usage(reply)}
        if status == "completed":
            self._response["completed_at"] = int(time.time())
        else:
            self._response["incomplete_details"] = {"reason": "max_output_tokens"}
        yield [*closing, self._milestone(status)]

    def _advance(self, update: Update) -> Iterator[ResponseEvent]:
        if self._tokens:
            self._logprobs += map(self._tokens.entry, update.logprobs)
        for piece in update.events:
            if isinstance(piece, CallStart):
                yield from self._open(OutputCall(len(self._items), piece.name))
            elif piece.text:
                kind = {Content: OutputMessage, Reasoning: OutputReasoning}.get(type(piece))
                if kind and not (self._items and isinstance(self._items[-1], kind)):
                    yield from self._open(kind(len(self._items)))
                yield self._add(piece.text)

    def _add(self, text: str) -> ResponseEvent:
        """Only a message has a place for logprobs, so they wait for its next text."""
        if not isinstance(item := self._items[-1], OutputMessage):
            return item.add(text)
        logprobs, self._logprobs = self._logprobs, []
        return item.add_scored(text, logprobs)

    def _open(self, item: Item) -> Iterator[ResponseEvent]:
        if self._items:
            yield from self._items[-1].close("completed")
        self._items.append(item)
        yield from item.open()

    def _close_last(self, status: str) -> Iterator[ResponseEvent]:
        if not self._items:
            yield from self._open(OutputMessage(0))
        if self._logprobs and isinstance(self._items[-1], OutputMessage):
            yield self._add("")
        yield from self._items[-1].close(status)

    def _usage(self, reply: Reply) -> Json:
        return {
            "input_tokens": reply.prompt_tokens,
            "input_tokens_details": {"cached_tokens": reply.cached_tokens, "cache_write_tokens": 0},
            "output_tokens": reply.completion_tokens,
            "output_tokens_details": {"reasoning_tokens": reply.reasoning_tokens},
            "total_tokens": reply.prompt_tokens + reply.completion_tokens,
        }

    def _snapshot(self) -> Json:
        return {**self._response, "output": [item.snapshot() for item in self._items]}

    def _milestone(self, name: str) -> ResponseEvent:
        return f"response.{name}", {"response": self._snapshot()}

    def _encoded(self, kind: str, fields: Json) -> bytes:
        data = {"type": kind, "sequence_number": next(self._sequence), **fields}
        return f"event: {kind}\n".encode() + event(data)
